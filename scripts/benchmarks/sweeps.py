"""The CPU time of whole sweeps of one seed, once they are compiled."""

import time
from typing import Any

from scripts.benchmarks import apart
from scripts.benchmarks.figures import Figures


def _timed(episodes: int, **arguments: Any) -> dict[str, float]:
    """The first sweep compiles. A sweep of one episode then shows what is not training."""
    import csrl_jax as csrl

    seconds = []
    for length in (1, 1, episodes):
        started = time.process_time()
        result = csrl.sweep(**arguments, episodes=length, seeds=1, progress=False)
        seconds.append(time.process_time() - started)
    training = seconds[2] - seconds[1]
    return {
        "episodes": episodes,
        "cpu_seconds": training,
        "microseconds_per_step": 1e6 * training / float(result.data["length"].sum()),
    }


def education(shared: bool) -> dict[str, float]:
    """All 14 restrictions, under `auto` or with a network each of its widths and update rate."""
    import csrl_jax as csrl
    from csrl_jax.tasks import education
    from csrl_jax.tasks.task import Preset

    given, auto = education.task(Preset.QUICK).arguments, csrl.AutoDQN(gamma=0.6)
    same = {name: getattr(auto, name) for name in ("hidden", "batch_size", "train_every", "updates")}
    learner = auto if shared else given["learner"].replace(**same)
    method = csrl.Method(learner=learner, selector=csrl.Randomised(), eliminate=False)
    return _timed(200, **{name: given[name] for name in ("env", "env_params", "rules")}, methods={"": method})


def sepsis() -> dict[str, float]:
    import csrl_jax as csrl
    import envs_jax

    env, params = envs_jax.make("ICU-Sepsis-v0")
    learner = csrl.UCRL(716, reward_width=0.1, move_width=0.1, least_growth=1.02)
    return _timed(5000, env=env, env_params=params, learner=learner)


def heads(figures: Figures) -> None:
    for label, shared in (("auto", True), ("14 networks", False)):
        figures.add(label, apart.run_one("sweeps:education", {"shared": shared}, apart.cores()[:1]))
    seconds = figures["cpu_seconds"]
    figures.add("auto", {"over_14_networks": seconds["auto"] / seconds["14 networks"]})


def large_table(figures: Figures) -> None:
    figures.add("UCRL on ICU-Sepsis", apart.run_one("sweeps:sepsis", {}, apart.cores()[:1]))
