"""The order of an episode's rows, from numbers, dates or times of day."""

import numpy as np
import pandas as pd

from csrl_jax.logs import cells

DATES = {"dmy": "day", "mdy": "month", "ymd": "year"}
"""The orders in which a date's parts may be written, and the part that comes first in each."""
_NEED = "it must be a number, a date with its year, a time such as 14:05, or a count such as 'week 2'"
_CLOCK = r"(?i)[:T]?(?<![\d+])(\d+):(\d\d)(?::(\d\d(?:\.\d+)?))?(?:\s*([ap])\.?m\b\.?)?"
_COUNT = r"^(?P<before>\D*?)(?P<number>(?:(?<!\S)-)?\d+(?:\.\d+)?)(?P<after>\D*)$"
_HAS_YEAR = r"\d{4}|\d+\D+\d+\D+\d|[A-Za-z]{3}\D*\d+\D+\d|\d\W*[A-Za-z]{3,}\W*\d"
_HOUR, _YEAR = 3600, 365 * 86400


def _seconds(text: pd.Series) -> np.ndarray:
    """The time of day in each cell, or NaN."""
    parts = text.str.extract(_CLOCK)
    hour, minute, second = (parts[n].astype("Float64").to_numpy(float, na_value=np.nan) for n in range(3))
    half = parts[3].fillna("").str.lower().to_numpy(object)
    return (
        _HOUR * np.where(half == "", hour, hour % 12 + 12 * (half == "p"))
        + 60 * minute
        + np.nan_to_num(second)
    )


def _check_midnight(column: pd.Series, seconds: np.ndarray, episode: np.ndarray) -> None:
    """Refuse times of day that may belong to more than one day."""
    if seconds.max() >= 24 * _HOUR:  # these are durations
        return
    times = pd.Series(seconds)
    moves, grouped = times.groupby(episode).diff(), times.groupby(episode)
    span = grouped.transform("max") - grouped.transform("min")
    # In a file that is otherwise in order, a step back is a midnight. In a shuffled one, a long span may be.
    in_order = (moves < 0).sum() < 0.4 * moves.count()
    cells.refuse(
        column,
        (moves > 16 * _HOUR) | ((moves < 0) & (in_order | (span >= 12 * _HOUR))),
        "its episode may cross midnight. Add the dates, or give `step=None` if the rows are in order",
    )


def _readings(text: pd.Series, dates: str | None) -> dict[str, np.ndarray]:
    """Seconds, or NaN, under each order of day, month and year that the dates may have."""
    codes, found = pd.factorize(text.str.replace(_CLOCK, " 00:00 ", n=1, regex=True))
    days, clock = pd.Series(found), np.nan_to_num(_seconds(text))
    days = days.where(days.str.replace(" 00:00 ", " ", regex=False).str.contains(_HAS_YEAR), "")
    first = days.str.extract(r"(?<!\d)(\d\d?)[-/. ]+\d\d?[-/. ]+\d+(?![\d:])")[0].astype("Float64")
    readings = {}
    for order in [dates] if dates else DATES if first.notna().any() else ["ymd"]:
        read = pd.to_datetime(days, format="mixed", utc=True, errors="coerce")
        if first.notna().any():
            options = {"dayfirst": order == "dmy", "yearfirst": order == "ymd"}
            own = pd.to_datetime(days[first.notna()], format="mixed", utc=True, errors="coerce", **options)
            # pandas takes another order for a date that does not fit the one that it was given.
            local = own.dt.tz_localize(None)
            read = read.mask(
                first.notna(), own.where(getattr(local.dt, DATES[order]) % 100 == first.dropna())
            )
        seconds = (read - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy(float)
        readings[order] = seconds[codes] + clock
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
    if column.dtype.kind in "biufmM" or getattr(column.dtype, "ordered", False):
        return pd.factorize(column, sort=True)[0]
    codes, text = cells.distinct(column)
    if text.str.match(r"\d{4}-\d\d-\d\d").all():
        if (read := pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")).notna().all():
            return pd.factorize(read, sort=True)[0][codes]
    elif text.str.fullmatch(_CLOCK).all():
        _check_midnight(column, seconds := _seconds(text)[codes], episode)
        return seconds
    elif not cells.holds_words(column, decimal) and not text.str.contains(r"\d[-/.]\d+[-/.]\d+$").all():
        cells.refuse(column, np.isnan(values := cells.numbers(column, decimal, _NEED)), _NEED)
        return values
    else:
        counts = text.str.lower().str.extract(_COUNT)
        if counts.notna().all(axis=None) and (counts.before.str.strip() + counts.after).nunique() == 1:
            return counts.number.astype(float).to_numpy()[codes]
    return _dates(column, codes, text, episode, dates)
