"""Comparing methods by one score per seed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from csrl_jax.base.errors import check_choice, check_count
from csrl_jax.results import axes, statistics
from csrl_jax.results.groups import Group, of_method
from csrl_jax.results.tables import Table, table

WHOLE_RUN = {axes.EPISODES: "cumulative", axes.STEPS: "average"}
"""The measure of a whole run on each axis. A sum over a number of steps would reward short episodes."""


class Scores(NamedTuple):
    """One measure's `values: float[S]`, and the seeds that `failed: bool[S]` before it was complete."""

    values: np.ndarray
    failed: np.ndarray

    def ranks(self) -> np.ndarray:
        return np.where(self.failed, -np.inf, self.values)


def scores(group: Group, horizon: int, last: int | None, variable: str) -> dict[str, Scores]:
    """Each measure, from the first `horizon` episodes or steps."""
    last = max(1, math.ceil(horizon / 10)) if last is None else last
    check_count("last", last)
    if group.by == axes.STEPS:
        final = group.over_steps(variable, np.array([horizon]), last)[:, 0]
        whole = group.over_steps(variable, axes.stretches(horizon, 10)).mean(1)
    else:
        curves = group.curves(variable)[:, :horizon] if horizon else np.full((len(group.seeds), 1), np.nan)
        final, whole = curves[:, -last:].mean(1), curves.sum(1)
    failed = group.failed & ((horizon == group.horizon) | (axes.reach(group.data, group.by) < horizon))
    found = {"final": Scores(final, failed), WHOLE_RUN[group.by]: Scores(whole, failed)}
    if "evaluation" in group.data:
        greedy = group.data["evaluation"].values[np.arange(len(final)), group.data["best"].values]
        failed, lowest = group.failed | ~np.isfinite(greedy), group.span("evaluation", "episode_return")[0]
        found["evaluation"] = Scores(np.where(failed, lowest, greedy.astype(float)), failed)
    return found


def summary(groups: Sequence[Group], statistic: str, last: int | None, variable: str) -> Table:
    check_choice("statistic", statistic, statistics.STATISTICS)
    columns, rows = (statistic, "low", "high", "seeds", groups[0].by, "failed"), []
    for group in groups:
        for measure, (values, failed) in scores(group, group.horizon, last, variable).items():
            cells = (
                *statistics.trimmed_interval(values, statistics.STATISTICS[statistic]),
                len(values),
                group.horizon,
                int(failed.sum()),
            )
            rows.append({**group.key, "measure": measure, **dict(zip(columns, cells, strict=True))})
    return table(rows, [*groups[0].key, "measure"], columns)


def improvement(
    groups: Sequence[Group], a: str, b: str, measure: str | None, last: int | None, variable: str
) -> Table:
    columns, rows = ("probability", "low", "high", groups[0].by), []
    measure = WHOLE_RUN[groups[0].by] if measure is None else measure
    for pair in zip(of_method(groups, a), of_method(groups, b), strict=True):
        horizon = min(group.horizon for group in pair)
        ours, theirs = (scores(group, horizon, last, variable) for group in pair)
        check_choice("measure", measure, ours)
        cells = (
            *statistics.probability_of_improvement(ours[measure].ranks(), theirs[measure].ranks()),
            horizon,
        )
        rows.append(
            {**pair[0].key, "against": b, "measure": measure, **dict(zip(columns, cells, strict=True))}
        )
    return table(rows, ["method", "against", *groups[0].point, "measure"], columns)
