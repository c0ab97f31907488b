"""The experiment of Wang, Zhou and Gu (2021): LSVI-UCB and its two variants on a hard linear MDP."""

from dataclasses import replace

from csrl_jax.base.errors import check_choice
from csrl_jax.learners.lsvi.learner import LSVI
from csrl_jax.loop.methods import Method
from csrl_jax.switching import SwitchEveryEpisode, SwitchInBatches, Switching, SwitchRarely
from csrl_jax.tasks.task import Preset, Task
from envs_jax import linear_mdp

BASELINE = "every"
"""The part that holds plain LSVI-UCB."""
BETA = 1.0
"""The best for plain LSVI-UCB on seeds 1000 to 1003. Every variant uses it too."""

_SIZES = {Preset.SMOKE: (2, 100), Preset.QUICK: (50, 2500), Preset.PAPER: (50, 2500)}


def switching_rules(episodes: int) -> dict[str, dict[str, Switching]]:
    """The 11 settings by name, in three parts that each share one compiled program."""
    return {
        BASELINE: {"LSVI-UCB": SwitchEveryEpisode()},
        "batch": {f"B = {batches}": SwitchInBatches(batches, episodes) for batches in (10, 20, 30, 40, 50)},
        "rare": {f"eta = {eta}": SwitchRarely(eta) for eta in (2, 4, 8, 16, 32)},
    }


def learner(params: linear_mdp.LinearMDPParams) -> LSVI:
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
        name: Method(learner=replace(learner(params), switching=rule))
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
