"""Choosing among pytrees and their members."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

T = TypeVar("T")


def select(condition: Array, yes: T, no: T) -> T:
    """`where` over two pytrees. `condition` covers the leading axes of every leaf."""

    def leaf(a: Array, b: Array) -> Array:
        return jnp.where(jnp.reshape(condition, condition.shape + (1,) * (a.ndim - condition.ndim)), a, b)

    return jax.tree.map(leaf, yes, no)


def like(tree: T, model: object) -> T:
    """`tree` with the types of `model`. In 64-bit mode, arithmetic would widen what a loop must keep."""
    return jax.tree.map(
        lambda x, y: x if getattr(x, "dtype", None) == y.dtype else jnp.asarray(x).astype(y.dtype),
        tree,
        model,
    )


def take(stack: T, index: Array) -> T:
    """One member of a stacked pytree."""
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False), stack)


def put(stack: T, index: Array, member: T) -> T:
    """`stack` with one member replaced. Unlike `.at[].set`, this is never a scatter."""
    return jax.tree.map(
        lambda x, y: lax.dynamic_update_index_in_dim(x, y, index, 0), stack, like(member, stack)
    )


def first(stack: T) -> T:
    return jax.tree.map(lambda x: x[0], stack)


def stack_of_one(member: T) -> T:
    return jax.tree.map(lambda x: jnp.asarray(x)[None], member)


def each(function: Callable[..., T], *stacks: object) -> T:
    """`function` of each member. A single one is spared `vmap`, which turns slices into gathers."""
    if len(jax.tree.leaves(stacks)[0]) == 1:
        return stack_of_one(function(*first(stacks)))
    return jax.vmap(function)(*stacks)


@custom_vmap
def largest(count: Array) -> Array:
    """`count`, or under `vmap` the largest of all. A loop of that length need not select its carry."""
    return count


@largest.def_vmap
def _largest_of_all(size: int, mapped: object, counts: Array) -> tuple[Array, bool]:
    return largest(counts.max(0)), False
