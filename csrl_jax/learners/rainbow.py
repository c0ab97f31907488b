"""Restricted Rainbow (Hessel et al., 2018), with the decaying epsilon that Mu et al. (2022) add."""

import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array, lax

from csrl_jax.errors import InputError, check_count, check_number, check_positive, check_range
from csrl_jax.experience import Shapes
from csrl_jax.learners import deep
from csrl_jax.learners.deep import NetworkState
from csrl_jax.learners.protocol import Choice, Report
from csrl_jax.masks import masked_argmax
from csrl_jax.prioritized import PrioritizedReplay, Surprise, WeightedBatch
from csrl_jax.replay import Replay


class Layer(NamedTuple):
    kernel: Array
    bias: Array


class Noise(NamedTuple):
    inputs: Array
    outputs: Array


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


def draw_noise(key: Array, weights: Weights, draws: int) -> list[Noise]:
    """Factorised Gaussian noise (Fortunato et al., 2018): for each layer, that of its inputs and outputs."""
    sizes = [size for layer in weights.mean for size in layer.kernel.shape]
    normal = jax.random.normal(key, (draws, sum(sizes)))
    parts = lax.split(jnp.sign(normal) * jnp.sqrt(jnp.abs(normal)), sizes, axis=1)
    return [Noise(*pair) for pair in zip(parts[::2], parts[1::2], strict=True)]


def perturb(mean: Layer, spread: Layer, noise: Noise) -> Layer:
    """A noisy layer under one draw."""
    # A row of zeros keeps the outer product a matrix product, which a CPU does ten times as fast.
    rows, columns = (jnp.pad(part.reshape(1, -1), ((0, 1), (0, 0))) for part in noise)
    return Layer(mean.kernel + spread.kernel * (rows.T @ columns), mean.bias + spread.bias * columns[0])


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

    def heads(self, weights: Weights, obs: Any, noise: list[Noise] | None = None) -> Array:
        """The dueling heads side by side, `float[B, (1 + A) * atoms]`."""
        x: Any = self._torso.apply({"params": weights.torso}, obs)
        for i, (mean, spread) in enumerate(zip(weights.mean, weights.spread, strict=True)):
            layer = mean if noise is None else perturb(mean, spread, noise[i])
            y = x @ layer.kernel + layer.bias
            x = y if i == len(weights.mean) - 1 else nn.relu(y)
        return x

    def logits(self, heads: Array, action: Array) -> Array:
        """`value + advantage[action] - mean advantage`: `float[B, atoms]`. Action -1 leaves out its term.

        The mean runs over all actions, so no mask enters the network, and a state with one allowed
        action has ordinary gradients. The sum is a matrix product, which a CPU does far faster.
        """
        head, atom = np.divmod(np.arange(heads.shape[-1]), self.atoms)
        shared = np.where(head == 0, 1.0, -1 / head.max()).astype(np.float32)
        mixed = heads * (shared + ((head - 1 == action[:, None]) & (head > 0)))
        return jnp.matmul(mixed, np.eye(self.atoms, dtype=np.float32)[atom], precision="highest")

    def expected(self, heads: Array) -> Array:
        """Every action's expected value: `float[B, A]`."""
        advantages = heads[:, self.atoms :].reshape(len(heads), -1, self.atoms)
        logits = advantages + self.logits(heads, jnp.full(len(heads), -1))[:, None]
        odds = jnp.exp(logits - logits.max(-1, keepdims=True))
        sums = jnp.matmul(odds, jnp.stack([self.support, jnp.ones(self.atoms)], 1), precision="highest")
        return sums[..., 0] / sums[..., 1]

    def act(self, key: Array, state: NetworkState, obs: Any, allowed: Array) -> Choice:
        noise_key, key = jax.random.split(key)
        heads = self.heads(state.params, deep.batch_of_one(obs), draw_noise(noise_key, state.params, 1))
        chance = deep.epsilon(self, state)
        return deep.epsilon_greedy(key, self.expected(heads)[0], allowed, chance=chance, gamma=self.gamma)

    def greedy(self, state: NetworkState, obs: Any, allowed: Array) -> Array:
        return masked_argmax(self.expected(self.heads(state.params, deep.batch_of_one(obs)))[0], allowed)

    def update(self, key: Array, state: NetworkState, lesson: WeightedBatch) -> tuple[NetworkState, Report]:
        target_key, key = jax.random.split(key)
        support = self.support
        # The target network is fixed during a burst, so one large pass serves all of its batches.
        next_obs = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), lesson.batch.next_obs)
        valuers = self.heads(state.target, next_obs, draw_noise(target_key, state.target, 1))

        def step(state: NetworkState, inputs: Any) -> tuple[NetworkState, Any]:
            noise, (batch, weights, _), valuer = inputs
            best = masked_argmax(self.expected(self.heads(state.params, batch.next_obs)), batch.next_allowed)
            target = project(
                chances=jax.nn.softmax(self.logits(valuer, best)),
                locations=batch.reward[:, None] + batch.discount[:, None] * support,
                atoms=support,
            )

            def loss(params: Weights) -> tuple[Array, tuple[Array, Array]]:
                logits = self.logits(self.heads(params, batch.obs, noise), batch.action)
                losses = optax.softmax_cross_entropy(logits, target)
                return (weights * losses).mean(), (losses, target @ support)

            grads, seen = jax.grad(loss, has_aux=True)(state.params)
            norm = jnp.sqrt(sum(jnp.vdot(leaf, leaf) for leaf in jax.tree.leaves(grads)))
            grads = optax.tree.scale(jnp.minimum(1.0, self.gradient_clip / norm), grads)
            return deep.adam_step(state, grads, self.learning_rate), seen

        noise = draw_noise(key, state.params, self.updates)
        valuers = valuers.reshape(self.updates, self.batch_size, -1)
        state, (losses, q) = lax.scan(step, state, (noise, lesson, valuers))
        report = Report(losses.mean(), q.mean(), Surprise(lesson.slots, losses))
        return deep.refresh_target(state, period=self.target_period, burst=self.updates), report
