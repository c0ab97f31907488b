"""The matrix product of a dense layer, at a chosen precision and with a gradient that suits a CPU."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

PRECISIONS = ("float32", "bfloat16")
_WIDE = 16


def transposed(x: Array) -> Array:
    """`x.T`, written out on a CPU, whose products are much slower on a transposed operand."""
    apart = lax.optimization_barrier
    return lax.platform_dependent(x, cpu=lambda x: apart(apart(x).T), default=jnp.transpose)


def _spare_columns(width: int) -> int:
    """How many more columns make a CPU's product faster."""
    if width % 512 == 0:  # such rows compete for the same few lines of the cache
        return 16
    return -width % 4 if width < 16 and width % 4 > 1 else 0  # one odd column takes as long as four


def _multiply(a: Array, b: Array, precision: str) -> Array:
    width = b.shape[1]

    def multiply(a: Array, b: Array, spare: int = 0) -> Array:
        a, b = a.astype(precision), jnp.pad(b, ((0, 0), (0, spare))).astype(precision)
        return jnp.matmul(a, b, preferred_element_type=jnp.float32)[:, :width]

    if len(a) == 1 or not (spare := _spare_columns(width)):
        return multiply(a, b)
    return lax.platform_dependent(a, b, cpu=functools.partial(multiply, spare=spare), default=multiply)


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


def column_product(x: Array, kernel: Array, columns: Array, precision: str) -> Array:
    """`product`, of which row i need only be right in column `columns[i]`: `int[B]`.

    On a CPU, a wide layer then skips the other columns in both passes.
    """

    def whole(x: Array, kernel: Array) -> Array:
        return product(x, kernel, precision)

    def taken(x: Array, kernel: Array) -> Array:
        sums = (x * transposed(kernel)[columns]) @ jnp.ones(len(kernel))
        return jnp.broadcast_to(sums[:, None], (len(x), kernel.shape[1]))

    if kernel.shape[1] < _WIDE or precision != "float32":
        return whole(x, kernel)
    return lax.platform_dependent(x, kernel, cpu=taken, default=whole)


def dense(width: int, precision: str, columns: Array | None = None, **options: Any) -> nn.Dense:
    """Flax's dense layer, for inputs `float[B, M]`, on `product` or `column_product`."""

    def multiply(x: Array, kernel: Array, *_: Any, **__: Any) -> Array:
        if columns is None:
            return product(x, kernel, precision)
        return column_product(x, kernel, columns, precision)

    return nn.Dense(width, dot_general=multiply, **options)
