"""One whole `sweep`, timed in two parts: up to its first result, and from there to its end."""

import functools
import time
from typing import Any

import gymnax
import jax.numpy as jnp

import csrl_jax as csrl


def _rule(index: int, obs: Any) -> Any:
    """Forbid one action in a thin band of velocities, so that every learner has data to train on."""
    return jnp.array([True, jnp.floor(1000 * obs[1]) % 50 != index])


def sweep(seeds: int, episodes: int, restrictions: int, launched: float) -> dict[str, float]:
    """SSBAS with the default learner, on a CartPole whose episodes all take 100 steps.

    `launched` is the time at which this process was started.
    """
    env, params = gymnax.make("CartPole-v1")
    params = params.replace(theta_threshold_radians=1e9, x_threshold=1e9, max_steps_in_episode=100)
    rules = csrl.restrictions({f"r{i}": functools.partial(_rule, i) for i in range(restrictions - 1)})
    started, reports = time.time(), []
    run = csrl.sweep(
        env,
        rules,
        env_params=params,
        methods=["ssbas"],
        episodes=episodes,
        seeds=seeds,
        progress=False,
        callback=lambda _: reports.append(time.time()),
    )
    seconds = time.time() - reports[0]
    if (run.data["failure"] != "").any():
        raise RuntimeError("The benchmark's run diverged.")
    return {
        "compile_seconds": reports[0] - started,
        "first_result_seconds": reports[0] - launched,
        "seconds": seconds,
    }
