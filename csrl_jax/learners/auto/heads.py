"""Dense layers with LayerNorm, under a dueling head for each restriction."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from csrl_jax.learners.network import Layer, forward


class Weights(NamedTuple):
    """`rows: float[..., A + 1, H]` holds each action's weights and then the state's. `offset: float[...]`."""

    torso: tuple[Layer, ...]
    rows: Array
    offset: Array


def initial_weights(key: Array, widths: tuple[int, ...], heads: int, actions: int) -> Weights:
    """The heads start at zero, so an action that was never tried has the value of its state."""
    torso = []
    for i, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
        kernel_key, bias_key = jax.random.split(jax.random.fold_in(key, i))
        kernel = jax.random.normal(kernel_key, (inputs, outputs), jnp.float32) * inputs**-0.5
        # Without a bias, LayerNorm would keep only an input's direction and lose its size.
        bias = jax.random.normal(bias_key, (outputs,), jnp.float32) * (i == 0)
        torso.append(Layer(kernel, bias, jnp.ones_like(bias), jnp.zeros_like(bias)))
    rows = jnp.zeros((heads, actions + 1, widths[-1]), jnp.float32)
    return Weights(tuple(torso), rows, jnp.zeros(heads, jnp.float32))


def outputs(weights: Weights, x: Array) -> Array:
    """Every head's output for every action: `float[B, D] -> float[B, ..., A]`."""
    return on_features(weights, forward(weights.torso, x))


def on_features(weights: Weights, features: Array) -> Array:
    dots = jnp.einsum("bh,...ah->b...a", features, weights.rows)
    return dots[..., :-1] + dots[..., -1:] + weights.offset[..., None]
