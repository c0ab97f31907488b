"""Statistics over seeds. Arrays have seeds on their first axis."""

import functools
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import optimize, special

# The share of the seeds that each statistic leaves out at either end.
STATISTICS = {"mean": 0.0, "iqm": 0.25}
_DRAWS = 2000


def smooth(curves: np.ndarray, window: int) -> np.ndarray:
    """The mean of each episode and the `window - 1` before it: `float[S, E] -> float[S, E]`."""
    means = pd.DataFrame(curves.T).rolling(window, min_periods=1).mean().to_numpy().T
    return np.where(np.isnan(curves), np.nan, means)


def mean_interval(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean, and the ends of its 95% Student's t interval. One seed gives no width."""
    mean, count = samples.mean(0), len(samples)
    half = special.stdtrit(count - 1, 0.975) * samples.std(0, ddof=1) / np.sqrt(count) if count > 1 else 0.0
    return mean, mean - half, mean + half


def complete(curves: np.ndarray) -> np.ndarray:
    """`float[S, E]` in the episodes for which every seed has a value. No seed is ever left out."""
    return curves[:, ~np.isnan(curves).any(0)]


def trimmed_interval(samples: np.ndarray, trim: float) -> tuple[float, float, float]:
    """The mean of `float[S]` without a share `trim` of whole seeds at either end, and its 95% interval.

    This is Yuen's t interval, and with nothing trimmed Student's. Its ends are NaN below two seeds.
    A percentile bootstrap would miss the truth in a quarter of all studies with three seeds.
    """
    if len(samples) < 2:
        return float(samples[0]) if len(samples) else np.nan, np.nan, np.nan
    if np.isnan(samples).any():  # sorted last, it could be trimmed as if it were the best
        return np.nan, np.nan, np.nan
    cut = int(trim * len(samples))
    kept = np.sort(samples)[cut : len(samples) - cut]
    squares = len(samples) * np.clip(samples, kept[0], kept[-1]).var()
    half = special.stdtrit(len(kept) - 1, 0.975) * np.sqrt(squares / (len(kept) * (len(kept) - 1)))
    return float(kept.mean()), float(kept.mean() - half), float(kept.mean() + half)


def _trimmed(ordered: np.ndarray, weights: np.ndarray, trim: float) -> np.ndarray:
    """The mean of sorted `float[N]` without a share `trim` of the `weights: float[..., N]` at either end."""
    kept = np.diff(np.clip(np.cumsum(weights, -1), trim, 1 - trim), prepend=trim)
    return kept @ ordered / (1 - 2 * trim)


@functools.lru_cache(maxsize=8)
def _bootstrap_weights(sizes: tuple[int, ...]) -> np.ndarray:
    """`float[_DRAWS, N + T]`: for each task its seeds' weights, and then that of its part of one more run."""
    rng = np.random.default_rng(0)
    return np.hstack([rng.dirichlet([1] * size + [1 / len(sizes)], _DRAWS) for size in sizes]) / len(sizes)


def stratified_interval(tasks: Sequence[np.ndarray], trim: float) -> tuple[float, float, float]:
    """The trimmed mean of all tasks' normalised scores, and its 95% interval. Every task weighs the same.

    A percentile bootstrap is too narrow with few seeds, so each end is the further of two. Yuen's t
    interval, from the variance within tasks, allows for a spread that is poorly known. A Bayesian bootstrap
    within tasks allows for an outcome that no seed has shown, by one more run that scores 0 for the lower
    end and 1 for the upper. For one task's 0s and 1s, that is Clopper and Pearson's interval.
    """
    tasks, sizes = [np.sort(task) for task in tasks], np.array([len(task) for task in tasks])
    order = np.argsort(scores := np.concatenate(tasks))
    scores, weights = scores[order], np.repeat(1 / sizes / len(tasks), sizes)[order]
    centre = float(_trimmed(scores, weights, trim))
    if sizes.min() < 2:
        return centre, np.nan, np.nan

    edges = scores[np.searchsorted(np.cumsum(weights)[:-1], [trim - 1e-9, 1 - trim + 1e-9])]
    parts = np.array([np.clip(task, *edges).var(ddof=1) for task in tasks]) / sizes
    half = 0.0
    if total := parts.sum():
        freedom = max(1, (1 - 2 * trim) / np.sum((parts / total) ** 2 / (sizes - 1)))  # Satterthwaite's
        half = special.stdtrit(freedom, 0.975) * np.sqrt(total) / len(tasks) / (1 - 2 * trim)

    def drawn(unseen: Sequence[float], level: float) -> float:
        more = np.concatenate([np.append(task, x) for task, x in zip(tasks, unseen, strict=True)])
        order = np.argsort(more, kind="stable")
        return np.quantile(_trimmed(more[order], _bootstrap_weights(tuple(sizes))[:, order], trim), level)

    low = drawn([min(0, task[0]) for task in tasks], 0.025)
    high = drawn([max(1, task[-1]) for task in tasks], 0.975)
    return centre, float(min(low, centre - half)), float(max(high, centre + half))


def probability_of_improvement(a: np.ndarray, b: np.ndarray) -> tuple[float, float, float]:
    """The share of pairs in which `a` beats `b`, ties counting half, and the ends of its 95% interval."""
    if not len(a) or not len(b) or np.isnan(a).any() or np.isnan(b).any():
        return np.nan, np.nan, np.nan
    return stratified_improvement([(a, b)])


def stratified_improvement(tasks: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[float, float, float]:
    """The mean over tasks of the probability that `a` beats `b`, and the ends of its 95% interval.

    A bootstrap would claim certainty whenever a few seeds do not overlap. This is a score interval
    instead: every probability within 1.96 of its own standard errors of the share. A task's variance is
    Hanley and McNeil's, with the mean of the two sizes so that swapping `a` and `b` mirrors it.
    Half a pair is allowed for continuity: three wins of three come by chance one time in ten.
    """
    share = float(np.mean([np.mean((a[:, None] > b) + (a[:, None] == b) / 2) for a, b in tasks]))
    sizes = np.array([(len(a), len(b)) for a, b in tasks])
    others, pair = sizes.mean(1) - 1, 1 / sizes.prod(1) / len(tasks)
    slack, alone, shared = pair.max() / 2, pair.mean(), (others * pair).mean()

    def excess(p: float) -> float:
        variance = p * (1 - p) * (alone + shared * ((1 - p) / (2 - p) + p / (1 + p)))
        return abs(p - share) - slack - special.ndtri(0.975) * np.sqrt(variance)

    low = optimize.brentq(excess, 0, share) if excess(0) > 0 else 0.0
    high = optimize.brentq(excess, share, 1) if excess(1) > 0 else 1.0
    return share, low, high
