"""`rehearse`: a planned cohort, run many times on a simulator."""

import itertools
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from rich.console import Console
from rich.progress import track

from csrl_jax.base import caches, contexts, resources
from csrl_jax.base.control import take
from csrl_jax.base.errors import InputError, check_count, check_number
from csrl_jax.base.names import pick
from csrl_jax.deployment import Budget
from csrl_jax.learners.auto.learner import AutoDQN
from csrl_jax.logs.log import Log
from csrl_jax.loop.adapters import adapted
from csrl_jax.loop.methods import Run, defaults
from csrl_jax.loop.problem import Problem
from csrl_jax.loop.state import Seen, State, Status
from csrl_jax.results.collect import CAUSES
from csrl_jax.rules.rule import View
from csrl_jax.rules.sets import Restrictions
from csrl_jax.screening.screening import Screening, screen
from csrl_jax.serving.blueprint import Blueprint
from csrl_jax.serving.history import as_result
from csrl_jax.serving.programs import Observation
from csrl_jax.study import checks
from csrl_jax.study.calendar import NOBODY, Calendar, Diary, Plan
from csrl_jax.study.people import People
from csrl_jax.study.rehearsal import SCENARIOS, Rehearsal

_MOST_WORLDS, _MOST_DAYS, _CHECKS = 200, 10_000, 100


@dataclass(frozen=True, eq=False)
class _Stage:
    """The compiled runs. All sizes, scenarios and worlds share them.

    Attributes:
        problem: if it is fitted, its parameters stack the worlds.
        slots: the most people.
    """

    screening: Screening
    blueprint: Blueprint
    problem: Problem
    warm: bool
    days: int
    every: int
    slots: int
    by: Sequence[str]

    def _calendar(self, seed: Array, days: int) -> Calendar:
        problem = self.problem
        if isinstance(problem.env, People):
            world = take(problem.params, seed % len(problem.params.weights))
            problem = replace(problem, params=world.replace(max_steps_in_episode=days))

        def see(obs: Any) -> Seen:
            return Observation(obs, self.blueprint.reader.look(View(obs))[0]).seen()

        return Calendar(problem, see, self.screening.chances, days)

    @cached_property
    def study(self) -> Any:
        live = self.blueprint.live

        @contexts.true_float32()
        def study(state: State, plan: Plan) -> Any:
            algorithm = live.programs.algorithm(
                live.settings._replace(seed=plan.seed), native=live.programs.native
            )
            state = state if self.warm else algorithm.init()
            return self._calendar(plan.seed, self.days).study(algorithm, state, plan, jnp.int32(self.every))

        plan = Plan(np.uint32(0), np.zeros(self.slots, np.int32), np.float32(1))  # type: ignore[arg-type]
        return jax.jit(study).lower(live.state, plan).compile(contexts.compiler_options())

    def usual(self, size: int, days: int) -> Any:
        """From a seed to that many people's diary under current practice."""
        function = contexts.true_float32()(lambda seed: self._calendar(seed, days).under_practice(seed, size))
        return jax.jit(function).lower(np.uint32(0)).compile(contexts.compiler_options())

    def findings(self, diary: Diary, records: np.ndarray) -> dict[str, str]:
        """What the study's own analysis would say of each action, each column `by` and each rule."""
        live, found = self.blueprint.live, {}
        for x in checks.as_trial(diary, self.screening.log).effects(self.by, 0):
            if not x.column:
                found[f"effect of {x.action}"] = x.verdict
            elif found.get(name := f"effect of {x.action} by {x.column}") != "differs":
                found[name] = "differs" if x.differs < 0.05 else "unclear"
        if len(live.rules) > 1:
            run = Run((0, 0), "auto", {}, live.rules, jax.device_get(live.settings), len(records))
            config: dict[str, Any] = self.blueprint.identity | {"warnings": []}
            verdicts = as_result(self.problem, run, records, Status.HEALTHY, 0, config).verdicts()["verdict"]
            found |= {
                f"rule {name}": x for name, x in zip(live.rules.names[1:], verdicts.iloc[1:], strict=True)
            }
        return found


def _entry(entry: int | Iterable[float], people: int, slots: int) -> np.ndarray:
    """Each person's first day."""
    weights = np.ones(entry) if isinstance(entry, int | np.integer) else np.array(entry, float)
    days = np.searchsorted(np.cumsum(weights) / weights.sum(), (np.arange(people) + 0.5) / people)
    return np.pad(days, (0, slots - people), constant_values=NOBODY).astype(np.int32)


def _checked_entry(entry: Any) -> int | list[float]:
    if not isinstance(entry, Iterable) or isinstance(entry, str):
        check_count("entry", entry)
        check_number("entry", entry, 1, _MOST_DAYS)
        return int(entry)
    for weight in (weights := list(entry)):
        check_number("Each number in `entry`", weight, 0, 1e9)
    if not sum(weights) or len(weights) > _MOST_DAYS:
        raise InputError(f"`entry` must give a share of the people to some of at most {_MOST_DAYS:,} days.")
    return list(map(float, weights))


def _own(simulator: Any, params: Any, log: Log) -> Problem:
    problem = Problem(*adapted(simulator, params))
    if problem.num_actions != len(log.actions):
        raise InputError(f"The simulator has {problem.num_actions} actions, and the log {len(log.actions)}.")
    if (shown := problem.spec[0]) != jax.ShapeDtypeStruct(log.obs.shape[1:], log.obs.dtype):
        given = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", shown)
        raise InputError(
            f"The simulator's observation must be {log.obs.dtype}{list(log.obs.shape[1:])}, with the log's "
            f"columns in order ({', '.join(log.columns)}), not {given}."
        )
    return problem


def rehearse(
    log: Log | Screening,
    rules: Restrictions | None = None,
    *,
    people: int | Sequence[int],
    days: int | None = None,
    entry: int | Sequence[float] = 1,
    update_every: int | None = None,
    probability_range: tuple[float, float] | None = None,
    warm_start: bool = True,
    gamma: float | None = None,
    learner: AutoDQN | None = None,
    by: Sequence[str] = (),
    simulator: object = None,
    env_params: object = None,
    runs: int = 100,
    seed: int = 0,
    progress: bool = True,
) -> Rehearsal:
    """Run a planned cohort many times on simulated people, to choose its size before anyone is enrolled.

    Each size is run with the effects as they are, halved, and gone. A *day* is one decision for each person.

    Args:
        log: the pilot, from `read_log`, or its screening.
        rules: from `restrictions`. A screening brings its own.
        people: the sizes to try.
        days: the decisions for each person; by default as many as in the pilot.
        entry: the number of days over which people enter evenly, or how many enter on each, in proportion.
        update_every: the days between calls of `Cohort.deploy`. By default the policy may change every day.
        probability_range, gamma, learner: as in `Cohort`.
        warm_start: start from the pilot, as `Cohort.warm_start` does.
        by: columns, for the power to show that an action's effect varies with them.
        simulator: a gymnax environment whose observation is the log's. By default one is fitted to the log.
        env_params: that environment's parameters; by default its own.
        runs: for each size and each strength of the effects.
        seed: of the screening, the fit and the runs.
        progress: show a progress bar.
    """
    sizes = list(people) if isinstance(people, Iterable) and not isinstance(people, str) else [people]
    counts = {"days": days, "update_every": update_every, "runs": runs} | {
        f"people[{i}]": x for i, x in enumerate(sizes)
    }
    for name, count in counts.items():
        check_count(
            name,
            2 if count is None and name in ("days", "update_every") else count,
            2 if "people" in name else 1,
        )
    check_count("seed", seed, 0)
    if not sizes:
        raise InputError("`people` is empty. Give the sizes to try, such as [100, 200, 400].")
    if learner is not None and not isinstance(learner, AutoDQN):
        raise InputError(f"A rehearsal's learner must be an AutoDQN, not a {type(learner).__name__}.")
    if env_params is not None and simulator is None:
        raise InputError("`env_params` would have no effect without a `simulator`. Remove it.")
    if isinstance(log, Screening) and rules is not None:
        raise InputError("`rules` would have no effect: a screening has its own. Remove it, or pass the log.")
    sizes, entry, pilot = (
        sorted(set(map(int, sizes))),
        _checked_entry(entry),
        log.log if isinstance(log, Screening) else log,
    )
    if not isinstance(pilot, Log):
        raise InputError(f"`log` must come from csrl_jax.read_log(...), not be a {type(log).__name__}.")
    by = pick("The log", [(x, x) for x in pilot.columns], [by] if isinstance(by, str) else list(map(str, by)))
    horizon, slots = int(pilot.step.max()) + 1, max(sizes)
    check_number("days", days := days or horizon, 1, _MOST_DAYS)
    if simulator is None and horizon == 1 < days:
        raise InputError(
            "The pilot has one decision for each person, so it cannot show a second. Remove `days`."
        )
    each = slots * (days * (64 * len(pilot.columns) + 8 * len(pilot.actions) + 200) + 4096)
    resources.require(
        "This rehearsal",
        each * resources.cores() + 4096 * runs * len(sizes),
        "Use fewer people, days or runs.",
    )
    check_number("The number of decisions in a study", slots * days, 1, 2**30)

    if simulator is None:
        env = People(pilot, horizon, min(max(runs, _CHECKS), _MOST_WORLDS), np.random.default_rng(seed))
        problem = Problem(env, env.worlds)
    else:
        problem = _own(simulator, env_params, pilot)
    screening = log if isinstance(log, Screening) else screen(log, rules, seed=seed, progress=progress)
    if learner is not None and gamma is not None:
        raise InputError("`gamma` would have no effect beside a `learner`, which has its own. Remove it.")
    chosen: Any = learner or defaults(True, gamma).learner
    room = min(chosen.replay_size, max(slots * days, chosen.warmup))  # no more can come
    options = {
        "learner": chosen.replace(replay_size=room),
        "probability_range": probability_range,
        "seed": seed,
    }
    with caches.compilations():
        blueprint = Blueprint.of(
            screening, warm_start, budget=Budget(manual=True) if update_every else None, **options
        )
        stage = _Stage(screening, blueprint, problem, warm_start, days, update_every or 1, slots, by)
        seeds = (1_000_003 * seed + np.arange(max(runs, _CHECKS))).astype(np.uint32)
        table = _play(stage, sizes, entry, seeds[:runs], progress)
        replay = stage.usual(pilot.episodes, horizon)
    fit = checks.compare(pilot, (jax.device_get(replay(x)) for x in seeds[:_CHECKS]))
    plan: dict[str, Any] = {
        "days": days,
        "entry": entry,
        "update_every": update_every,
        "probability_range": probability_range,
        "warm_start": warm_start,
        "fitted": simulator is None,
        "gamma": float(chosen.gamma),
    }
    return Rehearsal(table, fit, screening, plan)


def _play(
    stage: _Stage, sizes: Sequence[int], entry: int | list[float], seeds: np.ndarray, progress: bool
) -> pd.DataFrame:
    """A row for each size, scenario and run. XLA releases the interpreter lock, so threads fill cores."""
    study, usual, state = stage.study, stage.usual(stage.slots, stage.days), stage.blueprint.live.state

    @contexts.carried
    def play(run: int) -> list[dict[str, Any]]:
        without, rows = np.asarray(usual(seeds[run]).reward, float).sum(1), []
        for size, (scenario, effect) in itertools.product(sizes, SCENARIOS.items()):
            plan = Plan(seeds[run], _entry(entry, size, stage.slots), np.float32(effect))  # type: ignore[arg-type]
            *found, status = jax.device_get(study(state, plan))
            if status:
                raise InputError(f"A rehearsal of {size:,} people failed: {CAUSES[Status(int(status))]}.")
            diary, records = jax.tree.map(lambda x, size=size: x[:size], found)
            gain = (diary.reward.astype(float).sum(1) - without[:size]).mean() if effect else 0.0
            rows.append(
                {"people": size, "effects": scenario, "run": run, "gain": gain}
                | stage.findings(diary, records)
            )
        return rows

    with ThreadPoolExecutor(resources.cores()) as pool:
        try:
            done = pool.map(play, range(len(seeds)))
            bar = track(done, "Rehearsing", len(seeds), console=Console(stderr=True), disable=not progress)
            return pd.DataFrame([row for rows in bar for row in rows])
        finally:
            pool.shutdown(cancel_futures=True)
