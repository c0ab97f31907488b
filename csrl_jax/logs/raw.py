"""What the readers of logs share: what they are asked, and what they hand over."""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from csrl_jax.base import resources
from csrl_jax.base.columns import Columns
from csrl_jax.base.errors import InputError

BYTES_PER_BYTE = 6
"""About how much memory reading takes, for each byte of an uncompressed table."""


class Source(NamedTuple):
    """Raw cells. The frame's index is the row that an error names.

    Attributes:
        numbered: a program wrote it, so whole numbers in the action column may be indices into the
            labels, and its columns are not searched for leaks or slips.
        actions, states: what the source itself says, in the terms of `read_log`.
        columns: the observation's columns, if the source knows them. They are then used as they are,
            and a column of words may hold either the words or their indices.
        value_labels: by column, the words that a statistics package shows for its codes.
        decimal: the decimal mark, if the source shows it.
    """

    frame: pd.DataFrame
    numbered: bool = False
    actions: Sequence[Any] | int | None = None
    states: int | bool | None = None
    columns: Columns | None = None
    value_labels: Mapping[str, Mapping[Any, str]] | None = None
    decimal: str | None = None


class Request(NamedTuple):
    """What a reader needs of `read_log`'s arguments. `names` gives the column for each role."""

    names: Mapping[str, str]
    table: str | None
    separator: str | None
    decimal: str | None
    encoding: str | None


def check_room(what: object, size: int) -> None:
    """Refuse a table of `size` bytes, uncompressed, if reading it would not fit in memory."""
    if (needed := BYTES_PER_BYTE * size) > (free := resources.host_bytes()):
        raise InputError(
            f"Reading {what} needs at least {resources.gibibytes(needed)}, and {resources.gibibytes(free)} "
            "is free. Use a sample of its episodes."
        )


def from_one(frame: pd.DataFrame) -> pd.DataFrame:
    """The frame, with its rows numbered from 1."""
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1))


def extra(module: str, name: str, what: str) -> Any:
    """Import a module that an extra installs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f"{what} needs an extra: pip install 'csrl-jax[{name}]'.") from None
