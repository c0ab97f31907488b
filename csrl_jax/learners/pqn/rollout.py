"""The steps that have not been learned from yet, and their lambda-returns."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array, lax

from csrl_jax.base.masks import rank
from csrl_jax.learners.memory import Shapes, Transition
from csrl_jax.learners.replay import Appending


class Steps(NamedTuple):
    """Transitions without their observations.

    Attributes:
        ends: nothing is bootstrapped.
        gap: as in `Transition`, but 0 for an episode's first.
    """

    action: Array
    reward: Array
    ends: Array
    gap: Array
    shared: Array
    next_allowed: Array


class Queue(NamedTuple):
    """A ring, in which the `waiting` rows from `start` have not been learned from."""

    obs: ArrayTree
    next_obs: ArrayTree
    steps: Steps
    start: Array
    waiting: Array


class Rollout(NamedTuple):
    """R `steps` in the order in which they came. Their observations are the ring's `rows: int[R]`."""

    obs: ArrayTree
    next_obs: ArrayTree
    rows: Array
    steps: Steps
    due: Array


@dataclass(frozen=True, eq=False)
class Rollouts(Appending[Queue]):
    """Cuts a run's transitions into rollouts of `size`, so that each is in exactly one.

    There is room beyond that for those that come between a rollout's last and its update.
    """

    shapes: Shapes
    size: int

    @property
    def capacity(self) -> int:
        return self.size + (self.size if self.shapes.parallel is None else self.shapes.parallel - 1)

    def init(self) -> Queue:
        size, heads, zero = self.capacity, self.shapes.num_learners, jnp.int32(0)
        obs = jax.tree.map(lambda x: jnp.zeros((size, *x.shape), x.dtype), self.shapes.obs)
        scalars = (jnp.zeros(size, kind) for kind in (jnp.int32, jnp.float32, bool, jnp.int32))
        masks = jnp.zeros((size, heads), bool), jnp.zeros((size, heads, self.shapes.num_actions), bool)
        return Queue(obs, obs, Steps(*scalars, *masks), zero, zero)

    def _append(self, store: Queue, t: Transition, keep: Array) -> Queue:
        # Where the hard mask leaves no action, a target has no legal value to bootstrap from.
        ends, gap = t.terminated | ~t.next_allowed[:, 0].any(-1), jnp.where(t.step > 0, t.gap, 0)
        new = t.obs, t.next_obs, Steps(t.action, t.reward, ends, gap, t.shared, t.next_allowed)
        rows = jnp.where(keep, (store.start + store.waiting + rank(keep)) % self.capacity, self.capacity)
        held = jax.tree.map(lambda x, y: x.at[rows].set(y.astype(x.dtype), mode="drop"), store[:3], new)
        waiting = store.waiting + keep.sum(dtype=jnp.int32)
        # Steps are pushed out only while no restriction has a choice to learn.
        return self._without(Queue(*held, store.start, waiting), jnp.maximum(waiting - self.capacity, 0))

    def _without(self, store: Queue, oldest: Array) -> Queue:
        return store._replace(start=(store.start + oldest) % self.capacity, waiting=store.waiting - oldest)

    def ready(self, store: Queue) -> Array:
        return jnp.broadcast_to(store.waiting >= self.size, self.shapes.num_learners)

    def sample(self, key: Array, store: Queue, k: Array) -> Rollout:
        rows = (store.start + jnp.arange(self.size, dtype=jnp.int32)) % self.capacity
        return Rollout(store.obs, store.next_obs, rows, at(store.steps, rows), k)

    def take_feedback(self, store: Queue, feedback: tuple[()], due: Array) -> Queue:
        return self._without(store, due.any() * jnp.int32(self.size))


def at(tree: ArrayTree, rows: Array) -> ArrayTree:
    return jax.tree.map(lambda x: x.at[rows].get(mode="promise_in_bounds"), tree)


def lambda_returns(steps: Steps, values: Array, *, gamma: float, td_lambda: float) -> Array:
    """Peng's Q(lambda) for each head, from the next states' `values: float[R, K, A]`: `float[R, K]`.

    A head's trace is cut before an action that it forbids, and where its episode leaves the rollout.
    """
    size = len(values)
    here = jnp.arange(size, dtype=jnp.int32)
    before = jnp.where((steps.gap > 0) & (steps.gap <= here), here - steps.gap, size)
    after = here.at[before].set(here, mode="drop")
    goes_on = ~steps.ends[:, None]
    trace = jnp.where(goes_on & (after != here)[:, None] & at(steps.shared, after), td_lambda, 0.0)
    best = jnp.where(goes_on, values.max(-1, where=steps.next_allowed, initial=-jnp.inf), 0.0)

    def doubled(_: int, path: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """A return is `total + weight * (the return of the step `later`)`. This looks twice as far."""
        (total, weight, _), (more, further, later) = path, at(path, path[2])
        return total + weight * more, weight * further, later

    first = steps.reward[:, None] + gamma * (1 - trace) * best, gamma * trace, after
    return lax.fori_loop(0, (size - 1).bit_length(), doubled, first)[0]


def shuffled(key: Array, batches: int, size: int) -> Array:
    """The numbers below `batches * size` in a random order, as `int[batches, size]`.

    It turns each column of that table, each row and each column again, since sorting is slow.
    """
    turns = jax.random.randint(key, (3, max(batches, size)), 0, batches * size, jnp.int32)
    row, column = jnp.indices((batches, size), jnp.int32)
    row = (row + at(turns[0], column)) % batches
    column = (column + at(turns[1], row)) % size
    return (row + at(turns[2], column)) % batches * size + column
