"""What LSVI-UCB asks of its memories."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from csrl_jax.experience import Shapes, Transition
from csrl_jax.learners.protocol import Report


class Planning(NamedTuple):
    """The weight of the bonus, and `caps: float[H]`, the most that Q can be at each step."""

    beta: Any
    caps: Array


class Model(Protocol):
    """A `Memory` that can plan. Its store has the field `evidence`, an `Evidence`."""

    @property
    def dim(self) -> int:
        """d, the number of features."""

    def blank_policy(self) -> Any:
        """A pytree with the shapes of a policy."""

    def plan(self, store: Any, k: Array, old: Any, planning: Planning) -> tuple[Any, Report]:
        """A policy for restriction k, and how it differs from the policy `old`."""


class Lesson(NamedTuple):
    """Everything seen so far, for learner k. Nothing is computed until a switch is due."""

    model: Model
    store: Any
    k: Array


@dataclass(frozen=True, eq=False)
class SharedModel:
    """The part of `Memory` that is the same for all of LSVI-UCB's."""

    shapes: Shapes
    horizon: int
    ridge: Any

    def counts(self, transition: Transition, keep: Array) -> Array:
        """Whether to learn from `transition`. Steps past the horizon teach nothing."""
        return keep & (transition.step < self.horizon)

    def ready(self, store: Any) -> Array:
        """Optimism gives a policy even with no data."""
        return jnp.ones(self.shapes.num_learners, bool)

    def lesson(self: Any, key: Array, store: Any, k: Array) -> Lesson:
        return Lesson(self, store, k)

    def information(self, store: Any) -> Array:
        return store.evidence.log_det.total.sum()

    def revise(self, store: Any, feedback: Any, due: Array) -> Any:
        return store
