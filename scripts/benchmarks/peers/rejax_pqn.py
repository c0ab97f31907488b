"""rejax's PQN on MinAtar. It is driven by `train_iteration`, so it pays for no evaluation."""

import time
from typing import Any

import jax
import numpy as np
import rejax
from rejax.evaluate import evaluate

from scripts.benchmarks.matched import MinAtar
from scripts.benchmarks.peers import jax_runs
from scripts.benchmarks.peers.jax_runs import Peer
from scripts.benchmarks.peers.rejax_games import FiveValues


def _algorithm(game: str) -> Any:
    """Its hidden layers are always 64 x 64, with LayerNorm."""
    return rejax.PQN.create(
        env=FiveValues(game),
        num_envs=MinAtar.PARALLEL,
        num_steps=MinAtar.ROLLOUT // MinAtar.PARALLEL,
        num_minibatches=MinAtar.ROLLOUT // MinAtar.BATCH,
        num_epochs=MinAtar.EPOCHS,
        learning_rate=MinAtar.LEARNING_RATE,
        gamma=MinAtar.GAMMA,
        td_lambda=MinAtar.LAMBDA,
        eps_end=MinAtar.EPSILON_FLOOR,
        total_timesteps=MinAtar.EPSILON_STEPS,
        exploration_fraction=1.0,
    )


def with_our_settings(game: str) -> Peer:
    """`game` is gymnax's name. A turn is a whole rollout, with its updates."""
    algorithm = _algorithm(game)
    return Peer(
        init=algorithm.init_state,
        turn=algorithm.train_iteration,
        counts=lambda state: (state.q_ts.step, state.global_step),
        turns=1,
    )


def learn(game: str, seeds: list[int], steps: int, episodes: int, options: dict[str, Any]) -> dict[str, Any]:
    """Train the seeds one after another, and play greedy `episodes` with each."""
    algorithm, name = _algorithm(game), f"rejax_pqn:with_our_settings:{game}"
    _, start, advance, _ = jax_runs.compiled(name, np.zeros((), np.int32), options)

    @jax.jit
    def score(weights: Any, key: jax.Array) -> jax.Array:
        def act(obs: jax.Array, _: jax.Array) -> jax.Array:
            return algorithm.agent.apply(weights, obs[None])[0].argmax()

        return evaluate(act, key, algorithm.env, algorithm.env_params, episodes)[1].mean()

    scores, seconds = [], 0.0
    for seed in seeds:
        started, state = time.process_time(), start(np.int32(seed))
        for _ in range(steps // MinAtar.ROLLOUT):
            state = jax.block_until_ready(advance(state))
        seconds += time.process_time() - started
        scores.append(float(score(state.q_ts.params, state.rng)))
    return {"scores": scores, "steps_per_cpu_second": len(seeds) * int(state.global_step) / seconds}
