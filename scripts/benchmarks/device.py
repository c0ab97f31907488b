"""The pieces of `benchmark_gpu.py` that touch the device. Each runs in a process of its own."""

import time
from pathlib import Path
from typing import Any

import jax

from csrl_jax.results.collect import software
from csrl_jax.results.result import load
from csrl_jax.runner.monitor import Update
from csrl_jax.tasks.task import Preset
from scripts import flags
from scripts import reproduce_fig2 as figure2
from scripts.reproduction.panels import Part, Reproduction


class _TimeIsUp(Exception):
    pass


def describe() -> dict[str, Any]:
    """The backend, the device and the library versions."""
    import h5netcdf  # noqa: F401  # A sweep would miss it only when it has ended and saves its results.

    return software() | {"device": jax.local_devices()[0].device_kind}


def train(task: str, preset: str, out: str, deadline: float) -> dict[str, Any]:
    """Go on with a sweep of Figure 2 until it ends or the clock passes `deadline`.

    `reached` has the episodes of each run that played, and `episodes` those of the whole sweep.
    """
    experiment, reached = figure2.TASKS[task](Preset(preset)), {}

    def watch(update: Update) -> None:
        reached[f"{update.method}, seed {update.seed}"] = int(update.episode[-1])
        if time.time() > deadline:
            raise _TimeIsUp

    try:
        experiment.run(Path(out), callback=watch, progress=False, estimate=False)
        finished = True
    except _TimeIsUp:
        finished = False
    given, memory = experiment.arguments, jax.local_devices()[0].memory_stats()
    return {
        "finished": finished,
        "reached": reached,
        "episodes": given["seeds"] * sum(x.episodes or given["episodes"] for x in given["methods"].values()),
        "peak_device_memory_mib": memory["peak_bytes_in_use"] / 2**20 if memory else 0.0,
    }


def draw(tasks: list[str], preset: str, out: str) -> dict[str, Any]:
    """Write the figure and the tables of finished sweeps."""
    size, names = Preset(preset), flags.parts(tasks, figure2.TASKS)
    parts = {name: Part(figure2.TASKS[name](size), load(Path(out) / name)) for name in names}
    figure2.present(Reproduction(parts, Path(out), flags.suffix(names, figure2.TASKS)), size)
    return {}
