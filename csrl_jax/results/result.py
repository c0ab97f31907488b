"""A sweep's results as labelled arrays, and their file."""

import json
import os
from pathlib import Path
from typing import Any

import xarray as xr

from csrl_jax import files
from csrl_jax.errors import InputError

FORMAT_VERSION = 1
FILE_NAME = "results.nc"


class Result:
    """What a sweep measured. `data` is an xarray dataset; `docs/formats.md` lists its variables."""

    def __init__(self, data: xr.Dataset):
        self.data = data

    @property
    def config(self) -> dict[str, Any]:
        """The whole configuration, the library versions, and any warnings."""
        return json.loads(self.data.attrs["config"])

    @property
    def methods(self) -> list[str]:
        return [str(method) for method in self.data["method"].values]

    def curves(self, variable: str = "episode_return") -> xr.DataArray:
        """A variable with the seeds that failed blanked out, as statistics should use it."""
        return self.data[variable].where(self.data["failure"] == "")

    def active(self) -> xr.DataArray:
        """Whether each restriction could be chosen in each episode."""
        dropped_at, episode = self.data["dropped_at"], self.data["episode"]
        active = ((dropped_at == 0) | (episode <= dropped_at)) & self.data["member"]
        return active.transpose(..., "episode", "restriction")

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Write `results.nc` in `directory`."""
        with files.replacing(Path(directory) / FILE_NAME) as scratch:
            self.data.assign_attrs(format_version=FORMAT_VERSION).to_netcdf(scratch, engine="h5netcdf")


def load(directory: str | os.PathLike[str]) -> Result:
    """Open the results that a sweep stored in `directory`."""
    path = Path(directory) if Path(directory).is_file() else Path(directory) / FILE_NAME
    if not path.is_file():
        raise InputError(
            f"There are no results at {path}. If the run was interrupted, start it again to finish."
        )
    try:
        data = xr.load_dataset(path, engine="h5netcdf")
    except OSError as error:
        raise InputError(
            f"{path} is damaged or is not a results file. Delete it and start the run again: "
            "it is rebuilt from the checkpoints."
        ) from error
    files.check_version(path, data.attrs.get("format_version"), FORMAT_VERSION)
    return Result(data)
