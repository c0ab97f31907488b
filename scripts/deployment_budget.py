"""Return against the number of deployments, for CSRL and for the unconstrained learner."""

import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from csrl_jax.deployment import SCHEDULES
from csrl_jax.results import statistics
from csrl_jax.tasks.task import Preset
from scripts import flags
from scripts.reproduction import budgets, output
from scripts.reproduction.budgets import BASELINE, CSRL, PAPER, Setting
from scripts.reproduction.panels import Part

Returns = Mapping[Setting, np.ndarray]
"""Each seed's mean return over its whole run."""

_COLOURS = {CSRL: "C4", PAPER: "C0", BASELINE: "black"}


def returns_of(part: Part) -> Returns:
    settings = budgets.settings(part.task.name.removeprefix("budget-"), part.task.preset)
    curves = part.curves(map(str, settings))
    return {setting: statistics.complete(curves[str(setting)].astype(float)).mean(1) for setting in settings}


def table(returns: Returns) -> pd.DataFrame:
    """Per setting: the mean return, and how much of the method's unlimited gain over `no rules` it keeps.

    `kept` sets it against the baseline under the same budget, and `kept_strictly` against the
    unlimited one. Both are blank where there is no gain to keep.
    """
    mean, rows = {setting: values.mean() for setting, values in returns.items()}, {}
    for setting, values in returns.items():
        gain = mean[setting] - mean[setting._replace(method=BASELINE)]
        unlimited = mean[Setting(setting.method)] - mean[Setting(BASELINE)]
        whole = unlimited if unlimited > 0 else np.nan
        rows[str(setting)] = {
            "return": mean[setting],
            "standard_error": pd.Series(values).sem(),
            "gain": gain,
            "kept": gain / whole,
            "kept_strictly": (mean[setting] - mean[Setting(BASELINE)]) / whole,
            "seeds": len(values),
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("setting")


def _draw_schedule(axes: Axes, returns: Returns, schedule: str) -> None:
    for method, colour in _COLOURS.items():
        points = {
            setting.deployments: statistics.mean_interval(values)
            for setting, values in returns.items()
            if setting[:2] == (method, schedule)
        }
        if points:
            counts, (mean, low, high) = np.array(list(points)), np.array(list(points.values())).T
            axes.plot(counts, mean, "o-", color=colour, markersize=4, label=method)
            axes.fill_between(counts, low, high, color=colour, alpha=0.15, linewidth=0)
            axes.axhline(returns[Setting(method)].mean(), color=colour, linestyle=":", linewidth=1.2)
            axes.set_xscale("log")
            axes.set_xticks(counts, labels=list(map(str, counts)))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)


def draw(tasks: Mapping[str, Returns], preset: str) -> Figure:
    """A panel for each task and each of its schedules, three to a row."""
    panels = [(name, x) for name in tasks for x in SCHEDULES if any(s.schedule == x for s in tasks[name])]
    panels.sort(key=lambda panel: -sum(name == panel[0] for name, _ in panels))
    rows = -(-len(panels) // 3)
    figure = Figure(figsize=(12.6, 0.6 + 3.2 * rows), layout="constrained")
    for i, (name, schedule) in enumerate(panels):
        _draw_schedule(axes := figure.add_subplot(rows, 3, i + 1), tasks[name], schedule)
        axes.set_title(f"{name}, {schedule}, {len(tasks[name][Setting(CSRL)])} seeds", fontsize=10)
        axes.set(xlabel="Deployments, B", ylabel="Mean return over the run")
    lines = {line.get_label(): line for axes in figure.axes for line in axes.get_legend_handles_labels()[0]}
    figure.legend(handles=list(lines.values()), loc="outside lower center", ncols=len(lines), frameon=False)
    figure.suptitle(f"Return under a deployment budget ({preset} preset). Dotted: no limit. Bands: 95%.")
    return figure


def main(
    preset: flags.PresetFlag = Preset.QUICK,
    seeds: flags.SeedsFlag = None,
    out: flags.OutFlag = None,
    only: flags.OnlyFlag = None,
    batch: flags.BatchFlag = None,
) -> None:
    """Plot return against the number of deployments, with and without rules. Run it again to resume.

    The parts are recommender, hiv, linear-mdp, education and lander.
    """
    out, names, tasks = flags.directory(out, preset), flags.parts(only, budgets.TASKS), {}
    for name in names:
        task = budgets.sweep(name, preset)
        tasks[name] = returns_of(Part(task, task.run(out, seeds=seeds, batch=batch)))
    summary = pd.concat({name: table(returns) for name, returns in tasks.items()}, names=["task"])
    stem = out / f"budget{flags.suffix(names, budgets.TASKS)}"
    output.write(stem, draw(tasks, preset), summary)


if __name__ == "__main__":
    flags.run_script(main)
