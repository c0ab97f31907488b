"""A SQLite file that has one writer, and that nothing else in the writer's process can put at risk.

SQLite's own locks are POSIX locks, which a process loses whenever it closes any descriptor of the file.
Another process then takes itself for the last user, and deletes the write-ahead log. So every commit is
copied from that log into the file itself. On Linux, SQLite's two lasting locks are also held a second
time, as open file description locks, which last until their own descriptor is closed.
"""

import contextlib
import ctypes
import errno
import os
import sqlite3
import struct
import sys
import warnings
import weakref
from collections.abc import Iterator
from pathlib import Path

import filelock

from csrl_jax.base import files
from csrl_jax.base.errors import InputError, SweepWarning

if sys.platform == "linux":
    import fcntl

# Ranges of bytes. SQLite locks the first in the file and the second in its `-shm`, and never the third.
_IN_USE, _INDEX_IN_USE, _WRITER = (2**30 + 2, 510), (128, 1), (2**30 + 512, 1)
# On macOS, a plain `fsync` leaves the data in the disk's cache.
_SETTINGS = ("journal_mode = WAL", "synchronous = FULL", "fullfsync = ON", "wal_autocheckpoint = 1")
_OPEN: "weakref.WeakSet[Database]" = weakref.WeakSet()


def _lock(descriptor: int, kind: str, where: tuple[int, int]) -> None:
    """Raises `BlockingIOError` if another holds it."""
    if sys.platform == "linux":
        request = struct.pack("hhqqi4x", getattr(fcntl, kind), os.SEEK_SET, *where, 0)
        try:
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)
        except OSError as error:
            if error.errno != errno.EINVAL:  # a kernel that lacks these locks
                raise


def _identity(path: str | Path) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return status.st_dev, status.st_ino


class Database:
    """Opens the file at `path`, or makes an empty one. It changes nothing in it until `claim`."""

    def __init__(self, path: Path):
        self.path, self._closed = path.resolve(), ""
        self._names: dict[str, tuple[int, int] | None] = {}
        self._resources, self._descriptors = contextlib.ExitStack(), contextlib.ExitStack()
        try:
            with self.explained():
                self._open()
        except BaseException:
            self.close()
            raise

    def _open(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # The lock file serves every system. The lock on the file itself survives a new name for either.
        lock = filelock.FileLock(f"{self.path}.lock", mode=0o600, thread_local=False)
        self._resources.enter_context(lock.acquire(blocking=False))
        self._resources.push(self._descriptors)
        self._file = self._descriptor(self.path, os.O_CREAT)
        _OPEN.add(self)
        _lock(self._file, "F_WRLCK", _WRITER)
        if os.fstat(self._file).st_nlink > 1:
            raise InputError(
                f"{self.path} has a second name, a hard link, and SQLite can lose data in such a file. "
                "Delete the other name, or replace it by a copy."
            )
        self.connection = sqlite3.connect(self.path, check_same_thread=False, isolation_level=None)
        self._resources.callback(self.connection.close)

    def _descriptor(self, path: str | Path, flags: int = 0) -> int:
        # A file object, so that a cohort that is dropped without `close` still frees its journal.
        file = open(os.open(path, os.O_RDWR | flags, 0o600), "rb", buffering=0)  # noqa: SIM115
        return self._descriptors.enter_context(file).fileno()

    def claim(self) -> None:
        """Get ready to write, once the file is known to be ours."""
        with self.explained():
            for suffix in ("", "-wal", "-shm"):
                make_private(Path(f"{self.path}{suffix}"))
            for setting in _SETTINGS:
                self.connection.execute(f"PRAGMA {setting}")
            self.connection.execute("PRAGMA schema_version").fetchall()  # a first read opens the log
            _lock(self._file, "F_RDLCK", _IN_USE)
            self._resources.callback(_lock, self._file, "F_UNLCK", _IN_USE)  # or SQLite could not tidy up
            self._resources.callback(self._empty_log)
            _lock(self._descriptor(f"{self.path}-shm"), "F_RDLCK", _INDEX_IN_USE)
            self._names = {
                name: _identity(name) for name in (f"{self.path}{x}" for x in ("", "-wal", "-shm"))
            }
            files.sync_folder(self.path.parent)

    def _empty_log(self) -> None:
        """SQLite leaves the log of a file that was moved, and would apply it to the next of that name."""
        with contextlib.suppress(sqlite3.Error):
            self.connection.executescript("PRAGMA busy_timeout = 0; PRAGMA wal_checkpoint(TRUNCATE)")

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except (filelock.Timeout, BlockingIOError):
            raise InputError(f"Another cohort is using {self.path}. Close that one first.") from None
        except (sqlite3.Error, OSError) as error:
            raise InputError(f"Cannot keep a journal in {self.path}: {error}. Nothing was changed.") from None

    @property
    def is_open(self) -> bool:
        return not self._closed

    def check_open(self) -> None:
        if self._closed:
            raise InputError(f"The journal {self.path} {self._closed}.")

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Its changes are on disk when it ends, or else none of them is made."""
        self.check_open()
        with self.explained(), self.connection:
            if moved := [name for name, known in self._names.items() if _identity(name) != known]:
                raise InputError(
                    f"{moved[0]} was moved, replaced or deleted while the cohort was using it. Move it back, "
                    "or close the cohort and make it again. Nothing was changed."
                )
            self.connection.execute("BEGIN IMMEDIATE")
            yield self.connection

    def close(self) -> None:
        self._closed = self._closed or "is closed. Make the cohort again to go on"
        _OPEN.discard(self)
        self._resources.close()

    def _disown(self) -> None:
        """A forked process must neither use nor close its parent's connection, nor keep its locks alive."""
        self._closed = "belongs to the process from which this one was forked"
        self._descriptors.close()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._resources.pop_all()))


def make_private(path: Path) -> None:
    """Let only its owner use a file, if it exists. The file is not opened."""
    try:
        if path.stat().st_mode & 0o077:
            path.chmod(0o600)
    except FileNotFoundError:
        return
    except PermissionError:
        warnings.warn(
            f"Others can read {path}, and only its owner can change that.", SweepWarning, stacklevel=2
        )


def _after_fork() -> None:
    while _OPEN:
        _OPEN.pop()._disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
