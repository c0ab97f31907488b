"""What every reader of a log hands over."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from csrl_jax.base.columns import Columns


class Source(NamedTuple):
    """Raw cells. The frame's index is the row that an error names.

    Attributes:
        numbered: whole numbers in the action column may be indices into the labels.
        actions, states: what the source itself says, in the terms of `read_log`.
        columns: the observation's columns, if the source knows them. They are then used as they are,
            and a column of words may hold either the words or their indices.
    """

    frame: pd.DataFrame
    numbered: bool = False
    actions: Sequence[Any] | int | None = None
    states: int | bool | None = None
    columns: Columns | None = None
