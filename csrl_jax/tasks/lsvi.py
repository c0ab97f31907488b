"""The experiment of Wang, Zhou and Gu (2021): LSVI-UCB and its two variants on a hard linear MDP."""

from dataclasses import replace

from csrl_jax.errors import check_choice
from csrl_jax.learners.lsvi import LSVI
from csrl_jax.runner.methods import Method
from csrl_jax.switching import SwitchEveryEpisode, SwitchInBatches, Switching, SwitchRarely
from csrl_jax.tasks.task import Preset, Task
from envs_jax import linear_mdp

__all__ = ["BASELINE", "BETA", "optimal_value", "switching_rules", "task"]

BASELINE = "every"
"""The part that holds plain LSVI-UCB."""
BETA = 1.0
"""The best for plain LSVI-UCB on seeds 1000 to 1003. Every variant uses it too."""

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


def task(preset: Preset | str = Preset.QUICK, part: str | None = None) -> Task:
    """All settings, or one part of them, with each episode's exact policy value."""
    preset = Preset(preset)
    env, params = linear_mdp.make()
    (seeds, episodes), horizon = _SIZES[preset], params.max_steps_in_episode
    parts = switching_rules(episodes)
    if part is not None:
        check_choice("part", part, parts)
        parts = {part: parts[part]}
    learner = LSVI(horizon, params.features, states=2, beta=BETA)
    methods = {
        name: Method(learner=replace(learner, switching=rule))
        for rules in parts.values()
        for name, rule in rules.items()
    }
    arguments = {
        "env": env,
        "env_params": params,
        "learner": learner,
        "methods": methods,
        "return_range": (0, horizon),
        "policy_value": params.policy_value,
        "episodes": episodes,
        "seeds": seeds,
    }
    return Task("lsvi" if part is None else f"lsvi-{part}", preset, window=1, arguments=arguments)
