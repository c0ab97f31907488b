"""Prioritized replay (Schaul et al., 2016), with one priority per learner and transition.

Sampling is by rejection: draw uniformly, and accept with probability `priority / highest`. That
is exactly proportional and, unlike a sum tree, costs the same at any capacity.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from csrl_jax.learners.memory import Transition
from csrl_jax.learners.replay import Appending, Batch, Buffer, Replay, write

_CANDIDATES = 4
_FLOOR = 1e-3
"""No priority counts for less than this share of the highest, which bounds the expected tries."""


class PrioritizedBuffer(NamedTuple):
    """`priorities: float[capacity + 1, K]`, raised to the exponent; `highest: float[K]` so far."""

    buffer: Buffer
    priorities: Array
    highest: Array


class WeightedBatch(NamedTuple):
    """A batch with its importance weights, at most 1, and the slots that it came from."""

    batch: Batch
    weights: Array
    slots: Array


class SampleLosses(NamedTuple):
    """An update's feedback: the loss of the transition in each slot."""

    slots: Array
    losses: Array


@dataclass(frozen=True, eq=False)
class PrioritizedReplay(Appending[PrioritizedBuffer]):
    """Samples in proportion to `loss ** priority_exponent`. New transitions get the highest so far."""

    replay: Replay
    priority_exponent: ArrayLike
    importance_exponent: ArrayLike

    def init(self) -> PrioritizedBuffer:
        size = self.replay.shapes.num_learners
        return PrioritizedBuffer(
            self.replay.init(),
            jnp.ones((self.replay.capacity + 1, size), jnp.float32),
            jnp.ones(size, jnp.float32),
        )

    def _append(self, store: PrioritizedBuffer, transitions: Transition, keep: Array) -> PrioritizedBuffer:
        slots, highest = (
            self.replay.slots_for(store.buffer.ring, keep),
            jnp.tile(store.highest, (len(keep), 1)),
        )
        buffer = self.replay.add_all(store.buffer, transitions, keep)
        return store._replace(buffer=buffer, priorities=write(store.priorities, slots, highest))

    def ready(self, store: PrioritizedBuffer) -> Array:
        return self.replay.ready(store.buffer)

    def sample(self, key: Array, store: PrioritizedBuffer, k: Array) -> WeightedBatch:
        shape = (_CANDIDATES, *self.replay.draws)

        def try_again(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            key, slots, chances = carry
            key, slot_key, accept_key = jax.random.split(key, 3)
            candidates = self.replay.slots(slot_key, store.buffer, k, shape)
            share = store.priorities.at[candidates, k].get(mode="promise_in_bounds") / store.highest[k]
            share = jnp.fmax(share, _FLOOR)  # fmax also turns a diverged learner's NaN into the floor
            accepted = jax.random.uniform(accept_key, shape, jnp.float32) < share
            for i in range(_CANDIDATES):
                fills = accepted[i] & (chances == 0)
                slots, chances = jnp.where(fills, candidates[i], slots), jnp.where(fills, share[i], chances)
            return key, slots, chances

        start = (key, jnp.zeros(shape[1:], jnp.int32), jnp.zeros(shape[1:], jnp.float32))
        _, slots, chances = lax.while_loop(lambda carry: (carry[2] == 0).any(), try_again, start)
        weights = (chances.min(-1, keepdims=True) / chances) ** self.importance_exponent
        return WeightedBatch(self.replay.gather(store.buffer, slots, k), weights, slots)

    def take_feedback(
        self, store: PrioritizedBuffer, feedback: SampleLosses, due: Array
    ) -> PrioritizedBuffer:
        due = due[:, None, None]
        values = jnp.where(due, jnp.maximum(feedback.losses, 0.0) ** self.priority_exponent, 0.0)
        slots = jnp.where(due, feedback.slots, len(store.priorities))
        at = (slots, jnp.arange(len(due))[:, None, None])
        # Clearing and then taking the maximum gives one answer when a slot was drawn twice.
        priorities = store.priorities.at[at].set(0.0, mode="drop").at[at].max(values, mode="drop")
        return store._replace(priorities=priorities, highest=jnp.maximum(store.highest, values.max((1, 2))))
