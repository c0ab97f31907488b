"""Choosing a student's next skill, with rules from ever denser prerequisite graphs."""

import itertools
from dataclasses import replace

import envs_jax
from csrl_jax.elimination import Elimination
from csrl_jax.learners import Learner
from csrl_jax.learners.deep.dqn import DoubleDQN
from csrl_jax.loop.methods import Method
from csrl_jax.rules.rule import prerequisites
from csrl_jax.rules.sets import Restrictions, restrictions
from csrl_jax.tasks import methods
from csrl_jax.tasks.task import Preset, Task
from envs_jax import education

ORACLE = "c30"
OPTIMAL = ("c8", "c30")
"""The restrictions whose learners, run alone, end within a point of the best."""
THRESHOLDS = {f"csrl T_l={value:g}": value for value in methods.THRESHOLDS}

_PAPER = DoubleDQN(
    learning_rate=1e-4,
    gamma=1.0,
    epsilon_decay=0.999,
    unrestricted_epsilon_decay=0.99999,
    target_period=200,
    huber=1.0,
    value_range=(0.0, 50.0),
    hidden=(400, 400),
    replay_size=100_000,
    train_every=4,
    updates=4,
)
_QUICK = replace(
    _PAPER,
    learning_rate=5e-4,
    gamma=0.6,
    target_period=20,
    value_range=(0.0, 2.5),  # a step earns at most 1, so no value exceeds 1 / (1 - gamma)
    value_scale=3.0,
    hidden=(64, 64),
    replay_size=20_000,
    train_every=32,
)
_SMOKE = replace(_QUICK, hidden=(), replay_size=1000)
SEARCH_STARTS = {
    "DoubleDQN": {
        "updates_per_step": 1 / 4,
        "learning_rate": 0.0005,
        "gamma": 0.6,
        "n_step": 1,
        "epsilon_decay": 0.999,
        "epsilon_floor": 0.01,
    }
}
_FOUND: dict[str, dict[str, float]] = {
    methods.TUNED_CSRL: {"n_step": 2},
    methods.TUNED_BASELINE: {"updates_per_step": 1 / 2},
}
"""Where each method's search ended, as changes to its start."""


def searched(kind: str, point: methods.Point) -> DoubleDQN:
    """The learner at a point of `scripts/tune.py`'s search."""
    highest = min(50.0, 1 / max(1 - point["gamma"], 1e-9))
    return replace(methods.configured(_QUICK, point), value_range=(0.0, highest))


_TUNED: dict[str, Learner] = {
    name: searched("DoubleDQN", SEARCH_STARTS["DoubleDQN"] | changes) for name, changes in _FOUND.items()
}


def rules() -> Restrictions:
    """`U` and the graphs `c8` to `c100`, each tighter than the one before."""
    graphs = education.prerequisite_graphs()
    named = {name: prerequisites(graph, education.mastered) for name, graph in graphs.items()}
    return restrictions(named, order=itertools.pairwise(graphs))


def task(preset: Preset | str = Preset.QUICK) -> Task:
    """All six methods, and CSRL at each threshold of Figure 2(d)."""
    preset, (env, params) = Preset(preset), envs_jax.make("Education-v0")
    learner, tuned, seeds, episodes, window = {
        Preset.SMOKE: (_SMOKE, methods.with_fast_epsilon(_SMOKE), 2, 30, 5),
        Preset.QUICK: (_QUICK, _TUNED, 5, 1500, 50),
        Preset.PAPER: (_PAPER, methods.with_fast_epsilon(_PAPER), 20, 30_000, 100),
    }[preset]
    # Eq. 3's signed sum is mostly negative here, so even the lowest threshold would not stop elimination.
    thresholds = {
        name: Method(elimination=Elimination(value, measure="per_step")) for name, value in THRESHOLDS.items()
    }
    tightest = None if preset == Preset.SMOKE else "c100"
    arguments = {
        "env": env,
        "env_params": params,
        "rules": rules(),
        "learner": learner,
        "methods": methods.compared(tuned=tuned, oracle=ORACLE, tightest=tightest) | thresholds,
        "return_range": (0, 50),
        "episodes": episodes,
        "seeds": seeds,
    }
    return Task("education", preset, window, arguments)
