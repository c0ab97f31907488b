"""When a planner may make a new policy (Wang, Zhou and Gu, 2021).

A rule's numbers are traced, so all of its values share one compiled program. A run's first policy
is made whatever the rule says, and counts against a budget.
"""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
from flax import struct
from jax import Array

from csrl_jax.base.errors import InputError, check_count, check_number

_EXACT = 2**24
"""Settings are traced as float32, which holds every whole number up to this."""


class Progress(NamedTuple):
    """What a rule may read before an episode.

    Attributes:
        episodes: how many have been played, by all learners together.
        last_switch: what `episodes` was when this learner made its current policy.
        policies: how many it has made.
        growth: `float[H]`, by how much each step's `log det Lambda` has grown since then.
        dim: d, the number of features.
    """

    episodes: Array
    last_switch: Array
    policies: Array
    growth: Array
    dim: int


class Switching(Protocol):
    """A frozen pytree of settings."""

    def check(self) -> None:
        """Raise `InputError` for a bad setting."""

    def due(self, progress: Progress) -> Array:
        """Whether to make a new policy now."""


def _check_size(what: str, value: int) -> None:
    check_count(what, value)
    if value > _EXACT:
        raise InputError(f"{what} must be at most {_EXACT:,}, not {value:,}.")


@struct.dataclass
class SwitchEveryEpisode:
    """A new policy for every episode: plain LSVI-UCB."""

    def check(self) -> None:
        pass

    def due(self, progress: Progress) -> Array:
        """Episodes that start together share a policy."""
        return (progress.episodes > progress.last_switch) | (progress.growth > 0).any()


@struct.dataclass
class SwitchInBatches:
    """A new policy at episodes `(i - 1) * floor(K / B) + 1`, for i from 1 to B.

    Attributes:
        batches: B. The last policy is kept for good, even in a run longer than `episodes`.
        episodes: K, the number of episodes to divide.
    """

    batches: int
    episodes: int

    def check(self) -> None:
        _check_size("switching.batches", self.batches)
        _check_size("switching.episodes", self.episodes)
        if self.batches > self.episodes:
            raise InputError(
                f"switching.batches must be at most switching.episodes ({self.episodes}), not {self.batches}."
            )

    def due(self, progress: Progress) -> Array:
        batches, episodes = jnp.int32(self.batches), jnp.int32(self.episodes)

        def batch_of(played: Array) -> Array:
            return jnp.minimum(played // (episodes // batches), batches - 1)

        return batch_of(progress.episodes) > batch_of(progress.last_switch)


@struct.dataclass
class SwitchRarely:
    """A new policy when, at some step, `det Lambda` exceeds eta times its value at the last switch.

    Give `eta`, or `budget` and `episodes`, or `eta` and `budget`.

    Attributes:
        eta: at least 1. By default the paper's choice for a budget, `(1 + K / d) ** (d * H / B)`.
        budget: B, the most policies to make. It holds whatever eta and the features' norms are.
        episodes: K, for the default eta.
    """

    eta: float | None = None
    budget: int | None = None
    episodes: int | None = None

    def check(self) -> None:
        if (self.eta is None) == (self.episodes is None) or (self.eta is None and self.budget is None):
            raise InputError(
                f"SwitchRarely takes `eta`, or `budget` and `episodes`, or `eta` and `budget`, not {self}."
            )
        if self.eta is not None:
            check_number("switching.eta", self.eta, 1, 1e30)
        if self.budget is not None:
            _check_size("switching.budget", self.budget)
        if self.episodes is not None:
            _check_size("switching.episodes", self.episodes)

    def due(self, progress: Progress) -> Array:
        if self.eta is None:
            dim, horizon = progress.dim, len(progress.growth)
            log_eta = dim * horizon * jnp.log1p(jnp.float32(self.episodes) / dim) / jnp.float32(self.budget)
        else:
            log_eta = jnp.log(self.eta)
        grown = (progress.growth > log_eta).any()
        return grown if self.budget is None else grown & (progress.policies < self.budget)
