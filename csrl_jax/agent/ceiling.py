"""Raising a learner's bound on rewards or returns, once the rewards that it is told clearly pass it.

A sweep tries its environment first, and refuses such a bound. A live run finds out late, and must go on.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

import jax

from csrl_jax.agent.steps import Logged
from csrl_jax.learners.deep.rainbow import Rainbow
from csrl_jax.loop.bounds import OUTSIDE, STANDARD_ERRORS, has_default_atoms, has_max_reward

_WIDTHS = ("noise", "beta", "weight_norm")
"""The planners' settings that are in the reward's units."""
_LARGEST = 1e15


class Step(NamedTuple):
    """One decision and its shaped reward. `step` counts from 0 in its episode."""

    obs: Any
    step: int
    action: int
    reward: float
    last: bool


def steps_of(logged: Logged) -> Iterator[Step]:
    for row, (reward, _, last) in enumerate(logged.result.signals.tolist()):
        obs = jax.tree.map(itemgetter(row), logged.observation.obs)
        yield Step(obs, int(logged.step[row]), int(logged.action[row]), reward, bool(last))


def applies(learner: Any) -> bool:
    return has_max_reward(learner) or has_default_atoms(learner)


@dataclass
class Ceiling:
    """What the rewards so far say about the bound of the user's `learner`. Its fields are JSON data.

    Attributes:
        top: the bound in force, once it has been raised.
        moves: for a planner, by state or step and by action: the rewards' count, sum and sum of squares.
        total, episodes, outside: for Rainbow, this episode's return so far; and since the bound was set,
            the episodes that have ended, and those of them that passed it.
    """

    top: float | None = None
    moves: dict[str, list[float]] = field(default_factory=dict)
    total: float = 0.0
    episodes: int = 0
    outside: int = 0

    def add(self, learner: Any, taken: Step) -> str | None:
        """Take in one step. If it raises the bound, say so in words."""
        obs, step, action, reward, last = taken
        if isinstance(learner, Rainbow):
            return self._add_to_return(float(learner.gamma), step, reward, last)
        numbered = learner.traits.states and getattr(obs, "shape", None) == () and obs.dtype.kind in "iu"
        move = f"{int(obs) if numbered else step} {action}"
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

    def _add_to_return(self, gamma: float, step: int, reward: float, last: bool) -> str | None:
        self.total = reward + (self.total if step else 0.0)
        if not last:
            return None
        # The return is G_0 + (1 - gamma) (G_1 + G_2 + ...), so some discounted return G is this large.
        reached, bound = abs(self.total) / (1 + (1 - gamma) * step), self.top or Rainbow.value_range[1]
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
