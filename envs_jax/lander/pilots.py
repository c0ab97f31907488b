"""Six imperfect pilots, from the worst to the best. `scripts/train_pilots.py` makes them."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from envs_jax import _weights
from envs_jax._networks import network_values

NUM_PILOTS = 6
_load = functools.cache(_weights.load)


def pilot_values(pilot: int, obs: Array) -> Array:
    """A pilot's ranking of the actions: `float[..., 8] -> float[..., 4]`. It takes the highest."""
    if pilot not in range(NUM_PILOTS):
        raise ValueError(f"There is no pilot {pilot!r}. Choose from 0 to {NUM_PILOTS - 1}.")
    x = jnp.asarray(obs)
    if x.ndim == 1:
        return _all_pilots(x)[pilot]
    return network_values({name: array[pilot] for name, array in _load("pilots").items()}, x)


@jax.jit
def _all_pilots(obs: Array) -> Array:
    """Return `float[6, 4]`. Rules ask each pilot about one observation, and XLA merges the equal calls."""
    return network_values(_load("pilots"), obs)
