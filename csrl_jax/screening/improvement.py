"""Choosing a policy inside each restriction, which leaves current practice only on evidence.

It is policy iteration with two guards. An action needs some support in the log, as in safe policy
improvement with baseline bootstrapping (Laroche, Trichelair and Tachet des Combes, 2019). And advantages
are shrunk towards zero, by as much as the log's own ratio of noise to signal calls for.
"""

from typing import Any, NamedTuple

import numpy as np

from csrl_jax.screening.evaluation import Model, Problem, mixed

LEAST_SUPPORT = 10
_ROUNDS = 3
_PESSIMISM = 0.5
"""Posterior standard deviations that are taken off each advantage."""
_LOYALTY = 0.1
"""Prior standard deviations by which an action that practice always takes is preferred."""
_ANCHOR = 0.5
"""The weight of current practice in the values of a policy that is still being chosen."""
_SIGNIFICANCE = 1.0
"""Standard errors that are taken off the estimate of how much actions matter."""


class Advantages(NamedTuple):
    """How much better than usual each action is, in standard deviations of the prior.

    Attributes:
        coefficients: `float[M, A]`.
        doubt: one over the number of decisions that would weigh as much as the prior. If it is 0, the
            log does not show that actions matter, and the coefficients are 0.
    """

    coefficients: np.ndarray
    doubt: float


def scores(advantages: Any, doubt: Any, probabilities: Any, support: Any, xp: Any = np) -> Any:
    """`float[..., A]`, highest for the action to take. Those with little support rank last, by habit."""
    cautious = advantages + _PESSIMISM * (1 - 1 / xp.sqrt(1 + doubt * support)) + _LOYALTY * probabilities
    return xp.where(support >= LEAST_SUPPORT, cautious / (1 + abs(cautious)), probabilities - 3)


def importance(problem: Problem, policy: np.ndarray) -> np.ndarray:
    """`float[N]`: the weights with which the rows stand for `policy: int[P]`."""
    return problem.inverse_probability * (policy[problem.features.point] == problem.log.action)


class Chooser:
    """Policy iteration on the rows that are true in `train: bool[N]`."""

    def __init__(self, problem: Problem, train: np.ndarray, practice: Model):
        """`practice` is the model of those rows, unweighted."""
        self._problem, self._train, self._practice = problem, train, practice
        features, action = problem.features, problem.log.action
        self._weights = features.correction * (train & (problem.phase >= 0))
        used = np.flatnonzero(self._weights)
        used = used[np.argsort(action[used].astype(np.int16), kind="stable")]
        groups = np.split(used, np.searchsorted(action[used], np.arange(1, len(problem.log.actions))))
        self._grams = [features.gram(rows, self._weights[rows]) for rows in groups]
        # A smooth basis can diverge on another policy's values, so it improves on practice only once.
        self._rounds = min(_ROUNDS, problem.horizon) if problem.log.states else 1
        self._first = self._advantages(practice)

    def choose(self, allowed: np.ndarray) -> tuple[Advantages, np.ndarray]:
        """The advantages inside `allowed: bool[P, A]`, and the policy `int[P]` that they give."""
        advantages, policy = self._first, self._greedy(self._first, allowed)
        for _ in range(self._rounds - 1):
            model = self._problem.model(importance(self._problem, policy) * self._train)
            advantages = self._advantages(mixed(model, self._practice, _ANCHOR))
            policy, before = self._greedy(advantages, allowed), policy
            if (policy == before).all():
                break
        return advantages, policy

    def _greedy(self, advantages: Advantages, allowed: np.ndarray) -> np.ndarray:
        features = self._problem.features
        predicted = features.predict(advantages.coefficients)[:-1]
        ranked = scores(predicted, advantages.doubt, features.probabilities, features.support)
        return np.where(allowed, ranked, -np.inf).argmax(1)

    def _advantages(self, model: Model) -> Advantages:
        problem, features, weights = self._problem, self._problem.features, self._weights
        points, actions = features.probabilities.shape
        errors = problem.errors(problem.values(model))
        usual = features.solve(sum(self._grams), problem.total(slice(None), weights * errors))
        errors = weights * (errors - features.predict(usual)[features.point])

        sums = np.bincount(problem.pair, errors, points * actions).reshape(points, actions)
        evidence = features.total(sums - features.probabilities * sums.sum(1, keepdims=True))
        # Products of different rows' errors have mean zero unless actions matter, so they measure the signal.
        alone = errors**2 @ problem.surprise
        signal = features.spread @ (evidence**2).sum(1) - alone
        information = sum(map(features.information, self._grams))
        noise = errors @ errors / max(weights.sum(), 1)
        chance = alone / max(weights @ features.size[features.point], 1) * np.sqrt(2 * information)
        if noise < 1e-12 or signal <= _SIGNIFICANCE * chance:
            return Advantages(np.zeros_like(evidence), 0.0)
        prior = (signal - _SIGNIFICANCE * chance) / information
        shrunk = [features.solve(gram, evidence[:, a], noise / prior) for a, gram in enumerate(self._grams)]
        return Advantages(np.stack(shrunk, 1) / np.sqrt(prior), float(prior / noise))
