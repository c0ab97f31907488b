"""A source's columns by name, from which each part of a log takes its own."""

import re
from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from csrl_jax.base.errors import InputError
from csrl_jax.base.names import key
from csrl_jax.logs import cells
from csrl_jax.logs.raw import Source


def spelt(name: object) -> str:
    """A name as lower-case words joined by underscores, so that `PatientID` is `patient_id`."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name))).strip("_").casefold()


class Table:
    """The named columns, without empty rows.

    Attributes:
        columns: by key, those that nothing has taken yet.
        left_out: by name, why a column is not used.
        trusted: a program wrote the log, so there is no need to search it for leaks or slips.
    """

    def __init__(self, source: Source, decimal: str | None, na_values: Sequence[Hashable]) -> None:
        self.columns: dict[str, pd.Series] = {}
        self.left_out: dict[str, str] = {}
        self.trusted = source.trusted
        self._na_values = na_values
        self._labels = {key(name): words for name, words in (source.value_labels or {}).items()}
        filled = np.zeros(len(source.frame), bool)
        for place, name in enumerate(str(name).strip() for name in source.frame.columns):
            column = source.frame.iloc[:, place].rename(name)
            if not name or name.startswith("Unnamed: "):
                if place:
                    cells.refuse(
                        column.rename(place + 1), ~cells.is_blank(column), "the header does not name it"
                    )
                elif not cells.is_blank(column).all():
                    self.left_out["column 1"] = "has no name, so it is taken to number the rows"
            elif key(name) in self.columns:
                raise InputError(f"The log has two columns named {name!r}.")
            else:
                self.columns[key(name)] = column
                if not filled.all():
                    filled |= ~cells.is_blank(column)
        if not filled.any():
            raise InputError("The log has no rows.")
        if not filled.all():
            self.columns = {name: column[filled] for name, column in self.columns.items()}
        self.size, self.names = int(filled.sum()), [str(column.name) for column in self.columns.values()]
        if not self.trusted:
            self._refuse_totals(source.frame[filled] if not filled.all() else source.frame)
        self.decimal = decimal or source.decimal or cells.decimal_mark(self.columns.values())

    def _refuse_totals(self, frame: pd.DataFrame) -> None:
        for place, cell in enumerate(frame.iloc[-1]):
            if isinstance(cell, str) and spelt(cell) in ("total", "totals", "grand_total", "sum"):
                here = (frame.iloc[:, place] == cell).to_numpy(bool, na_value=False)
                cells.refuse(frame.iloc[:, place], here & (here.sum() == 1), "delete this row of totals")

    def __contains__(self, name: str) -> bool:
        return key(name) in self.columns

    def find(self, name: str, what: str) -> pd.Series:
        """The column that the argument `what` named."""
        if name not in self:
            if key(name) in map(key, self.names):
                raise InputError(f"The column {name!r} has another use, so it cannot be in `{what}` too.")
            raise InputError(
                f"The log has no column {name!r} to use as `{what}`. Its columns are: "
                f"{', '.join(self.names):.2000}. Give the right name as `{what}`."
            )
        return self.columns[key(name)]

    def take(self, name: str, what: str) -> pd.Series:
        """The same, which nothing else can then use."""
        return self.columns.pop(key(self.find(name, what).name))

    def leave_out(self, name: Hashable, reason: str) -> None:
        """Remove a column and its `next_` twin."""
        for each in (key(name), f"next_{key(name)}"):
            if each in self.columns:
                self.left_out[str(self.columns.pop(each).name)] = reason

    def codes(self, column: pd.Series) -> pd.Series:
        """A column's cells, without those that the user said are missing."""
        return cells.without(column, self._na_values) if self._na_values else column

    def shown(self, column: pd.Series) -> pd.Series:
        """The same, with the words that a statistics package shows for its codes."""
        column = cells.labelled(self.codes(column), self._labels.get(key(column.name), {}))
        return self.codes(column) if key(column.name) in self._labels else column

    def measured(self, column: pd.Series) -> pd.Series:
        """The codes, unless they stand for yes and no, which may be coded 1 and 2."""
        shown = self.shown(column)
        if key(column.name) not in self._labels or cells.holds_flags(shown):
            return shown
        return self.codes(column).where(shown.notna())
