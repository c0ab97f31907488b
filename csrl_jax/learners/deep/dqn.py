"""Restricted Double DQN (van Hasselt et al., 2016; Mu et al., 2022)."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from chex import ArrayTree
from flax import struct
from jax import Array, lax

from csrl_jax.base import xla
from csrl_jax.base.errors import InputError, check_positive, check_range
from csrl_jax.base.masks import masked_argmax, pick
from csrl_jax.learners import network
from csrl_jax.learners.deep import common, optimizer
from csrl_jax.learners.deep.optimizer import NetworkState
from csrl_jax.learners.memory import Shapes
from csrl_jax.learners.protocol import Choice, Learner, Report, Traits
from csrl_jax.learners.replay import Batch, Replay


def masked_target(*, reward: Array, discount: Array, online: Array, lagging: Array, allowed: Array) -> Array:
    """The next state's value by `lagging`, at the allowed action that `online` ranks first."""
    return reward + discount * pick(lagging, masked_argmax(online, allowed))


@struct.dataclass
class DoubleDQN(Learner):
    """Double DQN whose actions and targets stay inside a restriction.

    Attributes:
        learning_rate: Adam's.
        gamma: the discount.
        epsilon_decay: epsilon starts at 1 and shrinks by this factor per step, once training starts.
        unrestricted_epsilon_decay: the factor for the learner under `U`, if it differs.
        epsilon_floor: epsilon's lowest value.
        target_period: updates between target copies, which happen at the end of a burst.
        warmup: a learner waits until it allows this many stored transitions.
        value_scale: the network's outputs are multiplied by this. Set it near a typical Q value.
        value_range: bounds that no true value exceeds, if known. The target network's values are
            clipped to them, which stops the blow-up that actions missing from shared data can cause.
        huber: errors above this many `value_scale`s count linearly. By default the loss is squared.
        hidden: the widths of the default network.
        network: your own Flax module, from a batch of observations to `float[B, A]`.
        batch_size: transitions per update.
        replay_size: transitions kept per seed, for all learners together.
        train_every: steps between bursts of updates.
        updates: updates per burst, for each active learner.
        double: false gives plain DQN.
        precision: of the default network's products: "float32", "tensorfloat32" or "bfloat16".
        n_step: the longest return. It stops before an action that the restriction forbids.
        moments: "bfloat16" keeps gradients and Adam's moments in half the bytes, for accelerators.
        optimizer: an optax optimiser, in place of Adam at `learning_rate`. It rules out the native kernel.
    """

    learning_rate: float = 1e-3
    gamma: float = 0.99
    epsilon_decay: float = 0.999
    unrestricted_epsilon_decay: float | None = None
    epsilon_floor: float = 0.01
    target_period: int = 32
    warmup: int = 200
    value_scale: float = 1.0
    value_range: tuple[float, float] | None = None
    huber: float | None = None
    hidden: tuple[int, ...] = struct.field(pytree_node=False, default=(64, 64))
    network: nn.Module | None = struct.field(pytree_node=False, default=None)
    batch_size: int = struct.field(pytree_node=False, default=32)
    replay_size: int = struct.field(pytree_node=False, default=20_000)
    train_every: int = struct.field(pytree_node=False, default=16)
    updates: int = struct.field(pytree_node=False, default=4)
    double: bool = struct.field(pytree_node=False, default=True)
    precision: str = struct.field(pytree_node=False, default="float32")
    n_step: int = struct.field(pytree_node=False, default=1)
    moments: str = struct.field(pytree_node=False, default="float32")
    optimizer: optax.GradientTransformation | None = struct.field(pytree_node=False, default=None)

    @property
    def traits(self) -> Traits:
        return common.traits(self)

    def check(self) -> None:
        common.check_settings(self)
        check_positive("learner.value_scale", self.value_scale)
        if self.huber is not None:
            check_positive("learner.huber", self.huber)
        if self.value_range is not None:
            check_range("learner.value_range", self.value_range)
        if self.network is not None and self.precision != "float32":
            raise InputError(
                "learner.precision applies only to the default network. "
                "Set `dtype` on the layers of learner.network instead."
            )

    def memory(self, shapes: Shapes) -> Replay:
        draws = (self.updates, self.batch_size)
        return Replay(shapes, self.replay_size, draws, self.warmup, self.gamma, self.n_step)

    def _outputs(self, params: Any, obs: ArrayTree) -> Array:
        if self.network is not None:
            return jnp.asarray(self.network.apply({"params": params}, obs))
        layers = network.layers_of(params)
        return network.forward(layers, common.flatten(obs), precision=self.precision, gradients=self.moments)

    def init(self, key: Array, shapes: Shapes, unrestricted: Array) -> NetworkState:
        if self.network is None:
            params = network.initial_params(key, common.width(shapes.obs), self.hidden, shapes.num_actions)
            return optimizer.initial_state(self, params, unrestricted)
        q, variables = self.network.init_with_output(key, common.example_batch(shapes.obs))
        if jnp.shape(q) != (1, shapes.num_actions):
            raise InputError(
                f"learner.network gave shape {jnp.shape(q)} for a batch of one observation; "
                f"it must give (1, {shapes.num_actions}), one value per action."
            )
        return optimizer.initial_state(self, common.parameters_of(variables), unrestricted)

    def values(self, state: NetworkState, obs: ArrayTree) -> Array:
        """`Q(obs, .)` in the reward's units: `float[A]`."""
        return self.value_scale * self._outputs(state.params, common.batch_of_one(obs))[0]

    def act(self, key: Array, state: NetworkState, obs: ArrayTree, allowed: Array) -> Choice:
        q = self.values(state, obs)
        return common.epsilon_greedy(key, q, allowed, chance=common.epsilon(self, state), gamma=self.gamma)

    def probabilities(self, key: Array, state: NetworkState, obs: ArrayTree, allowed: Array) -> Array:
        q = self.values(state, obs)
        return common.epsilon_greedy_probabilities(q, allowed, chance=common.epsilon(self, state))

    def greedy(self, state: NetworkState, obs: ArrayTree, allowed: Array) -> Array:
        return masked_argmax(self.values(state, obs), allowed)

    def _loss(self, q: Array, target: Array) -> Array:
        if self.huber is None:
            return optax.l2_loss(q, target)
        return optax.huber_loss(q, target, delta=self.huber)

    def update(self, key: Array, state: NetworkState, burst: Batch) -> tuple[NetworkState, Report]:
        return self.update_if(True, key, state, burst)

    def update_if(
        self, due: Array | bool, key: Array, state: NetworkState, burst: Batch
    ) -> tuple[NetworkState, Report]:
        # The target network is fixed during a burst, so one large pass serves all of its batches.
        next_obs = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), burst.next_obs)
        lagging_values = self._outputs(state.target, next_obs).reshape(burst.next_allowed.shape)
        if self.value_range is not None:
            lagging_values = jnp.clip(
                lagging_values, *(bound / self.value_scale for bound in self.value_range)
            )

        def step(state: NetworkState, inputs: tuple[Batch, Array]) -> tuple[NetworkState, Array]:
            # Without barriers XLA merges the passes' products, and copies activations to join and part them.
            batch, lagging = inputs
            after, lagging = xla.barrier((batch.next_obs, lagging))
            online = self._outputs(state.params, after) if self.double else lagging
            obs, online = xla.barrier((batch.obs, online))
            target = masked_target(
                reward=batch.reward / self.value_scale,
                discount=batch.discount,
                online=online,
                lagging=lagging,
                allowed=batch.next_allowed,
            )

            def loss(params: ArrayTree) -> tuple[Array, Array]:
                q = pick(self._outputs(params, obs), batch.action)
                return self._loss(q, target).mean(), q

            grads, q = jax.grad(loss, has_aux=True)(state.params)
            return optimizer.step(self, state, grads, due), jnp.stack([q, target]).astype(jnp.float32)

        state, seen = lax.scan(step, state, (burst, lagging_values))
        q, target = seen[:, 0], seen[:, 1]
        report = Report(self._loss(q, target).mean(), self.value_scale * q.mean())
        return optimizer.refresh_target(state, period=self.target_period, burst=self.updates, due=due), report
