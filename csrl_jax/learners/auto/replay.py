"""The replay of `AutoDQN`: batches for the network, and all that it holds for the posterior."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from csrl_jax.base.masks import pack, pick, unpack
from csrl_jax.base.rows import RowFormat
from csrl_jax.learners.auto.scales import Moments, Standardiser
from csrl_jax.learners.deep import common
from csrl_jax.learners.memory import Transition
from csrl_jax.learners.replay import Ring, RingMemory

LOG_SHARE = 0.25
"""The least share of every batch that comes from a log, if there is one."""


class Steps(NamedTuple):
    """B transitions of one step.

    Attributes:
        obs, next_obs: `float[B, D]`, not standardised.
        allowed, next_allowed: `bool[B, A]`, by any restriction.
        rules, next_rules: `bool[B, R, A]`, the masks of the rules that are evidence.
    """

    obs: Array
    next_obs: Array
    action: Array
    reward: Array
    terminated: Array
    allowed: Array
    next_allowed: Array
    rules: Array
    next_rules: Array


@struct.dataclass
class Held:
    """A replay's transitions, by their *places* from 0, the oldest first, and their scales.

    Attributes:
        largest_reward: in size.
        layout: a row's, flattened so that it can be hashed.
    """

    rows: Array
    total: Array
    inputs: Standardiser
    largest_reward: Array
    layout: tuple[Any, Any] = struct.field(pytree_node=False)
    logged: int = struct.field(pytree_node=False)
    num_actions: int = struct.field(pytree_node=False)
    evidence: tuple[int, ...] = struct.field(pytree_node=False)

    @property
    def room(self) -> int:
        return len(self.rows) - 1

    @property
    def count(self) -> Array:
        return jnp.minimum(self.total, self.room)

    def since(self, total: Array) -> Array:
        """How many have come since the ring had this `total`, if it has not gone round meanwhile."""
        return self.total - total + (self.total < total) * (len(self.rows) - self.logged)

    def actions(self, places: Array) -> Array:
        return self._format.read(self.rows, self._slots(places), ["action"])[0]

    def steps(self, places: Array) -> Steps:
        row = self._format.decode(self.rows.at[self._slots(places)].get(mode="promise_in_bounds"))
        masks = [unpack(x, self.num_actions) for x in (row.sharing, row.next_allowed)]
        by_rules = [x[:, np.array(self.evidence, np.int32)] for x in masks]
        seen = map(common.flatten, (row.obs, row.next_obs))
        return Steps._make(
            [*seen, row.action, row.reward, row.terminated, *(x.any(1) for x in masks), *by_rules]
        )

    @property
    def _format(self) -> RowFormat:
        return RowFormat(jax.tree.unflatten(*self.layout))

    def _slots(self, places: Array) -> Array:
        live = (places + self.total - self.count - self.logged) % (len(self.rows) - self.logged)
        return jnp.where(places < self.logged, places, self.logged + live)


class SharedBuffer(NamedTuple):
    """A ring in which `sharing` is `Transition.allowed`, packed, and what is known of its scales."""

    ring: Ring
    inputs: Moments
    largest_reward: Array


class SharedBatch(NamedTuple):
    """n-step transitions with leading axes `[updates, batch_size]`, and all that the memory holds.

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
    held: Held


@dataclass(frozen=True, eq=False)
class SharedReplay(RingMemory[SharedBuffer]):
    """One network draws one uniform batch for all of its heads. The fields are `Replay`'s, and one more.

    Attributes:
        logged: the first this many transitions are a log's, and are never overwritten.
    """

    logged: int = 0

    @property
    def _sharing(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            (self.shapes.num_learners, math.ceil(self.shapes.num_actions / 32)), jnp.uint32
        )

    def init(self) -> SharedBuffer:
        return SharedBuffer(self._empty(), Moments.none(common.width(self.shapes.obs)), jnp.float32(0))

    def _append(self, store: SharedBuffer, transitions: Transition, keep: Array) -> SharedBuffer:
        largest = jnp.where(keep, jnp.abs(transitions.reward), 0).max().astype(jnp.float32)
        return SharedBuffer(
            self._extended(store.ring, transitions, pack(transitions.allowed), keep),
            store.inputs.add_all(common.flatten(transitions.obs), keep),
            jnp.maximum(store.largest_reward, largest),
        )

    def ready(self, store: SharedBuffer) -> Array:
        return jnp.broadcast_to(store.ring.total >= self.warmup, self.shapes.num_learners)

    def _draw(self, key: Array, total: Array) -> Array:
        """Transitions, by their counts."""
        live = jnp.clip(total - self.logged, 0, self.capacity)
        bits = (jax.random.bits(key, self.draws, jnp.uint32) >> 1).astype(jnp.int32)
        recent = jnp.maximum(total - 1 - bits % jnp.maximum(live, 1), 0)
        if not self.logged:
            return recent
        share = jnp.maximum(LOG_SHARE, self.logged / (self.logged + live))
        return jnp.where(np.arange(self.draws[1]) < share * self.draws[1], bits % self.logged, recent)

    def sample(self, key: Array, store: SharedBuffer, k: Array) -> SharedBatch:
        """`k: bool[K]` are the heads that are due."""
        ring, inputs = store.ring, store.inputs.standardiser()
        batch, taken = self._returns(ring, self._slot(self._draw(key, ring.total)), lambda *_: True)
        action, masks = (
            self._read(ring, jnp.stack(taken), name)[..., None] for name in ("action", "sharing")
        )
        allows = ((pick(masks[..., 0], action >> 5) >> (action & 31).astype(jnp.uint32)) & 1 > 0).all(0)
        obs, next_obs = (inputs(jax.vmap(common.flatten)(x)) for x in (batch.obs, batch.next_obs))
        leaves, tree = jax.tree.flatten(self.format.layout)
        fixed = (tree, tuple(leaves)), self.logged, self.shapes.num_actions, self.shapes.evidence
        held = Held(ring.rows, ring.total, inputs, store.largest_reward, *fixed)
        return SharedBatch(obs, next_obs, *batch[1:4], k & allows, batch[5], held)
