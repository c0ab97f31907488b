"""What the restricted UCRL planners share: their plans, counts and confidence levels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
from chex import ArrayTree
from gymnax.environments import spaces
from gymnax.environments.environment import Environment, EnvParams
from jax import Array

from csrl_jax.base import xla
from csrl_jax.base.control import take
from csrl_jax.base.errors import InputError, check_number
from csrl_jax.base.masks import masked_argmax
from csrl_jax.learners import planning
from csrl_jax.learners.memory import Transition
from csrl_jax.learners.planning import ModelView
from csrl_jax.learners.protocol import Choice, Report

if TYPE_CHECKING:
    from csrl_jax.learners.ucrl.linear import LinearUCRL
    from csrl_jax.learners.ucrl.tabular import UCRL

_MOST_AT_ONCE = 1024
"""Counting N transitions at once compares each with every other."""


class Plan(NamedTuple):
    """One learner's optimistic values.

    Attributes:
        q: `float[..., S, A]`, zero before the first plan.
        counts: the model's counts when it was made.
        change: Eq. 2 between this plan and the one before.
        mean: the mean of `q` over the allowed pairs.
        number: how many plans have been made.
    """

    q: Array
    counts: Array
    change: Array
    mean: Array
    number: Array


@dataclass(frozen=True, eq=False)
class Statistics(planning.SharedModel):
    """A planner's counts as a `Memory`. The planner says how they start and what a step adds."""

    learner: "UCRL | LinearUCRL"

    def init(self) -> ArrayTree:
        self.check_numbered(
            "UCRL needs the state's number as its observation, unscaled: one integer, not {}."
        )
        return self.learner.no_counts(self.shapes.num_actions)

    def add(self, store: Any, transition: Transition, keep: Array) -> ArrayTree:
        return self.learner.count(store, transition, keep)

    def add_all(self, store: Any, transitions: Transition, keep: Array) -> ArrayTree:
        """An accelerator counts them all at once, unless they are very many or must be listed in turn."""
        in_turn = super().add_all
        if not 1 < len(keep) <= _MOST_AT_ONCE or getattr(store, "edges", None) is not None:
            return in_turn(store, transitions, keep)
        return xla.by_platform(store, transitions, keep, cpu=in_turn, accelerator=self.learner.count)

    def information(self, store: Any, steps: Array) -> Array:
        return jnp.log1p(store.counts).sum()


def entry(table: Array, index: Array) -> Array:
    """`table[index]`. Here and below, `index` is one number, or one for each of N transitions."""
    return table.at[index].get(mode="clip") if index.ndim else take(table, index)


def increase(table: Array, index: Array, amount: Array) -> Array:
    if not index.ndim:
        return planning.increase(table, (index,), amount)
    # Equal indices write equal sums. A GPU's own scattered sums would round differently in each run.
    now, total = entry(table, index), jnp.where(index[:, None] == index, amount, 0).sum(1).astype(table.dtype)
    total = jnp.minimum(total, jnp.iinfo(jnp.int32).max - now) if table.dtype == jnp.int32 else total
    return table.at[jnp.where(total == 0, len(table), index)].set(now + total, mode="drop")


def average_in(means: Array, index: Array, value: Array, *, count: Array, keep: Array) -> Array:
    """Fold values into running means of `count` in all. A float32 sum would stop growing in a long run."""
    return increase(means, index, jnp.where(keep, (value - entry(means, index)) / jnp.maximum(count, 1), 0.0))


def log_odds(delta: Array | float, bounds: int, count: Array) -> Array:
    """`log(1 / p)`, where p is the share of `delta` that one of `bounds` bounds may risk at `count`.

    The shares `1 / (n (n + 1))` add up to 1, so all bounds hold together at every count.
    """
    return jnp.log(bounds / delta) + jnp.log(count) + jnp.log1p(count)


def blank_plan(shape: tuple[int, ...], counts: Array) -> Plan:
    return Plan(jnp.zeros(shape, jnp.float32), counts, jnp.float32(0), jnp.float32(0), jnp.int32(0))


def allowed_mean(values: Array, allowed: Array) -> Array:
    """The mean of `values: float[..., S, A]` where `allowed: bool[S, A]`. Eq. 2 applies it to `|dQ|`."""
    return jnp.mean(values, where=jnp.broadcast_to(allowed, values.shape))


def renew(
    due: Array | bool, plan: Plan, view: ModelView, growth: float, solve: Callable[[Plan, Any, Array], Array]
) -> tuple[Plan, Report]:
    """If `due` and a count has grown by the factor `growth`, replan: `solve(plan, counts, allowed)`.

    A plan that is kept reports the same change again: Eq. 2 compares the last two plans made.
    """
    counts = view.store.counts
    stale = (plan.number == 0) | ((counts > plan.counts) & (counts >= growth * plan.counts)).any()

    def remake(old: Plan, seen: ArrayTree, k: Array) -> Plan:
        allowed = view.model.masks(old.q.shape[-2], k)
        q = solve(old, seen, allowed)
        change = allowed_mean(jnp.abs(q - old.q), allowed)
        return Plan(q, counts, change, allowed_mean(q, allowed), old.number + 1)

    plan = planning.replan_if(due & stale, remake, plan, view)
    return plan, Report(loss=plan.change, q=plan.mean, switches=plan.number)


def choose(q: Array, obs: Array, allowed: Array) -> Choice:
    """The allowed action with the highest `q: float[S, A]`. Optimism is all the exploration there is."""
    action = masked_argmax(take(q, obs), allowed)
    # Only Eq. 3 reads the two values, and planners use Eq. 2.
    return Choice(action, jnp.float32(0), jnp.float32(0))


def check_settings(learner: "UCRL | LinearUCRL") -> None:
    """Check the settings that both planners have."""
    check_number("learner.delta", learner.delta, 1e-20, 1)
    check_number("learner.growth", learner.growth, 1, 1e6)
    check_number("learner.noise", learner.noise, 0, 1e30)
    check_number("learner.max_reward", learner.max_reward, -1e30, 1e30)
    check_number("learner.reward_width", learner.reward_width, 0, 1e6)


def check_states(env: Environment, params: EnvParams, num_states: int) -> None:
    space = env.observation_space(params)
    if not isinstance(space, spaces.Discrete):
        found = "not a Discrete" if space is None else f"a {type(space).__name__}"
        raise InputError(f"UCRL needs numbered states, but the observation space is {found}.")
    if space.n != num_states:
        raise InputError(f"The learner expects {num_states} states, but the environment has {space.n}.")
