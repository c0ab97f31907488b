"""The comparison of selectors: each task with its own rules, with bad ones, and with none."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from csrl_jax.loop.methods import Method
from csrl_jax.rules.sets import UNRESTRICTED
from csrl_jax.selection.balancing import RegretBalancing
from csrl_jax.selection.protocol import Selector
from csrl_jax.selection.ucb import UCB, AdaptiveUCB, SlidingWindowUCB
from csrl_jax.tasks import education, hiv, lander, recommender
from csrl_jax.tasks.task import Preset, Task
from scripts.reproduction import bad_rules

PAPER, RECOMMENDED, BASELINE = "paper's CSRL", "AdaptiveUCB", "no rules, tuned"
SELECTORS: dict[str, Selector] = {
    "UCB, tuned": UCB(c=0.2),
    "SlidingWindowUCB": SlidingWindowUCB(),
    "RegretBalancing": RegretBalancing(),
    RECOMMENDED: AdaptiveUCB(),
    "AdaptiveUCB, reserve 4": AdaptiveUCB(reserve=4),
}
"""One setting for all tasks, chosen by `scripts/tune_selectors.py`. The last shows what caution costs."""
TASKS = {
    "education": (education.task, bad_rules.education),
    "lander": (lander.task, bad_rules.lander),
    "hiv": (hiv.task, bad_rules.hiv),
    "recommender": (recommender.task, bad_rules.recommender),
}


def baseline(task: Task) -> Method:
    """The unconstrained learner, tuned where tuning helped."""
    return (task.arguments["methods"] or {}).get("unconstrained-tuned", Method(only=(UNRESTRICTED,)))


def with_selector(task: Task, selector: Selector) -> Method:
    """CSRL under `selector`, with `U`'s epsilon decaying fast.

    The paper slows that decay up to 100 times, which leaves `U` too random to take over from bad rules.
    """
    learner: Any = task.arguments["learner"]
    tuned: Any = baseline(task).learner
    if tuned is not None and learner.unrestricted_epsilon_decay is not None:
        learner = learner.replace(unrestricted_epsilon_decay=tuned.unrestricted_epsilon_decay or 0.999)
    return Method(learner=learner, selector=selector)


def sweeps(name: str, preset: Preset, selectors: Mapping[str, Selector] = SELECTORS) -> dict[str, Task]:
    """The task's three sweeps, by their rules: `"own"`, `"bad"` and `"none"`."""
    make, bad = TASKS[name]
    task = make(preset)
    methods = {PAPER: Method()} | {label: with_selector(task, each) for label, each in selectors.items()}
    changes: dict[str, dict[str, Any]] = {
        "own": {"methods": methods},
        "bad": {"methods": methods, "rules": bad()},
        "none": {"methods": {BASELINE: baseline(task)}},
    }
    return {
        rules: replace(task, name=f"selectors-{name}-{rules}", arguments={**task.arguments, **change})
        for rules, change in changes.items()
    }
