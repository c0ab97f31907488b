"""A result split into the seeds of each method at each grid point."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from csrl_jax.base.errors import InputError, check_choice
from csrl_jax.results import failures


@dataclass(frozen=True, eq=False)
class Group:
    """One method at one grid point.

    Attributes:
        data: only its own episodes and restrictions, among which `chosen` and `best` count.
        config: the whole sweep's.
        span: the lowest and the highest value that some variables have in the whole sweep.
    """

    method: str
    point: dict[str, Any]
    data: xr.Dataset
    config: Mapping[str, Any]
    span: Callable[..., tuple[float, float]]

    @property
    def key(self) -> dict[str, Any]:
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
    def episodes(self) -> int:
        return self.data.sizes["episode"]

    @property
    def failed(self) -> np.ndarray:
        """`bool[S]`."""
        return self.data["failure"].values != ""

    @property
    def played(self) -> np.ndarray:
        """`bool[S, E]`: false from the episode in which a run failed."""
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

    def elimination(self, name: str) -> float:
        """A setting of `Elimination`, which the grid may have replaced."""
        default = self.config["methods"][self.method]["elimination"][name]
        return float(self.point.get(f"elimination.{name}", default))


def split(data: xr.Dataset, config: Mapping[str, Any]) -> list[Group]:
    """Every group, by method and then by grid point."""
    axes = [str(dim) for dim in data["failure"].dims[:-1]]
    groups, span = [], functools.cache(functools.partial(failures.span, data))
    for index in np.ndindex(data["failure"].shape[:-1]):
        part = data.isel(dict(zip(axes, index, strict=True)))
        point = {axis: part[axis].item() for axis in axes}
        method, member = point.pop("method_name"), part["member"].values
        part = part.isel(episode=slice(config["episodes"][method]), restriction=member)
        rank = np.append(np.cumsum(member) - 1, -1).astype(np.int16)  # -1, for no episode, stays
        part = part.assign(
            {name: part[name].copy(data=rank[part[name].values]) for name in ("chosen", "best")}
        )
        groups.append(Group(method, point, part, config, span))
    return groups


def of_method(groups: Sequence[Group], method: str) -> list[Group]:
    check_choice("method", method, dict.fromkeys(group.method for group in groups))
    return [group for group in groups if group.method == method]


def find(groups: Sequence[Group], method: str | None, point: Mapping[str, Any] | None) -> Group:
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
