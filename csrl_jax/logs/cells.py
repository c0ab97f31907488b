"""Columns of raw cells as numbers, flags, times and labels. An error names the row and the column."""

import difflib
import re
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from csrl_jax.base.columns import key
from csrl_jax.base.errors import InputError

_FLAGS = {
    **dict.fromkeys(("true", "t", "yes", "y"), 1.0),
    **dict.fromkeys(("false", "f", "no", "n"), 0.0),
}
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "-")
_THOUSANDS = r"[+-]?[1-9]\d{{0,2}}(?:{0}\d{{3}})+(?:{1}\d*)?"
_WITH_COMMA = r"[+-]?(?:\d*|[1-9]\d{0,2}(?:\.\d{3})+),\d+(?:e[+-]?\d+)?%?"


def refuse(column: pd.Series, wrong: Any, need: str) -> None:
    """Raise for the first of the cells that are `wrong`, if there is one."""
    if (places := np.flatnonzero(wrong)).size:
        _fail(column, places, need)


def _fail(column: pd.Series, places: np.ndarray, need: str) -> NoReturn:
    cell = column.iloc[places[0]]
    found = "is empty" if pd.isna(cell) is True or not str(cell).strip() else f"holds {str(cell)!r:.60}"
    others = f" ({len(places):,} rows are like this.)" if len(places) > 1 else ""
    raise InputError(f"Row {column.index[places[0]]}, column {column.name!r}, {found}: {need}.{others}")


def _is_numeric(column: pd.Series) -> bool:
    return column.dtype.kind in "biuf"


def _text(column: pd.Series) -> pd.Series:
    return column.astype("string").fillna("").str.strip()


def is_blank(column: pd.Series) -> np.ndarray:
    return (column.isna() if _is_numeric(column) else _text(column) == "").to_numpy(bool)


def decimal_mark(columns: Sequence[pd.Series]) -> str | None:
    """A comma, if some cell can be read in no other way. Otherwise the mark is not known."""
    for column in columns:
        if not _is_numeric(column):
            text = _text(column).str.lower()
            text = text[text.str.contains(",", regex=False)]
            if (text.str.fullmatch(_WITH_COMMA) & ~text.str.fullmatch(_THOUSANDS.format(",", r"\."))).any():
                return ","
    return None


def numbers(column: pd.Series, decimal: str | None, need: str = "it must be a number") -> np.ndarray:
    """`float64[N]`, with NaN where a cell is empty. Flags count as 0 and 1."""
    values, wordy = _parse(column, decimal)
    refuse(column, wordy, need)
    return values


def words(columns: Sequence[pd.Series], decimal: str | None) -> tuple[str, ...] | None:
    """The words of a column and its twin, sorted; or None if they hold numbers."""
    column = pd.concat(columns)
    values, wordy = _parse(column, decimal)
    if wordy.sum() <= (~np.isnan(values)).sum():
        return None
    text = _text(column)[~_text(column).str.lower().isin(set(_MISSING) - {"none"})]
    spellings = {key(word): word for word in sorted(text.unique(), reverse=True)}
    return tuple(spellings[name] for name in sorted(spellings))


def places(column: pd.Series, words: Sequence[str]) -> np.ndarray:
    """`float64[N]`: each cell's index in `words`, or NaN."""
    if _is_numeric(column):
        return column.to_numpy(float, na_value=np.nan)
    codes, text = _distinct(column)
    return text.map(key).map({key(word): n for n, word in enumerate(words)}).to_numpy(float)[codes]


def _parse(column: pd.Series, decimal: str | None) -> tuple[np.ndarray, np.ndarray]:
    if _is_numeric(column):
        return column.to_numpy(float, na_value=np.nan), np.zeros(len(column), bool)
    text = _text(column).str.lower().str.replace("\N{MINUS SIGN}", "-")
    text = text.str.replace(
        "(\\d)[ '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}](\\d{3})", r"\1\2", regex=True
    )
    if decimal == ",":
        grouped = text.str.fullmatch(_THOUSANDS.format(r"\.", ","))
        refuse(column, text.str.contains(".", regex=False) & ~grouped, "this log has decimal commas")
        text = text.str.replace(".", "", regex=False).str.replace(",", ".", regex=False)
    else:
        grouped = text.str.fullmatch(_THOUSANDS.format(",", r"\."))
        if decimal is None:
            unclear = grouped & text.str.fullmatch(r"[^,.]*,[^,.]*")
            refuse(
                column, unclear, "its comma may mark decimals or thousands, so give `decimal` as ',' or '.'"
            )
        text = text.mask(grouped, text.str.replace(",", "", regex=False))
    values = pd.to_numeric(text.str.removesuffix("%"), errors="coerce").to_numpy(float, na_value=np.nan)
    values = np.where(text.str.endswith("%"), values / 100, values)
    values = np.where(text.isin(_FLAGS), text.isin([word for word in _FLAGS if _FLAGS[word]]), values)
    return values, np.isnan(values) & ~text.isin(_MISSING).to_numpy(bool)


def flags(column: pd.Series, decimal: str | None) -> np.ndarray:
    """`float64[N]`: 1, 0, or NaN where a cell is empty."""
    need = "it must be true or false, yes or no, or 1 or 0"
    values = numbers(column, decimal, need)
    refuse(column, ~np.isnan(values) & (values != 0) & (values != 1), need)
    return values


def times(column: pd.Series, decimal: str | None) -> np.ndarray:
    """Numbers that sort as the steps, dates or times of day do."""
    need = "it must be a number, a date such as 2024-03-31 or 2024-03-31 14:05, or a time such as 14:05"
    refuse(column, is_blank(column), need)
    if column.dtype.kind not in "biufmM":
        text = _text(column)
        if re.match(r"\d{4}[-/]\d\d?[-/]\d", text.iloc[0]):
            moments = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
        elif re.match(r"\d+:\d\d", text.iloc[0]):
            whole = text.mask(text.str.fullmatch(r"\d+:\d\d"), text + ":00")
            moments = pd.to_timedelta(whole.where(whole.str.fullmatch(r"[\d:.]+")), errors="coerce")
        else:
            moments = pd.Series(numbers(column, decimal, need))
    else:
        moments = column
    refuse(column, moments.isna(), need)
    return moments.rank(method="dense").to_numpy(float)


def _distinct(column: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """Each cell's index among the distinct cells, and those as text. Whole floats lose their `.0`."""
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    text = _text(pd.Series(distinct)).str.normalize("NFC")
    return codes, text.str.replace(r"^(-?\d+)[.,]0+$", r"\1", regex=True)


def identities(column: pd.Series) -> np.ndarray:
    """Each id's rank, from 0. Shorter ids come first, so that numbers sort alike as text and as numbers."""
    codes, text = _distinct(column)
    ranks, ids = pd.factorize(text, sort=True)
    return np.argsort(np.argsort(ids.str.len(), kind="stable"))[ranks][codes]


def _loosely(label: object) -> object:
    try:
        return float(str(label).replace(",", "."))
    except ValueError:
        return key(label)


def labels(column: pd.Series, valid: Sequence[Any], *, numbered: bool) -> np.ndarray:
    """Each cell's index in `valid`. If the log is `numbered`, its cells may be those indices."""
    exact = {str(label): index for index, label in enumerate(valid)}
    loose = {_loosely(label): index for index, label in enumerate(valid)}
    if len(loose) < len(valid):  # case or spelling tells two labels apart
        loose = {}
    codes, text = _distinct(column)
    found = np.array([exact.get(cell, loose.get(_loosely(cell), -1)) for cell in text])
    if numbered and (found < 0).any() and text.isin([str(index) for index in range(len(valid))]).all():
        found = text.astype(int).to_numpy()
    if (places := np.flatnonzero(found[codes] < 0)).size:
        close = difflib.get_close_matches(text.iloc[codes[places[0]]], list(exact), n=1)
        listed = ", ".join(list(exact)[:30]) + (", ..." if len(exact) > 30 else "")
        _fail(
            column, places, f"the actions are {listed}" + (f"; the nearest is {close[0]!r}" if close else "")
        )
    return found[codes]
