"""A loop over a small state, rewritten on scalars so that an accelerator takes many turns in one kernel.

Each entry of each array becomes a node of a graph. What does not depend on the loop's state and has no
scalar form, such as a draw of random bits, is worked out beforehand for all turns at once.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from csrl_jax.base import xla

T = TypeVar("T")
Y = TypeVar("Y")
_MOST_SCALARS = 128
"""In an array, and in all that the kernel reads and writes. Compiling gets slow beyond that."""
_ELEMENTWISE = xla.ELEMENTWISE | {"select_n", "bitcast_convert_type", "log1p", "expm1", "rsqrt", "copy"}
_REDUCTIONS = {"sum": lax.add, "max": lax.max, "min": lax.min, "or": lax.bitwise_or, "and": lax.bitwise_and}


class TooComplex(Exception):
    """The loop's state is large, or goes through an operation that has no scalar form."""


@dataclass(frozen=True, eq=False)
class _Node:
    """The scalar `make(*arguments)`. An `outside` one is read from an array, which the kernel cannot see."""

    make: Callable[..., Any]
    arguments: tuple["_Node", ...] = ()
    carried: bool = False
    outside: bool = False


class _Value(NamedTuple):
    """An array, unless it depends on the loop's state; and its entries, unless they are too many."""

    array: Any
    nodes: Any


def _each(make: Callable[..., Any], *arrays: Any) -> np.ndarray:
    def node(*arguments: _Node) -> _Node:
        return _Node(make, arguments, any(x.carried for x in arguments))

    return np.asarray(np.frompyfunc(node, len(arrays), 1)(*arrays))


def _given(array: Any, carried: bool = False) -> _Value:
    if array.size > _MOST_SCALARS or jnp.issubdtype(array.dtype, jax.dtypes.extended):
        return _Value(None if carried else array, None)
    outside = isinstance(array, jax.core.Tracer)
    known = array if outside else np.asarray(array)
    nodes = [_Node(lambda i=i: known[i], (), carried, outside) for i in np.ndindex(array.shape)]
    return _Value(None if carried else array, np.reshape(np.array(nodes), array.shape))


def _at(index: Any, cases: Sequence[Any]) -> np.ndarray:
    """One of the `cases`, or the nearest to an `index` that is out of bounds."""
    chosen = cases[0]
    for i, case in enumerate(cases[1:], 1):
        chosen = _each(lambda k, new, old, i=i: lax.select(k >= i, new, old), index, case, chosen)
    return np.asarray(chosen)


def _first_highest(*values: Array) -> Array:
    best, index = values[0], jnp.int32(0)
    for i, value in enumerate(values[1:], 1):
        wins = ~(value <= best) & (best == best)  # as in `argmax`, a NaN is the highest
        best, index = jnp.where(wins, value, best), jnp.where(wins, i, index)
    return index


def _on_nodes(equation: xla.JaxprEqn, inputs: list[np.ndarray]) -> list[Any] | None:
    """The entries of an operation's results, or None if it has no scalar form."""
    name, params, result = equation.primitive.name, equation.params, equation.outvars[0].aval
    shape, dtype = result.shape, result.dtype  # type: ignore[attr-defined]
    if name == "iota":
        return [_given(np.indices(shape, dtype)[params["dimension"]]).nodes]
    x = inputs[0] if inputs else np.empty(0)
    if name in _ELEMENTWISE and shape == np.broadcast_shapes(*(y.shape for y in inputs)):
        return [_each(lambda *scalars: xla.bind(equation, scalars)[0], *inputs)]
    if (name.removeprefix("reduce_") in _REDUCTIONS or name == "argmax") and x.size:
        terms = np.moveaxis(x, params["axes"], range(len(params["axes"]))).reshape(-1, *shape)
        if name == "argmax":
            return [_each(lambda *values: _first_highest(*values).astype(dtype), *terms)]
        return [functools.reduce(functools.partial(_each, _REDUCTIONS[name.removeprefix("reduce_")]), terms)]
    if name == "dynamic_slice":
        for axis, (start, size) in enumerate(zip(inputs[1:], shape, strict=True)):
            x = _at(start, [x.take(range(i, i + size), axis) for i in range(x.shape[axis] - size + 1)])
        return [x]
    if name == "dynamic_update_slice" and x.ndim == 1:
        new, start = inputs[1:]
        cases = [np.concatenate([x[:i], new, x[i + len(new) :]]) for i in range(len(x) - len(new) + 1)]
        return [_at(start, cases)]
    if name == "broadcast_in_dim":
        added = [i for i in range(len(shape)) if i not in params["broadcast_dimensions"]]
        return [np.broadcast_to(np.expand_dims(x, added), shape)]
    if name in ("reshape", "squeeze") and params.get("dimensions" if name == "reshape" else "") is None:
        return [x.reshape(shape)]
    if name == "slice":
        bounds = params["start_indices"], params["limit_indices"], params["strides"] or (1,) * x.ndim
        return [x[tuple(map(slice, *bounds))]]
    if name == "unstack":
        return list(np.moveaxis(x, params["axis"], 0))
    return [np.concatenate(inputs, params["dimension"])] if name == "concatenate" else None


def _apply(equation: xla.JaxprEqn, inputs: list[_Value]) -> list[_Value]:
    if equation.primitive.name in xla.CALLS:
        return xla.interpret(xla.called(equation), inputs, _given, _apply)
    kinds: list[Any] = [x.aval for x in equation.outvars]
    fits = all(x.nodes is not None for x in inputs) and 0 < sum(x.size for x in kinds) <= _MOST_SCALARS
    nodes = _on_nodes(equation, [np.asarray(x.nodes) for x in inputs]) if fits else None
    if any(x.array is None for x in inputs):
        if nodes is None:
            raise TooComplex(equation.primitive.name)
        return [_Value(None, x) for x in nodes]
    arrays = xla.bind(equation, [x.array for x in inputs])
    return list(map(_given, arrays) if nodes is None else map(_Value, arrays, nodes))


def _entries(values: Sequence[_Value]) -> list[_Node]:
    if any(x.nodes is None for x in values):
        raise TooComplex("size")
    return [node for x in values for node in np.ravel(x.nodes)]


def _ancestors(nodes: Iterable[_Node]) -> list[_Node]:
    """With the `nodes` themselves. Each comes after its arguments."""
    done, waiting = dict[_Node, None](), list(nodes)
    while waiting:
        if missing := [x for x in waiting[-1].arguments if x not in done]:
            waiting += missing
        else:
            done[waiting.pop()] = None
    return list(done)


def _evaluate(nodes: Sequence[_Node], known: dict[_Node, Any]) -> list[Array]:
    for node in _ancestors(nodes):
        if node not in known:
            known[node] = node.make(*(known[x] for x in node.arguments))
    return [jnp.asarray(known[node]) for node in nodes]


def _assembled(scalars: Iterable[Array], model: T, *leading: int) -> T:
    """Arrays in the shapes of `model`, from their entries in order. Stacking would cost a kernel for each."""
    entries = iter(scalars)

    def leaf(kind: jax.ShapeDtypeStruct) -> Array:
        found, places = jnp.zeros((*leading, kind.size), kind.dtype), lax.iota(jnp.int32, kind.size)
        for i in range(kind.size):
            found = jnp.where(places == i, next(entries)[..., None].astype(kind.dtype), found)
        return found.reshape(*leading, *kind.shape)

    return jax.tree.map(leaf, model)


def in_one_kernel(
    step: Callable[[T, Array], tuple[T, Y]], carry: T, start: Array, stop: Array, turns: int
) -> tuple[Array, T, Y]:
    """`carry, y = step(carry, i)` for at most `turns` numbers from `start` on, and below `stop`.

    Returns how many were taken, the last `carry`, and `turns` of `y`, of which those that were taken are
    first. Raises `TooComplex` while tracing, if there is no such kernel.
    """
    program, kinds = jax.make_jaxpr(step, return_shape=True)(carry, start)
    before = [_given(x, carried=True) for x in jax.tree.leaves(carry)]
    old, new, results, read = _entries(before), list[_Node](), list[_Node](), list[_Node]()

    def beforehand(i: Array) -> tuple[list[Array], list[Array]]:
        after = xla.interpret(program, [*before, _given(i)], _given, _apply)
        new[:], results[:] = _entries(after[: len(before)]), _entries(after[len(before) :])
        changing = {a: b for a, b in zip(old, new, strict=True) if a is not b}
        needed = _ancestors([*changing.values(), *(x for x in results if x.carried)])
        read[:] = [x for x in needed if x.outside and x not in changing]
        return _evaluate(read, {}), _evaluate([x for x in results if not x.carried], {})

    inputs, plain = jax.vmap(beforehand)(start + np.arange(turns, dtype=np.int32))
    changing = {a: b for a, b in zip(old, new, strict=True) if a is not b}
    given = [x for x in results if x.carried]
    if len(changing) + len(given) + len(read) > _MOST_SCALARS:
        raise TooComplex("size")

    def turn(state: list[Array], scalars: list[Array]) -> tuple[list[Array], list[Array]]:
        known = dict(zip([*changing, *read], [*state, *scalars], strict=True))
        return _evaluate(list(changing.values()), known), _evaluate(given, known)

    taken, state, folded = xla.fold(turn, _evaluate(list(changing), {}), inputs, stop - start, turns)
    last, columns = _evaluate(old, dict(zip(changing, state, strict=True))), (iter(plain), iter(folded))
    ys = _assembled((next(columns[x.carried]) for x in results), kinds[1], turns)
    kept = (all(node not in changing for node in np.ravel(x.nodes)) for x in before)
    return taken, jax.tree.map(lambda x, y: x if next(kept) else y, carry, _assembled(last, kinds[0])), ys
