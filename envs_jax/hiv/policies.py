"""Known treatment policies: small networks that rank the four actions, each fitted to one patient."""

import functools

import chex
import jax
import numpy as np

from envs_jax import _weights
from envs_jax._networks import network_values

KNOWN_GROUPS = (None, 2, 4)


@functools.cache
def _shipped() -> dict[str, np.ndarray]:
    return _weights.load("hiv_policies")


@jax.jit
def known_policy_values(obs: jax.Array) -> jax.Array:
    """Score the actions at `obs: float[6]`, giving `float[3, 4]` with one row per `KNOWN_GROUPS` entry.

    Higher is better. Only the order within a row is meant to be used.
    """
    chex.assert_shape(obs, (6,))
    return network_values(_shipped(), obs)
