"""What screening learns from the training episodes of one fold. `states` and `measurements` each do it."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from scipy import sparse

from csrl_jax.base.columns import Numbers

Matrix: TypeAlias = np.ndarray | sparse.csr_array
LEAST_SUPPORT = 10
"""A policy leaves the most usual action only for one that about this many similar decisions took."""


class Ranking(Protocol):
    def __call__(self, obs: Numbers, xp: ModuleType = np) -> Numbers:
        """`float[..., A]`, highest for the action to take: for NumPy's rows, or for one row in JAX."""


class Effects(NamedTuple):
    """What some rows say of the actions.

    Attributes:
        advantages: `float[P, A]`, how much better than usual each action is.
        scores: `float[P, A]`, the `ranking` at each point.
    """

    advantages: np.ndarray
    scores: np.ndarray
    ranking: Any


class Model(Protocol):
    """Current practice, and features for values.

    Attributes:
        habit: `float[P, A]`, each action's probability under all of current practice.
        support: `float[P, A]`, about how many logged decisions took the action at such a point.
        chance: `float[N]`, the probability of each row's action: the logged one, if there is one.
        features: `float[P, F]`, dense or sparse.
        plain: fewer such features. With one step, they are those that were fitted to nothing.
        confounders: `float[P, C]`, the fitted outcome and practice, if estimated chances vary; or None.
        rounds: of policy iteration.
    """

    habit: np.ndarray
    support: np.ndarray
    chance: np.ndarray
    features: Matrix
    plain: Matrix
    confounders: np.ndarray | None
    rounds: int

    def effects(self, errors: np.ndarray) -> Effects:
        """From `float[N]`, how much better than expected things went after each row's action."""

    def features_for(self, policy: np.ndarray, effects: Effects) -> Matrix:
        """Features for the gain of `policy: int[P]`."""

    @staticmethod
    def pooled(rankings: Sequence[Any], /) -> Ranking:
        """One ranking from those of all folds."""


def supported_first(cautious: Numbers, habit: Numbers, support: Numbers, xp: ModuleType = np) -> Numbers:
    """Scores in the order of `cautious`. Actions with little support come last, in the order of habit."""
    return xp.where(support >= LEAST_SUPPORT, cautious / (1 + abs(cautious)), habit - 3)
