"""Run a scalar function full of branches and short loops as one CPU kernel."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata


def scalar_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function`, compiled whole on a CPU, where `vmap` becomes a loop inside that kernel.

    Left alone, XLA's CPU runtime launches a kernel for every few scalars, and `vmap` runs both sides of every
    branch. The loop lets each craft in a batch skip the contacts that it does not have. Other devices get an
    ordinary `vmap`. The results are the same either way, to rounding.

    `function` must use every leaf of its arguments: XLA aborts on a kernel with an unused parameter.
    """
    function = jax.jit(function)

    def in_turn(*args: Any) -> Any:
        return jax.lax.map(lambda one: function(*one), args)

    @jax.custom_batching.custom_vmap
    def single(*args: Any) -> Any:
        return jax.lax.platform_dependent(*args, cpu=_whole(function), default=function)

    @single.def_vmap
    def batched(size: int, is_batched: list[Any], *args: Any) -> tuple[Any, Any]:
        args = jax.tree.map(
            lambda leaf, mapped: leaf if mapped else jnp.broadcast_to(leaf, (size, *jnp.shape(leaf))),
            args,
            tuple(is_batched),
        )
        out = jax.lax.platform_dependent(*args, cpu=_whole(in_turn), default=jax.vmap(function))
        return out, jax.tree.map(lambda _: True, out)

    return single


def _whole(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a call as XLA marks the small loops that it compiles whole."""

    def call(*args: Any) -> Any:
        return set_xla_metadata(jax.jit(function)(*args), xla_cpu_small_call="true", inlineable="false")

    return call
