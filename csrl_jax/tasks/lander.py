"""Landing on the moon, with rules taken from six imperfect pilots."""

import functools
from dataclasses import replace

import envs_jax
from csrl_jax.learners import Learner
from csrl_jax.learners.deep.dqn import DoubleDQN
from csrl_jax.learners.deep.rainbow import Rainbow
from csrl_jax.rules.rule import top_actions
from csrl_jax.rules.sets import Restrictions, restrictions
from csrl_jax.tasks import methods
from csrl_jax.tasks.task import Preset, Task
from envs_jax.lander.pilots import NUM_PILOTS, pilot_values

ORACLE = "p45"
OPTIMAL = ("p23", "p45")
"""Run alone, these two are within the noise of each other."""

_PAPER = Rainbow(
    learning_rate=1e-4,
    epsilon_decay=0.9995,
    target_period=4,
    value_range=(-150.0, 200.0),
    noise=0.75,
    hidden=(128, 128),
    n_step=1,
    batch_size=64,
    replay_size=100_000,
    train_every=4,
    updates=4,
)
_QUICK = replace(
    _PAPER,
    learning_rate=1e-3,
    target_period=24,
    noise=0.5,
    hidden=(64, 48),
    atoms=16,
    n_step=5,
    batch_size=32,
    replay_size=50_000,
    train_every=96,
    updates=8,
)
_SMOKE = replace(_QUICK, hidden=(16,), n_step=1, replay_size=1000)
_DQN = DoubleDQN(target_period=100, warmup=500, value_scale=20.0, replay_size=50_000)
SEARCH_STARTS = dict.fromkeys(  # noqa: RUF024  # a point is never changed
    ("Rainbow", "DoubleDQN"),
    {
        "updates_per_step": 1 / 4,
        "learning_rate": 0.001,
        "gamma": 0.99,
        "n_step": 5,
        "epsilon_decay": 0.999,
        "epsilon_floor": 0.01,
    },
)
_FOUND: dict[str, dict[str, float]] = {
    methods.TUNED_CSRL: {},
    methods.TUNED_BASELINE: {"updates_per_step": 1 / 2, "epsilon_floor": 0.03},
}
"""Where each method's search ended, as changes to its start."""


def searched(kind: str, point: methods.Point) -> Rainbow | DoubleDQN:
    """The learner at a point of `scripts/tune.py`'s search, which also tries Double DQN."""
    return methods.configured(_QUICK, point) if kind == "Rainbow" else methods.configured(_DQN, point)


_TUNED: dict[str, Learner] = {
    name: searched("Rainbow", SEARCH_STARTS["Rainbow"] | changes) for name, changes in _FOUND.items()
}


def rules() -> Restrictions:
    """`p0` to `p5` allow one pilot's action. `p01`, `p23` and `p45` allow either of two pilots'."""
    named = {f"p{i}": top_actions(functools.partial(pilot_values, i)) for i in range(NUM_PILOTS)}
    unions = {f"p{i}{i + 1}": (f"p{i}", f"p{i + 1}") for i in range(0, NUM_PILOTS, 2)}
    named |= {name: named[a] | named[b] for name, (a, b) in unions.items()}
    return restrictions(named, order=[(name, part) for name, parts in unions.items() for part in parts])


def task(preset: Preset | str = Preset.QUICK) -> Task:
    """CSRL and its baselines, and CSRL and SSBAS at each bonus weight of Figure 2(c)."""
    preset, (env, params) = Preset(preset), envs_jax.make("LunarLander-v0")
    learner, seeds, episodes, window = {
        Preset.SMOKE: (_SMOKE, 2, 12, 4),
        Preset.QUICK: (_QUICK, 5, 600, 50),
        Preset.PAPER: (_PAPER, 40, 4000, 100),
    }[preset]
    oracle = None if preset == Preset.SMOKE else ORACLE  # it would be one more program to compile
    arguments = {
        "env": env,
        "env_params": params,
        "rules": rules(),
        "learner": learner,
        "methods": methods.compared(oracle=oracle, tuned=_TUNED if preset == Preset.QUICK else {})
        | methods.bonus_sweep(),
        "return_range": (-300, 300),
        "episodes": episodes,
        "seeds": seeds,
    }
    return Task("lander", preset, window, arguments)
