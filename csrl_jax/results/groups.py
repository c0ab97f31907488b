"""A result split into the seeds of each method at each grid point."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from csrl_jax.base.errors import InputError, check_choice
from csrl_jax.results import axes, failures


@dataclass(frozen=True, eq=False)
class Group:
    """One method at one grid point.

    Attributes:
        data: only its own episodes and restrictions, among which `chosen` and `best` count.
        config: the whole sweep's.
        span: the lowest and the highest value that some variables have in the whole sweep.
        by: the axis along which it is measured, `"episodes"` or `"steps"`.
        horizon: how far along that axis its seeds can be compared.
        progress: `float[S]`, the share of its length that each seed played.
    """

    method: str
    point: dict[str, Any]
    data: xr.Dataset
    config: Mapping[str, Any]
    span: Callable[..., tuple[float, float]]
    by: str
    horizon: int
    progress: np.ndarray

    @property
    def key(self) -> dict[str, object]:
        return {"method": self.method, **self.point}

    @property
    def place(self) -> str:
        """The grid point in words; empty without a grid."""
        return ", ".join(f"{key} = {value}" for key, value in self.point.items())

    @property
    def title(self) -> str:
        return f"{self.method}, {self.place}" if self.point else self.method

    @property
    def rules(self) -> list[str]:
        return self.data["restriction"].values.tolist()

    @property
    def seeds(self) -> list[int]:
        return self.data["seed"].values.tolist()

    @property
    def failed(self) -> np.ndarray:
        """`bool[S]`."""
        return self.data["failure"].values != ""

    @property
    def played(self) -> np.ndarray:
        """`bool[S, E]`: false once a run has failed or used up its steps."""
        return self.data["chosen"].values >= 0

    def noted(self, label: str) -> str:
        """`label`, with the number of failed seeds if there are any."""
        return (
            f"{label} ({self.failed.sum()} of {len(self.seeds)} seeds failed)" if self.failed.any() else label
        )

    def curves(self, variable: str) -> np.ndarray:
        """`float[S, E]`, as `failures.counted` gives it."""
        valid = [str(name) for name, array in self.data.items() if array.dims == ("seed", "episode")]
        check_choice("variable", variable, valid)
        return failures.counted(self.data, variable, self.span(variable)[0]).values.astype(float)

    def over_steps(self, variable: str, ends: np.ndarray, window: int | None = None) -> np.ndarray:
        """`float[S, len(ends)]`, as `axes.over_steps` gives it."""
        lost = self.span(variable)[0] if variable in failures.RETURNS and variable in self.data else np.nan
        return axes.over_steps(self.data, self.curves(variable), ends, window, lost)

    def elimination(self, name: str) -> float:
        """A setting of `Elimination`, which the grid may have replaced."""
        default = self.config["methods"][self.method]["elimination"][name]
        return float(self.point.get(f"elimination.{name}", default))


def split(data: xr.Dataset, config: Mapping[str, Any], by: str | None) -> list[Group]:
    """Every group, by method and then by grid point."""
    dims, by = [str(dim) for dim in data["failure"].dims[:-1]], axes.choose(data, config, by)
    horizons, progress = axes.horizons(data, config, by), axes.progress(data, config)
    groups, span = [], functools.cache(functools.partial(failures.span, data))
    for index in np.ndindex(data["failure"].shape[:-1]):
        part = data.isel(dict(zip(dims, index, strict=True)))
        point = {dim: part[dim].item() for dim in dims}
        method, member = point.pop("method_name"), part["member"].values
        part = part.isel(episode=slice(config["episodes"][method]), restriction=member)
        rank = np.append(np.cumsum(member) - 1, -1).astype(np.int16)  # -1, for no episode, stays
        part = part.assign(
            {name: part[name].copy(data=rank[part[name].values]) for name in ("chosen", "best")}
        )
        groups.append(Group(method, point, part, config, span, by, int(horizons[index]), progress[index]))
    return groups


def of_method(groups: Sequence[Group], method: str) -> list[Group]:
    check_choice("method", method, dict.fromkeys(group.method for group in groups))
    return [group for group in groups if group.method == method]


def find(groups: Sequence[Group], method: str | None, point: Mapping[str, object] | None) -> Group:
    """The first group that has this method and these grid values."""
    candidates = of_method(groups, groups[0].method if method is None else method)
    for group in candidates:
        if all(
            key in group.point
            and group.point[key] in (value, str(tuple(value) if isinstance(value, list) else value))
            for key, value in (point or {}).items()
        ):
            return group
    places = "; ".join(group.place for group in candidates)
    raise InputError(f"No run has the point {point}. The grid has: {places or 'no axes'}.")
