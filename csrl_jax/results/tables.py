"""Data frames and CSV."""

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from csrl_jax.results import output

_FORMULA_STARTS = ("=", "+", "-", "@")


def number(value: float) -> str:
    """About four significant digits, with no exponent at everyday sizes."""
    if np.isnan(value):
        return "-"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"


class Table(pd.DataFrame):
    """A data frame that prints whole, with short numbers."""

    def __repr__(self) -> str:
        return self.to_string(float_format=number, na_rep="-") if len(self) else "(no rows)"


def table(rows: Iterable[Mapping[str, object]], index: Sequence[str], columns: Sequence[str]) -> Table:
    return Table(pd.DataFrame(list(rows), columns=[*index, *columns]).set_index(list(index)))


def episodes(data: xr.Dataset) -> pd.DataFrame:
    """One row per episode played. `loss` and `q` are those of the learner that acted."""
    chosen, dims = data["chosen"].values, data["chosen"].dims
    played = np.nonzero(chosen >= 0)
    run, acted = played[:-1], chosen[played]
    columns: dict[Hashable, np.ndarray] = {
        dim: data[dim].values[at] for dim, at in zip(dims, played, strict=True)
    }
    columns["rule"] = data["restriction"].values[acted]
    for name, array in data.drop_vars("chosen").items():
        if array.dims == dims:
            columns[name] = array.values[played]
        elif "episode" in array.dims:
            columns[name] = array.values[(*played, acted)]
    columns["dropped"] = data["dropped_at"].values[(*run, acted)] == columns["episode"]
    columns["failed"] = (data["failure"].values != "")[run]
    return pd.DataFrame(columns).rename(columns={"method_name": "method"})


def _as_text(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS) else cell


def write_csv(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write the columns of `frame`, so that no spreadsheet takes a name for a formula."""
    names = frame.select_dtypes(exclude=["number", "bool"])
    safe = frame.assign(**{column: names[column].map(_as_text) for column in names})
    # With these line ends, a name that holds either of their characters is quoted.
    output.write(path, safe.to_csv(index=False, lineterminator="\r\n").encode())
