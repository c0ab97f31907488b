"""Statistics over seeds. Arrays have seeds on their first axis."""

import numpy as np
import pandas as pd
from scipy import optimize, special, stats

# The share of the seeds that each statistic leaves out at either end.
STATISTICS = {"mean": 0.0, "iqm": 0.25}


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


def probability_of_improvement(a: np.ndarray, b: np.ndarray) -> tuple[float, float, float]:
    """The share of pairs in which `a` beats `b`, ties counting half, and the ends of its 95% interval.

    A bootstrap would claim certainty whenever a few seeds do not overlap. This is a score interval
    instead: every probability within 1.96 of its own standard errors of the share. The variance is
    Hanley and McNeil's, with the mean of the two sizes so that swapping `a` and `b` mirrors it.
    Half a pair is allowed for continuity: three wins of three come by chance one time in ten.
    """
    if not len(a) or not len(b) or np.isnan(a).any() or np.isnan(b).any():
        return np.nan, np.nan, np.nan
    share = float(np.mean((a[:, None] > b) + (a[:, None] == b) / 2))
    others, slack = (len(a) + len(b)) / 2 - 1, 0.5 / (len(a) * len(b))

    def excess(p: float) -> float:
        variance = p * (1 - p) * (1 + others * ((1 - p) / (2 - p) + p / (1 + p))) / (len(a) * len(b))
        return abs(p - share) - slack - special.ndtri(0.975) * np.sqrt(variance)

    low = optimize.brentq(excess, 0, share) if excess(0) > 0 else 0.0
    high = optimize.brentq(excess, share, 1) if excess(1) > 0 else 1.0
    return share, low, high


def _welch(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Half the width of Welch's 95% interval for a difference of means. One seed gives NaN."""
    if min(len(a), len(b)) < 2:
        return np.full(a.shape[1:], np.nan)
    centred = a - a.mean(0), b - b.mean(0)  # or SciPy would warn of seeds that all score the same
    return stats.ttest_ind(*centred, equal_var=False).confidence_interval().high


def difference_interval(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean of `a` less that of `b`, and the ends of Welch's 95% interval."""
    lead, half = a.mean(0) - b.mean(0), _welch(a, b)
    return lead, lead - half, lead + half


def ratio_interval(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean of `a` over that of `b`, and the ends of Fieller's 95% interval; NaN if it is unbounded."""
    x, y = a.mean(0), b.mean(0)
    above, below = (each.var(0) / max(1, len(each) - 1) for each in (a, b))
    square = _welch(a, x / y * b) ** 2 / np.maximum(above + (x / y) ** 2 * below, 1e-30)  # of the quantile
    lead = np.where(y**2 > square * below, y**2 - square * below, np.nan)
    reach = np.sqrt(np.maximum((x * y) ** 2 - lead * (x**2 - square * above), 0))
    return x / y, (x * y - reach) / lead, (x * y + reach) / lead
