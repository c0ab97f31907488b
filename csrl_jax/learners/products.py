"""The matrix product of a dense layer, at a chosen precision and with a gradient that suits a CPU."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

PRECISIONS = ("float32", "bfloat16")


def transposed(x: Array) -> Array:
    """`x.T`, written out on a CPU, whose products are much slower on a transposed operand."""
    apart = lax.optimization_barrier
    return lax.platform_dependent(x, cpu=lambda x: apart(apart(x).T), default=jnp.transpose)


def _multiply(a: Array, b: Array, precision: str) -> Array:
    width = b.shape[1]
    if len(a) > 1 and width < 16 and width % 4 > 1:  # a CPU takes as long for one odd column as for four
        b = jnp.pad(b, ((0, 0), (0, -width % 4)))
    return jnp.matmul(a.astype(precision), b.astype(precision), preferred_element_type=jnp.float32)[:, :width]


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def product(x: Array, kernel: Array, precision: str) -> Array:
    """`x @ kernel`, with operands rounded to `precision` and sums in float32: `float[B, M], float[M, N]`."""
    return _multiply(x, kernel, precision)


def _forward(x: Array, kernel: Array, precision: str) -> tuple[Array, tuple[Array, Array]]:
    return _multiply(x, kernel, precision), (x, kernel)


def _backward(precision: str, operands: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    x, kernel = operands
    # Each gradient has two forms. The one that transposes fewer numbers is taken.
    if kernel.size < grad.size + x.size:
        to_x = _multiply(grad, transposed(kernel), precision)
    else:
        to_x = transposed(_multiply(kernel, transposed(grad), precision))
    if x.size < grad.size + kernel.size:
        return to_x, _multiply(transposed(x), grad, precision)
    return to_x, transposed(_multiply(transposed(grad), x, precision))


product.defvjp(_forward, _backward)


def dense(width: int, precision: str, **options: Any) -> nn.Dense:
    """Flax's dense layer, for inputs `float[B, M]`, on `product`."""
    return nn.Dense(width, dot_general=lambda x, kernel, *_, **__: product(x, kernel, precision), **options)
