"""Functions that are linear in some features of a point, with coefficients that change with the step.

Least-squares temporal differences give both a policy's values and the rows' weights under it: they solve
one linear system and its transpose (Uehara, Huang and Jiang, 2020).
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import linalg, sparse

from csrl_jax.screening.models import Matrix
from csrl_jax.screening.rows import Rows

_MOST_KNOTS, _MOST_COEFFICIENTS, _ROWS_PER_COEFFICIENT = 12, 2000, 40
_RIDGE = 0.5
"""In rows. It keeps the weights finite in a state that the matching rows never leave."""


def _knots(rows: Rows, features: int) -> np.ndarray:
    """The steps between which coefficients are interpolated. One serves if endings ignore the clock."""
    lengths = np.bincount(rows.episode)[rows.ends[rows.last]]
    if rows.horizon == 1 or not (rows.limited or (len(lengths) and lengths.std() < 0.7 * lengths.mean())):
        return np.zeros(1, int)
    count = min(len(rows) // (_ROWS_PER_COEFFICIENT * features), _MOST_KNOTS, _MOST_COEFFICIENTS // features)
    count = max(count, 2)
    if count >= rows.horizon:
        return np.arange(rows.horizon)
    if rows.limited:  # values change fastest near the end
        return np.unique(rows.horizon - np.geomspace(1, rows.horizon, count).round()).astype(int)
    return np.unique(np.quantile(rows.step, np.linspace(0, 1, count)).round()).astype(int)


def _scaled(matrix: Any, factors: np.ndarray) -> Any:
    """The matrix times each column of `factors: float[rows, F]`, side by side."""
    if not sparse.issparse(matrix):
        return (factors[:, :, None] * matrix[:, None]).reshape(len(matrix), -1)
    parts = [matrix.multiply(column[:, None]) for column in factors.T]
    return sparse.hstack(parts, format="csr") if len(parts) > 1 else parts[0].tocsr()


class Linear:
    """Over `features: float[P, F]`, dense or sparse. `point` gives each row's, if not `rows.point`."""

    def __init__(self, rows: Rows, features: Matrix, point: np.ndarray | None = None):
        self._rows, self._features = rows, features
        self._point = rows.point if point is None else point
        knots, steps = _knots(rows, features.shape[1]), np.arange(rows.horizon + 1)
        self._hats = np.stack([np.interp(steps, knots, unit) for unit in np.eye(len(knots))], 1)
        self._stretch = np.searchsorted(knots[1:-1], rows.step, "right")

    def moments(self, weights: np.ndarray, *, onward: bool = True) -> np.ndarray:
        """The weighted sum over rows of the features times themselves, less the next ones if `onward`."""
        width, count = self._features.shape[1], self._hats.shape[1]
        total, used = np.zeros((count * width,) * 2), np.flatnonzero(weights)
        for first in range(max(count - 1, 1)):  # a row and the next involve only the knots around them
            if not len(rows := used[self._stretch[used] == first]):
                continue
            hats, step = self._hats[:, first : first + 2], self._rows.step[rows]
            now = self._features[self._point[rows]]
            change = _scaled(now, hats[step])
            if onward and self._rows.horizon > 1:
                change = change - _scaled(self._rows.later[rows] @ self._features, hats[step + 1])
            block = _scaled(now, weights[rows, None] * hats[step]).T @ change
            place = slice(first * width, (first + 2) * width)
            total[place, place] += block.toarray() if sparse.issparse(block) else block
        return total

    def total(self, weights: np.ndarray) -> np.ndarray:
        """The weighted sum of the rows' features."""
        points, step = self._features.shape[0], self._rows.step
        by_point = np.stack(
            [np.bincount(self._point, weights * hat[step], points) for hat in self._hats.T], 1
        )
        return (self._features.T @ by_point).T.ravel()

    def _by_point(self, coefficients: np.ndarray) -> np.ndarray:
        return self._features @ coefficients.reshape(self._hats.shape[1], -1).T

    def at(self, coefficients: np.ndarray) -> np.ndarray:
        """`float[N]`: the function at each row."""
        return np.einsum("nk,nk->n", self._by_point(coefficients)[self._point], self._hats[self._rows.step])

    def after(self, coefficients: np.ndarray, *, guessed: bool = False) -> np.ndarray:
        """`float[N]`: the function at each row's next step, or at the row's own guess of that."""
        rows, values = self._rows, self._by_point(coefficients)
        later = values[rows.guess] * ~rows.ends[:, None] if guessed else rows.later @ values
        return np.einsum("nk,nk->n", later, self._hats[rows.step + 1])

    def projector(self, weights: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """From targets `float[N]` to their weighted least-squares fit."""
        moments = self.moments(weights, onward=False)
        factors = linalg.lu_factor(moments + _RIDGE * np.eye(len(moments)))
        return lambda targets: self.at(linalg.lu_solve(factors, self.total(weights * targets)))


def solve(moments: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.linalg.solve(moments + _RIDGE * np.eye(len(moments)), right)
