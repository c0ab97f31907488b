"""Figure 3 of Mu et al. (2022)."""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from csrl_jax.tasks import education, hiv, recommender
from csrl_jax.tasks.task import Preset, Task
from scripts import flags
from scripts.reproduction import panels, variants
from scripts.reproduction.panels import Part

TASKS: dict[str, Callable[[Preset], Task]] = {
    "recommender": recommender.task,
    "hiv2": partial(hiv.task, experiment="hiv2"),
    "hiv3": partial(hiv.task, experiment="hiv3"),
    "recommender-variants": variants.recommender_variants,
    "education": education.task,
    "education-long": variants.long_education,
}


def _colours(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    return {name: {"color": f"C{i}"} for i, name in enumerate(names)}


_PANELS: list[tuple[str, Callable[[Axes, Part], None]]] = [
    ("recommender", partial(panels.returns, title="Recommender")),
    ("hiv2", partial(panels.returns, title="HIV2: one rule is far ahead")),
    ("hiv3", partial(panels.returns, title="HIV3: a patient with no known policy")),
    (
        "recommender-variants",
        partial(panels.returns, title="Recommender: c (1 unless named)", styles=panels.BONUS_STYLES),
    ),
    (
        "recommender-variants",
        partial(
            panels.returns,
            title="Recommender: T_l (0.05 unless named)",
            styles=_colours(["csrl", "ssbas", *variants.THRESHOLDS]),
        ),
    ),
    (
        "recommender-variants",
        partial(
            panels.returns,
            title="Recommender: 13 rules, or five",
            styles=_colours(["csrl", *variants.SUBSETS]),
        ),
    ),
    ("education", partial(panels.pick_rate, title="Education: optimal picks", optimal=education.OPTIMAL)),
    ("education", partial(panels.drop_rate, title="Education: elimination", optimal=education.OPTIMAL)),
    ("education-long", partial(panels.returns, title="Education: a longer run")),
    (
        "recommender",
        partial(panels.pick_rate, title="Recommender: optimal picks", optimal=recommender.OPTIMAL),
    ),
    ("recommender", partial(panels.drop_rate, title="Recommender: elimination", optimal=recommender.OPTIMAL)),
    (
        "recommender",
        lambda axes, part: panels.regret(
            axes, part, "Recommender: regret", recommender.optimal_values()["U"]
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
    """Reproduce Figure 3 of Mu et al. (2022). Run it again to resume; Figure 2's runs are reused.

    The parts are recommender, hiv2, hiv3, recommender-variants, education and education-long.
    """
    reproduction = panels.Reproduction.run(TASKS, preset, seeds, out, only, batch)
    reproduction.draw(_PANELS, "figure3")


if __name__ == "__main__":
    flags.run_script(main)
