"""Run scalar code full of branches and short loops quickly on a CPU, alone or in a batch.

Left alone, XLA's CPU runtime launches a kernel for every few scalars, and `vmap` runs both sides of every
branch. Other devices get a form with no branches. The results are the same either way, to rounding.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from envs_jax import xla

Function = Callable[..., Any]
_whole = functools.partial(xla.one_kernel, may_ignore_arrays=True)


def scalar_kernel(function: Function, *, shortcut: Function, lockstep: Function) -> Function:
    """Return `function`, compiled as one kernel on a CPU. It must use every scalar among its arguments.

    `shortcut` takes the same arguments, has no branches, and returns `(wrong, result)`. A batch runs it
    vectorised, and then `function` on only those members for which it is wrong. `lockstep` stands in for
    `function` on an accelerator.
    """
    function, lockstep = jax.jit(function), jax.jit(lockstep)

    def single(*args: object) -> object:
        # Every form on offer is traced, which would cost a CPU's runs time for one that they never use.
        unused = jax.default_backend() == "cpu" and not xla.forced()
        return xla.by_platform(*args, cpu=_whole(function), accelerator=function if unused else lockstep)

    def on_cpu(*args: object) -> object:
        return _redo(function, *_whole(jax.vmap(shortcut))(*args), *args)

    return _with_batching(single, cpu=on_cpu, accelerator=jax.vmap(lockstep))


def where_needed(function: Function) -> Function:
    """Return a function of `(needed, old, *args)` that gives `function(*args)` if `needed`, else `old`."""

    def single(needed: jax.Array, old: object, *args: object) -> object:
        return jax.lax.cond(needed, lambda: function(*args), lambda: old)

    return _with_batching(single, cpu=functools.partial(_redo, function), accelerator=jax.vmap(single))


def _with_batching(single: Function, *, cpu: Function, accelerator: Function) -> Function:
    """Return `single`, which `vmap` replaces by `cpu` or `accelerator`. Nested `vmap`s become one batch."""

    def merged(*args: object) -> object:
        shape = jax.tree.leaves(args)[0].shape[:2]
        out = batch(*jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), args))
        return jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), out)

    batch = _vmap_as(lambda *args: xla.by_platform(*args, cpu=cpu, accelerator=accelerator), merged)
    return _vmap_as(single, batch)


def _vmap_as(function: Function, mapped: Function) -> Function:
    """Return `function`, whose `vmap` calls `mapped` with a leading axis on every argument."""
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def rule(size: int, is_batched: list[object], *args: object) -> tuple[object, object]:
        args = jax.tree.map(
            lambda leaf, batched: leaf if batched else jnp.broadcast_to(leaf, (size, *jnp.shape(leaf))),
            args,
            tuple(is_batched),
        )
        out = mapped(*args)
        return out, jax.tree.map(lambda _: True, out)

    return wrapped


def _redo(function: Function, needed: jax.Array, results: Any, *args: object) -> object:
    """Overwrite a batch's `results` with `function`'s wherever `needed: bool[N]`, in turn, in one kernel."""
    size = len(needed)

    def loop(needed: jax.Array, results: Any, args: Any) -> Any:
        def seek(start: jax.Array) -> jax.Array:
            return jax.lax.while_loop(lambda i: (i < size) & ~needed[i], lambda i: i + 1, start)

        def visit(carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
            i, results = carry
            new = function(*jax.tree.map(lambda leaf: leaf[i], args))
            return seek(i + 1), jax.tree.map(
                lambda leaf, one: jax.lax.dynamic_update_index_in_dim(leaf, one, i, 0), results, new
            )

        return jax.lax.while_loop(lambda carry: carry[0] < size, visit, (seek(jnp.uint32(0)), results))[1]

    return _whole(loop)(needed, results, args)
