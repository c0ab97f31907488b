"""Two tasks whose effects are smaller than their noise, and Deep Sea, with rules."""

from typing import Any

import gymnax
import jax.numpy as jnp
import numpy as np

from csrl_jax.rules.rule import Rule, top_actions
from csrl_jax.rules.sets import Restrictions, restrictions
from envs_jax import messages

SEA_SIZE = 14


def _sensible(task: str, obs: Any) -> Any:
    action = jnp.where(obs[2] > 0.7, 2, obs[1] > {"offers": 0.0, "nudges": 0.3}[task])
    return jnp.arange(3) == action


def problem(task: str) -> tuple[Any, Any, Restrictions, Restrictions]:
    """The environment, its parameters, a good rule, and one that allows just what that forbids."""
    good = restrictions(sensible=top_actions(lambda obs: 1.0 * _sensible(task, obs)))
    return *messages.make(task), good, restrictions(contrary=lambda obs: ~_sensible(task, obs))


def useless() -> Restrictions:
    """Eight rules that split the actions by a threshold on a measurement that affects nothing."""

    def split(i: int) -> Any:
        alone, threshold = np.arange(3) == i % 3, 0.3 if i < 4 else -0.3
        return lambda obs: (obs[4 + i % 4] > threshold) == alone

    return restrictions({f"useless-{i}": split(i) for i in range(8)}, order=[])


def deep_sea() -> tuple[Any, Any, Restrictions, Restrictions]:
    """Deep Sea (Osband et al., 2020). In its upper half, one rule goes right and the other left."""
    env, params = gymnax.make("DeepSea-bsuite", size=SEA_SIZE)
    right = np.asarray(env.action_mapping)[..., None] == np.arange(2)
    lower = (np.arange(SEA_SIZE) >= SEA_SIZE // 2)[:, None, None]

    def rule(table: np.ndarray) -> Rule:
        return Rule(lambda view: ~((view.obs[..., None] > 0) & ~(table | lower)).any((0, 1)))

    return env, params, restrictions(right=rule(right)), restrictions(left=rule(~right))
