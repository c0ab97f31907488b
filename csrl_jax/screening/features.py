"""Linear features of a log's observations: an indicator per numbered state, or a smooth basis.

A *point* is an observation at which features are kept. M is the number of features.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from csrl_jax.logs.log import Log
from csrl_jax.screening.practice import fit_habit

MOST_CENTRES = 48
_CHUNK, _SAMPLE, _FEW_STATES = 16_384, 50_000, 128
SMALLEST_PROBABILITY = 0.005
"""A smooth model cannot tell an action that is rarer than this from one that is never taken."""

Lookup = Callable[[Array], tuple[Array, Array, Array]]
"""From one observation to K advantages `float[K, A]`, and practice's probabilities and support there."""


class Features(Protocol):
    """What screening needs of a log's observations.

    Attributes:
        points: P observations.
        point: `int[N]`, each row's.
        next_point: `int[N]`. It is P, whose features are zero, where nothing follows or is known to.
        known: `bool[N]`, whether the row says what follows it.
        probabilities: `float[P, A]`, of each action under current practice.
        support: `float[P, A]`, about how many logged decisions took the action at such a point.
        correction: `float[N]`, the modelled probability of the row's action over the logged one, or 1.
        spread: `float[M]`, the prior variance of each coefficient, for a function of variance 1.
        size: `float[P]`, that function's prior variance at each point.
    """

    points: np.ndarray
    point: np.ndarray
    next_point: np.ndarray
    known: np.ndarray
    probabilities: np.ndarray
    support: np.ndarray
    correction: np.ndarray
    spread: np.ndarray
    size: np.ndarray

    def predict(self, coefficients: np.ndarray, at: Any = slice(None)) -> np.ndarray:
        """`float[M, ...] -> float[points, ...]`, by default at all P + 1."""

    def total(self, weights: np.ndarray) -> np.ndarray:
        """The weighted sum of the features of all points, `float[P, ...] -> float[M, ...]`."""

    def gram(self, rows: np.ndarray, weights: np.ndarray) -> Any:
        """The weighted sum over rows of the features' products with themselves."""

    def moments(self, rows: np.ndarray, weights: np.ndarray) -> tuple[Any, Any]:
        """The `gram`, and the same sum of their products with the next features."""

    def solve(self, gram: Any, right: Any, ridge: float = 0.0) -> Any:
        """Least squares, given a `gram`. `ridge` shrinks by the prior."""

    def information(self, gram: Any) -> float:
        """The sum over all pairs of a `gram`'s rows of their squared prior covariance."""

    def lookup(self, coefficients: np.ndarray) -> Lookup:
        """A pure JAX function for any observation, from `float[K, M, A]`."""


class States:
    """An indicator for each state that the log visits, so that least squares takes means."""

    def __init__(self, log: Log):
        self.points, self.point = np.unique(log.obs, return_inverse=True)
        count, actions = len(self.points), len(log.actions)
        following = np.minimum(np.searchsorted(self.points, log.next_obs), count - 1)
        goes_on = (self.points[following] == log.next_obs) & ~log.terminated & ~log.censored
        self.next_point, self.known = np.where(goes_on, following, count), goes_on | log.terminated
        self.spread = self.size = np.ones(count)

        pair = self.point * actions + log.action
        self.support = np.bincount(pair, minlength=count * actions).reshape(count, actions).astype(np.float32)
        self._overall = self.support.sum(0) / len(log)
        smoothed = self.support + 0.01 * self._overall  # ties go to what is more usual elsewhere
        self.probabilities = smoothed / smoothed.sum(1, keepdims=True)
        self.correction = np.ones(len(log))
        if log.probability is not None:
            # Only differences within one state, action and logging policy can come from something hidden.
            group = np.unique(pair * (log.logger.max() + 1) + log.logger, return_inverse=True)[1]
            inverse = 1 / np.maximum(log.probability, 1e-6)
            self.correction = inverse * (np.bincount(group) / np.bincount(group, inverse))[group]

        moves, self._move = np.unique(self.point * (count + 1) + self.next_point, return_inverse=True)
        self._from, self._to = np.divmod(moves, count + 1)

    def predict(self, coefficients: np.ndarray, at: Any = slice(None)) -> np.ndarray:
        return np.concatenate([coefficients, np.zeros_like(coefficients[:1])])[at]

    def total(self, weights: np.ndarray) -> np.ndarray:
        return weights

    def gram(self, rows: np.ndarray, weights: np.ndarray) -> Any:
        return np.bincount(self.point[rows], weights, len(self.points))

    def moments(self, rows: np.ndarray, weights: np.ndarray) -> tuple[Any, Any]:
        count, mass = len(self.points), np.bincount(self._move[rows], weights, len(self._to))
        kept = np.flatnonzero((mass != 0) & (self._to < count))
        if count <= _FEW_STATES:
            moves = np.zeros((count, count))
            moves[self._from[kept], self._to[kept]] = mass[kept]
        else:
            starts = np.searchsorted(self._from[kept], np.arange(count + 1))
            moves = sparse.csr_array((mass[kept], self._to[kept], starts), shape=(count, count), dtype=float)
        return np.bincount(self._from, mass, count), moves

    def solve(self, gram: Any, right: Any, ridge: float = 0.0) -> Any:
        inverse = 1 / np.where(gram + ridge > 0, gram + ridge, np.inf)
        return sparse.diags_array(inverse) @ right if sparse.issparse(right) else (inverse * right.T).T

    def information(self, gram: Any) -> float:
        return float(gram @ gram)

    def lookup(self, coefficients: np.ndarray) -> Lookup:
        states, overall = self.points, self._overall
        tables = coefficients.swapaxes(0, 1).astype(np.float32), self.probabilities, self.support

        def at(obs: Array) -> tuple[Array, Array, Array]:
            place = jnp.minimum(jnp.searchsorted(states, obs, method="scan_unrolled"), len(states) - 1)
            seen = jnp.asarray(states)[place] == obs
            advantages, probabilities, support = (jnp.asarray(table)[place] for table in tables)
            return advantages, jnp.where(seen, probabilities, overall), support * seen

        return at


class _Basis(NamedTuple):
    """A constant, the standardised measurements, and Gaussian bumps around some logged observations."""

    mean: np.ndarray
    scale: np.ndarray
    centres: np.ndarray

    def __call__(self, obs: Any, xp: Any = np) -> Any:
        z = xp.clip((obs - self.mean) / self.scale, -8, 8) / len(self.mean) ** 0.5
        distances = (z**2).sum(-1, keepdims=True) - 2 * z @ self.centres.T + (self.centres**2).sum(-1)
        bumps = xp.exp(-distances) * (4 / max(len(self.centres), 1)) ** 0.5
        return xp.concatenate([xp.ones_like(z[..., :1]), z, bumps], -1)


class Measurements:
    """A smooth basis, rotated and scaled so that the features are uncorrelated with mean square 1."""

    def __init__(self, log: Log, rng: np.random.Generator):
        rows, self.known = len(log), ~log.censored
        goes_on = self.known & ~log.terminated
        apart = goes_on & (log.last | (log.next_obs != np.roll(log.obs, -1, 0)).any(1))
        self.points, self.point = np.concatenate([log.obs, log.next_obs[apart]]), np.arange(rows)
        self.next_point = np.where(goes_on, self.point + 1, len(self.points))
        self.next_point[apart] = np.arange(rows, len(self.points))

        sample = log.obs[rng.permutation(rows)[:_SAMPLE]]
        mean, scale = (f(log.obs, 0, dtype=float).astype(np.float32) for f in (np.mean, np.std))
        plain = _Basis(mean, np.where(scale > 0, scale, np.inf), np.zeros((0, len(mean)), np.float32))
        self._basis = plain._replace(centres=plain(sample[: min(MOST_CENTRES, int(rows**0.5 / 2))])[:, 1:])
        raw = self._basis(sample).astype(float)
        variances, axes = np.linalg.eigh(raw.T @ raw / len(raw))
        kept = variances > 1e-6 * variances[-1]
        self._rotation = (axes[:, kept] / np.sqrt(variances[kept])).astype(np.float32)
        self.spread = variances[kept] / variances.sum()

        self._x = np.zeros((len(self.points) + 1, kept.sum()), np.float32)
        x = self._x[:-1]
        for start in range(0, len(x), _CHUNK):
            x[start : start + _CHUNK] = self._basis(self.points[start : start + _CHUNK]) @ self._rotation
        self.size = np.einsum("pm,pm,m->p", x, x, self.spread.astype(np.float32))
        self._habit = fit_habit(x[:rows], log.action, self.spread, len(log.actions), rng)
        self.probabilities = self._habit.probabilities(x)
        self.support = _support(self.probabilities, np.einsum("pm,pm->p", x, x)[:, None] / rows, np)
        self.correction = np.ones(rows)
        if log.probability is not None:
            modelled = self.probabilities[self.point, log.action]
            self.correction = np.maximum(modelled, SMALLEST_PROBABILITY) / np.maximum(log.probability, 1e-6)

    def predict(self, coefficients: np.ndarray, at: Any = slice(None)) -> np.ndarray:
        return self._x[at] @ coefficients.astype(np.float32)

    def total(self, weights: np.ndarray) -> np.ndarray:
        return (self._x[:-1].T @ weights.astype(np.float32)).astype(float)

    def gram(self, rows: np.ndarray, weights: np.ndarray) -> Any:
        return self.moments(rows, weights)[0]

    def moments(self, rows: np.ndarray, weights: np.ndarray) -> tuple[Any, Any]:
        gram, moves = np.zeros((2, len(self.spread), len(self.spread)))
        for start in range(0, len(rows), _CHUNK):
            part = slice(start, start + _CHUNK)
            now = self._x[rows[part]]
            weighted = (now * weights[part, None].astype(np.float32)).T
            gram += weighted @ now
            moves += weighted @ self._x[self.next_point[rows[part]]]
        return gram, moves

    def solve(self, gram: Any, right: Any, ridge: float = 0.0) -> Any:
        return np.linalg.solve(gram + np.diag(max(ridge, 1e-4) / self.spread), right)

    def information(self, gram: Any) -> float:
        return float(self.spread @ gram**2 @ self.spread)

    def lookup(self, coefficients: np.ndarray) -> Lookup:
        basis, rotation, habit, rows = self._basis, self._rotation, self._habit, len(self.point)

        def at(obs: Array) -> tuple[Array, Array, Array]:
            x = basis(obs.astype(jnp.float32), jnp) @ rotation
            probabilities = habit.probabilities(x, jnp)
            return (
                x @ coefficients.astype(np.float32),
                probabilities,
                _support(probabilities, x @ x / rows, jnp),
            )

        return at


def _support(probabilities: Any, leverage: Any, xp: Any) -> Any:
    """One over a point's leverage is the number of rows that are like it, as for a numbered state."""
    return xp.where(probabilities >= SMALLEST_PROBABILITY, probabilities / leverage, 0)
