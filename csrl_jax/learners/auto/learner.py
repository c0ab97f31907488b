"""A Bayesian linear model and a network for all restrictions at once, each trusted as far as it predicts."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree
from flax import struct
from jax import Array, lax

from csrl_jax.base.control import first, select, take
from csrl_jax.base.errors import check_count, check_number
from csrl_jax.base.masks import masked_argmax, pick, unpack
from csrl_jax.learners.auto import fitting, heads
from csrl_jax.learners.auto.fitting import Fit
from csrl_jax.learners.auto.heads import Weights
from csrl_jax.learners.auto.linear import Linear, leanings
from csrl_jax.learners.auto.replay import Held, SharedBatch, SharedReplay
from csrl_jax.learners.auto.scales import Moments, Standardiser, ValueScale
from csrl_jax.learners.deep import common, optimizer
from csrl_jax.learners.deep.optimizer import NetworkState
from csrl_jax.learners.memory import Shapes
from csrl_jax.learners.protocol import Choice, Report, SharedLearner, Traits
from csrl_jax.selection.randomised import MOST_BONUS

_SCALE_RATE = 0.01
"""How far the value scale moves toward a burst's targets, once it has seen a hundred."""
_GROWTH = 10
"""The posterior is fitted again once one in this many of the transitions is new."""
_TEST_ROWS, _TEST_MEMORY, _SHARES = 512, 0.7, (0.2, 0.45)
"""Trust rises from 0 to 1 between these shares of the network in the mixture that predicts best."""
_TEMPER = 0.4
"""Actions are drawn as if the posterior had this share of its spread."""


class Head(NamedTuple):
    """The network with one head, and its scales."""

    weights: Weights
    inputs: Standardiser
    values: ValueScale


class Posterior(NamedTuple):
    """The latest fit, and how far the network is trusted beside it.

    Attributes:
        rival: the network as it was then. Both are tested on the transitions that have come since.
        errors: `float[2, 2]`, the fading products of the model's and the network's errors in those tests.
        trust: the network's share of a value.
        total, updates: the replay's and the network's, then.
    """

    fit: Fit
    rival: Head
    errors: Array
    trust: Array
    total: Array
    updates: Array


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


def _log_odds(q: Array, deviations: Array, best: Array) -> Array:
    """That a draw from the posterior ranks each action above the `best`, by the cubic of Page (1977)."""
    gaps = deviations - pick(deviations, best)[:, None]
    z = jnp.maximum((q - pick(q, best)) / (_TEMPER * jnp.sqrt((gaps**2).mean(0)) + 1e-12), -1e3)
    return 1.6 * z + 0.07 * z**3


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
        linear = Linear.blank(jax.random.fold_in(key, 1000), scales[0], shapes.num_actions, len(shapes.evidence))
        priors = jnp.full(linear.layout.groups().max() + 1, fitting.FIRST_PRIOR, jnp.float32)
        rival = Head(Weights(weights.torso, *first(weights[1:])), *scales)
        never = jnp.zeros((2, 2), jnp.float32), zero, jnp.int32(0), jnp.int32(0)
        return AutoState(trained, *scales, Posterior(Fit(linear, priors, jnp.bool(False)), rival, *never))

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
        x, (weights, inputs, (centre, spread)) = common.flatten(common.batch_of_one(obs)), actor.head
        linear = actor.linear.values(actor.linear.features(x), leanings(actor.masks, allowed)[None])[0]
        linear *= 1 - actor.trust
        values = linear[0] + actor.trust * (centre + spread * self._outputs(weights, inputs(x))[0])
        unit = jnp.where(spread > 0, spread, 1.0)
        q = (values - centre) / unit + actor.bonus * actor.favoured
        best = masked_argmax(q, allowed)
        steps = actor.updates.astype(jnp.float32) * (self.train_every / self.updates)
        odds = _log_odds(q, linear[1:] / unit, best)
        if self.anchor is not None:
            safe = jnp.where(allowed, self.anchor(obs)[actor.k], 0.0)
            safe, doubt = safe / jnp.maximum(safe.max(), 1e-30), -2 * actor.bonus / jnp.maximum(1 - actor.bonus / MOST_BONUS, 1e-9)
            best = masked_argmax(odds + jnp.where(2 * safe >= 1, 0.0, doubt), allowed)
            odds += jnp.maximum(jnp.log(safe), doubt)
        chances = jax.nn.softmax(jnp.where(allowed, jnp.nan_to_num(odds), -jnp.inf))
        floor = jnp.maximum(self.epsilon_floor, actor.trust * self.epsilon_decay**steps)
        return values, best, (1 - floor) * chances + floor * allowed / allowed.sum()

    def greedy(self, state: Actor, obs: ArrayTree, allowed: Array) -> Array:
        return self._consider(state, obs, allowed)[1]

    def probabilities(self, key: Array, state: Actor, obs: ArrayTree, allowed: Array) -> Array:
        return self._consider(state, obs, allowed)[2]

    def act(self, key: Array, state: Actor, obs: ArrayTree, allowed: Array) -> Choice:
        values, best, chances = self._consider(state, obs, allowed)
        waits = -jnp.log1p(-jax.random.uniform(key, values.shape, jnp.float32))  # the first of these clocks wins
        action = masked_argmax(chances / (waits + 1e-30), allowed)
        return Choice(action, pick(values, action), self.gamma * pick(values, best))

    def update(self, key: Array, state: AutoState, burst: SharedBatch) -> tuple[AutoState, Report]:
        return self.update_if(True, key, state, burst)

    def update_if(
        self, due: Array | bool, key: Array, state: AutoState, burst: SharedBatch
    ) -> tuple[AutoState, Report]:
        held, paid = burst.held, burst.held.largest_reward > 0
        old = select(state.values.spread > 0, state.values, ValueScale(jnp.float32(0), held.largest_reward + ~paid))
        reward = (burst.reward - (1 - burst.discount) * old.centre) / old.spread
        trained, sums = self._train(due, state.network, burst._replace(reward=reward, trains=burst.trains & paid))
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
        report = Report(losses / jnp.maximum(counts, 1), q)
        return state._replace(posterior=self._renewed(due, state, held)), report

    def _renewed(self, due: Array | bool, state: AutoState, held: Held) -> Posterior:
        """A new fit if the replay has grown enough, or the network's updates have doubled, as on a log."""
        old, updates = state.posterior, state.network.updates
        fresh = jnp.minimum(held.since(old.total), held.count)
        due &= (fresh > held.count // _GROWTH) | (updates // 2 > old.updates)

        def renew(_: Array, old: Posterior) -> Posterior:
            errors = _TEST_MEMORY * old.errors + jnp.where(old.total > 0, self._test(old, held, fresh), 0.0)
            fit = fitting.refit(old.fit, held, self.gamma)
            share = (errors[0, 0] - errors[0, 1]) / (errors[0, 0] + errors[1, 1] - 2 * errors[0, 1] + 1e-12)
            trust = jnp.where(errors.any(), jnp.clip((share - _SHARES[0]) / (_SHARES[1] - _SHARES[0]), 0, 1), old.trust) * ~fit.searches
            return Posterior(fit, _head(state, jnp.int32(0)), errors * ~fit.searches, trust, held.total, updates)

        return lax.fori_loop(jnp.int32(0), due.astype(jnp.int32), renew, old)

    def _test(self, old: Posterior, held: Held, fresh: Array) -> Array:
        """The products of the two's own temporal-difference errors, on the latest of the `fresh` rows."""
        ages, linear = np.arange(min(_TEST_ROWS, held.room), dtype=np.int32), old.fit.linear.only_mean()
        stride = jnp.maximum(fresh / len(ages), 1)
        steps, real = held.steps(jnp.maximum(held.count - 1 - (ages * stride).astype(jnp.int32), 0)), ages < fresh
        x, allowed = jnp.vstack([steps.obs, steps.next_obs]), jnp.vstack([steps.allowed, steps.next_allowed])
        weights, inputs, (centre, spread) = old.rival
        masks = leanings(jnp.vstack([steps.rules, steps.next_rules]), allowed)
        both = linear.values(linear.features(x), masks)[:, 0], centre + spread * self._outputs(weights, inputs(x))
        now, later = jnp.split(jnp.stack(both), 2, axis=1)
        future = jnp.where(steps.terminated, 0.0, jnp.max(later, -1, where=steps.next_allowed, initial=-jnp.inf))
        errors = jnp.where(real, steps.reward + self.gamma * future - pick(now, steps.action), 0.0)
        errors = jnp.where(real, errors - errors.sum(1, keepdims=True) / jnp.maximum(real.sum(), 1), 0.0)
        errors /= jnp.abs(errors).max() + 1e-30
        products = errors @ errors.T
        return jnp.nan_to_num(products * real.sum() / jnp.trace(products))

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
