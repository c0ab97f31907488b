"""Steps per second of the lunar lander: Gymnasium's, and ours with and without a batch.

Every figure includes resets. Ours also include the policy and the splitting of keys; Gymnasium's do not.
"""

import time
from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from envs_jax import lander
from scripts.compare_lander import POLICIES, Controller

_BATCH = 1000
_BATCHED_STEPS = 550  # About two of the controller's episodes, landings included.
_UNBATCHED_STEPS = 20_000
_GYMNASIUM_STEPS = 4_000
_REPEATS = 2

_ENV, _PARAMS = lander.make()


def measure() -> dict[str, float]:
    """Return steps per second of CPU time, keyed as `{gymnasium,batched,unbatched}_{random,controller}`."""
    rates = {}
    for name in ("random", "controller"):
        rates[f"gymnasium_{name}"] = _gymnasium(name)
        rates[f"batched_{name}"] = _ours(_batched, _BATCH * _BATCHED_STEPS, name)
        rates[f"unbatched_{name}"] = _ours(_unbatched, _UNBATCHED_STEPS, name)
    return rates


def _rate(run: Callable[[], object], steps: int) -> float:
    seconds = []
    for _ in range(_REPEATS):
        start = time.process_time()
        run()
        seconds.append(time.process_time() - start)
    return steps / min(seconds)


def _gymnasium(policy: str) -> float:
    env = gymnasium.make("LunarLander-v3")
    actions: list[int] = []

    def run() -> None:
        """The first run records the policy's actions, and the timed ones replay them."""
        obs, _ = env.reset(seed=0)
        for step in range(_GYMNASIUM_STEPS):
            if step == len(actions):
                actions.append(int(np.squeeze(POLICIES[policy](obs[None]))))
            obs, _, terminated, truncated, _ = env.step(actions[step])
            if terminated or truncated:
                obs, _ = env.reset()

    run()
    return _rate(run, _GYMNASIUM_STEPS)


def _ours(rollout: Callable[[jax.Array, bool], Any], steps: int, policy: str) -> float:
    def run() -> None:
        jax.block_until_ready(rollout(jax.random.key(0), policy == "random"))

    run()
    return _rate(run, steps)


def _act(key: jax.Array, obs: jax.Array, at_random: jax.Array) -> jax.Array:
    return jnp.where(at_random, jax.random.bits(key, obs.shape[:-1]) % 4, Controller()(obs)).astype(jnp.int32)


@jax.jit
def _batched(key: jax.Array, at_random: jax.Array) -> Any:
    """Use the public `step`, which resets by itself."""

    def step(carry: Any, keys: jax.Array) -> tuple[Any, jax.Array]:
        obs, state = carry
        obs, state, reward, *_ = jax.vmap(_ENV.step, (0, 0, 0, None))(
            jax.random.split(keys[0], _BATCH), state, _act(keys[1], obs, at_random), _PARAMS
        )
        return (obs, state), reward.sum()

    reset_key, step_key = jax.random.split(key)
    start = jax.vmap(_ENV.reset, (0, None))(jax.random.split(reset_key, _BATCH), _PARAMS)
    return jax.lax.scan(step, start, jax.random.split(step_key, (_BATCHED_STEPS, 2)))


@jax.jit
def _unbatched(key: jax.Array, at_random: jax.Array) -> Any:
    """Use `step_env`, and `reset_env` only when an episode ends, as training on a CPU does."""

    def step(carry: Any, keys: jax.Array) -> tuple[Any, jax.Array]:
        obs, state = carry
        action = _act(keys[0], obs, at_random)
        obs, state, reward, terminated, _ = _ENV.step_env(keys[1], state, action, _PARAMS)
        done = terminated | _ENV.is_truncated(state, _PARAMS)
        return jax.lax.cond(done, lambda: _ENV.reset_env(keys[2], _PARAMS), lambda: (obs, state)), reward

    reset_key, step_key = jax.random.split(key)
    start = _ENV.reset_env(reset_key, _PARAMS)
    return jax.lax.scan(step, start, jax.random.split(step_key, (_UNBATCHED_STEPS, 3)))
