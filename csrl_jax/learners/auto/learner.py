"""A Bayesian linear model and a network for all restrictions at once, each trusted as far as it predicts."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from chex import ArrayTree
from flax import struct
from jax import Array, lax

from csrl_jax.base.control import first, like, select, take
from csrl_jax.base.errors import check_count, check_number
from csrl_jax.base.masks import masked_argmax, pick, unpack, weighted_choice
from csrl_jax.learners.auto import chances, heads
from csrl_jax.learners.auto.heads import Weights
from csrl_jax.learners.auto.linear import Linear, leanings
from csrl_jax.learners.auto.replay import SharedBatch, SharedReplay
from csrl_jax.learners.auto.scales import Moments, Standardiser, ValueScale
from csrl_jax.learners.auto.trust import Head, Posterior
from csrl_jax.learners.deep import common, optimizer
from csrl_jax.learners.deep.optimizer import NetworkState
from csrl_jax.learners.memory import Shapes
from csrl_jax.learners.protocol import Choice, Report, SharedLearner, Traits

_SCALE_RATE = 0.01
"""How far the value scale moves toward a burst's targets, once it has seen a hundred."""
_REST = 4
"""A network that is not needed makes one in this many of its updates."""
_WARM_FLOOR = 0.1
"""The share of `epsilon_floor` that is left after a log."""


class AutoState(NamedTuple):
    network: NetworkState
    inputs: Standardiser
    values: ValueScale
    posterior: Posterior


class Actor(NamedTuple):
    """One restriction, ready to act.

    Attributes:
        k: its number.
        masks: `bool[R, A]`, of the rules that are evidence.
        favoured: `bool[A]`, the actions of the rule that leads it, if any does.
        bonus: what a favoured action gains, in spreads of the values.
    """

    head: Head
    linear: Linear
    trust: Array
    updates: Array
    k: Array
    masks: Array
    favoured: Array
    bonus: Array


def _head(state: AutoState, k: Array) -> Head:
    torso, *last = state.network.params
    return Head(Weights(torso, *take(last, k)), state.inputs, state.values)


@struct.dataclass
class AutoDQN(SharedLearner):
    """The learner of the method `"auto"`. Set `gamma`: the other defaults serve every task.

    A Bayesian linear model is fitted by value iteration, with the rules' masks among its features.
    Actions are drawn from its posterior. One network, with a head for each restriction, learns by Double DQN,
    and takes over as far as it predicts new transitions better. The units of observations and rewards do not
    matter. Settings that `DoubleDQN` also has mean the same, and apply to the network.

    Attributes:
        gamma: the discount.
        anchor: set by a warm start. From an observation to weights on the safe actions, `float[K, A]`, and on
            those of current practice, `float[A]`.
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
    anchor: Callable[[ArrayTree], tuple[Array, Array]] | None = struct.field(pytree_node=False, default=None)
    logged: int = struct.field(pytree_node=False, default=0)

    @property
    def traits(self) -> Traits:
        return Traits(train_every=self.train_every, one_hot=True)

    @property
    def consults(self) -> bool:
        return True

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
        scales = Moments.none(inputs).standardiser(), ValueScale(zero, zero)
        rival = Head(Weights(weights.torso, *first(weights[1:])), *scales)
        posterior = Posterior.blank(
            jax.random.fold_in(key, len(self.hidden)), rival, len(shapes.evidence), self.logged > 0
        )
        return AutoState(trained, *scales, posterior)

    def actor(self, states: AutoState, k: Array | int) -> Actor:
        state, k = first(states), jnp.int32(k)
        linear, trust = state.posterior.fit.linear, state.posterior.trust
        masks, nothing = (jnp.zeros((*x, linear.layout.actions), bool) for x in ([linear.layout.rules], []))
        return Actor(_head(state, k), linear, trust, state.network.updates, k, masks, nothing, jnp.float32(0))

    def consult(self, actor: Actor, masks: Array) -> Actor:
        return actor._replace(masks=masks)

    def follow(self, actor: Actor, favoured: Array, bonus: Array) -> Actor:
        return actor._replace(favoured=favoured, bonus=bonus)

    def _outputs(self, weights: Weights, x: Array) -> Array:
        return heads.outputs(weights, x)

    def _consider(self, actor: Actor, obs: ArrayTree, allowed: Array) -> tuple[Array, Array, Array]:
        """Each action's value, the best one once any bonus is added, and each one's chance."""
        x, (centre, spread) = common.flatten(common.batch_of_one(obs)), actor.head.values
        linear = actor.linear.values(actor.linear.features(x), leanings(actor.masks, allowed)[None])[0]
        network, trust = actor.head.at(self._outputs, x)[0], actor.trust
        values, unit = (1 - trust) * linear[0] + trust * network, jnp.where(spread > 0, spread, 1.0)
        if self.anchor is None:
            q = (values - centre) / unit + actor.bonus * actor.favoured
            best = masked_argmax(q, allowed)
            odds = chances.sampled(q, (1 - trust) * linear[1:] / unit, best)
            # The network has no posterior, so its share explores by epsilon, inside a rule that leads it.
            steps = actor.updates.astype(jnp.float32) * (self.train_every / self.updates)
            early, floor = (
                trust * jnp.maximum(self.epsilon_decay**steps - self.epsilon_floor, 0),
                self.epsilon_floor,
            )
        else:
            safe, practice = (jnp.where(allowed, x, 0.0) for x in self.anchor(obs))
            known = {"values": jnp.stack([linear[0], values]) / unit, "deviations": linear[1:] / unit}
            odds = chances.anchored(**known, safe=take(safe, actor.k), practice=practice, bonus=actor.bonus)
            best, early, floor = (
                masked_argmax(odds, allowed),
                jnp.float32(0),
                _WARM_FLOOR * self.epsilon_floor,
            )
        near = allowed & (actor.favoured | ~(actor.favoured & allowed).any())
        drawn = jax.nn.softmax(jnp.nan_to_num(odds), where=allowed)
        return (
            values,
            best,
            (1 - early - floor) * drawn + early * near / near.sum() + floor * allowed / allowed.sum(),
        )

    def greedy(self, state: Actor, obs: ArrayTree, allowed: Array) -> Array:
        return self._consider(state, obs, allowed)[1]

    def probabilities(self, key: Array, state: Actor, obs: ArrayTree, allowed: Array) -> Array:
        return self._consider(state, obs, allowed)[2]

    def act(self, key: Array, state: Actor, obs: ArrayTree, allowed: Array) -> Choice:
        values, best, weights = self._consider(state, obs, allowed)
        action = weighted_choice(key, weights, allowed)
        return Choice(action, pick(values, action), self.gamma * pick(values, best))

    def update(self, key: Array, state: AutoState, burst: SharedBatch) -> tuple[AutoState, Report]:
        return self.update_if(True, key, state, burst)

    def update_if(
        self, due: Array | bool, key: Array, state: AutoState, burst: SharedBatch
    ) -> tuple[AutoState, Report]:
        # Until a reward other than zero has come, the network has nothing to learn, and no scale for it.
        held, paid = burst.held, burst.held.largest_reward > 0
        old = select(
            state.values.spread > 0, state.values, ValueScale(jnp.float32(0), held.largest_reward + ~paid)
        )
        reward = (burst.reward - (1 - burst.discount) * old.centre) / old.spread
        trained, sums = self._train(
            due,
            state.network,
            burst._replace(reward=reward, trains=burst.trains & paid),
            state.posterior.rests(self.logged > 0),
        )
        trained = trained._replace(updates=paid * trained.updates)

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
        state = AutoState(trained, *select(due & paid, (held.inputs, new), state[1:3]), state.posterior)

        def renew(_: Array, old: Posterior) -> Posterior:
            rival = _head(state, jnp.int32(0))
            return like(old.renewed(held, rival, trained.updates, self.gamma, self._outputs), old)

        # Unlike a branch, a loop is skipped under `vmap` too, if no run needs it.
        turns = jnp.int32(due & state.posterior.is_stale(held, trained.updates))
        posterior = lax.fori_loop(jnp.int32(0), turns, renew, state.posterior)
        return state._replace(posterior=posterior), Report(losses / jnp.maximum(counts, 1), q)

    @property
    def _brief_updates(self) -> int:
        return -(-self.updates // _REST)

    def _train(
        self, due: Array | bool, state: NetworkState, burst: SharedBatch, brief: Array
    ) -> tuple[NetworkState, Array]:
        """A burst of updates, on rewards in the outputs' units. A `brief` one ends after `_brief_updates`.

        Also gives `float[K, 4]`: each head's examples, and the sums of their losses, targets and squares.
        """
        actions, count = state.params.rows.shape[1] - 1, jnp.where(brief, self._brief_updates, self.updates)

        def step(state: NetworkState, batch: tuple[Array, ...]) -> tuple[NetworkState, Array]:
            obs, next_obs, action, reward, discount, trains, next_allowed, wanted = batch
            best = masked_argmax(heads.outputs(state.params, next_obs), unpack(next_allowed, actions))
            target = reward[:, None] + discount[:, None] * pick(heads.outputs(state.target, next_obs), best)

            def loss(params: Weights) -> tuple[Array, Array]:
                errors = jnp.where(trains, pick(heads.outputs(params, obs), action[:, None]) - target, 0.0)
                return (errors**2).sum() / (2 * len(obs)), errors**2 / 2

            grads, losses = jax.grad(loss, has_aux=True)(state.params)
            terms = jnp.stack([jnp.ones_like(target), losses, target, target**2], axis=-1)
            sums = jnp.where(trains[..., None] & wanted, terms, 0.0).sum(0)
            return optimizer.adam_step(state, grads, self.learning_rate, due & wanted), sums

        state, sums = lax.scan(step, state, (*burst[:7], jnp.arange(self.updates) < count))
        return optimizer.refresh_target(state, period=self.target_period, burst=count, due=due), sums.sum(0)
