"""Each action's effect on the next outcome, by weighted and centred least squares (Boruvka et al., 2018).

Rows are weighted by one over their action's chance. The regression on the person's past then only takes out
noise: if the chances are right, it need not be. Errors are clustered by episode.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, special

from csrl_jax.base.columns import Columns
from csrl_jax.screening.encoding import Encoding, Scaling
from csrl_jax.screening.intervals import LEAST_EPISODES
from csrl_jax.screening.measurements import Measurements
from csrl_jax.screening.rows import Rows, running
from csrl_jax.screening.states import States

OVERALL, SLOPE = "all", "per unit"
_FEW_VALUES, _MOST_LEVELS, _ROWS_PER_CONTROL = 5, 12, 25
_LEAST_CHANCE, _LEAST_OVERLAP = 0.05, 0.3
"""Without probabilities, both actions need the first as their estimated chance, in the second of the rows."""
_UNSEEN = 2
"""Outcomes as extreme as the most extreme, which each arm may have missed by luck."""


class Effect(NamedTuple):
    """Of an action over the reference, where a `column` has some `level`. NaN for too little data.

    Attributes:
        p: the p-value of no effect.
        differs: that of the effect being the same at all of the column's levels.
        decisions: those that took either action.
    """

    action: Hashable
    column: str
    level: str
    decisions: int
    effect: float = np.nan
    low: float = np.nan
    high: float = np.nan
    p: float = np.nan
    differs: float = np.nan

    @property
    def verdict(self) -> str:
        if np.isnan(self.effect):
            return "too little data"
        return "higher" if self.low > 0 else "lower" if self.high < 0 else "unclear"


class _Fit(NamedTuple):
    effects: np.ndarray
    covariance: np.ndarray
    degrees: np.ndarray


@dataclass(frozen=True, eq=False)
class Trial:
    """N decisions, sorted by episode and step.

    Attributes:
        obs: `float[N, D]`, named by `columns`.
        chance: of the action taken.
        possible: `bool[N, A]`, the actions that had a chance.
        known: the chances were logged, and not estimated.
        controls: `float[N, C]`, more that foretells the outcome.
    """

    obs: np.ndarray
    columns: Columns
    labels: Sequence[Hashable]
    action: np.ndarray
    chance: np.ndarray
    possible: np.ndarray
    reward: np.ndarray
    step: np.ndarray
    known: bool = True
    controls: np.ndarray | None = None

    @classmethod
    def of(cls, rows: Rows, legal: np.ndarray, seed: int) -> "Trial":
        """`legal: bool[P, A]` is the hard mask at the points of `rows`."""
        log, possible, chance, controls = rows.log, legal[rows.point], rows.probability, None
        if chance is None:
            model = (States if log.states else Measurements)(
                rows, np.ones(len(rows), bool), np.random.default_rng(seed)
            )
            chance, possible = model.chance, possible & (model.habit[rows.point] >= _LEAST_CHANCE)
            controls = None if log.states else np.asarray(model.features)[rows.point, 1:]
        obs = rows.obs[rows.point].reshape(len(rows), -1).astype(np.float32)
        given = rows.action, chance, possible, rows.unit * rows.reward, rows.step
        return cls(
            obs,
            as_words(log.columns, log.states),
            log.actions,
            *given,
            rows.probability is not None,
            controls,
        )

    def effects(self, by: Sequence[str], reference: int) -> list[Effect]:
        found = []
        for action in (a for a in range(len(self.labels)) if a != reference):
            rows = self._compared(action, reference)
            for column in ("", *by):
                found += self._moderated(action, reference, rows, column)
        return found

    @cached_property
    def _episode(self) -> np.ndarray:
        return np.cumsum(self.step == 0) - 1

    @cached_property
    def _controls(self) -> np.ndarray:
        """The person's earlier outcomes stand for whatever sets people apart that the columns do not show."""
        tamed = np.clip(self.reward, *np.quantile(self.reward, [0.005, 0.995]))
        tamed -= tamed.mean()
        earlier = (running(tamed, self.step, 1.0) - tamed) / (self.step + 2)
        past = [earlier, np.roll(tamed, 1) * (self.step > 0), self.step]
        seen = Encoding.of(self.obs, self.columns)(self.obs)
        x = np.column_stack([*past, seen if self.controls is None else self.controls])
        x = Scaling.of(x)(x)
        return x[:, x.any(0)]

    def _compared(self, action: int, reference: int) -> np.ndarray:
        """The rows at which both had a chance, and one was taken. None, if that cannot be told."""
        both = self.possible[:, action] & self.possible[:, reference] & (self.chance < 1)
        if not both.any() or (not self.known and both.mean() < _LEAST_OVERLAP):
            return np.empty(0, int)
        # Where an action always had a chance, one over it averages 1 over the rows that took it.
        for each in (action, reference) if self.known else ():
            terms = np.bincount(self._episode[both], (self.action[both] == each) / self.chance[both] - 1)
            if terms.mean() < -max(4 * terms.std() / len(terms) ** 0.5, 0.02 * both.sum() / len(terms)):
                return np.empty(0, int)
        return np.flatnonzero(both & np.isin(self.action, (action, reference)))

    def _levels(self, column: str) -> Iterator[tuple[str, np.ndarray]]:
        """Words, a few numbers, or else thirds."""
        values = self.obs[:, self.columns.index(column)]
        distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
        if (words := self.columns.categories.get(column)) is not None or len(distinct) <= _FEW_VALUES:
            for value in np.sort(distinct[np.argsort(-counts, kind="stable")[:_MOST_LEVELS]]):
                yield words[int(value)] if words else f"{value:g}", values == value
        else:
            cuts = sorted({float(f"{x:.3g}") for x in np.nanquantile(values, [1 / 3, 2 / 3])})
            names = [
                f"at most {cuts[0]:g}",
                *(f"{cuts[0]:g} to {x:g}" for x in cuts[1:]),
                f"above {cuts[-1]:g}",
            ]
            places = np.where(np.isnan(values), -1, np.searchsorted(np.array(cuts, np.float32), values))
            yield from ((name, places == i) for i, name in enumerate(names))
        if np.isnan(values).any():
            yield "missing", np.isnan(values)

    def _moderated(self, action: int, reference: int, rows: np.ndarray, column: str) -> list[Effect]:
        levels = dict(self._levels(column)) if column else {OVERALL: np.ones(len(self.step), bool)}
        found = {x: Effect(self.labels[action], column, x, int(at[rows].sum())) for x, at in levels.items()}
        enough = {x: at for x, at in levels.items() if self._has_enough(rows[at[rows]], action)}
        if not enough:
            return list(found.values())
        flags = np.column_stack(list(enough.values()))
        fit = self._fit(rows[flags[rows].any(1)], action, flags)
        differs = _differs(fit) if len(enough) > 1 else np.nan
        found |= {x: found[x]._replace(**_interval(fit, i), differs=differs) for i, x in enumerate(enough)}
        if column and column not in self.columns.categories and len(enough.keys() - {"missing"}) > 1:
            values = self.obs[:, self.columns.index(column)]
            rows = rows[~np.isnan(values[rows])]
            scaling = Scaling.of(values[rows, None])
            if np.isfinite(scale := float(scaling.scale[0])):
                fit = self._fit(
                    rows, action, np.column_stack([np.ones(len(values)), scaling(values[:, None])])
                )
                fit = _Fit(fit.effects / scale, fit.covariance / scale**2, fit.degrees[[0, 0]])
                found[SLOPE] = Effect(self.labels[action], column, SLOPE, len(rows), **_interval(fit, 1))
        return list(found.values())

    def _has_enough(self, rows: np.ndarray, action: int) -> bool:
        arms = rows[self.action[rows] == action], rows[self.action[rows] != action]
        return min(map(self._effective, arms)) >= LEAST_EPISODES / 2

    def _effective(self, rows: np.ndarray) -> float:
        """How many equally weighted episodes these rows are worth."""
        weights = np.bincount(self._episode[rows], 1 / self.chance[rows])
        return weights.sum() ** 2 / max(weights @ weights, 1e-300)

    def _fit(self, rows: np.ndarray, action: int, moderators: np.ndarray) -> _Fit:
        taken, weights, f = self.action[rows] == action, 1 / self.chance[rows], moderators[rows].astype(float)
        controls = self._controls[rows, : len(rows) // _ROWS_PER_CONTROL]
        x = np.column_stack([(taken - 0.5)[:, None] * f, f, controls])
        y, size = self.reward[rows] - self.reward[rows].mean(), f.shape[1]
        inverse = linalg.pinvh((x.T * weights) @ x, rtol=1e-10)
        projected = x @ inverse
        coefficients = (weights * y) @ projected
        # A row pulls the fit toward itself, which hides that share of its error.
        errors = (y - x @ coefficients) / np.maximum(1 - weights * (projected * x).sum(1), 0.1)
        pulls = projected[:, :size] * weights[:, None]
        scores = np.stack([np.bincount(self._episode[rows], each * errors) for each in pulls.T])
        typical = sum(
            ((pulls[arm] ** 2).sum(0) / np.maximum(np.abs(pulls[arm]).sum(0), 1e-300)) ** 2
            for arm in (taken, ~taken)
        )
        unseen = _UNSEEN * typical * max(np.abs(errors).max(), 1e-100) ** 2
        # Few episodes may hold most of an estimate's variance (Satterthwaite, 1946).
        shares = np.stack([np.bincount(self._episode[rows], each**2) for each in pulls.T])
        degrees = np.maximum(shares.sum(1) ** 2 / (shares**2).sum(1) - 1, 2)
        return _Fit(coefficients[:size], scores @ scores.T + np.diag(unseen), degrees)


def as_words(columns: Columns, states: int | None) -> Columns:
    """A numbered state's number says nothing of it."""
    return Columns(columns, {columns[0]: ()}) if states else columns


def _interval(fit: _Fit, i: int) -> dict[str, Any]:
    effect, error = fit.effects[i], fit.covariance[i, i] ** 0.5
    margin = error * special.stdtrit(fit.degrees[i], 0.975)
    p = 2 * special.stdtr(fit.degrees[i], -abs(effect) / error)
    return {
        "effect": float(effect),
        "low": float(effect - margin),
        "high": float(effect + margin),
        "p": float(p),
    }


def _differs(fit: _Fit) -> float:
    """Hotelling's test that the levels' effects are equal."""
    contrasts = np.diff(np.eye(len(fit.effects)), axis=0)
    gaps, size, degrees = contrasts @ fit.effects, len(contrasts), fit.degrees.min()
    square, left = (
        gaps @ np.linalg.solve(contrasts @ fit.covariance @ contrasts.T, gaps),
        max(degrees - size + 1, 1),
    )
    return float(special.fdtrc(size, left, square * left / (degrees * size)))


def notable(trial: Trial, reference: int) -> list[Effect]:
    """Each action's overall effect, and its effects by every column that changes them beyond all the luck."""
    found = trial.effects(trial.columns, reference)
    tests = {(x.action, x.column): x.differs for x in found if np.isfinite(x.differs)}
    shown = {key for key, p in tests.items() if p < 0.05 / len(tests)}
    return [x for x in found if not x.column or ((x.action, x.column) in shown and x.level != SLOPE)]
