"""The kinds of panel that Figures 2 and 3 are made of."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from csrl_jax.results import failures, plots
from csrl_jax.results.result import Result
from csrl_jax.tasks.methods import BONUSES, bonus_name
from csrl_jax.tasks.task import Preset, Task
from scripts import flags
from scripts.reproduction.tables import METHODS

_STYLES = {method: {"color": f"C{i}"} for i, method in enumerate(METHODS)}
BONUS_STYLES = {
    bonus_name(method, c): {"color": f"C{i}", "linestyle": line}
    for i, c in enumerate(BONUSES)
    for method, line in (("csrl", "-"), ("ssbas", "--"))
}


class Part(NamedTuple):
    """A task with its result. A run that failed gets a return of at most `lowest` from then on."""

    task: Task
    result: Result
    lowest: float = math.inf

    @property
    def variable(self) -> str:
        """Exact values if there are any, else returns."""
        return "policy_value" if "policy_value" in self.result.data else "episode_return"

    @property
    def failed(self) -> dict[str, int]:
        """Each method's number of failed runs."""
        return (self.result.data["failure"] != "").sum("seed").to_series().to_dict()

    @property
    def seeds(self) -> str:
        """Their number, and that of the failed runs, in words."""
        failed = ", ".join(f"{count} of {method}" for method, count in self.failed.items() if count)
        return f"{self.result.data.sizes['seed']} seeds" + (f" (failed: {failed})" if failed else "")

    def curves(self, methods: Iterable[str] = METHODS, variable: str | None = None) -> dict[str, np.ndarray]:
        """`float[S, E]` for those of `methods` that were run."""
        values = self.result.curves(variable or self.variable, lowest=self.lowest)
        return {name: values.sel(method_name=name).values for name in methods if name in self.result.methods}


def comparable(parts: Mapping[str, Part]) -> dict[str, Part]:
    """Sweeps of one problem, in all of which a failed run gets the same lowest return."""
    lowest = min(failures.span(part.result.data, part.variable)[0] for part in parts.values())
    return {label: part._replace(lowest=lowest) for label, part in parts.items()}


def _finish(axes: Axes, part: Part, title: str, label: str, window: int | None = None) -> None:
    sizes = f"{part.task.preset} preset, {part.seeds}, window {window or part.task.window}"
    axes.set_title(f"{title}\n{sizes}", fontsize=10, wrap=True)
    axes.set_ylabel(label)


def returns(axes: Axes, part: Part, title: str, styles: Mapping[str, Mapping[str, Any]] = _STYLES) -> None:
    """Learning curves of the methods named in `styles`."""
    plots.draw_curves(axes, part.curves(styles), window=part.task.window, styles=styles)
    _finish(
        axes, part, title, "Exact value of the policy" if "policy_value" in part.result.data else "Return"
    )


def pick_rate(axes: Axes, part: Part, title: str, optimal: Sequence[str]) -> None:
    """How often CSRL and SSBAS choose one of the `optimal` restrictions. A failed run chooses none."""
    places = np.flatnonzero(part.result.data["restriction"].isin(list(optimal)))
    chosen, given = (part.curves(("csrl", "ssbas"), variable) for variable in ("chosen", part.variable))
    rates = {name: np.where(np.isnan(given[name]), np.nan, np.isin(k, places)) for name, k in chosen.items()}
    plots.draw_curves(axes, rates, window=part.task.window, styles=_STYLES)
    axes.set_ylim(0, 1.02)
    _finish(axes, part, title, f"Share of episodes under {', '.join(optimal)}")


def drop_rate(axes: Axes, part: Part, title: str, optimal: Sequence[str]) -> None:
    """How fast CSRL drops the other restrictions, and whether it drops the optimal ones."""
    data = part.result.data.sel(method_name="csrl")
    groups = {
        "optimal": list(optimal),
        "others but U": sorted(set(data["restriction"].values) - {"U", *optimal}),
    }
    dropped = (data["dropped_at"] > 0) & (data["dropped_at"] <= data["episode"])
    shares = {
        name: dropped.sel(restriction=group).mean("restriction").values for name, group in groups.items()
    }
    plots.draw_curves(axes, shares, window=1)
    axes.set_ylim(0, 1.02)
    _finish(axes, part, title, "Share of restrictions dropped", window=1)


def regret(axes: Axes, part: Part, title: str, optimum: float) -> None:
    """The exact value lost so far, against a policy whose value is `optimum`."""
    lost = {name: np.cumsum(optimum - values.astype(float), axis=1) for name, values in part.curves().items()}
    plots.draw_curves(axes, lost, window=1, styles=_STYLES)
    _finish(axes, part, title, "Cumulative regret", window=1)


class Reproduction(NamedTuple):
    """The parts of a figure that were asked for. `suffix` names them, unless they are all there."""

    parts: dict[str, Part]
    directory: Path
    suffix: str

    @classmethod
    def run(
        cls,
        tasks: Mapping[str, Callable[[Preset], Task]],
        preset: Preset,
        seeds: int | None,
        out: Path | None,
        only: list[str] | None,
        batch: int | None,
    ) -> "Reproduction":
        names, directory, parts = flags.parts(only, tasks), flags.directory(out, preset), {}
        for name in names:
            task = tasks[name](preset)
            parts[name] = Part(task, task.run(directory, seeds=seeds, batch=batch))
        return cls(parts, directory, flags.suffix(names, tasks))

    def draw(self, panels: Sequence[tuple[str, Callable[[Axes, Part], None]]], stem: str) -> None:
        """Draw the panels whose parts were run, three to a row."""
        panels = [(name, panel) for name, panel in panels if name in self.parts]
        if not panels:
            return
        columns, rows = min(3, len(panels)), math.ceil(len(panels) / 3)
        figure = Figure(figsize=(4.8 * columns, 3.8 * rows), layout="constrained")
        for i, (name, panel) in enumerate(panels):
            panel(figure.add_subplot(rows, columns, i + 1), self.parts[name])
        plots.save_figure(figure, path := self.directory / f"{stem}{self.suffix}.png")
        print(f"Wrote {path}")
