"""Optimistic value iteration on a large table, in time that grows with the moves seen and not with S * S."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from csrl_jax.base import xla
from csrl_jax.base.control import put
from csrl_jax.learners.planning import state_values

LARGE = 2**18
"""From this many entries, a table of moves also has a list of those that are not zero."""
_SHORTEST, _LONGER = 2**12, 4
_TOLERANCE, _SWEEPS_PER_RANKING = 1e-6, 16


class Edges(NamedTuple):
    """The first `size` of `entries` are places in the table of moves. The next slot takes junk."""

    entries: Array
    size: Array

    @classmethod
    def none(cls, size: int) -> "Edges":
        return cls(jnp.zeros(size + 1, jnp.int32), jnp.int32(0))

    def add(self, entry: Array, is_new: Array) -> "Edges":
        return Edges(put(self.entries, self.size, entry), self.size + is_new)


class Model(NamedTuple):
    """`[S, A]` each: optimistic rewards, the moves seen, the radius around their shares, and the masks."""

    rewards: Array
    samples: Array
    radius: Array
    allowed: Array
    discount: float


def _solve(model: Model, entries: Array, counts: Array, q: Array, horizon: int | None) -> Array:
    """`entries` and `counts` list the moves. Those with a count of zero are padding."""
    (size, _), pairs = model.rewards.shape, model.rewards.size
    # Half the radius goes to the best outcome. It is taken from the worst, which leaves `kept` moves.
    lifted, samples = jnp.minimum(model.radius / 2, 1).ravel(), model.samples.ravel()
    kept = (1 - lifted) * samples

    def values_of(q: Array) -> Array:
        return jnp.append(state_values(q, model.allowed), 0.0)

    def hoped_for(q: Array) -> Callable[[Array], Array]:
        """A function that backs up any values under the moves that are most hopeful for those of `q`."""
        rank = jnp.argsort(jnp.argsort(-values_of(q))).astype(jnp.int32)
        pair, outcome = jnp.divmod(entries, size + 1)
        _, pair, outcome, seen = lax.sort(
            (pair * (size + 1) + rank[outcome], pair, outcome, counts), num_keys=1
        )
        totals = jax.ops.segment_sum(seen, pair, pairs, indices_are_sorted=True)
        better = jnp.cumsum(seen) - seen - (jnp.cumsum(totals) - totals)[pair]
        weights = jnp.clip(kept[pair] - better, 0, seen) / samples[pair]

        def back_up(q: Array) -> Array:
            values = values_of(q)
            moved = jax.ops.segment_sum(weights * values[outcome], pair, pairs, indices_are_sorted=True)
            return model.rewards + model.discount * (moved + lifted * values.max()).reshape(q.shape)

        return back_up

    if horizon is not None:
        return lax.scan(
            lambda q, _: (hoped_for(q)(q),) * 2, jnp.zeros_like(q[0]), length=horizon, reverse=True
        )[1]

    def sweeps(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """Ranking the outcomes is the costly part, so one ranking serves several sweeps."""
        q, back_up = carry[0], hoped_for(carry[0])
        after = back_up(q)
        unsettled = jnp.abs(after - q).max() > _TOLERANCE * jnp.abs(after).max()
        after = lax.fori_loop(0, unsettled * _SWEEPS_PER_RANKING, lambda _, q: back_up(q), after)
        return after, unsettled, carry[2] * model.discount ** (_SWEEPS_PER_RANKING / 2)

    # The second test ends a cycle in the last digits, should rounding cause one.
    return lax.while_loop(
        lambda carry: carry[1] & (carry[2] > 1e-12), sweeps, (q[0], jnp.bool(True), jnp.float32(1))
    )[0][None]


def solve(model: Model, edges: Edges, moves: Array, last: Array, horizon: int | None) -> Array:
    """The optimistic values `float[H, S, A]`, from the table of `moves` and the `last` plan's values.

    Shapes must be static, so there is a program for each of a few lengths of the list, and one of them runs.
    """
    shorter, length, q = -1, _SHORTEST, last
    while shorter < len(moves):

        def on_prefix(_: Array, q: Array, length: int = min(length, len(moves))) -> Array:
            entries, q = xla.barrier((edges.entries[:length], q))
            counts = jnp.where(jnp.arange(length) < edges.size, moves[entries], 0)
            return _solve(model, entries, counts, q, horizon).astype(q.dtype)

        fits = (shorter < edges.size) & (edges.size <= length)
        q, shorter, length = lax.fori_loop(0, fits.astype(jnp.int32), on_prefix, q), length, length * _LONGER
        length = length if length <= LARGE else len(moves)
    return q
