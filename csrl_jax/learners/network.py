"""The one stack of dense layers, under the heads of Double DQN, Rainbow and `AutoDQN`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from csrl_jax.base import xla

PRECISIONS: dict[str, lax.PrecisionLike] = {
    "float32": None,  # the program's own, which `contexts.true_float32` sets
    "tensorfloat32": lax.Precision.HIGH,
    "bfloat16": lax.DotAlgorithmPreset.BF16_BF16_F32,
}
Params = Mapping[str, Mapping[str, Array]]
"""Plain layers under Flax's names, so that a state holds them as it would hold a user's own network."""


class Layer(NamedTuple):
    """A dense layer, with the scale and shift of its LayerNorm if it has one."""

    kernel: Array
    bias: Array
    scale: Array | None = None
    shift: Array | None = None


def forward(
    layers: Sequence[Layer], x: Array, *, precision: str = "float32", gradients: str = "float32"
) -> Array:
    """`float[B, inputs] -> float[B, outputs]`. All end in a ReLU, but for a last with no LayerNorm."""
    for i, (kernel, bias, scale, shift) in enumerate(layers):
        x = _product(x, kernel, precision) + bias
        if scale is not None and shift is not None:
            x = jax.nn.standardize(x, epsilon=1e-6, variance=x.var(-1, keepdims=True)) * scale + shift
        elif i + 1 == len(layers):
            break
        x = jax.nn.relu(x) if gradients == "float32" else _half_gradient(jax.nn.relu(x))
    return x


def _product(x: Array, kernel: Array, precision: str) -> Array:
    """`x @ kernel`, with sums in float32."""
    if precision == "bfloat16":  # a CPU would ignore the request, and round nothing
        x, kernel = (lax.reduce_precision(each, exponent_bits=8, mantissa_bits=7) for each in (x, kernel))
    return jnp.matmul(x, kernel, precision=PRECISIONS[precision])


@jax.custom_vjp
def _half_gradient(x: Array) -> Array:
    """`x`, whose gradient is written in bfloat16. Without the barrier, XLA would skip the rounding."""
    return x


_half_gradient.defvjp(
    lambda x: (x, None),
    lambda _, grad: (xla.barrier(grad.astype(jnp.bfloat16)).astype(grad.dtype),),
)


def initial_params(key: Array, inputs: int, hidden: Sequence[int], outputs: int | None = None) -> Params:
    """Flax's own first weights for `hidden` layers, then small ones for a layer of `outputs`."""
    small = nn.initializers.variance_scaling(0.01, "fan_in", "uniform")

    class Declared(nn.Module):
        @nn.compact
        def __call__(self, x: Array) -> Array:
            for width in hidden:
                x = nn.Dense(width)(x)
            return x if outputs is None else nn.Dense(outputs, kernel_init=small)(x)

    return Declared().init(key, jnp.zeros((1, inputs), jnp.float32))["params"]


def layers_of(params: Params) -> list[Layer]:
    return [Layer(**params[f"Dense_{i}"]) for i in range(len(params))]


def params_of(layers: Iterable[Layer]) -> Params:
    return {f"Dense_{i}": {"kernel": layer.kernel, "bias": layer.bias} for i, layer in enumerate(layers)}
