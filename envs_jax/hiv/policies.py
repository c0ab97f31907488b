"""Known treatment policies: small networks that rank the four actions, each fitted to one patient."""

import functools
from collections.abc import Mapping

import chex
import jax
import jax.numpy as jnp
import numpy as np

from envs_jax import _weights

KNOWN_GROUPS = (None, 2, 4)
NUM_LAYERS = 3


def network_values(weights: Mapping[str, chex.Array], obs: jax.Array) -> jax.Array:
    """Evaluate P stacked ReLU networks on `obs: float[6]`, giving `float[P, 4]`.

    Layer `i` has the arrays `kernel{i}: float[P, inputs, outputs]` and `bias{i}: float[P, outputs]`.
    """
    x = obs
    for i in range(NUM_LAYERS):
        x = jax.nn.relu(x) if i else x
        x = jnp.sum(x[..., None] * weights[f"kernel{i}"], axis=-2) + weights[f"bias{i}"]
    return x


@functools.cache
def _shipped() -> dict[str, np.ndarray]:
    return _weights.load("hiv_policies")


def known_policy_values(obs: jax.Array) -> jax.Array:
    """Score the actions at `obs: float[6]`, giving `float[3, 4]` with one row per `KNOWN_GROUPS` entry.

    Higher is better. Only the order within a row is meant to be used.
    """
    chex.assert_shape(obs, (6,))
    return network_values(_shipped(), obs)
