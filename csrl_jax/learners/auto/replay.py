"""A replay from which one network draws one batch for all of its heads."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from csrl_jax.base.control import put, select
from csrl_jax.base.masks import pack, unpack
from csrl_jax.base.rows import RowFormat
from csrl_jax.learners.auto.scales import Moments, Standardiser
from csrl_jax.learners.deep import common
from csrl_jax.learners.memory import Memory, Shapes, Transition

LOG_SHARE = 0.25
"""The least share of every batch that comes from a log, if there is one."""


class SharedBuffer(NamedTuple):
    """The stored transitions, and what is known of their scales.

    Attributes:
        rows: `uint32[logged + capacity + 1, W]`: a log's transitions, then a ring with a spare slot.
        total: transitions ever added. It goes round, by whole turns of the ring.
        largest_reward: in size.
    """

    rows: Array
    total: Array
    inputs: Moments
    largest_reward: Array


class SharedBatch(NamedTuple):
    """n-step transitions with leading axes `[updates, batch_size]`, and the memory's latest scales.

    Attributes:
        obs, next_obs: `float[..., D]`, standardised.
        trains: `bool[..., K]`, the heads that are due and allow every action of the transition.
        next_allowed: `bool[..., K, A]`, packed.
    """

    obs: Array
    next_obs: Array
    action: Array
    reward: Array
    discount: Array
    trains: Array
    next_allowed: Array
    inputs: Standardiser
    largest_reward: Array


class _Row(NamedTuple):
    action: Any
    reward: Any
    terminated: Any
    last: Any
    shared: Any
    obs: Any
    next_obs: Any
    next_allowed: Any


@dataclass(frozen=True, eq=False)
class SharedReplay(Memory):
    """Uniform sampling. The fields are those of `Replay`, and one more.

    Attributes:
        logged: the first this many transitions are a log's, and are never overwritten.
    """

    shapes: Shapes
    capacity: int
    draws: tuple[int, int]
    warmup: Any
    gamma: Any
    steps: int
    logged: int

    @cached_property
    def _format(self) -> RowFormat:
        shapes, spec = self.shapes, jax.ShapeDtypeStruct
        scalars = (spec((), kind) for kind in (jnp.int32, jnp.float32, bool, bool))
        shared = spec((math.ceil(shapes.num_learners / 32),), jnp.uint32)
        masks = spec((shapes.num_learners, math.ceil(shapes.num_actions / 32)), jnp.uint32)
        return RowFormat(_Row._make([*scalars, shared, shapes.obs, shapes.obs, masks]))

    def init(self) -> SharedBuffer:
        rows = jnp.zeros((self.logged + self.capacity + 1, self._format.width), jnp.uint32)
        return SharedBuffer(rows, jnp.int32(0), Moments.none(common.width(self.shapes.obs)), jnp.float32(0))

    def _slot(self, count: Array) -> Array:
        """Where the transition that follows `count` others lies."""
        return jnp.where(
            count < self.logged, count, self.logged + (count - self.logged) % (self.capacity + 1)
        )

    def add(self, store: SharedBuffer, transition: Transition, keep: Array) -> SharedBuffer:
        t, turn = transition, self.capacity + 1
        # Where the hard mask leaves no action, a target has no legal value to bootstrap from.
        ends = t.terminated | ~t.next_allowed[0].any()
        row = _Row(t.action, t.reward, ends, t.last, pack(t.shared), t.obs, t.next_obs, pack(t.next_allowed))
        scales = (
            store.inputs.add(common.flatten(common.batch_of_one(t.obs))[0]),
            jnp.maximum(store.largest_reward, jnp.abs(t.reward)),
        )
        total, most = store.total + keep, self.logged + (2**31 - 2**20 - self.logged) // turn * turn
        total = jnp.where(total == most, self.logged + turn, total)
        rows = put(store.rows, self._slot(store.total), self._format.encode(row))
        return SharedBuffer(rows, total, *select(keep, scales, store[2:]))

    def ready(self, store: SharedBuffer) -> Array:
        """Until a reward other than zero has come, there is nothing to learn, and no scale to learn it in."""
        ready = (store.total >= self.warmup) & (store.largest_reward > 0)
        return jnp.broadcast_to(ready, self.shapes.num_learners)

    def _draw(self, key: Array, store: SharedBuffer) -> Array:
        """Transitions, as the number of others that came before each."""
        live = jnp.clip(store.total - self.logged, 0, self.capacity)
        bits = jax.random.bits(key, self.draws, jnp.uint32) >> 1
        recent = store.total - 1 - bits.astype(jnp.int32) % jnp.maximum(live, 1)
        if not self.logged:
            return recent
        share = jnp.maximum(LOG_SHARE, self.logged / (self.logged + live))
        from_log = np.arange(self.draws[1]) < share * self.draws[1]
        return jnp.where(from_log, bits.astype(jnp.int32) % self.logged, recent)

    def sample(self, key: Array, store: SharedBuffer, k: Array) -> SharedBatch:
        """`k: bool[K]` are the heads that are due. Returns stop at an episode's end or the newest step."""
        first, ahead = self._draw(key, store), np.arange(self.steps, dtype=np.int32)[:, None, None]
        counts = first + ahead
        slots = self._slot(counts)
        action, reward, terminated, last, shared = self._format.read(store.rows, slots, _Row._fields[:5])
        ended_before = jnp.cumsum(last, axis=0) > last
        taken = ~ended_before & (counts < store.total)
        length = jnp.maximum(taken.sum(0, dtype=jnp.int32), 1)
        (obs,) = self._format.read(store.rows, slots[0], ["obs"])
        next_obs, masks = self._format.read(store.rows, self._slot(first + length - 1), _Row._fields[6:])
        inputs, discounts = store.inputs.standardiser(), jnp.float32(self.gamma) ** ahead
        allows = unpack(shared, self.shapes.num_learners) | ~taken[..., None]
        return SharedBatch(
            obs=inputs(jax.vmap(common.flatten)(obs)),
            next_obs=inputs(jax.vmap(common.flatten)(next_obs)),
            action=action[0],
            reward=jnp.where(taken, discounts * reward, 0.0).sum(0),
            discount=jnp.where((taken & terminated).any(0), 0.0, jnp.where(taken, self.gamma, 1.0).prod(0)),
            trains=k & allows.all(0),
            next_allowed=masks,
            inputs=inputs,
            largest_reward=store.largest_reward,
        )
