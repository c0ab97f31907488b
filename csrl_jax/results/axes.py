"""The two axes along which runs are measured: their episodes, and their environment steps.

Runs that are equally long on one axis are ragged on the other. So each run is averaged by itself before
seeds are, and seeds are compared only as far as all of them got. Arrays here have a result's axes of runs.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from csrl_jax.base.errors import check_choice

EPISODES, STEPS = AXES = ("episodes", "steps")


def _limits(data: xr.Dataset, config: Mapping[str, Any], by: str) -> np.ndarray:
    """Each run's, or infinity."""
    limits = [config.get(by, {}).get(method) or np.inf for method in data["method_name"].values]
    return np.broadcast_to(limits, data["failure"].shape[::-1]).T


def reach(data: xr.Dataset, by: str) -> np.ndarray:
    """Where each run counted its last episode."""
    return (data["chosen"].values >= 0).sum(-1) if by == EPISODES else data["step"].values.max(-1, initial=0)


def _out_of_steps(data: xr.Dataset, config: Mapping[str, Any]) -> np.ndarray:
    """The runs that their limit on steps ended, or would have had they not failed."""
    episodes, steps = (_limits(data, config, by) for by in AXES)
    healthy = data["failure"].values == ""
    return np.isfinite(steps) & np.where(healthy, reach(data, EPISODES) < episodes, np.isinf(episodes))


def choose(data: xr.Dataset, config: Mapping[str, Any], by: str | None) -> str:
    """`by`, or else steps if that limit ended any run."""
    if by is None:
        return STEPS if _out_of_steps(data, config).any() else EPISODES
    check_choice("axis", by, AXES)
    return by


def horizons(data: xr.Dataset, config: Mapping[str, Any], by: str) -> np.ndarray:
    """For each method and grid point, how far all the seeds got that did not fail.

    If all failed, it is their limit, or else just past the last episode that any of them counted.
    """
    limits, ends, failed = _limits(data, config, by), reach(data, by), data["failure"].values != ""
    lost = np.where(np.isinf(limits), ends + 1, limits).max(-1)
    if by == STEPS:
        ends = np.where(_out_of_steps(data, config), limits, ends)
    found = np.where(failed.all(-1), lost, np.where(failed, np.inf, ends).min(-1)).astype(np.int64)
    return found if by == STEPS else np.minimum(found, data.sizes["episode"])


def progress(data: xr.Dataset, config: Mapping[str, Any]) -> np.ndarray:
    """The share of its length that each run played: 1 unless it failed."""
    shares = [reach(data, by) / x for by in AXES if np.isfinite(x := _limits(data, config, by)).any()]
    return np.where(data["failure"].values != "", np.max(shares, axis=0), 1.0)


def stretches(length: int, count: int) -> np.ndarray:
    """The ends of at most `count` even stretches of `length` steps."""
    count = min(count, length)
    return length * np.arange(1, count + 1) // count


def over_steps(
    data: xr.Dataset, values: np.ndarray, ends: np.ndarray, window: int | None, lost: float
) -> np.ndarray:
    """Each run's mean of `values: [*runs, E, ...]` over the episodes counted in `window` steps up to `ends`.

    Without a `window`, each stretch starts where the last one ends. One that counted no episode has
    those counted last before it, or else the run's first. After a run failed, it has the value `lost`.
    """
    runs, steps, counts = data["failure"].shape, data["step"].values, reach(data, EPISODES)
    starts = np.append(0, ends[:-1]) if window is None else ends - window
    means = np.full((*runs, len(ends), *values.shape[len(runs) + 1 :]), np.nan)
    for run in np.ndindex(runs):
        if len(step := steps[run][: counts[run]]):
            latest = step[np.maximum(np.searchsorted(step, ends, "right") - 1, 0)]
            first, last = np.searchsorted(step, [np.minimum(starts, latest - 1), latest], "right")
            known = np.isfinite(values[run])
            totals = np.cumsum([np.where(known, values[run], 0), known], axis=1, dtype=float)
            totals = np.insert(totals, 0, 0, axis=1)
            total, count = totals[:, last] - totals[:, first]
            np.divide(total, count, out=means[run], where=count > 0)
    means[(data["failure"].values != "")[..., None] & (reach(data, STEPS)[..., None] < ends)] = lost
    return means
