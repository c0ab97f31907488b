"""Boolean action masks, where true means allowed."""

import chex
import jax
import jax.numpy as jnp
from jax import Array


def masked_argmax(values: Array, allowed: Array) -> Array:
    """The best allowed action: `float[..., A], bool[..., A] -> int[...]`.

    An allowed action wins even when its value is minus infinity or NaN. An empty mask gives
    action 0; the loop never acts on one, and meets one only in a terminal state's bootstrap.
    """
    chex.assert_equal_shape([values, allowed])
    floored = jnp.maximum(values, jnp.finfo(values.dtype).min)
    masked = jnp.where(allowed, floored, -jnp.inf)
    if masked.shape[-1] > 8:
        return jnp.argmax(masked, axis=-1).astype(jnp.int32)
    # On a CPU, XLA's argmax over a short axis is many times as slow as comparing its columns.
    best, *others = jnp.unstack(jnp.where(jnp.isnan(masked), jnp.inf, masked), axis=-1)
    index = jnp.zeros(best.shape, jnp.int32)
    for action, value in enumerate(others, 1):
        index, best = jnp.where(value > best, action, index), jnp.maximum(value, best)
    return index


def pick(values: Array, action: Array) -> Array:
    """`values[..., action]`, written as a sum, since a gather's gradient is a slow scatter."""
    return jnp.where(jnp.arange(values.shape[-1]) == action[..., None], values, 0).sum(-1)


def uniform_choice(key: Array, allowed: Array) -> Array:
    """An allowed index, uniformly at random: `bool[A] -> int[]`."""
    return masked_argmax(jax.random.uniform(key, allowed.shape, jnp.float32), allowed)


def weighted_choice(key: Array, weights: Array, allowed: Array) -> Array:
    """An allowed index, with a chance in proportion to its weight: the first of some clocks to ring."""
    waits = -jnp.log1p(-jax.random.uniform(key, weights.shape, jnp.float32))
    return masked_argmax(weights / (waits + 1e-30), allowed)


def with_fallback(written: Array, hard: Array) -> tuple[Array, Array]:
    """Masks to act on, and which of them fell back: `bool[K, A], bool[A] -> bool[K, A], bool[K]`.

    A rule that leaves no action inside the hard mask allows the whole hard mask instead.
    """
    inside = written & hard
    empty = ~inside.any(-1)
    return jnp.where(empty[..., None], hard, inside), empty


def pack(bits: Array) -> Array:
    """`bool[..., N] -> uint32[..., ceil(N / 32)]`."""
    padding = [(0, 0)] * (bits.ndim - 1) + [(0, -bits.shape[-1] % 32 if bits.shape[-1] > 32 else 0)]
    padded = jnp.pad(jnp.asarray(bits, jnp.uint32), padding)
    words = padded.reshape(*bits.shape[:-1], -1, min(bits.shape[-1], 32))
    return (words << jnp.arange(words.shape[-1], dtype=jnp.uint32)).sum(-1, dtype=jnp.uint32)


def unpack(words: Array, size: int) -> Array:
    """The inverse of `pack`: `uint32[..., W] -> bool[..., size]`."""
    bits = (words[..., None] >> jnp.arange(min(size, 32), dtype=jnp.uint32)) & 1
    return bits.reshape(*words.shape[:-1], -1)[..., :size].astype(bool)


def rank(mask: Array) -> Array:
    """`bool[N] -> int[N]`: how many entries before each are true."""
    if len(mask) <= 8:  # unlike a cumulative sum, this is fused with its neighbours
        return (mask & jnp.tri(len(mask), k=-1, dtype=bool)).sum(-1, dtype=jnp.int32)
    return jnp.cumsum(mask, dtype=jnp.int32) - mask


def leading(mask: Array) -> Array:
    """`bool[N] -> int[N]`: the places of the true entries in order, and then those of the others."""
    places, before = jnp.arange(len(mask), dtype=jnp.int32), rank(mask)
    goes_to = jnp.where(mask, before, mask.sum(dtype=jnp.int32) + places - before)
    return places.at[goes_to].set(places, unique_indices=True, mode="promise_in_bounds")
