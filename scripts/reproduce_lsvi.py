"""LSVI-UCB under a switch budget: regret over episodes, and regret against switches used."""

import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.typing import ColorType

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from csrl_jax.base import files
from csrl_jax.results import statistics
from csrl_jax.results.plots import save_figure
from csrl_jax.results.result import Result
from csrl_jax.tasks import lsvi
from csrl_jax.tasks.task import Preset
from envs_jax import linear_mdp
from scripts import flags
from scripts.reproduction.panels import Part, comparable

VARIANTS = {"batch": "Batch", "rare": "RareSwitch"}
_COLOURS = {"batch": "Blues", "rare": "Oranges"}
_BAND = (0.2, 0.8)
_POINTS = 500


class Runs(NamedTuple):
    """One setting.

    Attributes:
        regret: `float[S, E]`, the exact regret so far divided by the episodes so far.
        switches: `float[S]`, the policies made in all.
    """

    regret: np.ndarray
    switches: np.ndarray


def optimal_value() -> float:
    """The best policy's expected return, from which regret is measured."""
    return float(linear_mdp.make()[1].optimal_value())


def runs_of(result: Result, optimum: float, lowest: float = math.inf) -> dict[str, Runs]:
    """Each method's runs. One that failed has the lowest value from then on."""
    runs, values = {}, result.curves("policy_value", lowest=lowest)
    for method in result.methods:
        gaps = optimum - statistics.complete(values.loc[method].values.astype(np.float64))
        switches = result.data["switches"].loc[method].values.max(1).astype(np.float64)
        runs[method] = Runs(gaps.cumsum(1) / np.arange(1, gaps.shape[1] + 1), switches)
    return runs


def table(settings: Mapping[str, Runs]) -> pd.DataFrame:
    """Per setting: the final mean regret per episode, its 20% and 80% quantiles, and the mean switches."""
    rows = {
        name: (runs.regret[:, -1].mean(), *np.quantile(runs.regret[:, -1], _BAND), runs.switches.mean())
        for name, runs in settings.items()
    }
    columns = ["regret", "q20", "q80", "switches"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=columns).rename_axis("setting")


def _draw_curve(axes: Axes, name: str, runs: Runs, colour: ColorType) -> None:
    shown = np.unique(np.linspace(0, runs.regret.shape[1] - 1, _POINTS).astype(int))
    regret = runs.regret[:, shown]
    axes.plot(shown + 1, regret.mean(0), color=colour, linewidth=1.4, label=name)
    axes.fill_between(shown + 1, *np.quantile(regret, _BAND, axis=0), color=colour, alpha=0.2, linewidth=0)


def _draw_ends(axes: Axes, label: str, settings: Mapping[str, Runs], colour: ColorType) -> None:
    ends = table(settings).sort_values("switches")
    axes.plot(ends["switches"], ends["regret"], "o-", color=colour, markersize=4, linewidth=1.2, label=label)
    axes.vlines(ends["switches"], ends["q20"], ends["q80"], color=colour, linewidth=1)


def draw(baseline: Mapping[str, Runs], variants: Mapping[str, Mapping[str, Runs]], preset: str) -> Figure:
    """A regret panel for each of `variants`, keyed as `VARIANTS`, and one of regret against switches."""
    figure = Figure(figsize=(4.4 * (len(variants) + 1), 4.2), layout="constrained")
    *panels, trade_off = figure.subplots(1, len(variants) + 1, sharey=True)
    _draw_ends(trade_off, ", ".join(baseline), baseline, "black")
    for axes, (part, settings) in zip(panels, variants.items(), strict=True):
        shades = colormaps[_COLOURS[part]](np.linspace(0.4, 0.95, len(settings)))
        for (name, runs), colour in zip(settings.items(), shades, strict=True):
            _draw_curve(axes, name, runs, colour)
        for name, runs in baseline.items():
            _draw_curve(axes, name, runs, "black")
        axes.set(title=VARIANTS[part], xlabel="Episode")
        _draw_ends(trade_off, VARIANTS[part], settings, shades[len(shades) // 2])
    trade_off.set(title="After the last episode", xlabel="Switches used", xscale="log", ylim=(0, None))
    panels[0].set_ylabel("Exact regret / episodes so far")
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(fontsize="small", frameon=False, ncols=2, loc="lower left")
    seeds = len(next(iter(baseline.values())).regret)
    figure.suptitle(f"LSVI-UCB under a switch budget ({preset} preset): means of {seeds} runs, 20-80% bands")
    return figure


def main(
    preset: flags.PresetFlag = Preset.QUICK,
    seeds: flags.SeedsFlag = None,
    out: flags.OutFlag = None,
    only: flags.OnlyFlag = None,
    batch: flags.BatchFlag = None,
) -> None:
    """Plot the regret of LSVI-UCB beside its variants, `batch` and `rare`, and against switches used.

    The quick and paper presets both have the paper's size.
    """
    out, wanted = flags.directory(out, preset), flags.parts(only, VARIANTS)
    tasks = {name: lsvi.task(preset, name) for name in (lsvi.BASELINE, *wanted)}
    done = comparable({name: Part(x, x.run(out, seeds=seeds, batch=batch)) for name, x in tasks.items()})
    parts = {name: runs_of(part.result, optimal_value(), part.lowest) for name, part in done.items()}
    summary = table({name: runs for settings in parts.values() for name, runs in settings.items()})
    with files.replacing(out / "lsvi.csv") as scratch:
        summary.to_csv(scratch, float_format="%.4f")
    save_figure(draw(parts.pop(lsvi.BASELINE), parts, preset), out / "lsvi.png")
    print(summary.round({"regret": 3, "q20": 3, "q80": 3, "switches": 1}).to_string())
    print(f"Wrote {out / 'lsvi.png'} and {out / 'lsvi.csv'}.")


if __name__ == "__main__":
    flags.run_script(main)
