"""The linear MDP of Wang, Zhou and Gu (2021), changed so that rules can help."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from csrl_jax.rules.sets import Restrictions, restrictions
from csrl_jax.tasks import lsvi
from csrl_jax.tasks.task import Preset, Task
from envs_jax import linear_mdp

_STEADY = 8


def _sign_rules(signs: np.ndarray) -> Restrictions:
    """`rightN` fixes an action's first N entries at `signs`, and `wrongN` at their opposites."""
    entries = (np.arange(2 ** len(signs))[:, None] >> np.arange(len(signs))) & 1
    agrees = entries == (signs > 0)
    masks = {f"right{n}": agrees[:, :n].all(1) for n in (4, _STEADY)} | {"wrong4": ~agrees[:, :4].any(1)}
    named = {name: lambda obs, mask=mask: jnp.asarray(mask) for name, mask in masks.items()}
    return restrictions(named, order=[("right4", f"right{_STEADY}")])


def restricted_task(preset: Preset | str = Preset.QUICK) -> Task:
    """CSRL with LSVI-UCB, where 8 of the best action's 11 entries are the same at every step.

    A rule sees only the state. With all entries drawn anew for each step, no rule could be right.
    """
    plain = lsvi.task(preset, lsvi.BASELINE)
    signs = np.array(plain.arguments["env_params"].signs)
    signs[:, :_STEADY] = signs[0, :_STEADY]
    params = plain.arguments["env_params"].replace(signs=signs)
    changes = {
        "env": linear_mdp.HardLinearMDP(params),
        "env_params": params,
        "rules": _sign_rules(signs[0]),
        "learner": lsvi.learner(plain.arguments["env_params"]),
        "methods": None,
        "return_range": (0, params.max_steps_in_episode),
        "policy_value": params.policy_value,
    }
    return replace(plain, name="linear-mdp", arguments={**plain.arguments, **changes})
