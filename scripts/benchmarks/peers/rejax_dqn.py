"""rejax's Double DQN on CartPole. It is driven by `train_iteration`, so it pays for no evaluation."""

from typing import Any

import rejax

from scripts.benchmarks import matched
from scripts.benchmarks.peers.jax_runs import Peer, epsilon
from scripts.benchmarks.peers.rejax_games import FiveValues


class _WithOurEpsilon(rejax.DQN):
    @property
    def epsilon_schedule(self) -> Any:
        return epsilon


def _peer(algorithm: Any) -> Peer:
    return Peer(
        init=algorithm.init_state,
        turn=algorithm.train_iteration,
        counts=lambda state: (state.q_ts.step, state.global_step),
        ends=lambda state: state.replay_buffer.data.done,
    )


def with_our_settings() -> Peer:
    """Its hidden layers are always 64 x 64."""
    algorithm = _WithOurEpsilon.create(
        env=FiveValues("CartPole-v1"),
        agent_kwargs={"activation": "relu"},
        buffer_size=matched.REPLAY,
        fill_buffer=matched.WARMUP - 1,
        batch_size=matched.BATCH,
        learning_rate=matched.LEARNING_RATE,
        gamma=matched.GAMMA,
        target_update_freq=matched.TARGET_PERIOD,
        polyak=0.0,
    )
    return _peer(algorithm)


def with_its_own_settings() -> Peer:
    """Those of rejax's `configs/gymnax/cartpole.yaml`, but for a shorter wait before the first update."""
    algorithm = rejax.DQN.create(
        env=FiveValues("CartPole-v1"),
        agent="DuelingQNetwork",
        num_envs=10,
        num_epochs=5,
        batch_size=100,
        buffer_size=50_000,
        fill_buffer=matched.WARMUP,
        learning_rate=1e-3,
        max_grad_norm=10,
        polyak=0.98,
        total_timesteps=100_000,
        exploration_fraction=0.5,
    )
    return _peer(algorithm)
