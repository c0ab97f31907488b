"""Choose the quick preset's tuned learners and each task's oracle, on seeds that no figure uses."""

import json
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from csrl_jax import Method
from csrl_jax.base import files
from csrl_jax.tasks import education, hiv, lander
from csrl_jax.tasks.methods import Point, configured
from csrl_jax.tasks.task import Preset, Task
from scripts import flags
from scripts.reproduction import search, suite

FIRST_SEED = 1000
MODULES: dict[str, Any] = {"education": education, "hiv": hiv, "lander": lander}
ORACLE_TASKS = {name: module.task for name, module in MODULES.items()} | {
    name: partial(hiv.task, experiment=name) for name in hiv.EXPERIMENTS
}


class Scores:
    """Each candidate's mean return on every tuning seed, over the suite's episodes, kept in `path`."""

    def __init__(self, task: Task, searched: Callable[[str, Point], Any], seeds: range, path: Path):
        self._task, self._searched, self._seeds, self._path = task, searched, seeds, path
        self._known = json.loads(path.read_text()) if path.exists() else {}

    def __call__(self, only: tuple[str, ...] | None, kind: str, points: Sequence[Point]) -> list[np.ndarray]:
        labels = [json.dumps([only, kind, point, len(self._seeds)], sort_keys=True) for point in points]
        methods = {
            label: Method(only, learner=self._searched(kind, point))
            for label, point in zip(labels, points, strict=True)
            if label not in self._known
        }
        if methods:
            run = self._task.run(None, methods=methods, seeds=self._seeds, progress=False)
            self._known |= dict(zip(methods, search.seed_scores(run), strict=True))
            with files.replacing(self._path) as scratch:
                scratch.write_text(json.dumps(self._known, indent=1))
        return [np.array(self._known[label]) for label in labels]


def _tune(name: str, seeds: range, directory: Path) -> None:
    module = MODULES[name]
    task = module.task(Preset.QUICK)
    task = replace(task, arguments={**task.arguments, "episodes": suite.ENTRIES[name].episodes})
    scores, most_updates = Scores(task, module.searched, seeds, directory / f"{name}.json"), 1.0
    learners = int((~module.rules().single_action).sum())
    for method, only in (("csrl-tuned", None), ("unconstrained-tuned", ("U",))):
        starts = module.SEARCH_STARTS
        kind = max(starts, key=lambda kind, only=only: search.merit(scores(only, kind, [starts[kind]])[0]))  # type: ignore[misc]
        best = search.climb(starts[kind], partial(scores, only, kind), most_updates)
        print(
            f"{name}, {method}: {kind} at {best} scores {scores(only, kind, [best])[0].mean():.4g}",
            flush=True,
        )
        # The learner with no rules may make as many updates as all of CSRL's make together.
        together = learners * max(best["updates_per_step"], starts[kind]["updates_per_step"])
        most_updates = 2 ** math.ceil(math.log2(together))


def _tune_baseline(name: str, seeds: range, directory: Path) -> None:
    """A task of the suite alone, which has no CSRL to tune."""
    task, learner = suite.sweeps(name, Preset.QUICK)[suite.BASELINE], suite.SEARCHED[name][0]
    scores = Scores(task, lambda _, point: configured(learner, point), seeds, directory / f"{name}.json")
    best = search.climb(suite.SEARCH_START, partial(scores, None, "DoubleDQN"), 4.0)
    print(f"{name}: {best} scores {scores(None, 'DoubleDQN', [best])[0].mean():.4g}", flush=True)


def _rank_rules(task: Task, seeds: range, directory: Path) -> None:
    methods = {rule: Method(only=(rule,)) for rule in task.arguments["rules"].names[1:]}
    returns = task.run(directory, methods=methods, seeds=seeds).curves().mean("seed").to_pandas()
    table = returns.mean(axis=1).to_frame("whole run")
    table["last tenth"] = returns.iloc[:, -(returns.shape[1] // 10) :].mean(axis=1)
    print(table.sort_values("whole run", ascending=False).to_string(float_format="{:.4g}".format), flush=True)


def main(
    only: flags.OnlyFlag = None,
    seeds: Annotated[int, typer.Option(min=2, help="Tuning seeds per candidate.")] = 3,
    oracle: Annotated[bool, typer.Option("--oracle", help="Run each restriction alone instead.")] = False,
    out: flags.OutFlag = None,
) -> None:
    """Search for the best settings of CSRL and of the learner with no rules. Run it again to resume."""
    numbers, directory = range(FIRST_SEED, FIRST_SEED + seeds), flags.directory(out, Preset.QUICK)
    for name in flags.parts(only, ORACLE_TASKS if oracle else [*MODULES, *suite.SEARCHED]):
        if oracle:
            _rank_rules(ORACLE_TASKS[name](Preset.QUICK), numbers, directory / "oracles")
        else:
            (_tune if name in MODULES else _tune_baseline)(name, numbers, directory / "tuning")


if __name__ == "__main__":
    flags.run_script(main)
