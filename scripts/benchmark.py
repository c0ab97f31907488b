"""Measure our speed beside its peers. BENCHMARKS.md has the method and the latest figures."""

import importlib.util
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from csrl_jax import files
from csrl_jax.commands import run_script
from csrl_jax.errors import InputError
from csrl_jax.figures import flags
from csrl_jax.tasks import education, hiv
from csrl_jax.tasks.task import Preset

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

_DEEP_TASKS = {"education": education.task, "hiv": hiv.task}
WORKLOADS = (*_DEEP_TASKS, "replay", "lander", "recommender", "lsvi")
_PEERS = {"education": "torch", "hiv": "torch", "lander": "Box2D"}


def measure(workload: str) -> dict[str, float]:
    """Run one workload in this process."""
    from scripts.benchmarks import training

    if workload in _DEEP_TASKS:
        return training.beside_pytorch(_DEEP_TASKS[workload](Preset.QUICK))
    if workload == "replay":
        return training.against_replay_size()
    return importlib.import_module(f"scripts.benchmarks.{workload}").measure()


def measure_apart(workload: str) -> dict[str, float]:
    """Run a workload in a new process, which inherits all cores for a deep task, and else one."""
    pinned = workload not in _DEEP_TASKS and hasattr(os, "sched_setaffinity")
    cores = os.sched_getaffinity(0) if pinned else set()
    try:
        if pinned:
            os.sched_setaffinity(0, {min(cores)})
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(measure, workload).result()
    finally:
        if pinned:
            os.sched_setaffinity(0, cores)


def main(
    only: flags.OnlyFlag = None,
    json_file: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Also write the figures here.")
    ] = None,
) -> None:
    """The workloads are education, hiv, replay, lander, recommender and lsvi. Use an idle machine."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # the NumPy baselines run on one core
    workloads, figures = flags.parts(only, WORKLOADS), {}
    for workload in workloads:
        if workload in _PEERS and importlib.util.find_spec(_PEERS[workload]) is None:
            raise InputError(f"The {workload} workload needs {_PEERS[workload]}: pip install '.[benchmark]'")
    for workload in workloads:
        figures[workload] = measure_apart(workload)
        for name, value in figures[workload].items():
            print(f"{workload:<12} {name:<44} {value:>14,.1f}", flush=True)
        if json_file:
            with files.replacing(json_file) as scratch:
                scratch.write_text(json.dumps(figures, indent=2))


if __name__ == "__main__":
    run_script(main)
