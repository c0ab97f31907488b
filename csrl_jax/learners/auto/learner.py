"""Double DQN for all restrictions at once, which finds the scales of its inputs and values itself."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from chex import ArrayTree
from flax import struct
from jax import Array, lax

from csrl_jax.base.control import select, take
from csrl_jax.base.errors import check_count, check_number
from csrl_jax.base.masks import masked_argmax, pick, unpack
from csrl_jax.learners.auto import heads
from csrl_jax.learners.auto.heads import Weights
from csrl_jax.learners.auto.scales import Moments, Standardiser, ValueScale
from csrl_jax.learners.deep import common, optimizer
from csrl_jax.learners.deep.optimizer import NetworkState
from csrl_jax.learners.memory import Shapes
from csrl_jax.learners.protocol import Choice, Report, SharedLearner, Traits
from csrl_jax.learners.replay import SharedBatch, SharedReplay
from csrl_jax.selection.randomised import MOST_BONUS

_SCALE_RATE = 0.01
"""How far the value scale moves toward a burst's targets, once it has seen a hundred."""


class AutoState(NamedTuple):
    network: NetworkState
    inputs: Standardiser
    values: ValueScale


class Actor(NamedTuple):
    """One head, ready to act.

    Attributes:
        k: its restriction.
        favoured: `bool[A]`, the actions of the rule that leads it, if any does.
        bonus: what a favoured action gains, in spreads of the values.
    """

    weights: Weights
    inputs: Standardiser
    values: ValueScale
    updates: Array
    k: Array
    favoured: Array
    bonus: Array


def _anchored(q: Array, safe: Array, bonus: Array, allowed: Array) -> tuple[Array, Array]:
    """The greedy action, and the chances if an action is drawn by the weights `safe` and given the bonus.

    The values of actions that a log lacks can be anything, so the first bonus must outweigh them all.
    """
    bonus /= jnp.maximum(1 - bonus / MOST_BONUS, 1e-3)
    top, usual = masked_argmax(q, allowed), 2 * safe >= safe.max()
    kept = jnp.where(q + bonus < pick(q, top), 0.0, safe / jnp.maximum(safe.sum(), 1e-30))
    chances = kept + (1 - kept.sum()) * (jnp.arange(len(q)) == top)
    return masked_argmax(q - bonus * ~usual, allowed), chances


@struct.dataclass
class AutoDQN(SharedLearner):
    """The learner of the method `"auto"`. Set `gamma`: the other defaults serve every task.

    One network has a head for each restriction. A head learns, by Double DQN inside its restriction, from
    the transitions that it allows. Inputs are standardised by running moments, and values by PopArt, so the
    units of observations and rewards do not matter. Settings that `DoubleDQN` also has mean the same.

    Attributes:
        gamma: the discount.
        anchor: set by a warm start. From an observation to weights on the safe actions, `float[K, A]`.
        logged: set by a warm start. The first this many transitions keep a share of every batch.
    """

    gamma: float = 0.99
    learning_rate: float = 7e-4
    epsilon_decay: float = 0.999
    epsilon_floor: float = 0.01
    target_period: int = 24
    warmup: int = 100
    hidden: tuple[int, ...] = struct.field(pytree_node=False, default=(128, 128))
    n_step: int = struct.field(pytree_node=False, default=3)
    batch_size: int = struct.field(pytree_node=False, default=32)
    replay_size: int = struct.field(pytree_node=False, default=100_000)
    train_every: int = struct.field(pytree_node=False, default=16)
    updates: int = struct.field(pytree_node=False, default=8)
    anchor: Callable[[ArrayTree], Array] | None = struct.field(pytree_node=False, default=None)
    logged: int = struct.field(pytree_node=False, default=0)

    @property
    def traits(self) -> Traits:
        return Traits(train_every=self.train_every, one_hot=True)

    @property
    def can_follow(self) -> bool:
        return self.anchor is None

    def check(self) -> None:
        common.check_training(self)
        check_count("The length of learner.hidden", len(self.hidden))
        check_number("learner.logged", self.logged, 0, 2**29)

    def memory(self, shapes: Shapes) -> SharedReplay:
        draws = (self.updates, self.batch_size)
        return SharedReplay(
            shapes, self.replay_size, draws, self.warmup, self.gamma, self.n_step, self.logged
        )

    def init(self, key: Array, shapes: Shapes, unrestricted: Array) -> AutoState:
        inputs, zero = common.width(shapes.obs), jnp.float32(0)
        weights = heads.initial_weights(key, (inputs, *self.hidden), shapes.num_learners, shapes.num_actions)
        zeros = jax.tree.map(jnp.zeros_like, weights)
        trained = NetworkState(weights, weights, zeros, zeros, jnp.int32(0), unrestricted)
        return AutoState(trained, Moments.none(inputs).standardiser(), ValueScale(zero, zero))

    def actor(self, states: AutoState, k: Array | int) -> Actor:
        trained, inputs, values = jax.tree.map(lambda x: x[0], states)
        torso, rows, offset = trained.params
        nothing, k = jnp.zeros(rows.shape[1] - 1, bool), jnp.int32(k)
        return Actor(
            Weights(torso, *take((rows, offset), k)),
            inputs,
            values,
            trained.updates,
            k,
            nothing,
            jnp.float32(0),
        )

    def follow(self, actor: Actor, favoured: Array, bonus: Array) -> Actor:
        return actor._replace(favoured=favoured, bonus=bonus)

    def _outputs(self, weights: Weights, x: Array) -> Array:
        return heads.outputs(weights, x)

    def _consider(self, actor: Actor, obs: ArrayTree, allowed: Array) -> tuple[Array, Array, Array]:
        """The head's outputs, its best action once the bonus is added, and each action's chance.

        Epsilon's floor explores all allowed actions. Its decaying part keeps to the favoured ones.
        """
        q = self._outputs(actor.weights, actor.inputs(common.flatten(common.batch_of_one(obs))))[0]
        if self.anchor is None:
            best, favoured = (
                masked_argmax(q + actor.bonus * actor.favoured, allowed),
                actor.favoured & allowed,
            )
            choice = jnp.arange(len(allowed)) == best
        else:
            favoured = jnp.where(allowed, self.anchor(obs)[actor.k], 0.0)
            best, choice = _anchored(q, favoured, actor.bonus, allowed)
        steps = actor.updates.astype(jnp.float32) * (self.train_every / self.updates)
        early = jnp.maximum(self.epsilon_decay**steps - self.epsilon_floor, 0)
        near = jnp.where(favoured.any(), favoured, allowed)
        greedy = (1 - early - self.epsilon_floor) * choice
        explored = early * near / near.sum() + self.epsilon_floor * allowed / allowed.sum()
        return q, best, jnp.maximum(greedy, 0) + explored

    def greedy(self, state: Actor, obs: ArrayTree, allowed: Array) -> Array:
        return self._consider(state, obs, allowed)[1]

    def probabilities(self, key: Array, state: Actor, obs: ArrayTree, allowed: Array) -> Array:
        return self._consider(state, obs, allowed)[2]

    def act(self, key: Array, state: Actor, obs: ArrayTree, allowed: Array) -> Choice:
        q, best, chances = self._consider(state, obs, allowed)
        waits = -jnp.log1p(-jax.random.uniform(key, q.shape, jnp.float32))  # the first of these clocks wins
        action = masked_argmax(chances / (waits + 1e-30), allowed)
        values = state.values.centre + state.values.spread * q
        return Choice(action, pick(values, action), self.gamma * pick(values, best))

    def update(self, key: Array, state: AutoState, burst: SharedBatch) -> tuple[AutoState, Report]:
        return self.update_if(True, key, state, burst)

    def update_if(
        self, due: Array | bool, key: Array, state: AutoState, burst: SharedBatch
    ) -> tuple[AutoState, Report]:
        first = ValueScale(jnp.float32(0), burst.largest_reward)
        old = select(state.values.spread > 0, state.values, first)
        reward = (burst.reward - (1 - burst.discount) * old.centre) / old.spread
        trained, sums = self._train(due, state.network, burst._replace(reward=reward))

        counts, losses, targets, squares = sums.T
        count, bursts = jnp.maximum(counts.sum(), 1), trained.updates / self.updates
        rate = jnp.where(counts.any(), jnp.maximum(_SCALE_RATE, 1 / (1 + bursts)), 0.0)
        new = old.following(mean=targets.sum() / count, square=squares.sum() / count, rate=rate)
        factor = jnp.where(due, old.spread / new.spread, 1.0)
        shift = jnp.where(due, (old.centre - new.centre) / new.spread, 0.0)

        def rescaled(weights: Weights) -> Weights:
            """The same values, in the new scale."""
            return Weights(weights.torso, factor * weights.rows, factor * weights.offset + shift)

        trained = trained._replace(params=rescaled(trained.params), target=rescaled(trained.target))
        q = jnp.where(counts > 0, old.centre + old.spread * targets / jnp.maximum(counts, 1), 0.0)
        scales = select(jnp.asarray(due), (burst.inputs, new), state[1:])
        return AutoState(trained, *scales), Report(losses / jnp.maximum(counts, 1), q)

    def _train(
        self, due: Array | bool, state: NetworkState, burst: SharedBatch
    ) -> tuple[NetworkState, Array]:
        """A burst of updates, on rewards in the outputs' units.

        Also gives `float[K, 4]`: each head's examples, and the sums of their losses, targets and squares.
        """
        actions = state.params.rows.shape[1] - 1

        def step(state: NetworkState, batch: tuple[Array, ...]) -> tuple[NetworkState, Array]:
            obs, next_obs, action, reward, discount, trains, next_allowed = batch
            best = masked_argmax(heads.outputs(state.params, next_obs), unpack(next_allowed, actions))
            target = reward[:, None] + discount[:, None] * pick(heads.outputs(state.target, next_obs), best)

            def loss(params: Weights) -> tuple[Array, Array]:
                errors = jnp.where(trains, pick(heads.outputs(params, obs), action[:, None]) - target, 0.0)
                return (errors**2).sum() / (2 * len(obs)), errors**2 / 2

            grads, losses = jax.grad(loss, has_aux=True)(state.params)
            terms = jnp.stack([jnp.ones_like(target), losses, target, target**2], axis=-1)
            sums = jnp.where(trains[..., None], terms, 0.0).sum(0)
            return optimizer.adam_step(state, grads, self.learning_rate, due), sums

        state, sums = lax.scan(step, state, burst[:7])
        return optimizer.refresh_target(
            state, period=self.target_period, burst=self.updates, due=due
        ), sums.sum(0)
