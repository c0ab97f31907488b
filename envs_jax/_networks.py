"""Small ReLU networks of one shape, evaluated side by side: the known policies behind the tasks' rules."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from envs_jax import xla

_NUM_LAYERS = 3


def network_values(weights: Mapping[str, Any], obs: jax.Array) -> jax.Array:
    """Evaluate P stacked networks on `obs: float[..., D]`, in true float32, giving `float[..., P, A]`.

    Layer `i` has the arrays `kernel{i}: float[P, inputs, outputs]` and `bias{i}: float[P, outputs]`. For one
    network, the axis P may be absent from them, and then is from the result.
    """
    if weights["kernel0"].ndim == 2:
        return network_values({name: array[None] for name, array in weights.items()}, obs)[..., 0, :]

    def forward(product: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        for i in range(_NUM_LAYERS):
            x = product(jnp.maximum(x, 0) if i else x, weights[f"kernel{i}"]) + weights[f"bias{i}"]
        return x

    cpu, accelerator = functools.partial(forward, _matmul), functools.partial(forward, _sum_of_products)
    return xla.by_platform(jnp.expand_dims(obs, -2), cpu=cpu, accelerator=accelerator)


def _matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """A CPU is fastest at one plain product where the input is shared, and otherwise at rows of weights."""
    if x.shape[-2] == 1:
        side_by_side = kernel.swapaxes(0, 1).reshape(x.shape[-1], -1)
        return jnp.matmul(x[..., 0, :], side_by_side, precision="highest").reshape(
            *x.shape[:-2], len(kernel), -1
        )
    return jnp.einsum("...pi,poi->...po", x, kernel.swapaxes(1, 2), precision="highest")


def _sum_of_products(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """XLA fuses this with the bias and the ReLU, so that a layer is one kernel."""
    return jnp.sum(x[..., None] * kernel, axis=-2)
