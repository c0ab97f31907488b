"""The return of a policy, from logged rows that are weighted to stand for it.

Values are linear in the features, and are found by backward induction on weighted least squares. Those
fitted on some episodes are corrected by their errors on others, each weighted by how much more often the
policy would be there. That is the doubly robust estimate of Kallus and Uehara (2020).

All steps share one model, except the last step of a log with a time limit, which may pay differently.
"""

from typing import Any, NamedTuple

import numpy as np

from csrl_jax.logs.log import Log
from csrl_jax.screening.features import SMALLEST_PROBABILITY, Features

_STRETCHES = 5
_LARGEST = 1e12
"""Least squares can diverge over a long horizon. This keeps the numbers finite until that is noticed."""


class Moments(NamedTuple):
    """Sums over weighted rows: of the features times themselves, the next features, and the reward."""

    gram: Any
    moves: Any
    reward: np.ndarray

    def plus(self, other: "Moments", weight: float = 1.0) -> "Moments":
        return Moments(*(mine + weight * theirs for mine, theirs in zip(self, other, strict=True)))


Model = list[Moments]
"""The moments of each phase: the ordinary steps, and then any last step under a time limit."""


def mixed(model: Model, other: Model, weight: float = 1.0) -> Model:
    return [mine.plus(theirs, weight) for mine, theirs in zip(model, other, strict=True)]


class Values(NamedTuple):
    """Coefficients of the return to come.

    Attributes:
        first: `float[M]`, at an episode's start.
        before, after: `float[M, B]`, before and after a step, averaged over each of B stretches of steps.
    """

    first: np.ndarray
    before: np.ndarray
    after: np.ndarray


class Problem:
    """A log, arranged for least squares. Rewards are in units of `unit`, so that their scale is no matter.

    Attributes:
        horizon: the length of the longest episode, over which returns are counted.
        limited: whether so many episodes have that length that it is taken as a time limit.
        phase: `int[N]`, each row's; -1 if the row is left out because what follows it is unknown.
        pair: `int[N]`, each row's point and action as one number.
        inverse_probability: `float[N]`, of each row's action.
        surprise: `float[N]`, the squared length of the row's features times its action less the expected one.
    """

    def __init__(self, log: Log, features: Features):
        self.log, self.features = log, features
        self.unit = float(np.abs(log.reward).max()) or 1.0
        self.reward = log.reward / self.unit
        self.starts = features.point[log.step == 0]
        self.pair = features.point * len(log.actions) + log.action
        modelled = features.probabilities.ravel()[self.pair]
        self.inverse_probability = features.correction / np.maximum(modelled, SMALLEST_PROBABILITY)
        collision = (features.probabilities**2).sum(1)
        self.surprise = features.size[features.point] * (1 - 2 * modelled + collision[features.point])

        running = np.bincount(log.step)
        self.horizon = len(running)
        self.limited = bool(running[-1] >= max(5, 0.01 * log.episodes))
        self.phase = np.where(features.known, 0, -1)
        # Values change with the time left. They are kept for a few stretches with about as many rows each.
        earlier = np.cumsum(running) - running
        self._stretch = np.unique(_STRETCHES * earlier // len(log), return_inverse=True)[1]
        self._step_phase = np.zeros(self.horizon, int)
        if self.limited:
            self._step_phase[-1] = self.phase[log.step == self.horizon - 1] = min(1, self.horizon - 1)
            self._stretch[-1] = self._stretch[-2] + 1 if self.horizon > 1 else 0
        self.stretch_phase = np.zeros(self._stretch[-1] + 1, int)
        self.stretch_phase[-1] = self._step_phase[-1]
        self._share = running / np.bincount(self._stretch, running)[self._stretch]

    def total(self, rows: Any, weights: np.ndarray) -> np.ndarray:
        """The weighted sum of some rows' features."""
        return self.features.total(np.bincount(self.features.point[rows], weights, len(self.features.points)))

    def model(self, weights: np.ndarray) -> Model:
        """From `float[N]`, each row's weight."""
        used, model = np.flatnonzero(weights), []
        for phase in range(self._step_phase[-1] + 1):
            rows = used[self.phase[used] == phase]
            reward = self.total(rows, weights[rows] * self.reward[rows])
            model.append(Moments(*self.features.moments(rows, weights[rows]), reward))
        return model

    def values(self, model: Model) -> Values:
        solve = self.features.solve
        steps = [(solve(part.gram, part.reward), solve(part.gram, part.moves)) for part in model]
        value = np.zeros(len(self.features.spread))
        before, after = np.zeros((2, len(self.stretch_phase), len(value)))
        for step in reversed(range(self.horizon)):
            reward, moves = steps[self._step_phase[step]]
            after[self._stretch[step]] += self._share[step] * value
            value = _bounded(reward + moves @ value, step)
            before[self._stretch[step]] += self._share[step] * value
        return Values(value, before.T, after.T)

    def visits(self, model: Model) -> np.ndarray:
        """`float[M, B]`: the expected sum of the features over an episode's steps in each stretch."""
        onward = self.features.solve(model[0].gram, model[0].moves).T
        here = self.total(self.log.step == 0, np.full(len(self.starts), 1 / len(self.starts)))
        visits = np.zeros((len(self.stretch_phase), len(here)))
        for step in range(self.horizon):
            visits[self._stretch[step]] += here
            here = _bounded(onward @ here, step)
        return visits.T

    def errors(self, values: Values) -> np.ndarray:
        """`float[N]`: each row's temporal-difference error, at its own step."""
        features, stretch = self.features, self._stretch[self.log.step]
        after = features.predict(values.after)[features.next_point, stretch]
        return self.reward + after - features.predict(values.before)[features.point, stretch]

    def influence(self, model: Model, visits: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """`float[rows, B]`: how many of the policy's steps in each stretch a row of weight 1 stands for."""
        ratios = np.zeros_like(visits)
        for phase, part in enumerate(model):
            ratios[:, self.stretch_phase == phase] = self.features.solve(
                part.gram, visits[:, self.stretch_phase == phase]
            )
        same_phase = self.phase[rows, None] == self.stretch_phase
        return self.features.predict(ratios, self.features.point[rows]) * same_phase

    def estimates(self, values: Values, rows: np.ndarray, influence: np.ndarray) -> np.ndarray:
        """`float[episodes]`: an estimate of the policy's return from each episode that `rows` are among."""
        features = self.features
        after = features.predict(values.after, features.next_point[rows])
        errors = self.reward[rows, None] + after - features.predict(values.before, features.point[rows])
        corrections = np.bincount(self.log.episode[rows], (influence * errors).sum(1), len(self.starts))
        return features.predict(values.first, self.starts) + len(self.starts) * corrections


def _bounded(coefficients: np.ndarray, step: int) -> np.ndarray:
    return coefficients if step % 4 else np.minimum(np.maximum(coefficients, -_LARGEST), _LARGEST)
