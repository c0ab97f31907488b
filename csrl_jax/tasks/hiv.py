"""HIV treatment, with rules taken from the known policies of three kinds of patient."""

import functools
from dataclasses import replace

from jax import Array

import envs_jax
from csrl_jax.base.errors import check_choice
from csrl_jax.learners import Learner
from csrl_jax.learners.deep.dqn import DoubleDQN
from csrl_jax.rules.rule import top_actions
from csrl_jax.rules.sets import Restrictions, restrictions
from csrl_jax.tasks import methods
from csrl_jax.tasks.task import Preset, Task
from envs_jax import hiv

EXPERIMENTS = {"hiv": (2, "b-2"), "hiv2": (None, "b-std"), "hiv3": (5, "b-2")}
"""Each experiment's patient group and best restriction."""

_BOUNDS = ((4, 0, 1, 0, 1, 0), (6, 3, 5.5, 3, 6, 3))  # of the six log10 counts, roughly
_PAPER = DoubleDQN(
    learning_rate=2.5e-4,
    gamma=0.98,
    epsilon_decay=0.99,
    unrestricted_epsilon_decay=0.9999,
    target_period=200,
    huber=1.0,
    value_scale=10.0,
    hidden=(256, 512),
    replay_size=100_000,
    train_every=4,
    updates=4,
)
_QUICK = replace(
    _PAPER, learning_rate=5e-4, target_period=20, hidden=(64, 64), replay_size=50_000, train_every=40
)
_SMOKE = replace(_QUICK, hidden=(), replay_size=1000)
SEARCH_STARTS = {
    "DoubleDQN": {
        "updates_per_step": 1 / 4,
        "learning_rate": 0.0005,
        "gamma": 0.98,
        "n_step": 2,
        "epsilon_decay": 0.999,
        "epsilon_floor": 0.01,
    }
}
_FOUND: dict[str, dict[str, float]] = {
    methods.TUNED_CSRL: {"updates_per_step": 1, "gamma": 0.95, "epsilon_floor": 0},
    methods.TUNED_BASELINE: {"updates_per_step": 4, "n_step": 1, "epsilon_decay": 0.997, "epsilon_floor": 0},
}
"""Where each method's search ended, as changes to its start."""


def searched(kind: str, point: methods.Point) -> DoubleDQN:
    """The learner at a point of `scripts/tune.py`'s search."""
    return methods.configured(_QUICK, point)


def _values(row: int, obs: Array) -> Array:
    return hiv.known_policy_values(obs)[row]


_TUNED: dict[str, Learner] = {
    name: searched("DoubleDQN", SEARCH_STARTS["DoubleDQN"] | changes) for name, changes in _FOUND.items()
}


def rules() -> Restrictions:
    """For each known policy, `b` allows its best action and `s` its best two."""
    patients = ["std" if group is None else str(group) for group in hiv.KNOWN_GROUPS]
    named = {
        f"{kind}-{patient}": top_actions(functools.partial(_values, row), n)
        for row, patient in enumerate(patients)
        for kind, n in (("b", 1), ("s", 2))
    }
    return restrictions(named, order=[(f"s-{patient}", f"b-{patient}") for patient in patients])


def task(preset: Preset | str = Preset.QUICK, experiment: str = "hiv") -> Task:
    """`hiv` treats group 2, `hiv2` the standard patient, and `hiv3` group 5, which has no known policy."""
    check_choice("experiment", experiment, EXPERIMENTS)
    preset, (group, oracle) = Preset(preset), EXPERIMENTS[experiment]
    env, params = envs_jax.make("HIV-v0", group=group)
    learner, tuned, seeds, episodes, window = {
        Preset.SMOKE: (_SMOKE, methods.with_fast_epsilon(_SMOKE), 2, 20, 5),
        Preset.QUICK: (_QUICK, _TUNED, 6, 1000, 50),
        Preset.PAPER: (_PAPER, methods.with_fast_epsilon(_PAPER), 20, 15_000, 100),
    }[preset]
    arguments = {
        "env": env,
        "env_params": params,
        "rules": rules(),
        "learner": learner,
        "methods": methods.compared(tuned=tuned, oracle=oracle),
        "return_range": (-2500, 7500),
        "scale_observation": _BOUNDS,
        "shape_reward": hiv.log_reward,
        "episodes": episodes,
        "seeds": seeds,
    }
    return Task(experiment, preset, window, arguments)
