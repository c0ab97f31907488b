"""Everything in this package that leans on how XLA compiles. Each trick changes speed, and no result.

`CSRL_JAX_PLAIN=1` turns them all off, together with those of `csrl_jax`.

A step may have two forms, which agree to rounding. A CPU is fastest when it skips the work that is not
needed. An accelerator pays for each kernel, and waits for the host at each data-dependent loop or branch,
so its form does all the work, masked, in a few kernels.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

T = TypeVar("T")
_KNOWN = """
    abs add add_any sub mul div rem neg sign max min clamp round floor ceil is_finite square sqrt rsqrt cbrt
    pow integer_pow exp exp2 expm1 log log1p logistic sin cos tan asin acos atan atan2 sinh cosh tanh
    erf erfc erf_inv lgamma and or xor not shift_left shift_right_arithmetic shift_right_logical
    population_count eq ne lt le gt ge select_n convert_element_type bitcast_convert_type
    iota broadcast_in_dim reshape squeeze transpose rev slice split pad tile concatenate stack unstack
    dynamic_slice dynamic_update_slice gather copy stop_gradient optimization_barrier
    reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or argmax argmin
    cumsum cumprod cummax cummin random_seed random_wrap random_unwrap random_split random_fold_in random_bits
    jit custom_jvp_call cond while scan
"""
_IN_ONE_KERNEL = frozenset(_KNOWN.split())
"""The operations that XLA is known to write into a kernel. Others may need its runtime, and then fail."""
_SCATTERS = {"scatter", "scatter-add", "scatter-mul", "scatter-min", "scatter-max"}
_TYPES = {"bool", "float32", "float64", "key<fry>", "key<phx4>"}
_TYPES |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_SMALL_PRODUCT, _SMALL_LAYER = 256, 4096
"""The most entries in an operand of a product, and in a matrix that one row is multiplied by. A larger one
is faster in XLA's library."""

plain = jax.make_user_context(default_value=os.environ.get("CSRL_JAX_PLAIN", "0").lower() in ("1", "true"))
"""`with plain(True):` turns the tricks off in this thread. `jax.jit` keeps the two kinds of program apart."""
_accelerator_forms = jax.make_user_context(default_value=False)
CONTEXTS = (plain, _accelerator_forms)


def accelerator_forms(enabled: bool = True) -> AbstractContextManager[object]:
    """Return a context in which this thread uses the accelerator forms on a CPU too, as tests need to."""
    return _accelerator_forms(enabled)


def forced() -> bool:
    """Return whether `accelerator_forms` is in effect."""
    return _accelerator_forms.value


def by_platform(*args: object, cpu: Callable[..., T], accelerator: Callable[..., T]) -> T:
    """Call the form that suits the device for which the program is compiled."""
    return accelerator(*args) if forced() else lax.platform_dependent(*args, cpu=cpu, default=accelerator)


def barrier(tree: T) -> T:
    """Return `tree`. XLA neither fuses nor moves work across this point."""
    return tree if plain.value else lax.optimization_barrier(tree)


def _is_small_product(left: Any, right: Any, result: Any) -> bool:
    is_layer = left.ndim == right.ndim == 2 and left.shape[0] == result.shape[0] == 1
    return max(left.size, right.size, result.size) <= (_SMALL_LAYER if is_layer else _SMALL_PRODUCT)


def fits_one_kernel(jaxpr: Any) -> bool:
    """Return whether XLA is known to write every operation of `jaxpr` into a single kernel."""
    for equation in jaxpr.eqns:
        name, types = equation.primitive.name, [x.aval for x in (*equation.invars, *equation.outvars)]
        known = (
            name in _IN_ONE_KERNEL
            or (name in _SCATTERS and types[1].ndim == 1)  # a single index
            or (name == "dot_general" and _is_small_product(*types))
        )
        inner = (x for x in jax.tree.leaves(list(equation.params.values())) if hasattr(x, "eqns"))
        if not (
            known
            and all(str(getattr(x, "dtype", "")) in _TYPES for x in types)
            and all(map(fits_one_kernel, inner))
        ):
            return False
    return True


def one_kernel(function: Callable[..., T], *, may_ignore_arrays: bool = False) -> Callable[..., T]:
    """Have XLA's CPU backend compile `function`, loops included, as a single kernel.

    This removes the runtime's cost per operation, which dominates scalar code. A function with an
    operation that is not known to work there, such as a callback, a sort or a large product, runs as it is.

    XLA aborts on such a kernel if a parameter is unused. So the kernel reads each constant once more, and
    each array argument too if `may_ignore_arrays`. The function must use all its other arguments.
    """

    def marked(*args: object) -> T:
        if plain.value:
            return function(*args)
        traced, shape = jax.make_jaxpr(function, return_shape=True)(*args)
        if not fits_one_kernel(traced) or 0 in map(jnp.size, jax.tree.leaves((traced.consts, args))):
            return function(*args)

        @jax.jit
        def kernel(
            constants: list[jax.Array], leaves: list[jax.Array]
        ) -> tuple[list[jax.Array], list[jax.Array]]:
            guarded = [*constants, *(x for x in leaves if x.ndim and may_ignore_arrays)]
            return jax.core.eval_jaxpr(traced.jaxpr, constants, *leaves), [jnp.ravel(x)[:1] for x in guarded]

        # The barriers stop constant arguments from moving in, and the extra reads from being pruned.
        outputs = kernel(*barrier((traced.consts, jax.tree.leaves(args))))
        leaves, _ = barrier(set_xla_metadata(outputs, xla_cpu_small_call="true", inlineable="false"))
        return jax.tree.unflatten(jax.tree.structure(shape), leaves)

    return marked


def countdown(step: Callable[[T], T], state: T, turns: int) -> T:
    """Apply `step` at least once and at most `turns` times, in one kernel of an accelerator.

    `state` holds float scalars, and its first leaf is finite and never grows. A reduction is the only loop
    that XLA runs inside a GPU kernel: a `scan` launches two kernels a turn, and unrolling it takes minutes
    to compile. XLA folds this window in order, and so takes every step. In any other order it would take
    fewer along the same course, so no result depends on that.
    """
    if plain.value:
        return lax.fori_loop(0, turns, lambda _, x: step(x), state)

    def step_from_the_further(a: T, b: T) -> T:
        b_leads = jax.tree.leaves(b)[0] < jax.tree.leaves(a)[0]
        further = jax.tree.map(lambda x, y: jnp.where(b_leads, y, x), a, b)
        real = jax.tree.leaves(further)[0] < jnp.inf  # two neutral elements must give a third
        return jax.tree.map(lambda x, y: x if x is y else jnp.where(real, x, y), step(further), further)

    copies = jax.tree.map(lambda x: jnp.broadcast_to(x, (turns,)), state)
    neutral = jax.tree.map(lambda x: np.array(np.inf, x.dtype), state)
    end = lax.reduce_window(copies, neutral, step_from_the_further, (turns,), (1,), "VALID")
    return jax.tree.map(lambda x: x[0], end)
