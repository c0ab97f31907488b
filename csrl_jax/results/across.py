"""Comparing methods across tasks, as in Agarwal et al. (2021)."""

import itertools
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from csrl_jax.base.errors import InputError, SweepWarning, check_choice, check_number, check_range
from csrl_jax.results import axes, output
from csrl_jax.results.groups import Group, find, split
from csrl_jax.results.result import Result, saved
from csrl_jax.results.tables import Table, table, write_csv

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from csrl_jax.results.comparison import Scores

MEASURES = ("final", "average", "evaluation")
_RETURN = "episode_return"
Reference = float | tuple[float, float]


class _Task(NamedTuple):
    """Each method's raw `scores` after `horizon` episodes or steps, and those that count as 0 and 1."""

    scores: dict[str, "Scores"]
    seeds: dict[str, list[int]]
    zero: float
    one: float
    horizon: int
    by: str

    def normalised(self, method: str) -> np.ndarray:
        return (self.scores[method].values - self.zero) / (self.one - self.zero)


@dataclass(frozen=True, eq=False, repr=False)
class Aggregate:
    """Methods compared across tasks. It prints as its tables.

    Every task weighs the same. The 95% intervals are about new seeds on these same tasks.
    """

    measure: str
    methods: list[str]
    _tasks: dict[str, _Task]

    def tasks(self) -> Table:
        """Per task: the raw scores that count as `zero` and `one`, and how far the methods are compared."""
        rows = ({"task": name, **task._asdict()} for name, task in self._tasks.items())
        return table(rows, ["task"], ["zero", "one", "horizon", "by"])

    def scores(self) -> Table:
        """A row per run, with its `raw` and `normalised` score, and whether it `failed`."""
        index, columns = ("task", "method", "seed"), ("raw", "failed", "normalised")
        rows = (
            dict(zip((*index, *columns), (name, method, *cells), strict=True))
            for (name, task), method in itertools.product(self._tasks.items(), self.methods)
            for cells in zip(task.seeds[method], *task.scores[method], task.normalised(method), strict=True)
        )
        return table(rows, index, columns)

    def summary(self) -> Table:
        """Each method's interquartile mean of the normalised scores of all its runs."""
        from csrl_jax.results import statistics

        rows, columns = [], ("iqm", "low", "high", "runs", "failed")
        for method in self.methods:
            failed = np.concatenate([task.scores[method].failed for task in self._tasks.values()])
            iqm = statistics.stratified_interval(self._normalised(method), statistics.STATISTICS["iqm"])
            cells = *iqm, len(failed), failed.sum()
            rows.append({"method": method, **dict(zip(columns, cells, strict=True))})
        return table(rows, ["method"], columns)

    def probability_of_improvement(self, a: str | None = None, b: str | None = None) -> Table:
        """The chance that a run of `a` beats one of `b` on a task drawn at random. It needs no normalising.

        By default `a` is the first method, and `b` is each of the others. A run that failed loses to every
        run that did not.
        """
        from csrl_jax.results import statistics

        a = self.methods[0] if a is None else a
        for method in (a, a if b is None else b):
            check_choice("method", method, self.methods)
        rows, columns = [], ("probability", "low", "high")
        for other in [method for method in self.methods if method != a] if b is None else [b]:
            pairs = [(task.scores[a].ranks(), task.scores[other].ranks()) for task in self._tasks.values()]
            cells = statistics.stratified_improvement(pairs)
            rows.append({"method": a, "against": other, **dict(zip(columns, cells, strict=True))})
        return table(rows, ["method", "against"], columns)

    def profiles(self, thresholds: Iterable[float] = (0, 0.25, 0.5, 0.75, 1)) -> Table:
        """The share of each method's runs whose normalised score is above each threshold."""
        from csrl_jax.results import statistics

        rows, columns = [], ("share", "low", "high")
        for method, threshold in itertools.product(self.methods, thresholds):
            check_number("A threshold", threshold)
            above = [1.0 * (scores > threshold) for scores in self._normalised(method)]
            cells = np.clip(statistics.stratified_interval(above, 0), 0, 1)
            rows.append({"method": method, "threshold": threshold, **dict(zip(columns, cells, strict=True))})
        return table(rows, ["method", "threshold"], columns)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """The interquartile means, the probabilities and the profiles. It is saved if `path` is given."""
        from csrl_jax.results import charts

        scores = self.scores()["normalised"]
        first, third = scores.quantile([0.25, 0.75])
        reach = max(1, 3 * (third - first))  # a wild score must not squeeze the others out of sight
        low, high = min(0, max(scores.min(), first - reach)), max(1, min(scores.max(), third + reach))
        profiles = self.profiles(np.linspace(low - 0.02, high + 0.02, 101))
        tables = self.summary(), self.probability_of_improvement(), profiles
        return saved(charts.across_tasks(self._title, *tables), path)

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Write the tables to `aggregate.txt`, the plot to `aggregate.png`, and `scores.csv`."""
        output.write(os.path.join(directory, "aggregate.txt"), f"{self}\n".encode())
        write_csv(self.scores().reset_index(), os.path.join(directory, "scores.csv"))
        self.plot(os.path.join(directory, "aggregate.png"))

    def __repr__(self) -> str:
        tables = self.tasks(), self.summary(), self.probability_of_improvement()
        return "\n\n".join([self._title, *(repr(each) for each in tables if len(each))])

    @property
    def _title(self) -> str:
        count = len(self._tasks)
        return f"The {self.measure} return on {count} task{'s' * (count > 1)}, with 95% intervals"

    def _normalised(self, method: str) -> list[np.ndarray]:
        return [task.normalised(method) for task in self._tasks.values()]


def aggregate(
    results: Mapping[str, Result],
    *,
    reference: Mapping[str, Reference] | None = None,
    measure: str = "final",
    methods: Sequence[str] | None = None,
    points: Mapping[str, Mapping[str, object]] | None = None,
    last: int | None = None,
    by: str | None = None,
) -> Aggregate:
    """Compare methods across tasks, by normalised IQM, probability of improvement and performance profiles.

    On each task, all methods are scored at the furthest episode or step that all of them reached.

    Args:
        results: each task's `Result`, by the task's name.
        reference: for every task, the raw scores `(zero, one)` that count as 0 and 1, such as a random and a
            published one. One number stands for `(0, one)`. By default they are the lowest and the highest
            point of the methods' median learning curves.
        measure: a run's score: its `"final"` or `"average"` return, or its greedy `"evaluation"`.
        methods: those to compare; by default all that every task has.
        points: by task, grid values to keep, such as `{"maze": {"selector.c": 1}}`. Each grid point that is
            left counts as a method of its own.
        last: the final return is the mean over this many episodes or steps; by default a tenth of them.
        by: `"episodes"` or `"steps"`; by default what limited each task's runs.
    """
    if not (
        isinstance(results, Mapping) and results and all(isinstance(x, Result) for x in results.values())
    ):
        raise InputError('Give each task\'s result by name, as in aggregate({"maze": csrl_jax.load(path)}).')
    check_choice("measure", measure, MEASURES)
    scales = as_scales(reference, list(results))
    for name in points or ():
        check_choice("task in `points`", name, results)
    groups = {
        name: _entries(name, x, methods, (points or {}).get(name, {}), by) for name, x in results.items()
    }
    shared = shared_methods(groups)
    if left := dict.fromkeys(title for own in groups.values() for title in own if title not in shared):
        message = f"Left out of the aggregate, as not every task has them: {'; '.join(left)}."
        warnings.warn(message, SweepWarning, stacklevel=2)
    tasks = {
        name: _task(name, [own[title] for title in shared], measure, last, scales.get(name))
        for name, own in groups.items()
    }
    return Aggregate(measure, shared, tasks)


def as_scales(
    reference: Mapping[str, Reference] | None, tasks: Sequence[str]
) -> dict[str, tuple[float, float]]:
    """Each task's `(zero, one)`, checked."""
    if reference is None:
        return {}
    if not isinstance(reference, Mapping):
        raise InputError(f"`reference` must map each task's name to its scores, not be {reference!r}.")
    scales = {}
    for name in tasks:
        if (given := reference.get(name)) is None:
            raise InputError(f"Task {name!r} has no reference scores. Give them for every task, or for none.")
        scales[name] = given if isinstance(given, tuple | list) else (0, given)
        check_range(f"The reference scores of task {name!r}", scales[name])
    return scales


def shared_methods(tasks: Mapping[str, Iterable[str]]) -> list[str]:
    """The methods that every task has. Means over different tasks could not be compared."""
    first, *others = map(list, tasks.values())
    if shared := [method for method in first if all(method in own for own in others)]:
        return shared
    held = ". ".join(f"{name} has {'; '.join(own)}" for name, own in tasks.items())
    raise InputError(f"The tasks have no method in common, at the same grid point. {held}.")


def _entries(
    name: str, result: Result, methods: Sequence[str] | None, point: Mapping[str, object], by: str | None
) -> dict[str, Group]:
    """A task's groups by title, which leaves out the grid values that `point` fixes."""
    groups, entries = split(result.data, result.config, by), {}
    for method in result.methods if methods is None else [methods] if isinstance(methods, str) else methods:
        check_choice(f"method of task {name!r}", method, result.methods)
        wanted = find(groups, method, point)
        for group in groups:
            if group.method == method and all(group.point[key] == wanted.point[key] for key in point):
                entry = replace(group, point={key: x for key, x in group.point.items() if key not in point})
                entries[entry.title] = entry
    return entries


def _task(
    name: str, groups: Sequence[Group], measure: str, last: int | None, scale: tuple[float, float] | None
) -> _Task:
    from csrl_jax.results import comparison

    horizon, by, scores = min(group.horizon for group in groups), groups[0].by, {}
    for group in groups:
        found = comparison.scores(group, horizon, last, _RETURN)
        if total := found.get("cumulative"):
            found["average"] = total._replace(values=total.values / max(1, horizon))
        if measure not in found:
            raise InputError(f"Task {name!r} has no evaluation. Repeat its sweep with `evaluate`.")
        if not horizon or not np.isfinite(found[measure].values).all():
            raise InputError(f"Task {name!r} has a run that counted no episode. Train for longer.")
        scores[group.title] = found[measure]
    zero, one = scale or _own_scale(groups, horizon)
    return _Task(scores, {group.title: group.seeds for group in groups}, float(zero), float(one), horizon, by)


def _own_scale(groups: Sequence[Group], horizon: int) -> tuple[float, float]:
    """The range of the median curves, which no wild seed stretches. If they are flat, that of all curves.

    The range of the final scores would shrink to their noise when the methods tie, and grow with the seeds.
    """
    ends = axes.stretches(horizon, 10)
    if groups[0].by == axes.STEPS:
        curves = [group.over_steps(_RETURN, ends) for group in groups]
    else:
        parts = (np.split(group.curves(_RETURN), ends, axis=1)[:-1] for group in groups)
        curves = [np.transpose([part.mean(1) for part in own]) for own in parts]
    for values in (np.array([np.median(own, axis=0) for own in curves]), np.concatenate(curves)):
        if (high := np.nanmax(values)) - (low := np.nanmin(values)) > 1e-6 * abs(high):
            return low, high
    return low, low + max(1, abs(low))
