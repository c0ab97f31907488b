"""The names of an observation's entries, and what those entries stand for."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jax.typing import ArrayLike

from csrl_jax.base.errors import InputError, check_choice
from csrl_jax.base.names import has_names, key, listed, parts_of, pick, places

Numbers = TypeVar("Numbers", np.ndarray, Array)
"""An array of NumPy's or of JAX's, where a function gives the kind that it is given."""
FLAGS = {**dict.fromkeys(("true", "t", "yes", "y"), 1.0), **dict.fromkeys(("false", "f", "no", "n"), 0.0)}


def is_traced(values: object) -> bool:
    """Whether a value, or an entry of a list, is being traced by JAX."""
    if isinstance(values, list | tuple):
        return any(map(is_traced, values))
    return isinstance(values, jax.core.Tracer)


def _is_row(value: ArrayLike) -> bool:
    return isinstance(value, list | tuple) or has_names(value) or bool(np.ndim(value))


def as_numbers(value: Any) -> Any:
    """`value` as an array, if it is nothing but numbers with no names; or else None."""
    if has_names(value):
        return None
    try:
        array = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    except (TypeError, ValueError):
        return None
    return None if array.dtype.kind in "OSUT" else array


def stacked(what: str, parts: Sequence[ArrayLike]) -> np.ndarray | Array:
    """Numbers or columns, traced or not, side by side along a last axis."""
    xp = jnp if is_traced(parts) else np
    arrays = [xp.asarray(part) for part in parts]
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise InputError(f"The parts of {what} must have one shape, not {sorted(shapes)}.")
    return xp.stack(arrays, axis=-1)


class Columns(tuple[str, ...]):
    """The names of a flat observation's entries, in order.

    Attributes:
        categories: by name, the words of each column that holds words. Its entry is the word's index.
        optional: the columns whose value may be missing. The entry is then NaN.
    """

    categories: dict[str, tuple[str, ...]]
    optional: frozenset[str]

    def __new__(
        cls,
        names: Iterable[str],
        categories: Mapping[str, Sequence[str]] | None = None,
        optional: Iterable[str] = (),
    ) -> "Columns":
        columns = super().__new__(cls, names)
        columns.categories = {name: tuple(words) for name, words in (categories or {}).items()}
        columns.optional = frozenset(optional)
        return columns

    def __eq__(self, other: object) -> bool:
        """Two `Columns` must also agree in what their entries stand for. A plain tuple is only names."""
        return tuple(self) == other if not isinstance(other, Columns) else self.stored() == other.stored()

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def stored(self) -> dict[str, Any]:
        """As JSON data."""
        return {
            "names": list(self),
            "categories": {name: list(self.categories[name]) for name in self if name in self.categories},
            "optional": [name for name in self if name in self.optional],
        }

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Columns":
        """The inverse of `stored`."""
        return cls(stored["names"], stored["categories"], stored["optional"])

    def only(self, *names: str) -> "Columns":
        """These columns, in this order."""
        categories = {name: self.categories[name] for name in names if name in self.categories}
        return Columns(names, categories, self.optional.intersection(names))

    def read(self, value: object, what: str = "The observation") -> np.ndarray | Array:
        """`float32[D]` from one observation, or `float32[N, D]` from N of them.

        What has names is matched by them, and its other parts are left out: a dict, a named tuple, a
        pandas or xarray object, or a structured array. A list or an array is in the columns' order. A
        column of words takes a word or its index. None, NaN and `pd.NA` are missing values.

        It works on traced numbers too. Those cannot be refused, so ask `accepts` about the result.
        """
        array = self.arrange(value, what)
        if not is_traced(array):
            self.check(array, what)
        with np.errstate(over="ignore"):
            return array.astype(np.float32)

    def arrange(self, value: Any, what: str = "The observation") -> Any:
        """`read`, without checking or rounding the numbers."""
        if isinstance(value, pd.Series) and len(self) == 1 and key(value.name) == key(self[0]):
            value = value.to_frame()
        if (parts := parts_of(value, self)) is not None:
            cells = pick(what, parts, self)
        elif (array := as_numbers(value)) is not None:
            return self._rows(array, what)
        elif isinstance(value, list | tuple) and value and _is_row(value[0]):
            rows = [self.arrange(row, what) for row in value]
            return stacked(what, rows).transpose(-1, *range(rows[0].ndim))
        else:
            array = (
                np.fromiter(value, object) if isinstance(value, list | tuple) else np.asarray(value, object)
            )
            table = self._rows(array, what)
            cells = [table[..., place][()] for place in range(len(self))]
        return stacked(what, [self.numbers(name, x, what) for name, x in zip(self, cells, strict=True)])

    def _rows(self, array: Numbers, what: str) -> Numbers:
        if (array.shape or (1,))[-1] != len(self):
            raise InputError(
                f"{what} has shape {array.shape}; it must have an entry for each of {listed(self)}."
            )
        return array.reshape(array.shape or (1,))

    def flat(self, value: object, what: str) -> np.ndarray | Array:
        """`arrange`, which leaves plain numbers in whatever shape they have."""
        return self.arrange(value, what) if (array := as_numbers(value)) is None else array

    def numbers(self, name: str, cells: object, what: str) -> np.ndarray | Array:
        """One column's cell or cells, with words as their indices and missing values as NaN."""
        if is_traced(cells) or isinstance(cells, jax.Array):
            return jnp.asarray(cells)
        array = np.asarray(cells, object if isinstance(cells, list | tuple) else None)
        if array.dtype.kind in "biuf":
            for cell in np.unique(array).tolist() if name in self.categories else ():
                self._number(name, cell, what)
            return array
        try:
            codes, distinct = pd.factorize(array.astype(object).ravel())
        except TypeError:  # JAX's numbers cannot be hashed
            codes, distinct = np.arange(array.size), array.ravel()
        known = np.array([*(self._number(name, cell, what) for cell in distinct), np.nan])
        return known[codes].reshape(array.shape)

    def _number(self, name: str, cell: object, what: str) -> float:
        if isinstance(cell, np.ndarray | jax.Array) and not cell.shape:
            cell = cell.item()
        if isinstance(cell, numbers.Number | np.bool_) and not isinstance(cell, complex):
            number, words = float(cell), self.categories.get(name, ())  # type: ignore[arg-type]
            if (text := f"{number:.15g}") in words and words.index(text) != number:
                raise InputError(
                    f"{what} holds {text} as {name!r}, which may be a word or a word's index. "
                    f"Give the word as text: {listed(words)}."
                )
            return number
        if cell is None or cell is pd.NA or (isinstance(cell, str) and not cell.strip()):
            return np.nan
        if isinstance(cell, bytes):
            cell = cell.decode(errors="replace")
        if isinstance(cell, str) and name in self.categories:
            return self._word(name, cell)
        if isinstance(cell, str) and key(cell) in FLAGS:
            return FLAGS[key(cell)]
        need = "one of its words" if name in self.categories else "a number"
        raise InputError(f"{what} holds {cell!r:.60} as {name!r}, which must be {need}.")

    def _word(self, name: str, word: str) -> int:
        """The index of a word in a column. An unknown one is refused."""
        words = self.categories[name]
        if (place := places(f"The column {name!r}", words, [word])[0]) is None:
            check_choice(f"{name!r} value", str(word), words)
        return place or 0

    def _wrong(self, obs: Numbers, missing: bool) -> Numbers:
        sizes = np.array([len(self.categories.get(name, ())) for name in self])
        required = np.array([not missing and name not in self.optional for name in self])
        xp = jnp if is_traced(obs) else np
        no_word = (sizes > 0) & ((obs < 0) | (obs >= sizes) | (obs != xp.floor(obs)))
        return xp.where(xp.isnan(obs), required, no_word)

    def accepts(self, obs: Numbers) -> Numbers | np.bool_:
        """`float[..., D] -> bool[...]`: each word's index is one, and only optional values are missing."""
        return ~self._wrong(obs, False).any(-1)

    def check(self, obs: np.ndarray, what: str = "The observation", *, missing: bool = False) -> None:
        """Refuse what `accepts` does not. With `missing`, any value may be missing."""
        if missing and not self.categories:
            return
        for *row, place in np.argwhere(self._wrong(obs, missing))[:1]:
            name, cell = self[place], obs[(*row, place)]
            where = f"{what} in row {row[0]}" if row else what
            if np.isnan(cell):
                raise InputError(f"{where} is not finite: {name!r} is missing, and it is not optional.")
            raise InputError(
                f"{where} holds {cell:g} as {name!r}, which is not the index of one of its words: "
                f"{listed(self.categories[name])}."
            )
