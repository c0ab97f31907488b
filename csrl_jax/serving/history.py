"""An agent's finished episodes in the form that a sweep gives."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from csrl_jax.loop.methods import Run
from csrl_jax.loop.problem import Problem
from csrl_jax.loop.state import Record, Status
from csrl_jax.results.collect import Collector, RunOutput, software
from csrl_jax.results.notices import notices
from csrl_jax.results.result import Result
from csrl_jax.rules.check import without_example


def in_starting_order(records: Sequence[np.ndarray], numbers: Sequence[int], before: int) -> np.ndarray:
    """Those of a cohort's `records` whose episodes' `numbers` are below `before`.

    They come in the order in which they were counted, in which an episode that was not waited for is late.
    """
    if not records:
        return np.empty(0)
    table, started, column = np.stack(records), np.array(numbers), Record._fields.index
    chosen, dropped = table[:, column("chosen")], table[:, column("dropped")]
    for row in np.flatnonzero(dropped).tolist():  # a rule is dropped after all its episodes that had counted
        dropped[row] = 0
        dropped[np.argmax(np.where(chosen == chosen[row], started, -1)[: row + 1])] = 1
    order, clocks = np.argsort(started), slice(column("clock_high"), column("clock_low") + 1)
    rows = table[order]
    rows[:, clocks] = table[np.minimum.accumulate(order[::-1])[::-1], clocks]
    return rows[: (started < before).sum()]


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
