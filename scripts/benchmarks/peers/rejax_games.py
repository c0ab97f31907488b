"""A gymnax environment as rejax expects it."""

import functools
import operator
from typing import Any

import gymnax


class FiveValues:
    """rejax needs one flag for an episode's end, where gymnax 1.0 and later give two."""

    def __init__(self, name: str):
        self._env, self.default_params = gymnax.make(name)
        self.reset, self.action_space = self._env.reset, self._env.action_space
        self.observation_space = self._env.observation_space

    def step(self, *arguments: Any) -> tuple[Any, ...]:
        obs, state, reward, *ends, info = self._env.step(*arguments)
        return obs, state, reward, functools.reduce(operator.or_, ends), info
