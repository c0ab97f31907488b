"""Restricted Rainbow (Hessel et al., 2018), with the decaying epsilon that Mu et al. (2022) add."""

import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from chex import ArrayTree
from flax import struct
from jax import Array, lax

from csrl_jax.base import xla
from csrl_jax.base.errors import InputError, check_count, check_number, check_positive, check_range
from csrl_jax.base.masks import masked_argmax, pick
from csrl_jax.learners import network
from csrl_jax.learners.deep import common, optimizer
from csrl_jax.learners.deep.optimizer import NetworkState
from csrl_jax.learners.deep.prioritized import PrioritizedReplay, SampleLosses, WeightedBatch
from csrl_jax.learners.memory import Shapes
from csrl_jax.learners.network import Layer
from csrl_jax.learners.protocol import Choice, Learner, Report, Traits
from csrl_jax.learners.replay import Replay


class Weights(NamedTuple):
    """A plain torso, then noisy layers, each with a `mean` and a `spread`.

    The last layer holds the dueling heads side by side: the value's atoms, then each action's.
    """

    torso: Any
    mean: tuple[Layer, ...]
    spread: tuple[Layer, ...]


def draw_noise(key: Array, weights: Weights, draws: int) -> Array:
    """Factorised Gaussian noise (Fortunato et al., 2018): `float[draws, N]`.

    A draw holds the noise of the first noisy layer's inputs, then of its outputs, then the next layer's.
    """
    size = sum(sum(layer.kernel.shape[-2:]) for layer in weights.mean)
    normal = jax.random.normal(key, (draws, size), jnp.float32)
    return jnp.sign(normal) * jnp.sqrt(jnp.abs(normal))


def noisy_layers(weights: Weights, noise: Array) -> list[Layer]:
    """The layers under one draw of `noise`. A batch then needs one product for each, not two."""
    layers = []
    for mean, spread in zip(weights.mean, weights.spread, strict=True):
        inputs, outputs, noise = jnp.split(noise, [len(mean.kernel), sum(mean.kernel.shape)])
        kernel = mean.kernel + spread.kernel * inputs[:, None] * outputs
        layers.append(Layer(kernel, mean.bias + spread.bias * outputs))
    return layers


def project(*, chances: Array, locations: Array, atoms: Array) -> Array:
    """Spread mass at `locations` over evenly spaced `atoms` (Bellemare et al., 2017, Eq. 7).

    `chances, locations: float[..., N] -> float[..., N]`.
    """
    position = (jnp.clip(locations, atoms[0], atoms[-1]) - atoms[0]) / (atoms[1] - atoms[0])
    nearness = jnp.maximum(1 - jnp.abs(position[..., None] - jnp.arange(len(atoms), dtype=atoms.dtype)), 0.0)
    return (chances[..., None] * nearness).sum(-2)


def of_action(logits: Array, action: Array) -> Array:
    """`float[B, A, N], int[B] -> float[B, N]`."""
    return pick(logits.swapaxes(1, 2), action[:, None])


def _norm(tree: Weights) -> Array:
    """The global norm. Summing the columns first takes an accelerator half the kernels of a sum per leaf."""
    columns = [jnp.square(jnp.atleast_2d(x)).sum(-2).ravel() for x in jax.tree.leaves(tree)]
    return jnp.sqrt(jnp.concatenate(columns).sum())


@struct.dataclass
class Rainbow(Learner):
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
        precision: of the layers' products, except in your own `network`.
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
    moments: str = struct.field(pytree_node=False, default="float32")
    optimizer: optax.GradientTransformation | None = struct.field(pytree_node=False, default=None)

    @property
    def traits(self) -> Traits:
        return common.traits(self)

    def check(self) -> None:
        common.check_settings(self)
        check_count("learner.atoms", self.atoms, 2)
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
    def support(self) -> Array:
        """The atoms' values. `jnp.linspace` would cost an accelerator a kernel at each use."""
        (low, high), share = self.value_range, np.linspace(0, 1, self.atoms, dtype=np.float32)
        return jnp.asarray(low * (1 - share) + high * share, jnp.float32)

    def init(self, key: Array, shapes: Shapes, unrestricted: Array) -> NetworkState:
        torso_key, *keys = jax.random.split(key, len(self.hidden) + 1)
        if self.network is None:
            torso = network.initial_params(torso_key, common.width(shapes.obs), self.hidden[:1])
            width = self.hidden[0]
        else:
            features, variables = self.network.init_with_output(torso_key, common.example_batch(shapes.obs))
            if jnp.ndim(features) != 2:
                raise InputError(f"learner.network must give float[B, F], not shape {jnp.shape(features)}.")
            torso, width = common.parameters_of(variables), jnp.shape(features)[1]
        widths = [width, *self.hidden[1:], (shapes.num_actions + 1) * self.atoms]
        mean, spread = [], []
        for layer_key, rows, columns in zip(keys, widths[:-1], widths[1:], strict=True):
            bound = 1 / math.sqrt(rows)
            kernel = jax.random.uniform(layer_key, (rows, columns), jnp.float32, -bound, bound)
            mean.append(Layer(kernel, jnp.zeros(columns, jnp.float32)))
            spread.append(jax.tree.map(lambda x, b=bound: jnp.full_like(x, self.noise * b), mean[-1]))
        return optimizer.initial_state(self, Weights(torso, tuple(mean), tuple(spread)), unrestricted)

    def logits(self, weights: Weights, obs: ArrayTree, noise: Array | None = None) -> Array:
        """Each action's logits over the atoms, `float[B, A, N]`, under one draw of `noise` or none.

        The mean advantage runs over all actions, so no mask enters the network, and a state with
        one allowed action has ordinary gradients.
        """
        if self.network is None:
            x, layers = common.flatten(obs), network.layers_of(weights.torso)
        else:
            x, layers = jnp.asarray(self.network.apply({"params": weights.torso}, obs), jnp.float32), []
        layers += weights.mean if noise is None else noisy_layers(weights, noise)
        x = network.forward(layers, x, precision=self.precision)
        value, advantage = jnp.split(x.reshape(len(x), -1, self.atoms), [1], axis=1)
        return value + advantage - advantage.mean(1, keepdims=True)

    def values(self, weights: Weights, obs: ArrayTree, noise: Array | None = None) -> Array:
        """Every action's expected value: `float[B, A]`."""
        return (jax.nn.softmax(self.logits(weights, obs, noise)) * self.support).sum(-1)

    def _noisy_values(self, weights: Weights, obs: ArrayTree, noise: Array) -> Array:
        return self.values(weights, obs, noise)

    def _drawn_values(self, key: Array, state: NetworkState, obs: ArrayTree) -> Array:
        noise = draw_noise(jax.random.split(key)[0], state.params, 1)[0]
        return self._noisy_values(state.params, common.batch_of_one(obs), noise)[0]

    def act(self, key: Array, state: NetworkState, obs: ArrayTree, allowed: Array) -> Choice:
        q, chance = self._drawn_values(key, state, obs), common.epsilon(self, state)
        return common.epsilon_greedy(jax.random.split(key)[1], q, allowed, chance=chance, gamma=self.gamma)

    def probabilities(self, key: Array, state: NetworkState, obs: ArrayTree, allowed: Array) -> Array:
        """Given the draw of the layers' noise, which depends on nothing that was observed."""
        q = self._drawn_values(key, state, obs)
        return common.epsilon_greedy_probabilities(q, allowed, chance=common.epsilon(self, state))

    def greedy(self, state: NetworkState, obs: ArrayTree, allowed: Array) -> Array:
        return masked_argmax(self.values(state.params, common.batch_of_one(obs))[0], allowed)

    def _noise(self, key: Array, weights: Weights) -> tuple[Array, Array]:
        """A burst's noise: one draw for the target network, and one for each update."""
        target_key, key = jax.random.split(key)
        return draw_noise(target_key, weights, 1)[0], draw_noise(key, weights, self.updates)

    def update(self, key: Array, state: NetworkState, burst: WeightedBatch) -> tuple[NetworkState, Report]:
        return self.update_if(True, key, state, burst)

    def update_if(
        self, due: Array | bool, key: Array, state: NetworkState, burst: WeightedBatch
    ) -> tuple[NetworkState, Report]:
        support, (target_noise, noises) = self.support, self._noise(key, state.params)
        # The target network is fixed during a burst, so one large pass serves all of its batches.
        next_obs = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), burst.batch.next_obs)
        lagging_values = self.logits(state.target, next_obs, target_noise)

        def step(
            state: NetworkState, inputs: tuple[Array, WeightedBatch, Array]
        ) -> tuple[NetworkState, tuple[Array, Array]]:
            noise, (batch, weights, _), lagging = inputs
            best = masked_argmax(self.values(state.params, batch.next_obs), batch.next_allowed)
            target = project(
                chances=jax.nn.softmax(of_action(lagging, best)),
                locations=batch.reward[:, None] + batch.discount[:, None] * support,
                atoms=support,
            )

            # Or XLA merges the two passes' products, and copies activations to join and part them.
            params, target = xla.barrier((state.params, target))
            state = state._replace(params=params)

            def loss(params: Weights) -> tuple[Array, Array]:
                taken = of_action(self.logits(params, batch.obs, noise), batch.action)
                losses = optax.softmax_cross_entropy(taken, target)
                return (weights * losses).mean(), losses

            grads, losses = jax.grad(loss, has_aux=True)(state.params)
            grads = optax.tree.scale(jnp.minimum(1.0, self.gradient_clip / _norm(grads)), grads)
            seen = losses.astype(jnp.float32), (target * support).sum(-1).astype(jnp.float32)
            return optimizer.step(self, state, grads, due), seen

        lagging_values = lagging_values.reshape(self.updates, self.batch_size, -1, self.atoms)
        state, seen = lax.scan(step, state, (noises, burst, lagging_values))
        losses, q = seen
        report = Report(losses.mean(), q.mean(), SampleLosses(burst.slots, losses))
        return optimizer.refresh_target(state, period=self.target_period, burst=self.updates, due=due), report
