"""A cohort's journal as a log.

Only SQLite may open the file, since a process that closes any other descriptor of it loses SQLite's locks.
"""

import contextlib
import json
import os
import sqlite3
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from csrl_jax.base import files, resources
from csrl_jax.base.columns import Columns
from csrl_jax.base.errors import InputError
from csrl_jax.base.inputs import as_path
from csrl_jax.base.names import listed, pick, places

FORMAT_VERSION = 3
_NUMBERS_AT_ONCE, _BYTES_PER_NUMBER = 2**20, 48


def _connect(path: Path) -> contextlib.closing[sqlite3.Connection]:
    return contextlib.closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True))


def is_journal(source: object) -> bool:
    """Whether `source` is the path of a SQLite database. Ask this before opening a log in any other way."""
    if not isinstance(source, str | os.PathLike):
        return False
    if not (os.path.isfile(path := as_path(source)) and os.access(path, os.R_OK) and path.stat().st_size > 1):
        return False
    try:
        with _connect(path) as database:
            database.execute("PRAGMA schema_version").fetchall()
    except sqlite3.Error as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_NOTADB:
            # SQLite also fails on other files, where it cannot lock them. Its own are whole pages long.
            return path.stat().st_size % 512 == 0
        with path.open("rb") as file:  # no cohort can be using it, but it may be a damaged journal
            return file.read(16) == b"SQLite format 3\0"
    return True


def read(
    source: str | os.PathLike[str],
    actions: Sequence[Hashable] | None,
    features: Sequence[str] | None,
    leave_out: Sequence[str],
    states: int | bool | None,
    probability: object,
    others: Mapping[str, object],
) -> dict[str, Any]:
    """The fields of a `Log`, with episodes in the order in which they started.

    Each runs up to its first decision that has no outcome, and is truncated there unless it has terminated.
    The arguments are those of `read_log`, of which the `others` must be None.
    """
    for name, value in {
        "probability": None if probability == "probability" else probability,
        **others,
    }.items():
        if value is not None:
            raise InputError(f"`{name}` would have no effect: a journal says this itself. Remove it.")
    path = as_path(source)
    try:
        with _connect(path) as database:
            database.execute("BEGIN")  # one snapshot, while the cohort goes on
            if not (version := database.execute("PRAGMA user_version").fetchone()[0]):
                raise InputError(f"{path} is a SQLite database, but not a cohort's journal.")
            files.check_version(path, version, FORMAT_VERSION)
            described = _described(database, version)
            stored = Columns.from_stored(described["columns"])
            numbered = [(name, i) for i, name in enumerate(stored)]
            unwanted = pick("The journal", numbered, leave_out)
            chosen = [i for i in pick("The journal", numbered, features or stored) if i not in unwanted]
            if not chosen:
                raise InputError("`leave_out` leaves no column for the observation.")
            fields = _fields(database, version, chosen, len(stored))
    except sqlite3.Error as error:
        raise InputError(f"Cannot read the journal {path}: {error}.") from None
    fields["probability"] = fields["probability"] if probability else None
    fields["left_out"] = {name: "was not asked for" for i, name in enumerate(stored) if i not in chosen}
    fields["columns"] = stored.only(*(stored[i] for i in chosen))
    fields["actions"], fields["action"] = _relabelled(described["actions"], actions, fields["action"])
    return fields | _numbered(fields, described["states"] if states is None else states)


def _described(database: sqlite3.Connection, version: int) -> Any:
    if version > 1:
        return json.loads(database.execute("SELECT description FROM settings").fetchone()[0])
    # Format 1 kept the labels as text, and did not count the states.
    identity = json.loads(database.execute("SELECT identity FROM settings").fetchone()[0])
    labels, states = identity["labels"], None
    if not database.execute("SELECT 1 FROM decisions WHERE typeof(label) = 'text'").fetchone():
        with contextlib.suppress(ValueError):
            labels = list(map(json.loads, labels))
    if identity["env"]["observations"] == {"obs": "int32[]"}:
        query = "SELECT min(x0), max(x0) FROM (SELECT x0 FROM decisions UNION ALL SELECT x0 FROM outcomes)"
        low, high = database.execute(query).fetchone()
        states = high + 1 if low is not None and low >= 0 else None
    return {"columns": Columns(identity["columns"]).stored(), "actions": labels, "states": states}


def _numbers(database: sqlite3.Connection, table: str, columns: Sequence[str]) -> np.ndarray:
    """`float[columns, rows]`, with NaN for an empty cell."""
    rows, chunks = (
        database.execute(f"SELECT {', '.join(columns)} FROM {table}"),
        [np.empty((0, len(columns)))],
    )
    while chunk := rows.fetchmany(_NUMBERS_AT_ONCE // len(columns)):
        chunks.append(np.array(chunk, float))
    return np.concatenate(chunks).T


def _fields(database: sqlite3.Connection, version: int, chosen: Sequence[int], width: int) -> dict[str, Any]:
    count = database.execute("SELECT count(*) FROM decisions").fetchone()[0]
    needed = _BYTES_PER_NUMBER * count * (len(chosen) + 6)
    resources.require("Reading this journal", needed, "Choose fewer `features`.")
    entries = [f"x{i}" for i in chosen]
    own = ["episode", "step", "action", "probability", "coalesce(deployment, 0)"]
    decisions = _numbers(database, "decisions", own + entries)
    decisions = decisions[:, np.lexsort(decisions[1::-1])]
    episode, step, action = decisions[:3].astype(np.int32)
    first = np.flatnonzero(step == 0)

    filled = " OR ".join(f"x{i} NOTNULL" for i in range(width))
    outcomes = _numbers(
        database, "outcomes", ["episode", "step", "reward", "terminated", f"truncated OR {filled}", *entries]
    )
    answers = np.full((len(outcomes) - 2, count), np.nan)
    answers[:, first[outcomes[0].astype(int)] + outcomes[1].astype(int)] = outcomes[2:]
    waiting = np.cumsum(np.isnan(answers[0]))
    if not (kept := waiting == np.append(0, waiting)[first][episode]).any():
        raise InputError("The journal has no rows yet: no outcome has come.")

    goes_on = np.append(episode[1:] == episode[:-1], False)
    last, terminated = ~(goes_on & np.roll(kept, -1)), answers[1] > 0
    if version > 1:
        terminated |= last & np.isin(episode, _numbers(database, "endings WHERE terminated", ["episode"]))
    obs = decisions[5:].T.astype(np.float32)
    next_obs = np.where(answers[2, :, None] > 0, answers[3:].T.astype(np.float32), obs)
    next_obs[goes_on] = obs[1:][goes_on[:-1]]
    probability = np.minimum(decisions[3, kept], 1)
    rows = {"obs": obs, "action": action, "reward": answers[0], "next_obs": next_obs, "step": step}
    rows |= {"terminated": terminated, "last": last, "censored": ~(terminated | goes_on | (answers[2] > 0))}
    return {name: column[kept] for name, column in rows.items()} | {
        "episode": np.cumsum(step[kept] == 0, dtype=np.int32) - 1,
        "probability": None if np.isnan(probability).any() else probability,
        "logger": np.unique(decisions[4, kept], return_inverse=True)[1].astype(np.int32),
        "drawn": True,
    }


def _relabelled(
    stored: Sequence[Hashable], given: Sequence[Hashable] | None, action: np.ndarray
) -> tuple[tuple[Hashable, ...], np.ndarray]:
    """Labels that the caller gives may be in another order. Numbers from 0 stand for any labels."""
    if given is None:
        return tuple(stored), action
    found = places("`actions`", given, stored)
    counted = any(list(map(str, labels)) == list(map(str, range(len(stored)))) for labels in (stored, given))
    if None not in found:
        return tuple(given), np.array(found, np.int32)[action]
    if counted and len(given) == len(stored):
        return tuple(given), action
    raise InputError(f"The journal's actions are {listed(stored)}, not {listed(given)}. Leave `actions` out.")


def _numbered(fields: dict[str, Any], states: int | bool | None) -> dict[str, Any]:
    if not states:
        return {"states": None}
    both = np.stack([fields["obs"], fields["next_obs"]])
    if both.shape[-1] > 1 or not ((both >= 0) & (both < states) & (both == np.floor(both))).all():
        raise InputError(f"The journal's observations are not states from 0 to {states - 1}.")
    obs, next_obs = both[..., 0].astype(np.int32)
    return {"states": int(states), "obs": obs, "next_obs": next_obs}
