"""Opening a log, wherever it is kept, as a table of raw cells."""

import csv
import difflib
import itertools
import json
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from csrl_jax.base import resources
from csrl_jax.base.columns import key
from csrl_jax.base.errors import InputError
from csrl_jax.base.inputs import as_path
from csrl_jax.logs import journal
from csrl_jax.logs.raw import Source

_SEPARATORS, _TITLE_LINES = ",;\t|", 100
_BYTES_PER_BYTE = 6
"""About how much memory reading takes, for each byte of an uncompressed table."""


def open_source(source: Any, names: Mapping[str, str], encoding: str, decimal: str | None) -> Source:
    """Open a file, a data frame or a Minari dataset. `names` gives the column for each role."""
    if isinstance(source, pd.DataFrame):
        named = [name for name in source.index.names if name is not None and name not in source.columns]
        return Source(source.reset_index(named) if named else source)
    if hasattr(source, "iterate_episodes"):
        return _minari(source, names)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"A log is a path, a pandas data frame or a Minari dataset, not a {type(source).__name__}."
        )
    path = as_path(source)
    try:
        return (
            _minari(_minari_folder(path), names) if path.is_dir() else _file(path, names, encoding, decimal)
        )
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None


def _file(path: Path, names: Mapping[str, str], encoding: str, decimal: str | None) -> Source:
    if journal.is_journal(path):
        _check_room(path, path.stat().st_size)
        return Source(_from_one(journal.read(path)), numbered=True)
    with path.open("rb") as file:
        start = file.read(16)
    if start.startswith(b"PAR1"):
        return _parquet(path)
    if start.startswith((b"PK\x03\x04", b"\x1f\x8b", b"\x80", b"\xd0\xcf")):
        raise InputError(f"{path} is a workbook, an archive or a pickle. Save the log as CSV or Parquet.")
    _check_room(path, path.stat().st_size)
    return _csv(path, names, encoding, decimal)


def _check_room(what: object, size: int) -> None:
    if (needed := _BYTES_PER_BYTE * size) > (free := resources.host_bytes()):
        raise InputError(
            f"Reading {what} needs about {resources.gibibytes(needed)}, and {resources.gibibytes(free)} "
            "is free. Use a sample of its episodes."
        )


def _from_one(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1))


def _header(path: Path, lines: Sequence[str], names: Mapping[str, str]) -> tuple[int, str, list[str]]:
    """The first of the lines that names the most of the log's columns: its index, separator and cells."""
    wanted = {key(name) for name in names.values()}
    splits = [
        (index, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
        for index, line in enumerate(lines)
        for separator in _SEPARATORS
    ]
    if not any(cells for _, _, cells in splits):
        raise InputError(f"{path} is empty.")
    best = max(splits, key=lambda split: len(wanted.intersection(map(key, split[2]))))
    if len(best[2]) < 2 or wanted.isdisjoint(map(key, best[2])):
        nearest = difflib.get_close_matches(",".join(names.values()), lines, n=1, cutoff=0)[0]
        raise InputError(
            f"{path} has no header with the columns {', '.join(list(names.values())[:4])}, separated by "
            f"commas, semicolons, tabs or bars. The nearest line is {nearest.strip()!r:.200}. If the columns "
            "have other names, give them as `episode`, `step`, `action` and `reward`."
        )
    return best


def _csv(path: Path, names: Mapping[str, str], encoding: str, decimal: str | None) -> Source:
    try:
        with path.open(encoding=encoding) as file, warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)
            index, separator, header = _header(path, list(itertools.islice(file, _TITLE_LINES)), names)
            labels = {key(names[role]) for role in ("episode", "action")}
            file.seek(0)
            frame = pd.read_csv(
                file,
                sep=separator,
                # Where the mark may be a comma, no number with a mark is read before all have been seen.
                decimal="." if decimal == "." or (decimal is None and separator == ",") else "\x01",
                skiprows=index + 1,
                names=range(len(header) + 1),  # one more, for a separator at the end of each row
                index_col=False,
                dtype={place: str for place, name in enumerate(header) if key(name) in labels},
                skip_blank_lines=False,
                skipinitialspace=True,
                keep_default_na=False,  # "None" and "NA" can be labels
                na_values=[""],
            )
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"Cannot read {path} as {encoding} text ({error}). Save it as UTF-8, or give its `encoding`."
        ) from None
    except (pd.errors.ParserError, pd.errors.ParserWarning, csv.Error) as error:
        raise InputError(
            f"{path} has a row that does not fit its header: {str(error).strip()} "
            "A cell that holds the separator must be in quotes."
        ) from None
    frame.index += index + 2
    return Source(frame.set_axis([*header, ""], axis=1))


def _parquet(path: Path) -> Source:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise InputError("Parquet needs an extra: pip install 'csrl-jax[parquet]'.") from None
    try:
        shape = parquet.read_metadata(path)
        _check_room(path, 8 * shape.num_rows * shape.num_columns)
        frame = parquet.read_table(path).to_pandas(ignore_metadata=True)
    except ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file: {error}") from None
    return Source(_from_one(frame.drop(columns=frame.filter(regex=r"^__index_level_\d+__$").columns)))


def _minari_folder(path: Path) -> Any:
    found = [folder for folder in (path / "data", path) if (folder / "metadata.json").is_file()]
    if not found:
        raise InputError(f"{path} is a directory, but not a Minari dataset. Name the log's file.")
    try:
        import minari

        # Without the spaces, Minari would import and run the environment that the file names.
        if not {"observation_space", "action_space"} <= set(
            json.loads((found[0] / "metadata.json").read_bytes())
        ):
            raise ValueError("its metadata lacks the observation space or the action space")
        return minari.MinariDataset(found[0])
    except ImportError:
        raise InputError("A Minari dataset needs an extra: pip install 'csrl-jax[minari]'.") from None
    except (ValueError, KeyError, AssertionError) as error:
        raise InputError(f"Cannot read the Minari dataset {path}: {error}.") from None


def _minari(dataset: Any, names: Mapping[str, str]) -> Source:
    actions, observations = dataset.action_space, dataset.observation_space
    if type(actions).__name__ != "Discrete":
        raise InputError(f"A log needs discrete actions, and this dataset's are {actions}.")
    parts: dict[str, list[np.ndarray]] = {}
    for number, episode in enumerate(dataset.iterate_episodes()):
        steps = len(episode.rewards)
        columns = {
            names["episode"]: np.full(steps, episode.id),
            names["step"]: np.arange(steps),
            names["action"]: episode.actions - actions.start,
            names["reward"]: episode.rewards,
            "terminated": episode.terminations,
            "truncated": episode.truncations,
        }
        for place, leaf in jax.tree.leaves_with_path(episode.observations):
            name = jax.tree_util.keystr(place, simple=True, separator="_") or "obs"
            if np.shape(leaf)[:1] != (steps + 1,):
                raise InputError(f"A log's observations must be numbers, and these are {observations}.")
            if number == 0:
                _check_room("this dataset", 8 * leaf[0].size * dataset.total_steps)
            for entry, values in enumerate(leaf.reshape(steps + 1, -1).T):
                column = name if leaf.ndim == 1 else f"{name}_{entry}"
                columns |= {column: values[:-1], f"next_{column}": values[1:]}
        for name, values in columns.items():
            parts.setdefault(name, []).append(values)
    if not parts:
        raise InputError("The log has no rows.")
    frame = pd.DataFrame({name: np.concatenate(values) for name, values in parts.items()})
    numbered = type(observations).__name__ == "Discrete" and observations.start >= 0
    states = int(observations.start + observations.n) if numbered else False
    return Source(_from_one(frame), numbered=True, actions=int(actions.n), states=states)
