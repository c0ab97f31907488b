"""What LSVI-UCB asks of its memories."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

from chex import ArrayTree
from jax import Array

from csrl_jax.learners.memory import Transition
from csrl_jax.learners.planning import SharedModel
from csrl_jax.learners.protocol import Report


class Planning(NamedTuple):
    """The weight of the bonus, and `caps: float[H]`, the most that Q can be at each step."""

    beta: float
    caps: Array


@dataclass(frozen=True, eq=False)
class Model(SharedModel):
    """A memory that can plan. Its store has the field `evidence`, an `Information`."""

    horizon: int
    ridge: float

    @property
    @abstractmethod
    def dim(self) -> int:
        """d, the number of features."""

    @abstractmethod
    def blank_policy(self) -> ArrayTree:
        """A pytree with the shapes of a policy."""

    @abstractmethod
    def plan(self, store: Any, k: Array, old: Any, planning: Planning) -> tuple[Any, Report]:
        """A policy for restriction k, and how it differs from the policy `old`."""

    def counts(self, transition: Transition, keep: Array) -> Array:
        """Whether to learn from `transition`. Steps past the horizon teach nothing."""
        return keep & (transition.step < self.horizon)

    def abandon(self, store: Any, count: Array) -> Any:
        return store._replace(evidence=store.evidence._replace(episodes=store.evidence.episodes + count))

    def information(self, store: Any, steps: Array) -> Array:
        return store.evidence.log_det.total.sum()
