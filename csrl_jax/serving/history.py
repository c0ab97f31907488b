"""An agent's finished episodes in the form that a sweep gives."""

import json
from typing import Any

import numpy as np

from csrl_jax.loop.methods import Run
from csrl_jax.loop.problem import Problem
from csrl_jax.loop.state import Status
from csrl_jax.results.collect import Collector, RunOutput, software
from csrl_jax.results.notices import notices
from csrl_jax.results.result import Result
from csrl_jax.rules.check import without_example


def as_result(
    problem: Problem, run: Run, rows: np.ndarray, status: Status, best: int, config: dict[str, Any]
) -> Result:
    """`rows` holds one record per episode. `config` has the agent's settings, name and warnings."""
    collector = Collector(
        problem,
        {"method_name": [run.method], "seed": [run.seed]},
        run.restrictions.names,
        episodes=len(rows),
        learners=[run.settings.learner],
        evaluated=False,
        randomised=run.settings.is_randomised,
        budgeted=run.settings.budget is not None,
    )
    collector.add(RunOutput(run, rows, status, best, None, None))
    data = collector.dataset()
    more = {
        "method_names": [run.method],
        "grid": [],
        "order": sorted(run.restrictions.order or ()),
        "episodes": {run.method: len(rows)},
        "steps": {run.method: None},
        "evaluate": 0,
        "warnings": [
            *map(without_example, config["warnings"]),
            *notices(data, [run], config["return_range"]),
        ],
    }
    data.attrs["config"] = json.dumps(config | more | software())
    return Result(data)
