"""Cross-fitting: each part of the episodes judges the policies that were chosen on the other parts."""

import functools
from typing import NamedTuple

import numpy as np
from scipy import stats

from csrl_jax.screening.evaluation import Model, Moments, Problem, mixed
from csrl_jax.screening.improvement import Advantages, Chooser, importance

FOLDS = 5
LEAST_EPISODES = 20
MOST_UNSUPPORTED = 0.05
_LEAST_SUPPORT = 3
_MOST_CANCELLING = 1.5
"""The limit on the sum of the rows' absolute weights over their sum, which is 1 for an average."""
_ROUNDING = 1e-4
"""A gain below this share of an episode's rewards may be only the rounding of float32 features."""
_UNSTABLE = 0.1
"""A fold's luck also shapes the other folds' policies, which can double the variance. It is taken to do so
in full when the folds' policies differ from the final one at this share of the decisions."""
_FALLBACK = 1e-4
"""The weight of all rows beside those that agree with a policy. It decides only where none agrees."""


class Estimate(NamedTuple):
    """One restriction's policy, and what the log says of it. Returns are in the reward's units.

    Attributes:
        policy: `int[P]`, chosen on all episodes.
        value_error: the standard error of current practice's mean return plus `gain`.
        effective_episodes: how many equally weighted episodes would hold as much information.
        unsupported: the share of the policy's decisions that the log can say almost nothing about; among
            those at which the rule binds, if that is higher.
        shortfall: why there is too little data, in which case the gain and its errors are NaN; or "".
    """

    advantages: Advantages
    policy: np.ndarray
    gain: float = np.nan
    low: float = np.nan
    high: float = np.nan
    value_error: float = np.nan
    effective_episodes: float = np.nan
    unsupported: float = np.nan
    shortfall: str = ""


class _Trial(NamedTuple):
    """What one fold says of a policy.

    Attributes:
        returns: `float[episodes]`, an estimate from each held-out episode, and 0 for the others.
        weight: `float[episodes]`, how much of the estimate rests on each.
        visits: `float[M, B]`, the policy's.
        extrapolates: the estimate is no average of logged rows, but a difference of large terms.
    """

    returns: np.ndarray
    weight: np.ndarray
    visits: np.ndarray
    extrapolates: bool


class _Fold:
    """One split of the episodes."""

    def __init__(self, problem: Problem, held_out: np.ndarray, everything: Model):
        self._problem, self._held_out = problem, held_out
        self.test = held_out[problem.log.episode]
        self.practice = problem.model(1.0 * ~self.test)
        pooled = functools.reduce(Moments.plus, everything)
        self._fallback = [part.plus(pooled, _FALLBACK) for part in everything]

    def trial(self, weights: np.ndarray, trained: Model) -> _Trial:
        """Judge the policy for which the rows have `weights`. `trained` is its model on the other folds."""
        problem, tested = self._problem, weights * self.test
        trained = mixed(trained, self._fallback, _FALLBACK)
        # Visits come from all rows: a fold alone would miss many states.
        whole = mixed(trained, problem.model(tested))
        rows, visits = np.flatnonzero(tested), problem.visits(whole)
        influence = weights[rows, None] * problem.influence(whole, visits, rows)
        returns = problem.estimates(problem.values(trained), rows, influence) * self._held_out
        each = influence.sum(1)
        possible = abs(returns[self._held_out].mean()) <= 2 * problem.horizon
        averages = np.abs(each).sum() <= _MOST_CANCELLING * each.sum()
        weight = np.bincount(problem.log.episode[rows], np.abs(each), len(returns))
        return _Trial(returns, weight, visits, not (possible and averages))


def _unsupported(
    problem: Problem, everything: Model, visits: np.ndarray, policy: np.ndarray, binds: np.ndarray
) -> float:
    """The share of the policy's decisions with little support: among all, or where the rule binds."""
    features, phase = problem.features, problem.phase
    gram = sum(part.gram for part in everything)
    often = np.maximum(features.predict(features.solve(gram, visits.sum(1)))[features.point], 0) * (
        phase >= 0
    )
    thin = (features.support[np.arange(len(policy)), policy] < _LEAST_SUPPORT)[features.point]
    agrees, shares = importance(problem, policy), [0.0]
    for where in (often, often * binds[features.point], often * (phase == 1)):
        if (count := where.sum()) > 0:
            # Importance weights average 1, unless the model of practice imagines choices that it never makes.
            missing = 1 - where @ agrees / count
            shares += [where @ thin / count, missing if missing > 0.5 else 0]
    return float(max(shares))


def _shortfall(unsupported: float, extrapolates: bool, effective: float) -> str:
    if unsupported > MOST_UNSUPPORTED:
        return f"The log has almost no cases like {unsupported:.0%} of the decisions that matter here."
    if extrapolates:
        return "The policy leads too far from the logged episodes for them to say how it would do."
    if effective < LEAST_EPISODES:
        return f"The estimate would rest on about {int(effective)} episodes, and it needs {LEAST_EPISODES}."
    return ""


def estimate(
    problem: Problem, allowed: np.ndarray, binds: np.ndarray, rng: np.random.Generator
) -> list[Estimate]:
    """For each of K restrictions, from its masks `bool[K, P, A]` and where it binds, `bool[K, P]`."""
    log = problem.log
    ones, episodes = np.ones(len(log)), log.episodes
    everything = problem.model(ones)
    chosen = [Estimate(*each) for each in map(Chooser(problem, ones > 0, everything).choose, allowed)]
    if episodes < LEAST_EPISODES:
        reason = f"The log has {episodes} of the {LEAST_EPISODES} episodes that an estimate needs."
        return [each._replace(shortfall=reason) for each in chosen]

    assigned = rng.permutation(episodes) % FOLDS
    practice = np.zeros(episodes)
    returns, weights = np.zeros((2, len(allowed), episodes))
    unsupported, changed, extrapolates = np.zeros((3, len(allowed)))
    for number in range(FOLDS):
        fold = _Fold(problem, assigned == number, everything)
        practice += fold.trial(ones, fold.practice).returns
        chooser = Chooser(problem, ~fold.test, fold.practice)
        for k, mask in enumerate(allowed):
            policy = chooser.choose(mask)[1]
            agrees = importance(problem, policy)
            trial = fold.trial(agrees, problem.model(agrees * ~fold.test))
            returns[k] += trial.returns
            weights[k] += trial.weight
            extrapolates[k] += trial.extrapolates
            unsupported[k] += _unsupported(problem, everything, trial.visits, policy, binds[k]) / FOLDS
            changed[k] += (policy != chosen[k].policy)[problem.features.point].mean() / FOLDS

    estimates = []
    for k, each in enumerate(chosen):
        effective = float(weights[k].sum() ** 2 / max(weights[k] @ weights[k], 1e-300))
        shortfall = _shortfall(unsupported[k], extrapolates[k] > 0, effective)
        each = each._replace(effective_episodes=effective, unsupported=unsupported[k], shortfall=shortfall)
        if not shortfall:
            gains = (returns[k] - practice) * problem.unit
            widening = np.sqrt(1 + min(1, changed[k] / _UNSTABLE))
            gain, margin = gains.mean(), widening * stats.sem(gains) * stats.t.ppf(0.975, effective - 1)
            margin = max(margin, _ROUNDING * np.abs(log.reward).sum() / episodes)
            error = widening * stats.sem(gains + log.returns)
            each = each._replace(gain=gain, low=gain - margin, high=gain + margin, value_error=error)
        estimates.append(each)
    return estimates
