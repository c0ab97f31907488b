"""From the folds' trials to each policy's gain and interval, or to the reason why the log gives none."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from scipy import stats

from csrl_jax.screening.fold import REFUTED, Tested, Trial, cancelling, z_scores
from csrl_jax.screening.rows import Rows

LEAST_EPISODES = 20
MOST_UNSUPPORTED = 0.05
_DOUBTED = 2.3
"""Standard errors of evidence against the narrow estimate, from which the interval holds the wide one too."""
_PRECISE = 0.08
"""A standard error of the delayed effects that leaves little hidden, in standard deviations of returns."""
_GUARD = 1.645
"""Standard errors around the wide estimate that the interval holds, where it is only a guard."""
_MOST_CANCELLING, _LEFT_OVER = 3.0, 0.06
_UNSEEN = 3
"""Outcomes as extreme as the log's most extreme, which the heavily weighted rows may have missed by luck."""
_UNSTABLE, _WIDEST = 0.1, 2.5
"""A fold's luck also shapes the other folds' policies and values. That is taken to double the variance when
their policies differ from the final one at this share of the decisions, and never to pass this factor."""

T = TypeVar("T", Trial, Tested)


class Estimate(NamedTuple):
    """What the log says of one policy. Returns are in the reward's units.

    Attributes:
        value_error: the standard error of current practice's return plus `gain`.
        method: "narrow", "wide", or "both" if the interval holds those of both estimates.
        effective_episodes: how many equally weighted episodes would hold as much information.
        unsupported: the share of the policy's decisions that the log can say almost nothing about; among
            those at which the rule binds, if that is higher.
        shortfall: why there is too little data, in which case the gain and its errors are NaN; or "".
    """

    gain: float = np.nan
    low: float = np.nan
    high: float = np.nan
    value_error: float = np.nan
    method: str = ""
    effective_episodes: float = np.nan
    unsupported: float = np.nan
    shortfall: str = ""

    @property
    def verdict(self) -> str:
        if self.shortfall:
            return "too little data"
        return "better" if self.low > 0 else "worse" if self.high < 0 else "unclear"


def joined(folds: Sequence[T]) -> T:
    return type(folds[0])(*(np.concatenate(parts, -1) for parts in zip(*folds, strict=True)))


def too_few(episodes: int, least: int = LEAST_EPISODES) -> Estimate:
    return Estimate(shortfall=f"The log has {episodes} of the {least} episodes that an estimate needs.")


def _missing(agreement: np.ndarray, where: np.ndarray) -> float:
    """Agreement averages 1 where the policy's action had a chance. This is surely short of that."""
    return 1 - agreement[where].mean() - 3 * stats.sem(agreement[where]) if where.sum() > 1 else 0


def _unsupported(rows: Rows, tested: Tested, trial: Trial, binds: np.ndarray) -> float:
    reached = np.abs(trial.weight)
    shares = [trial.thin.mean(), reached @ trial.leads_to_thin / max(reached.sum(), 1e-300)]
    shares += [trial.thin[binds].mean()] if binds.any() else []
    if rows.horizon == 1:  # a state or a group that never had the policy's action has no weight
        shares.append(_missing(trial.weight, np.ones(len(binds), bool)))
    # A cohort draws its rules at random, so episodes under one rule stand for those that another confined.
    if not rows.log.drawn:
        departs, logger = trial.action != tested.usual, rows.logger[rows.point[tested.row]]
        large = [logger == each for each in np.flatnonzero(np.bincount(logger) > 0.05 * len(logger))]
        parts = [_missing(trial.agreement, where) for where in (binds, departs, *large)]
        shares += [missing for missing in parts if missing > 0.5]
        whole = _missing(trial.agreement, logger >= 0)
        # Estimated chances are rough, and logged ones do not describe what is left after rows were dropped.
        tolerated = 0.5 if rows.log.dropped else 0.1 if rows.probability is None else 0
        shares += [whole] if whole > tolerated else []
    return float(max(shares))


def _shortfall(rows: Rows, tested: Tested, trial: Trial, unsupported: float, effective: float) -> str:
    # Trees blur the edge of a fixed protocol, and take the decisions near it for random ones.
    blurred = rows.probability is None and not rows.log.states
    if tested.choice.sum() < LEAST_EPISODES or (blurred and tested.choice.mean() < 0.3):
        return "Current practice nearly always acts alike in like situations, so there is nothing to compare."
    if np.ptp(rows.log.returns) == 0 and np.ptp(rows.reward) == 0:
        return "Every logged episode had the same outcome."
    if unsupported > MOST_UNSUPPORTED:
        return f"The log has almost no cases like {unsupported:.0%} of the decisions that matter here."
    too_long = trial.weight.sum() > 1.5 * rows.horizon * len(trial.narrow)
    unbalanced = abs(z_scores(trial.imbalance)) > 3 and abs(trial.imbalance.mean()) > tested.practice.std()
    if too_long or unbalanced or cancelling(trial.weight) > _MOST_CANCELLING:
        return "The policy leads too far from the logged episodes for them to say how it would do."
    if effective < LEAST_EPISODES:
        return f"The estimate would rest on about {int(effective)} episodes, and it needs {LEAST_EPISODES}."
    return ""


def _against(tested: Tested, trial: Trial) -> float:
    """Standard errors of evidence against the narrow estimate."""
    return max(z_scores(tested.memory).max(), np.abs(z_scores(trial.delayed)).max())


def _method(tested: Tested, trial: Trial) -> str:
    if (against := _against(tested, trial)) > _DOUBTED:
        return "wide" if against > REFUTED else "both"
    # A test that found nothing counts only if it could have.
    return "narrow" if stats.sem(trial.delayed[1]) <= _PRECISE * tested.practice.std() + 1e-6 else "both"


def _unseen(rows: Rows, tested: Tested, trial: Trial) -> float:
    """The variance of some imagined rows, much as Agresti and Coull (1998) add successes and failures."""
    influence = trial.weight - rows.weight[tested.row]
    sides = np.maximum(influence, 0), np.maximum(-influence, 0)
    light, heavy = sorted(side @ side / max(side.sum(), 1e-300) for side in sides)
    typical = heavy - light / 2  # where both sides weigh alike, their skews largely cancel
    return _UNSEEN * (typical * np.abs(tested.residual).max() / len(trial.narrow)) ** 2


def _left_over(rows: Rows, tested: Tested, trial: Trial) -> float:
    """The variance of the confounding that trees miss, taken as a share of what they removed."""
    if rows.horizon > 1 or rows.probability is not None or rows.log.states:
        return 0.0
    shares = np.bincount(rows.action) / len(rows)
    naive = (trial.agreement > 0) / shares[rows.action[tested.row]]
    before, after = (x @ rows.tamed[tested.row] / max(x.sum(), 1e-9) for x in (naive, trial.weight))
    return float(_LEFT_OVER * (before - after)) ** 2


def _tail(terms: Sequence[np.ndarray]) -> float:
    """The chance beyond each end of an interval at which all of them hold together, 95 times in 100."""
    if len(terms) < 2:
        return 0.025
    centred = np.array(terms) - np.mean(terms, 1, keepdims=True)
    centred /= np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-300)
    variances, axes = np.linalg.eigh(centred @ centred.T)
    draws = np.random.default_rng(0).normal(size=(20_000, len(terms))) @ (axes * np.abs(variances) ** 0.5).T
    return min(0.025, stats.norm.sf(np.quantile(np.abs(draws).max(1), 0.95)))


def estimate(
    rows: Rows, tested: Tested, trials: Sequence[Trial], binds: np.ndarray, changed: Sequence[float]
) -> list[Estimate]:
    """For K policies, each with where its rule `binds: bool[K, P]`, and how often the folds `changed` it."""
    found, episode = [], rows.episode[tested.row]
    for trial, bound in zip(trials, binds, strict=True):
        weights = np.bincount(episode, np.abs(trial.weight))
        effective = float(weights.sum() ** 2 / max(weights @ weights, 1e-300))
        unsupported = _unsupported(rows, tested, trial, bound[rows.point[tested.row]])
        shortfall = _shortfall(rows, tested, trial, unsupported, effective)
        method = "" if shortfall else _method(tested, trial)
        found.append(
            Estimate(
                method=method, effective_episodes=effective, unsupported=unsupported, shortfall=shortfall
            )
        )

    terms = {
        k: {"narrow": [trial.narrow], "wide": [trial.wide], "both": [trial.narrow, trial.wide]}[
            found[k].method
        ]
        for k, trial in enumerate(trials)
        if found[k].method
    }
    tail = _tail([each[-1] for each in terms.values()])
    for k, each in terms.items():
        # Where weights cancel, the folds' values depend on each other just as their policies do.
        widening = max(min(1 + changed[k] / _UNSTABLE, _WIDEST), min(cancelling(trials[k].weight), 2))
        unseen = _unseen(rows, tested, trials[k]) + _left_over(rows, tested, trials[k])
        gains, errors = np.mean(each, 1), np.sqrt(widening * stats.sem(each, 1) ** 2 + unseen)
        margins = errors * stats.t.isf(tail, found[k].effective_episodes - 1)
        if len(each) == 2 and _against(tested, trials[k]) <= _DOUBTED:
            margins[1] = _GUARD * errors[1]
        value_error = np.sqrt(widening * stats.sem(each[-1] + tested.practice) ** 2 + unseen)
        gain = np.clip(gains[0], gains[-1] - errors[-1], gains[-1] + errors[-1])
        numbers = gain, (gains - margins).min(), (gains + margins).max(), value_error
        gain, low, high, value_error = (float(rows.unit * x) for x in numbers)
        found[k] = found[k]._replace(gain=gain, low=low, high=high, value_error=value_error)
    return found
