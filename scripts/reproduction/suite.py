"""The suite that judges the method `auto`: ten tasks, each with good, bad, mixed and no rules.

The rules, lengths and reference values were fixed before `auto` was tuned.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from csrl_jax.learners.deep.dqn import DoubleDQN
from csrl_jax.loop.methods import Method
from csrl_jax.rules.sets import UNRESTRICTED, Restrictions, restrictions
from csrl_jax.tasks import education, hiv, lander, methods, recommender
from csrl_jax.tasks.task import Preset, Task
from scripts.reproduction import bad_rules, classic, noisy, selectors, sepsis

BASELINE = "tuned baseline"
SCALINGS: dict[str, dict[str, Any]] = {
    "rewards x 1e6": {"shape_reward": lambda reward: 1e6 * reward},
    "rewards x 1e-6": {"shape_reward": lambda reward: 1e-6 * reward},
    "observations x 1e3": {"scale_observation": lambda obs: 1e3 * obs},
}
"""Further runs with mixed rules, on a task where the network leads and on one where the linear model does."""
_SCALED = ("acrobot", "nudges")
AMONG_USELESS = "good among useless"
"""A further run on the noisy tasks."""


class Entry(NamedTuple):
    """A task of the suite.

    Attributes:
        reference: regret is this less a run's mean return. It is the optimum, or about the best return known.
        make: gives the sweep of the tuned baseline with no rules, and the good and the bad rules.
        random: a random policy's mean return, if regret is also given as a share of its regret.
    """

    episodes: int
    gamma: float | None
    reference: float
    make: Callable[[], tuple[dict[str, Any], Restrictions, Restrictions]]
    random: float | None = None


def _of_paper(module: Any, good: tuple[str, ...], bad: Callable[[], Restrictions]) -> Any:
    task = module.task(Preset.QUICK)
    arguments = {**task.arguments, "rules": None, "methods": {BASELINE: selectors.baseline(task)}}
    return arguments, task.arguments["rules"].only(UNRESTRICTED, *good), bad()


_START = {"updates_per_step": 1 / 4, "learning_rate": 0.001, "gamma": 0.99, "n_step": 3}
SEARCH_START = _START | {"epsilon_decay": 0.999, "epsilon_floor": 0.01}
SEARCHED: dict[str, tuple[DoubleDQN, dict[str, float]]] = {
    "cartpole": (DoubleDQN(value_scale=10.0, replay_size=50_000), {}),
    "acrobot": (
        DoubleDQN(value_scale=10.0, replay_size=50_000),
        {"updates_per_step": 1 / 2, "epsilon_decay": 0.997},
    ),
    "sepsis": (DoubleDQN(value_range=(0.0, 1.0), replay_size=30_000), {"updates_per_step": 1 / 2}),
    "offers": (DoubleDQN(), {"epsilon_decay": 0.997, "epsilon_floor": 0}),
    "nudges": (DoubleDQN(), {"learning_rate": 0.0005, "epsilon_floor": 0}),
    "deep-sea": (DoubleDQN(), {}),
}
"""The learners that `scripts/tune.py` searched from `SEARCH_START`, and the changes at which it ended.

Deep Sea's was not searched, since no setting of epsilon finds its reward.
"""


def _of_suite(name: str, problem: Callable[[], Any]) -> Any:
    (env, params, good, bad), (learner, changes) = problem(), SEARCHED[name]
    baseline = Method(learner=methods.configured(learner, SEARCH_START | changes))
    return {"env": env, "env_params": params, "methods": {BASELINE: baseline}}, good, bad


ENTRIES = {
    "education": Entry(750, 0.6, 38.0, lambda: _of_paper(education, education.OPTIMAL, bad_rules.education)),
    "hiv": Entry(500, 0.98, 13.75e6, lambda: _of_paper(hiv, ("b-2", "s-2"), bad_rules.hiv)),
    "lander": Entry(300, 0.99, 270.0, lambda: _of_paper(lander, lander.OPTIMAL, bad_rules.lander)),
    "cartpole": Entry(200, 0.99, 500.0, lambda: _of_suite("cartpole", classic.cartpole)),
    "acrobot": Entry(150, 0.99, -70.0, lambda: _of_suite("acrobot", classic.acrobot)),
    "sepsis": Entry(5000, 0.99, 0.875, lambda: _of_suite("sepsis", sepsis.problem)),
    "offers": Entry(3000, 0.99, 0.291, lambda: _of_suite("offers", partial(noisy.problem, "offers")), 0.045),
    "nudges": Entry(400, 0.9, 4.14, lambda: _of_suite("nudges", partial(noisy.problem, "nudges")), -0.55),
    "deep-sea": Entry(3000, 0.99, 0.99, lambda: _of_suite("deep-sea", noisy.deep_sea)),
    "recommender": Entry(
        5000, None, 369.85, lambda: _of_paper(recommender, ("g4", "e4"), bad_rules.recommender)
    ),
}


def _joined(good: Restrictions, bad: Restrictions) -> Restrictions:
    named: Any = {
        name: rule for each in (good, bad) for name, rule in zip(each.names[1:], each.rules[1:], strict=True)
    }
    return restrictions(named)


def sweeps(name: str, preset: Preset) -> dict[str, Task]:
    """The task's sweeps: `BASELINE`, then `auto` with `"none"`, `"good"`, `"mixed"` and `"bad"` rules."""
    entry = ENTRIES[name]
    baseline, good, bad = entry.make()
    seeds, episodes = {
        Preset.SMOKE: (2, 20),
        Preset.QUICK: (10, entry.episodes),
        Preset.PAPER: (40, 4 * entry.episodes),
    }[preset]
    # `auto` gets no scaling, shaping or range. On the recommender, UCRL replaces its own learner.
    own = (
        {"gamma": entry.gamma} if entry.gamma else {key: baseline[key] for key in ("learner", "policy_value")}
    )
    auto = {"env": baseline["env"], "env_params": baseline["env_params"], "methods": ["auto"], **own}
    sets = {"none": None, "good": good, "mixed": _joined(good, bad), "bad": bad}
    if name in ("offers", "nudges"):
        sets[AMONG_USELESS] = _joined(good, noisy.useless())
    given = {BASELINE: baseline} | {label: auto | {"rules": rules} for label, rules in sets.items()}
    if name in _SCALED and preset != Preset.SMOKE:
        given |= {label: given["mixed"] | change for label, change in SCALINGS.items()}
    task = Task(name, preset, max(1, episodes // 15), {})
    return {
        label: replace(
            task,
            name=f"suite-{name}-{label.replace(' ', '-')}",
            arguments=each | {"episodes": episodes, "seeds": seeds},
        )
        for label, each in given.items()
    }
