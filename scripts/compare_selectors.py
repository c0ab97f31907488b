"""Selectors side by side, with each task's own rules and with bad ones."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from csrl_jax.results import plots, statistics
from csrl_jax.tasks import recommender
from csrl_jax.tasks.task import Preset, Task
from scripts import flags
from scripts.reproduction import output, selectors, tables
from scripts.reproduction.panels import Part, comparable
from scripts.reproduction.selectors import BASELINE, PAPER, RECOMMENDED

Curves = Mapping[str, np.ndarray]

_TITLES = {"own": "its own rules", "bad": "every rule bad"}
_STYLES: dict[str, dict[str, Any]] = {
    BASELINE: {"color": "black"},
    **{name: {"color": f"C{i}"} for i, name in enumerate((PAPER, *selectors.SELECTORS))},
}
_STYLES[RECOMMENDED]["linewidth"] = 2.4


class Comparison(NamedTuple):
    """One task's results.

    Attributes:
        curves: by set of rules and then by method, `float[S, E]`. Each set includes the baseline.
        optimum: the exact one if it is known. Regret is otherwise measured from the highest window.
    """

    curves: Mapping[str, Curves]
    window: int
    optimum: float | None = None

    @property
    def ceiling(self) -> float:
        if self.optimum is not None:
            return self.optimum
        every = (samples for methods in self.curves.values() for samples in methods.values())
        return max(statistics.smooth(x, self.window).mean(0)[self.window - 1 :].max() for x in every)


def compare(name: str, sweeps: Mapping[str, Task], out: Path, **overrides: Any) -> Comparison:
    """Run or resume a task's `sweeps`."""
    curves = {}
    parts = comparable({rules: Part(task, task.run(out, **overrides)) for rules, task in sweeps.items()})
    for rules, part in parts.items():
        found = part.curves(part.result.methods)
        curves[rules] = {method: statistics.complete(x.astype(float)) for method, x in found.items()}
    optimum = recommender.optimal_values()["U"] if name == "recommender" else None
    return Comparison({rules: curves["none"] | curves[rules] for rules in _TITLES}, part.task.window, optimum)


def table(comparison: Comparison) -> pd.DataFrame:
    """Per set of rules and method: the regret per episode, and the episodes to the baseline's level.

    That level is 90% of the baseline's highest window. A method that never gets there has `inf`.
    """
    rows, ceiling = {}, comparison.ceiling
    for rules, curves in comparison.curves.items():
        regrets = {method: ceiling - samples.mean(1) for method, samples in curves.items()}
        reached = tables.reach(curves, comparison.window, reference=BASELINE)
        for method, regret in regrets.items():
            episodes = reached[method].episodes[0, 0]
            rows[rules, method] = {
                "regret": regret.mean(),
                "standard_error": pd.Series(regret).sem(),
                "over_paper": regret.mean() / regrets[PAPER].mean(),
                "over_baseline": regret.mean() / regrets[BASELINE].mean(),
                "episodes": episodes,
                "episodes_over_baseline": episodes / reached[BASELINE].episodes[0, 0],
                "seeds": len(regret),
            }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["rules", "method"])


def draw(comparisons: Mapping[str, Comparison], preset: str) -> Figure:
    """A column per task, with its own rules above and the bad ones below."""
    figure = Figure(figsize=(4.4 * len(comparisons), 7.4), layout="constrained")
    columns = figure.subplots(2, len(comparisons), squeeze=False).T
    for column, (name, comparison) in zip(columns, comparisons.items(), strict=True):
        for axes, (rules, curves) in zip(column, comparison.curves.items(), strict=True):
            window = max(comparison.window, curves[BASELINE].shape[1] // 50)
            plots.draw_curves(axes, curves, window=window, styles=_STYLES)
            sizes = f"{preset} preset, {len(curves[BASELINE])} seeds, window {window}"
            axes.set_title(f"{name}, {_TITLES[rules]}\n{sizes}", fontsize=10)
            axes.set_ylabel("Return" if comparison.optimum is None else "Exact value of the policy")
            if comparison.optimum is not None:  # its first few policies would flatten the rest
                axes.set_ylim(0.8 * comparison.optimum, 1.01 * comparison.optimum)
    return figure


def main(
    preset: flags.PresetFlag = Preset.QUICK,
    seeds: flags.SeedsFlag = None,
    out: flags.OutFlag = None,
    only: flags.OnlyFlag = None,
    batch: flags.BatchFlag = None,
) -> None:
    """Compare the selectors, the paper's CSRL and a tuned learner with no rules. Run it again to resume.

    The parts are education, lander, hiv and recommender. Each runs with its own rules and with bad ones.
    """
    out, names = flags.directory(out, preset), flags.parts(only, selectors.TASKS)
    comparisons = {
        name: compare(name, selectors.sweeps(name, preset), out, seeds=seeds, batch=batch) for name in names
    }
    summary = pd.concat({name: table(each) for name, each in comparisons.items()}, names=["task"])
    stem = out / f"selectors{flags.suffix(names, selectors.TASKS)}"
    output.write(stem, draw(comparisons, preset), summary)


if __name__ == "__main__":
    flags.run_script(main)
