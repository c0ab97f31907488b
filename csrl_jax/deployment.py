"""A deployment budget: when policies may change, and how episodes are shared until they next do.

The three schedules follow the batch and rare-switch models of Wang, Zhou and Gu (2021).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from csrl_jax.base.errors import InputError, check_choice, check_count
from csrl_jax.base.masks import masked_argmax

SCHEDULES = ("uniform", "geometric", "information")
MANUAL_ADVICE = (
    "Only a cohort has `deploy`, so only a cohort takes Budget(manual=True). `rehearse` simulates one."
)
_ENDLESS = 2**31 - 1


class TracedBudget(NamedTuple):
    """A `Budget` as whole numbers that are traced, so that all budgets share one program."""

    deployments: Array | np.ndarray
    episodes: Array | np.ndarray
    schedule: Array | np.ndarray

    def follows(self, schedule: str) -> Array:
        return jnp.asarray(self.schedule == SCHEDULES.index(schedule))


@dataclass(frozen=True)
class Budget:
    """A limit on deployments. Each freezes every learner's policy and its share of the episodes.

    Attributes:
        deployments: B, the most that are ever made, the first included.
        episodes: the episodes to spread them over. In a longer run the last one stays for good.
        schedule: `"uniform"` spaces them evenly, `"geometric"` by a constant factor, and
            `"information"` so that each rests on as much new information as the last.
        manual: after the first, a cohort makes one only when its `deploy` is called. `deployments` is then
            optional, and the other two are not given.
    """

    deployments: int | None = None
    episodes: int | None = None
    schedule: str = "geometric"
    manual: bool = False

    def check(self) -> None:
        if not isinstance(self.manual, bool):
            raise InputError(f"budget.manual must be True or False, not {self.manual!r}.")
        if self.manual:
            if (self.episodes, self.schedule) != (None, Budget.schedule):
                raise InputError(
                    "A manual budget follows your calendar. Remove its `episodes` and `schedule`."
                )
            return check_count("budget.deployments", 1 if self.deployments is None else self.deployments)
        if self.deployments is None or self.episodes is None:
            raise InputError("A budget needs `deployments` and `episodes`, unless it is manual.")
        check_count("budget.deployments", self.deployments)
        check_count("budget.episodes", self.episodes)
        check_choice("budget.schedule", self.schedule, SCHEDULES)
        if self.deployments > self.episodes:
            raise InputError(
                f"budget.deployments must be at most budget.episodes ({self.episodes}), "
                f"not {self.deployments}."
            )

    def traced(self) -> TracedBudget:
        """A manual one has no episodes left from the start, so no deployment is ever due."""
        numbers = self.deployments or _ENDLESS, self.episodes or 0, SCHEDULES.index(self.schedule)
        return TracedBudget(*(np.asarray(number, np.int32) for number in numbers))


class Deployment(NamedTuple):
    """The deployment in force.

    Attributes:
        number: how many have been made.
        until: the number of finished episodes at which it is expected to end.
        information: what had come in by its start.
        origin: `float[2]`, the episodes and the information when the first deployment ended.
        shares: `float[K]`, summing to 1.
        uses: `int[K]`, each learner's episodes that started before it.
        is_new: its policies are still to be frozen, which is done just before they first act.
    """

    number: Array
    until: Array
    information: Array
    origin: Array
    shares: Array
    uses: Array
    is_new: Array

    def next_learner(self, key: Array, uses: Array) -> Array:
        """The learner that is furthest behind its share. `key` breaks ties."""
        since = uses - self.uses
        behind = self.shares * (since.sum() + 1) - since
        return masked_argmax(
            behind + 1e-3 * jax.random.uniform(key, behind.shape, jnp.float32), self.shares > 0
        )


def first(budget: TracedBudget, size: int) -> Deployment:
    """Equal shares. Unless the schedule is uniform, it lasts just long enough to try each learner."""
    even = jnp.asarray(budget.episodes // budget.deployments)
    until = jnp.where(budget.follows("uniform"), even, jnp.minimum(size, even))
    shares, uses = jnp.full(size, 1 / size, jnp.float32), jnp.zeros(size, jnp.int32)
    origin = jnp.ones(2, jnp.float32)
    return Deployment(jnp.int32(1), until, jnp.float32(0), origin, shares, uses, jnp.bool(True))


def _end(budget: TracedBudget, *, start: Array, left: Array) -> Array:
    """When a deployment made after `start` episodes ends, if it is one of the `left` that remain."""
    even = start + (budget.episodes - start) // left
    growing = jnp.round(start * (budget.episodes / start) ** (1 / left)).astype(jnp.int32)
    return jnp.maximum(jnp.where(budget.follows("uniform"), even, growing), start + 1)


def is_due(budget: TracedBudget, current: Deployment, *, episodes: Array, information: Array) -> Array:
    """Whether to deploy again after `episodes`.

    Information, such as a log-determinant, grows with the logarithm of the episodes. What its rate
    since the first deployment leaves to come is divided evenly among the deployments that remain.
    """
    left, on_time = budget.deployments - current.number, episodes >= current.until
    rate = (information - current.origin[1]) / jnp.log(episodes / current.origin[0])
    gained = information - current.information
    informed = (gained > 0) & (gained * left >= rate * jnp.log(budget.episodes / episodes))
    has_more = (left > 0) & (episodes < budget.episodes)
    return has_more & jnp.where(budget.follows("information") & (current.number > 1), informed, on_time)


def following(
    budget: TracedBudget,
    current: Deployment,
    share: Callable[[Array], Array],
    *,
    episodes: Array,
    information: Array,
    uses: Array,
) -> Deployment:
    """The deployment that replaces `current` after `episodes`. `share` divides its number of episodes."""
    # Under `vmap`, this also serves runs that have no deployment left.
    left = jnp.maximum(budget.deployments - current.number, 1)
    until = _end(budget, start=jnp.maximum(episodes, 1), left=left)
    origin = jnp.where(current.number == 1, jnp.array([episodes, information], jnp.float32), current.origin)
    shares = share(until - episodes)
    return Deployment(current.number + 1, until, information, origin, shares, uses, jnp.bool(True))
