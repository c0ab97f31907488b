"""Bayesian linear regression with a shared baseline and an effect per action, and priors set by the evidence.

A row has U features. Its target is their product with the `shared` weights, plus that of the first F with its
action's `own`. Given the shared weights the actions are independent, so the work grows only linearly with A.
Variances are in units of the noise's.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from csrl_jax.base import xla

_JITTER = 1e-4
"""Of a feature's sum of squares, added to its precision so that float32 can factor collinear features."""
_DOUBT = 0.5
"""The degrees of freedom that pull each prior toward the smallest effect that the data could show."""


class Coefficients(NamedTuple):
    """`shared: float[..., U]` and `own: float[..., A, F]`."""

    shared: Array
    own: Array

    def flat(self) -> Array:
        return jnp.concatenate([self.shared, self.own.ravel()])

    def like(self, flat: Array) -> "Coefficients":
        return Coefficients(flat[: self.shared.size], flat[self.shared.size :].reshape(self.own.shape))


@xla.matrix_by_matrix
def _inverse_root(precision: Array) -> Array:
    """R, where `R.T @ R` is the inverse."""
    root = lax.linalg.cholesky(precision, symmetrize_input=False)
    return lax.linalg.triangular_solve(root, jnp.eye(len(root), dtype=root.dtype), left_side=True, lower=True)


class Factors(NamedTuple):
    """Of the posterior's covariance.

    Attributes:
        shared: `float[U, U]`, the inverse root of the shared weights' precision.
        own: `float[A, F, F]`, that of each action's weights, given the shared ones.
        coupling: `float[A, F, U]`, how far an action's weights fall as the shared ones rise.
        squares: each weight's feature, squared and summed.
        precision: of the prior.
    """

    shared: Array
    own: Array
    coupling: Array
    squares: Coefficients
    precision: Coefficients

    @classmethod
    def of(cls, grams: Array, prior: Coefficients) -> "Factors":
        """`grams: float[A, U, U]` are the sums of the outer products of each action's rows."""
        size, diagonals = prior.own.shape[-1], jnp.diagonal(grams, axis1=1, axis2=2)
        squares = Coefficients(diagonals.sum(0), diagonals[:, :size])
        precision = jax.tree.map(lambda variance, x: 1 / variance + _JITTER * x, prior, squares)
        own = jax.vmap(_inverse_root)(
            grams[:, :size, :size] + precision.own[..., None] * np.eye(size, dtype=np.float32)
        )
        half = own @ grams[:, :size]
        left = grams.sum(0) + jnp.diag(precision.shared) - jnp.einsum("afu,afv->uv", half, half)
        return cls(_inverse_root(left), own, own.mT @ half, squares, precision)

    def mean(self, moments: Array) -> Coefficients:
        """`moments: float[A, U]` are the sums of each action's rows times their targets."""
        own = moments[:, : self.own.shape[-1]]
        left = moments.sum(0) - own.ravel() @ self.coupling.reshape(own.size, -1)
        shared = (self.shared @ left) @ self.shared
        alone = jnp.einsum("afg,af->ag", self.own, jnp.einsum("afg,ag->af", self.own, own))
        return Coefficients(shared, alone - self.coupling @ shared)

    def deviations(self, count: int) -> Coefficients:
        """Draws with the posterior's covariance and a mean of zero. They are made from fixed random signs."""
        # Unlike a newer generator's, this stream is the same in every release.
        random = np.random.RandomState(0)
        signs = [random.choice(np.array([-1, 1], np.float32), (count, *x.shape)) for x in self.squares]
        shared = jnp.asarray(signs[0]) @ self.shared
        own = jnp.einsum("afg,saf->sag", self.own, signs[1]) - jnp.einsum(
            "afu,su->saf", self.coupling, shared
        )
        return Coefficients(shared, own)

    def determined(self) -> Array:
        """For each weight, flat, the share of its prior's variance that the data have removed."""
        own = (self.own**2).sum(1) + ((self.coupling @ self.shared.T) ** 2).sum(-1)
        return jnp.clip(1 - Coefficients((self.shared**2).sum(0), own).flat() * self.precision.flat(), 0, 1)

    def evidence(
        self, mean: Coefficients, residuals: Array, rows: Array, groups: np.ndarray
    ) -> tuple[Array, Array]:
        """The noise's variance and each group's prior, by one update of MacKay (1992).

        `residuals` is their sum of squares over `rows`, and `groups: int[weights]` gives each weight's group.
        """
        determined, sizes = self.determined(), np.bincount(groups)
        noise = residuals / jnp.maximum(rows - determined.sum(), 1)
        terms = jnp.stack([mean.flat() ** 2 / noise, determined, self.squares.flat()], axis=1)
        fitted, degrees, squares = jax.ops.segment_sum(terms, groups, len(sizes)).T
        visible = sizes / jnp.maximum(squares, sizes)
        return noise, (fitted + _DOUBT * visible) / (degrees + _DOUBT)
