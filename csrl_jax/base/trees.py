"""Pytrees as named arrays, and settings as JSON."""

import dataclasses
import hashlib
import math
from collections.abc import Container, Iterator, Mapping
from typing import Any, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from csrl_jax.base.errors import InputError

T = TypeVar("T")


def is_key(x: jax.Array | np.ndarray | jax.ShapeDtypeStruct) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def to_arrays(tree: object) -> dict[str, np.ndarray]:
    """Each leaf on the host, under its path."""
    return {
        jax.tree_util.keystr(path): np.asarray(
            jax.random.key_data(x) if isinstance(x, jax.Array) and is_key(x) else x
        )
        for path, x in jax.tree.leaves_with_path(tree)
    }


def from_arrays(arrays: Mapping[str, np.ndarray], like: T, source: object) -> T:
    """The inverse of `to_arrays`, for a tree with the structure, shapes and types of `like`."""

    def leaf(path: jax.tree_util.KeyPath, spec: jax.ShapeDtypeStruct) -> np.ndarray | jax.Array:
        name = jax.tree_util.keystr(path)
        found: Any = arrays.get(name)
        if found is not None and is_key(spec):
            found = jax.random.wrap_key_data(found, dtype=spec.dtype)
        elif found is not None and found.dtype.kind == spec.dtype.kind and found.dtype.itemsize == 8:
            found = found.astype(spec.dtype)  # format 1 kept some numbers wider in 64-bit mode
        if found is None or found.shape != spec.shape or found.dtype.itemsize != spec.dtype.itemsize:
            raise InputError(f"{source} belongs to another configuration: its {name} does not fit.")
        return (
            found.view(spec.dtype) if found.dtype != spec.dtype else found
        )  # NumPy stores bfloat16 as bytes

    return jax.tree.map_with_path(leaf, like)


def is_finite(tree: object) -> jax.Array:
    return jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)]).all()


def size_in_bytes(tree: object) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def describe(value: object) -> Any:
    """Settings as JSON data that is the same in every process. Large arrays become digests."""
    if value is None or isinstance(value, str | bool | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        array = np.asarray(value)
        return (
            describe(array.tolist()) if array.size <= 16 else hashlib.sha256(array.tobytes()).hexdigest()[:16]
        )
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        skipped = ("parent", "name") if isinstance(value, nn.Module) else ()
        fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.name not in skipped}
        return {"type": type(value).__name__, **describe(fields)}
    if isinstance(value, optax.GradientTransformation):
        return _describe_optimizer(value)
    if isinstance(value, Mapping):
        return {str(key): describe(item) for key, item in value.items()}
    if isinstance(value, tuple | list | range):
        return [describe(item) for item in value]
    return getattr(value, "__name__", type(value).__name__)


def _describe_optimizer(optimizer: optax.GradientTransformation) -> str:
    """An optimiser keeps its settings in closures, so it is described by the steps that it takes."""
    params, steps = jnp.array([[1.0, -2.0]], jnp.float32), []
    try:
        state = optimizer.init(params)
        for grad in (0.5, -30.0, 0.01):
            step, state = optimizer.update(grad * params, state, params)
            steps.append(f"{step[0, 0]:.3g}")
    except (TypeError, ValueError, LookupError, AttributeError):  # it expects the network's own tree
        return "an optax optimiser"
    return f"an optax optimiser that steps by {', '.join(steps)}"


def differences(stored: object, given: object, path: str = "", skip: Container[str] = ()) -> Iterator[str]:
    """Where two descriptions differ, in words. A setting that only `given` has is a later addition."""
    if path in skip:
        return
    if isinstance(stored, dict) and isinstance(given, dict):
        for key in stored:
            yield from differences(stored[key], given.get(key), f"{path}.{key}".lstrip("."), skip)
    elif stored != given:
        yield f"{path} is {stored!r} there and {given!r} here"
