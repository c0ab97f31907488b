"""The steps that have not been learned from yet, and their lambda-returns."""

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array, lax

from csrl_jax.base import xla
from csrl_jax.base.masks import rank
from csrl_jax.learners.memory import Shapes, Transition
from csrl_jax.learners.replay import Appending

T = TypeVar("T")


class Steps(NamedTuple):
    """Transitions whose observations are kept apart.

    Attributes:
        obs, next_obs: rows of the table of observations.
        ends: nothing is bootstrapped.
        gap: as in `Transition`, but 0 unless the episode's previous step is in the same rollout.
    """

    obs: Array
    next_obs: Array
    action: Array
    reward: Array
    ends: Array
    gap: Array
    shared: Array
    next_allowed: Array


class Note(NamedTuple):
    """The network's `outputs: float[K * A]` at a step's observation, when it had made so many `updates`."""

    outputs: Array
    updates: Array


class Queue(NamedTuple):
    """A ring of C `steps`, in which the `waiting` ones from `start` have not been learned from.

    The `table` has each step's next observation, and then C rows for the observations that are not those.
    Only steps that come with `notes` write them. The others leave older ones, which are out of date.
    """

    table: ArrayTree
    steps: Steps
    notes: Note
    start: Array
    waiting: Array


class Rollout(NamedTuple):
    """R `steps` in the order in which they came, for the heads that are `due: bool[K]`."""

    table: ArrayTree
    steps: Steps
    notes: Note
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
        table = jax.tree.map(lambda x: jnp.zeros((2 * size, *x.shape), x.dtype), self.shapes.obs)
        scalars = (jnp.zeros(size, kind) for kind in (*[jnp.int32] * 3, jnp.float32, bool, jnp.int32))
        masks = jnp.zeros((size, heads), bool), jnp.zeros((size, heads, self.shapes.num_actions), bool)
        notes = Note(
            jnp.zeros((size, heads * self.shapes.num_actions), jnp.float32), jnp.full(size, -1, jnp.int32)
        )
        return Queue(table, Steps._make([*scalars, *masks]), notes, zero, zero)

    def _append(self, store: Queue, transitions: Transition, keep: Array) -> Queue:
        return self.add_by_slot(store, transitions, keep, rank(keep))

    def add_by_slot(self, store: Queue, transitions: Transition, keep: Array, places: Array) -> Queue:
        t, size, behind = transitions, self.capacity, store.waiting + places
        rows, gap = (store.start + behind) % size, jnp.where(t.step > 0, t.gap, 0)
        gap = jnp.where(gap <= behind % self.size, gap, 0)
        # A simulator's step starts from the observation that the last one gave. A caller's need not.
        known = (gap > 0) & (self.shapes.parallel is not None)
        own = jnp.where(known, (rows - gap) % size, size + rows)
        # Where the hard mask leaves no action, a target has no legal value to bootstrap from.
        ends = t.terminated | ~t.next_allowed[:, 0].any(-1)
        steps = Steps(own, rows, t.action, t.reward, ends, gap, t.shared, t.next_allowed)

        def written(held: T, where: Array, new: T, wanted: Array) -> T:
            where = jnp.where(wanted, where, 2 * size)
            return jax.tree.map(lambda x, y: x.at[where].set(y.astype(x.dtype), mode="drop"), held, new)

        table = written(written(store.table, own, t.obs, keep & ~known), rows, t.next_obs, keep)
        notes = store.notes if t.note is None else written(store.notes, rows, t.note, keep)
        waiting = store.waiting + keep.sum(dtype=jnp.int32)
        # Rollouts are pushed out only while no restriction has a choice to learn.
        lost = jnp.maximum(waiting - size + self.size - 1, 0) // self.size
        return self._without(
            Queue(table, written(store.steps, rows, steps, keep), notes, store.start, waiting), lost
        )

    def _without(self, store: Queue, rollouts: Array) -> Queue:
        oldest = rollouts * jnp.int32(self.size)
        return store._replace(start=(store.start + oldest) % self.capacity, waiting=store.waiting - oldest)

    def ready(self, store: Queue) -> Array:
        return jnp.broadcast_to(store.waiting >= self.size, self.shapes.num_learners)

    def sample(self, key: Array, store: Queue, k: Array) -> Rollout:
        rows = (store.start + jnp.arange(self.size, dtype=jnp.int32)) % self.capacity
        return Rollout(store.table, *at((store.steps, store.notes), rows), k)

    def take_feedback(self, store: Queue, feedback: tuple[()], due: Array) -> Queue:
        return self._without(store, due.any())


def at(tree: T, rows: Array) -> T:
    return jax.tree.map(lambda x: x.at[rows].get(mode="promise_in_bounds"), tree)


def successors(steps: Steps) -> Array:
    """`int[R]`: the place of the next step of each one's episode, or its own if the rollout has none."""
    here = jnp.arange(len(steps.gap), dtype=jnp.int32)
    return here.at[jnp.where(steps.gap > 0, here - steps.gap, len(here))].set(here, mode="drop")


def lambda_returns(steps: Steps, values: Array, *, gamma: float, td_lambda: float) -> Array:
    """Peng's Q(lambda) for each head, from the next states' `values: float[R, K, A]`: `float[R, K]`.

    A head's trace is cut before an action that it forbids, and where its episode leaves the rollout.
    """
    size, after, goes_on = len(values), successors(steps), ~steps.ends[:, None]
    trace = jnp.where(
        goes_on & (after != jnp.arange(size))[:, None] & at(steps.shared, after), td_lambda, 0.0
    )
    best = jnp.where(goes_on, values.max(-1, where=steps.next_allowed, initial=-jnp.inf), 0.0)

    def doubled(_: int, path: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """A return is `total + weight * (the return of the step `later`)`. This looks twice as far."""
        (total, weight), (more, further, later) = path[:2], at(path, path[2])
        return total + weight * more, weight * further, later

    first = steps.reward[:, None] + gamma * (1 - trace) * best, gamma * trace, after
    return lax.fori_loop(0, (size - 1).bit_length(), doubled, first)[0]


def shuffled(key: Array, epochs: int, batches: int, size: int) -> Array:
    """For each epoch, the numbers below `batches * size` in a random order: `int[epochs * batches, size]`.

    It turns each column of an epoch's table, each row and each column again, since sorting is slow.
    """

    def table(turns: Array) -> Array:
        row, column = jnp.indices((batches, size), jnp.uint32)
        row = (row + at(turns[0], column)) % batches
        column = (column + at(turns[1], row)) % size
        return (row + at(turns[2], column)) % batches * size + column

    # In a kernel of their own, the turns are not drawn again for each use.
    shape = epochs, 3, max(batches, size)
    turns = xla.as_one_kernel(lambda _: jax.random.bits(key, shape, jnp.uint32) >> 1)(())
    return jax.vmap(table)(turns).reshape(-1, size).astype(jnp.int32)
