"""Choose the quick preset's settings and each task's oracle, on seeds that no figure uses."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

import typer

from csrl_jax import Method
from csrl_jax.commands import run_script
from csrl_jax.figures import flags
from csrl_jax.tasks import education, hiv, lander
from csrl_jax.tasks.task import Preset

FIRST_SEED = 1000
TASKS = {"education": education.task, "hiv": hiv.task, "lander": lander.task}
ORACLE_TASKS = TASKS | {name: partial(hiv.task, experiment=name) for name in hiv.EXPERIMENTS}
GRIDS: dict[str, dict[str, tuple[Any, ...]]] = {
    "education": {"gamma": (0.3, 0.6, 0.9), "learning_rate": (5e-4, 1e-3)},
    "hiv": {"gamma": (0.9, 0.98), "learning_rate": (5e-4, 1e-3, 2e-3)},
    "lander": {"learning_rate": (1e-3, 2e-3)},
}
DECAYS = {"education": (0.99, 0.999), "hiv": (0.99, 0.999), "lander": (0.999, 0.9995, 0.9998)}
"""The unconstrained learner gets CSRL's grid, times these decays of epsilon."""


def candidates(name: str, base: Any) -> Iterator[tuple[str, Method]]:
    for values in itertools.product(*GRIDS[name].values()):
        point = dict(zip(GRIDS[name], values, strict=True))
        learner, label = base.replace(**point), " ".join(f"{key}={value}" for key, value in point.items())
        if name == "education":
            learner = learner.replace(value_range=(0.0, 1 / (1 - learner.gamma)))
        yield f"csrl {label}", Method(learner=learner)
        for decay in DECAYS[name]:
            faster = learner.replace(unrestricted_epsilon_decay=decay)
            yield f"unconstrained {label} decay={decay}", Method(only=("U",), learner=faster)


def main(
    only: flags.OnlyFlag = None,
    seeds: Annotated[int, typer.Option(min=1, help="Tuning seeds per candidate.")] = 2,
    oracle: Annotated[bool, typer.Option("--oracle", help="Run each restriction alone instead.")] = False,
    out: flags.OutFlag = None,
) -> None:
    """Print each candidate's mean return over the whole run, which decides, and over its last tenth."""
    tasks: dict[str, Any] = ORACLE_TASKS if oracle else TASKS
    for name in flags.parts(only, tasks):
        task = tasks[name](Preset.QUICK)
        if oracle:
            methods = {rule: Method(only=(rule,)) for rule in task.arguments["rules"].names[1:]}
        else:
            methods = dict(candidates(name, task.arguments["learner"]))
        directory = flags.directory(out, Preset.QUICK) / ("oracles" if oracle else "tuning")
        result = task.run(directory, methods=methods, seeds=range(FIRST_SEED, FIRST_SEED + seeds))
        returns = result.curves().mean("seed").to_pandas()
        table = returns.mean(axis=1).to_frame("whole run")
        table["last tenth"] = returns.iloc[:, -(returns.shape[1] // 10) :].mean(axis=1)
        print(
            table.sort_values("whole run", ascending=False).to_string(float_format="{:.4g}".format),
            flush=True,
        )


if __name__ == "__main__":
    run_script(main)
