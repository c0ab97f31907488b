"""Models for numbered states, each of which has its own counts and means.

Advantages are shrunk towards zero, by as much as the log's own ratio of noise to signal calls for. An action
needs some support, as in baseline bootstrapping (Laroche, Trichelair and Tachet des Combes, 2019).
"""

from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np
from scipy import sparse

from csrl_jax.base.columns import Numbers
from csrl_jax.screening.models import Effects, Matrix, supported_first
from csrl_jax.screening.rows import Rows

MOST_VALUES = 1000
"""States with a value of their own. The rarer ones share one."""
_FEW, _LEAST_EPISODES = 32, 3
_PESSIMISM = 0.5
"""Posterior standard deviations that are taken off each advantage."""
_LOYALTY = 0.1
"""Prior standard deviations by which an action that practice always takes is preferred."""


class Table(NamedTuple):
    """`scores: float[S + 1, A]` for the sorted `states: int[S]`, and then for all others."""

    states: np.ndarray
    scores: np.ndarray

    def __call__(self, obs: Numbers, xp: ModuleType = np) -> Numbers:
        states = xp.append(self.states, np.iinfo(np.int32).max)
        place = xp.searchsorted(states, obs, **({} if xp is np else {"method": "scan_unrolled"}))
        return xp.asarray(self.scores)[xp.where(states[place] == obs, place, len(self.states))]


def are_shared(state: np.ndarray, episode: np.ndarray, count: int) -> np.ndarray:
    """`bool[count]`: the states that a table may list. A rarer one would show what was done to a person."""
    visitors = np.unique(state.astype(np.int64) << 32 | episode) >> 32
    return np.bincount(visitors, minlength=count) >= _LEAST_EPISODES


class States:
    """A `Model` of the rows that are `train: bool[N]`."""

    confounders: np.ndarray | None = None

    def __init__(self, rows: Rows, train: np.ndarray, rng: np.random.Generator):
        self._rows, self._train, self.rounds = rows, train, min(3, rows.horizon)
        self._states, self._state = np.unique(rows.obs, return_inverse=True)
        self._shape = count, actions = len(self._states), len(rows.log.actions)
        state = self._state[rows.point]
        self._pair = state * actions + rows.action

        self._counts = self._by_pair(1.0 * train)
        self._overall = self._counts.sum(0) / train.sum()
        smoothed = self._counts + 0.01 * self._overall  # ties go to what is more usual elsewhere
        self._habit = smoothed / smoothed.sum(1, keepdims=True)
        self.habit, self.support = self._habit[self._state], self._counts[self._state]
        cell = np.unique(self._state.astype(np.int64) << 32 | rows.logger, return_inverse=True)[1][rows.point]
        taken = np.unique(cell * actions + rows.action, return_inverse=True)[1]
        counted = np.bincount(taken)[taken] / np.bincount(cell)[cell]
        self.chance = counted if rows.probability is None else rows.probability

        self._shared = are_shared(state[train], rows.episode[train], count)
        rank = np.argsort(np.argsort(-np.bincount(state, minlength=count), kind="stable"))
        columns, points = np.minimum(rank, MOST_VALUES - 3)[self._state], np.arange(len(rows.obs))
        ones = np.ones(len(points))
        own = sparse.csr_array((ones, (points, columns)))
        features = sparse.hstack([own, sparse.csr_array(ones[:, None])], format="csr")
        self.features = self.plain = features.toarray() if count <= _FEW else features

    def _by_pair(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._pair, values, np.prod(self._shape)).reshape(self._shape)

    def effects(self, errors: np.ndarray) -> Effects:
        pair, state = self._pair, self._pair // self._shape[1]
        usual = self._by_pair(errors * self._train).sum(1) / np.maximum(self._counts.sum(1), 1)
        # Rows of one state and action differ in weight only through something that the state does not show.
        weights = self._train * self._rows.weight / self.chance
        weights *= (self._by_pair(weights) / np.maximum(self._by_pair(weights**2), 1e-300)).ravel()[pair]
        counts, errors = self._by_pair(weights), weights * (errors - usual[state])
        evidence = self._by_pair(errors)
        shares = counts / np.maximum(counts.sum(1, keepdims=True), 1e-300)
        evidence -= shares * evidence.sum(1, keepdims=True)

        # Products of different rows' errors have mean zero unless actions matter, so they measure the signal.
        alone = errors**2 @ (1 - 2 * shares + (shares**2).sum(1, keepdims=True)).ravel()[pair]
        information, noise = (counts**2).sum(), errors @ errors / weights.sum()
        signal = (evidence**2).sum() - alone - alone / weights.sum() * np.sqrt(2 * information)
        advantages, cautious = np.zeros(self._shape), _LOYALTY * self._habit
        if signal > 0 and noise > 1e-12:
            prior = signal / information
            advantages = evidence / (counts + noise / prior)
            cautious += advantages / np.sqrt(prior) + _PESSIMISM * (1 - (1 + counts * prior / noise) ** -0.5)
        scores = supported_first(cautious, self._habit, self._counts)
        table = Table(self._states[self._shared], np.vstack([scores[self._shared], self._overall - 3]))
        return Effects(advantages[self._state], table(self._rows.obs), table)

    def features_for(self, policy: np.ndarray, effects: Effects) -> Matrix:
        return self.features

    @staticmethod
    def pooled(rankings: Sequence[Table]) -> Table:
        """Only the order of the actions is kept, since the scores would show the log's means."""
        states = np.unique(np.concatenate([table.states for table in rankings]))
        scores = np.median([table(np.append(states, -1)) for table in rankings], 0)
        order = np.argsort(np.argsort(-scores, 1, kind="stable"), 1)
        return Table(states.astype(np.int32), -order.astype(np.float32))
