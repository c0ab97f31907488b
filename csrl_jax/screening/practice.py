"""A model of how current practice chooses among actions, for observations that are measurements."""

from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

_MOST_ROWS, _MOST_ITERATIONS = 30_000, 60
_PRIOR_SCALE = 10.0
"""The prior standard deviation of a logit."""


class Habit(NamedTuple):
    """Multinomial logistic regression, mixed with a share of choices that ignore the observation.

    Without that share, a sharp rule with occasional lapses would be fitted as a blurred one.

    Attributes:
        weights: `float[M, A]`.
        lapses: `float[A]`, each action's odds of being taken regardless.
    """

    weights: np.ndarray
    lapses: np.ndarray

    def probabilities(self, features: Any, xp: Any = np) -> Any:
        """`float[..., M] -> float[..., A]`, with NumPy or with `jax.numpy` as `xp`."""
        logits = features @ self.weights
        odds = xp.exp(logits - logits.max(-1, keepdims=True))
        return (odds / odds.sum(-1, keepdims=True) + self.lapses) / (1 + self.lapses.sum())


def fit_habit(
    features: np.ndarray, action: np.ndarray, spread: np.ndarray, num_actions: int, rng: np.random.Generator
) -> Habit:
    """The most probable model. `features: float32[N, M]` are white, and `spread` is their prior variance."""
    rows = rng.permutation(len(action))[:_MOST_ROWS]
    x, taken = np.ascontiguousarray(features[rows].T), np.arange(num_actions)[:, None] == action[rows]
    penalty = 1 / (_PRIOR_SCALE**2 * spread * len(rows))
    scale = 1 / np.sqrt(0.05 + penalty)  # evens out the curvature

    def unpack(flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return flat[num_actions:].reshape(num_actions, -1) * scale, np.exp(5 * flat[:num_actions])

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights, lapses = unpack(flat)
        logits = weights.astype(np.float32) @ x
        soft = np.exp(np.maximum(logits - logits.max(0), -40))
        soft /= soft.sum(0)
        own = (soft * taken).sum(0)
        odds = own + lapses[action[rows]]
        by_weights = ((soft - taken) * (own / odds).astype(np.float32)) @ x.T / len(rows) + penalty * weights
        by_lapses = 1 / (1 + lapses.sum()) - np.bincount(action[rows], 1 / odds, num_actions) / len(rows)
        value = np.log1p(lapses.sum()) - np.log(odds).mean() + (penalty * weights**2).sum() / 2
        return value, np.append(5 * lapses * by_lapses, by_weights * scale)

    start = np.append(np.log(0.1 * taken.mean(1) + 1e-6) / 5, np.zeros(num_actions * len(x)))
    bounds = [(-4, 0)] * num_actions + [(None, None)] * (len(start) - num_actions)
    options = {"maxiter": _MOST_ITERATIONS, "ftol": 1e-6}
    found = optimize.minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    weights, lapses = unpack(found.x)
    return Habit(weights.T.astype(np.float32), lapses.astype(np.float32))
