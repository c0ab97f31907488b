"""The figures of one result, and of several tasks."""

import math
import re
import textwrap
from collections.abc import Sequence

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from matplotlib.typing import ColorType

from csrl_jax.base.errors import InputError, check_count
from csrl_jax.results.axes import STEPS, over_steps, stretches
from csrl_jax.results.groups import Group
from csrl_jax.results.plots import POINTS, draw_curves, legend_columns, literal

_COLUMNS = 3
_BINS = 100


def _colour(index: int) -> ColorType:
    """Ten strong colours, then their pale versions."""
    return matplotlib.colormaps["tab20"](2 * index % 20 + index // 10 % 2)


def _rule_colours(group: Group) -> list[ColorType]:
    """A rule has one colour in all of a result's figures."""
    return [_colour(group.config["restrictions"].index(rule)) for rule in group.rules]


def returns(groups: Sequence[Group], variable: str, window: int | None) -> Figure:
    """A panel per grid point, with a curve per method."""
    window = max(1, math.ceil(min(group.horizon for group in groups) / 20)) if window is None else window
    check_count("window", window)
    places = list(dict.fromkeys(group.place for group in groups))
    methods = list(dict.fromkeys(group.method for group in groups))
    labels = {group: group.noted(group.method) for group in groups}
    styles = {labels[group]: {"color": _colour(methods.index(group.method))} for group in groups}
    columns = min(len(places), _COLUMNS)
    rows = math.ceil(len(places) / columns)
    width = max(8, 3.6 * columns)
    legend_rows = math.ceil(len(methods) / legend_columns(list(styles), 0.65 * width / columns))
    figure = Figure((width, 1 + (3 + 0.16 * legend_rows) * rows), layout="constrained")
    for p, place in enumerate(places):
        axes = figure.add_subplot(rows, columns, p + 1, sharey=figure.axes[0] if p else None)
        shown = {labels[group]: group for group in groups if group.place == place}
        if groups[0].by == STEPS:
            steps = {label: stretches(group.horizon, POINTS) for label, group in shown.items()}
            curves = {
                label: group.over_steps(variable, steps[label], window) for label, group in shown.items()
            }
            draw_curves(axes, curves, window=1, styles=styles, steps=steps)
        else:
            curves = {label: group.curves(variable)[:, : group.horizon] for label, group in shown.items()}
            draw_curves(axes, curves, window=window, styles=styles)
        axes.set_title(literal(re.sub(r", (?=\S+ = )", "\n", place)), fontsize="small")
        if p % columns == 0:
            axes.set_ylabel(variable.replace("_", " ").capitalize())
    name = literal(groups[0].config["name"])
    figure.suptitle(
        f"{name}: mean and 95% interval, smoothed over {window:,} {groups[0].by}", fontsize="medium"
    )
    return figure


def _pair(group: Group, labels: Sequence[str]) -> Figure:
    figure = Figure((10, max(3.2, 0.8 + 0.2 * len(group.rules))), layout="constrained")
    figure.suptitle(literal(group.noted(group.title)), fontsize="medium")
    for axes, label in zip(figure.subplots(1, 2), labels, strict=True):
        unit = "Environment step" if group.by == STEPS else "Episode"
        axes.set(xlabel=unit, ylabel=label, xlim=(0, max(1, group.horizon)))
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _with_legend(figure: Figure, group: Group) -> Figure:
    names = [literal(rule) for rule in group.rules]
    figure.legend(figure.axes[1].lines, names, loc="outside right center", fontsize="small", frameon=False)
    return figure


def _binned(group: Group, values: np.ndarray, bins: int) -> tuple[np.ndarray, pd.DataFrame]:
    """The edges of at most `bins` stretches of the axis, and each seed's mean of `float[S, E]` in each."""
    if group.by == STEPS:
        ends = stretches(group.horizon, bins)
        return np.append(0, ends), pd.DataFrame(over_steps(group.data, values, ends, None, np.nan).T)
    episodes, width = np.arange(group.horizon), max(1, math.ceil(group.horizon / bins))
    means = pd.DataFrame(values.T[: group.horizon]).groupby(episodes // width).mean()
    return np.append(episodes[::width], group.horizon), means


def rules(group: Group) -> Figure:
    """Each rule's share of the episodes, and the share of seeds that have dropped it."""
    figure = _pair(group, ("Share of episodes", "Seeds that have dropped the rule"))
    used, dropped = figure.axes
    floor: float | np.ndarray = 0.0
    for k, colour in enumerate(_rule_colours(group)):
        edges, shares = _binned(group, group.data["chosen"].values == k, _BINS // 2)
        top = floor + shares.fillna(0).mean(axis=1).to_numpy()
        if len(top):
            used.stairs(top, edges, baseline=floor, fill=True, color=colour, linewidth=0)
        floor = top
        at = group.data["dropped_at"].values[:, k]
        times = group.data["step"].values[at > 0, at[at > 0] - 1] if group.by == STEPS else at[at > 0]
        steps = np.concatenate([[0], np.sort(times[times <= group.horizon]), [group.horizon]])
        counts = np.minimum(np.arange(len(steps)), len(steps) - 2)
        dropped.step(steps, counts / len(at), where="post", color=colour)
    used.set_ylim(0, 1)
    dropped.set_ylim(-0.02, 1.02)
    for axes in figure.axes:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _with_legend(figure, group)


def has_learner_curves(group: Group) -> bool:
    return "loss" in group.data and bool(np.isfinite(group.data["loss"].values).any())


def learners(group: Group) -> Figure:
    """Each learner's loss and Q value: the median over the seeds in which it is being trained."""
    figure = _pair(group, ("Loss (median over seeds)", "Mean Q (median over seeds)"))
    if not has_learner_curves(group):
        raise InputError(
            f"{group.title} has no loss or Q curves: it uses a planner, or never began to train."
        )
    dropped_at = group.data["dropped_at"]
    active = (dropped_at == 0) | (group.data["episode"] <= dropped_at)
    for axes, variable in zip(figure.axes, ("loss", "q"), strict=True):
        values = group.data[variable].where(active).values
        for k, colour in enumerate(_rule_colours(group)):
            edges, means = _binned(group, values[..., k], _BINS)
            axes.plot(edges[1:], means.median(axis=1), color=colour, linewidth=1.4)
    if np.nanmin(group.data["loss"].values) > 0:
        figure.axes[0].set_yscale("log")
    return _with_legend(figure, group)


def across_tasks(title: str, summary: pd.DataFrame, chances: pd.DataFrame, profiles: pd.DataFrame) -> Figure:
    """An `Aggregate`'s tables side by side. A method has one row, and one colour throughout."""
    methods, several = list(summary.index), len(chances) > 0
    figure = Figure((12 if several else 9, max(3.4, 1.2 + 0.3 * len(methods))), layout="constrained")
    figure.suptitle(title, fontsize="medium")
    *panels, shares = figure.subplots(1, 2 + several, width_ratios=[1] * (1 + several) + [1.4])
    for axes, rows in zip(panels, (summary, chances.droplevel("method")), strict=False):
        for method, (centre, low, high) in rows.iloc[:, :3].iterrows():
            row = methods.index(method)
            axes.barh(row, high - low, 0.5, low, color=_colour(row), alpha=0.6)
            axes.vlines(centre, row - 0.25, row + 0.25, color="black")
        axes.use_sticky_edges = False
        axes.set(ylim=(len(methods) - 0.5, -0.5), yticks=[])
    labels = [
        literal(f"{method} ({failed} of {runs} runs failed)" if failed else method)
        for method, runs, failed in summary[["runs", "failed"]].itertuples()
    ]
    panels[0].set_yticks(range(len(methods)), labels)
    panels[0].set_xlabel("IQM of normalised scores")
    if several:
        panels[1].axvline(0.5, color="grey", linewidth=0.8, linestyle=":")
        panels[1].set(xlim=(0, 1), xlabel=textwrap.fill(f"Chance that {literal(methods[0])} beats it", 40))
    for row, method in enumerate(methods):
        own = profiles.loc[method]
        shares.plot(own.index, own["share"], color=_colour(row), linewidth=1.4)
        shares.fill_between(own.index, own["low"], own["high"], color=_colour(row), alpha=0.15, linewidth=0)
    shares.set(xlabel="Normalised score", ylabel="Share of runs above it", ylim=(-0.02, 1.02))
    shares.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure
