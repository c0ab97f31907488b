"""Policies on a log's observations: a ranking of the actions as a `Policy`, and current practice."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from csrl_jax.base.masks import masked_argmax
from csrl_jax.logs.log import Log
from csrl_jax.rules.rule import View
from csrl_jax.rules.sets import Restrictions
from csrl_jax.screening.models import Ranking
from csrl_jax.screening.states import Table, are_shared


@dataclass(frozen=True)
class _Ranked:
    """The part of a learner that a `Policy` calls."""

    ranking: Ranking

    def at_step(self, state: tuple[()], step: Array) -> tuple[()]:
        return state

    def greedy(self, state: tuple[()], obs: Array, allowed: Array) -> Array:
        return masked_argmax(self.ranking(jnp.asarray(obs), jnp), allowed)


def policy_fields(log: Log, ranking: Ranking, rules: Restrictions) -> dict[str, Any]:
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


def imitation(log: Log, ranking: Any) -> Ranking:
    """Current practice as a ranking of the actions by their weights. Any of the log's serves."""
    if not log.states:
        return ranking.support
    states, place = np.unique(log.obs, return_inverse=True)
    counts = np.zeros((len(states), len(log.actions)), np.float32)
    np.add.at(counts, (place, log.action), 1)
    shared = are_shared(place, log.episode, len(states))
    counts = np.vstack([counts[shared], counts.sum(0)])
    return Table(states[shared], counts / counts.sum(1, keepdims=True))
