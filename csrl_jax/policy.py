"""A learned greedy policy, with its restriction and scaling."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
from jax import Array

from csrl_jax.learners.protocol import Learner, at_step
from csrl_jax.restriction_sets import Restrictions
from csrl_jax.rules import View


@dataclass(frozen=True, eq=False)
class Policy:
    """Call it with a raw observation, and `state` or `info` if its rules read them.

    A policy that depends on the step of the episode, as LSVI's does, also needs `step`, from 0.

    Attributes:
        restrictions: a set of one, with the hard mask.
        example: the shapes and types of what its rules read.
    """

    learner: Learner
    learner_state: Any
    restrictions: Restrictions
    num_actions: int
    scale_observation: Callable[[Any], Any] | None
    example: View

    @property
    def restriction(self) -> str:
        """The name of the restriction that it obeys."""
        return self.restrictions.names[0]

    @cached_property
    def _decide(self) -> Callable[[View, Any], Array]:
        def decide(view: View, step: Any) -> Array:
            seen = view.obs if self.scale_observation is None else self.scale_observation(view.obs)
            allowed = self.restrictions.allowed(view, self.num_actions)[0][0]
            return self.learner.greedy(at_step(self.learner, self.learner_state, step), seen, allowed)

        return jax.jit(decide)

    def __call__(self, obs: Any, *, state: Any = None, info: Any = None, step: Any = None) -> Array:
        return self._decide(View(obs, state, info), step)
