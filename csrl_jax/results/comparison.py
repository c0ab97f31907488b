"""Comparing methods by one score per seed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from csrl_jax.base.errors import check_choice, check_count
from csrl_jax.results import statistics
from csrl_jax.results.groups import Group, of_method
from csrl_jax.results.tables import Table, table


class Scores(NamedTuple):
    """One measure's `values: float[S]`, and the seeds that `failed: bool[S]` before it was complete."""

    values: np.ndarray
    failed: np.ndarray

    def ranks(self) -> np.ndarray:
        return np.where(self.failed, -np.inf, self.values)


def scores(group: Group, episodes: int, last: int | None, variable: str) -> dict[str, Scores]:
    """Each measure, from the first `episodes` episodes."""
    last = math.ceil(episodes / 10) if last is None else last
    check_count("last", last)
    curves = group.curves(variable)[:, :episodes]
    failed = group.failed if episodes == group.episodes else ~group.played[:, episodes - 1]
    found = {"final": Scores(curves[:, -last:].mean(1), failed), "cumulative": Scores(curves.sum(1), failed)}
    if "evaluation" in group.data:
        greedy = group.data["evaluation"].values[np.arange(len(curves)), group.data["best"].values]
        failed, lowest = group.failed | ~np.isfinite(greedy), group.span("evaluation", "episode_return")[0]
        found["evaluation"] = Scores(np.where(failed, lowest, greedy.astype(float)), failed)
    return found


def summary(groups: Sequence[Group], statistic: str, last: int | None, variable: str) -> Table:
    check_choice("statistic", statistic, statistics.STATISTICS)
    columns, rows = (statistic, "low", "high", "seeds", "episodes", "failed"), []
    for group in groups:
        for measure, (values, failed) in scores(group, group.episodes, last, variable).items():
            cells = (
                *statistics.trimmed_interval(values, statistics.STATISTICS[statistic]),
                len(values),
                group.episodes,
                int(failed.sum()),
            )
            rows.append({**group.key, "measure": measure, **dict(zip(columns, cells, strict=True))})
    return table(rows, [*groups[0].key, "measure"], columns)


def improvement(
    groups: Sequence[Group], a: str, b: str, measure: str, last: int | None, variable: str
) -> Table:
    columns, rows = ("probability", "low", "high", "episodes"), []
    for pair in zip(of_method(groups, a), of_method(groups, b), strict=True):
        episodes = min(group.episodes for group in pair)
        ours, theirs = (scores(group, episodes, last, variable) for group in pair)
        check_choice("measure", measure, ours)
        cells = (
            *statistics.probability_of_improvement(ours[measure].ranks(), theirs[measure].ranks()),
            episodes,
        )
        rows.append(
            {**pair[0].key, "against": b, "measure": measure, **dict(zip(columns, cells, strict=True))}
        )
    return table(rows, ["method", "against", *groups[0].point, "measure"], columns)
