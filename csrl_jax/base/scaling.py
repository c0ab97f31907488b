"""Scaling the observations that learners see."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array

from csrl_jax.base.errors import InputError

Scaling = Callable[[Any], Any] | tuple[npt.ArrayLike, npt.ArrayLike] | None


def as_function(scaling: Scaling) -> Callable[[Any], Any] | None:
    """A function as it is; `(low, high)`, numbers or arrays, as the map from that box to [-1, 1]."""
    if scaling is None or callable(scaling):
        return scaling
    try:
        low, high = np.broadcast_arrays(*(np.asarray(bound, np.float32) for bound in scaling))
        valid = np.isfinite(high - low).all() and (low < high).all()
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise InputError(
            "scale_observation must be a function, or finite bounds (low, high) with low < high, "
            f"not {scaling!r}."
        )

    def scale(x: Array) -> Array:
        if low.shape != x.shape[max(x.ndim - low.ndim, 0) :]:
            raise InputError(
                f"scale_observation has bounds of shape {low.shape} for observations of {x.shape}."
            )
        return (jnp.asarray(x, jnp.float32) - low) * (2 / (high - low)) - 1

    return lambda obs: jax.tree.map(scale, obs)
