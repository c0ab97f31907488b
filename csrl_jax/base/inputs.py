"""Checking values from outside JAX against the shapes and types that a program was built for."""

import math
import os
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
import pandas as pd
from jax import Array

from csrl_jax.base.columns import Columns, as_numbers, is_traced, stacked
from csrl_jax.base.errors import InputError
from csrl_jax.base.names import has_names, listed, parts_of, pick, places


def as_path(path: str | os.PathLike[str]) -> Path:
    """A path that the user gave, in which a leading `~` is a home directory, as in a shell."""
    return Path(os.path.expanduser(path))


def refuse_names(name: str, value: object) -> None:
    """Refuse a value with names where there are none to match them to."""
    if has_names(value):
        raise InputError(
            f"`{name}` has names, and none are known here to match them to, so its order cannot be checked. "
            "Name the columns and actions, as `by_name` does, or pass a plain array in the right order."
        )


def as_array(name: str, value: object, shape: tuple[int, ...] | None, dtype: npt.DTypeLike) -> np.ndarray:
    """A copy of `value` as `dtype`. Floats may be rounded; other types must keep their values."""
    if shape is not None and len(shape) > 1 and shape[-1] > 1:
        refuse_names(name, value)
    try:
        given = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"`{name}` must be an array of numbers, not a {type(value).__name__}: {error}"
        ) from None
    if given.dtype != dtype and given.dtype.kind not in "biuf":
        raise InputError(f"`{name}` must hold numbers, not {value!r:.80}.")
    if shape is not None and given.shape != shape:
        raise InputError(f"`{name}` has shape {given.shape}; it must have shape {shape}.")
    if given.dtype == dtype:
        return given.copy()
    with np.errstate(over="ignore", invalid="ignore"):
        array = given.astype(dtype)
    if array.dtype.kind in "biu" and (lost := array != given).any():
        raise InputError(f"`{name}` holds {given[lost][0]}, which does not fit its type, {array.dtype}.")
    return array


def as_traced(
    name: str, value: Any, shape: tuple[int, ...], dtype: np.dtype
) -> tuple[np.ndarray | Array, bool | Array]:
    """`as_array` under `jit`, where values cannot be refused. Also gives whether they all fit the type."""
    if not is_traced(value) and not (isinstance(value, jax.Array) and value.dtype == dtype):
        return as_array(name, value, shape, dtype), True
    given = jnp.asarray(value)
    if given.shape != shape:
        raise InputError(f"`{name}` has shape {given.shape}; it must have shape {shape}.")
    if given.dtype == dtype:
        return given, True
    array = given.astype(jax.dtypes.canonicalize_dtype(dtype))
    return array, array.dtype.kind not in "biu" or (array == given).all()


class Field(NamedTuple):
    """One array inside an argument. `path` is the argument's name, then keys, indices or attributes.

    If its entries have `columns`, it can be given by their names, and with words and missing values.
    """

    path: tuple[str | int, ...]
    shape: tuple[int, ...]
    dtype: np.dtype
    columns: Columns | None = None

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))

    def _inside(self, value: Any, step: str | int) -> Any:
        """One part of `value`, or None. What has names is never indexed by position."""
        if type(value) is dict and step in value:
            return value[step]
        if (parts := parts_of(value, range(len(value)) if isinstance(value, pd.Series) else ())) is not None:
            place = places(f"`{self.path[0]}`", [name for name, _ in parts], [step])[0]
            return None if place is None else parts[place][1]
        try:
            return value[step] if isinstance(step, int) else getattr(value, step)
        except (AttributeError, LookupError, TypeError):
            return None

    def _by_columns(self, columns: Columns, value: object) -> np.ndarray | Array:
        what = f"`{self.path[0]}`"
        if not _names_any(value, columns):
            if (plain := as_numbers(value)) is not None:
                return plain
            if not self.shape and (isinstance(value, pd.Series) or not has_names(value)):
                return columns.numbers(columns[0], value, what)
        flat = columns.arrange(value, what)
        return flat.reshape((*flat.shape[:-1], *self.shape))

    def locate(self, argument: object) -> Any:
        """This field's part of the argument, or of a table of arguments, as numbers in its own order."""
        value = argument
        if not (self.columns and parts_of(argument, self.columns)):
            for step in self.path[1:]:
                value = self._inside(value, step)
        if value is None:
            wanted = f"`{self.name}`, {self.dtype}{list(self.shape)}"
            raise InputError(
                f"Pass `{self.path[0]}`: this needs {wanted}."
                if argument is None
                else f"There is no {wanted}."
            )
        if self.columns:
            return self._by_columns(self.columns, value)
        # A Series of objects is a column of rows, and is refused later if it is anything else.
        if math.prod(self.shape) > 1 and not (isinstance(value, pd.Series) and value.dtype == object):
            refuse_names(self.name, value)
        return value

    def find(self, argument: object) -> Any:
        """`locate`, which also refuses a number that stands for no word. Shapes and types are unchecked."""
        value = self.locate(argument)
        if self.columns and self.columns.categories and value.size % len(self.columns) == 0:
            rows = value.reshape(-1, len(self.columns))
            self.columns.check(rows[0] if len(rows) == 1 else rows, f"`{self.path[0]}`", missing=True)
        return value

    def read(self, argument: object) -> np.ndarray:
        return as_array(self.name, self.find(argument), self.shape, self.dtype)


def _names_any(value: object, columns: Columns) -> bool:
    given = [name for name, _ in parts_of(value, columns) or ()]
    return bool(given) and any(place is not None for place in places("The observation", given, columns))


def with_columns(fields: Sequence[Field], columns: Columns | None) -> list[Field]:
    """The fields, where those of `obs` know which of the `columns` they hold.

    The numbers of a dict are matched by their keys. An array, or a tuple, holds all columns in order.
    """
    own = [field for field in fields if field.path[0] == "obs"]
    held: dict[tuple[str | int, ...], Sequence[str]] = {}
    if columns and any(isinstance(step, str) for field in own for step in field.path[1:]):
        own = [field for field in own if len(field.path) == 2 and math.prod(field.shape) == 1]
        found = places("The observation", [field.path[1] for field in own], columns)
        held = {own[at].path: [name] for name, at in zip(columns, found, strict=True) if at is not None}
    elif columns:
        ends = np.cumsum([0, *(math.prod(field.shape) for field in own)])
        if ends[-1] != len(columns):
            raise InputError(
                f"The observation has {ends[-1]} entries, and the columns are {listed(columns)}."
            )
        held = {field.path: columns[ends[i] : ends[i + 1]] for i, field in enumerate(own)}
    return [
        field._replace(columns=columns.only(*held[field.path])) if columns and field.path in held else field
        for field in fields
    ]


def fields_of(arguments: Mapping[str, object], columns: Columns | None = None) -> list[Field]:
    """The leaves of named pytrees of arrays or their specs, in the order of `jax.tree.leaves`.

    With `columns`, the observation `obs` can be given by those names.
    """

    def part(key: object) -> str | int:
        return next(getattr(key, name) for name in ("key", "idx", "name") if hasattr(key, name))

    leaves = jax.tree.leaves_with_path(arguments)
    return with_columns([Field(tuple(map(part, path)), x.shape, x.dtype) for path, x in leaves], columns)


def by_action(what: str, value: Any, labels: Sequence[Hashable]) -> Any:
    """An entry per action, or a table with a column per action, put in order if it has names."""
    if (parts := parts_of(value, labels)) is not None:
        return stacked(what, pick(what, parts, labels))
    return [by_action(what, row, labels) for row in value] if has_names(value) else value


def read_mask(
    mask: object, num_actions: int, labels: Sequence[Hashable] | None = None, *rows: int
) -> np.ndarray:
    """`bool[*rows, A]` from booleans or from zeros and ones. None allows everything.

    A mask with names is matched to the actions' `labels`, which by default are their indices.
    """
    shape = (*rows, num_actions)
    if mask is None:
        return np.ones(shape, bool)
    return as_array("mask", by_action("`mask`", mask, labels or range(num_actions)), shape, bool)
