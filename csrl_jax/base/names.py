"""Values whose parts have names, and matching those to the names that are wanted."""

import dataclasses
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd
import xarray as xr

from csrl_jax.base.errors import InputError

Parts = Sequence[tuple[Hashable, Any]]


def key(name: object) -> str:
    """A name without the differences that people do not mean: case, Unicode form, spaces or underscores."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", str(name)).strip()).casefold()


def _along_axis(value: pd.Series | pd.DataFrame | xr.DataArray) -> Parts | None:
    if isinstance(value, pd.Series):
        return list(value.items())
    if isinstance(value, pd.DataFrame):
        return [(name, column.to_numpy()) for name, column in value.items()]
    # An array's axes may come in any order, so the one that is labelled in words holds the names.
    labelled = [dim for dim in value.dims if dim in value.indexes]
    worded = [dim for dim in labelled if value[dim].dtype.kind in "OSUT"]
    if not (dims := worded or [dim for dim in labelled if dim == value.dims[-1]]):
        return None
    return list(zip(value.indexes[dims[-1]], value.transpose(dims[-1], ...).to_numpy(), strict=True))


def parts_of(value: object, wanted: Sequence[Hashable] = ()) -> Parts | None:
    """The `(name, part)` pairs of a value, or None if it has no names. A table's parts are its columns.

    pandas labels an axis that has no names 0, 1, 2 and so on. Those count as names only if they are `wanted`.
    """
    if isinstance(value, jax.Array) or (type(value) is np.ndarray and value.dtype.names is None):
        return None
    if isinstance(value, xr.Dataset):
        return [(name, part.to_numpy()) for name, part in value.variables.items()]
    if isinstance(value, pd.Series | pd.DataFrame | xr.DataArray):
        parts = _along_axis(value) or []
        counted = [str(place) for place in range(len(parts))]
        unnamed = [str(name) for name, _ in parts] == counted and set(map(str, wanted)) != set(counted)
        return None if unnamed or not parts else parts
    if isinstance(value, Mapping) or (hasattr(value, "keys") and hasattr(value, "__getitem__")):
        return [(name, value[name]) for name in value.keys()]  # noqa: SIM118
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return list(zip(value._fields, value, strict=True))
    if isinstance(value, np.ndarray | np.void) and value.dtype.names:
        return [(name, value[name]) for name in value.dtype.names]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return None


def has_names(value: Any) -> bool:
    """Whether a value has names, or is a list of rows that do."""
    if type(value) in (list, tuple):
        return any(has_names(row) for row in value if not isinstance(row, int | float))
    return parts_of(value) is not None


def places(what: str, given: Sequence[Hashable], wanted: Sequence[Hashable]) -> list[int | None]:
    """Where each wanted name is among the given ones, or None. An exact match comes before one by `key`."""
    texts = set(map(str, wanted))
    exact: dict[str, list[int]] = defaultdict(list)
    loose: dict[str, list[int]] = defaultdict(list)
    for place, name in enumerate(given):
        (exact[str(name)] if str(name) in texts else loose[_loosely(name)]).append(place)
    found = [exact[str(name)] or loose[_loosely(name)] for name in wanted]
    for name, matches in zip(wanted, found, strict=True):
        if len(matches) > 1:
            raise InputError(f"{what} has {name!r} twice: {given[matches[0]]!r} and {given[matches[1]]!r}.")
    taken = [matches[0] if matches else None for matches in found]
    uses = Counter(taken)
    return [place if uses[place] == 1 else None for place in taken]


def _loosely(name: Hashable) -> str:
    return key(int(name) if isinstance(name, float | np.floating) and name.is_integer() else name)


def listed(names: Sequence[Hashable]) -> str:
    shown = [*map(str, names[:30]), *["..."] * (len(names) > 30)]
    return ("; " if any(", " in name for name in shown) else ", ").join(shown)


def pick(what: str, parts: Parts, wanted: Sequence[Hashable]) -> list[Any]:
    """The parts with the wanted names, in that order. Others are left out, and a missing one is refused."""
    given = [name for name, _ in parts]
    picked = []
    for name, place in zip(wanted, places(what, given, wanted), strict=True):
        if place is None:
            raise InputError(f"{what} has no {name!r}. It has {listed(given)}, and needs {listed(wanted)}.")
        picked.append(parts[place][1])
    return picked
