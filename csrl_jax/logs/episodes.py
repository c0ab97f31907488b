"""Which rows form an episode, in what order, and how it ends."""

import contextlib
import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pandas as pd

from csrl_jax.base.errors import InputError
from csrl_jax.base.names import key
from csrl_jax.logs import cells, times
from csrl_jax.logs.table import Table, spelt

_SUBJECTS = (
    "patient|subject|u?subj|participant|person|individual|respondent|user|customer|client|student|member"
    "|episode|trajectory|traj|session|stay|icustay|hadm|case"
)
_SUBJECT = re.compile(rf"(?:{_SUBJECTS})(?:_?(?:id|no|nr|num|number|key|code|name))?|[pu]?id|ptid|mrn")
_ID = re.compile(r"(?:.+_)?(?:id|uuid|guid)|id_.+|identifier|index|row_?(?:names?|no|num|number|id)?")
_TIME = re.compile(
    r"(?:.+_)?(?:t|step|time|timestep|timestamp|date|day|week|month|year|visit|wave|period|round)"
)
_ENDS = {
    "terminated": re.compile(
        r"(?:is_|episode_)?(?:dones?|terminal|terminals|terminated|terminations?|end|ended|finished|last)"
        r"|end_of_episode|last_step|game_over"
    ),
    "truncated": re.compile(
        r"(?:is_|time_limit_)?(?:truncated|truncations?|time_?outs?|timed_out|censored|drop(?:ped)?_?out)"
    ),
}


class Episodes(NamedTuple):
    """The table's rows in `order` of episode and step; and for each of those, what `Log` says of it."""

    entry: np.ndarray | None
    order: np.ndarray
    episode: np.ndarray
    step: np.ndarray
    last: np.ndarray
    terminated: np.ndarray


def is_id(column: pd.Series) -> bool:
    """Whether the column is named like an id. A flag named `student` is none."""
    name = spelt(column.name)
    return bool(_ID.fullmatch(name) or (_SUBJECT.fullmatch(name) and not cells.holds_flags(column)))


def _check_one_row_each(table: Table, step: pd.Series | None) -> None:
    """With no column of episodes, refuse a table whose rows seem to be steps of longer ones."""
    columns = list(table.columns.values())
    ids = [column for column in columns if is_id(column) and column.nunique() > 1]
    people = [column for column in ids if _SUBJECT.fullmatch(spelt(column.name))]
    signs = [f"ids repeat in {x.name!r}" for x in people or ids if x.dropna().duplicated().any()]
    if step is not None and step.nunique() > 1:
        signs.append(f"it has the column {step.name!r}")
    for column in columns:
        name = spelt(column.name)
        if name in ("done", "dones", "terminated", "terminals") and cells.holds_flags(column):
            signs += [f"{column.name!r} says that some rows end no episode"] * (
                0 in cells.flags(column, None)
            )
        elif name.startswith("next_") and name.removeprefix("next_") in table:
            signs.append(f"it has the column {column.name!r}")
        elif _TIME.fullmatch(name) and not people and 2 <= column.nunique() <= table.size / 4:
            signs += [
                f"{other.name!r} repeats with another {column.name!r} each time"
                for other in columns
                if 4 <= other.nunique() <= table.size / 2
                and not pd.concat([other, column], axis=1).duplicated().any()
            ]
    if signs:
        raise InputError(
            f"The log has no column 'episode', but its rows may not be one per person: {signs[0]}. Name the "
            "column of ids as `episode`, or give `episode=None` if each row is a whole episode."
        )


def _check_spellings(ids: pd.Series, number: np.ndarray, time: np.ndarray) -> None:
    """Refuse ids such as P7 and p7, or 007 and 7, unless a step that both have shows them to be two."""
    if cells.is_numeric(ids):
        return
    codes, text = cells.distinct(ids)
    loose = pd.factorize(text.str.normalize("NFKC").str.lower().str.replace(r"^0+|[\s,]", "", regex=True))[0]
    if loose.max() < number.max():
        rows = pd.DataFrame({"loose": loose[codes], "time": time})
        apart = rows.loose.isin(rows.loose[rows.duplicated()])
        other = pd.Series(number).groupby(rows.loose).transform("first") != number
        cells.refuse(ids, other & ~apart, "an earlier row spells what seems to be this id in another way")


def _take(table: Table, name: str | None, role: str) -> pd.Series | None:
    return None if name is None or (name == role and role not in table) else table.take(name, role)


def _terminated(table: Table, order: np.ndarray, last: np.ndarray, asked: Collection[str]) -> np.ndarray:
    """Read `terminated` and `truncated`, or else a column that has another of their usual names."""
    marks, exact = {}, "terminated" in table
    for role in _ENDS:
        if role in table:
            column = table.measured(table.take(role, role)).iloc[order]
            marks[role] = cells.flags(column, table.decimal)
            cells.refuse(column, (marks[role] == 1) & ~last, "its episode has later rows")
    for name, column in list(table.columns.items()):
        role = next((role for role, names in _ENDS.items() if names.fullmatch(spelt(column.name))), "")
        if not role or name in asked or not cells.holds_flags(column := table.measured(column)):
            continue
        mark = cells.flags(column, table.decimal)[order]
        if last.all() or (mark[~last] == 1).any():
            table.leave_out(name, "is named like the episode's end, though it does not mark last rows")
        elif role in marks and (exact or role == "truncated" or (mark[last] != 0).all()):
            table.leave_out(name, "marks the episode's end")
        else:
            marks[role] = np.fmin(marks.get(role, mark), mark)
            table.leave_out(name, f"marks the episode's end, and is read as `{role}`")
    ended, cut = (marks.get(role, np.full(len(last), np.nan)) for role in _ENDS)
    # `done` is also true where a time limit cut the episode.
    return last & (ended != 0) & ((cut != 1) | (exact & (ended == 1)))


def _dates(table: Table, steps: pd.Series | None, dates: str | None) -> np.ndarray | None:
    """Numbers in the order of the first column that has a date in every row."""
    for column in [*([] if steps is None else [steps]), *table.columns.values()]:
        if times.holds_dates(column.iloc[:100]):
            with contextlib.suppress(InputError):  # such as a date of death, which most people lack
                return times.moments(column, np.arange(table.size), table.decimal, dates)
    return None


def read(
    table: Table, episode: str | None, step: str | None, dates: str | None, asked: Collection[str]
) -> Episodes:
    """Take the columns that shape the episodes. `asked` has the keys of those that the user made features."""
    ids, steps = _take(table, episode, "episode"), _take(table, step, "step")
    if ids is None:
        if episode is not None:
            _check_one_row_each(table, steps)
        number = np.arange(table.size)
    else:
        errors = False if cells.is_numeric(ids) else ids.isin(("#DIV/0!", "#NAME?", "#REF!", "#VALUE!"))
        cells.refuse(ids, cells.is_blank(ids) | errors, "each row needs its episode's id")
        if not cells.is_numeric(ids):
            rounded = ids.astype("string").str.fullmatch(r"\d[.,]\d{1,9}E\+[1-9]\d").to_numpy(bool)
            cells.refuse(ids, rounded, "a spreadsheet has rounded this id. Export the ids as text")
        number = cells.identities(ids)
    order, time = np.argsort(number, kind="stable"), None
    if ids is not None and step is not None and number.max() + 1 < table.size:
        if steps is None:
            raise InputError(
                f"Ids repeat in {ids.name!r}, and the log has no column 'step'. Its columns are: "
                f"{', '.join(table.names):.2000}. Name the one that orders an episode's rows as `step`, or "
                "give `step=None` if they are in order."
            )
        time = times.moments(steps, number, table.decimal, dates)
        order = np.lexsort((time, number))
        if (repeats := np.flatnonzero((np.diff(number[order]) == 0) & (np.diff(time[order]) == 0))).size:
            first, second = order[repeats[0] : repeats[0] + 2]
            need = f"row {steps.index[first]} is the same step of episode {ids.iloc[first]}"
            cells.refuse(steps, np.arange(table.size) == second, need)
        _check_spellings(ids, number, time)
    if steps is not None and key(steps.name) in asked:
        table.columns[key(steps.name)] = steps
    number = number[order]
    last = np.append(np.diff(number) != 0, True)
    counted = np.arange(table.size) - np.flatnonzero(np.roll(last, 1))[number]
    entry = time if time is not None and times.holds_dates(steps) else _dates(table, steps, dates)
    entry = entry if entry is None else entry[order][np.arange(table.size) - counted]
    return Episodes(entry, order, number, counted, last, _terminated(table, order, last, asked))
