"""The kernel's two functions as JAX operations. `src/kernel.cc` reads and checks their arrays in order."""

import enum
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from csrl_jax.native.build import TARGET

Network = Sequence[Sequence[Array | None]]
"""Each layer's kernel and bias, and under `Head.SHARED` the scale and shift of its LayerNorm."""
N = TypeVar("N", bound=Network)
E = TypeVar("E")


class Head(enum.IntEnum):
    """What lies on the dense layers: nothing, Rainbow's atoms, or a head for each restriction."""

    PLAIN, ATOMS, SHARED = range(3)


class Stack(NamedTuple, Generic[N, E]):
    """K learners, with a leading axis on every array.

    Attributes:
        networks: the weights, Adam's two moments, and the target.
        extras: the same four of what the head adds: Rainbow's spreads, or the restrictions' rows and offsets.
    """

    updates: Array
    networks: Sequence[N]
    extras: Sequence[E]


def numbers(*values: ArrayLike) -> list[Array]:
    return [jnp.asarray(value, jnp.float32) for value in values]


def _floats(shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _attributes(head: Head, network: Network, option: int) -> dict[str, np.int64]:
    return {"head": np.int64(head), "layers": np.int64(len(network)), "option": np.int64(option)}


def forward(head: Head, network: Network, x: Array, *more: object, actions: int, option: int = 0) -> Array:
    """Each action's value at `x: float[1, inputs]`, as `float[1, A]`. `more` is what the head reads."""
    call = jax.ffi.ffi_call(TARGET, _floats((1, actions)))
    return call(*jax.tree.leaves((network, x, more)), trains=False, **_attributes(head, network, option))


def train(
    head: Head,
    burst: object,
    k: ArrayLike,
    stack: Stack[N, E],
    *more: object,
    results: Sequence[tuple[int, ...]],
    option: int = 0,
) -> tuple[Stack[N, E], Sequence[Array]]:
    """A burst for learner k, in place. Also gives the head's results, whose shapes are `results`.

    `burst` follows `Burst` in the C++, and `more` is what the head reads.
    """
    first, (kept, structure) = jax.tree.leaves((burst, jnp.int32(k))), jax.tree.flatten(stack)
    aliases = {len(first) + i: i for i in range(len(kept))}
    call = jax.ffi.ffi_call(TARGET, [*kept, *map(_floats, results)], input_output_aliases=aliases)
    attributes = _attributes(head, stack.networks[0], option)
    found = call(*first, *kept, *jax.tree.leaves(more), trains=True, **attributes)
    return jax.tree.unflatten(structure, found[: len(kept)]), found[len(kept) :]
