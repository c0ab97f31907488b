"""Restricted Rainbow (Hessel et al., 2018), with the decaying epsilon that Mu et al. (2022) add."""

import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array, lax

from csrl_jax.errors import InputError, check_count, check_number, check_positive, check_range
from csrl_jax.experience import Shapes
from csrl_jax.learners import deep
from csrl_jax.learners.deep import NetworkState
from csrl_jax.learners.protocol import Choice, Report
from csrl_jax.masks import masked_argmax, pick
from csrl_jax.prioritized import PrioritizedReplay, Surprise, WeightedBatch
from csrl_jax.replay import Replay


class Layer(NamedTuple):
    kernel: Array
    bias: Array


class Weights(NamedTuple):
    """A plain torso, then noisy layers, each with a `mean` and a `spread`.

    The last layer holds the dueling heads side by side: the value's atoms, then each action's.
    """

    torso: Any
    mean: tuple[Layer, ...]
    spread: tuple[Layer, ...]


class Torso(nn.Module):
    """One ReLU layer over the flattened observation."""

    width: int

    @nn.compact
    def __call__(self, obs: Any) -> Array:
        return nn.relu(nn.Dense(self.width)(deep.flatten(obs)))


def perturb(key: Array, weights: Weights) -> tuple[Layer, ...]:
    """Draw the noisy layers, with factorised Gaussian noise (Fortunato et al., 2018)."""
    sizes = [size for layer in weights.mean for size in layer.kernel.shape]
    normal = jax.random.normal(key, (sum(sizes),))
    # The barrier keeps XLA from drawing the noise again for every entry of the outer product.
    noise = lax.optimization_barrier(jnp.sign(normal) * jnp.sqrt(jnp.abs(normal)))
    parts = lax.split(noise, sizes)
    return tuple(
        Layer(mean.kernel + spread.kernel * jnp.outer(rows, columns), mean.bias + spread.bias * columns)
        for mean, spread, rows, columns in zip(
            weights.mean, weights.spread, parts[::2], parts[1::2], strict=True
        )
    )


def project(*, chances: Array, locations: Array, atoms: Array) -> Array:
    """Spread mass at `locations` over evenly spaced `atoms` (Bellemare et al., 2017, Eq. 7).

    `chances, locations: float[..., N] -> float[..., N]`.
    """
    position = (jnp.clip(locations, atoms[0], atoms[-1]) - atoms[0]) / (atoms[1] - atoms[0])
    nearness = jnp.maximum(1 - jnp.abs(position[..., None] - jnp.arange(len(atoms))), 0.0)
    return (chances[..., None] * nearness).sum(-2)


@struct.dataclass
class Rainbow:
    """Double, dueling, noisy, categorical, n-step DQN with prioritized replay.

    Settings that `DoubleDQN` also has mean the same here.

    Attributes:
        value_range: the span of the atoms. It should cover the discounted returns.
        noise: the noisy layers' initial spread, times `1 / sqrt(fan_in)`.
        priority_exponent: how strongly the loss shapes sampling.
        importance_exponent: how far the resulting bias is corrected.
        gradient_clip: the largest global norm of a gradient.
        hidden: a plain first layer, then noisy ones.
        network: your own Flax module in place of the first layer, giving `float[B, F]`.
        atoms: the number of atoms.
        n_step: the longest return. It stops before an action that the restriction forbids.
    """

    learning_rate: float = 1e-3
    gamma: float = 0.99
    epsilon_decay: float = 0.999
    unrestricted_epsilon_decay: float | None = None
    epsilon_floor: float = 0.0
    target_period: int = 100
    warmup: int = 500
    value_range: tuple[float, float] = (-100.0, 100.0)
    noise: float = 0.5
    priority_exponent: float = 0.2
    importance_exponent: float = 0.6
    gradient_clip: float = 10.0
    hidden: tuple[int, ...] = struct.field(pytree_node=False, default=(64, 64))
    network: nn.Module | None = struct.field(pytree_node=False, default=None)
    atoms: int = struct.field(pytree_node=False, default=51)
    n_step: int = struct.field(pytree_node=False, default=3)
    batch_size: int = struct.field(pytree_node=False, default=32)
    replay_size: int = struct.field(pytree_node=False, default=50_000)
    train_every: int = struct.field(pytree_node=False, default=32)
    updates: int = struct.field(pytree_node=False, default=8)

    def check(self) -> None:
        deep.check_settings(self)
        check_count("learner.atoms", self.atoms, 2)
        check_count("learner.n_step", self.n_step)
        check_count("The length of learner.hidden", len(self.hidden))
        check_number("learner.noise", self.noise, 0, 1e30)
        check_number("learner.priority_exponent", self.priority_exponent, 0, 1)
        check_number("learner.importance_exponent", self.importance_exponent, 0, 1)
        check_positive("learner.gradient_clip", self.gradient_clip)
        check_range("learner.value_range", self.value_range)

    def memory(self, shapes: Shapes) -> PrioritizedReplay:
        draws = (self.updates, self.batch_size)
        replay = Replay(shapes, self.replay_size, draws, self.warmup, self.gamma, self.n_step)
        return PrioritizedReplay(replay, self.priority_exponent, self.importance_exponent)

    @property
    def _torso(self) -> nn.Module:
        return Torso(self.hidden[0]) if self.network is None else self.network

    @property
    def support(self) -> Array:
        return jnp.linspace(self.value_range[0], self.value_range[1], self.atoms)

    def init(self, key: Array, shapes: Shapes, unrestricted: Array) -> NetworkState:
        torso_key, *keys = jax.random.split(key, len(self.hidden) + 1)
        features, variables = self._torso.init_with_output(torso_key, deep.example_batch(shapes.obs))
        if jnp.ndim(features) != 2:
            raise InputError(f"learner.network must give float[B, F], not shape {jnp.shape(features)}.")
        widths = [jnp.shape(features)[1], *self.hidden[1:], (shapes.num_actions + 1) * self.atoms]
        mean, spread = [], []
        for layer_key, rows, columns in zip(keys, widths[:-1], widths[1:], strict=True):
            bound = 1 / math.sqrt(rows)
            kernel = jax.random.uniform(layer_key, (rows, columns), minval=-bound, maxval=bound)
            mean.append(Layer(kernel, jnp.zeros(columns)))
            spread.append(jax.tree.map(lambda x, b=bound: jnp.full_like(x, self.noise * b), mean[-1]))
        weights = Weights(deep.parameters_of(variables), tuple(mean), tuple(spread))
        return deep.initial_state(weights, unrestricted)

    def logits(self, torso: Any, layers: tuple[Layer, ...], obs: Any) -> Array:
        """`float[B, A, atoms]`.

        The dueling mean runs over all actions, so no mask enters the network and a state with
        one allowed action has ordinary, finite gradients.
        """
        x: Any = self._torso.apply({"params": torso}, obs)
        for layer in layers[:-1]:
            x = nn.relu(x @ layer.kernel + layer.bias)
        heads = (x @ layers[-1].kernel + layers[-1].bias).reshape(len(x), -1, self.atoms)
        value, advantage = heads[:, :1], heads[:, 1:]
        return value + advantage - advantage.mean(1, keepdims=True)

    def _expected(self, logits: Array) -> Array:
        odds = jnp.exp(logits - logits.max(-1, keepdims=True))
        return (odds * self.support).sum(-1) / odds.sum(-1)

    def act(self, key: Array, state: NetworkState, obs: Any, allowed: Array) -> Choice:
        noise_key, key = jax.random.split(key)
        layers = perturb(noise_key, state.params)
        q = self._expected(self.logits(state.params.torso, layers, deep.batch_of_one(obs)))[0]
        return deep.epsilon_greedy(key, q, allowed, chance=deep.epsilon(self, state), gamma=self.gamma)

    def greedy(self, state: NetworkState, obs: Any, allowed: Array) -> Array:
        logits = self.logits(state.params.torso, state.params.mean, deep.batch_of_one(obs))
        return masked_argmax(self._expected(logits)[0], allowed)

    def update(self, key: Array, state: NetworkState, lesson: WeightedBatch) -> tuple[NetworkState, Report]:
        target_key, key = jax.random.split(key)
        support = self.support
        # The target network is fixed during a burst, so one large pass serves all of its batches.
        next_obs = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), lesson.batch.next_obs)
        valuers = self.logits(state.target.torso, perturb(target_key, state.target), next_obs)
        valuers = valuers.reshape(*lesson.batch.next_allowed.shape, self.atoms)

        def of_action(logits: Array, action: Array) -> Array:
            return pick(logits.swapaxes(1, 2), action[:, None])

        def step(state: NetworkState, inputs: Any) -> tuple[NetworkState, tuple[Array, Array]]:
            key, (batch, weights, _), valuer = inputs
            chooser = self._expected(self.logits(state.params.torso, state.params.mean, batch.next_obs))
            target = project(
                chances=jax.nn.softmax(of_action(valuer, masked_argmax(chooser, batch.next_allowed))),
                locations=batch.reward[:, None] + batch.discount[:, None] * support,
                atoms=support,
            )

            def loss(params: Weights) -> tuple[Array, tuple[Array, Array]]:
                logits = of_action(self.logits(params.torso, perturb(key, params), batch.obs), batch.action)
                losses = optax.softmax_cross_entropy(logits, target)
                return (weights * losses).mean(), (losses, target @ support)

            grads, seen = jax.grad(loss, has_aux=True)(state.params)
            shrink = jnp.minimum(1.0, self.gradient_clip / optax.tree.norm(grads))
            return deep.adam_step(state, optax.tree.scale(shrink, grads), self.learning_rate), seen

        state, (losses, q) = lax.scan(step, state, (jax.random.split(key, self.updates), lesson, valuers))
        report = Report(losses.mean(), q.mean(), Surprise(lesson.slots, losses))
        return deep.refresh_target(state, period=self.target_period, burst=self.updates), report
