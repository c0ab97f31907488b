"""A rule's gain over `U`, its interval and its verdict, from the evidence of one run or of several.

The runs of a study are the last axis of `Evidence.total`. Any axes before it are separate studies.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from csrl_jax.results.evidence import Evidence

# One run has no others to show up skewed noise, so its interval is nominally 97.5%.
_ONE_RUN = 0.9875
# The bias allowed for, in standard errors of one run. Unlike noise, it does not shrink with more seeds.
_BIAS = 0.15
# The skewness of one return that is allowed for beyond what the sample shows. Few episodes may hide it all.
_UNSEEN_SKEW = 1.5
# Candidates for the variance of the true gain over seeds, relative to that of a run with weight 1.
_SPREADS = np.concatenate([[0], np.geomspace(1e-3, 1e2, 16)])
_TINY = 1e-100


class Gain(NamedTuple):
    """The ends are NaN where the data support no interval."""

    gain: np.ndarray
    low: np.ndarray
    high: np.ndarray
    verdict: np.ndarray


def _sum(values: np.ndarray) -> np.ndarray:
    return values.sum(-1, keepdims=True)


def _skewed(quantile: np.ndarray, skewness: np.ndarray) -> np.ndarray:
    """Skewed noise makes one tail heavier. This adds the Cornish-Fisher term for it, for use on both.

    The term is raised by half, since a sample seldom holds the outliers that would show all of its skew.
    """
    return quantile + np.abs(skewness) * (2 * quantile**2 + 1) / 4


def _within_one_run(evidence: Evidence) -> tuple[np.ndarray, np.ndarray]:
    """The gains that leave the weighted noise within its own standard errors of zero (Fieller's method)."""
    total, weight = _sum(evidence.total), _sum(evidence.weight)
    skewness = _sum(evidence.skewness * (evidence.weight > 0))
    quantile = _skewed(stdtrit(_sum(evidence.episodes) - 1, _ONE_RUN), skewness)
    square, linear, constant = np.moveaxis(evidence.noise.sum(-3), -1, 0) * quantile**2
    a, b, c = weight**2 - square, -2 * total * weight - linear, total**2 - constant
    reach = np.where(a > 0, np.sqrt(np.maximum(b * b - 4 * a * c, 0)), np.nan)
    return ((-b - reach) / (2 * a)).min(-1), ((-b + reach) / (2 * a)).max(-1)


def _evened(gains: np.ndarray, weight: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """The runs' weights under the likeliest random-effects model: more equal, the more the seeds differ."""
    scaled = np.multiply.outer(_SPREADS, weight)
    weights = weight / (1 + scaled)
    mean = _sum(weights * gains) / _sum(weights)
    misfit = _sum(np.log1p(scaled) + weights * (gains - mean) ** 2 / (_sum(variance) / _sum(weight) + _TINY))
    return np.take_along_axis(weights, misfit.argmin(0)[None], axis=0)[0]


def _over_seeds(evidence: Evidence, drawn: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean gain of a seed, and an interval that spans those of two ways to average the runs.

    Pooling the runs is unbiased when seeds are alike. When they differ it leans to the seeds in which
    the selector kept both learners busy, which evened weights correct at the cost of a bias of their own.
    """
    weight = np.maximum(evidence.weight, _TINY)
    gains, seeds = evidence.total / weight, _sum(evidence.weight > 0)
    pooled = (_sum(evidence.total) / _sum(weight))[..., None]
    square, linear, constant = np.moveaxis(evidence.noise, -1, 0)
    variances = np.maximum((square * pooled + linear) * pooled + constant, 0)

    shares = np.stack([weight, _evened(gains, weight, variances[..., 0])])
    shares /= _sum(shares)
    means = _sum(shares * gains)
    # The jackknife over seeds. A few seeds may agree by luck, so the noise within them sets a least width.
    between = _sum((shares * (gains - means) / (1 - shares)) ** 2) * (seeds - 1) / seeds
    within = ((shares / weight)[..., None] ** 2 * variances).sum(-2).max(-1, keepdims=True)
    episodes, seen = _sum(evidence.episodes), _sum(evidence.skewness * shares**3) / _sum(shares**2) ** 1.5
    quantile = _skewed(stdtrit(episodes - 1, 0.975), drawn * (np.abs(seen) + _UNSEEN_SKEW / episodes**0.5))
    half = np.maximum(
        stdtrit(seeds - 1, 0.975) * np.sqrt(between), quantile * np.sqrt(within * (1 + seeds * _BIAS**2))
    )
    return means[1, ..., 0], (means - half).min(0)[..., 0], (means + half).max(0)[..., 0]


def _stuck_at_the_bottom(evidence: Evidence) -> np.ndarray:
    """Whether the rule only ever earned the lowest return, and `U` rose first too often for chance.

    This sign test needs five seeds, unless the selector drew at random. It finds what a t interval misses
    when `U`'s few rises vary in size.
    """
    stuck = evidence.rule_highest.max(-1) == evidence.lowest.min(-1)
    return stuck & (evidence.chance.prod(-1) <= 0.05)


def estimate(evidence: Evidence, *, drawn: bool = False) -> Gain:
    """The gain with its 95% interval: over seeds, or within the run if only one compares the learners.

    If the learners were `drawn` by `Randomised`, a rule may have few episodes even over several seeds, so
    their interval also allows for skewed returns.
    """
    seeds = (evidence.weight > 0).sum(-1)
    # Too few seeds or episodes give NaN, which stands for no interval.
    with np.errstate(divide="ignore", invalid="ignore"):
        gain, *ends = _over_seeds(evidence, drawn)
        low, high = np.where(seeds > 1, ends, _within_one_run(evidence))
    gain = np.where(seeds > 0, gain, np.nan)
    stuck = _stuck_at_the_bottom(evidence) & (low < 0)
    gain, high = (np.where(stuck, np.minimum(each, 0), each) for each in (gain, high))
    return Gain(gain, low, high, np.select([low > 0, (high < 0) | stuck], ["helpful", "harmful"], "unclear"))
