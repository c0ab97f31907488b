"""Files with typed columns: Parquet, and those of Stata, SPSS, SAS and R."""

import re
import warnings
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd

from csrl_jax.base.errors import InputError, check_choice
from csrl_jax.base.names import key, listed
from csrl_jax.logs.raw import Request, Source, check_room, extra, from_one

READERS = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}
_NO_ANSWER = re.compile(
    r"missing|refused|unknown|do(n.?t|_not)_know|no_(answer|response)|not_(applicable|asked|answered)|n/?a|dk"
)


def _with_labels(frame: pd.DataFrame, labels: Mapping[str, Mapping[Hashable, str]]) -> Source:
    """A code whose label says that there is no answer is a missing value."""
    for name, words in labels.items():
        gaps = [code for code, word in words.items() if _NO_ANSWER.fullmatch(key(word))]
        frame[name] = frame[name].mask(frame[name].isin(gaps))
    return Source(from_one(frame), value_labels=labels)


def parquet(path: Path) -> Source:
    reader = extra("pyarrow.parquet", "parquet", "Parquet")
    from pyarrow import ArrowException

    try:
        shape = reader.read_metadata(path)
        check_room(path, rows=shape.num_rows, columns=shape.num_columns)
        frame = reader.read_table(path).to_pandas(ignore_metadata=True)
    except ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file: {error}") from None
    return Source(from_one(frame.drop(columns=frame.filter(regex=r"^__index_level_\d+__$").columns)))


def statistics(path: Path, request: Request) -> Source:
    """A file of Stata, SPSS or SAS. The reader turns their special missing values into NaN."""
    readstat = extra("pyreadstat", "tables", "A file of Stata, SPSS or SAS")
    read = getattr(readstat, READERS[path.suffix.lower()])
    options = {"encoding": request.encoding} if request.encoding and read is not readstat.read_por else {}
    try:
        shape = read(str(path), metadataonly=True, **options)[1]
        check_room(path, path.stat().st_size, rows=shape.number_rows or 0, columns=shape.number_columns)
        frame, described = read(str(path), dates_as_pandas_datetime=True, **options)
    except (readstat.ReadstatError, readstat.PyreadstatError, UnicodeError) as error:
        raise InputError(f"Cannot read {path}: {error}. If its text is at fault, give `encoding`.") from None
    return _with_labels(frame, described.variable_value_labels)


class _Labelled(NamedTuple):
    codes: np.ndarray
    words: dict[Hashable, str]


def _r_labelled(codes: np.ndarray, attributes: Mapping[str, Any]) -> _Labelled:
    """A column that R's package haven brought from another statistics package."""
    labels, (low, high) = attributes.get("labels"), attributes.get("na_range", (1, 0))
    column = pd.Series(codes)
    gaps = column.isin(attributes.get("na_values", ())) | (low <= high and column.between(low, high))
    pairs = () if labels is None else zip(labels.values, labels[labels.dims[0]].values, strict=True)
    return _Labelled(column.mask(gaps).to_numpy(), {code: str(word) for code, word in pairs})


def r_file(path: Path, file: IO[bytes], request: Request) -> Source:
    """The data frame of an R file. rdata only parses, so nothing in the file is run."""
    rdata = extra("rdata", "tables", "An R file")
    usual = rdata.conversion.DEFAULT_CLASS_MAP

    def table(columns: Mapping[str, Any], attributes: Mapping[str, Any]) -> Source:
        labels = {str(name): x.words for name, x in columns.items() if isinstance(x, _Labelled)}
        plain = {str(name): x.codes if name in labels else x for name, x in columns.items()}
        return _with_labels(usual["data.frame"](plain, attributes), labels)

    classes = dict(usual) | {
        "data.frame": table,
        "haven_labelled": _r_labelled,
        "Date": lambda days, _: pd.to_datetime(pd.Series(days), unit="D").array,
        "POSIXct": lambda seconds, _: pd.to_datetime(pd.Series(seconds), unit="s").array,
        "integer64": lambda bits, _: pd.arrays.IntegerArray(
            x := np.array(bits).view(np.int64), x == -(2**63)
        ),
    }
    try:
        with warnings.catch_warnings(action="ignore"):  # about classes such as a tibble's, which add nothing
            parsed = rdata.parser.parse_data(file.read(), extension=path.suffix.lower())
            found = rdata.conversion.convert(parsed, classes, default_encoding=request.encoding)
    except Exception as error:  # rdata has no class of errors of its own
        raise InputError(f"Cannot read the R file {path}: {error!r:.200}.") from None
    named = found if isinstance(found, dict) else {path.stem: found}
    if not (tables := {str(name): x for name, x in named.items() if isinstance(x, Source)}):
        raise InputError(f"{path} holds no data frame.")
    if request.table is not None:
        check_choice("data frame", request.table, tables)
        return tables[request.table]
    wanted = {key(request.names[role]) for role in ("action", "reward")}
    fitting = [name for name, x in tables.items() if wanted <= set(map(key, x.frame))] or list(tables)
    if len(fitting) > 1:
        raise InputError(f"{path} holds the data frames {listed(fitting)}. Name one as `table`.")
    return tables[fitting[0]]
