"""CSRL and the unconstrained learner, under each deployment budget and under none."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from csrl_jax.deployment import SCHEDULES, Budget
from csrl_jax.loop.methods import Method
from csrl_jax.selection.ucb import AdaptiveUCB
from csrl_jax.tasks import education, hiv, lander, methods, recommender
from csrl_jax.tasks.task import Preset, Task
from scripts.reproduction import linear_mdp, selectors

CSRL, PAPER, BASELINE = "CSRL", selectors.PAPER, "no rules"
TASKS: dict[str, Callable[[Preset], Task]] = {
    "recommender": recommender.task,
    "hiv": hiv.task,
    "linear-mdp": linear_mdp.restricted_task,
}
TASKS |= {"education": education.task, "lander": lander.task}
_DEEP = ("hiv", "education", "lander")
_DEPLOYMENTS = (5, 10, 20, 50)
_QUICK_SEEDS = {"linear-mdp": 20}


class Setting(NamedTuple):
    """A method under a budget. With no schedule, it may deploy at any time."""

    method: str
    schedule: str | None = None
    deployments: int | None = None

    def __str__(self) -> str:
        return f"{self.method}, {self.schedule} {self.deployments}" if self.schedule else self.method


def settings(name: str, preset: Preset) -> list[Setting]:
    """The paper's selector runs only on the default schedule, as do the costly tuned deep learners."""
    most = 10 if name == "lander" else 20  # at `smoke`, the lander has fewer episodes than that
    counts: tuple[int, ...] = (2, most) if preset == Preset.SMOKE else _DEPLOYMENTS
    schedules = {CSRL: SCHEDULES, BASELINE: SCHEDULES, PAPER: (Budget.schedule,)}
    if name in _DEEP and preset == Preset.QUICK:
        counts, schedules = (5, 20), dict.fromkeys((CSRL, BASELINE), (Budget.schedule,))
    limited = [Setting(method, each, n) for method in schedules for each in schedules[method] for n in counts]
    return [*map(Setting, schedules), *limited]


def sweep(name: str, preset: Preset) -> Task:
    """Every one of `settings` on a task. CSRL has the recommended selector."""
    task = TASKS[name](preset)
    tuned = (task.arguments["methods"] or {}).get(methods.TUNED_CSRL)
    unlimited = {
        CSRL: replace(tuned or selectors.with_selector(task, AdaptiveUCB()), selector=AdaptiveUCB()),
        BASELINE: selectors.baseline(task),
        PAPER: Method(),
    }

    def method(setting: Setting) -> Method:
        if setting.schedule is None or setting.deployments is None:
            return unlimited[setting.method]
        budget = Budget(setting.deployments, task.arguments["episodes"], setting.schedule)
        return replace(unlimited[setting.method], budget=budget)

    arguments = {
        **task.arguments,
        "methods": {str(setting): method(setting) for setting in settings(name, preset)},
    }
    if preset == Preset.QUICK:
        arguments["seeds"] = _QUICK_SEEDS.get(name, arguments["seeds"])
    return replace(task, name=f"budget-{name}", arguments=arguments)
