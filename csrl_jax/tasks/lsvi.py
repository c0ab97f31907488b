"""The experiment of Wang, Zhou and Gu (2021): LSVI-UCB and its two variants on a hard linear MDP."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from csrl_jax.base.errors import check_choice
from csrl_jax.learners.lsvi.learner import LSVI
from csrl_jax.loop.methods import Method
from csrl_jax.rules.sets import Restrictions, restrictions
from csrl_jax.switching import SwitchEveryEpisode, SwitchInBatches, Switching, SwitchRarely
from csrl_jax.tasks.task import Preset, Task
from envs_jax import linear_mdp

__all__ = ["BASELINE", "BETA", "optimal_value", "restricted_task", "switching_rules", "task"]

BASELINE = "every"
"""The part that holds plain LSVI-UCB."""
BETA = 1.0
"""The best for plain LSVI-UCB on seeds 1000 to 1003. Every variant uses it too."""

_STEADY = 8
_SIZES = {Preset.SMOKE: (2, 100), Preset.QUICK: (50, 2500), Preset.PAPER: (50, 2500)}


def optimal_value() -> float:
    """The best policy's expected return, from which regret is measured."""
    return float(linear_mdp.make()[1].optimal_value())


def switching_rules(episodes: int) -> dict[str, dict[str, Switching]]:
    """The 11 settings by name, in three parts that each share one compiled program."""
    return {
        BASELINE: {"LSVI-UCB": SwitchEveryEpisode()},
        "batch": {f"B = {batches}": SwitchInBatches(batches, episodes) for batches in (10, 20, 30, 40, 50)},
        "rare": {f"eta = {eta}": SwitchRarely(eta) for eta in (2, 4, 8, 16, 32)},
    }


def _learner(params: Any) -> LSVI:
    return LSVI(params.max_steps_in_episode, params.features, states=2, beta=BETA)


def task(preset: Preset | str = Preset.QUICK, part: str | None = None) -> Task:
    """All settings, or one part of them, with each episode's exact policy value."""
    preset = Preset(preset)
    env, params = linear_mdp.make()
    seeds, episodes = _SIZES[preset]
    parts = switching_rules(episodes)
    if part is not None:
        check_choice("part", part, parts)
        parts = {part: parts[part]}
    methods = {
        name: Method(learner=replace(_learner(params), switching=rule))
        for rules in parts.values()
        for name, rule in rules.items()
    }
    arguments = {
        "env": env,
        "env_params": params,
        "methods": methods,
        "policy_value": params.policy_value,
        "episodes": episodes,
        "seeds": seeds,
    }
    return Task("lsvi" if part is None else f"lsvi-{part}", preset, window=1, arguments=arguments)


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
    plain = task(preset, BASELINE)
    signs = np.array(plain.arguments["env_params"].signs)
    signs[:, :_STEADY] = signs[0, :_STEADY]
    params = plain.arguments["env_params"].replace(signs=signs)
    changes = {
        "env": linear_mdp.HardLinearMDP(params),
        "env_params": params,
        "rules": _sign_rules(signs[0]),
        "learner": _learner(plain.arguments["env_params"]),
        "methods": None,
        "return_range": (0, params.max_steps_in_episode),
        "policy_value": params.policy_value,
    }
    return replace(plain, name="linear-mdp", arguments={**plain.arguments, **changes})
