"""Measure a cohort on simulated people. docs/results/cohort.md has the method and the latest figures."""

import contextlib
import multiprocessing
import random
import shutil
import sqlite3
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import typer

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import csrl_jax as csrl
from csrl_jax import exact
from csrl_jax.results import statistics
from envs_jax import sepsis, tabular
from scripts import flags
from scripts.flags import run_script
from scripts.reproduction import intervals
from scripts.screening_studies import problems
from scripts.study_checks import warm


def serve(
    cohort: csrl.Cohort, problem: problems.Finite, episodes: int, size: int, rng: np.random.Generator
) -> None:
    """Play `episodes` episodes, `size` at a time. Whoever finishes is replaced at once."""
    names, states, started = np.zeros(0, int), np.zeros(0, int), 0
    while len(names) or started < episodes:
        count = min(size - len(names), episodes - started)
        names, started = np.append(names, started + np.arange(count)), started + count
        states = np.append(states, rng.choice(len(problem.start), count, p=problem.start))
        actions = cohort.act(states, episode=names)
        after = (problem.moves[states, actions].cumsum(1)[:, :-1] < rng.random((len(names), 1))).sum(1)
        ended = after >= len(problem.policy)
        rewards = problem.rewards[states, actions, after] + problem.noise * rng.normal(size=len(names))
        cohort.observe(None, rewards, ended, episode=names)
        names, states = names[~ended], after[~ended]


def _mean(values: Any) -> str:
    return "{:.3f} [{:.3f}, {:.3f}]".format(*statistics.trimmed_interval(np.asarray(values), 0.0))


def under_a_budget(seeds: int) -> None:
    """A cohort of 200 beside one episode at a time, over 5,000 episodes and 5 uniform deployments."""
    problem, budget, together = problems.ward(), csrl.Budget(5, 5000, "uniform"), []
    moves, rewards = (np.concatenate([x, x[:1]]) for x in (problem.moves, problem.rewards))
    env, params = tabular.make(
        moves, rewards, start=np.append(problem.start, 0), terminal=[12], noise=problem.noise
    )
    given: dict[str, Any] = {"gamma": 1.0, "budget": budget}
    alone = csrl.sweep(
        env, problem.rules, methods=["auto"], episodes=5000, seeds=seeds, progress=False, **given
    )
    for seed in range(seeds):
        cohort = csrl.Cohort(env.observation_space(), problem.actions, problem.rules, seed=seed, **given)
        serve(cohort, problem, 5000, 200, np.random.default_rng(seed))
        together.append(cohort.result().curves().values[0, 0])
    print(f"The optimum is {exact.optimal_values(params, problem.rules)['U']:.3f}.")
    for label, part in (("Whole run", slice(None)), ("Last deployment", slice(-800, None))):
        a, b = (np.asarray(x)[:, part].mean(1) for x in (together, alone.curves().values[0]))
        lead = "{:.3f} [{:.3f}, {:.3f}]".format(*intervals.difference_interval(a, b))
        print(f"{label}: cohort {_mean(a)}, one at a time {_mean(b)}, difference {lead}", flush=True)


def daily_study(seed: int, days: int = 90, people: int = 200) -> tuple[csrl.Cohort, np.ndarray]:
    """All start on one day, with no rules, in episodes of 90 days. Gives each day's mean regret per decision.

    A message adds 0.5 x1 to the outcome, a call adds 0.8 x2 - 0.2, and the noise's standard deviation is 1.
    The four measurements are standard normal, and keep 0.8 of themselves each day.
    """
    rng, names, regrets = np.random.default_rng(seed), list(range(people)), []
    cohort = csrl.Cohort(np.zeros(4), ["nothing", "message", "call"], gamma=0.5, seed=seed)
    x = rng.normal(size=(people, 4))
    for day in range(days):
        effects = np.stack([np.zeros(people), 0.5 * x[:, 1], 0.8 * x[:, 2] - 0.2], axis=1)
        earned = effects[names, cohort.act(x, episode=names)]
        regrets.append((effects.max(1) - earned).mean())
        reward, x = 0.5 * x[:, 3] + earned + rng.normal(size=people), 0.8 * x + 0.6 * rng.normal(size=x.shape)
        cohort.observe(x, reward, truncated=day == 89, episode=names)
    return cohort, np.array(regrets)


def day_by_day(seeds: int) -> None:
    regrets = np.array([daily_study(seed)[1] for seed in range(seeds)])
    for day in (1, 5, 15, 45, 90):
        print(f"Regret per decision on day {day}: {_mean(regrets[:, day - 1])}", flush=True)


def after_a_warm_start(seeds: int) -> None:
    """ICU-Sepsis: the exact value of the cohort's policy before and after 2,000 live episodes."""
    problem = problems.icu_sepsis()
    for logged in (300, 20_000):
        rows: list[Any] = []
        for seed in range(seeds):
            rng = np.random.default_rng([logged, seed])
            log = csrl.read_log(problem.frame(logged, rng), problem.actions, states=716)
            cohort = csrl.Cohort.warm_start(csrl.screen(log, problem.rules), seed=seed)
            before = problem.value(_acting(cohort))
            serve(cohort, problem, 2000, 200, rng)
            rows.append([before, cohort.result().curves().mean(), problem.value(_acting(cohort))])
        for label, values in zip(
            ("At the start", "Mean live return", "At the end"), np.transpose(rows), strict=True
        ):
            print(
                f"{logged:,} logged episodes. {label}: {_mean(values)}, lowest {min(values):.3f}", flush=True
            )


def after_a_pilot(seeds: int) -> None:
    """Nudges: a warm cohort beside a cold one and the screened policy, after weak and good logs."""
    for people, errs in ((40, 1.0), (500, 0.05), (500, 0.0)):
        runs = [warm.study(seed, people, errs, cold=errs == 1) for seed in range(seeds)]
        for name in runs[0]:
            own, ours = ([run[x] for run in runs] for x in (name, "warm"))
            lead = "" if name == "warm" else f", warm leads by {_mean(np.subtract(ours, own))}"
            print(f"{people} logged people, {errs:.0%} at random. {name}: {_mean(own)}{lead}", flush=True)


def sepsis_by_measurements(seeds: int) -> None:
    """The exact value of `auto`'s policy after 5,000 episodes, with the states' measurements and no rules."""
    (env, params), states = sepsis.make(features=True), sepsis.state_features()
    result = csrl.sweep(env, episodes=5000, seeds=seeds, progress=False)
    chosen = (jax.vmap(result.policy(seed=seed).decide)(states)[0] for seed in range(seeds))
    print(_mean([exact.stochastic_value(params, np.eye(env.num_actions)[each]) for each in chosen]))


def _acting(cohort: csrl.Cohort) -> Callable[[np.ndarray], np.ndarray]:
    decide = jax.jit(jax.vmap(cohort.policy().decide))
    return lambda states: np.asarray(decide(states)[0])


def _serve_until_killed(journal: Path, acknowledge: Any) -> None:
    """Eight people at a time, in episodes of three steps. What a call returned is then acknowledged.

    It also reads its own journal, as a log and as a plain file.
    """
    learner = csrl.AutoDQN(hidden=(8,), replay_size=1000, warmup=8)
    sys.modules[csrl.Cohort.__module__]._CHECKPOINT_SECONDS = 0.02  # type: ignore[attr-defined]
    cohort = csrl.Cohort(np.zeros(1), 3, learner=learner, journal=journal)
    first = cohort.episodes
    while True:  # after a restart, it first repeats the calls of the episodes that were open
        names = list(range(first, first := first + 8))
        for step in range(3):
            actions = cohort.act(np.full((8, 1), step), episode=names, step=step)
            acknowledge.send(
                {("decisions", name, step, int(a)) for name, a in zip(names, actions, strict=True)}
            )
            cohort.observe(None, actions, step == 2, episode=names, step=step)
            acknowledge.send(
                {("outcomes", name, step, int(a)) for name, a in zip(names, actions, strict=True)}
            )
        csrl.read_log(journal, 3)
        journal.read_bytes()


def _records(journal: Path) -> list[tuple[Any, ...]]:
    """Through a plain connection, which tidies up as it closes if it takes itself for the last."""
    with contextlib.closing(sqlite3.connect(journal)) as database:
        query = "SELECT '{0}', id, step, {1} FROM {0} JOIN episodes USING (episode)"
        pairs = ("decisions", "action"), ("outcomes", "reward")
        return [row for pair in pairs for row in database.execute(query.format(*pair))]


def kills(count: int) -> tuple[int, int, int]:
    """Kill a cohort `count` times, while this process reads its journal.

    Gives the records acknowledged, those that were missing after any kill, and those stored twice.
    """
    context, rng = multiprocessing.get_context("forkserver"), random.Random(0)
    acknowledged, lost = set[Any](), set[Any]()
    # Importing gymnax would start JAX's threads, and a process with threads must not be forked.
    context.set_forkserver_preload(["flax", "optax", "seaborn", "xarray"])
    with tempfile.TemporaryDirectory() as folder:
        journal = Path(folder) / "live" / "journal"
        for _ in range(count):
            inbox, outbox = context.Pipe(duplex=False)
            process = context.Process(target=_serve_until_killed, args=(journal, outbox), daemon=True)
            process.start()
            outbox.close()
            for call in range(rng.choice([10, 10, 11, 12, 13, 14, 15, 30])):
                if not inbox.poll(300):
                    process.kill()
                    raise TimeoutError("The cohort did not answer.")
                acknowledged |= inbox.recv()
                if call % 6 == 0 and call:
                    _records(journal)
                    csrl.read_log(journal, 3)
            process.join(rng.uniform(0, 0.02))
            process.kill()
            with contextlib.suppress(EOFError):
                while True:
                    acknowledged |= inbox.recv()
            process.join()
            # Now, since the next cohort might make up a loss. From a copy, so that it finds what was left.
            copy = shutil.copytree(journal.parent, Path(folder) / "copy")
            stored = _records(copy / journal.name)
            lost |= acknowledged - set(stored)
            shutil.rmtree(copy)
    return len(acknowledged), len(lost), len(stored) - len({row[:3] for row in stored})


def main(
    only: flags.OnlyFlag = None,
    seeds: Annotated[int, typer.Option(min=2, help="Per study of learning.")] = 10,
    times: Annotated[int, typer.Option(min=1, help="How often to kill the cohort.")] = 100,
) -> None:
    """Run the studies daily, budget, warm-start, pilot, sepsis and kills."""
    studies = {
        "daily": lambda: day_by_day(seeds),
        "budget": lambda: under_a_budget(seeds),
        "warm-start": lambda: after_a_warm_start(seeds),
        "pilot": lambda: after_a_pilot(seeds),
        "sepsis": lambda: sepsis_by_measurements(seeds),
        "kills": lambda: print("{:,} records acknowledged, {} lost, {} stored twice".format(*kills(times))),
    }
    for name in flags.parts(only, studies):
        studies[name]()


if __name__ == "__main__":
    run_script(main)
