"""Choose one setting per selector for all tasks, on seeds that no figure uses."""

import sys
from pathlib import Path
from typing import Annotated

import pandas as pd
import typer

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import csrl_jax as csrl
from csrl_jax.selection.protocol import Selector
from csrl_jax.tasks.task import Preset
from scripts import flags
from scripts.compare_selectors import compare, table
from scripts.reproduction import selectors

FIRST_SEED = 1000
CANDIDATES: list[Selector] = [
    *(csrl.UCB(c) for c in (0.05, 0.2, 1.0)),
    *(csrl.SlidingWindowUCB(c, window) for c, window in ((0.05, 200), (0.05, 1000), (0.2, 1000))),
    *(csrl.RegretBalancing(c, floor=c) for c in (0.003, 0.03, 0.3)),
    *(csrl.AdaptiveUCB(c, reserve=reserve) for c, reserve in ((1.0, 2.0), (2.0, 1.0), (2.0, 2.0))),
]


def main(
    only: flags.OnlyFlag = None,
    seeds: Annotated[int, typer.Option(min=1, help="Tuning seeds per candidate.")] = 2,
    out: flags.OutFlag = None,
) -> None:
    """Print each candidate's regret over the tuned baseline's, in half of the quick preset's episodes.

    Of the settings that halve that regret with the own rules of education, the lander and HIV, the one
    with the lowest mean is taken. The recommender is noisy, and gets five times the seeds.
    """
    directory, ratios = flags.directory(out, Preset.QUICK) / "tuning", {}
    for name in flags.parts(only, selectors.TASKS):
        sweeps = selectors.sweeps(name, Preset.QUICK, {repr(each): each for each in CANDIDATES})
        episodes = sweeps["own"].arguments["episodes"] // 2
        numbers = range(FIRST_SEED, FIRST_SEED + seeds * (5 if name == "recommender" else 1))
        comparison = compare(name, sweeps, directory, seeds=numbers, episodes=episodes)
        ratios[name] = table(comparison)["over_baseline"].unstack("rules")
    found = pd.concat(ratios, axis=1)
    found["mean", ""] = found.mean(axis=1, skipna=False)
    print(found.sort_values(("mean", "")).to_string(float_format="{:.2f}".format))


if __name__ == "__main__":
    flags.run_script(main)
