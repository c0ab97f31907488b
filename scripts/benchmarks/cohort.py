"""A cohort's decisions in batches of 1,000, with 10,000 episodes open, beside an agent's single steps."""

import tempfile
import time
from pathlib import Path
from typing import Any

from scripts.benchmarks import apart
from scripts.benchmarks.figures import Figures

OPEN, BATCH, _ROUNDS = 10_000, 1000, 6


def _problem() -> tuple[Any, ...]:
    import jax.numpy as jnp
    import numpy as np

    import csrl_jax as csrl

    rules = csrl.restrictions(
        follow=lambda obs: jnp.array([obs[2] + obs[3] < 0.3, obs[2] + obs[3] > -0.3]),
        oppose=lambda obs: jnp.array([obs[2] > 0, obs[2] <= 0]),
    )
    return csrl, rules, np.random.default_rng(0).normal(size=(BATCH, 4)).astype(np.float32)


def one_at_a_time() -> dict[str, float]:
    csrl, rules, observations = _problem()
    agent, seconds = csrl.Agent(observations[0], 2, rules, method="csrl"), [0.0, 0.0]
    for warm in (False, True, True):
        for i in range(BATCH):
            started = time.perf_counter()
            agent.act(observations[i - 1])
            acted = time.perf_counter()
            agent.observe(observations[i], 1.0, i % 100 == 99)
            seconds = [
                seconds[0] + warm * (acted - started),
                seconds[1] + warm * (time.perf_counter() - acted),
            ]
    return {"act_microseconds": 5e5 * seconds[0] / BATCH, "observe_microseconds": 5e5 * seconds[1] / BATCH}


def in_batches(journal: bool) -> dict[str, float]:
    """`act` includes the updates that the outcomes before it call for."""
    csrl, rules, observations = _problem()
    acting, observing = [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        csrl.Cohort(
            observations[0], 2, rules, journal=Path(folder) / "journal" if journal else None
        ) as cohort,
    ):
        for first in list(range(0, OPEN, BATCH)) * _ROUNDS:
            names, started = list(range(first, first + BATCH)), time.perf_counter()
            cohort.act(observations, episode=names)
            acting.append(time.perf_counter() - started)
            cohort.observe(observations, observations[:, 0], episode=names)
            observing.append(time.perf_counter() - started - acting[-1])
        return {
            "act_microseconds": 1e6 * sum(acting[1:]) / (len(acting) - 1) / BATCH,
            "observe_microseconds": 1e6 * sum(observing[1:]) / (len(observing) - 1) / BATCH,
            "open_episodes": len(cohort.open_episodes),
        }


def measure(figures: Figures) -> None:
    core = apart.cores()[:1]
    figures.add("Agent", apart.run_one("cohort:one_at_a_time", {}, core))
    for label, journal in (("Cohort", False), ("Cohort with a journal", True)):
        figures.add(label, apart.run_one("cohort:in_batches", {"journal": journal}, core))
