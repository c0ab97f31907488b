"""What a planner's tables can hold. `sweep` checks this once; an agent finds out as it goes."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnax.environments import spaces

from csrl_jax.base.errors import InputError


class Limits:
    """Refuses the states, steps and episodes that a learner has no room for."""

    def __init__(self, learner: Any, observations: Any, num_actions: int, scaled: bool):
        self._learner, self._horizon = learner, learner.traits.horizon
        numbered = getattr(observations, "shape", None) == () and hasattr(observations, "n")
        start, size = (int(getattr(observations, "start", 0)), int(observations.n)) if numbered else (0, None)
        tables = None if scaled else learner.traits.states  # the user's scaling may renumber the states
        self.first_state = start if tables == size else 0
        """The observation that a planner's tables hold in their first row."""
        self._states = range(start, start + size) if size else tables and range(tables)
        if size and start and tables and not 0 <= start - self.first_state <= tables - size:
            raise InputError(
                f"The learner has room for {tables} states, but the observations are {observations}."
            )
        space = spaces.Discrete((start and learner.traits.states) or size) if size else observations
        self._env = SimpleNamespace(
            observation_space=lambda _: space, action_space=lambda _: spaces.Discrete(num_actions)
        )
        self._params = SimpleNamespace(max_steps_in_episode=self._horizon, horizon=self._horizon)
        self.check(episodes=1, step=0)

    def check(self, *, episodes: int, step: int) -> None:
        """`step` counts from 0 within an episode, and `episodes` includes that episode."""
        if self._horizon is not None and step >= self._horizon:
            raise InputError(f"learner.horizon is {self._horizon}, so an episode must end by then.")
        if step == 0:
            self._learner.check_task(self._env, self._params, episodes)

    def check_masks(self, given: bool) -> None:
        """A planner over numbered states needs the masks of states that it is not visiting."""
        if given and self._learner.traits.plans and self._learner.traits.states:
            raise InputError(
                "This learner plans over all states, so a mask cannot be passed step by step. "
                "Give restrictions(hard=...) a function of the observation."
            )

    def outside(self, obs: Any) -> Any:
        """Whether one observation, or each of many, is a number that stands for no state."""
        if self._states and isinstance(obs, np.ndarray) and obs.dtype.kind in "iu":
            return ((obs < self._states[0]) | (obs > self._states[-1])).any(tuple(range(1, obs.ndim)))
        return np.False_

    def check_states(self, obs: Any, terminated: Any = False) -> None:
        """An observation at which the task has `terminated` is never looked up."""
        if self._states and np.any(self.outside(obs) & ~np.asarray(terminated)):
            raise InputError(
                f"The observation lies outside its space, from {self._states[0]} to {self._states[-1]}."
            )
