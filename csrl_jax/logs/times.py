"""The order of an episode's rows, from numbers, dates or times of day."""

import re

import numpy as np
import pandas as pd

from csrl_jax.logs import cells
from csrl_jax.logs.table import spelt

DATES = {"dmy": "day", "mdy": "month", "ymd": "year"}
"""The orders in which a date's parts may be written, and the part that comes first in each."""
_NEED = "it must be a number, a date with its year, a time such as 14:05, or a count such as 'week 2'"
_CLOCK = r"(?i)[:T]?(?<![\d+])(\d{1,3})(?::(\d\d)(?::(\d\d(?:\.\d+)?))?|(?= ?[ap]\.?m\b))"
_CLOCK += r"(?:\s*([ap])\.?m\b\.?)?"
_ZONE = r"@\s*(?:Z|UTC|GMT|[A-Z]{2,4}T(?=\s*(?:\d{4})?$))?(?P<offset>[+-]\d\d(?::?\d\d)?)?"
_COUNT = r"^(?P<before>\D*?)(?P<number>(?:(?<!\S)-)?\d+(?:\.\d+)?)(?P<after>\D*)$"
_HAS_YEAR = r"\d{4}|\d+\D+\d+\D+\d|[A-Za-z]{3}\D*\d+\D+\d|\d\W*[A-Za-z]{3,}\W*\d"
_MIDNIGHT = "its episode may cross midnight. Add the dates, or give `step=None` if the rows are in order"
_CHUNK = 20_000
_HOUR, _YEAR = 3600, 365 * 86400


def holds_dates(column: pd.Series) -> bool:
    if column.dtype.kind in "biufmM":
        return column.dtype.kind in "mM"
    text = cells.distinct(column)[1]
    dated = text.str.match(
        r"\d{4}[-/.]\d\d?[-/.]\d\d?\b|\d{4}-\d\d-\d\dT|\d\d?[-/. ](?:\d\d?|[A-Za-z]{3})[-/. ](?:\d\d){1,2}\b"
    )
    return bool(dated.any() and (dated | cells.is_missing(text)).all())


def _seconds(text: pd.Series) -> np.ndarray:
    """The time of day in each cell, or NaN."""
    if len(text) > _CHUNK:  # each match is kept as Python strings
        return np.concatenate([_seconds(text.iloc[n : n + _CHUNK]) for n in range(0, len(text), _CHUNK)])
    parts = text.str.extract(_CLOCK)
    hour, minute, second = (parts[n].astype("Float64").to_numpy(float, na_value=np.nan) for n in range(3))
    half = parts[3].fillna("").str.lower().to_numpy(object)
    return (
        _HOUR * np.where(half == "", hour, hour % 12 + 12 * (half == "p"))
        + 60 * np.nan_to_num(minute)
        + np.nan_to_num(second)
    )


def _check_midnight(column: pd.Series, seconds: np.ndarray, episode: np.ndarray) -> None:
    """Refuse times of day that may belong to more than one day."""
    if seconds.max() >= 24 * _HOUR:  # these are durations
        return
    times = pd.Series(seconds)
    moves, grouped = times.groupby(episode).diff(), times.groupby(episode)
    span = grouped.transform("max") - grouped.transform("min")
    back, changes = moves < 0, np.count_nonzero(np.diff(episode))
    # In a file that is in some order, a step back is a midnight. In a shuffled one, a long span may be.
    if back.sum() == moves.count():
        doubtful = span >= 8 * _HOUR  # the newest row may come first
    else:
        doubtful = (span >= 12 * _HOUR) | (back.sum() < 0.4 * moves.count() or 4 <= changes == episode.max())
    cells.refuse(column, (moves > 16 * _HOUR) | (back & doubtful), _MIDNIGHT)


def _check_hours(column: pd.Series, values: np.ndarray, episode: np.ndarray) -> None:
    """Refuse a clock that is written as a number, such as 23 or 2310, and falls only at midnight."""
    if re.search(r"(?:^|_)(?:hour|hr|time|clock)(?:_|$)", spelt(column.name)) and values.min() >= 0:
        hours = values if values.max() <= 24 else np.where(values % 100 < 60, values / 100, np.inf)
        if hours.max() <= 24:
            moves = pd.Series(hours).groupby(episode).diff()
            cells.refuse(column, (moves <= -12) & (moves[moves < 0] <= -12).all(), _MIDNIGHT)


def _epoch(read: pd.Series) -> np.ndarray:
    return (read - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy(float)


def _readings(text: pd.Series, dates: str | None) -> dict[str, np.ndarray]:
    """Seconds, or NaN, under each order of day, month and year that the dates may have."""
    # pandas reads dates in free spelling one by one, so it is given each day once, without its times.
    known: dict[str, int] = {}
    time = re.compile(_CLOCK)
    codes = np.fromiter((known.setdefault(time.sub("@", cell, 1), len(known)) for cell in text), int)
    found = pd.Series(list(known), dtype="string")
    offset = "1970-01-01T00:00" + found.str.extract(_ZONE).offset.fillna("Z")
    clock = _epoch(pd.to_datetime(offset, format="ISO8601", utc=True, errors="coerce"))[codes]
    clock += np.nan_to_num(_seconds(text))
    days = found.str.replace(_ZONE, " ", regex=True).str.strip(" ,")
    days = days.where(days.str.contains(_HAS_YEAR), "")
    first = (
        days.str.extract(r"(?<!\d)(\d\d?)[-/. ]+\d\d?[-/. ]+\d")[0]
        .astype("Float64")
        .to_numpy(float, na_value=np.nan)
    )
    short = ~np.isnan(first)
    readings = {}
    for order in [dates] if dates else DATES if short.any() else ["ymd"]:
        options = {"dayfirst": order == "dmy", "yearfirst": order == "ymd"}
        usual, own = (
            pd.to_datetime(days.where(rows, ""), format="mixed", utc=True, errors="coerce", **given)
            for rows, given in ((~short, {}), (short, options))
        )
        # pandas takes another order for a date that does not fit the one that it was given.
        fits = getattr(own.dt, DATES[order]) % 100 == first
        readings[order] = np.where(fits, _epoch(own), _epoch(usual))[codes] + clock
    return readings


def _dates(
    column: pd.Series, codes: np.ndarray, text: pd.Series, episode: np.ndarray, dates: str | None
) -> np.ndarray:
    readings = {order: seconds[codes] for order, seconds in _readings(text, dates).items()}
    cells.refuse(column, min(map(np.isnan, readings.values()), key=np.sum), _NEED)
    spans = {order: np.ptp(seconds) for order, seconds in readings.items() if not np.isnan(seconds).any()}
    # Days taken for years of two digits spread a log over decades.
    first, *others = (order for order, span in spans.items() if span <= 5 * (min(spans.values()) + _YEAR))
    for other in others:
        one, two = (np.lexsort((readings[order], episode)) for order in (first, other))
        cells.refuse(
            column,
            np.isin(np.arange(len(one)), one[one != two]),
            f"the rows' order depends on whether the {DATES[first]} or the {DATES[other]} comes first, so "
            f"give `dates` as {first!r} or {other!r}",
        )
    return readings[first]


def moments(column: pd.Series, episode: np.ndarray, decimal: str | None, dates: str | None) -> np.ndarray:
    """Numbers that sort each episode's rows as the steps, dates or times of day do."""
    cells.refuse(column, cells.is_blank(column), _NEED)
    if cells.is_numeric(column):
        _check_hours(column, values := column.to_numpy(float), episode)
        if ((values > 1e6) & (values < 32e6) & (abs(values % 1e4 - 2000) < 100)).all():  # such as 31122024
            codes, found = pd.factorize(values)
            text = pd.Series(
                [f"{x // 1e6:.0f}/{x // 1e4 % 100:.0f}/{x % 1e4:.0f}" for x in found], dtype="string"
            )
            return _dates(column, codes, text, episode, dates)
    if column.dtype.kind in "biufmM" or getattr(column.dtype, "ordered", False):
        return pd.factorize(column, sort=True)[0]
    codes, text = cells.distinct(column)
    if text.str.match(r"\d{4}-\d\d-\d\d").all():
        if (read := pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")).notna().all():
            return pd.factorize(read, sort=True)[0][codes]
    elif text.str.fullmatch(r"\d{4}[- ]?[WQ]\d\d?").all() and text.str.extract(r"([WQ])")[0].nunique() == 1:
        return (100 * text.str[:4].astype(int) + text.str.extract(r"(\d+)$")[0].astype(int)).to_numpy()[codes]
    elif text.str.fullmatch(_CLOCK).all():
        _check_midnight(column, seconds := _seconds(text)[codes], episode)
        return seconds
    elif text.str.contains(r"\d[-/.]\d+[-/.]\d+$|\d:\d\d").all():
        pass
    elif not cells.holds_words(column, decimal):
        cells.refuse(column, np.isnan(values := cells.numbers(column, decimal, _NEED)), _NEED)
        return values
    else:
        counts = text.str.lower().str.extract(_COUNT)
        if counts.notna().all(axis=None) and (counts.before.str.strip() + counts.after).nunique() == 1:
            return counts.number.astype(float).to_numpy()[codes]
    return _dates(column, codes, text, episode, dates)
