"""Stable-Baselines3's DQN on Gymnasium's CartPole. It has no double targets, and its loss is Huber's."""

import time
from typing import Any

import torch
from stable_baselines3 import DQN

from scripts.benchmarks import apart, matched


def _model(seed: int, steps: int) -> DQN:
    def epsilon(remaining: float) -> float:
        trained = max((1 - remaining) * steps - matched.WARMUP, 0)
        return max(matched.EPSILON_DECAY**trained, matched.EPSILON_FLOOR)

    model = DQN(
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


def learn(seeds: list[int], steps: int) -> dict[str, Any]:
    """Train the seeds one after another."""
    torch.set_num_threads(1)
    models = [_model(seed, steps) for seed in seeds]
    apart.start_together()
    started = time.perf_counter()
    for model in models:
        model.learn(steps)
    seconds = time.perf_counter() - started
    lengths: list[Any] = [model.env.env_method("get_episode_lengths")[0] for model in models]  # type: ignore[union-attr]
    return {
        "compile_seconds": 0.0,
        "updates_per_second": sum(model._n_updates for model in models) / seconds,
        "steps_per_second": sum(model.num_timesteps for model in models) / seconds,
        "returns": [matched.late_return(each, steps) for each in lengths],
    }
