"""What the readers of logs share: what they are asked, and what they hand over."""

import importlib
from collections.abc import Hashable, Mapping
from types import ModuleType
from typing import NamedTuple

import pandas as pd

from csrl_jax.base import resources
from csrl_jax.base.errors import InputError

BYTES_PER_BYTE, _BYTES_PER_ROW, _BYTES_PER_CELL = 6, 250, 24
"""About how much memory reading takes: by the size of an uncompressed file, or by its rows and cells."""


class Source(NamedTuple):
    """Raw cells. The frame's index is the row that an error names.

    Attributes:
        trusted: a program wrote it, so its columns are not searched for leaks or slips.
        actions, states: what the source itself says, in the terms of `read_log`.
        value_labels: by column, the words that a statistics package shows for its codes.
        decimal: the decimal mark, if the source shows it.
    """

    frame: pd.DataFrame
    trusted: bool = False
    actions: tuple[Hashable, ...] | None = None
    states: int | bool | None = None
    value_labels: Mapping[str, Mapping[Hashable, str]] | None = None
    decimal: str | None = None


class Request(NamedTuple):
    """What a reader needs of `read_log`'s arguments. `names` gives the column for each role."""

    names: Mapping[str, str]
    table: str | None
    separator: str | None
    decimal: str | None
    encoding: str | None


def check_room(what: object, size: int = 0, *, rows: int = 0, columns: int = 0) -> None:
    """Refuse a table of `size` unpacked bytes, or of this shape, if reading it would not fit in memory."""
    needed = max(BYTES_PER_BYTE * size, rows * (_BYTES_PER_ROW + _BYTES_PER_CELL * columns))
    resources.require(f"Reading {what}", needed, "Use a sample of its episodes.")


def from_one(frame: pd.DataFrame) -> pd.DataFrame:
    """The frame, with its rows numbered from 1."""
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1))


def extra(module: str, name: str, what: str) -> ModuleType:
    """Import a module that an extra installs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f"{what} needs an extra: pip install 'csrl-jax[{name}]'.") from None
