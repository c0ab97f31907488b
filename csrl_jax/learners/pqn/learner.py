"""PQN (Gallici et al., 2024), with a head for each restriction."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from chex import ArrayTree
from flax import struct
from jax import Array, lax

from csrl_jax.base.control import select, take
from csrl_jax.base.errors import InputError, check_count, check_number, check_positive
from csrl_jax.base.masks import masked_argmax, pick, rank
from csrl_jax.learners import network
from csrl_jax.learners.auto.scales import ValueScale
from csrl_jax.learners.deep import common, optimizer
from csrl_jax.learners.deep.optimizer import NetworkState
from csrl_jax.learners.memory import Shapes
from csrl_jax.learners.network import Layer
from csrl_jax.learners.pqn.rollout import Rollout, Rollouts, at, lambda_returns, shuffled
from csrl_jax.learners.protocol import Choice, Report, SharedLearner, Traits

_STEPS_PER_EPISODE = 32
"""In a rollout, unless a sweep is given `parallel`."""
_SCALE_RATE, _LEAST_SPREAD = 0.1, 0.01
"""How far the value scale moves toward a rollout's targets, and its least spread in largest rewards."""


class PQNState(NamedTuple):
    """The last layer has A outputs for each restriction in turn. `values.spread` is 0 until it is known."""

    network: NetworkState
    values: ValueScale
    largest_reward: Array


class Actor(NamedTuple):
    """Head `k`, ready to act. The actions `favoured: bool[A]` gain `bonus`, in spreads of the values."""

    layers: tuple[Layer, ...]
    values: ValueScale
    updates: Array
    k: Array
    favoured: Array | bool
    bonus: Array


class Lesson(NamedTuple):
    """A rollout's `targets: float[R, K]` in the outputs' units, for the heads that each step `trains`.

    `batches: int[updates, batch_size]` are places in the rollout, and `rows: int[R]` those in `obs`.
    """

    obs: ArrayTree
    rows: Array
    batches: Array
    action: Array
    targets: Array
    trains: Array


@struct.dataclass
class PQN(SharedLearner):
    """Q(lambda) with no replay, for cheap simulators that play many episodes at once.

    One network, with LayerNorm before each ReLU, has a head for each restriction. A head learns from the
    steps that it allows, and its trace is cut where an action leaves its restriction.

    Attributes:
        gamma: the discount.
        learning_rate: Adam's.
        td_lambda: 0 gives one-step targets, and 1 the whole return that the rollout holds.
        epsilon_steps: epsilon falls in a line from 1 to `epsilon_floor` over this many steps of learning.
        epsilon_floor: epsilon's lowest value.
        value_scale: the network's outputs are multiplied by this. By default the scale follows the
            targets, so the units of rewards do not matter, and learning starts with the first reward.
        gradient_bound: each entry of a gradient is clipped to this size.
        hidden: the widths of the network.
        rollout: the steps between updates, of all episodes together. By default a sweep plays a
            thirty-second as many episodes side by side.
        batch_size: steps per update. It must divide `rollout`.
        epochs: passes over each rollout.
    """

    gamma: float = 0.99
    learning_rate: float = 5e-4
    td_lambda: float = 0.65
    epsilon_steps: int = 100_000
    epsilon_floor: float = 0.01
    value_scale: float | None = None
    gradient_bound: float | None = None
    hidden: tuple[int, ...] = struct.field(pytree_node=False, default=(64, 64))
    rollout: int = struct.field(pytree_node=False, default=4096)
    batch_size: int = struct.field(pytree_node=False, default=128)
    epochs: int = struct.field(pytree_node=False, default=2)

    @property
    def traits(self) -> Traits:
        parallel = max(self.rollout // _STEPS_PER_EPISODE, 1)
        return Traits(train_every=self.rollout, one_hot=True, parallel=parallel, backlog=self.rollout)

    @property
    def can_follow(self) -> bool:
        return True

    def check(self) -> None:
        common.check_network(self)
        check_count("The length of learner.hidden", len(self.hidden))
        for name in ("rollout", "batch_size", "epochs", "epsilon_steps"):
            check_count(f"learner.{name}", getattr(self, name))
        check_number("learner.rollout", self.rollout, 1, 2**24)
        check_number("learner.td_lambda", self.td_lambda, 0, 1)
        for name in ("value_scale", "gradient_bound"):
            if getattr(self, name) is not None:
                check_positive(f"learner.{name}", getattr(self, name))
        if self.rollout % self.batch_size:
            raise InputError(
                f"learner.batch_size ({self.batch_size}) must divide learner.rollout ({self.rollout})."
            )

    def memory(self, shapes: Shapes) -> Rollouts:
        return Rollouts(shapes, self.rollout)

    def init(self, key: Array, shapes: Shapes, unrestricted: Array) -> PQNState:
        params = network.initial_params(key, common.width(shapes.obs), self.hidden, shapes.num_actions)
        *torso, head = network.layers_of(params)
        layers = (
            *(x._replace(scale=jnp.ones_like(x.bias), shift=jnp.zeros_like(x.bias)) for x in torso),
            jax.tree.map(lambda x: jnp.tile(x, shapes.num_learners), head),
        )
        zeros, zero = jax.tree.map(jnp.zeros_like, layers), jnp.float32(0)
        values = ValueScale(zero, zero if self.value_scale is None else jnp.float32(self.value_scale))
        return PQNState(NetworkState(layers, None, zeros, zeros, jnp.int32(0), unrestricted), values, zero)

    def actor(self, states: PQNState, k: Array | int) -> Actor:
        trained, values, _ = jax.tree.map(lambda x: x[0], states)
        return Actor(trained.params, values, trained.updates, jnp.int32(k), jnp.bool(False), jnp.float32(0))

    def follow(self, actor: Actor, favoured: Array, bonus: Array) -> Actor:
        return actor._replace(favoured=favoured, bonus=bonus)

    def _outputs(self, layers: tuple[Layer, ...], obs: ArrayTree, rows: Array | None = None) -> Array:
        """`float[B, K * A]`, for a batch of observations or for some `rows` of it."""
        return network.forward(layers, common.flatten(obs if rows is None else at(obs, rows)))

    def _consider(self, actor: Actor, obs: ArrayTree, allowed: Array) -> tuple[Array, Array]:
        """The head's outputs, and its best action once the bonus is added."""
        q = take(self._outputs(actor.layers, common.batch_of_one(obs)).reshape(-1, len(allowed)), actor.k)
        return q, masked_argmax(q + actor.bonus * actor.favoured, allowed)

    def _exploration(self, actor: Actor, allowed: Array) -> tuple[Array, Array]:
        """The part of epsilon above its floor, and the actions to which that part keeps."""
        steps = actor.updates.astype(jnp.float32) * (self.batch_size / self.epochs)
        early = (1 - self.epsilon_floor) * jnp.maximum(1 - steps / self.epsilon_steps, 0)
        favoured = actor.favoured & allowed
        return early, jnp.where(favoured.any(), favoured, allowed)

    def greedy(self, state: Actor, obs: ArrayTree, allowed: Array) -> Array:
        return self._consider(state, obs, allowed)[1]

    def probabilities(self, key: Array, state: Actor, obs: ArrayTree, allowed: Array) -> Array:
        (early, near), floor = self._exploration(state, allowed), self.epsilon_floor
        best = jnp.arange(len(allowed)) == self.greedy(state, obs, allowed)
        explored = early * near / near.sum() + floor * allowed / allowed.sum()
        return jnp.maximum(1 - early - floor, 0) * best + explored

    def act(self, key: Array, state: Actor, obs: ArrayTree, allowed: Array) -> Choice:
        (q, best), (early, near) = self._consider(state, obs, allowed), self._exploration(state, allowed)
        # One draw serves twice: its size says whether to explore, and its remainder with which action.
        bits, actions = jax.random.bits(key, dtype=jnp.uint32), jnp.arange(len(q), dtype=jnp.int32)
        chance = (bits >> 8) * jnp.float32(2**-24)
        usual = jnp.where(chance < early + self.epsilon_floor, allowed, actions == best)
        among = jnp.where(chance < early, near, usual)
        place = (bits % among.sum(dtype=jnp.uint32)).astype(jnp.int32)
        action = jnp.sum(actions, where=among & (rank(among) == place), dtype=jnp.int32)
        values = state.values.centre + state.values.spread * q
        return Choice(action, pick(values, action), self.gamma * pick(values, best))

    def update(self, key: Array, state: PQNState, rollout: Rollout) -> tuple[PQNState, Report]:
        return self.update_if(True, key, state, rollout)

    def update_if(
        self, due: Array | bool, key: Array, state: PQNState, rollout: Rollout
    ) -> tuple[PQNState, Report]:
        steps, (centre, spread) = rollout.steps, state.values
        values = centre + spread * self._look_ahead(state.network, rollout).reshape(steps.next_allowed.shape)
        targets = lambda_returns(steps, values, gamma=self.gamma, td_lambda=self.td_lambda)
        trains = steps.shared & rollout.due
        if self.value_scale is None:
            largest = jnp.maximum(state.largest_reward, jnp.abs(steps.reward).max())
            state = _rescaled(state, targets, trains, largest, due)

        centre, spread = state.values
        batches = shuffled(key, self.epochs, self.rollout // self.batch_size, self.batch_size)
        goals = (targets - centre) / jnp.where(spread > 0, spread, 1)
        lesson = Lesson(rollout.table, steps.obs, batches, steps.action, goals, trains)
        trained, losses = self._fit(due & (spread > 0), state.network, lesson)
        counts = jnp.maximum(trains.sum(0), 1)
        report = Report(losses / (self.epochs * counts), jnp.sum(targets / counts, 0, where=trains))
        return state._replace(network=trained), report

    def _look_ahead(self, state: NetworkState, rollout: Rollout) -> Array:
        """The outputs at each step's next observation."""
        return self._outputs(state.params, rollout.table, rollout.steps.next_obs)

    def _fit(self, due: Array, state: NetworkState, lesson: Lesson) -> tuple[NetworkState, Array]:
        """An update for each batch if `due`. Also gives the sum of each head's losses."""

        def step(state: NetworkState, batch: Array) -> tuple[NetworkState, Array]:
            rows, action, targets, trains = at((lesson.rows, *lesson[3:]), batch)

            def loss(layers: tuple[Layer, ...]) -> tuple[Array, Array]:
                q = self._outputs(layers, lesson.obs, rows).reshape(*targets.shape, -1)
                losses = jnp.where(trains, pick(q, action[:, None]) - targets, 0.0) ** 2 / 2
                return losses.sum() / len(batch), losses.sum(0)

            grads, losses = jax.grad(loss, has_aux=True)(state.params)
            if (bound := self.gradient_bound) is not None:
                grads = jax.tree.map(lambda x: jnp.clip(x, -bound, bound), grads)
            return optimizer.adam_step(state, grads, self.learning_rate, due), losses

        state, losses = lax.scan(step, state, lesson.batches)
        return state, jnp.where(due, losses.sum(0), 0.0)


def _rescaled(state: PQNState, targets: Array, trains: Array, largest: Array, due: Array | bool) -> PQNState:
    """The same values, in a scale that has moved toward the `targets` (van Hasselt et al., 2016)."""
    old, known = state.values, state.values.spread > 0
    unit = jnp.maximum(old.spread, _LEAST_SPREAD * largest)
    offsets, count = (targets - old.centre) / jnp.where(unit > 0, unit, 1), jnp.maximum(trains.sum(), 1)
    mean, square = (jnp.sum(x, where=trains) / count for x in (offsets, offsets**2))
    rate = jnp.where(known, _SCALE_RATE, 1.0)
    new = ValueScale(old.centre, unit).following(mean=mean, square=square, rate=rate)
    new = new._replace(spread=jnp.maximum(new.spread, _LEAST_SPREAD * largest))
    factor = jnp.where(due & known, old.spread / new.spread, 1.0)
    shift = jnp.where(due & known, (old.centre - new.centre) / new.spread, 0.0)
    *torso, head = state.network.params
    layers = (*torso, Layer(factor * head.kernel, factor * head.bias + shift))
    scales = select(jnp.asarray(due), (new, largest), state[1:])
    return PQNState(state.network._replace(params=layers), *scales)
