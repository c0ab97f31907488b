"""Columns of raw cells as numbers, flags, words and ids. An error names the row and the column."""

import itertools
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from numbers import Real

import numpy as np
import pandas as pd

from csrl_jax.base.columns import FLAGS
from csrl_jax.base.errors import InputError
from csrl_jax.base.names import key

LARGEST = float(np.finfo(np.float32).max)
MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "NaT", "--", ".", "?")
_MISSING = {word.lower() for word in MISSING}
_PLAIN = str.maketrans(
    {chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}  # full-width forms
    | {"\N{MINUS SIGN}": "-", "\N{NO-BREAK SPACE}": " ", "\N{NARROW NO-BREAK SPACE}": " "}
    | dict.fromkeys("$€£¥")
)
_OTHER = {",": ".", ".": ","}
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(?:[1-9]\d{{0,2}}(?:[{other} ']\d{{3}})+|\d*)"
        rf"(?:[{mark}]\d*)?(?:e[+-]?\d+)? ?%?"
    )
    for mark, other in _OTHER.items()
}
_DIGITS = {mark: str.maketrans({mark: "."} | dict.fromkeys(f"{other} '%")) for mark, other in _OTHER.items()}
_FEW_NUMBERS = 10
"""A column of words may also hold this many distinct numbers, as the stages 1, 2, 3a and 3b do."""


def refuse(column: pd.Series, wrong: np.ndarray | pd.Series, need: str) -> None:
    """Raise for the first of the cells that are `wrong`, if there is one."""
    if (places := np.flatnonzero(wrong)).size:
        cell = column.iloc[places[0]]
        found = "is empty" if pd.isna(cell) is True or not str(cell).strip() else f"holds {str(cell)!r:.60}"
        others = f" ({len(places):,} rows are like this.)" if len(places) > 1 else ""
        raise InputError(f"Row {column.index[places[0]]}, column {column.name!r}, {found}: {need}.{others}")


def is_numeric(column: pd.Series) -> bool:
    return column.dtype.kind in "biuf"


def _factorize(column: pd.Series) -> tuple[np.ndarray, pd.Series]:
    try:
        codes, found = pd.factorize(column, use_na_sentinel=False)
    except (TypeError, NotImplementedError):
        raise InputError(
            f"The column {column.name!r} holds lists or arrays. Give each of their entries a column."
        ) from None
    return codes, pd.Series(found)


def _text(column: pd.Series) -> pd.Series:
    return column.astype("string").fillna("").str.strip()


def distinct(column: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """Each cell's index among the distinct cells, and those as text. Whole floats lose their `.0`."""
    codes, found = _factorize(column)
    return codes, _text(found).str.normalize("NFC").str.replace(r"^(-?\d+)\.0$", r"\1", regex=True)


def is_missing(text: pd.Series) -> np.ndarray:
    """Of a column's distinct cells. A dash is a sign if the column also has a plus."""
    return text.str.lower().isin(_MISSING if (text == "+").any() else _MISSING | {"-"}).to_numpy(bool)


def is_blank(column: pd.Series) -> np.ndarray:
    """`bool[N]`: the cell is empty, or says that its value is missing."""
    if column.dtype.kind in "biufmM":
        return column.isna().to_numpy(bool)
    codes, found = _factorize(column)
    return is_missing(_text(found))[codes]


def without(column: pd.Series, values: Sequence[Hashable]) -> pd.Series:
    """The column, with the cells that hold one of these values emptied."""
    given = pd.Series(list(map(str, values)), dtype="string")
    codes = pd.to_numeric(given, errors="coerce").dropna().to_numpy(float)
    if is_numeric(column):
        hit = np.isin(column.to_numpy(float, na_value=np.nan), codes)
    else:
        places, text = distinct(column)
        read = pd.to_numeric(text, errors="coerce").to_numpy(float, na_value=np.nan)
        hit = (np.isin(read, codes) | text.map(key).isin(given.map(key)).to_numpy(bool))[places]
    return column.mask(hit) if hit.any() else column


def is_code(values: np.ndarray) -> np.ndarray:
    """Which numbers are of the kind that people write for a missing value, such as -99 and 9999."""
    codes = [10**n - less for n in range(2, 10) for less in (1, 2, 3)]
    codes += [digit * (10**n // 9) for n in range(2, 10) for digit in (7, 8)]
    return np.isin(np.abs(values), codes)


def labelled(column: pd.Series, labels: Mapping[Hashable, str]) -> pd.Series:
    """Codes as the words that a statistics package gave them, if each has one. Else they stay numbers."""
    if not labels or not column.dropna().isin(list(labels)).all():
        return column
    order = list(dict.fromkeys(labels[code] for code in sorted(column.dropna().unique())))
    return column.map(labels).astype(pd.CategoricalDtype(order, ordered=True))


def decimal_mark(columns: Iterable[pd.Series]) -> str | None:
    """The mark under which more cells are numbers, of those that can be read in only one way; or None."""
    votes = dict.fromkeys(",.", 0)
    for column in columns:
        if column.dtype.kind not in "biufmM":
            marked = (
                x for x in _factorize(column)[1].tolist() if isinstance(x, str) and ("," in x or "." in x)
            )
            text = list(itertools.islice(marked, 10_000))
            comma, point = (~np.isnan(as_numbers(text, mark)) for mark in ",.")
            votes = {",": votes[","] + (comma & ~point).sum(), ".": votes["."] + (point & ~comma).sum()}
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None


def refuse_unclear(column: pd.Series, mark: str) -> None:
    """Refuse a number such as 1,234, when nothing has shown which the decimal mark is."""
    if not is_numeric(column):
        codes, found = _factorize(column)
        refuse(
            column,
            _text(found).str.fullmatch(rf"[+-]?[1-9]\d{{0,2}}[{mark}]\d{{3}}").to_numpy(bool)[codes],
            f"its {mark!r} may mark decimals or thousands, so give `decimal` as ',' or '.'",
        )


def _number(text: str, mark: str) -> float:
    text = (text if text.isascii() and "$" not in text else text.translate(_PLAIN)).strip().lower()
    if text.endswith(("-", ")")):  # as accountants write a loss
        text = re.sub(r"^\((.*)\)$|^(.*)-$", r"-\1\2", text)
    if not _NUMBER[mark].fullmatch(text):
        return np.nan
    return float(text.translate(_DIGITS[mark])) / (100 if text.endswith("%") else 1)


def as_numbers(text: Iterable[str], mark: str) -> np.ndarray:
    """`float64[N]`, with NaN for text that is no number under this decimal mark."""
    return np.array([_number(cell, mark) for cell in np.asarray(text, object)], float)


def _parse(column: pd.Series, decimal: str | None) -> tuple[np.ndarray, pd.Series, np.ndarray, np.ndarray]:
    """Each cell's index among the distinct ones; and their text, their numbers, and which are words."""
    codes, found = _factorize(column)
    text = _text(found).str.lower()
    values = np.array(
        [cell if isinstance(cell, Real | np.bool_) else np.nan for cell in found.tolist()], float
    )
    written = np.isnan(values)
    values[written] = as_numbers(text[written], decimal or ".")
    wordy = np.isnan(values) & ~is_missing(text) & (text != "none").to_numpy(bool)
    flag = text.isin(FLAGS).to_numpy(bool)
    # The letters F and N, or one "no" among measurements, are no flags.
    letters = set(text[flag & (text.str.len() == 1).to_numpy(bool)])
    paired = letters <= {"t", "f"} or letters <= {"y", "n"}
    if paired and not (wordy & ~flag).any() and np.isin(values[~np.isnan(values)], (0, 1)).all():
        values[flag], wordy = text[flag].map(FLAGS).to_numpy(float), wordy & ~flag
    return codes, text, values, wordy


def numbers(column: pd.Series, decimal: str | None, need: str = "it must be a number") -> np.ndarray:
    """`float64[N]`, with NaN where a value is missing. Flags count as 0 and 1."""
    if is_numeric(column):
        return column.astype(float).to_numpy()
    codes, text, values, wordy = _parse(column, decimal)
    if decimal is None:
        refuse_unclear(column, ",")
    elif wordy.any():
        mixed = wordy & ~np.isnan(as_numbers(text, _OTHER[decimal]))
        refuse(column, mixed[codes], f"this log has decimal {'commas' if decimal == ',' else 'points'}")
    refuse(column, (wordy & ~text.isin(FLAGS).to_numpy(bool))[codes], need)
    refuse(column, wordy[codes], need)
    if (percent := text.str.endswith("%").to_numpy(bool)).any():
        refuse(column, (~percent & (np.abs(values) > 1))[codes], "other cells of its column have a % sign")
    return values[codes]


def flags(column: pd.Series, decimal: str | None) -> np.ndarray:
    """`float64[N]`: 1, 0, or NaN where a cell is empty."""
    need = "it must be true or false, yes or no, or 1 or 0"
    values = numbers(column, decimal, need)
    refuse(column, ~np.isnan(values) & (values != 0) & (values != 1), need)
    return values


def holds_flags(column: pd.Series) -> bool:
    _, _, values, wordy = _parse(column, None)
    return not wordy.any() and bool(np.isin(values[~np.isnan(values)], (0, 1)).all())


def holds_words(column: pd.Series, decimal: str | None) -> bool:
    """Whether the column is one of words, and not one of numbers with some stray text."""
    if is_numeric(column):
        return False
    codes, text, values, wordy = _parse(column, decimal)
    numeric = ~np.isnan(values) | (wordy & ~np.isnan(as_numbers(text, _OTHER[decimal or "."])))
    wordy &= ~numeric
    worded, counted = wordy[codes].sum(), numeric[codes].sum()
    if numeric.sum() > _FEW_NUMBERS:
        return bool(wordy.sum() > numeric.sum())
    return bool(worded > counted or worded >= max(5, counted / 10))


def spelling(word: str) -> str:
    """A word without its case, its spaces and a final full stop."""
    return key(word).replace("_", "").rstrip(".\0")


def words(column: pd.Series, *, declared: bool) -> tuple[str, ...]:
    """A column's words, each in its commonest spelling. They are sorted, or in their `declared` order."""
    codes, text = distinct(column)
    counts = pd.Series(np.bincount(codes), text.to_numpy(object))[~is_missing(text)].groupby(level=0).sum()
    spellings: dict[str, str] = {}
    for word in counts.sort_values(ascending=False, kind="stable").index:
        spellings.setdefault(spelling(word), word)
    order = [spelling(str(word)) for word in column.cat.categories] if declared else []
    return tuple(spellings[name] for name in dict.fromkeys([*order, *sorted(spellings)]) if name in spellings)


def places(column: pd.Series, known: Sequence[str]) -> np.ndarray:
    """`float64[N]`: each cell's index among the words, or NaN."""
    codes, text = distinct(column)
    index = {spelling(word): place for place, word in enumerate(known)}
    exact = {word: place for place, word in enumerate(known)}
    return np.array([exact.get(word, index.get(spelling(word), np.nan)) for word in text], float)[codes]


def identities(column: pd.Series) -> np.ndarray:
    """Each id's rank, from 0. Shorter ids come first, so that numbers sort alike as text and as numbers."""
    if is_numeric(column):
        return pd.factorize(column, sort=True, use_na_sentinel=False)[0]
    codes, text = distinct(column)
    ranks, ids = pd.factorize(text, sort=True)
    return np.argsort(np.argsort(ids.str.len(), kind="stable"))[ranks][codes]
