"""What the K learners of a run share, and the protocol of the store that holds it."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array, lax

from csrl_jax.base.control import like
from csrl_jax.base.masks import leading

Store = TypeVar("Store")


class Shapes(NamedTuple):
    """What is known of a problem before its first step.

    Attributes:
        obs: a pytree of `ShapeDtypeStruct`, as learners see it (after scaling).
        num_actions: A.
        num_learners: K.
        allowed: `obs -> bool[K, A]` for a raw observation, for stores that enumerate states.
        interleaved: several episodes are open at once, so their transitions arrive mixed.
        parallel: the most transitions that arrive at once, or None if the environment is the caller's.
        evidence: the restrictions whose masks a `SharedLearner` may `consult`.
    """

    obs: Any
    num_actions: int
    num_learners: int
    allowed: Callable[[ArrayTree], Array]
    interleaved: bool = False
    parallel: int | None = None
    evidence: tuple[int, ...] = ()


class Transition(NamedTuple):
    """One step.

    Attributes:
        step: its index in the episode, from 0.
        next_obs: the true next observation, never that of a reset.
        terminated: the task ended, so nothing is bootstrapped.
        last: the episode ended, by termination or truncation.
        shared: `bool[K]`, the learners whose restrictions allow `action`.
        next_allowed: `bool[K, A]`.
        gap: how many kept transitions ago its episode's previous one was added, where 1 is the one just
            before. It means nothing at step 0.
        note: that of a `NotedChoice`, or None.
        allowed: `bool[K, A]` at `obs`. Only the memory of a `SharedLearner` gets it.
    """

    step: Array
    obs: ArrayTree
    action: Array
    reward: Array
    next_obs: ArrayTree
    terminated: Array
    last: Array
    shared: Array
    next_allowed: Array
    gap: Array | int = 1
    note: ArrayTree | None = None
    allowed: Any = None

    def cleaned(self) -> "Transition":
        """Nothing is bootstrapped from a terminal state, but zero times its NaN would be NaN."""

        def needed(x: Array) -> Array:
            inexact = jnp.issubdtype(x.dtype, jnp.inexact)
            return jnp.where(self.terminated & ~jnp.isfinite(x), 0, x) if inexact else x

        return self._replace(next_obs=jax.tree.map(needed, self.next_obs))


class Memory(Protocol[Store]):
    """A run's one store of experience: a replay buffer, or a model's statistics.

    Subclass it, and write `init`, `add`, `ready` and `sample`. The `store` is a pytree of arrays.
    """

    @abstractmethod
    def init(self) -> Store:
        """The empty store."""

    @abstractmethod
    def add(self, store: Store, transition: Transition, keep: Array) -> Store:
        """Add a transition. If `keep` is false, nothing that can be read may change."""

    def add_all(self, store: Store, transitions: Transition, keep: Array) -> Store:
        """`add` each of N transitions in order, with `keep: bool[N]`. No two are of the same episode."""

        def add(store: Store, given: tuple[Transition, Array]) -> tuple[Store, None]:
            return like(self.add(store, *given), store), None

        given = transitions._replace(gap=jnp.broadcast_to(transitions.gap, keep.shape)), keep
        if len(keep) == 1:
            return add(store, jax.tree.map(lambda x: x[0], given))[0]
        return lax.scan(add, store, given)[0]

    def add_by_slot(self, store: Store, transitions: Transition, keep: Array, places: Array) -> Store:
        """`add_all` for a step of N slots, as they are: last moves go first, and none is `cleaned` yet.

        Each that is kept follows `places: int[N]` of the others. Override it only to spare a copy.
        """
        given, order = (jax.vmap(Transition.cleaned)(transitions), keep), leading(transitions.last)
        return self.add_all(store, *jax.tree.map(lambda x: x.at[order].get(mode="promise_in_bounds"), given))

    @abstractmethod
    def ready(self, store: Store) -> Array:
        """`bool[K]`: the learners that have enough to learn from."""

    @abstractmethod
    def sample(self, key: Array, store: Store, k: Array) -> object:
        """What learner k's `update` takes: batches of transitions, or a model."""

    def take_feedback(self, store: Store, feedback: Any, due: Array) -> Store:
        """Take in the stacked `Report.feedback` of the updates that were `due: bool[K]`."""
        return store

    def abandon(self, store: Store, count: Array) -> Store:
        """Take in that `count` of a cohort's episodes have ended with no transition that was `last`."""
        return store

    def information(self, store: Store, steps: Array) -> Array:
        """What a `Budget` on the `"information"` schedule follows. It grows like a log-determinant."""
        return jnp.log1p(steps.astype(jnp.uint32).astype(jnp.float32))
