"""Parts that Double DQN and Rainbow share."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from chex import ArrayTree
from jax import Array

from csrl_jax.base.errors import InputError, check_choice, check_count, check_number, check_positive
from csrl_jax.base.masks import masked_argmax, pick
from csrl_jax.base.spaces import Categories
from csrl_jax.learners.deep.optimizer import MOMENTS, NetworkState
from csrl_jax.learners.network import PRECISIONS
from csrl_jax.learners.protocol import Choice, Traits

if TYPE_CHECKING:
    from csrl_jax.learners.auto.learner import AutoDQN
    from csrl_jax.learners.deep.dqn import DoubleDQN
    from csrl_jax.learners.deep.rainbow import Rainbow
    from csrl_jax.learners.pqn.learner import PQN


def epsilon(learner: "DoubleDQN | Rainbow", state: NetworkState) -> Array:
    """The chance of a random action. It decays per step of experience that has been trained on."""
    decay: Array | float = learner.epsilon_decay
    if learner.unrestricted_epsilon_decay is not None:
        decay = jnp.where(state.unrestricted, learner.unrestricted_epsilon_decay, decay)
    steps = state.updates.astype(jnp.float32) * (learner.train_every / learner.updates)
    return jnp.maximum(learner.epsilon_floor, decay**steps)


def epsilon_greedy(key: Array, q: Array, allowed: Array, *, chance: Array, gamma: float) -> Choice:
    """With probability `chance` a uniform allowed action, else the best one. `q: float[A]`."""
    noise = jax.random.uniform(key, (len(q) + 1,), jnp.float32)
    q = q.astype(jnp.float32)
    action = masked_argmax(jnp.where(noise[-1] < chance, noise[:-1], q), allowed)
    return Choice(action, pick(q, action), gamma * jnp.max(q, where=allowed, initial=jnp.finfo(q.dtype).min))


def epsilon_greedy_probabilities(q: Array, allowed: Array, *, chance: Array) -> Array:
    """Of each action under `epsilon_greedy`."""
    return chance * allowed / allowed.sum() + (1 - chance) * (jnp.arange(len(q)) == masked_argmax(q, allowed))


def flatten(obs: ArrayTree) -> Array:
    """A batch of observations of any structure as `float[B, D]`."""
    leaves = jax.tree.leaves(obs, is_leaf=lambda x: isinstance(x, Categories))
    arrays = (x.one_hot() if isinstance(x, Categories) else x for x in leaves)
    return jnp.concatenate([x.reshape(len(x), -1).astype(jnp.float32) for x in arrays], axis=1)


def width(spec: ArrayTree) -> int:
    """D, for observations of the shapes `spec`."""
    return jax.eval_shape(lambda: flatten(example_batch(spec))).shape[1]


def batch_of_one(obs: ArrayTree) -> ArrayTree:
    return jax.tree.map(lambda x: jnp.asarray(x)[None], obs)


def example_batch(spec: ArrayTree) -> ArrayTree:
    return jax.tree.map(lambda x: jnp.zeros((1, *x.shape), x.dtype), spec)


def parameters_of(variables: Mapping[str, ArrayTree]) -> ArrayTree:
    """A Flax module's parameters, which must be all that it holds."""
    if set(variables) != {"params"}:
        raise InputError(f"learner.network must hold parameters and nothing else, not {sorted(variables)}.")
    return variables["params"]


def traits(learner: "DoubleDQN | Rainbow") -> Traits:
    return Traits(train_every=learner.train_every, one_hot=learner.network is None)


def check_network(learner: "DoubleDQN | Rainbow | AutoDQN | PQN") -> None:
    """Check the settings that every deep learner has."""
    if not isinstance(learner.hidden, tuple):
        raise InputError(f"learner.hidden must be a tuple such as (64, 64), not {learner.hidden!r}.")
    for units in learner.hidden:
        check_count("Each width in learner.hidden", units)
    check_positive("learner.learning_rate", learner.learning_rate)
    for name in ("gamma", "epsilon_floor"):
        check_number(f"learner.{name}", getattr(learner, name), 0, 1)


def check_training(learner: "DoubleDQN | Rainbow | AutoDQN") -> None:
    """Check the settings that every learner with a replay has."""
    for name in ("batch_size", "replay_size", "train_every", "updates", "warmup", "target_period", "n_step"):
        check_count(f"learner.{name}", getattr(learner, name))
    check_network(learner)
    check_number("learner.epsilon_decay", learner.epsilon_decay, 0, 1)
    check_number("learner.replay_size", learner.replay_size, 1, 2**30 - 2)
    if learner.warmup > learner.replay_size:
        raise InputError(
            f"learner.warmup ({learner.warmup}) exceeds learner.replay_size ({learner.replay_size}), "
            "so training would never start."
        )


def check_settings(learner: "DoubleDQN | Rainbow") -> None:
    """Check the settings that Double DQN and Rainbow have."""
    check_training(learner)
    if learner.unrestricted_epsilon_decay is not None:
        check_number("learner.unrestricted_epsilon_decay", learner.unrestricted_epsilon_decay, 0, 1)
    check_choice("learner.precision", learner.precision, PRECISIONS)
    check_choice("learner.moments", learner.moments, MOMENTS)
    if learner.optimizer is not None and not isinstance(learner.optimizer, optax.GradientTransformation):
        raise InputError(
            f"learner.optimizer must be one of optax's, such as optax.sgd(0.01), not {learner.optimizer!r}."
        )
    if learner.optimizer is not None and learner.moments != "float32":
        raise InputError(
            "learner.moments is a setting of the built-in Adam, which learner.optimizer replaces."
        )
    if learner.network is not None and not isinstance(learner.network, nn.Module):
        raise InputError(
            f"learner.network must be an instance of flax.linen.Module, not {learner.network!r}."
        )
