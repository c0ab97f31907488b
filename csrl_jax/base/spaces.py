"""Gymnasium's and gymnax's spaces, read by their attributes."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from csrl_jax.base.errors import InputError, check_count
from csrl_jax.base.inputs import as_array
from csrl_jax.base.names import parts_of


@struct.dataclass
class Categories:
    """A discrete observation that is not yet one-hot. `numbers: float[..., N]` count from 0, or are NaN."""

    numbers: Array
    sizes: tuple[int, ...] = struct.field(pytree_node=False)

    def one_hot(self) -> Array:
        hot = [jnp.arange(size) == self.numbers[..., i, None] for i, size in enumerate(self.sizes)]
        return jnp.concatenate(hot, axis=-1)


def _is_space(x: object) -> bool:
    return hasattr(x, "sample") and hasattr(x, "contains")


def _is_discrete(space: Any) -> bool:
    return _is_space(space) and hasattr(space, "n") and space.shape == ()


def actions_of(space: Any) -> tuple[int, int]:
    """The number of actions and the first one, from a count or a `Discrete` space."""
    if not _is_space(space):
        check_count("The number of actions", space)
        return int(space), 0
    if not _is_discrete(space):
        raise InputError(f"CSRL needs a Discrete action space, or a number of actions, not {space}.")
    return int(space.n), int(getattr(space, "start", 0))


def map_arrays(function: Callable[[Any], Any], tree: object) -> Any:
    """`jax.tree.map`, for which a list is an array and spaces of spaces are dicts and tuples."""

    def visit(x: object) -> object:
        parts = getattr(x, "spaces", None) if _is_space(x) else None
        if parts is None:
            return function(x)
        return map_arrays(function, dict(parts) if isinstance(parts, Mapping) else tuple(parts))

    return jax.tree.map(visit, tree, is_leaf=lambda x: isinstance(x, list))


def narrow(name: str, value: object) -> Any:
    """`value` as an array of the type that JAX would give it. A value with names becomes a dict of those."""
    if parts := parts_of(value):
        if len(named := {str(label): narrow(f"{name}.{label}", x) for label, x in parts}) < len(parts):
            raise InputError(f"`{name}` has a name twice.")
        return named
    kind = np.asarray(value).dtype
    return as_array(name, value, None, jax.dtypes.canonicalize_dtype(kind) if kind.kind in "biuf" else float)


def spec_of(name: str, template: object) -> Any:
    """The shapes and types of a space's members, or of an example."""

    def spec(x: Any) -> Any:
        if not _is_space(x):
            x = x if isinstance(x, jax.Array) else narrow(name, x)
        elif x.shape is None:
            raise InputError(f"Observations must have a fixed shape, which those of {x} do not.")
        if isinstance(x, dict):
            return jax.tree.map(spec, x)
        return jax.ShapeDtypeStruct(
            x.shape, jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
        )

    specs = map_arrays(spec, template)
    if not jax.tree.leaves(specs):
        raise InputError(f"`{name}` must hold at least one array, not {template!r}.")
    return specs


def one_hot_encoder(template: object, compact: bool = False) -> Callable[[Any], Any]:
    """Turns the `Discrete` and `MultiDiscrete` parts of an observation into one-hot vectors.

    If `compact`, they become `Categories` instead. A value outside its space becomes NaN, so it is refused
    like any that is not finite.
    """
    parts = jax.tree.leaves(map_arrays(lambda x: x if _is_space(x) else 0, template))

    def encode(space: Any, x: Array) -> Array | Categories:
        if not _is_discrete(space) and not hasattr(space, "nvec"):
            return x
        sizes = np.ravel(space.n if _is_discrete(space) else space.nvec)
        offsets = jnp.ravel(x - getattr(space, "start", 0))
        if compact:
            inside = (offsets >= 0) & (offsets < sizes)
            return Categories(jnp.where(inside, offsets.astype(jnp.float32), jnp.nan), tuple(sizes.tolist()))
        hot = jnp.concatenate([jnp.arange(n) == offsets[i] for i, n in enumerate(sizes)])
        return jnp.where(hot.sum() == len(sizes), hot.astype(jnp.float32), jnp.nan)

    return lambda obs: jax.tree.unflatten(jax.tree.structure(obs), map(encode, parts, jax.tree.leaves(obs)))


def fitting_encoder(space: object, obs: object, compact: bool) -> Callable[[Any], Any] | None:
    """`one_hot_encoder`, if `space` has `Discrete` parts and each is one number among the specs `obs`."""
    structure: Any
    parts, structure = jax.tree.flatten(map_arrays(lambda x: x, space))
    specs = jax.tree.leaves(obs)
    if structure != jax.tree.structure(obs):
        return None
    numbers = [spec.size == 1 for part, spec in zip(parts, specs, strict=True) if _is_discrete(part)]
    return one_hot_encoder(space, compact) if numbers and all(numbers) else None
