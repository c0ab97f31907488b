"""Raising a learner's bound on rewards or returns, once the rewards that it is told clearly pass it.

A sweep tries its environment first, and refuses such a bound. A live run finds out late, and must go on.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from csrl_jax.learners.deep.rainbow import Rainbow
from csrl_jax.loop.bounds import OUTSIDE, STANDARD_ERRORS, has_default_atoms, has_max_reward

_WIDTHS = ("noise", "beta", "weight_norm")
"""The planners' settings that are in the reward's units."""
_LARGEST = 1e15


def applies(learner: Any) -> bool:
    return has_max_reward(learner) or has_default_atoms(learner)


def _last(notes: Sequence[str | None]) -> str | None:
    return next(filter(None, reversed(notes)), None)


@dataclass
class Ceiling:
    """What the rewards so far say about the bound of the user's `learner`. Its fields are JSON data.

    Attributes:
        top: the bound in force, once it has been raised.
        moves: for a planner, by state or step and by action: the rewards' count, sum and sum of squares.
        episodes, outside: for Rainbow, the episodes since the bound was set, and those that passed it.
    """

    top: float | None = None
    moves: dict[str, list[float]] = field(default_factory=dict)
    episodes: int = 0
    outside: int = 0

    def add_moves(
        self, learner: Any, obs: Any, steps: Sequence[int], actions: Sequence[int], rewards: Sequence[float]
    ) -> str | None:
        """Take in a planner's decisions and their shaped rewards. If that raises the bound, say so."""
        numbered = learner.traits.states and getattr(obs, "ndim", 0) == 1 and obs.dtype.kind in "iu"
        moves = zip(obs.tolist() if numbered else steps, actions, rewards, strict=True)
        return _last([self._add_move(learner, f"{at} {action}", reward) for at, action, reward in moves])

    def add_returns(self, learner: Any, returns: np.ndarray, lengths: np.ndarray) -> str | None:
        """The same for Rainbow's finished episodes."""
        # A return is G_0 + (1 - gamma) (G_1 + G_2 + ...), so some discounted return G is this large.
        reached = np.abs(returns) / (1 + (1 - float(learner.gamma)) * (lengths - 1))
        return _last([self._add_return(each) for each in reached.tolist()])

    def _add_move(self, learner: Any, move: str, reward: float) -> str | None:
        count, total, squares = self.moves.get(move, (0, 0.0, 0.0))
        count, total, squares = self.moves[move] = [count + 1, total + reward, squares + reward**2]
        mean, bound = total / count, float(learner.max_reward) if self.top is None else self.top
        # The floor on the spread keeps a run of equal, lucky rewards from looking certain.
        spread = math.sqrt(max(squares / count - mean**2, mean**2 / 4))
        # A bound that was raised is a guess, and is kept at twice the highest mean.
        least = mean - STANDARD_ERRORS * spread / math.sqrt(count)
        if least <= (bound if self.top is None else bound / 2) or bound >= _LARGEST:
            return None
        self.top = min(mean + abs(mean), _LARGEST)
        return (
            f"An action's mean reward is {mean:.3g}, so learner.max_reward was raised from {bound:.3g} to "
            f"{self.top:.3g}, and its exploration with it. It learns sooner if you give the true bound."
        )

    def _add_return(self, reached: float) -> str | None:
        bound = self.top or Rainbow.value_range[1]
        passes = reached > 1.001 * bound
        self.episodes, self.outside = self.episodes + 1, self.outside + passes
        if not passes or self.outside < max(3, OUTSIDE * self.episodes) or bound >= _LARGEST:
            return None
        self.top, self.episodes, self.outside = min(2 * reached, _LARGEST), 0, 0
        return (
            f"Discounted returns reach a size of {reached:.3g}, so learner.value_range was widened to "
            f"({-self.top:.3g}, {self.top:.3g}). It learns sooner if you give the true range."
        )

    def raised(self, learner: Any) -> Any:
        """The user's `learner` under the bound in force."""
        if self.top is None:
            return learner
        if isinstance(learner, Rainbow):
            return learner.replace(value_range=(-self.top, self.top))  # type: ignore[attr-defined]
        # A width grows with the bound, but not past it: the user may have given it in the right units.
        growth = self.top / learner.max_reward if learner.max_reward > 0 else 1.0
        widths = {name: getattr(learner, name) for name in _WIDTHS if hasattr(learner, name)}
        grown = {name: max(x, min(x * growth, self.top)) for name, x in widths.items()}
        return learner.replace(max_reward=self.top, **grown)
