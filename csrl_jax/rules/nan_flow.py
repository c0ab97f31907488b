"""Following NaNs through a function, to the entries of its result that they decided.

A comparison turns a NaN into an ordinary false, so `~(x > 100)` hides one. Here the function's
operations run one by one, and each value has a *doubt*: a boolean array of its shape, true where a
NaN decided the entry. A float carries its own NaNs, so it needs no doubt until one is compared or
converted. Values are never changed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from csrl_jax.base import xla

T = TypeVar("T")
# Operations that only move entries, and how many of their operands are data. The rest are indices.
_MOVES: dict[str, slice] = {
    **dict.fromkeys(("reshape", "broadcast_in_dim", "squeeze", "transpose", "rev", "slice"), slice(None)),
    **dict.fromkeys(("concatenate", "stack", "unstack", "split", "tile", "pad", "copy"), slice(None)),
    **dict.fromkeys(("dynamic_slice", "gather"), slice(1)),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, 3, 2),
}
_REDUCTIONS = {"argmax", "argmin", *(f"reduce_{x}" for x in ("sum", "prod", "max", "min", "or", "and"))}
_IGNORE_NANS = {"fmax", "fmin", "nanmedian", "nanquantile", "nanpercentile"}
"""Functions of `jax.numpy` that compare NaNs in order to leave them out."""


class _Value(NamedTuple):
    """`doubt` is None where tracing already shows that there is none."""

    array: Array
    doubt: Array | None = None

    @property
    def doubts(self) -> Array:
        return jnp.zeros(jnp.shape(self.array), bool) if self.doubt is None else self.doubt

    @property
    def with_nans(self) -> Array | None:
        """The doubt of what is derived from this value and cannot hold a NaN itself."""
        return _either(self.doubt, jnp.isnan(self.array)) if _is_float(self.array) else self.doubt


def _is_float(x: object) -> bool:
    return isinstance(x, float) or (hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.inexact))


def _either(*doubts: Array | None) -> Any:
    present = [doubt for doubt in doubts if doubt is not None]
    return functools.reduce(jnp.logical_or, present) if present else None


def _anywhere(*doubts: Array | None) -> Array | None:
    return _either(*(jnp.any(doubt) for doubt in doubts if doubt is not None))


def _spread(array: Array, doubt: Array | None) -> _Value:
    return _Value(array, None if doubt is None else jnp.broadcast_to(doubt, jnp.shape(array)))


def _filled(values: Sequence[_Value], more: Array | None = None) -> list[_Value]:
    """Values whose doubts are all arrays, as control flow needs, and include `more`."""
    return [_spread(value.array, _either(value.doubts, more)) for value in values]


def _doubt(equation: xla.JaxprEqn, inputs: list[_Value], outputs: list[Array]) -> list[Array | None]:
    """The doubt of each output of one operation, in a shape that broadcasts to it."""
    name, params, first = equation.primitive.name, equation.params, inputs[0]
    tests_nan = name == "is_finite" or (name in ("eq", "ne") and first.array is inputs[1].array)
    keeps_nans = all(map(_is_float, outputs)) and name != "sort" and not name.endswith("callback")
    doubts: list[Any] = [value.doubt if tests_nan or keeps_nans else value.with_nans for value in inputs]
    if all(doubt is None for doubt in doubts):
        return [None] * len(outputs)

    if name.removeprefix("reduce_") in ("and", "or") and outputs[0].dtype == bool:
        # One sure false settles an `and`, and one sure true an `or`.
        settled = _either(*((value.array == name.endswith("or")) & ~value.doubts for value in inputs))
        axes = params.get("axes", ())
        return [jnp.any(_either(*doubts), axes) & ~jnp.any(settled, axes)]
    if name == "select_n" and not jnp.issubdtype(outputs[0].dtype, jax.dtypes.extended):
        chosen = lax.select_n(first.array, *(case.doubts for case in inputs[1:]))
        if first.doubt is None:
            return [chosen]
        matters = _either(*((case.array != outputs[0]) | case.doubts for case in inputs[1:]))
        return [chosen | (first.doubt & matters)]
    if name in xla.ELEMENTWISE:
        return [_either(*doubts)]
    if name in _REDUCTIONS:
        return [jnp.any(doubts[0], params["axes"])]
    if name in _MOVES and not jnp.issubdtype(outputs[0].dtype, jax.dtypes.extended):
        data = range(len(inputs))[_MOVES[name]]
        marks = [x.doubts.astype(outputs[0].dtype) if i in data else x.array for i, x in enumerate(inputs)]
        moved = xla.bind(equation, marks, **({"fill_value": 0} if name == "gather" else {}))
        lost = _anywhere(*(doubt for i, doubt in enumerate(doubts) if i not in data))
        return [_either(mark != 0, lost) for mark in moved]
    return [_anywhere(*doubts)] * len(outputs)


def _cond(params: Any, inputs: list[_Value]) -> list[_Value]:
    index, *operands = inputs
    branches = [lambda body=body: _filled(_run(body, operands), index.doubt) for body in params["branches"]]
    return lax.switch(index.array, branches)


def _scan(params: Any, inputs: list[_Value]) -> list[_Value]:
    fixed, carried = xla.scan_arity(params)

    def turn(carry: list[_Value], row: list[_Value]) -> tuple[list[_Value], list[_Value]]:
        outputs = _run(params["jaxpr"], [*inputs[:fixed], *carry, *row])
        return _filled(outputs[:carried]), outputs[carried:]

    start, rows = _filled(inputs[fixed : fixed + carried]), inputs[fixed + carried :]
    carry, stacked = lax.scan(turn, start, rows, length=params["length"], reverse=params["reverse"])
    return [*carry, *stacked]


def _while(params: Any, inputs: list[_Value]) -> list[_Value]:
    middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def test(carry: list[_Value]) -> _Value:
        return _run(params["cond_jaxpr"], [*inputs[:middle], *carry])[0]

    def turn(carry: list[_Value]) -> list[_Value]:
        return _filled(_run(params["body_jaxpr"], [*inputs[middle:end], *carry]), test(carry).doubt)

    carry = lax.while_loop(lambda carry: test(carry).array, turn, _filled(inputs[end:]))
    return _filled(carry, test(carry).doubt)


def _apply(equation: xla.JaxprEqn, inputs: list[_Value]) -> list[_Value]:
    name, params = equation.primitive.name, equation.params
    if name in xla.CALLS and params.get("name") not in _IGNORE_NANS:
        return _run(xla.called(equation), inputs)
    if name == "cond" and params.get("branches_platforms") is None:
        return _cond(params, inputs)
    if name == "scan":
        return _scan(params, inputs)
    if name == "while" and not params["cond_jaxpr"].out_avals[0].shape:  # `vmap` can give it several tests
        return _while(params, inputs)
    outputs = xla.bind(equation, [value.array for value in inputs])
    doubts = _doubt(equation, inputs, outputs) if inputs else [None] * len(outputs)
    return list(map(_spread, outputs, doubts))


def _run(program: xla.Traced, inputs: Sequence[_Value]) -> list[_Value]:
    return xla.interpret(program, inputs, _Value, _apply)


def follow(function: Callable[[T], Array], argument: T) -> tuple[Array, Array | None]:
    """`function(argument)`, and which of its entries a NaN decided; None if none ever can be.

    A NaN decides nothing where the function does not read it, replaces it, or tests for it with
    `isnan` or `isfinite` and so settles the entry.
    """
    leaves, tree = jax.tree.flatten(argument)
    floats = {i: jnp.asarray(leaf) for i, leaf in enumerate(leaves) if _is_float(leaf)}

    def of_floats(*traced: Array) -> Array:
        given = dict(zip(floats, traced, strict=True))
        return function(jax.tree.unflatten(tree, [given.get(i, leaf) for i, leaf in enumerate(leaves)]))

    (result,) = _run(jax.make_jaxpr(of_floats)(*floats.values()), list(map(_Value, floats.values())))
    return jnp.asarray(result.array), result.doubt
