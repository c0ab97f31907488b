"""JAX's settings that hold for one thread: the device, the precision of products, and the others."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax

from csrl_jax.base import xla

P = ParamSpec("P")
T = TypeVar("T")


@contextlib.contextmanager
def true_float32() -> Iterator[None]:
    """Trace products in full float32, unless the user has set `jax.default_matmul_precision`.

    JAX's own default keeps 10 bits of each operand on a recent GPU, and 7 on a TPU.
    """
    with jax.default_matmul_precision(jax.default_matmul_precision.value or "highest"):
        yield


def carried(function: Callable[P, T]) -> Callable[P, T]:
    """`function`, which runs on any thread under the JAX context managers that this thread is in now."""
    values = [(manager, manager.value) for manager in xla.context_managers()]

    @functools.wraps(function)
    def inside(*arguments: P.args, **named: P.kwargs) -> T:
        if not (changed := [(manager, value) for manager, value in values if manager.value != value]):
            return function(*arguments, **named)
        with contextlib.ExitStack() as stack:
            for manager, value in changed:
                stack.enter_context(manager(value))
            return function(*arguments, **named)

    return inside


def backend() -> str:
    """The platform of the default device."""
    chosen: Any = jax.default_device.value
    return jax.default_backend() if chosen is None else getattr(chosen, "platform", chosen)


def devices() -> tuple[jax.Device, ...]:
    """The device that the user has chosen, or else all of this machine's on the default platform."""
    chosen = jax.default_device.value
    return (chosen,) if hasattr(chosen, "platform") else tuple(jax.local_devices(backend=chosen))


def compiler_options() -> dict[str, bool | str]:
    """XLA's options for the loop's programs on the default device."""
    return xla.compiler_options(backend())
