"""Statistics over seeds. Arrays have seeds on their first axis."""

import numpy as np
import pandas as pd
from scipy import stats

RESAMPLES = 2000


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
