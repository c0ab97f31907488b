"""Bounds on the probability of every legal action, as a micro-randomised trial needs."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from csrl_jax.base.errors import InputError, check_range
from csrl_jax.rules.sets import UNRESTRICTED, Restrictions


def checked(bounds: tuple[float, float]) -> np.ndarray:
    """`float32[2]`, rounded inward, so that no probability is outside the bounds as they were written."""
    check_range("probability_range", bounds)
    if not 0 <= bounds[0] <= 0.5 <= bounds[1] <= 1:
        raise InputError(
            f"probability_range bounds each legal action's probability, and two of them must sum to 1. So it "
            f"must lie inside (0, 1) and include 0.5, which {tuple(bounds)} does not."
        )
    rounded = np.array(bounds, np.float32)
    outside = (rounded.astype(float) - bounds) * [1, -1] < 0
    return np.where(outside, np.nextafter(rounded, np.float32(0.5)), rounded)


def check_fits(bounds: tuple[float, float] | None, rules: Restrictions, num_actions: int) -> None:
    if bounds is None:
        return
    if bounds[0] * num_actions > 1 + 1e-9:
        raise InputError(
            f"{num_actions} actions cannot each have a probability of {bounds[0]:g}. The lower end of "
            f"probability_range can be at most 1/{num_actions}."
        )
    if rules.hard is not None and rules.names[0] != UNRESTRICTED:
        raise InputError(f"With probability_range and a hard mask, a method must include {UNRESTRICTED!r}.")


def bounded(chances: Array, legal: Array, bounds: Array) -> Array:
    """`chances: float[A]`, moved inside the `bounds`. The only legal action keeps its probability of 1.

    What is below the lower bound is raised, at the cost of each other action in proportion to its surplus.
    Only one action can then pass the upper bound, and the others share its excess evenly.
    """
    (low, high), count = bounds, legal.sum(dtype=jnp.float32)
    surplus = jnp.where(legal, jnp.maximum(chances - low, 0), 0.0)
    shares = jnp.where(surplus.any(), surplus / jnp.maximum(surplus.sum(), 1e-30), legal / count)
    raised = low + (1 - count * low) * shares
    spread = raised + jnp.maximum(raised.max() - high, 0) / jnp.maximum(count - 1, 1)
    return legal * jnp.where(count > 1, jnp.clip(spread, low, high), 1.0)
