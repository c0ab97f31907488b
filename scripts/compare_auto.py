"""The method `auto` beside a baseline tuned for each task, with good, bad, mixed and no rules."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from csrl_jax.results import plots, statistics
from csrl_jax.tasks.task import Preset
from scripts import flags
from scripts.reproduction import intervals, output, suite
from scripts.reproduction.panels import Part, comparable
from scripts.reproduction.suite import BASELINE

_STYLES: dict[str, dict[str, Any]] = {
    BASELINE: {"color": "black"},
    **{
        label: {"color": colour}
        for label, colour in (("none", "C0"), ("good", "C2"), ("mixed", "C1"), ("bad", "C3"))
    },
}


def curves_of(part: Part) -> np.ndarray:
    (curves,) = part.curves(part.result.methods).values()
    return statistics.complete(curves.astype(float))


def table(parts: Mapping[str, Part], reference: float, random: float | None = None) -> pd.DataFrame:
    """Per sweep: the regret per episode, the return in the last tenth, and the rules' verdicts.

    Bad rules are set against `auto` with none, a rescaled task against the unscaled one, and the rest
    against the baseline. Ratios and differences have 95% intervals.
    """
    curves = {label: curves_of(part) for label, part in parts.items()}
    regret = {label: reference - x.mean(1) for label, x in curves.items()}
    final = {label: x[:, -max(1, x.shape[1] // 10) :].mean(1) for label, x in curves.items()}
    rows = {}
    for label, part in parts.items():
        row = {"regret": regret[label].mean(), "final": final[label].mean(), "seeds": len(regret[label])}
        if random is not None:
            share = statistics.trimmed_interval(regret[label] / (reference - random), 0)
            row |= dict(zip(("over_random", "over_random_low", "over_random_high"), share, strict=True))
        row["failed"] = sum(part.failed.values())
        if label != BASELINE:
            other = "none" if label == "bad" else "mixed" if label in suite.SCALINGS else BASELINE
            ratio = intervals.ratio_interval(regret[label], regret[other])
            lead = intervals.difference_interval(final[label], final[other])
            names = ("ratio", "ratio_low", "ratio_high", "final_lead", "lead_low", "lead_high")
            verdicts = part.result.verdicts().reset_index().query("verdict != 'baseline'")
            row |= {"against": other, **dict(zip(names, (*ratio, *lead), strict=True))}
            row["verdicts"] = ", ".join(verdicts["rule"] + " " + verdicts["verdict"]) if len(verdicts) else ""
        rows[label] = row
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("rules")


def draw(tasks: Mapping[str, Mapping[str, Part]], preset: str) -> Figure:
    """A panel per task."""
    columns, rows = min(4, len(tasks)), -(-len(tasks) // 4)
    figure = Figure(figsize=(4.2 * columns, 3.7 * rows), layout="constrained")
    for i, (name, parts) in enumerate(tasks.items()):
        axes, window = figure.add_subplot(rows, columns, i + 1), parts[BASELINE].task.window
        curves = {label: curves_of(parts[label]) for label in _STYLES}
        plots.draw_curves(axes, curves, window=window, styles=_STYLES)
        axes.set_title(
            f"{name}\n{preset} preset, {len(curves[BASELINE])} seeds, window {window}", fontsize=10
        )
        axes.set_ylabel("Return")
    return figure


def main(
    preset: flags.PresetFlag = Preset.QUICK,
    seeds: flags.SeedsFlag = None,
    out: flags.OutFlag = None,
    only: flags.OnlyFlag = None,
    batch: flags.BatchFlag = None,
) -> None:
    """Compare the method auto, under each kind of rules, with a tuned baseline. Run it again to resume.

    The parts are education, hiv, lander, cartpole, acrobot, sepsis, offers, nudges, deep-sea and
    recommender.
    """
    out, names, tasks = flags.directory(out, preset), flags.parts(only, suite.ENTRIES), {}
    for name, sweeps in {name: suite.sweeps(name, preset) for name in names}.items():
        tasks[name] = comparable(
            {label: Part(task, task.run(out, seeds=seeds, batch=batch)) for label, task in sweeps.items()}
        )
    tables = {
        name: table(x, suite.ENTRIES[name].reference, suite.ENTRIES[name].random) for name, x in tasks.items()
    }
    output.write(
        out / f"suite{flags.suffix(names, suite.ENTRIES)}",
        draw(tasks, preset),
        pd.concat(tables, names=["task"]),
    )


if __name__ == "__main__":
    flags.run_script(main)
