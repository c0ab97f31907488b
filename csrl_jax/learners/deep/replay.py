"""One replay buffer for K learners, each of which samples only what its restriction allows.

Each learner has a ring of the rows that it allows. Nothing here costs more in a larger buffer.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from csrl_jax.base.control import put, take
from csrl_jax.base.masks import pack, unpack
from csrl_jax.base.rows import RowFormat
from csrl_jax.learners.memory import Memory, Shapes, Transition


class Buffer(NamedTuple):
    """The stored transitions. Each ring has a spare slot, which absorbs writes that are not kept.

    Attributes:
        rows: `uint32[capacity + 1, W]`.
        total: transitions ever added. This and `heads` go round, by whole turns of the rings.
        rings: `int[K, capacity + 1]`, each learner's slots in `rows`.
        heads: `int[K]`, entries ever added to each ring.
    """

    rows: Array
    total: Array
    rings: Array
    heads: Array


class Batch(NamedTuple):
    """Transitions for one learner, with leading axes `[updates, batch_size]`.

    The target is `reward + discount * value(next_obs)`, over `next_allowed: bool[..., A]`.
    """

    obs: Any
    action: Array
    reward: Array
    discount: Array
    next_obs: Any
    next_allowed: Array


class _Row(NamedTuple):
    obs: Any
    next_obs: Any
    action: Any
    reward: Any
    terminated: Any
    last: Any
    heads: Any  # the rings' heads before this row: once it is the oldest, they are the tails
    next_allowed: Any


@dataclass(frozen=True, eq=False)
class Replay(Memory):
    """A `Memory` from which each learner draws, uniformly, a `Batch` of the transitions that it allows.

    Attributes:
        shapes: as given to `Learner.memory`.
        capacity: the transitions kept, for all learners together.
        draws: the leading shape of a batch, `(updates, batch_size)`.
        warmup: a learner waits until it allows this many of the stored transitions.
        gamma: the discount. Like `warmup`, it may be traced.
        steps: the n of n-step returns.
    """

    shapes: Shapes
    capacity: int
    draws: tuple[int, int]
    warmup: Any
    gamma: Any
    steps: int = 1

    @cached_property
    def _format(self) -> RowFormat:
        size, words = self.shapes.num_learners, math.ceil(self.shapes.num_actions / 32)
        spec = jax.ShapeDtypeStruct
        layout = _Row(
            obs=self.shapes.obs,
            next_obs=self.shapes.obs,
            action=spec((), jnp.int32),
            reward=spec((), jnp.float32),
            terminated=spec((), bool),
            last=spec((), bool),
            heads=spec((size,), jnp.int32),
            next_allowed=spec((size, words), jnp.uint32),
        )
        return RowFormat(layout)

    def init(self) -> Buffer:
        size, slots = self.shapes.num_learners, self.capacity + 1
        return Buffer(
            rows=jnp.zeros((slots, self._format.width), jnp.uint32),
            total=jnp.int32(0),
            rings=jnp.zeros((size, slots), jnp.int32),
            heads=jnp.zeros(size, jnp.int32),
        )

    def next_slot(self, store: Buffer) -> Array:
        """The spare slot, where the next transition goes."""
        return store.total % (self.capacity + 1)

    def add(self, store: Buffer, transition: Transition, keep: Array) -> Buffer:
        t, slot = transition, self.next_slot(store)
        # Where the hard mask leaves no action, a target has no legal value to bootstrap from.
        ends = t.terminated | ~t.next_allowed[0].any()
        row = _Row(t.obs, t.next_obs, t.action, t.reward, ends, t.last, store.heads, pack(t.next_allowed))
        words = self._format.encode(row)
        places = (jnp.arange(len(store.heads)), store.heads % (self.capacity + 1))
        rings = store.rings.at[places].set(slot, unique_indices=True, mode="promise_in_bounds")
        total, heads = store.total + keep, store.heads + (t.shared & keep)
        total = jnp.where(total == self._cycle, self.capacity + 1, total)
        return Buffer(put(store.rows, slot, words), total, rings, jnp.where(heads == self._cycle, 0, heads))

    @property
    def _cycle(self) -> int:
        """Where the counters go round: the last whole turn of the rings that an `int32` holds."""
        return (2**31 - 1) // (self.capacity + 1) * (self.capacity + 1)

    def held(self, store: Buffer) -> Array:
        """`int[K]`: how many of the stored transitions each learner allows."""
        difference = store.heads - self._tails(store)
        return jnp.where(difference < 0, difference + self._cycle, difference)

    def _tails(self, store: Buffer) -> Array:
        oldest = jnp.maximum(store.total - self.capacity, 0) % (self.capacity + 1)
        return self._format.decode(take(store.rows, oldest)).heads

    def ready(self, store: Buffer) -> Array:
        return self.held(store) >= self.warmup

    def slots(self, key: Array, store: Buffer, k: Array, shape: tuple[int, ...]) -> Array:
        """Slots drawn uniformly among the transitions that learner k allows."""
        tail, held = take(self._tails(store), k) % (self.capacity + 1), take(self.held(store), k)

        def draw() -> Array:
            # The remainder's bias is below capacity / 2**32.
            offset = jax.random.bits(key, shape, jnp.uint32) % held.astype(jnp.uint32)
            return (tail + offset.astype(jnp.int32)) % (self.capacity + 1)

        # The branch also keeps XLA from fusing the draw into the gather and repeating it per word.
        places = lax.cond(held > 0, draw, lambda: jnp.zeros(shape, jnp.int32))
        return store.rings.at[k, places].get(mode="promise_in_bounds")

    def gather(self, store: Buffer, slots: Array, k: Array) -> Batch:
        """The n-step transitions that start at `slots`, for learner k.

        A return stops early at an episode's end, at the newest transition, and before an action
        that the restriction forbids.
        """

        def read(at: Array) -> _Row:
            return self._format.decode(store.rows.at[at].get(mode="promise_in_bounds"))

        first, columns = read(slots), self._format.columns

        def word(at: Array, column: Any) -> Array:
            return store.rows.at[at, column].get(mode="promise_in_bounds")

        reward, discount = first.reward, jnp.full(slots.shape, self.gamma, jnp.float32)
        # Every step that a return could take, at once. It takes them up to the first that is barred.
        here = (slots + np.arange(self.steps - 1, dtype=np.int32).reshape(-1, *[1] * slots.ndim)) % (
            self.capacity + 1
        )
        after = (here + 1) % (self.capacity + 1)
        action = word(after, columns.action)
        masks = columns.next_allowed + k * self._format.layout.next_allowed.shape[1]
        allowed = (word(here, masks + (action // 32).astype(jnp.int32)) >> (action % 32)) & 1 > 0
        free = allowed & (word(here, columns.last) == 0) & (after != self.next_slot(store))
        earned = lax.bitcast_convert_type(word(after, columns.reward), jnp.float32)
        goes_on = jnp.bool(True)
        for i in range(self.steps - 1):
            goes_on &= free[i]
            reward += jnp.where(goes_on, discount * earned[i], 0.0)
            discount = jnp.where(goes_on, discount * self.gamma, discount)
            slots = jnp.where(goes_on, after[i], slots)
        end = read(slots)
        return Batch(
            obs=first.obs,
            action=first.action,
            reward=reward,
            discount=jnp.where(end.terminated, 0.0, discount),
            next_obs=end.next_obs,
            next_allowed=unpack(end.next_allowed[..., k, :], self.shapes.num_actions),
        )

    def sample(self, key: Array, store: Buffer, k: Array) -> Batch:
        return self.gather(store, self.slots(key, store, k, self.draws), k)
