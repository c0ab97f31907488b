"""Six imperfect pilots, from the worst to the best. `scripts/train_pilots.py` makes them."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from envs_jax import _weights

__all__ = ["NUM_PILOTS", "pilot_values"]

NUM_PILOTS = 6
_load = functools.cache(_weights.load)


def pilot_values(pilot: int, obs: Any) -> Array:
    """A pilot's ranking of the actions: `float[..., 8] -> float[..., 4]`. It takes the highest."""
    if pilot not in range(NUM_PILOTS):
        raise ValueError(f"There is no pilot {pilot!r}. Choose from 0 to {NUM_PILOTS - 1}.")
    weights, x = _load("pilots"), jnp.asarray(obs)
    for layer in range(3):
        x = jnp.maximum(x, 0) if layer else x
        x = (
            jnp.matmul(x, weights[f"kernel{layer}"][pilot], precision="highest")
            + weights[f"bias{layer}"][pilot]
        )
    return x
