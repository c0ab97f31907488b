"""Random keys that depend on a seed's number alone."""

import enum

import jax
import jax.numpy as jnp
from jax import Array


class Stream(enum.IntEnum):
    """Independent sources of randomness within a seed."""

    WEIGHTS, SELECT, ACT, SAMPLE, UPDATE, RESET, STEP, EVALUATE, AUDIT, BOUND, PRACTICE = range(11)


def stream_key(seed: Array, stream: Stream, count: Array | int) -> Array:
    """The key for a stream's `count`-th use, so no key is ever stored.

    Philox is several times as fast as JAX's default generator on a CPU.
    """
    data = jnp.stack([jnp.asarray(seed, jnp.uint32), jnp.uint32(stream)])
    return jax.random.fold_in(jax.random.wrap_key_data(data, impl="philox4x32"), count)
