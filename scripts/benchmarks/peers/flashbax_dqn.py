"""Double DQN on CartPole in the manner of purejaxrl: one compiled loop over Flax, optax and flashbax."""

from typing import Any, NamedTuple

import flashbax
import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

from scripts.benchmarks import matched
from scripts.benchmarks.peers.jax_runs import Peer, epsilon

_ENV, _PARAMS = gymnax.make("CartPole-v1")
_HIDDEN = [layer for width in matched.HIDDEN for layer in (nn.Dense(width), nn.relu)]
_NETWORK: Any = nn.Sequential([*_HIDDEN, nn.Dense(_ENV.num_actions)])
_OPTIMIZER = optax.adam(matched.LEARNING_RATE)
_REPLAY = flashbax.make_flat_buffer(matched.REPLAY, matched.WARMUP, matched.BATCH)


class Step(NamedTuple):
    obs: Any
    action: Any
    reward: Any
    done: Any


class State(NamedTuple):
    key: Any
    steps: Any
    obs: Any
    env_state: Any
    replay: Any
    online: Any
    target: Any


def _init(key: jax.Array) -> State:
    key, reset_key, weights_key = jax.random.split(key, 3)
    obs, env_state = _ENV.reset(reset_key, _PARAMS)
    weights = _NETWORK.init(weights_key, obs)
    online = TrainState.create(apply_fn=None, params=weights, tx=_OPTIMIZER)
    replay = _REPLAY.init(Step(obs, jnp.int32(0), jnp.float32(0), jnp.bool(False)))
    return State(key, 0, obs, env_state, replay, online, weights)


def _update(online: Any, target: Any, now: Step, next_obs: jax.Array) -> Any:
    def value(weights: Any, obs: jax.Array, action: jax.Array) -> jax.Array:
        return jnp.take_along_axis(_NETWORK.apply(weights, obs), action[:, None], axis=1)[:, 0]

    best = _NETWORK.apply(online.params, next_obs).argmax(1)
    goal = now.reward + matched.GAMMA * ~now.done * value(target, next_obs, best)
    grads = jax.grad(lambda w: optax.l2_loss(value(w, now.obs, now.action), goal).mean())(online.params)
    return online.apply_gradients(grads=grads)


def _turn(state: State) -> State:
    key, act_key, step_key, sample_key = jax.random.split(state.key, 4)
    noise, q = (
        jax.random.uniform(act_key, (_ENV.num_actions + 1,)),
        _NETWORK.apply(state.online.params, state.obs),
    )
    action = jnp.where(noise[-1] < epsilon(state.steps), noise[:-1], q).argmax()
    obs, env_state, reward, done, _ = _ENV.step(step_key, state.env_state, action, _PARAMS)
    replay = _REPLAY.add(state.replay, Step(state.obs, action, jnp.float32(reward), done))
    # Sampling inside the `cond` would let it copy the replay.
    now, after = (pair := _REPLAY.sample(replay, sample_key).experience).first, pair.second
    online = jax.lax.cond(
        _REPLAY.can_sample(replay),
        lambda x: _update(x, state.target, now, after.obs),
        lambda x: x,
        state.online,
    )
    target = optax.periodic_update(online.params, state.target, state.steps + 1, matched.TARGET_PERIOD)
    return State(key, state.steps + 1, obs, env_state, replay, online, target)


def with_our_settings() -> Peer:
    return Peer(
        init=_init,
        turn=_turn,
        counts=lambda state: (state.online.step, state.steps),
        ends=lambda state: state.replay.experience.done,
    )
