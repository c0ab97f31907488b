"""Simulated mobile-health studies whose truth is known, and their pilots."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from flax import struct
from gymnax.environments import environment, spaces

import csrl_jax as csrl

COLUMNS, ACTIONS, DAYS = ["fatigue", "mood", "weather", "recent"], ["none", "message"], 30


@struct.dataclass
class Walker(environment.EnvState):
    x: jax.Array
    traits: jax.Array


@struct.dataclass(kw_only=True)
class Truth(environment.EnvParams):
    """A message adds `effect + by_mood * mood`, and `jump` more in fine weather. The noise's spread is 1.

    Attributes:
        tiring: fatigue becomes 0.7 of itself, plus this after a message, and is taken from each outcome.
        baselines, responses: the standard deviations of people's hidden levels, and of their own effects.
        binary: the outcome is only whether that sum is above zero.
    """

    max_steps_in_episode: int = DAYS
    effect: float = 0.5
    by_mood: float = 0.4
    jump: float = 0.0
    tiring: float = 0.15
    baselines: float = 0.0
    responses: float = 0.0
    binary: bool = False


WORLDS = {
    "fatigue": Truth(),
    "traits": Truth(effect=0.3, by_mood=0.2, tiring=0.05, baselines=1.0, responses=0.3),
    "threshold": Truth(effect=-0.2, by_mood=0.0, jump=0.7, tiring=0.02, binary=True),
}
NO_EFFECT = Truth(effect=0.0, by_mood=0.0, tiring=0.0)


class Walking(environment.Environment[Walker, Truth]):
    """Mood and weather are standard normal, and keep 0.6 of themselves. `recent` averages the outcomes."""

    def reset_env(self, key: jax.Array, params: Truth) -> tuple[jax.Array, Walker]:
        z = jax.random.normal(key, (4,))
        x = jnp.array([0, z[0], z[1], 0])
        return x, Walker(time=0, x=x, traits=z[2:] * jnp.array([params.baselines, params.responses]))

    def step_env(self, key: jax.Array, state: Walker, action: Any, params: Truth) -> tuple[Any, ...]:
        z, (fatigue, mood, weather, recent), (level, own) = (
            jax.random.normal(key, (3,)),
            state.x,
            state.traits,
        )
        effect = params.effect + own + params.by_mood * mood + params.jump * (weather > 0.5)
        reward = level - fatigue + action * effect + z[0]
        reward = jnp.where(params.binary, reward > 0, reward)
        drifted = 0.6 * state.x[1:3] + 0.8 * z[1:]
        x = jnp.array([0.7 * fatigue + params.tiring * action, *drifted, 0.7 * recent + 0.3 * reward])
        return x, Walker(time=state.time + 1, x=x, traits=state.traits), reward, False, {}

    @property
    def default_params(self) -> Truth:
        return Truth()

    def action_space(self, params: Truth | None = None) -> spaces.Discrete:
        return spaces.Discrete(2)


ENV = Walking()


@functools.partial(jax.jit, static_argnums=2)
def _arrive(key: jax.Array, truth: Truth, people: int) -> Any:
    return jax.vmap(ENV.reset_env, (0, None))(jax.random.split(key, people), truth)[1]


@jax.jit
def _live(key: jax.Array, day: int, states: Walker, actions: jax.Array, truth: Truth) -> Any:
    keys = jax.random.split(jax.random.fold_in(key, day), len(actions))
    return jax.vmap(ENV.step_env, (0, 0, 0, None))(keys, states, actions, truth)[1:3]


def pilot(truth: Truth, seed: int, people: int = 120, days: int = DAYS) -> pd.DataFrame:
    """A fair coin decides each message."""
    rng, key = np.random.default_rng(seed), jax.random.key(seed)
    states, tables = _arrive(key, truth, people), []
    for day in range(days):
        x, actions = np.asarray(states.x), rng.integers(2, size=people)
        states, reward = _live(key, day + 1000, states, actions, truth)
        tables.append(np.column_stack([np.arange(people), np.full(people, day), actions, reward, x]))
    table = pd.DataFrame(np.vstack(tables), columns=["episode", "step", "action", "reward", *COLUMNS])
    table["action"] = np.take(ACTIONS, table["action"].astype(int))
    return table.assign(probability=0.5, truncated=table["step"] == days - 1)


def read(table: pd.DataFrame) -> Any:
    return csrl.read_log(table, ACTIONS, features=COLUMNS)


def serve(
    cohort: csrl.Cohort, truth: Truth, seed: int, people: int, days: int = DAYS, every: int = 7
) -> float:
    """All enter on the first day, and the policy is deployed `every` few days. Gives their mean return."""
    key, ids, total = jax.random.key(seed), np.arange(people), 0.0
    states = _arrive(key, truth, people)
    for day in range(days):
        if day and day % every == 0:
            cohort.deploy()
        states, reward = _live(key, day + 1000, states, cohort.act(np.asarray(states.x), episode=ids), truth)
        cohort.observe(np.asarray(states.x), np.asarray(reward), truncated=day == days - 1, episode=ids)
        total += float(reward.mean())
    return total


def rules(name: str = "good_mood") -> Any:
    """That rule of thumb, and a hard mask."""
    named = csrl.by_name(COLUMNS, ACTIONS)

    @named
    def good_mood(obs: Any) -> Any:
        """Send a message exactly when the mood is above average."""
        return {"message": obs["mood"] > 0, "none": obs["mood"] <= 0}

    @named
    def silence(obs: Any) -> Any:
        """Never send a message."""
        return {"message": False}

    @named
    def rested(obs: Any) -> Any:
        """Never send a message to someone whose fatigue is above 0.45."""
        return {"message": obs["fatigue"] <= 0.45}

    return csrl.restrictions({name: {"good_mood": good_mood, "silence": silence}[name]}, hard=rested)
