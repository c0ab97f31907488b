"""Intervals for two methods' means. Arrays have seeds on their first axis."""

import numpy as np
from scipy import stats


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
