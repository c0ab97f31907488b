"""What the machine can do: its rate on large matrix products, and its memory's bandwidth."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from scripts.benchmarks import apart

_SECONDS = 1.0


def _per_second(run: Callable[[], object]) -> float:
    """Calls per second at the pace of the fastest, so that a limit is not understated."""
    fastest, deadline = np.inf, time.perf_counter() + _SECONDS
    while (started := time.perf_counter()) < deadline:
        jax.block_until_ready(run())
        fastest = min(fastest, time.perf_counter() - started)
    return 1 / fastest


def _product(matrix: Any) -> Callable[[], float]:
    """A function that measures GFLOP/s, by NumPy or by JAX as `matrix` belongs to."""
    jax.block_until_ready(matrix @ matrix)
    return lambda: 2 * len(matrix) ** 3 * _per_second(lambda: matrix @ matrix) / 1e9


def _random(size: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((size, size), np.float32)


def core() -> dict[str, float]:
    """One core's limits in float32. Products take the faster of NumPy and JAX."""
    matrix, array = _random(1536), np.ones(2**26, np.float32)
    products = [_product(matrix), _product(jnp.asarray(matrix))]
    apart.start_together()
    return {
        "gflops": max(measure() for measure in products),
        "gigabytes": 2 * array.nbytes * _per_second(lambda: np.negative(array, out=array)) / 1e9,
    }


def device(size: int) -> dict[str, Any]:
    """The default device's name and limits, from matrices of `size` rows.

    Products use JAX's default precision, as training does. For float32 on a recent GPU that is TF32.
    """
    matrix, held = _random(size), [jnp.ones(16 * size**2, jnp.float32)]
    negate = jax.jit(jnp.negative, donate_argnums=0)

    def touch() -> jax.Array:
        held[0] = negate(held[0])
        return held[0]

    touch()
    return {
        "gflops": {name: _product(jnp.asarray(matrix, name))() for name in ("float32", "bfloat16")},
        "gigabytes": 2 * held[0].nbytes * _per_second(touch) / 1e9,
    }
