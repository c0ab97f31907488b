"""Restricted tabular UCRL (Jaksch et al., 2010; Mu et al., 2022), for any finite MDP."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from flax import struct
from gymnax.environments.environment import Environment, EnvParams
from jax import Array, lax

from csrl_jax.base.control import take
from csrl_jax.base.errors import InputError, check_count, check_number
from csrl_jax.learners.memory import Shapes, Transition
from csrl_jax.learners.planning import ModelView, state_values
from csrl_jax.learners.protocol import Choice, Learner, Report, Traits
from csrl_jax.learners.ucrl import common, sparse
from csrl_jax.learners.ucrl.common import Plan

_TOLERANCE = 1e-6
"""Value iteration stops when no value moves by this share of the largest."""


class Counts(NamedTuple):
    """Flat tables, so that a step writes single entries.

    Attributes:
        counts: `int[2 * S * A]`: each pair's rewards seen, then each pair's moves seen.
        rewards: `float[S * A]`, means.
        moves: `int[S * A * (S + 1)]`. The last outcome is the end of the episode.
        edges: for a large table, the list of the entries of `moves` that are not zero.
    """

    counts: Array
    rewards: Array
    moves: Array
    edges: sparse.Edges | None = None


def optimistic_mean(values: Array, *, probabilities: Array, radius: Array) -> Array:
    """The highest mean of `values: [N]` within an L1 `radius: [...]` of `probabilities: [..., N]`.

    Half the radius goes to the best outcome, and is taken from the worst (Jaksch et al., Figure 2).
    """
    order = jnp.argsort(-values)
    ranked = values[order]
    at_least = jnp.minimum(jnp.cumsum(probabilities[..., order[:-1]], -1) + radius[..., None] / 2, 1)
    return ranked[-1] - (at_least * jnp.diff(ranked)).sum(-1)


@struct.dataclass
class UCRL(Learner):
    """Optimistic value iteration inside a restriction, on counts that all learners share.

    With both widths at 1, its values bound the true ones in all episodes with probability `1 - delta`.

    Attributes:
        num_states: S. Observations are the numbers 0 to S - 1.
        horizon: the task's number of steps, if it has one. Policies then depend on the step.
        gamma: the discount, used only without a horizon.
        max_reward: no expected reward is higher.
        noise: the rewards' noise is sub-Gaussian with this scale; 0.5 covers any reward in [0, 1].
        delta: the probability that any confidence bound ever fails.
        reward_width: multiplies the width of the bounds on rewards.
        move_width: multiplies the width of the bounds on transition probabilities.
        growth: replan once any pair's count has grown by this factor; 1 replans for every episode.
        least_growth: but not before all steps together have grown by this factor. 1.02 suits large tables.
    """

    num_states: int = struct.field(pytree_node=False)
    horizon: int | None = struct.field(pytree_node=False, default=None)
    gamma: float = 0.99
    max_reward: float = 1.0
    noise: float = 0.5
    delta: float = 0.05
    reward_width: float = 1.0
    move_width: float = 1.0
    growth: float = 1.2
    least_growth: float = 1.0

    @property
    def traits(self) -> Traits:
        return Traits(plans=True, states=self.num_states, horizon=self.horizon)

    def check(self) -> None:
        check_count("learner.num_states", self.num_states)
        if self.horizon is not None:
            check_count("learner.horizon", self.horizon)
        check_number("learner.gamma", self.gamma, 0, 0.9999)
        check_number("learner.least_growth", self.least_growth, 1, 1e6)
        check_number("learner.move_width", self.move_width, 0, 1e6)
        common.check_settings(self)

    def check_task(self, env: Environment, params: EnvParams, episodes: int) -> None:
        common.check_states(env, params, self.num_states)
        limit = getattr(params, "horizon", None) or (self.horizon and params.max_steps_in_episode)
        if self.horizon != limit:
            raise InputError(
                f"Episodes end after {limit} steps: give UCRL horizon={limit}, not {self.horizon}."
            )

    def memory(self, shapes: Shapes) -> common.Statistics:
        return common.Statistics(shapes, self)

    def no_counts(self, num_actions: int) -> Counts:
        pairs = self.num_states * num_actions
        moves = jnp.zeros(pairs * (self.num_states + 1), jnp.int32)
        edges = sparse.Edges.none(len(moves)) if len(moves) >= sparse.LARGE else None
        return Counts(jnp.zeros(2 * pairs, jnp.int32), jnp.zeros(pairs, jnp.float32), moves, edges)

    def count(self, seen: Counts, step: Transition, keep: Array) -> Counts:
        size, pairs = self.num_states, len(seen.rewards)
        pair = step.obs.astype(jnp.int32) * (pairs // size) + step.action
        # The horizon ends an episode whatever the move was, so its last move tells nothing.
        moved = keep if self.horizon is None else keep & (step.step + 1 < self.horizon)
        outcome = jnp.where(step.terminated, size, step.next_obs.astype(jnp.int32))
        counts = common.increase(common.increase(seen.counts, pair, keep), pairs + pair, moved)
        visits = common.entry(counts, pair)
        rewards = common.average_in(seen.rewards, pair, step.reward, count=visits, keep=keep)
        entry = pair * (size + 1) + outcome
        moves = common.increase(seen.moves, entry, moved)
        return Counts(
            counts, rewards, moves, seen.edges and seen.edges.add(entry, moved & (take(moves, entry) == 1))
        )

    def init(self, key: Array, shapes: Shapes, unrestricted: Array) -> Plan:
        shape = (self.horizon or 1, self.num_states, shapes.num_actions)
        return common.blank_plan(shape, self.no_counts(shapes.num_actions).counts)

    def at_step(self, state: Plan, step: Array | int | None) -> Array:
        """The values `float[S, A]` that `act` and `greedy` take."""
        if self.horizon is None:
            return state.q[0]
        if step is None:
            raise InputError("With a horizon, UCRL's policy depends on the step of the episode: pass `step`.")
        return take(state.q, jnp.asarray(step))

    def act(self, key: Array, state: Array, obs: Array, allowed: Array) -> Choice:
        return common.choose(state, obs, allowed)

    def greedy(self, state: Array, obs: Array, allowed: Array) -> Array:
        return common.choose(state, obs, allowed).action

    def _bounds(self, seen: Counts) -> tuple[Array, Array, Array]:
        """Hoeffding's bound on rewards, each pair's moves seen, and Weissman et al.'s (2003) radius."""
        size, pairs = self.num_states, len(seen.rewards)
        counts, means = seen.counts.reshape(2, size, -1), seen.rewards.reshape(size, -1)
        samples = jnp.maximum(counts, 1).astype(jnp.float32)
        odds = common.log_odds(self.delta, 2 * pairs, samples)
        bonus = self.reward_width * self.noise * jnp.sqrt(2 * odds[0] / samples[0])
        # The cap never goes below the mean, so rewards above `max_reward` are still learned.
        rewards = jnp.where(
            counts[0] > 0, jnp.minimum(means + bonus, jnp.maximum(means, self.max_reward)), self.max_reward
        )
        radius = self.move_width * jnp.sqrt(2 * ((size + 1) * math.log(2) + odds[1]) / samples[1])
        return rewards, samples[1], jnp.where(counts[1] > 0, radius, 2.0)

    def _solve(self, last: Plan, seen: Counts, allowed: Array) -> Array:
        rewards, samples, radius = self._bounds(seen)
        discount = self.gamma if self.horizon is None else 1.0
        if seen.edges is not None:
            return sparse.solve(
                sparse.Model(rewards, samples, radius, allowed, discount),
                seen.edges,
                seen.moves,
                last.q,
                self.horizon,
            )
        probabilities = seen.moves.reshape(*samples.shape, -1) / samples[..., None]

        def back_up(q: Array) -> Array:
            values = jnp.append(state_values(q, allowed), 0.0)
            return rewards + discount * optimistic_mean(values, probabilities=probabilities, radius=radius)

        if self.horizon is not None:
            return lax.scan(
                lambda q, _: (back_up(q),) * 2, jnp.zeros_like(rewards), length=self.horizon, reverse=True
            )[1]

        def unsettled(carry: tuple[Array, Array, Array]) -> Array:
            q, before, shrinkage = carry
            # The second test ends a cycle in the last digits, should rounding cause one.
            return (jnp.abs(q - before).max() > _TOLERANCE * jnp.abs(q).max()) & (shrinkage > 1e-12)

        def sweep(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            return back_up(carry[0]), carry[0], carry[2] * discount

        return lax.while_loop(unsettled, sweep, sweep((last.q[0], last.q[0], jnp.float32(1))))[0][None]

    def update(self, key: Array, state: Plan, view: ModelView) -> tuple[Plan, Report]:
        return self.update_if(True, key, state, view)

    def update_if(self, due: Array | bool, key: Array, state: Plan, view: ModelView) -> tuple[Plan, Report]:
        steps, before = (counts.astype(jnp.float32).sum() for counts in (view.store.counts, state.counts))
        return common.renew(
            due & (steps >= self.least_growth * before), state, view, self.growth, self._solve
        )
