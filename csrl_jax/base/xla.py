"""Everything in this package that leans on the internals of XLA or JAX.

`CSRL_JAX_PLAIN=1` replaces each trick by its plain fallback. The tricks that the environments need
too are written once, in `envs_jax.xla`.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.compilation_cache import compilation_cache
from jax.extend.core import JaxprEqn, Literal
from jax.extend.mlir import deserialize_portable_artifact, serialize_portable_artifact
from jax.extend.random import threefry_prng_impl
from jax.interpreters import mlir
from jaxlib.mlir.dialects import stablehlo
from jaxlib.mlir.passmanager import PassManager

from csrl_jax.base.control import first, like, select
from envs_jax.xla import CONTEXTS, barrier, by_platform, fits_one_kernel, one_kernel, plain

if TYPE_CHECKING:
    from jax.extend.core import ClosedJaxpr, Jaxpr

__all__ = [
    "JaxprEqn",
    "barrier",
    "by_platform",
    "fits_one_kernel",
    "one_kernel",
    "plain",
    "threefry_prng_impl",
]

T = TypeVar("T")
R = TypeVar("R")
Y = TypeVar("Y")
Traced: TypeAlias = "Jaxpr | ClosedJaxpr"
ELEMENTWISE = {
    *("lt", "le", "gt", "ge", "eq", "ne", "lt_to", "le_to", "eq_to", "is_finite", "not", "and", "or", "xor"),
    *("add", "sub", "mul", "div", "rem", "max", "min", "neg", "abs", "sign", "clamp", "pow", "integer_pow"),
    *("floor", "ceil", "round", "exp", "log", "sqrt", "square", "tanh", "logistic", "sin", "cos"),
    *("convert_element_type", "stop_gradient", "shift_left", "shift_right_logical", "shift_right_arithmetic"),
}
CALLS = {"jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
_IN_PLACE = ("dynamic_update_slice", "scatter", "optimization_barrier", "reshape", "squeeze")
_CPU_OPTIONS: dict[str, bool | str] = {
    # Cores are filled with whole runs. At these sizes, splitting one product among them, or
    # handing it to a kernel library, costs more than it gains.
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_experimental_ynn_fusion_type": "",
    # Splitting a large operation inside `as_one_kernel` would also fail to compile.
    # Hoisting out of loops gains nothing here, and takes up to a fifth of the compilation.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,while-loop-invariant-code-motion",
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}


def compiler_options(backend: str) -> dict[str, bool | str]:
    return _CPU_OPTIONS if backend == "cpu" and not plain.value else {}


def as_one_kernel(function: Callable[[T], R]) -> Callable[[T], R]:
    """`function`, compiled as a single kernel on a CPU and left alone on other devices."""
    return lambda operand: lax.platform_dependent(operand, cpu=one_kernel(function), default=function)


def matrix_by_matrix(function: Callable[..., R]) -> Callable[..., R]:
    """`function`, which `vmap` turns into a loop on a CPU. Every factorisation of a matrix needs this.

    jaxlib 0.10 hands a batch of matrices to its pool of threads, and waits on a thread of that pool. With
    as many such calls at once as there are threads, they all wait for ever.
    """
    in_turn = jax.custom_batching.sequential_vmap(function)
    return lambda *operands: lax.platform_dependent(*operands, cpu=in_turn, default=function)


def wide_argmax(values: jax.Array, allowed: jax.Array) -> jax.Array:
    """The first allowed index of the maximum on a long last axis. XLA's argmax is several times slower.

    Without the barrier, XLA may compute `values` twice, round them differently, and find no equal one.
    """
    masked, size = jnp.where(allowed, barrier(values), -jnp.inf), values.shape[-1]
    if plain.value:
        return masked.argmax(-1).astype(np.int32)
    best = allowed & (masked == masked.max(-1, keepdims=True))
    return jnp.where(best, jnp.arange(size, dtype=np.int32), size - 1).min(-1)


def fold(
    turn: Callable[[T, R], tuple[T, Y]], state: T, inputs: R, count: jax.Array, size: int
) -> tuple[jax.Array, T, Y]:
    """`state, y = turn(state, x)` for the first `count` of `size` `inputs`, in one kernel. All are scalars.

    Returns the turns that were taken, the state after them, and `size` of `y`. A reduction is the only loop
    that XLA runs inside a GPU kernel, so this reduces every prefix of the inputs. XLA folds a window in
    order, and so takes every turn. In any other order only the first would count, and no result be wrong.
    """
    if plain.value:

        def masked(state: T, given: tuple[jax.Array, R]) -> tuple[T, Y]:
            after, y = turn(state, given[1])
            return select(given[0] < count, after, state), y

        return jnp.clip(count, 0, size), *lax.scan(masked, state, (jnp.arange(size, dtype=jnp.int32), inputs))

    def reducer(a: Any, b: Any) -> Any:
        done, state, y = further = select(b[0][0] > a[0][0], b[0], a[0])
        number, x = given = select(a[1][0] == done, a[1], b[1])
        return select(number == done, like((done + 1, *turn(state, x)), (done, state, y)), further), given

    places = np.arange(size + 1, dtype=np.int32)
    y = jax.tree.map(lambda x: np.zeros((), x.dtype), jax.eval_shape(turn, state, first(inputs))[1])
    starts = jax.tree.map(lambda x: jnp.broadcast_to(x, size + 1), (np.int32(0), state, y))
    # The first element is never taken, so that the result at place i is the state after i turns.
    inputs = jax.tree.map(lambda x: jnp.pad(x, (1, 0)), inputs)
    elements = starts, (jnp.where((places > 0) & (places <= count), places - 1, -2), inputs)
    (_, *progress), (_, given) = jax.tree.map(lambda x: np.zeros((), x.dtype), elements)
    neutral = (np.int32(-1), *progress), (np.int32(-2), given)
    # XLA would take a window of the array's own length for a cumulative sum, and regroup it.
    (done, states, ys), _ = lax.reduce_window(elements, neutral, reducer, (size + 2,), (1,), [(size + 1, 0)])
    whole = (done == jnp.minimum(places, jnp.maximum(count, 0))).all()
    taken, state = jax.tree.map(lambda x: jnp.where(whole, x[-1], x[1]), (done, states))
    return taken, state, jax.tree.map(lambda x: x[1:], ys)


def context_managers() -> list[Any]:
    """JAX's settings that hold for one thread. It has no public list, so the fallback names the usual."""
    usual = [jax.default_device, jax.default_matmul_precision, jax.enable_x64, jax.debug_nans]
    found = [x for x in vars(jax).values() if isinstance(x, type(jax.default_device))]
    return [*(usual if plain.value else found), *CONTEXTS]


def reopen_compilation_cache() -> None:
    """Make JAX read its cache's settings again. It otherwise keeps those of its first compilation."""
    compilation_cache.reset_cache()


def self_contained(function: Callable[..., T]) -> Callable[..., T]:
    """`function` for `jax.shard_map`: it keeps its constants inside, and reads every argument.

    In jax 0.11, the partitioner can crash the process as it removes operands that are not read.
    """
    return jax.jit(lambda *arguments: function(*barrier(arguments)))


def lower_sharded(traced: jax.stages.Traced, platforms: tuple[str, ...] | None) -> jax.stages.Lowered:
    """Lower a program for several devices. With no tricks, a sweep keeps to one device.

    XLA's partitioner, Shardy, has no form for the operation `mulhi`, and so fails on any program
    that draws Philox numbers. Such a program gets a wide product instead.
    """

    def high_half(x: jax.Array, y: jax.Array) -> jax.Array:
        wide = np.dtype(f"{x.dtype.kind}{2 * x.dtype.itemsize}")
        return ((x.astype(wide) * y.astype(wide)) >> 8 * x.dtype.itemsize).astype(x.dtype)

    def lower_mulhi(context: Any, *operands: object) -> Any:
        with jax.enable_x64(True):
            return mlir.lower_fun(high_half, multiple_results=False)(context, *operands)

    parameters = mlir.LoweringParameters(override_lowering_rules=((lax.mulhi_p, lower_mulhi),))
    return traced.lower(lowering_platforms=platforms, _private_parameters=parameters)


def export_without_locations(export: Callable[[], jax.export.Exported]) -> jax.export.Exported:
    """What `export` gives, without the source locations that would name this machine's files."""
    if plain.value:  # this setting is the whole process's
        name = "jax_traceback_in_locations_limit"
        limit = jax.config.values[name]
        jax.config.update(name, 0)
        try:
            return export()
        finally:
            jax.config.update(name, limit)
    exported, age = export(), stablehlo.StablehloCompatibilityRequirement.WEEK_4  # as `jax.export` chooses
    with mlir.make_ir_context():
        module = deserialize_portable_artifact(exported.mlir_module_serialized)
        PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
        version = stablehlo.get_version_from_compatibility_requirement(age)
        stripped = serialize_portable_artifact(module, version, True)
    return dataclasses.replace(exported, mlir_module_serialized=stripped)


def import_module(
    serialised: bytes,
    module: bytes,
    wrap: Callable[[], jax.export.Exported],
    kept: Sequence[int],
    convention: int,
) -> jax.export.Exported:
    """An exported program, from its `serialised` whole or else the StableHLO `module` inside it.

    JAX reads its own serialisation for six months, but StableHLO for five years. So `wrap` exports a
    function of the same signature with this JAX, and the stored module replaces that function's.
    """
    if plain.value:
        return jax.export.deserialize(bytearray(serialised))
    return dataclasses.replace(
        wrap(),
        mlir_module_serialized=module,
        module_kept_var_idx=tuple(kept),
        calling_convention_version=convention,
    )


# What follows reads traced programs. It guards results rather than speeds them, so it is never turned off.


def inputs_read(function: Callable[[T], object], specs: T) -> list[bool]:
    """For each leaf of `specs`, whether any operation of `function` reads it."""
    jaxpr = jax.make_jaxpr(function)(specs).jaxpr
    read = {id(variable) for equation in jaxpr.eqns for variable in equation.invars}
    return [id(variable) in read for variable in jaxpr.invars]


def _inner_programs(equation: JaxprEqn) -> list[Traced]:
    return [x for x in jax.tree.leaves(list(equation.params.values())) if hasattr(x, "eqns")]


def _bytes(kind: Any) -> int:
    return math.prod(kind.shape) * kind.dtype.itemsize if hasattr(kind, "dtype") else 0


def _constants(program: Traced) -> Iterator[object]:
    yield from getattr(program, "consts", ())
    for equation in program.eqns:
        for inner in _inner_programs(equation):
            yield from _constants(inner)


def _peak(program: Traced) -> int:
    """A write, a loop or a call takes over the memory of an operand of its type that is not read again."""
    jaxpr: Any = getattr(program, "jaxpr", program)
    last = {id(x): i for i, equation in enumerate(jaxpr.eqns) for x in equation.invars}
    last |= {id(x): len(jaxpr.eqns) for x in jaxpr.outvars}
    sizes, held, most = dict[int, int](), 0, 0
    for i, equation in enumerate(jaxpr.eqns):
        inner = _inner_programs(equation)
        spent = {id(x): x for x in equation.invars if last[id(x)] == i and not isinstance(x, Literal)}
        in_place = inner or equation.primitive.name.startswith(_IN_PLACE)
        for x in equation.outvars:
            if in_place and (old := next((key for key, y in spent.items() if y.aval == x.aval), None)):
                del spent[old]
                sizes[id(x)] = sizes.pop(old, 0)
            else:
                sizes[id(x)] = _bytes(x.aval)
                held += sizes[id(x)]
        most = max(most, held + max(map(_peak, inner), default=0))
        unread = (id(x) for x in equation.outvars if id(x) not in last)
        held -= sum(sizes.pop(key, 0) for key in (*spent, *unread))
    return most


def working_bytes(program: Traced) -> int:
    """The most that a traced `program` holds at once beside its inputs, if XLA were to fuse nothing."""
    return sum({id(x): _bytes(x) for x in _constants(program)}.values()) + _peak(program)


def interpret(
    program: Traced,
    inputs: Sequence[T],
    constant: Callable[[Any], T],
    apply: Callable[[JaxprEqn, list[T]], Sequence[T]],
) -> list[T]:
    """Run a traced `program` on values of another kind. `apply(equation, values)` runs one operation."""
    jaxpr: Any = getattr(program, "jaxpr", program)
    constants = getattr(program, "consts", ())
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(constant, constants), *inputs], strict=True))

    def read(variable: object) -> T:
        if isinstance(variable, Literal):
            kind: Any = variable.aval
            return constant(np.asarray(variable.val, kind.dtype))
        return known[variable]

    for equation in jaxpr.eqns:
        known.update(zip(equation.outvars, apply(equation, list(map(read, equation.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def bind(equation: JaxprEqn, arrays: Sequence[jax.Array], **changes: object) -> list[jax.Array]:
    result = equation.primitive.bind(*arrays, **(equation.params | changes))
    return list(result) if equation.primitive.multiple_results else [result]


def called(equation: JaxprEqn) -> Traced:
    """What one of the `CALLS` runs."""
    return equation.params["jaxpr" if "jaxpr" in equation.params else "call_jaxpr"]


def scan_arity(params: Any) -> tuple[int, int]:
    """The numbers of constants and of carried values in a traced `scan`."""
    if "ft_in" in params:  # from jax 0.11
        constants, carried, _ = map(len, params["ft_in"].unpack())
        return constants, carried
    return params["num_consts"], params["num_carry"]
