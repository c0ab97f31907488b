"""Statistics over seeds. Arrays have seeds on their first axis."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import optimize, stats

RESAMPLES = 10_000


def smooth(curves: np.ndarray, window: int) -> np.ndarray:
    """The mean of each episode and the `window - 1` before it: `float[S, E] -> float[S, E]`."""
    means = pd.DataFrame(curves.T).rolling(window, min_periods=1).mean().to_numpy().T
    return np.where(np.isnan(curves), np.nan, means)


def mean_interval(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean, and the ends of its 95% Student's t interval. One seed gives no width."""
    mean, count = samples.mean(0), len(samples)
    half = stats.t.ppf(0.975, count - 1) * samples.std(0, ddof=1) / np.sqrt(count) if count > 1 else 0.0
    return mean, mean - half, mean + half


def complete(curves: np.ndarray) -> np.ndarray:
    """`float[S, E]` without the seeds that failed and the episodes that the method did not run."""
    curves = curves[~np.isnan(curves).all(1)]
    return curves[:, ~np.isnan(curves).any(0)]


def interquartile_mean(samples: np.ndarray, axis: int = 0) -> np.ndarray:
    """The mean without the lowest and the highest quarter, each rounded down to whole seeds."""
    return stats.trim_mean(samples, 0.25, axis=axis)


STATISTICS: dict[str, Callable[..., np.ndarray]] = {"mean": np.mean, "iqm": interquartile_mean}


def bootstrap(samples: np.ndarray, statistic: Callable[..., np.ndarray]) -> tuple[float, float, float]:
    """A statistic of `float[S]`, and the ends of its 95% percentile interval: NaN below two seeds."""
    if len(samples) < 2:
        return float(samples[0]) if len(samples) else np.nan, np.nan, np.nan
    resamples = np.random.default_rng(0).choice(samples, (RESAMPLES, len(samples)))
    low, high = np.percentile(statistic(resamples, axis=1), [2.5, 97.5])
    return float(statistic(samples)), float(low), float(high)


def probability_of_improvement(a: np.ndarray, b: np.ndarray) -> tuple[float, float, float]:
    """The share of pairs in which `a` beats `b`, ties counting half, and the ends of its 95% interval.

    A bootstrap would claim certainty whenever a few seeds do not overlap. This is a score interval
    instead: every probability within 1.96 of its own standard errors of the share. The variance is
    Hanley and McNeil's, with the mean of the two sizes so that swapping `a` and `b` mirrors it.
    """
    if not len(a) or not len(b):
        return np.nan, np.nan, np.nan
    share = float((1 + np.sign(a[:, None] - b).mean()) / 2)
    others, tiny = (len(a) + len(b)) / 2 - 1, 1e-12

    def excess(p: float) -> float:
        variance = p * (1 - p) * (1 + others * ((1 - p) / (2 - p) + p / (1 + p))) / (len(a) * len(b))
        return abs(p - share) - stats.norm.ppf(0.975) * np.sqrt(variance)

    low = optimize.brentq(excess, 0, share - tiny) if share > 0 else 0.0
    high = optimize.brentq(excess, share + tiny, 1) if share < 1 else 1.0
    return share, low, high
