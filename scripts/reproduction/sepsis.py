"""ICU-Sepsis, with rules from the clinicians' habits and from the exact values. It is no medical advice."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from csrl_jax.rules.rule import Rule
from csrl_jax.rules.sets import Restrictions, restrictions
from envs_jax import sepsis

_SWEEPS = 200
"""Of value iteration. Hardly any stay lasts this many steps."""


def _best(scores: np.ndarray, count: int) -> Rule:
    table = np.argsort(np.argsort(-scores, axis=1, stable=True), axis=1) < count
    return Rule(lambda view: jnp.asarray(table)[view.obs])


def problem() -> tuple[Any, Any, Restrictions, Restrictions]:
    """The environment, its parameters, good rules and bad ones. Each rule allows three treatments."""
    env, params = sepsis.make()
    q = params.rewards
    for _ in range(_SWEEPS):
        q = params.rewards + params.transitions @ (q.max(1) * ~params.terminal)
    usual = sepsis.clinicians()
    good = restrictions(best=_best(q, 3), usual_best=_best(np.where(usual >= 0.05, q, q - 1), 3), order=[])
    bad = restrictions(
        worst=_best(-q, 3), usual_worst=_best(np.where(usual >= 0.05, -q, -q - 1), 3), order=[]
    )
    return env, params, good, bad
