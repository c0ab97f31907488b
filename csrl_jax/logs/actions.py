"""The actions that a log took, and their labels."""

import difflib
import itertools
import re
from collections.abc import Hashable, Sequence
from numbers import Real

import numpy as np
import pandas as pd

from csrl_jax.base.columns import FLAGS
from csrl_jax.base.errors import InputError
from csrl_jax.base.names import key, listed
from csrl_jax.logs import cells
from csrl_jax.logs.table import Table

_MOST_FOUND = 50


def _value(label: Hashable) -> float:
    """The number that a label stands for, or NaN."""
    if isinstance(label, Real):
        return float(label)
    if len(text := key(label)) > 1 and text in FLAGS:
        return FLAGS[text]
    return float(text) if re.fullmatch(r"[+-]?\d+(\.\d+)?", text) else np.nan


def match(column: pd.Series, labels: Sequence[Hashable], decimal: str | None) -> np.ndarray:
    """Each cell's index among the labels: -1 if it is missing, and -2 if it is none of them."""
    codes, text = cells.distinct(column)
    exact = {str(label): place for place, label in enumerate(labels)}
    # Where two labels share a spelling or a value, only the exact text tells them apart.
    spelling = pd.Series(range(len(labels)), [cells.spelling(str(label)) for label in labels])
    value = pd.Series(range(len(labels)), [_value(label) for label in labels])
    spelling, value = (x[~x.index.duplicated(keep=False) & x.index.notna()] for x in (spelling, value))
    marks = ["."] if cells.is_numeric(column) else [decimal or ".", decimal or ","]
    one, *other = (pd.Series(cells.as_numbers(text, mark)).map(value) for mark in marks)
    for two in other:
        need = "its mark may be for decimals or for thousands, so give `decimal` as ',' or '.'"
        cells.refuse(
            column, (one.notna() & two.notna() & (one != two) & ~text.isin(exact)).to_numpy(bool)[codes], need
        )
        one = one.fillna(two)
    words = text.astype(object)
    found = words.map(exact).astype(float).fillna(words.map(cells.spelling).map(spelling)).fillna(one)
    found = found.fillna(words.map(key).map(FLAGS).map(value)).to_numpy(float)
    return np.where(np.isnan(found), np.where(cells.is_missing(text), -1, -2), found).astype(np.int32)[codes]


def _require(column: pd.Series, found: np.ndarray, labels: Sequence[Hashable]) -> np.ndarray:
    if (found == -2).any():
        cell = str(column.iloc[np.argmax(found == -2)])
        close = difflib.get_close_matches(cell, list(map(str, labels)), n=1)
        hint = f"; the nearest is {close[0]!r}" if close else ""
        cells.refuse(column, found == -2, f"the actions are {listed(labels)}{hint}")
    return found


def _found(column: pd.Series, decimal: str | None) -> tuple[Hashable, ...]:
    """The labels that the column holds, if they can safely be taken for all the actions."""
    advice = "Give `actions`: a list of every action's label, or their count"
    codes, text = cells.distinct(column)
    present = ~cells.is_missing(text)
    if (count := present.sum()) > 4 * _MOST_FOUND:
        raise InputError(
            f"The column {column.name!r} has {count:,} values, and actions are discrete. {advice}."
        )
    numeric = ~np.isnan(cells.as_numbers(text, ".")) | ~np.isnan(cells.as_numbers(text, ","))
    labels: tuple[Hashable, ...]
    if numeric[present].all():
        own = text.iloc[codes].set_axis(column.index).rename(column.name)
        values = cells.numbers(own, "." if cells.is_numeric(column) else decimal or cells.decimal_mark([own]))
        cells.refuse(
            column, cells.is_code(values) | np.isinf(values), f"it may mean that none is known. {advice}"
        )
        labels = tuple(int(x) if x.is_integer() else float(x) for x in np.unique(values[~np.isnan(values)]))
    elif text[present].str.lower().isin(("true", "false")).all():
        labels = (False, True)[: text[present].str.lower().nunique()]
    else:
        if not isinstance(column.dtype, pd.CategoricalDtype) and numeric.any():
            odd = numeric if numeric[codes].mean() < 0.5 else present & ~numeric
            cells.refuse(column, odd[codes], f"its column mixes numbers and words. {advice}")
        labels = cells.words(column, declared=isinstance(column.dtype, pd.CategoricalDtype))
        places = cells.places(column, labels)
        counts = np.bincount(places[~np.isnan(places)].astype(int))
        for rare, usual in itertools.permutations(range(len(labels)), 2):
            if counts[rare] <= max(1, counts[usual] / 20) and _is_slip(labels[rare], labels[usual]):
                cells.refuse(column, places == rare, f"it may be a slip for {labels[usual]!r}. {advice}")
    if not 2 <= len(labels) <= _MOST_FOUND:
        raise InputError(f"The column {column.name!r} has {len(labels)} distinct actions. {advice}.")
    return labels


def _is_slip(rare: str, usual: str) -> bool:
    """Whether two labels are nearly one word. `dose 10` and `dose 20`, or `arm A` and `arm B`, are not."""
    marks = [re.findall(r"\d+|\b\w\b", label.lower()) for label in (rare, usual)]
    return marks[0] == marks[1] and difflib.SequenceMatcher(None, key(rare), key(usual)).ratio() >= 0.8


def read(
    table: Table, name: str, own: tuple[Hashable, ...] | None, given: Sequence[Hashable] | None, counted: bool
) -> tuple[pd.Series, np.ndarray, tuple[Hashable, ...]]:
    """The column, each row's index or -1, and the labels.

    `own` are the labels that the source declares. If `counted`, the user gave only their count.
    """
    raw = table.take(name, "action")
    column, decimal = table.shown(raw), table.decimal
    if own is not None:
        found = _require(column, match(column, own, decimal), own)
        if given is None or (counted and len(given) == len(own)):
            return column, found, own
        places = match(pd.Series(own, dtype=object), given, ".")
        if (places < 0).any():
            if len(given) != len(own):
                raise InputError(
                    f"The log's own actions are {listed(own)}, and `actions` is {listed(given)}."
                )
            places = np.arange(len(own), dtype=np.int32)
        return column, np.where(found < 0, found, places[found]), tuple(given)
    labels = tuple(given or _found(column, decimal))
    found = match(column, labels, decimal)
    if (found == -2).any():
        # A statistics package's codes may have been given for its words.
        other = match(table.codes(raw).where(column.notna()), labels, decimal)
        found = found if (other == -2).any() else other
    return column, _require(column, found, labels), labels
