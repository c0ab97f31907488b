"""A ranking of the actions as a `Policy` on a log's observations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from csrl_jax.base.masks import masked_argmax
from csrl_jax.logs.log import Log
from csrl_jax.rules.rule import View
from csrl_jax.rules.sets import Restrictions


@dataclass(frozen=True)
class _Ranked:
    """The part of a learner that a `Policy` calls."""

    ranking: Callable[[Any, Any], Array]

    def at_step(self, state: Any, step: Any) -> Any:
        return state

    def greedy(self, state: Any, obs: Any, allowed: Array) -> Array:
        return masked_argmax(self.ranking(jnp.asarray(obs), jnp), allowed)


def policy_fields(log: Log, ranking: Callable[[Any, Any], Array], rules: Restrictions) -> dict[str, Any]:
    """The arguments of a policy that takes the allowed action with the highest `ranking(obs, jax.numpy)`."""
    return {
        "learner": _Ranked(ranking),
        "learner_state": (),
        "restrictions": rules,
        "num_actions": len(log.actions),
        "scale_observation": None,
        "example": View(jax.ShapeDtypeStruct(log.obs.shape[1:], log.obs.dtype)),
        "columns": log.columns,
        "labels": log.actions,
    }
