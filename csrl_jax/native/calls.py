"""The kernel's two functions as JAX operations. `src/kernel.cc` reads and checks their arrays in order."""

import enum
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap
from jax.typing import ArrayLike

from csrl_jax.native.build import TARGET

Network = Sequence[Sequence[Array | None]]
"""Each layer's kernel and bias, and the scale and shift of its LayerNorm, which the first layers may have."""
N = TypeVar("N", bound=Network)
E = TypeVar("E")
NO_ROW = -1


class Head(enum.IntEnum):
    """What lies on the dense layers: nothing, Rainbow's atoms, or AutoDQN's or PQN's heads."""

    PLAIN, ATOMS, SHARED, LAMBDA = range(4)


class Stack(NamedTuple, Generic[N, E]):
    """K learners, with a leading axis on every array.

    Attributes:
        networks: the weights, Adam's two moments, and the target if there is one.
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
    normalised = sum(len(jax.tree.leaves(layer)) > 2 for layer in network)
    given = {"head": head, "layers": len(network), "normalised": normalised, "option": option}
    return {name: np.int64(value) for name, value in given.items()}


def outputs(network: Network, x: Array, rows: Array | None = None) -> Array:
    """The last layer's, at `x: float[B, inputs]` or at some `rows` of it. `NO_ROW` gives zeros.

    Under `vmap`, it makes one call for each network.
    """

    def at_rows(network: Network, x: Array, rows: ArrayLike | None) -> Array:
        places = jnp.arange(len(x), dtype=jnp.int32) if rows is None else jnp.asarray(rows)
        shape = len(places), jax.tree.leaves(network)[-1].shape[-1]
        call = jax.ffi.ffi_call(TARGET, _floats(shape), vmap_method="sequential")
        return call(
            *jax.tree.leaves((network, x, places)), trains=False, **_attributes(Head.PLAIN, network, 0)
        )

    @custom_vmap
    def at_all(network: Network, x: Array) -> Array:
        return at_rows(network, x, None)

    @at_all.def_vmap
    def at_once(size: int, mapped: Sequence[object], network: Network, x: Array) -> tuple[Array, bool]:
        if any(jax.tree.leaves(mapped[0])):
            axes = jax.tree.map(lambda flag: 0 if flag else None, (*mapped, None))
            return jax.vmap(at_rows, axes)(network, x, None), True
        return at_all(network, x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1), True

    return at_all(network, x) if rows is None else at_rows(network, x, rows)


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

    `burst` follows `Burst` in the C++, or for PQN is whether it is due. `more` is what the head reads.
    """
    first, (kept, structure) = jax.tree.leaves((burst, jnp.int32(k))), jax.tree.flatten(stack)
    aliases = {len(first) + i: i for i in range(len(kept))}
    call = jax.ffi.ffi_call(TARGET, [*kept, *map(_floats, results)], input_output_aliases=aliases)
    attributes = _attributes(head, stack.networks[0], option)
    found = call(*first, *kept, *jax.tree.leaves(more), trains=True, **attributes)
    return jax.tree.unflatten(structure, found[: len(kept)]), found[len(kept) :]
