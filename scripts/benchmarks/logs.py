"""Reading a CSV log and screening three restrictions and a tree on it, at two sizes ten times apart."""

import tempfile
import time
from pathlib import Path
from typing import Any

from scripts.benchmarks import apart
from scripts.benchmarks.figures import Figures

ROWS = 100_000, 1_000_000
_STEPS = {"states": 9.24, "measurements": 4, "trial": 1}
"""The mean length of an episode of ICU-Sepsis, of the dosing problem, and of a trial with 22 columns."""


def write(kind: str, rows: int, path: str) -> dict[str, int]:
    """A log of about that many rows, shuffled."""
    import numpy as np

    from scripts.screening_studies import cases, problems

    makers: Any = {
        "states": problems.icu_sepsis,
        "measurements": problems.Dosing,
        "trial": lambda: cases.clean(22),
    }
    problem: problems.Problem = makers[kind]()
    frame = problem.frame(round(rows / _STEPS[kind]), np.random.default_rng(0))
    frame.sample(frac=1, random_state=0).round(5).to_csv(path, index=False)
    return {"actions": problem.actions}


def read_and_screen(path: str, actions: int) -> dict[str, float]:
    import jax.numpy as jnp

    import csrl_jax as csrl

    rules = csrl.restrictions(
        low=lambda obs: (jnp.arange(actions) % 5 < 2) | (obs.sum() < 1),
        some=lambda obs: (jnp.arange(actions) > 0) | (obs.sum() > 0),
    )
    started = time.process_time()
    log = csrl.read_log(path, actions)
    read = time.process_time()
    csrl.screen(log, rules, progress=False).tree()
    return {
        "rows": len(log),
        "read_cpu_seconds": read - started,
        "screen_cpu_seconds": time.process_time() - read,
    }


def measure(figures: Figures) -> None:
    core = apart.cores()[:1]
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "log.csv")
        for kind in _STEPS:
            for rows in ROWS:
                actions = apart.run_one("logs:write", {"kind": kind, "rows": rows, "path": path}, core)[
                    "actions"
                ]
                found = apart.run_one("logs:read_and_screen", {"path": path, "actions": actions}, core)
                seconds = found["read_cpu_seconds"] + found["screen_cpu_seconds"]
                figures.add(
                    f"{kind}, {rows:,} rows", found | {"microseconds_per_row": 1e6 * seconds / found["rows"]}
                )
