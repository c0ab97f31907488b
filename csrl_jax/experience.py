"""What the K learners of one seed share, and the protocol of the store that holds it."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from jax import Array


class Shapes(NamedTuple):
    """What is known of a problem before its first step.

    Attributes:
        obs: a pytree of `ShapeDtypeStruct`, as learners see it (after scaling).
        num_actions: A.
        num_learners: K.
        allowed: `obs -> bool[K, A]` for a raw observation, for stores that enumerate states.
    """

    obs: Any
    num_actions: int
    num_learners: int
    allowed: Callable[[Any], Array]


class Transition(NamedTuple):
    """One step.

    Attributes:
        step: its index in the episode, from 0.
        next_obs: the true next observation, never that of a reset.
        terminated: the task ended, so nothing is bootstrapped.
        last: the episode ended, by termination or truncation.
        shared: `bool[K]`, the learners whose restrictions allow `action`.
        next_allowed: `bool[K, A]`.
    """

    step: Array
    obs: Any
    action: Array
    reward: Array
    next_obs: Any
    terminated: Array
    last: Array
    shared: Array
    next_allowed: Array


class Memory(Protocol):
    """The one store of experience per seed: a replay buffer, or a model's statistics.

    It may also have `information(store) -> float[]`, which grows like a log-determinant of what it
    has seen. A `Budget` on the `"information"` schedule follows that, or else the log of the steps.
    """

    def init(self) -> Any:
        """The empty store."""

    def add(self, store: Any, transition: Transition, keep: Array) -> Any:
        """Add a transition. If `keep` is false, nothing that can be read changes."""

    def ready(self, store: Any) -> Array:
        """`bool[K]`: the learners that have enough to learn from."""

    def lesson(self, key: Array, store: Any, k: Array) -> Any:
        """What learner k's `update` takes: batches of transitions, or the model and its masks."""

    def revise(self, store: Any, feedback: Any, due: Array) -> Any:
        """Take in the stacked `feedback` of the updates that were `due: bool[K]`."""
