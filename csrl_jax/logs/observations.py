"""Which columns are the observation, and their values."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from csrl_jax.base.columns import Columns
from csrl_jax.base.errors import InputError
from csrl_jax.base.names import key
from csrl_jax.logs import cells, leaks, times
from csrl_jax.logs.episodes import Episodes
from csrl_jax.logs.leaks import Decisions, Feature
from csrl_jax.logs.table import Table, spelt

_STATE = re.compile(r"s|(?:state|obs|observation)(?:_(?:id|index|no|number))?")
_NEED = (
    "its column holds numbers, so it must be a finite one. Correct it, list it in `na_values` if it means "
    "that the value is missing, or name the column in `leave_out`"
)


class Observations(NamedTuple):
    """As in `Log`. `known` says where the log gives the next observation."""

    obs: np.ndarray
    next_obs: np.ndarray
    known: np.ndarray
    columns: Columns
    states: int | None


def _values(column: pd.Series, words: Sequence[str], table: Table) -> np.ndarray:
    if words:
        return cells.places(column, words)
    values = cells.numbers(column, table.decimal, _NEED)
    cells.refuse(column, np.abs(values) > cells.LARGEST, _NEED)
    return values


def _feature(column: pd.Series, table: Table) -> Feature:
    twin = table.columns.get(f"next_{key(column.name)}")
    if times.holds_dates(column):
        raise InputError(f"The feature {column.name!r} holds dates. Turn them into numbers, such as days.")
    if cells.holds_words(column, table.decimal):
        both = column if twin is None else pd.concat([column, table.shown(twin)])
        words = cells.words(both, declared=bool(getattr(both.dtype, "ordered", False)))
    else:
        words = ()
    return Feature(_values(column, words, table), words)


def _is_state(column: pd.Series, states: int | None, lone: bool) -> bool:
    named = _STATE.fullmatch(spelt(column.name)) and not cells.holds_words(column, None)
    return bool(named or (states and lone))


def _chosen(table: Table, rows: Episodes, decisions: Decisions, states: int | None) -> dict[str, Feature]:
    """Every column that is left, apart from `next_` twins and those that are no features."""

    def left() -> list[pd.Series]:
        twins = {f"next_{name}" for name in table.columns}
        return [column for name, column in table.columns.items() if name not in twins]

    for column in () if table.trusted else left():
        reason = leaks.unfit(table.shown(column), table.names, rows.episode[-1] + 1, table.decimal)
        if reason and not _is_state(column, states, len(left()) == 1):
            table.leave_out(column.name, reason)
    columns = left()
    features = {str(column.name): _feature(table.shown(column), table) for column in columns}
    if not table.trusted:
        numbered = [x.name for x in columns if _is_state(x, states, len(columns) == 1)]
        for name, reason in leaks.find(features, rows, decisions, numbered).items():
            table.leave_out(name, reason)
            del features[name]
    lacking = [name for name in features if f"next_{name}" not in table]
    if 0 < len(lacking) < len(features):
        raise InputError(
            f"Some columns have a `next_` twin, but {lacking[0]!r} has none. Add it, or list the "
            "observation's columns as `features`."
        )
    return features


def _count_states(
    columns: Sequence[pd.Series], values: Sequence[np.ndarray], states: int | None
) -> int | None:
    """The number of states, if one column and its twin, if it has one, number them."""
    limit = 2**31 - 1 if states is None else states
    wrong = [~np.isnan(x) & ((x != np.floor(x)) | (x < 0) | (x >= limit)) for x in values]
    wrong[0] |= np.isnan(values[0])
    if states is None:
        named = _is_state(columns[0], None, True) or not np.nan_to_num(values).any()
        return int(np.nanmax(values)) + 1 if named and not np.any(wrong) else None
    for column, where in zip(columns, wrong, strict=True):
        cells.refuse(column, where, f"a state is a whole number from 0 to {states - 1}")
    return int(states)


def read(
    table: Table, asked: Sequence[str] | None, states: int | None, rows: Episodes, decisions: Decisions
) -> Observations:
    """Take the observation's columns: those `asked` for, or else all that are fit."""
    everything = dict(table.columns)
    if asked is None:
        features = _chosen(table, rows, decisions, states)
    else:
        taken = [table.shown(table.take(name, "features")) for name in asked]
        features = {str(column.name): _feature(column, table) for column in taken}
    if states and len(features) != 1:
        raise InputError(f"`states` is for a log with one feature column, and this has {len(features)}.")
    if not features:
        zeros = np.zeros(table.size, np.int32)
        return Observations(zeros, zeros, ~rows.last, Columns(["state"]), 1)
    twins, now = [], [feature.values for feature in features.values()]
    if all(f"next_{name}" in table for name in features):
        twins = [table.shown(table.take(f"next_{name}", "features")) for name in features]
    for name in set(table.columns) - set(map(key, features)):
        table.left_out[str(table.columns[name].name)] = "is not in `features`"
    given = [_values(twin, x.words, table) for twin, x in zip(twins, features.values(), strict=False)]
    categories = {name: feature.words for name, feature in features.items() if feature.words}
    count = None
    if len(features) == 1 and states is not False and (states or not categories):
        count = _count_states([everything[key(*features)], *twins], now + given, states)

    def stack(values: Sequence[np.ndarray]) -> np.ndarray:
        flat = np.nan_to_num(values[0]).astype(np.int32) if count else np.stack(values, 1, dtype=np.float32)
        return flat[rows.order]

    obs = stack(now)
    next_obs, known = obs[np.arange(len(obs)) + ~rows.last], ~rows.last
    if twins:
        present = ~np.all([np.isnan(x) for x in given], 0)[rows.order]
        next_obs[present], known = stack(given)[present], known | present
    gaps = np.atleast_1d(np.isnan(obs).any(0) | np.isnan(next_obs).any(0))
    optional = [name for name, gap in zip(features, gaps, strict=True) if gap]
    return Observations(obs, next_obs, known, Columns(features, categories, optional), count)
