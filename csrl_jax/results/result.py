"""A sweep's results as labelled arrays, and their file.

Statistics, plots and the report are imported by the methods that need them: SciPy, Matplotlib and Jinja
are slow to load, and training needs none of them.
"""

import io
import json
import math
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from csrl_jax.base import files
from csrl_jax.base.errors import InputError
from csrl_jax.base.names import listed
from csrl_jax.results import axes, failures, output, tables
from csrl_jax.results.groups import Group, find, split

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 2
FILE_NAME = "results.nc"
_STRETCHES = 100


class Result:
    """What a sweep measured. `data` is an xarray dataset; `docs/reference/formats.md` lists its variables.

    `by` is `"episodes"` or `"steps"`: the axis of a curve, and the unit of `last` and `window`. It is
    steps by default if the sweep's limit on them ended any run.
    """

    def __init__(self, data: xr.Dataset):
        self.data = data

    @property
    def config(self) -> dict[str, Any]:
        """The whole configuration, the library versions, and any warnings."""
        return json.loads(self.data.attrs["config"])

    @property
    def methods(self) -> list[str]:
        return [str(method) for method in self.data["method_name"].values]

    def curves(
        self, variable: str = "episode_return", *, lowest: float = math.inf, by: str | None = None
    ) -> xr.DataArray:
        """A variable as statistics should use it. It is NaN past where all of a method's seeds got.

        From the episode in which it failed, a run has the lowest return of the whole sweep, or `lowest`
        if that is less. Variables that are not returns are NaN there. By steps, the axis `episode` gives way
        to `step`: the ends of 100 stretches, each with the mean of the episodes that were counted in it.
        """
        data, config = self.data, self.config
        lowest = (
            float(np.minimum(failures.span(data, variable)[0], lowest))
            if variable in failures.RETURNS
            else math.nan
        )
        values, by = failures.counted(data, variable, lowest), axes.choose(data, config, by)
        if "episode" not in values.dims:
            return values
        horizons = xr.DataArray(axes.horizons(data, config, by), dims=data["failure"].dims[:-1])
        if by == axes.EPISODES:
            return values.where(data["episode"] <= horizons)
        ends = axes.stretches(int(horizons.max()), _STRETCHES)
        dims = ["step" if dim == "episode" else dim for dim in values.dims]
        coords = {dim: ends if dim == "step" else data[dim] for dim in dims}
        means = xr.DataArray(axes.over_steps(data, values.values, ends, None, lowest), coords, name=variable)
        return means.where(means["step"] <= horizons)

    def active(self) -> xr.DataArray:
        """Whether each restriction could be chosen in each episode.

        Under a budget, one that is dropped keeps its share until that deployment ends. With `parallel`, the
        episodes that had started by then keep their rule.
        """
        dropped_at, episode = self.data["dropped_at"], self.data["episode"]
        rule = dropped_at["restriction"].copy(data=np.arange(dropped_at.sizes["restriction"]))
        latest = (episode * (self.data["chosen"] == rule)).reduce(np.max, "episode", initial=0)
        active = (dropped_at == 0) | (episode <= dropped_at) | (episode <= latest)
        if (number := self.data.get("deployment")) is not None and number.size:
            dropped_in = number.isel(episode=(dropped_at - 1).clip(0)).drop_vars("episode")
            active = active | ((number > 0) & (number == dropped_in))
        active = active & self.data["member"]
        return active.transpose(..., "episode", "restriction")

    def _groups(self, by: str | None = None) -> list[Group]:
        return split(self.data, self.config, by)

    def summary(
        self,
        statistic: str = "mean",
        *,
        last: int | None = None,
        variable: str = "episode_return",
        by: str | None = None,
    ) -> pd.DataFrame:
        """Final, cumulative and greedy return per method and grid point, with 95% intervals over seeds.

        By steps, `average` takes the place of `cumulative`: the mean height of the learning curve.
        A run that failed counts, with the sweep's lowest return for the episodes that it did not play.

        Args:
            statistic: `"mean"`, or `"iqm"` for the interquartile mean, over seeds.
            last: the final return is the mean over this many episodes or steps; by default a tenth of them.
            variable: what to summarise, such as `"policy_value"`.
        """
        from csrl_jax.results import comparison

        return comparison.summary(self._groups(by), statistic, last, variable)

    def probability_of_improvement(
        self,
        a: str,
        b: str,
        measure: str | None = None,
        *,
        last: int | None = None,
        variable: str = "episode_return",
        by: str | None = None,
    ) -> pd.DataFrame:
        """The chance that a run of method `a` beats one of `b`, per grid point, with a 95% interval.

        `measure` is one of `summary`'s: by default `"cumulative"`, or by steps `"average"`. Only the episodes
        or steps that both methods ran are used. A run that failed loses to every run that did not.
        """
        from csrl_jax.results import comparison

        return comparison.improvement(self._groups(by), a, b, measure, last, variable)

    def verdicts(self, *, variable: str = "episode_return", seed: int | None = None) -> pd.DataFrame:
        """Whether each rule was helpful or harmful, how much it was used, and when it was dropped.

        `gain` is the expected return of the rule's learner minus that of `U`'s at the same point in the
        same run, averaged over the time in which both were in use. The verdict is `unclear` unless its
        95% interval excludes zero. With several seeds they are about the mean over all possible seeds,
        and with one about that run's learners. The interval allows for any gain in the episodes that
        failed runs did not play. `seed` judges that run alone, as a real study would have to.
        """
        from csrl_jax.results import verdicts

        if seed is None:
            return verdicts.verdicts(self._groups(), variable)
        if seed not in (seeds := self.data["seed"].values.tolist()):
            raise InputError(f"There is no seed {seed!r}. The seeds are {listed(seeds)}.")
        return Result(self.data.isel(seed=[seeds.index(seed)])).verdicts(variable=variable)

    def drops(self) -> pd.DataFrame:
        """One row for each time that a rule was dropped, with how the three conditions were met."""
        from csrl_jax.results import verdicts

        return verdicts.drops(self._groups())

    def to_frame(self) -> pd.DataFrame:
        """One row per episode played. The seeds that failed are included, and marked."""
        return tables.episodes(self.data)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write `to_frame()`. A name that a spreadsheet would take for a formula gets a leading `'`."""
        tables.write_csv(self.to_frame(), path)

    def plot(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        variable: str = "episode_return",
        window: int | None = None,
        by: str | None = None,
    ) -> "Figure":
        """Every method's learning curve, with a panel per grid point. It is saved if `path` is given.

        `window` is the smoothing, in episodes or steps; by default a twentieth of the run.
        """
        from csrl_jax.results import charts

        return saved(charts.returns(self._groups(by), variable, window), path)

    def plot_rules(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        method: str | None = None,
        point: Mapping[str, object] | None = None,
        by: str | None = None,
    ) -> "Figure":
        """Which rule was used when, and which were dropped; by default for the first method and point."""
        from csrl_jax.results import charts

        return saved(charts.rules(find(self._groups(by), method, point)), path)

    def plot_learners(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        method: str | None = None,
        point: Mapping[str, object] | None = None,
        by: str | None = None,
    ) -> "Figure":
        """Each learner's loss and mean Q value; by default for the first method and point."""
        from csrl_jax.results import charts

        return saved(charts.learners(find(self._groups(by), method, point)), path)

    def report(self, path: str | os.PathLike[str], *, statistic: str = "mean", by: str | None = None) -> None:
        """Write one self-contained HTML file: curves, verdicts, drops, warnings and configuration."""
        from csrl_jax.results import report

        output.write(path, report.render(self._groups(by), statistic).encode())

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Write `results.nc` in `directory`."""
        content = io.BytesIO()
        self.data.assign_attrs(format_version=FORMAT_VERSION).to_netcdf(content, engine="h5netcdf")
        advice = "Once it can be written, save again or repeat the sweep, which goes on from its checkpoints."
        output.write(os.path.join(directory, FILE_NAME), content.getvalue(), advice)


def saved(figure: "Figure", path: str | os.PathLike[str] | None) -> "Figure":
    from csrl_jax.results import plots

    if path is not None:
        plots.save_figure(figure, path)
    return figure


def load(directory: str | os.PathLike[str]) -> Result:
    """Open the results that a sweep stored in `directory`."""
    given = output.expanded(directory)
    path = given if given.is_file() else given / FILE_NAME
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
    return Result(_from_format_1(data) if data.attrs["format_version"] == 1 else data)


def _from_format_1(data: xr.Dataset) -> xr.Dataset:
    """Its runs played one episode at a time, with no limit on steps."""
    config, length = json.loads(data.attrs["config"]), data["length"].astype(np.int64)
    config["steps"] = dict.fromkeys(config["episodes"])
    step = length.cumsum("episode").where(data["chosen"] >= 0, 0)
    return data.assign(step=step).assign_attrs(config=json.dumps(config))
