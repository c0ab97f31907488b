"""Atomic writes, and files of arrays that carry a format version."""

import contextlib
import functools
import json
import os
import shutil
import tempfile
import time
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from csrl_jax.base.errors import InputError

_SCRATCH = ".csrl-partial-"
_ABANDONED_SECONDS = 3600


class DamagedFile(InputError):
    """A stored file that cannot be read."""


@functools.lru_cache(maxsize=256)
def _clear_abandoned(folder: Path, period: int) -> None:
    """Delete what killed writers left. A folder may hold many files, so it is listed once in a `period`."""
    for scratch in folder.glob(f"{_SCRATCH}*"):
        with contextlib.suppress(OSError):  # it is another user's, or has just gone
            touched = max(path.stat().st_mtime for path in (scratch, *scratch.iterdir()))
            if time.time() - touched > _ABANDONED_SECONDS:
                shutil.rmtree(scratch)


def sync_folder(folder: Path) -> None:
    """Put a folder's list of names on disk. Windows and some network file systems cannot."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path, private: bool = False) -> Iterator[Path]:
    """Give a scratch path to write, which replaces `path` only once it is whole and on disk.

    The file gets the permissions that the umask gives, or if it is `private`, its owner's alone.
    """
    folder = path.absolute().parent
    new = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    _clear_abandoned(folder, int(time.time() // _ABANDONED_SECONDS))
    # A folder, since a file from `tempfile` is always private, and the umask cannot be read safely.
    with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=folder) as own:
        scratch = Path(own) / f"partial{path.suffix}"
        yield scratch
        if private:
            scratch.chmod(0o600)
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    for changed in (folder, *(each.parent for each in new)):
        sync_folder(changed)


def check_version(path: Path, found: object, supported: int) -> None:
    """Refuse a file whose format is not among those from 1 to `supported`."""
    if found not in range(1, supported + 1):
        raise InputError(
            f"{path} has format {found}, and this csrl-jax reads up to format {supported}. Upgrade it."
        )


def save_arrays(
    path: Path, kind: str, version: int, arrays: Mapping[str, Any], meta: object = None, private: bool = False
) -> None:
    """Write named arrays and JSON `meta` as one `.npz` file, whose checksums reveal damage."""
    header = json.dumps({"kind": kind, "format_version": version, "meta": meta})
    with replacing(path, private) as scratch, scratch.open("wb") as file:
        np.savez(file, allow_pickle=False, header=np.array(header), **arrays)


def load_arrays(path: Path, kind: str, version: int, advice: str = "") -> tuple[dict[str, np.ndarray], Any]:
    """Read what `save_arrays` wrote. `advice` ends the message for a damaged file."""
    if not path.is_file():
        raise InputError(f"There is no {kind} at {path}.")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = dict(archive)
        header = json.loads(str(arrays.pop("header")))
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (
        zipfile.BadZipFile,
        EOFError,
        KeyError,
        ValueError,
        NotImplementedError,
        RuntimeError,
        OSError,
        zlib.error,
    ) as error:
        raise DamagedFile(
            f"{path} is truncated, damaged or not a {kind} ({error}). {advice}".strip()
        ) from error
    if header["kind"] != kind:
        raise InputError(f"{path} holds a {header['kind']}, not a {kind}.")
    check_version(path, header["format_version"], version)
    return arrays, header["meta"]
