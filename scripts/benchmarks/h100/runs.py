"""What the estimate takes from real runs: how long episodes are, and when learners are dropped.

python scripts/reproduce_fig2.py
python -m scripts.benchmarks.h100.runs results/quick    # rewrites quick_runs.json
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import typer

from csrl_jax.results.result import load
from scripts.reproduce_fig2 import TASKS

_FILE = Path(__file__).with_name("quick_runs.json")


class Run(NamedTuple):
    """One seed. `dropped` gives, by restriction, the share of the run's steps that came before its drop."""

    steps_per_episode: float
    dropped: dict[str, float]


def summarise(lengths: np.ndarray, dropped_at: dict[str, int]) -> Run:
    """`dropped_at` is the episode, counted from 1, after which a restriction was dropped, or 0."""
    shares = np.cumsum(lengths) / np.sum(lengths)
    dropped = {name: round(float(shares[episode - 1]), 3) for name, episode in dropped_at.items() if episode}
    return Run(round(float(np.mean(lengths)), 1), dropped)


def stored() -> dict[str, dict[str, list[Run]]]:
    """The runs of the `quick` preset, by task and method."""
    tasks = json.loads(_FILE.read_text())
    return {task: {name: [Run(*run) for run in runs] for name, runs in tasks[task].items()} for task in tasks}


def _read(directory: Path) -> dict[str, list[Run]]:
    result = load(directory)
    names = [str(name) for name in result.data["restriction"].values]

    def run(data: Any) -> Run:
        lengths = data["length"].dropna("episode").values
        return summarise(lengths, dict(zip(names, map(int, data["dropped_at"].values), strict=True)))

    seeds = range(result.data.sizes["seed"])
    return {
        method: [run(result.data.isel(method_name=i, seed=seed)) for seed in seeds]
        for i, method in enumerate(result.methods)
    }


def main(results: Path) -> None:
    """Summarise the sweeps that `scripts/reproduce_fig2.py` left in RESULTS."""
    tasks = []
    for task in TASKS:
        methods = (
            f"    {json.dumps(name)}: {json.dumps(runs)}" for name, runs in _read(results / task).items()
        )
        tasks.append(f'  "{task}": {{\n' + ",\n".join(methods) + "\n  }")
    _FILE.write_text("{\n" + ",\n".join(tasks) + "\n}\n")


if __name__ == "__main__":
    typer.run(main)
