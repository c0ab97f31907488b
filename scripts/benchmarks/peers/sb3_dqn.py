"""The DQN of Stable-Baselines3, or of its JAX version SBX, on Gymnasium's CartPole.

Neither has double targets, and their loss is Huber's.
"""

import importlib
import time
from typing import Any

import numpy as np
import torch

from scripts.benchmarks import apart, matched


def _model(library: str, seed: int) -> Any:
    def epsilon(_: float) -> float:
        trained = max(model.num_timesteps - matched.WARMUP, 0)
        return max(matched.EPSILON_DECAY**trained, matched.EPSILON_FLOOR)

    model = importlib.import_module(library).DQN(
        "MlpPolicy",
        "CartPole-v1",
        learning_rate=matched.LEARNING_RATE,
        buffer_size=matched.REPLAY,
        learning_starts=matched.WARMUP,
        batch_size=matched.BATCH,
        gamma=matched.GAMMA,
        train_freq=1,
        gradient_steps=1,
        target_update_interval=matched.TARGET_PERIOD,
        policy_kwargs={"net_arch": list(matched.HIDDEN)},
        seed=seed,
        device="cpu",
    )
    model.exploration_schedule = epsilon
    return model


def _counts(models: list[Any]) -> np.ndarray:
    return np.sum([(model._n_updates, model.num_timesteps) for model in models], axis=0)


def learn(library: str, seeds: list[int], steps: int) -> dict[str, Any]:
    """Train the seeds one after another. SBX compiles for each, in a few steps that are not timed."""
    torch.set_num_threads(1)
    models, early = [_model(library, seed) for seed in seeds], matched.WARMUP + 2 * matched.TARGET_PERIOD
    started = time.perf_counter()
    for model in models:
        model.learn(early)
    compile_seconds, before = (time.perf_counter() - started) / len(models), _counts(models)
    apart.start_together()
    started = time.perf_counter()
    for model in models:
        model.learn(steps - early, reset_num_timesteps=False)
    updates, played = (_counts(models) - before) / (time.perf_counter() - started)
    lengths: list[Any] = [model.env.env_method("get_episode_lengths")[0] for model in models]
    return {
        "compile_seconds": compile_seconds,
        "updates_per_second": updates,
        "steps_per_second": played,
        "returns": [matched.late_return(each, steps) for each in lengths],
    }
