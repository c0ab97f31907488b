"""Faster forms, for a CPU, of what a step of many environments does. They change no number.

Like `xla.py`, this leans on internals, and `CSRL_JAX_PLAIN=1` turns it off.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from csrl_jax.base import xla
from csrl_jax.base.xla import one_kernel, threefry_prng_impl

T = TypeVar("T")
_ONCE, _SHORT_ROW = "csrl_once", 16
_DRAWS = ("random_bits", "random_split", "random_fold_in")
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def once(tree: T) -> T:
    """`tree`. Under `retuned` it is worked out once, where XLA might repeat that for each of its uses."""
    return jax.tree.map(lambda x: checkpoint_name(x, _ONCE), tree)


def retuned(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, in which each random draw or loop is one kernel, and short rows are sorted by counting."""

    def rewritten(*arguments: object) -> T:
        program, shape = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = xla.interpret(program, jax.tree.leaves(arguments), lambda x: x, _apply)
        return jax.tree.unflatten(jax.tree.structure(shape), results)

    return function if xla.plain.value else rewritten


def _is_slow(equation: xla.JaxprEqn) -> bool:
    name, params = equation.primitive.name, equation.params
    if name == "jit":
        return any(map(_is_slow, params["jaxpr"].eqns))
    if name == "sort":
        types: list[Any] = [x.aval for x in equation.invars]
        short = 0 < types[0].shape[params["dimension"]] <= _SHORT_ROW
        return short and params["num_keys"] == 1 and all(x.dtype.kind in "iu" for x in types)
    return name in (*_DRAWS, "threefry2x32", "while", "scan") or (name == "name" and params["name"] == _ONCE)


def _apply(equation: xla.JaxprEqn, values: list[Array]) -> Sequence[Array]:
    primitive, params, name = equation.primitive, equation.params, equation.primitive.name

    def as_written() -> Sequence[Array]:
        results = primitive.bind(*values, **primitive.get_bind_params(params))
        return results if primitive.multiple_results else [results]

    with equation.ctx.manager:
        if not _is_slow(equation):
            return as_written()
        if name == "jit":
            return xla.interpret(params["jaxpr"], values, lambda x: x, _apply)
        if name == "sort":
            return _sorted(values, params["dimension"])
        if name == "threefry2x32":
            return _threefry(*values)
        if name in _DRAWS[:2] and str(values[0].dtype) == "key<fry>":
            return [_drawn(name, values[0], params)]
        return one_kernel((lambda: values) if name == "name" else as_written)()


def _drawn(name: str, keys: Array, params: dict[str, Any]) -> Array:
    """JAX's own `bits` or `split`, spelled out so that its cipher can be replaced."""
    draw = threefry_prng_impl.random_bits if name == "random_bits" else threefry_prng_impl.split
    settings = [params[x] for x in ("bit_width", "shape") if x in params]
    found = retuned(jax.vmap(lambda key: draw(key, *settings)))(jax.random.key_data(keys).reshape(-1, 2))
    found = found.reshape(*keys.shape, *found.shape[1:])
    return found if name == "random_bits" else jax.random.wrap_key_data(found, impl="threefry2x32")


def _threefry(*operands: Array) -> list[Array]:
    """Threefry-2x32 (Salmon et al., 2011) of a key's and a counter's two words. JAX's runs as a loop."""
    wide = jnp.broadcast_arrays(*operands)
    first, second, *counter = (x.ravel() for x in wide)

    def cipher() -> list[Array]:
        keys = first, second, first ^ second ^ np.uint32(0x1BD11BDA)
        x, y = counter[0] + first, counter[1] + second
        for turn in range(1, 6):
            for bits in _ROTATIONS[1 - turn % 2]:
                x += y
                y = x ^ (y << bits | y >> (32 - bits))
            x, y = x + keys[turn % 3], y + keys[(turn + 1) % 3] + np.uint32(turn)
        return [x, y]

    return [x.reshape(wide[0].shape) for x in one_kernel(cipher)()]


def _sorted(arrays: Sequence[Array], axis: int) -> list[Array]:
    """A stable sort of integers by the first array. XLA's calls a function for each comparison."""
    keys, *_ = arrays = [jnp.moveaxis(x, axis, 0) for x in arrays]
    places = np.arange(len(keys), dtype=np.int32).reshape(-1, *[1] * (keys.ndim - 1))
    before = (((x < keys) | ((x == keys) & (i < places))).astype(np.int32) for i, x in enumerate(keys))
    counted = reduce(jnp.add, before)
    ranks = one_kernel(lambda: counted)()
    terms = ([jnp.where(ranks[i] == places, x, 0) for i, x in enumerate(array)] for array in arrays)
    return [jnp.moveaxis(reduce(jnp.add, each), 0, axis) for each in terms]
