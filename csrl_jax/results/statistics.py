"""Statistics over seeds. Arrays have seeds on their first axis."""

import numpy as np
import pandas as pd
from scipy import optimize, special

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


def _welch(a: float, b: float, sizes: tuple[int, int]) -> float:
    """The 97.5% quantile for a sum of two means whose squared standard errors are `a` and `b`."""
    spread = a**2 / (sizes[0] - 1) + b**2 / (sizes[1] - 1)
    return special.stdtrit((a + b) ** 2 / spread if spread else 1, 0.975)


def difference_interval(a: np.ndarray, b: np.ndarray) -> tuple[float, float, float]:
    """The mean of `a` less that of `b`, and the ends of Welch's 95% interval."""
    lead = a.mean() - b.mean()
    if min(len(a), len(b)) < 2:
        return lead, np.nan, np.nan
    errors = [x.var(ddof=1) / len(x) for x in (a, b)]
    half = _welch(errors[0], errors[1], (len(a), len(b))) * np.sqrt(sum(errors))
    return lead, lead - half, lead + half


def ratio_interval(a: np.ndarray, b: np.ndarray) -> tuple[float, float, float]:
    """The mean of `a` over that of `b`, and the ends of Fieller's 95% interval; NaN if it is unbounded."""
    x, y = a.mean(), b.mean()
    if min(len(a), len(b)) < 2:
        return x / y, np.nan, np.nan
    above, below = (each.var(ddof=1) / len(each) for each in (a, b))
    square = _welch(above, (x / y) ** 2 * below, (len(a), len(b))) ** 2
    if (lead := y**2 - square * below) <= 0:
        return x / y, np.nan, np.nan
    reach = np.sqrt(max((x * y) ** 2 - lead * (x**2 - square * above), 0))
    return x / y, (x * y - reach) / lead, (x * y + reach) / lead
