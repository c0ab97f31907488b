"""Measure our speed beside its peers. BENCHMARKS.md has the method and the latest figures."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from csrl_jax.base import files
from csrl_jax.base.errors import InputError
from scripts import flags
from scripts.benchmarks.figures import Figures
from scripts.benchmarks.workloads import WORKLOADS
from scripts.flags import run_script


def _as_json(name: str, figures: Figures) -> dict[str, dict[str, Any]]:
    """By metric and then contender, but for h100, whose rows are programs that are not compared."""
    if name != "h100":
        return figures
    programs: dict[str, dict[str, Any]] = {}
    for metric, values in figures.items():
        for program, value in values.items():
            programs.setdefault(program, {})[metric] = value
    return programs


def _write(path: Path | None, results: dict[str, Figures]) -> None:
    if path is None:
        return
    try:
        with files.replacing(path) as scratch:
            scratch.write_text(json.dumps({name: _as_json(name, x) for name, x in results.items()}, indent=2))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def main(
    only: flags.OnlyFlag = None,
    json_file: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Also write the figures here.")
    ] = None,
) -> None:
    """Run the benchmark on the CPU. Use an idle machine.

    The workloads are machine, cartpole, minatar, education, hiv, paper, auto, scaling, replay, lander,
    recommender, lsvi, sepsis, logs, cohort, rehearsal and h100, which compiles for that GPU without needing
    one. Peers and the CUDA plugin are installed on first use, in ~/.cache/csrl-jax-peers, which also keeps
    rejax's scores on MinAtar. If a contender fails, the others go on, and the exit status is 1.
    """
    names = flags.parts(only, WORKLOADS)
    if sys.platform != "linux":
        raise InputError("The benchmark pins processes to cores and reads their memory, which needs Linux.")
    os.environ["JAX_PLATFORMS"] = "cpu"  # for the processes that measure
    results: dict[str, Figures] = {}
    _write(json_file, results)
    for name in names:
        started, figures = time.monotonic(), results.setdefault(name, Figures())
        with figures.trying("ours"):
            WORKLOADS[name](figures)
        print(f"## {name} ({time.monotonic() - started:.0f} s)\n\n{figures.markdown()}\n", flush=True)
        _write(json_file, results)
    if any("failure" in figures for figures in results.values()):
        raise typer.Exit(1)


if __name__ == "__main__":
    run_script(main)
