"""One ring of transitions for all K learners of a run, and n-step returns from it.

Nothing here costs more in a larger ring.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree
from jax import Array, lax
from jax.typing import ArrayLike

from csrl_jax.base.control import each, put, take
from csrl_jax.base.masks import pack, unpack
from csrl_jax.base.rows import RowFormat
from csrl_jax.learners.memory import Memory, Shapes, Store, Transition

Field = TypeVar("Field")
_LAST, _FIRST = 1, 2


class Ring(NamedTuple):
    """The stored transitions.

    Attributes:
        rows: `uint32[logged + capacity + 1, W]`: a log's transitions, then the ring with one spare slot.
        total: transitions ever added, less whole turns of the ring once it is full.
        links: `int[len(rows)]`, the `gap` of each row's successor, or 0 until that comes. It is there only
            where returns of several steps must find their way through interleaved episodes.
    """

    rows: Array
    total: Array
    links: Array | None


class Batch(NamedTuple):
    """Transitions for one learner, with leading axes `[updates, batch_size]`.

    The target is `reward + discount * value(next_obs)`, over `next_allowed: bool[..., A]`.
    """

    obs: ArrayTree
    action: Array
    reward: Array
    discount: Array
    next_obs: ArrayTree
    next_allowed: Array


class Row(NamedTuple, Generic[Field]):
    obs: Field
    next_obs: Field
    action: Field
    reward: Field
    terminated: Field
    bounds: Field  # `_LAST` and `_FIRST`, of its episode
    sharing: Field  # who allows the action, in the form that the way of drawing needs
    next_allowed: Field


def _earlier(flags: Array) -> Array:
    """How many of `flags` are set before each, along the first axis."""
    if len(flags) == 1:
        return jnp.zeros(flags.shape, jnp.int32)
    return jnp.cumsum(flags, axis=0, dtype=jnp.int32) - flags


def write(array: Array, slots: Array, values: Array) -> Array:
    """`array` with N `values` at `slots`, as `RingMemory.slots_for` gives them. One needs no scatter."""
    return put(array, slots[0], values[0]) if len(slots) == 1 else array.at[slots].set(values, mode="drop")


class Appending(Memory[Store]):
    """A memory that adds any number of transitions at once, by `_append`."""

    @abstractmethod
    def _append(self, store: Store, transitions: Transition, keep: Array) -> Store: ...

    def add(self, store: Store, transition: Transition, keep: Array) -> Store:
        return self._append(store, *jax.tree.map(lambda x: jnp.asarray(x)[None], (transition, keep)))

    def add_all(self, store: Store, transitions: Transition, keep: Array) -> Store:
        if type(self).add is not Appending.add:  # a subclass's own must see every transition
            return super().add_all(store, transitions, keep)
        return self._append(store, transitions, keep)


@dataclass(frozen=True, eq=False)
class RingMemory(Appending[Store]):
    """What `Replay` and `SharedReplay` share. A transition's *count* is the number that came before it."""

    shapes: Shapes
    capacity: int
    draws: tuple[int, int]
    warmup: ArrayLike
    gamma: ArrayLike
    steps: int = 1
    logged = 0

    @property
    @abstractmethod
    def _sharing(self) -> jax.ShapeDtypeStruct: ...

    @cached_property
    def format(self) -> RowFormat:
        shapes, spec = self.shapes, jax.ShapeDtypeStruct
        scalars = (spec((), kind) for kind in (jnp.int32, jnp.float32, bool, jnp.int32))
        masks = spec((shapes.num_learners, math.ceil(shapes.num_actions / 32)), jnp.uint32)
        return RowFormat(Row._make([shapes.obs, shapes.obs, *scalars, self._sharing, masks]))

    def _empty(self) -> Ring:
        size, linked = self.logged + self.capacity + 1, self.shapes.interleaved and self.steps > 1
        rows = jnp.zeros((size, self.format.width), jnp.uint32)
        return Ring(rows, jnp.int32(0), jnp.zeros(size, jnp.int32) if linked else None)

    def _slot(self, count: Array, ahead: ArrayLike = 0, turns: int = 0) -> Array:
        """Where the transition with `count + ahead` lies. With one turn, that count as a `total`."""
        start = self.logged + turns * (self.capacity + 1)
        over = count - start + ahead
        return start + jnp.where(over < 0, over, over % (self.capacity + 1))

    def _stays(self, count: Array, ahead: Array, added: Array) -> Array:
        """Whether the transition with `count + ahead` is held when the total is `count + added`."""
        return (ahead >= added - self.capacity) | (ahead < self.logged - count)

    def slots_for(self, ring: Ring, keep: Array) -> Array:
        """Where N transitions go: past the end, if not kept or pushed out by the later ones among them.

        A single one is always written, since the spare slot absorbs it if it is not kept.
        """
        ahead = _earlier(keep)
        slots = self._slot(ring.total, ahead)
        if len(keep) == 1:
            return slots
        return jnp.where(keep & self._stays(ring.total, ahead, ahead[-1] + keep[-1]), slots, len(ring.rows))

    def _extended(self, ring: Ring, t: Transition, sharing: Array, keep: Array) -> Ring:
        def words(t: Transition, sharing: Array) -> Array:
            # Where the hard mask leaves no action, a target has no legal value to bootstrap from.
            ends = t.terminated | ~t.next_allowed[0].any()
            bounds = jnp.where(t.last, _LAST, 0) | jnp.where(t.step == 0, _FIRST, 0)
            masks = pack(t.next_allowed)
            return self.format.encode(
                Row(t.obs, t.next_obs, t.action, t.reward, ends, bounds, sharing, masks)
            )

        slots, ahead, links = self.slots_for(ring, keep), _earlier(keep), ring.links
        added = ahead[-1] + keep[-1]
        if links is not None:
            gap = jnp.broadcast_to(t.gap, keep.shape).astype(jnp.int32)
            # Once `total` has gone round, a gap beyond the capacity could seem to reach the log.
            follows = (
                keep & (t.step > 0) & (gap > 0) & (gap <= jnp.minimum(ring.total + ahead, self.capacity))
            )
            follows &= self._stays(ring.total, ahead - gap, added)
            before = jnp.where(follows, self._slot(ring.total, ahead - gap), len(links))
            links = write(links, jnp.concatenate([slots, before]), jnp.concatenate([0 * gap, gap]))
        rows = write(ring.rows, slots, each(words, t._replace(gap=t.step), sharing))
        return Ring(rows, self._slot(ring.total, added, turns=1), links)

    def _read(self, ring: Ring, slots: Array, name: str) -> Array:
        return self.format.read(ring.rows, slots, [name])[0]

    def _returns(
        self, ring: Ring, first: Array, admits: Callable[[Array, Array], ArrayLike]
    ) -> tuple[Batch, list[Array]]:
        """The n-step transitions from the slots `first`, with all K masks packed, and their steps' slots.

        A return stops at an episode's end, at its newest step, and unless `admits(here, after)`.
        """
        # Every step that a return could take, at once. It takes them up to the first that is barred.
        if ring.links is None:
            path = self._slot(first, np.arange(self.steps, dtype=np.int32).reshape(-1, *[1] * first.ndim))
        else:
            chain = [first]
            for _ in range(self.steps - 1):
                chain.append(self._slot(chain[-1], ring.links.at[chain[-1]].get(mode="promise_in_bounds")))
            path = jnp.stack(chain)
        here, after, bounds = path[:-1], path[1:], self._read(ring, path, "bounds")
        same = (bounds[:-1] & _LAST) | (bounds[1:] & _FIRST) == 0  # an abandoned episode has no last step
        free = same & (after != here) & (after != self._slot(ring.total)) & admits(here, after)
        earned = self._read(ring, after, "reward")
        action, reward = self.format.read(ring.rows, first, ["action", "reward"])
        goes_on, discount, taken = jnp.bool(True), jnp.full(first.shape, self.gamma, jnp.float32), [first]
        for i in range(self.steps - 1):
            goes_on &= free[i]
            reward += jnp.where(goes_on, discount * earned[i], 0.0)
            discount = jnp.where(goes_on, discount * self.gamma, discount)
            taken.append(jnp.where(goes_on, after[i], taken[-1]))
        next_obs, _, _, ends, _, _, masks = self.format.read(ring.rows, taken[-1], Row._fields[1:])
        obs = self._read(ring, first, "obs")
        return Batch(obs, action, reward, jnp.where(ends, 0.0, discount), next_obs, masks), taken


class Buffer(NamedTuple):
    """A ring in which each row's `sharing` is the `heads` before it. The oldest row's are thus the tails.

    Attributes:
        queues: `int[K, capacity + 1]`, a ring for each learner, of the slots that it allows.
        heads: `int[K]`, where each queue's next entry goes.
    """

    ring: Ring
    queues: Array
    heads: Array


@dataclass(frozen=True, eq=False)
class Replay(RingMemory[Buffer]):
    """A `Memory` from which each learner draws, uniformly, a `Batch` of the transitions that it allows.

    Attributes:
        shapes: as given to `Learner.memory`.
        capacity: the transitions kept, for all learners together.
        draws: the leading shape of a batch, `(updates, batch_size)`.
        warmup: a learner waits until it allows this many of the stored transitions.
        gamma: the discount. Like `warmup`, it may be traced.
        steps: the n of n-step returns.
    """

    @property
    def _sharing(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.shapes.num_learners,), jnp.int32)

    def init(self) -> Buffer:
        queues = jnp.zeros((self.shapes.num_learners, self.capacity + 1), jnp.int32)
        return Buffer(self._empty(), queues, jnp.zeros(len(queues), jnp.int32))

    def _append(self, store: Buffer, transitions: Transition, keep: Array) -> Buffer:
        shared, slots = transitions.shared & keep[:, None], self.slots_for(store.ring, keep)[:, None]
        heads, learners = self._slot(store.heads, _earlier(shared)), np.arange(len(store.heads))
        places = heads if len(keep) == 1 else jnp.where(shared & (slots <= self.capacity), heads, -1)
        if places.size == 1:  # with no scatter, a CPU can take the whole step in one kernel
            queues = lax.dynamic_update_slice(store.queues, slots, (jnp.int32(0), places[0, 0]))
        else:
            queues = store.queues.at[learners, places].set(slots, mode="drop", wrap_negative_indices=False)
        ring = self._extended(store.ring, transitions, heads, keep)
        return Buffer(ring, queues, self._slot(heads[-1], shared[-1]))

    def _tails(self, store: Buffer) -> Array:
        oldest = self._slot(jnp.maximum(store.ring.total - self.capacity, 0))
        return self._slot(self.format.decode(take(store.ring.rows, oldest)).sharing)

    def held(self, store: Buffer) -> Array:
        """`int[K]`: how many of the stored transitions each learner allows."""
        return (store.heads - self._tails(store)) % (self.capacity + 1)

    def ready(self, store: Buffer) -> Array:
        return self.held(store) >= self.warmup

    def slots(self, key: Array, store: Buffer, k: Array, shape: tuple[int, ...]) -> Array:
        """Slots drawn uniformly among the transitions that learner k allows."""
        tail, held = take((self._tails(store), self.held(store)), k)

        def draw() -> Array:
            # The remainder's bias is below capacity / 2**32.
            offset = jax.random.bits(key, shape, jnp.uint32) % held.astype(jnp.uint32)
            return self._slot(tail, offset.astype(jnp.int32))

        # The branch also keeps XLA from fusing the draw into the gather and repeating it per word.
        places = lax.cond(held > 0, draw, lambda: jnp.zeros(shape, jnp.int32))
        return store.queues.at[k, places].get(mode="promise_in_bounds")

    def gather(self, store: Buffer, slots: Array, k: Array) -> Batch:
        """Learner k's n-step transitions from `slots`. They stop before an action that it forbids."""
        masks = self.format.columns.next_allowed + k * self.format.layout.next_allowed.shape[1]

        def allows(here: Array, after: Array) -> Array:
            action = self._read(store.ring, after, "action")
            word = store.ring.rows.at[here, masks + (action >> 5)].get(mode="promise_in_bounds")
            return (word >> (action & 31).astype(jnp.uint32)) & 1 > 0

        batch, _ = self._returns(store.ring, slots, allows)
        return batch._replace(next_allowed=unpack(batch.next_allowed[..., k, :], self.shapes.num_actions))

    def sample(self, key: Array, store: Buffer, k: Array) -> Batch:
        return self.gather(store, self.slots(key, store, k, self.draws), k)
