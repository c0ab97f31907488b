"""Text files and workbooks: grids of cells, whose header may lie below a title."""

import csv
import io
import itertools
import warnings
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from csrl_jax.base.errors import InputError, check_choice
from csrl_jax.base.names import key, listed
from csrl_jax.logs import cells
from csrl_jax.logs.raw import Request, Source, check_room, extra

SEPARATORS = (",", ";", "\t", "|", " ")
_HEAD = 200
"""The header is among this many rows."""


def _named(row: Sequence[object], request: Request) -> int:
    return len({key(name) for name in request.names.values()}.intersection(map(key, row)))


def _header(what: object, rows: Sequence[Sequence[object]], request: Request) -> int:
    """The first of the rows that names the most of the log's columns."""
    filled = [[cell for cell in row if str(cell).strip()] for row in rows]
    if not any(filled):
        raise InputError(f"{what} is empty.")
    best = max(range(len(rows)), key=lambda place: (len(filled[place]) > 1) * _named(rows[place], request))
    if len(filled[best]) < 2 or not _named(rows[best], request):
        raise InputError(
            f"{what} has no header with the columns {request.names['action']!r} and "
            f"{request.names['reward']!r}. Its first full row holds: {listed(max(filled, key=len)):.500}. "
            "Give the right names as `action` and `reward`, or the `separator` if that row is split wrongly."
        )
    return best


def _separator(file: IO[str], request: Request) -> str:
    import clevercsv

    lines = [line.replace("\0", "") for line in itertools.islice(file, _HEAD)]
    wanted = [key(request.names[role]) for role in ("action", "reward")]
    start = next((n for n, line in enumerate(lines) if all(name in key(line) for name in wanted)), 0)
    sample = "".join(io.StringIO("".join(lines[start:])).readlines(10_000))
    dialect = clevercsv.Detector().detect(sample, delimiters=SEPARATORS)
    return dialect.delimiter if dialect and dialect.delimiter else ","


def _records(file: IO[str], separator: str) -> Any:
    file.seek(0)
    lines = (line.replace("\t", " ").strip() + "\n" for line in file) if separator == " " else file
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _refuse_misfits(path: Path, records: Iterable[list[str]], start: int, least: int, most: int) -> None:
    """pandas would fill a short row at its end, wherever the cell was lost."""
    for number, row in enumerate(itertools.islice(records, start, None), start + 1):
        if not least <= len(row) <= most and any(map(str.strip, row)):
            raise InputError(
                f"Row {number} of {path} has {len(row)} cells, and the header has {least}: {row!r:.100}. "
                "Delete it if it is no decision, write NA for a missing value, and put a cell that holds "
                "the separator in quotes."
            )


def _read_text(path: Path, file: IO[str], size: int, request: Request) -> Source:
    separator = request.separator or _separator(file, request)
    reader = _records(file, separator)
    head = [(row, reader.line_num) for row in itertools.islice(reader, _HEAD)]
    index = _header(path, [row for row, _ in head], request)
    (header, lines), body = head[index], [row for row, _ in head[index + 1 :] if row]
    if separator in " \t" and body and all(len(row) == len(header) + 1 and row[-1] for row in body):
        header = ["", *header]  # R writes no name above its row names
    if header[0].startswith("#") and key(bare := header[0].lstrip("# ")) in (
        "",
        *map(key, request.names.values()),
    ):
        header = (
            header[1:] if separator == " " and not bare else [bare or "#", *header[1:]]
        )  # as NumPy writes it
    if body:
        length = sum(len(cell) + 1 for row in body for cell in row) / len(body)
        check_room(path, rows=int(size / length), columns=len(header))
    labels = {key(request.names.get(role)) for role in ("episode", "action")}
    values = [place for place, name in enumerate(header) if key(name) not in labels]
    decimal = request.decimal or cells.decimal_mark(
        [pd.Series([row[place] for row in body for place in values if place < len(row)], dtype=object)]
    )
    file.seek(0)
    for _ in range(lines):
        file.readline()
    width = max(place for place, name in enumerate(header) if name.strip()) + 1
    shape = index + 1, width, len(header) + 1
    try:
        frame = pd.read_csv(
            file,
            sep=r"\s+" if separator == " " else separator,
            # Where the mark may be a comma, no number with a mark is read before all have been seen.
            decimal=decimal or ("." if separator == "," else "\x01"),
            names=range(len(header) + 1),  # one more, for a separator at the end of each row
            index_col=False,
            dtype={place: str for place in range(len(header)) if place not in values},
            skip_blank_lines=False,
            skipinitialspace=True,
            keep_default_na=False,  # "None" and "NA" can be labels
            na_values={place: cells.MISSING if place in values else [""] for place in range(len(header) + 1)},
        )
    except (pd.errors.ParserError, pd.errors.ParserWarning):
        _refuse_misfits(path, _records(file, separator), *shape)
        raise
    if frame[width - 1].isna().any():
        _refuse_misfits(path, _records(file, separator), *shape)
    frame.index += index + 2
    columns = [frame[place].rename(header[place]) for place in values]
    if decimal is None and separator == ";" and not (decimal := cells.decimal_mark(columns)):
        for column in columns:
            cells.refuse_unclear(column, ".")
    return Source(frame.set_axis([*header, ""], axis=1), decimal=decimal)


def text(path: Path, file: IO[bytes], size: int, request: Request) -> Source:
    """A file of separated values, which has `size` bytes."""
    encoding = request.encoding or "utf-8-sig"
    try:
        with io.TextIOWrapper(file, encoding) as lines, warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)
            return _read_text(path, lines, size, request)
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"Cannot read {path} as {encoding} text ({error}). Save it as UTF-8, or give its `encoding`. "
            "A file of another kind needs its usual ending, such as .xlsx or .dta."
        ) from None
    except (pd.errors.ParserError, pd.errors.ParserWarning, csv.Error) as error:
        raise InputError(f"{path} is no table of text, or has a quote that is not closed: {error}") from None


def workbook(path: Path, request: Request) -> Source:
    """The sheet that is asked for, or else the one that names the most of the log's columns."""
    calamine = extra("python_calamine", "tables", "A workbook")
    check_room(path, path.stat().st_size)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            check_room(path, sum(member.file_size for member in archive.infolist()) // 2)
    try:
        with path.open("rb") as file, pd.ExcelFile(file, engine="calamine") as book:
            if request.table is not None:
                check_choice("sheet", request.table, book.sheet_names)
            wanted = None if request.table is None else [request.table]
            sheets = pd.read_excel(book, wanted, header=None, dtype=object, na_filter=False)
    except calamine.CalamineError as error:
        raise InputError(f"Cannot read the workbook {path}: {error}.") from None
    heads = {name: sheet.iloc[:_HEAD].to_numpy().tolist() for name, sheet in sheets.items()}
    scores = {name: max((_named(row, request) for row in rows), default=-1) for name, rows in heads.items()}
    if len(fitting := [name for name, score in scores.items() if score >= 2]) > 1:
        raise InputError(f"{path} has a log on each of the sheets {listed(fitting)}. Name one as `table`.")
    name = max(scores, key=scores.__getitem__)
    index = _header(f"The sheet {name!r} of {path}", heads[name], request)
    frame = sheets[name].iloc[index + 1 :].replace("", np.nan).infer_objects()
    return Source(frame.set_axis(frame.index + 1).set_axis(heads[name][index], axis=1))
