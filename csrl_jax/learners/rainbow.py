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
from csrl_jax.learners.products import dense, product, transposed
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
    precision: str

    @nn.compact
    def __call__(self, obs: Any) -> Array:
        return nn.relu(dense(self.width, self.precision)(deep.flatten(obs)))


def draw_noise(key: Array, weights: Weights, draws: int) -> list[Noise]:
    """Factorised Gaussian noise (Fortunato et al., 2018): for each layer, that of its inputs and outputs."""
    sizes = [size for layer in weights.mean for size in layer.kernel.shape]
    normal = jax.random.normal(key, (draws, sum(sizes)))
    # The signed root, as a quotient: XLA keeps that, and would work out a product again at each use.
    parts = lax.split(normal / (jnp.sqrt(jnp.abs(normal)) + 1e-30), sizes, axis=1)
    return [Noise(*pair) for pair in zip(parts[::2], parts[1::2], strict=True)]


def perturb(mean: Layer, spread: Layer, noise: Noise) -> Layer:
    """A noisy layer under one draw."""
    # A row of zeros keeps the outer product a matrix product, which a CPU does ten times as fast.
    # The bias takes its noise from there too, or XLA would work it out again for each row of a batch.
    rows = jnp.pad(jnp.append(noise.inputs, 1.0)[:, None], ((0, 0), (0, 1)))
    outer = rows @ jnp.pad(noise.outputs.reshape(1, -1), ((0, 1), (0, 0)))
    return Layer(mean.kernel + spread.kernel * outer[:-1], mean.bias + spread.bias * outer[-1])


def project(*, chances: Array, locations: Array, atoms: Array) -> Array:
    """Spread mass at `locations` over evenly spaced `atoms` (Bellemare et al., 2017, Eq. 7).

    `chances, locations: float[..., N] -> float[..., N]`.
    """
    position = (jnp.clip(locations, atoms[0], atoms[-1]) - atoms[0]) / (atoms[1] - atoms[0])
    nearness = jnp.maximum(1 - jnp.abs(position[..., None] - jnp.arange(len(atoms))), 0.0)
    return (chances[..., None] * nearness).sum(-2)


def logits(heads: Array, action: Array) -> Array:
    """`value + advantage[action] - mean advantage`: `float[1 + A, N, B], int[B] -> float[N, B]`.

    Action -1 leaves out its term. The mean runs over all actions, so no mask enters the network,
    and a state with one allowed action has ordinary gradients.
    """
    head = np.arange(len(heads))[:, None, None]
    # XLA keeps a root's result. It would work out a bare comparison, and `action` with it, once per atom.
    taken = jnp.sqrt((head - 1 == action).astype(jnp.float32))
    return (jnp.where(head == 0, 1.0, taken - 1 / (len(heads) - 1)) * heads).sum(0)


def global_norm(tree: Any) -> Array:
    """`optax.tree.norm`, with matrices summed by a product, which a CPU does far faster."""
    squares = [leaf * leaf for leaf in jax.tree.leaves(tree)]
    parts = [jnp.ones(len(x), x.dtype) @ x if x.ndim == 2 else x.ravel() for x in squares]
    return jnp.sqrt(jnp.concatenate(parts).sum())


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
        precision: "bfloat16" rounds the operands of the layers' products, except in your own `network`.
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
    precision: str = struct.field(pytree_node=False, default="float32")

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
        return Torso(self.hidden[0], self.precision) if self.network is None else self.network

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
        """The value's atoms, then each action's: `float[1 + A, N, B]`.

        The batch comes last, so that a CPU can vectorise the sums over the other two axes.
        """
        x: Any = self._torso.apply({"params": weights.torso}, obs)
        for i, (mean, spread) in enumerate(zip(weights.mean, weights.spread, strict=True)):
            x = nn.relu(x) if i else x.astype(jnp.float32)
            x = self._noisy(x, mean, spread, None if noise is None else noise[i])
        return (transposed(x) if len(x) > 1 else x).reshape(-1, self.atoms, len(x))

    def _noisy(self, x: Array, mean: Layer, spread: Layer, noise: Noise | None) -> Array:
        def through(x: Array, layer: Layer) -> Array:
            return product(x, layer.kernel, self.precision) + layer.bias

        if noise is None:
            return through(x, mean)
        if len(x) == 1:  # for one row, a second product costs less than a perturbed kernel
            return through(x, mean) + through(x * noise.inputs, spread) * noise.outputs
        return through(x, perturb(mean, spread, noise))

    def expected(self, heads: Array) -> Array:
        """Every action's expected value: `float[B, A]`."""
        scores = heads[1:] + logits(heads, jnp.int32(-1))
        odds = jnp.exp(scores - scores.max(1, keepdims=True))
        return ((odds * self.support[:, None]).sum(1) / odds.sum(1)).T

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
                chances=jax.nn.softmax(logits(valuer, best), axis=0).T,
                locations=batch.reward[:, None] + batch.discount[:, None] * support,
                atoms=support,
            )

            def loss(params: Weights) -> tuple[Array, tuple[Array, Array]]:
                taken = logits(self.heads(params, batch.obs, noise), batch.action)
                losses = -(target.T * jax.nn.log_softmax(taken, axis=0)).sum(0)
                return (weights * losses).mean(), (losses, target @ support)

            grads, seen = jax.grad(loss, has_aux=True)(state.params)
            grads = optax.tree.scale(jnp.minimum(1.0, self.gradient_clip / global_norm(grads)), grads)
            return deep.adam_step(state, grads, self.learning_rate), seen

        noise = draw_noise(key, state.params, self.updates)
        valuers = jnp.moveaxis(valuers.reshape(-1, self.atoms, self.updates, self.batch_size), 2, 0)
        state, (losses, q) = lax.scan(step, state, (noise, lesson, valuers))
        report = Report(losses.mean(), q.mean(), Surprise(lesson.slots, losses))
        return deep.refresh_target(state, period=self.target_period, burst=self.updates), report
