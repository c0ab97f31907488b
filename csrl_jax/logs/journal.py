"""A cohort's journal as a table."""

import contextlib
import sqlite3
from pathlib import Path

import pandas as pd

from csrl_jax.base import files
from csrl_jax.base.errors import InputError

JOURNAL_VERSION = 1


def is_journal(path: Path) -> bool:
    """Whether the file is a SQLite database. Ask this before opening a log's file in any other way."""
    with path.open("rb") as file:
        return file.read(16) == b"SQLite format 3\0"


def read(path: Path) -> pd.DataFrame:
    """A row for each decision."""
    try:
        with contextlib.closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
            if not (version := database.execute("PRAGMA user_version").fetchone()[0]):
                raise InputError(f"{path} is a SQLite database, but not an agent's journal.")
            files.check_version(path, version, JOURNAL_VERSION)
            return pd.concat(list(pd.read_sql_query("SELECT * FROM log", database, chunksize=50_000)))
    except (sqlite3.Error, pd.errors.DatabaseError) as error:
        raise InputError(f"Cannot read the journal {path}: {error}") from None
