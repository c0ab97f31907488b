"""A cohort's journal: every decision and outcome in SQLite, on disk before the call returns."""

import contextlib
import heapq
import io
import itertools
import json
import sqlite3
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from csrl_jax.base import files
from csrl_jax.base.errors import InputError
from csrl_jax.base.rows import RowFormat
from csrl_jax.logs.journal import FORMAT_VERSION
from csrl_jax.loop import state
from csrl_jax.loop.fingerprint import Fingerprint, refusal, shaped
from csrl_jax.selection.protocol import Draw, Offer
from csrl_jax.serving.database import Database
from csrl_jax.serving.episodes import Batch, Decisions, Endings, Outcomes, Transcript
from csrl_jax.serving.programs import Observation
from csrl_jax.serving.schema import Schema

Call = tuple[Sequence[Transcript], Sequence[int], Batch]
"""Its episodes, their steps, and what it added to them."""
MOST_COLUMNS = 900
"""The view `log` has two columns for each of the observation's, and SQLite allows 2,000."""
_NUMBERS_AT_ONCE = 2**20
_TABLES = {
    "decisions": "call, episode, step, action, label, probability, rule, deployment, time, masks, {entries}",
    "outcomes": "call, episode, step, reward, terminated, truncated, time, masks, {entries}",
}
# The statements that lead to each format from the one before.
_FORMATS = {
    1: [
        "CREATE TABLE settings (identity, token)",
        "CREATE TABLE episodes (episode INTEGER PRIMARY KEY, id UNIQUE, arm, offer, deployment, finished)",
        *(f"CREATE TABLE {name} ({columns})" for name, columns in _TABLES.items()),
    ],
    2: [
        "ALTER TABLE settings ADD description",
        "ALTER TABLE settings ADD fingerprint",
        "ALTER TABLE decisions ADD hard",
        "CREATE TABLE endings (call, episode, terminated, time)",
        "DROP VIEW IF EXISTS log",
        """CREATE VIEW log AS WITH lengths AS (
            SELECT episode, coalesce(min(CASE WHEN o.step IS NULL THEN d.step END), count(*)) AS length
            FROM decisions d LEFT JOIN outcomes o USING (episode, step) GROUP BY episode
        ), ends AS (
            SELECT episode, length, coalesce(terminated, 0) AS final
            FROM lengths LEFT JOIN endings USING (episode)
        )
        SELECT e.id AS episode, d.step, d.label AS action, o.reward, d.probability,
            d.step + 1 = length AND (o.terminated OR final) AS terminated,
            d.step + 1 = length AND NOT (o.terminated OR final) AS truncated, d.rule, d.deployment, {named}
        FROM decisions d JOIN outcomes o USING (episode, step) JOIN episodes e USING (episode)
            JOIN ends USING (episode) WHERE d.step < length ORDER BY d.episode, d.step""",
    ],
    3: [
        """CREATE TABLE deployments
            (deployment INTEGER PRIMARY KEY, call, time, decisions, moves, episodes, shares, policies)"""
    ],
}


class Made(NamedTuple):
    """A deployment, with what had come before it.

    Attributes:
        call: the journal's last; 0 with no journal.
        time: in seconds since 1970, or None if it was made before the journal kept deployments.
        moves, episodes: the transitions that had been shared, and the episodes that had finished.
        shares: each restriction's.
    """

    deployment: int
    call: int
    time: float | None
    decisions: int
    moves: int
    episodes: int
    shares: list[float]


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""').replace("\0", " ") + '"'


def _cell(label: Any) -> Any:
    """A label as SQLite and JSON can hold it."""
    fits = isinstance(label, float | str) or (isinstance(label, int) and abs(label) < 2**63)
    return label if fits and label == label else str(label)


def _packed(masks: np.ndarray) -> Iterator[bytes]:
    return map(bytes, np.packbits(masks.reshape(len(masks), -1), axis=1))


def _unpacked(blobs: Sequence[bytes], *shape: int) -> np.ndarray:
    bits = np.frombuffer(b"".join(blobs), np.uint8).reshape(len(blobs), -1)
    return np.unpackbits(bits, axis=1, count=int(np.prod(shape))).reshape(len(blobs), *shape) > 0


class Journal:
    """Opens the journal at `path`, if it is of the same problem, or starts one.

    Attributes:
        token: names this journal.
        call: the number of the last call that it holds.
        unproven: its decisions obeyed a tighter hard mask than the rules', and it does not say whether
            that was passed by hand. Only a journal that began in format 1 can be so.
    """

    def __init__(self, path: Path, schema: Schema, fingerprint: Fingerprint, rows: RowFormat):
        if (width := len(schema.entries)) > MOST_COLUMNS:
            raise InputError(f"A journal holds observations of up to {MOST_COLUMNS} numbers, not {width:,}.")
        columns = {"columns": list(schema.given_columns or schema.usual_names)}
        self._fingerprint = replace(fingerprint, settings=fingerprint.settings | columns)
        self._schema, self._rows, self._labels = schema, rows, list(map(_cell, schema.actions))
        self._entries = ", ".join(f"x{i}" for i in range(width))
        self.database = Database(path)
        self.path, self._db = self.database.path, self.database.connection
        try:
            with self.database.explained():
                self._open()
        except BaseException:
            self.database.close()
            raise

    def _open(self) -> None:
        db = self._db
        tables = {name for (name,) in db.execute("SELECT name FROM sqlite_master")}
        if tables and not {"settings", *_TABLES} <= tables:
            raise InputError(f"{self.path} is a database, but not a cohort's journal. Nothing was changed.")
        version, answers, self.unproven = db.execute("PRAGMA user_version").fetchone()[0], None, False
        if tables:
            files.check_version(self.path, version, FORMAT_VERSION)
        self.database.claim()
        if tables:
            stored, self.token, *later = db.execute("SELECT * FROM settings").fetchone()
            refuse, answers = refusal(f"{self.path} is another cohort's, one"), later and later[1]
            self._fingerprint.check_settings(json.loads(stored), refuse)
            if answers:
                with np.load(io.BytesIO(answers), allow_pickle=False) as arrays:
                    self._fingerprint.check_functions(dict(arrays), None, refuse)
            self._check_decisions(version, refuse, proven=bool(answers))
        else:
            version, self.token = 0, uuid.uuid4().hex
        if version < FORMAT_VERSION or not (answers or self.unproven):
            self._upgrade(version)
        self.call = self._last_call()

    def _check_decisions(self, version: int, refuse: Any, proven: bool) -> None:
        """Today's rules must give the masks of every decision."""
        rows = self._db.execute(
            f"SELECT {'hard' if version > 1 else 'NULL'}, masks, {self._entries} FROM decisions"
        )
        never_allowed: dict[bytes, np.ndarray] = {}
        while chunk := rows.fetchmany(_NUMBERS_AT_ONCE // (len(self._schema.entries) + 32)):
            hard, *columns = zip(*chunk, strict=True)
            (obs, masks), entries = self._seen(columns)
            known = np.array([each is not None for each in hard])
            if known.any():
                masks[known, -1] = _unpacked(list(filter(None, hard)), masks.shape[-1])
            now = self._fingerprint.check_masks(obs, masks, ~known, refuse)
            for at, more in () if proven else zip(map(bytes, entries), (now & ~masks)[:, -1], strict=True):
                never_allowed[at] = never_allowed.get(at, True) & more
        self.unproven = any(map(np.any, never_allowed.values()))

    def _upgrade(self, version: int) -> None:
        schema = self._schema
        named = ", ".join(
            f"{table}.x{i} AS {_quoted(prefix + name)}"
            for table, prefix in (("d", ""), ("o", "next_"))
            for i, name in enumerate(schema.entries)
        )
        described = {"columns": schema.entries.stored(), "actions": self._labels, "states": schema.states}
        answers = None if self.unproven else self._answers()
        with self.database.transaction() as db:
            for step in range(version + 1, FORMAT_VERSION + 1):
                for statement in _FORMATS[step]:
                    db.execute(statement.format(entries=self._entries, named=named))
            db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            if not version:
                db.execute("INSERT INTO settings (token) VALUES (?)", [self.token])
            changes = [json.dumps(self._fingerprint.settings), json.dumps(described), answers]
            db.execute("UPDATE settings SET identity = ?, description = ?, fingerprint = ?", changes)

    def _answers(self) -> bytes:
        file = io.BytesIO()
        np.savez_compressed(file, allow_pickle=False, **self._fingerprint.take(None))
        return file.getvalue()

    def _last_call(self) -> int:
        query = "SELECT call FROM {} ORDER BY rowid DESC LIMIT 1"
        return max((self._db.execute(query.format(x)).fetchone() or [0])[0] for x in (*_TABLES, "endings"))

    @contextlib.contextmanager
    def _next_call(self) -> Iterator[sqlite3.Connection]:
        with self._transaction() as db:
            yield db
        self.call += 1

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self.database.transaction() as db:
            if self._last_call() != self.call:
                raise InputError(
                    f"Something else has written to {self.path}. Close this cohort, and make it again."
                )
            yield db

    def check(self) -> None:
        """Raise now what the next write would, short of a full disk."""
        with self._transaction():
            pass

    def _insert(self, table: str, episodes: Sequence[Transcript], *columns: Any) -> None:
        """A row for each episode."""
        given = [itertools.repeat(self.call + 1), [episode.number for episode in episodes], *columns]
        self._db.executemany(
            f"INSERT INTO {table} VALUES ({','.join('?' * len(given))})", zip(*given, strict=False)
        )

    def _seen_columns(self, seen: Observation, kept: Any) -> list[Any]:
        """The time, the masks and the observation's entries, which are left empty where it is not `kept`."""
        entries = (x for leaf in jax.tree.leaves(seen.obs) for x in leaf.reshape(len(leaf), -1).T)
        return [
            itertools.repeat(time.time()),
            _packed(seen.masks),
            *(np.where(kept, x, np.array(None)).tolist() for x in entries),
        ]

    def add_decisions(
        self,
        started: Sequence[Transcript],
        drawn: state.Episode,
        episodes: Sequence[Transcript],
        batch: Decisions,
        notes: Any,
    ) -> None:
        """`drawn` stacks the `started`. `notes` are columns: the probability, the rule and the deployment."""
        offer = started and json.dumps([x[0].tolist() for x in drawn.draw.offer or ()])
        draws = zip(started, drawn.draw.arm.tolist(), drawn.deployment.tolist(), strict=True)
        steps, actions = [len(episode.actions) for episode in episodes], batch.action.tolist()
        columns = [steps, actions, [self._labels[action] for action in actions], *notes]
        answers = self.unproven and self._answers()
        with self._next_call() as db:
            rows = [(each.number, each.name, arm, offer, deployment) for each, arm, deployment in draws]
            db.executemany("INSERT INTO episodes VALUES (?, ?, ?, ?, ?, 0)", rows)
            self._insert(
                "decisions", episodes, *columns, *self._seen_columns(batch.seen, True), _packed(batch.hard)
            )
            if answers:
                db.execute("UPDATE settings SET fingerprint = ?", [answers])
        self.unproven = False

    def add_outcomes(self, episodes: Sequence[Transcript], steps: Sequence[int], batch: Outcomes) -> None:
        finished = [
            episode
            for episode, step, last in zip(episodes, steps, batch.last, strict=True)
            if len(episode.rewards) + 1 == (step + 1 if last else episode.length)
        ]
        signals = (x.tolist() for x in (batch.reward, batch.terminated, batch.last & ~batch.terminated))
        with self._next_call():
            self._insert("outcomes", episodes, steps, *signals, *self._seen_columns(batch.seen, batch.known))
            self._mark_finished(finished)

    def add_endings(self, episodes: Sequence[Transcript], batch: Endings) -> None:
        with self._next_call():
            self._insert("endings", episodes, batch.terminated.tolist(), itertools.repeat(time.time()))
            self._mark_finished(episodes)

    def add_deployment(self, made: Made, policies: bytes) -> None:
        with self._transaction() as db:
            row = *made[:-1], json.dumps(made.shares), policies
            db.execute("INSERT INTO deployments VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)

    def deployments(self) -> list[Made]:
        rows = self._db.execute(f"SELECT {', '.join(Made._fields)} FROM deployments ORDER BY deployment")
        return [Made._make([*row[:-1], json.loads(row[-1])]) for row in rows]

    def policies(self, deployment: int) -> bytes:
        """As `add_deployment` got them."""
        self.database.check_open()
        return self._db.execute(
            "SELECT policies FROM deployments WHERE deployment = ?", [deployment]
        ).fetchone()[0]

    def _mark_finished(self, episodes: Sequence[Transcript]) -> None:
        numbers = [(episode.number,) for episode in episodes]
        self._db.executemany("UPDATE episodes SET finished = 1 WHERE episode = ?", numbers)

    def drawn(self, numbers: Sequence[int]) -> state.Episode:
        """These episodes as the selector drew them, stacked."""
        query = "SELECT arm, offer, deployment FROM episodes WHERE episode = ?"
        rows = [self._db.execute(query, [number]).fetchone() for number in numbers]
        offers = {text: json.loads(text) for text in {row[1] for row in rows}}
        arms, deployments = (np.array([row[i] for row in rows], np.int32) for i in (0, 2))
        offer = Offer._make(np.array([offers[row[1]][i] for row in rows]) for i in range(3))
        new = state.Episode.new(np.array(numbers, np.int32), Draw(arms, offer), deployments)  # type: ignore[arg-type]
        return jax.tree.map(lambda x: np.broadcast_to(x, (len(rows), *x.shape[1:])), new)

    def _seen(self, columns: Sequence[Any], blanks: Any = False) -> tuple[Observation, np.ndarray]:
        """From the columns of masks and entries. Also gives the entries as stored, `float[N, D]`."""
        entries = np.ascontiguousarray(np.array(columns[1:], float).T)
        filled = np.where(blanks & np.isnan(entries).all(1, keepdims=True), 0, entries)
        masks = _unpacked(columns[0], len(self._schema.rules) + 1, self._schema.num_actions)
        return Observation(shaped(filled, self._schema.spec), masks), entries

    def calls(self) -> Iterator[Call]:
        """What each call added, in order. An episode comes as it was at its start."""
        known = [
            Transcript(*row) for row in self._db.execute("SELECT id, episode FROM episodes ORDER BY episode")
        ]
        wanted: Mapping[str, str] = {
            "decisions": f"step, action, hard, masks, {self._entries}",
            "outcomes": f"step, reward, terminated, truncated, masks, {self._entries}",
            "endings": "NULL, terminated",
        }
        tables = (
            self._db.execute(f"SELECT '{name}', call, episode, {columns} FROM {name} ORDER BY rowid")
            for name, columns in wanted.items()
        )
        for (table, _), rows in itertools.groupby(
            heapq.merge(*tables, key=lambda row: row[1]), lambda row: row[:2]
        ):
            _, _, numbers, steps, *columns = zip(*rows, strict=True)
            yield [known[number] for number in numbers], steps, self._batch(table, columns)

    def _batch(self, table: str, columns: Sequence[Any]) -> Batch:
        if table == "endings":
            return Endings(np.array(columns[0], bool))
        if table == "decisions":
            seen = self._seen(columns[2:])[0]
            hard = _unpacked(columns[1], self._schema.num_actions) if columns[1][0] else seen.masks[:, -1]
            return Decisions(seen, self._rows.pack(seen), np.array(columns[0], np.int32), hard)
        terminated, truncated = np.array(columns[1:3], bool)
        seen, entries = self._seen(columns[3:], ~truncated[:, None])
        known = truncated | ~np.isnan(entries).all(1)
        return Outcomes(
            seen,
            self._rows.pack(seen),
            np.array(columns[0], np.float32),
            terminated,
            terminated | truncated,
            known,
        )
