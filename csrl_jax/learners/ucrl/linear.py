"""Restricted linear UCRL (Warlop et al., 2018; Mu et al., 2022).

Moves are known and deterministic. Rewards are linear in known features, with one weight vector per
action, and each step ends the episode with a probability that is shared within known groups.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments.environment import Environment, EnvParams
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from csrl_jax.base import xla
from csrl_jax.base.chains import Chain
from csrl_jax.base.errors import InputError, check_number, check_positive
from csrl_jax.base.masks import masked_argmax, pick
from csrl_jax.learners.memory import Shapes, Transition
from csrl_jax.learners.planning import ModelView, state_values
from csrl_jax.learners.protocol import Choice, Learner, Report, Traits
from csrl_jax.learners.ucrl import common
from csrl_jax.learners.ucrl.common import Plan

_TOLERANCE = 2e-6
"""Planning stops when no state gains this share of the largest value: a little above float32's noise."""
_MAX_IMPROVEMENTS = 100


class Cells(NamedTuple):
    """Pairs that have the same action, features and group form a cell, and are counted together.

    Attributes:
        of_pair: `int[S, A]`, each pair's place in the flattened `[A, C]`.
        features: `float[A, C, D]`, zero where an action has fewer than C cells.
        groups: `int[A * C]`.
    """

    of_pair: np.ndarray
    features: np.ndarray
    groups: np.ndarray


@dataclass(frozen=True, eq=False)
class LinearModel:
    """What `LinearUCRL` knows in advance.

    Attributes:
        successors: `int[S, A]`, the next state.
        features: `float[S, A, D]`.
        groups: `int[S, A]`. Pairs with the same number end the episode with the same probability.
    """

    successors: np.ndarray
    features: np.ndarray
    groups: np.ndarray

    def __post_init__(self) -> None:
        for name, value in vars(self).copy().items():
            object.__setattr__(self, name, np.array(value))
        successors, features, groups = self.successors, self.features, self.groups
        if (
            features.ndim != 3
            or not features.size
            or not features.shape[:2] == successors.shape == groups.shape
        ):
            raise InputError(
                "successors, features and groups must have shapes (S, A), (S, A, D) and (S, A), "
                f"not {successors.shape}, {features.shape} and {groups.shape}."
            )
        if successors.dtype.kind not in "iu" or successors.min() < 0 or successors.max() >= len(successors):
            raise InputError(f"successors must be state numbers from 0 to {len(successors) - 1}.")
        if features.dtype.kind not in "biuf" or not np.isfinite(features).all():
            raise InputError("features must be finite numbers.")
        if groups.dtype.kind not in "iu":
            raise InputError(f"groups must be whole numbers, not {groups.dtype}.")

    @cached_property
    def cells(self) -> Cells:
        groups = np.unique(self.groups, return_inverse=True)[1].reshape(self.groups.shape)
        rows = np.concatenate([self.features, groups[..., None]], axis=-1).astype(np.float32)
        distinct, places = zip(
            *(np.unique(x, axis=0, return_inverse=True) for x in rows.swapaxes(0, 1)), strict=True
        )
        size = max(map(len, distinct))
        padded = np.stack([np.pad(x, [(0, size - len(x)), (0, 0)]) for x in distinct])
        of_pair = np.stack([place.ravel() + size * a for a, place in enumerate(places)], axis=1)
        return Cells(of_pair.astype(np.int32), padded[..., :-1], padded[..., -1].ravel().astype(np.int32))


class Counts(NamedTuple):
    """Per cell: visits, the mean reward, and the visits that ended the episode."""

    counts: Array
    rewards: Array
    leaves: Array


@xla.matrix_by_matrix
def _whiten(samples: Array, features: Array) -> tuple[Array, Array]:
    factor, size = jnp.linalg.qr(samples, mode="r"), features.shape[1]
    return factor, solve_triangular(factor[:size, :size], features.T, trans="T")


def ridge(features: Array, *, counts: Array, means: Array, penalty: float) -> tuple[Array, Array, Array]:
    """Ridge regression on `counts: [C]` samples of each row of `features: [C, D]`, given their `means`.

    With `V = penalty I + sum phi phi^T`, returns each row's estimate, its `sqrt(phi^T V^-1 phi)`, and
    `log det(V / penalty)`. V is never formed: its condition number is beyond float32, and a QR
    factorisation meets only the square root of it.
    """
    size = features.shape[1]
    samples = jnp.sqrt(counts)[:, None] * jnp.column_stack([features, means])
    prior = jnp.sqrt(penalty) * jnp.eye(size, size + 1, dtype=jnp.float32)
    factor, whitened = _whiten(jnp.vstack([samples, prior]), features)
    root, targets = factor[:size, :size], factor[:size, size:]
    log_det = jnp.log(jnp.diag(root) ** 2 / penalty).sum()
    return (whitened * targets).sum(0), jnp.linalg.norm(whitened, axis=0), log_det


def chernoff_interval(*, mean: Array, slack: Array) -> tuple[Array, Array]:
    """Bounds on a probability p with `KL(mean, p) <= slack`, from `KL >= (p - mean)^2 / (2 max(p, mean))`."""
    return mean - jnp.sqrt(2 * mean * slack), mean + slack + jnp.sqrt(slack**2 + 2 * mean * slack)


class _Sweep(NamedTuple):
    """Where `best_values` stands after `number` sweeps. `values: float[S]` are the last policy's."""

    q: Array
    leaving: Array
    values: Array
    goes_on: Array
    number: Array


def best_values(
    q: Array, *, rewards: Array, leave: tuple[Array, Array], successors: Array, allowed: Array, steps: int
) -> Array:
    """The fixed point of optimistic value iteration, starting from the policy of `q`. All are `[S, A]`.

    `leave` holds the lowest and highest probability that the episode ends. Each sweep is followed by
    `steps` steps of its greedy policy, which cost only their logarithm, so a few sweeps are enough.
    """
    playable = allowed.any(-1)

    def hoped_leave(values: Array) -> Array:
        return jnp.where(values[successors] >= 0, *leave)

    def improve(last: _Sweep) -> _Sweep:
        actions = masked_argmax(last.q, allowed)
        step = Chain(
            jnp.where(playable, pick(rewards, actions), 0.0),
            jnp.where(playable, pick(last.leaving, actions), 1.0),
            pick(successors, actions),
        )
        values = step.repeat(steps).reward
        leaving = hoped_leave(values)
        q = rewards + (1 - leaving) * values[successors]
        gain = (state_values(q, allowed) - values).max()
        # A sweep lowers no value but by rounding. If it raises none by more, the sweeps are going in circles.
        rises = (values - last.values).max() > (last.values - values).max()
        goes_on = rises & (gain > _TOLERANCE * jnp.abs(values).max())
        return _Sweep(q, leaving, values, goes_on, last.number + 1)

    first = _Sweep(q, leave[0], jnp.full(len(q), -jnp.inf, rewards.dtype), jnp.bool(True), jnp.int32(0))
    return lax.while_loop(lambda last: last.goes_on & (last.number < _MAX_IMPROVEMENTS), improve, first).q


@struct.dataclass
class LinearUCRL(Learner):
    """Optimistic planning inside a restriction, on a model that all learners share.

    With both widths at 1, its values bound the true ones in all episodes with probability `1 - delta`.

    Attributes:
        model: the known moves, features and groups.
        max_reward: no expected reward is higher.
        noise: the rewards' noise is sub-Gaussian with this scale.
        weight_norm: no action's weights are longer.
        penalty: ridge regression's lambda.
        delta: the probability that any confidence bound ever fails.
        reward_width: multiplies the width of the bounds on rewards.
        leave_width: multiplies the width of the bounds on the probabilities of leaving.
        growth: replan once any cell's count has grown by this factor; 1 replans for every episode.
        min_leave: no step ends the episode with a lower probability. It keeps values finite.
    """

    model: LinearModel = struct.field(pytree_node=False)
    max_reward: float = 1.0
    noise: float = 0.5
    weight_norm: float = 1.0
    penalty: float = 1.0
    delta: float = 0.05
    reward_width: float = 1.0
    leave_width: float = 1.0
    growth: float = 1.2
    min_leave: float = struct.field(pytree_node=False, default=0.002)

    @property
    def traits(self) -> Traits:
        return Traits(plans=True, states=len(self.model.successors))

    def check(self) -> None:
        if not isinstance(self.model, LinearModel):
            raise InputError(f"learner.model must be a LinearModel, not a {type(self.model).__name__}.")
        common.check_settings(self)
        check_number("learner.weight_norm", self.weight_norm, 0, 1e30)
        check_positive("learner.penalty", self.penalty)
        check_number("learner.leave_width", self.leave_width, 0, 1e6)
        check_number("learner.min_leave", self.min_leave, 1e-6, 1)

    def check_task(self, env: Environment, params: EnvParams, episodes: int) -> None:
        num_states, num_actions = self.model.successors.shape
        common.check_states(env, params, num_states)
        if (actual := env.action_space(params).n) != num_actions:
            raise InputError(f"The learner expects {num_actions} actions, but the environment has {actual}.")

    def memory(self, shapes: Shapes) -> common.Statistics:
        return common.Statistics(shapes, self)

    def no_counts(self, num_actions: int) -> Counts:
        size = len(self.model.cells.groups)
        return Counts(jnp.zeros(size, jnp.int32), jnp.zeros(size, jnp.float32), jnp.zeros(size, jnp.int32))

    def count(self, seen: Counts, step: Transition, keep: Array) -> Counts:
        cells = jnp.asarray(self.model.cells.of_pair)
        cell = common.entry(cells.ravel(), step.obs.astype(jnp.int32) * cells.shape[1] + step.action)
        counts = common.increase(seen.counts, cell, keep)
        visits = common.entry(counts, cell)
        rewards = common.average_in(seen.rewards, cell, step.reward, count=visits, keep=keep)
        return Counts(counts, rewards, common.increase(seen.leaves, cell, keep & step.terminated))

    def init(self, key: Array, shapes: Shapes, unrestricted: Array) -> Plan:
        return common.blank_plan(self.model.successors.shape, self.no_counts(shapes.num_actions).counts)

    def act(self, key: Array, state: Plan, obs: Array, allowed: Array) -> Choice:
        return common.choose(state.q, obs, allowed)

    def greedy(self, state: Plan, obs: Array, allowed: Array) -> Array:
        return common.choose(state.q, obs, allowed).action

    def _reward_bounds(self, seen: Counts) -> Array:
        """Each cell's highest plausible reward (Abbasi-Yadkori et al., 2011, Theorem 2)."""
        features = self.model.cells.features

        def for_action(features: Array, counts: Array, means: Array) -> Array:
            estimates, spreads, log_det = ridge(features, counts=counts, means=means, penalty=self.penalty)
            odds = jnp.log(2 * self.model.successors.shape[1] / self.delta)
            radius = self.noise * jnp.sqrt(2 * odds + log_det) + jnp.sqrt(self.penalty) * self.weight_norm
            return jnp.minimum(estimates + self.reward_width * radius * spreads, self.max_reward)

        counts, means = (
            x.reshape(features.shape[:2]).astype(jnp.float32) for x in (seen.counts, seen.rewards)
        )
        return jax.vmap(for_action)(jnp.asarray(features), counts, means).ravel()

    def _leave_bounds(self, seen: Counts) -> tuple[Array, Array]:
        """Each cell's lowest and highest plausible probability of leaving."""
        groups = self.model.cells.groups
        size = int(groups.max()) + 1
        counts, leaves = (jax.ops.segment_sum(x, groups, size) for x in (seen.counts, seen.leaves))
        trials = jnp.maximum(counts, 1).astype(jnp.float32)
        slack = self.leave_width**2 * common.log_odds(self.delta, 4 * size, trials) / trials
        low, high = chernoff_interval(mean=leaves / trials, slack=slack)
        low, high = (jnp.clip(x, self.min_leave, 1)[groups] for x in (low, jnp.where(counts > 0, high, 1.0)))
        return low, high

    def _solve(self, last: Plan, seen: Counts, allowed: Array) -> Array:
        of_pair = self.model.cells.of_pair
        # The barrier keeps XLA from computing a cell's bounds anew for each of its pairs.
        rewards, (low, high) = xla.barrier((self._reward_bounds(seen), self._leave_bounds(seen)))
        return best_values(
            last.q,
            rewards=rewards[of_pair],
            leave=(low[of_pair], high[of_pair]),
            successors=jnp.asarray(self.model.successors, jnp.int32),
            allowed=allowed,
            # An episode outlasts this many steps with a probability below exp(-16).
            steps=2 ** math.ceil(math.log2(16 / self.min_leave)),
        )

    def update(self, key: Array, state: Plan, view: ModelView) -> tuple[Plan, Report]:
        return self.update_if(True, key, state, view)

    def update_if(self, due: Array | bool, key: Array, state: Plan, view: ModelView) -> tuple[Plan, Report]:
        return common.renew(due, state, view, self.growth, self._solve)
