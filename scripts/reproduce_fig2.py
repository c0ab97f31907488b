"""Figure 2 and Tables 1 and 2 of Mu et al. (2022)."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from rich.console import Console
from rich.markdown import Markdown

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from csrl_jax.base import files
from csrl_jax.tasks import education, hiv, lander, recommender
from csrl_jax.tasks.task import Preset
from scripts import flags
from scripts.reproduction import panels, tables
from scripts.reproduction.panels import Part

TASKS = {"education": education.task, "lander": lander.task, "hiv": hiv.task, "recommender": recommender.task}

_THRESHOLD_STYLES: dict[str, dict[str, Any]] = {
    **{name: {"color": f"C{i + 2}"} for i, name in enumerate(education.THRESHOLDS)},
    "csrl": {"color": "C0", "linestyle": ":"},
    "ssbas": {"color": "C1", "linestyle": ":"},
}
_PANELS: list[tuple[str, Callable[[Axes, Part], None]]] = [
    ("education", partial(panels.returns, title="(a) Education")),
    ("lander", partial(panels.returns, title="(a) Lunar lander")),
    ("hiv", partial(panels.returns, title="(a) HIV treatment")),
    ("lander", partial(panels.pick_rate, title="(b) Lander: the best rules", optimal=lander.OPTIMAL)),
    ("lander", partial(panels.returns, title="(c) Lander: c (1 unless named)", styles=panels.BONUS_STYLES)),
    (
        "education",
        partial(
            panels.returns,
            title="(d) Education: T_l on mean |TD| per step, not Eq. 3",
            styles=_THRESHOLD_STYLES,
        ),
    ),
]


def main(
    preset: flags.PresetFlag = Preset.QUICK,
    seeds: flags.SeedsFlag = None,
    out: flags.OutFlag = None,
    only: flags.OnlyFlag = None,
    batch: flags.BatchFlag = None,
) -> None:
    """Reproduce Figure 2 and Tables 1 and 2 of Mu et al. (2022). Run it again to resume.

    The parts are education, lander, hiv and recommender, which is only in the tables.
    """
    present(panels.Reproduction.run(TASKS, preset, seeds, out, only, batch), preset)


def present(reproduction: panels.Reproduction, preset: Preset) -> None:
    """Write the tables and the figure."""
    parts, path = reproduction.parts, reproduction.directory / f"tables{reproduction.suffix}.md"
    reached = {name: tables.reach(part.curves(), part.task.window) for name, part in parts.items()}
    sizes = "; ".join(f"{name}: {part.seeds}, window of {part.task.window}" for name, part in parts.items())
    text = tables.markdown(reached, f"Preset {preset} ({sizes}).")
    with files.replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
    Console(width=max(Console().width, 110)).print(Markdown(text))
    print(f"Wrote {path}")
    reproduction.draw(_PANELS, "figure2")


if __name__ == "__main__":
    flags.run_script(main)
