"""Parts that Double DQN and Rainbow share."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from csrl_jax.control import select
from csrl_jax.errors import InputError, check_choice, check_count, check_number, check_positive
from csrl_jax.learners.products import PRECISIONS
from csrl_jax.learners.protocol import Choice
from csrl_jax.masks import masked_argmax, pick

_B1, _B2 = 0.9, 0.999
_TINY = 1e-36


class NetworkState(NamedTuple):
    """Weights, their lagging copy, Adam's two moments, and the number of updates made."""

    params: Any
    target: Any
    mean: Any
    square: Any
    updates: Array
    unrestricted: Array


def initial_state(params: Any, unrestricted: Array) -> NetworkState:
    zeros = jax.tree.map(jnp.zeros_like, params)
    return NetworkState(params, params, zeros, zeros, jnp.int32(0), unrestricted)


def adam_step(state: NetworkState, grads: Any, learning_rate: Any, epsilon: float = 1e-8) -> NetworkState:
    """One step of `optax.adam`, with both bias corrections folded into two scalars."""
    updates = state.updates + 1
    root = jnp.sqrt(1 - _B2 ** updates.astype(jnp.float32))
    size, floor = learning_rate * root / (1 - _B1 ** updates.astype(jnp.float32)), epsilon * root
    # No weight moves until the backward pass has read them all. Unless it sees that, XLA copies them.
    size += 0 * sum(leaf.ravel()[0] for leaf in jax.tree.leaves(grads) if leaf.size)
    mean = jax.tree.map(lambda m, g: _B1 * m + (1 - _B1) * g, state.mean, grads)
    square = jax.tree.map(lambda v, g: _B2 * v + (1 - _B2) * g * g, state.square, grads)

    def moved(p: Array, m: Array, v: Array) -> Array:
        return p - size * m / (v * lax.rsqrt(v + _TINY) + floor)  # a CPU's `sqrt` would be the bottleneck

    params = jax.tree.map(moved, state.params, mean, square)
    return state._replace(params=params, mean=mean, square=square, updates=updates)


def refresh_target(state: NetworkState, *, period: Any, burst: int) -> NetworkState:
    """Copy the weights to the target if the last `burst` updates passed a multiple of `period`."""
    due = state.updates % period < burst

    def in_place(target: Any) -> Any:  # a loop of one turn or none, since a `cond` would copy
        return lax.fori_loop(0, due.astype(jnp.int32), lambda *_: state.params, target)

    target = lax.platform_dependent(
        state.target, cpu=in_place, default=lambda t: select(due, state.params, t)
    )
    return state._replace(target=target)


def epsilon(learner: Any, state: NetworkState) -> Array:
    """The chance of a random action. It decays per step of experience that has been trained on."""
    decay = learner.epsilon_decay
    if learner.unrestricted_epsilon_decay is not None:
        decay = jnp.where(state.unrestricted, learner.unrestricted_epsilon_decay, decay)
    steps = state.updates * (learner.train_every / learner.updates)
    return jnp.maximum(learner.epsilon_floor, decay**steps)


def epsilon_greedy(key: Array, q: Array, allowed: Array, *, chance: Array, gamma: Any) -> Choice:
    """With probability `chance` a uniform allowed action, else the best one. `q: float[A]`."""
    noise = jax.random.uniform(key, (len(q) + 1,))
    action = masked_argmax(jnp.where(noise[-1] < chance, noise[:-1], q), allowed)
    return Choice(action, pick(q, action), gamma * jnp.max(q, where=allowed, initial=jnp.finfo(q.dtype).min))


def flatten(obs: Any) -> Array:
    """A batch of observations of any structure as `float[B, D]`."""
    return jnp.concatenate([x.reshape(len(x), -1).astype(jnp.float32) for x in jax.tree.leaves(obs)], axis=1)


def batch_of_one(obs: Any) -> Any:
    return jax.tree.map(lambda x: jnp.asarray(x)[None], obs)


def example_batch(spec: Any) -> Any:
    return jax.tree.map(lambda x: jnp.zeros((1, *x.shape), x.dtype), spec)


def parameters_of(variables: Any) -> Any:
    """A Flax module's parameters, which must be all that it holds."""
    if set(variables) != {"params"}:
        raise InputError(f"learner.network must hold parameters and nothing else, not {sorted(variables)}.")
    return variables["params"]


def check_settings(learner: Any) -> None:
    """Check the settings that both deep learners have."""
    for name in ("batch_size", "replay_size", "train_every", "updates", "warmup", "target_period"):
        check_count(f"learner.{name}", getattr(learner, name))
    if not isinstance(learner.hidden, tuple):
        raise InputError(f"learner.hidden must be a tuple such as (64, 64), not {learner.hidden!r}.")
    for width in learner.hidden:
        check_count("Each width in learner.hidden", width)
    check_positive("learner.learning_rate", learner.learning_rate)
    for name in ("gamma", "epsilon_decay", "epsilon_floor"):
        check_number(f"learner.{name}", getattr(learner, name), 0, 1)
    if learner.unrestricted_epsilon_decay is not None:
        check_number("learner.unrestricted_epsilon_decay", learner.unrestricted_epsilon_decay, 0, 1)
    check_choice("learner.precision", learner.precision, PRECISIONS)
    if learner.network is not None and not isinstance(learner.network, nn.Module):
        raise InputError(
            f"learner.network must be an instance of flax.linen.Module, not {learner.network!r}."
        )
    if learner.warmup > learner.replay_size:
        raise InputError(
            f"learner.warmup ({learner.warmup}) exceeds learner.replay_size ({learner.replay_size}), "
            "so training would never start."
        )
