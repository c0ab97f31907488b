"""Opening a log, wherever it is kept, as a table of raw cells."""

import bz2
import contextlib
import gzip
import io
import lzma
import os
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from csrl_jax.base import resources
from csrl_jax.base.errors import InputError
from csrl_jax.base.inputs import as_path
from csrl_jax.logs import datasets, grids, packages
from csrl_jax.logs.raw import BYTES_PER_BYTE, Request, Source, check_room

_PACKED: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_R_FILES = (".rds", ".rda", ".rdata")


def open_source(source: Any, request: Request) -> Source:
    """Open a file, a data frame or a Minari dataset."""
    is_path = isinstance(source, str | os.PathLike)
    if request.table is not None and not (is_path and Path(source).suffix.lower() in _WORKBOOKS + _R_FILES):
        raise InputError(
            "`table` names a sheet of a workbook or an object in an R file, and this is neither."
        )
    if isinstance(source, pd.DataFrame):
        check_room("this data frame", rows=len(source), columns=source.shape[1])
        named = [name for name in source.index.names if name is not None and name not in source.columns]
        return Source(source.reset_index(named) if named else source)
    if hasattr(source, "iterate_episodes"):
        return datasets.read(source)
    if not is_path:
        raise InputError(
            f"A log is a path, a pandas data frame or a Minari dataset, not a {type(source).__name__}."
        )
    path = as_path(source)
    try:
        return datasets.read(datasets.load(path)) if path.is_dir() else _file(path, request)
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def _file(path: Path, request: Request) -> Source:
    if (suffix := path.suffix.lower()) in packages.READERS:
        return packages.statistics(path, request)
    if suffix in _WORKBOOKS:
        return grids.workbook(path, request)
    with _unpacked(path) as file:
        start = file.read(4)
        # Seeking in a packed file unpacks it, and keeps nothing. It stops at the end.
        limit = resources.host_bytes() // BYTES_PER_BYTE + 1
        size = path.stat().st_size if isinstance(file, io.BufferedReader) else file.seek(limit)
        check_room(path, size)
        file.seek(0)
        if suffix in _R_FILES:
            return packages.r_file(path, file, request)
        if start == b"PAR1":
            return packages.parquet(path)
        if start.startswith(b"\x80"):
            raise InputError(f"{path} is a pickle, which could run code. Save the log as CSV or Parquet.")
        return grids.text(path, file, size, request)


@contextlib.contextmanager
def _unpacked(path: Path) -> Iterator[Any]:
    """The file's bytes, or those of the one file that it packs."""
    with path.open("rb") as file:
        start = file.read(8)
    if not start.startswith(b"PK\x03\x04"):
        with next((way for mark, way in _PACKED.items() if start.startswith(mark)), open)(path, "rb") as file:
            yield file
        return
    with zipfile.ZipFile(path) as archive:
        inside = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX/" not in name]
        if len(inside) != 1 or archive.getinfo(inside[0]).flag_bits & 1:
            raise InputError(
                f"{path} is an archive of {len(inside)} files, or has a password. Unpack the log, or if it "
                "is a workbook, end its name in .xlsx."
            )
        with archive.open(inside[0]) as member:
            yield member
