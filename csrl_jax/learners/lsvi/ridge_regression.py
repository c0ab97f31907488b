"""Ridge regression by rank-one updates, in forms that stay accurate in float32.

`Lambda` itself is never formed: its entries grow with the episodes, and their rounding would
swamp its small eigenvalues. What is kept is a `root`, with `root.T @ root = inverse(Lambda)`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array, lax

from csrl_jax.base.control import put, take
from csrl_jax.base.errors import InputError
from csrl_jax.base.sums import Sum
from csrl_jax.learners.memory import Shapes, Transition

Features = Callable[[ArrayTree, Array], Array]
"""`(obs, action) -> float[d]`."""


class Information(NamedTuple):
    """The episodes played, and for each of the H steps `log det Lambda - log det (ridge * I)`."""

    episodes: Array
    log_det: Sum

    @classmethod
    def none(cls, horizon: int) -> "Information":
        return cls(jnp.int32(0), Sum.of(jnp.zeros(horizon, jnp.float32)))

    def add(self, transition: Transition, *, gain: Array, keep: Array) -> "Information":
        """Count a transition that raised its step's log-determinant by `gain`."""
        log_det = put(self.log_det, transition.step, take(self.log_det, transition.step).add(gain))
        return Information(self.episodes + (keep & transition.last), log_det)


def first_roots(*, horizon: int, dim: int, ridge: float) -> Sum:
    """`float[H, d, d]`, for `Lambda = ridge * I`."""
    return Sum.of(jnp.broadcast_to(jnp.eye(dim, dtype=jnp.float32) / jnp.sqrt(ridge), (horizon, dim, dim)))


def absorb(*, root: Sum, phi: Array) -> tuple[Sum, Array, Array]:
    """Add `phi phi^T` to `Lambda`, by Potter's square-root update. A zero `phi` changes nothing.

    Returns the new root `float[d, d]`, the new `inverse(Lambda) @ phi`, and the gain in `log det`.
    """
    whitened = (root.total * phi).sum(1)
    solved = (root.total * whitened[:, None]).sum(0)
    variance = (whitened**2).sum()
    ratio = 1 + variance
    change = jnp.outer(whitened, solved / -(ratio + jnp.sqrt(ratio)))
    return root.add(change), solved / ratio, jnp.log1p(variance)


def product(a: Array, b: Array) -> Array:
    """`a @ b` in full float32, which accelerators do not use by default."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def optimistic(*, estimate: Array, width: Array, beta: Array | float, cap: Array) -> Array:
    """LSVI-UCB's Q (Jin et al., 2020, Algorithm 1). `width` is `sqrt(phi^T inverse(Lambda) phi)`."""
    return jnp.minimum(estimate + beta * width, cap)


def of_each_action(features: Features, obs: ArrayTree, num_actions: int) -> Array:
    """`float[A, d]`."""
    return jax.vmap(lambda action: jnp.asarray(features(obs, action), jnp.float32))(jnp.arange(num_actions))


def dimension(features: Features, shapes: Shapes) -> int:
    """d, found without running `features`."""
    action = jax.ShapeDtypeStruct((), jnp.int32)
    try:
        phi = jax.eval_shape(lambda obs, action: jnp.asarray(features(obs, action)), shapes.obs, action)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise InputError(
            "learner.features cannot be compiled. Write it with jax.numpy: `jnp.where` for `if`, and "
            f"`jnp.asarray(table)[obs, action]` for a table. ({type(error).__name__})"
        ) from error
    if phi.ndim != 1 or not phi.size:
        raise InputError(f"learner.features gave shape {phi.shape}; it must give a vector, `float[d]`.")
    return phi.size
