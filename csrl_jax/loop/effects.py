"""Which settings a call's methods leave unused, so that a call that gives one can be refused."""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import UnionType
from typing import Any

from csrl_jax.base import trees
from csrl_jax.learners.deep.dqn import DoubleDQN
from csrl_jax.learners.deep.rainbow import Rainbow
from csrl_jax.learners.protocol import can_follow, consults
from csrl_jax.learners.ucrl.tabular import UCRL
from csrl_jax.rules.sets import UNRESTRICTED, Restrictions
from csrl_jax.selection.randomised import Randomised

PARTS = ("learner", "selector", "elimination", "budget")
_REPLACED: list[tuple[type | UnionType, str, str]] = [
    (DoubleDQN | Rainbow, "learning_rate", "optimizer"),
    (DoubleDQN, "hidden", "network"),
    (UCRL, "gamma", "horizon"),
]
"""Learners, a setting of theirs, and the one that takes its place."""


def _value(method: object, key: str) -> object:
    return trees.describe(functools.reduce(lambda x, name: getattr(x, name, None), key.split("."), method))


def _given(method: object, part: str) -> Iterator[str]:
    """The part, if the method names it, and those of its settings that are not at their defaults."""
    if (value := getattr(method, part)) is not None:
        yield part
    for field in dataclasses.fields(value) if dataclasses.is_dataclass(value) else ():
        if trees.describe(getattr(value, field.name)) != trees.describe(field.default):
            yield f"{part}.{field.name}"


@dataclass(frozen=True)
class Effects:
    """Of the complete `methods` by name, under a grid with the keys `varied`.

    A *key* names a part, a part's setting such as `"selector.c"`, or `"return_range"`.
    """

    methods: Mapping[str, Any]
    rules: Restrictions
    varied: Collection[str] = ()

    def unused(self, name: str) -> dict[str, str]:
        """The keys that one method has no use for, each with why."""
        method = self.methods[name]
        names = (self.rules if method.only is None else self.rules.only(*method.only)).names
        traits = method.learner.traits
        alone, randomised = len(names) == 1, isinstance(method.selector, Randomised)
        draws = [f"selector.{field.name}" for field in dataclasses.fields(Randomised)] if randomised else []
        # A threshold of minus infinity means `eliminate=False`, which `Randomised` obeys.
        never = _value(method, "elimination.threshold") == str(-math.inf)
        once = _value(method, "budget.deployments") == 1 and "budget.deployments" not in self.varied
        cases = [
            (alone, ["elimination", "return_range", *draws], "there is only one restriction"),
            # Whether the selector is `Randomised` still decides what the results hold.
            (alone and not randomised and not method.auto, ["selector"], "there is only one restriction"),
            (not method.eliminate, ["elimination", "selector.risk"][: 1 + randomised], "no rule is dropped"),
            (randomised and not never, ["elimination"], "Randomised drops rules by a test of its own"),
            (randomised, ["return_range"], "Randomised finds the scale of returns itself"),
            (UNRESTRICTED not in names, set(draws) - {"selector.recency"}, "U is left out"),
            (
                randomised and not traits.plans and not consults(method.learner),
                ["selector.caution"],
                "the learner is neither a planner nor `AutoDQN`",
            ),
            (
                randomised and not can_follow(method.learner),
                ["selector.share"],
                "the learner cannot be led by a rule",
            ),
            (traits.plans, ["elimination.measure"], "a planner's change is always that of Eq. 2"),
            (once, ["budget.schedule", "elimination"][: 2 - randomised], "there is only one deployment"),
        ]
        for kind, setting, other in _REPLACED:
            if isinstance(method.learner, kind) and f"learner.{other}" not in self.varied:
                replaced = getattr(method.learner, other) is not None
                cases.append((replaced, [f"learner.{setting}"], f"learner.{other} takes its place"))
        return {key: why for holds, keys, why in reversed(cases) if holds for key in sorted(keys)}

    def why_unused(self, key: str, among: Iterable[str] | None = None) -> str | None:
        """Why no method uses `key`, or none of those named `among`. None if one does."""
        reasons = []
        for name in self.methods if among is None else among:
            unused = self.unused(name)
            if (why := unused.get(key.partition(".")[0]) or unused.get(key)) is None:
                return None
            reasons.append(f"in the method {name!r}, {why}")
        return "; ".join(reasons) or "every method has its own"

    def in_vain(self, written: Mapping[str, object], shared: object, others: Iterable[str]) -> dict[str, str]:
        """What `shared`, the `written` methods and the keys `others` give and no method uses, with why."""
        found: dict[str, str | None] = {}
        for part in PARTS:
            heirs = [name for name, method in written.items() if getattr(method, part) is None]
            found |= {key: self.why_unused(key, heirs) for key in _given(shared, part)}
            for name, method in written.items():
                for key in _given(method, part):
                    if not found.get(key) and self.why_unused(key, [name]):  # a copy of another, perhaps
                        alike = [n for n, x in self.methods.items() if _value(x, key) == _value(method, key)]
                        found[key] = self.why_unused(key, alike)
        found |= {key: why for key in others if (why := self.why_unused(key))}
        return {key: why for key, why in found.items() if why}

    def unused_paths(self) -> list[str]:
        """The places in a run's description that have no effect, and so may differ when it goes on."""
        paths = [
            f"methods.{name}.{key}"
            for name in self.methods
            for key in self.unused(name)
            if key != "return_range"
        ]
        return paths + ["return_range"] * bool(self.why_unused("return_range"))
