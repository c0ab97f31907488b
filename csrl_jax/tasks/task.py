"""An experiment as data: the arguments of one sweep."""

import enum
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from csrl_jax.base.errors import SweepWarning
from csrl_jax.loop.effects import PARTS, Effects
from csrl_jax.loop.methods import Method, by_name, complete
from csrl_jax.rules.sets import as_restrictions
from csrl_jax.runner.result import SweepResult
from csrl_jax.runner.sweep import sweep


class Preset(enum.StrEnum):
    """`smoke` takes seconds, `quick` suits a laptop, and `paper` has the papers' sizes."""

    SMOKE = "smoke"
    QUICK = "quick"
    PAPER = "paper"


@dataclass(frozen=True)
class Task:
    """`arguments` are those of `sweep`. `window` is the smoothing of its curves, in episodes."""

    name: str
    preset: Preset
    window: int
    arguments: Mapping[str, Any]

    def used(self, **overrides: object) -> dict[str, Any]:
        """`arguments` with `overrides`, less those of its own that the methods then have no use for."""
        merged = {**self.arguments, **overrides}
        rules = as_restrictions(merged.get("rules"))
        parts: dict[str, Any] = {part: merged.get(part) for part in PARTS}
        shared = Method(**parts)
        written = by_name(merged.get("methods"), shared, rules)
        idle = Effects(complete(written, shared), rules).in_vain(written, shared, ["return_range"])
        return {key: value for key, value in merged.items() if key in overrides or key not in idle}

    def run(self, out: Path | None, **overrides: object) -> SweepResult:
        """Run or resume the sweep in `out / name`. Overrides that are None are ignored."""
        given = {key: value for key, value in overrides.items() if value is not None}
        defaults: dict[str, Any] = {
            "name": self.name,
            "out": out and out / self.name,
            "estimate": self.preset == Preset.PAPER,
        }
        with warnings.catch_warnings():
            # A task's `return_range` is its paper's, which clips the rare extreme return by design.
            warnings.filterwarnings("ignore", ".* returns fell outside return_range", SweepWarning)
            return sweep(**defaults | self.used(**given))
