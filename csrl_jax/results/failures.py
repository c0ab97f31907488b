"""How a run that failed counts. To leave it out would reward a method for failing on its hard seeds.

It keeps the episodes that it played, and is given the sweep's lowest return for each of the rest.
"""

import numpy as np
import xarray as xr

RETURNS = ("episode_return", "shaped_return", "policy_value")


def span(data: xr.Dataset, *variables: str) -> tuple[float, float]:
    """The lowest and the highest finite value of those `variables` in any run. NaN if there is none."""
    seen = np.concatenate([data[name].values.ravel() for name in variables if name in data])
    seen = seen[np.isfinite(seen)]
    return (float(seen.min()), float(seen.max())) if seen.size else (np.nan, np.nan)


def counted(data: xr.Dataset, variable: str, lowest: float) -> xr.DataArray:
    """`variable`, with `lowest` for a return that was lost or not finite, and else NaN where not played."""
    values = data[variable]
    if variable in RETURNS:
        due = (data["chosen"].values >= 0) | (data["failure"].values != "")[..., None]
        return values.copy(data=np.where(due & ~np.isfinite(values.values), lowest, values.values))
    return values.where(data["chosen"] >= 0) if "episode" in values.dims else values


def widened(low: float, high: float, *, lost: float, width: float) -> tuple[float, float]:
    """An interval for a mean gain, if a share `lost` of the gains may be anything within `width` of zero.

    These worst-case bounds assume nothing about why the gains are missing.
    """
    return (1 - lost) * low - lost * width, (1 - lost) * high + lost * width
