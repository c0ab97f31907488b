"""Draws from the posterior of several regressions on one design, with a level for each person.

The coefficients have a horseshoe prior (Carvalho, Polson and Scott, 2010), which lets a few be large and
keeps the doubt about the rest. The Gibbs sampler is that of Makalic and Schmidt (2016).
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

_BURN_IN, _THINNING, _WIDE, _LEAST = 100, 3, 1e4, 1e-8


class Draws(NamedTuple):
    """`weights: float[draws, outputs, P]` and `levels: float[draws, outputs, people]`."""

    weights: np.ndarray
    levels: np.ndarray


def _one_output(
    x: np.ndarray,
    y: np.ndarray,
    people: sparse.csr_array,
    wide: np.ndarray,
    count: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """The levels are integrated out when the weights are drawn, or the two would hardly move."""
    sizes, sums, totals = people.sum(1), people @ x, people @ y
    gram, moments, square, shrunk = x.T @ x, x.T @ y, y @ y, int((~wide).sum())
    noise, between, overall, local = 1.0, 0.1 * (sizes.max() > 1), 0.01, np.ones(len(wide))

    def inverse_gamma(shape: float, scale: np.ndarray | float) -> np.ndarray:
        return np.clip(scale / rng.gamma(shape, size=np.shape(scale)), _LEAST, 1 / _LEAST)

    kept = []
    for _ in range(_BURN_IN + _THINNING * count):
        pull, prior = between / (1 + sizes * between), np.where(wide, _WIDE, overall * local)
        precision = gram - (sums.T * pull) @ sums + np.diag(1 / prior + _LEAST * np.diag(gram))
        root = linalg.cholesky(precision, lower=True, check_finite=False)
        half = linalg.solve_triangular(
            root, moments - sums.T @ (pull * totals), lower=True, check_finite=False
        )
        weights = linalg.solve_triangular(
            root.T, half + rng.normal(0, noise**0.5, len(half)), check_finite=False
        )
        left = totals - sums @ weights
        levels = rng.normal(pull * left, np.sqrt(pull * noise))
        errors = (
            square - 2 * weights @ moments + weights @ gram @ weights - 2 * levels @ left + sizes @ levels**2
        )
        spent = weights**2 @ (1 / prior) + (levels @ levels / between if between else 0)
        noise = float(
            inverse_gamma(
                (len(y) + len(wide) + len(sizes) * bool(between)) / 2, max(errors + spent, _LEAST) / 2
            )
        )
        if between:
            between = float(
                inverse_gamma(
                    (len(sizes) + 1) / 2,
                    levels @ levels / noise / 2 + inverse_gamma(1, 1 + 1 / between) ** -1,
                )
            )
        local = inverse_gamma(1, inverse_gamma(1, 1 + 1 / local) ** -1 + weights**2 / (2 * overall * noise))
        scale = inverse_gamma(1, 1 + 1 / overall) ** -1 + (weights**2 / local)[~wide].sum() / (2 * noise)
        overall = float(inverse_gamma((shrunk + 1) / 2, scale))
        kept.append((weights, levels))
    weights, levels = zip(*kept[_BURN_IN::_THINNING], strict=True)
    return np.array(weights), np.array(levels)


def draw(
    x: np.ndarray,
    y: np.ndarray,
    known: np.ndarray,
    person: np.ndarray,
    wide: np.ndarray,
    count: int,
    rng: np.random.Generator,
) -> Draws:
    """From `x: float[N, P]`, whose first column is 1, and the `y: float[N, outputs]` that are `known`.

    The weights that are `wide: bool[outputs, P]` are not shrunk.
    """
    found = Draws(np.zeros((count, y.shape[1], x.shape[1])), np.zeros((count, y.shape[1], person.max() + 1)))
    for j, rows in enumerate(map(np.flatnonzero, known.T)):
        centre, unit = (y[rows, j].mean(), y[rows, j].std()) if len(rows) else (0, 0)
        if unit:
            entries = np.ones(len(rows)), (person[rows], np.arange(len(rows)))
            people = sparse.csr_array(entries, shape=(person.max() + 1, len(rows)))
            weights, levels = _one_output(x[rows], (y[rows, j] - centre) / unit, people, wide[j], count, rng)
            found.weights[:, j], found.levels[:, j] = unit * weights, unit * levels
        found.weights[:, j, 0] += centre
    return found
