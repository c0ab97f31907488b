"""The programs that are compiled for the H100, and their counts. Each function is a job of its own."""

import itertools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import gymnax
import jax
import jax.numpy as jnp
import numpy as np

import csrl_jax as csrl
from csrl_jax.base import xla
from csrl_jax.learners.deep.rainbow import Rainbow
from csrl_jax.learners.protocol import is_shared
from csrl_jax.loop import accelerator
from csrl_jax.loop.methods import Run, defaults, make_settings
from csrl_jax.loop.problem import Problem
from csrl_jax.loop.simulator import Simulator
from csrl_jax.loop.state import State
from csrl_jax.runner.program import Program
from csrl_jax.runner.request import Request
from csrl_jax.runner.sweep import check_request
from csrl_jax.tasks import education, hiv, lander, lsvi, recommender
from scripts.benchmarks import matched, minatar, training
from scripts.benchmarks.h100.compiler import compile_for_h100
from scripts.benchmarks.h100.hlo import Counts, Lengths, Module
from scripts.benchmarks.h100.lengths import Counter
from scripts.benchmarks.matched import MinAtar

_TASKS: dict[str, Any] = {
    "education": education.task,
    "hiv": hiv.task,
    "lander": lander.task,
    "recommender": recommender.task,
    "lsvi": lsvi.task,
}
_FLOOR_PER_WEIGHT = 12
"""Bytes: the weight and its two moments, in float32."""
_PLANNER_ROUNDS, _TRAINING_STEPS = 64, 20_000
PARALLEL, _TICKS = 128, 192
BREAKOUT = "Breakout-MinAtar"
_STEPS_LOOP = "deep_round"
"""The function whose loop takes the steps between two bursts of updates."""


def paper_request(task: str) -> Request:
    if task == "cartpole":
        return check_request(**training._cartpole(), episodes=1, seeds=matched.SEEDS)
    return check_request(**{"rules": None, **_TASKS[task]("paper").arguments})


def ours(task: str, moments: str | None = None, dropped: int = 0, auto: bool = False) -> dict[str, Any]:
    """Count the task's first method, with all its seeds in one batch, once so many learners are `dropped`.

    With `auto`, that method takes its place, at its own default sizes.
    """
    request = paper_request(task)
    runs = request.runs()[: len(request.seeds)]
    settings: Any = runs[0].settings
    if auto:
        settings = make_settings(defaults(auto=True), 0, None)
    if moments:
        settings = settings._replace(learner=settings.learner.replace(moments=moments))
    program = Program(request.problem, runs[0].restrictions, settings, len(runs))
    learner, states = settings.learner, program.state_spec.learners.states
    if learner.traits.plans:
        module, figures = compile_for_h100(*program.chunk(), donated=1)
        lengths, steps = _measure_planners(program, runs, module)
        turn = module.per_turn(lengths)
        floor = len(runs) * sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in jax.tree.leaves(states))
        return (
            figures
            | _per_step(turn, steps)
            | {"written_over_floor": turn.written / floor, "seeds": len(runs)}
        )

    learning = 1 if is_shared(learner) else int((~program.restrictions.single_action).sum()) - dropped
    stack = min(size for size in program.stack_sizes if size >= learning)
    module, figures = compile_for_h100(*program.chunk(stack), donated=1)
    lengths = _measure_environment(request.problem, len(runs)) if module.inner_sites() else {}
    if isinstance(learner, Rainbow):
        lengths = {**lengths, **_measure_sampling(program, len(runs))}
    if auto:  # its fits grow ever rarer, so they have no mean per step: count the steps between two fits
        lengths = {**lengths, **{site: [0.0] for site in module.inner_sites() if "learners/auto/" in site}}
    bursts = accelerator.rounds_per_test(learner, 1)
    per_update = module.per_turn(lengths, without=_STEPS_LOOP).written / (bursts * learner.updates)
    weights = sum(math.prod(x.shape[1:]) for x in jax.tree.leaves(getattr(states, "network", states).params))
    return (
        figures
        | _per_step(module.per_turn(lengths), bursts * learner.train_every)
        | _per_update(per_update, weights * learning * len(runs))
        | {"seeds": len(runs), "learners_trained": stack}
    )


def side_by_side(task: str) -> dict[str, Any]:
    """The kernels of an environment step, updates aside, with one open episode and with `PARALLEL`.

    The figures for one seed are the batch's program, at the lengths of loops that one seed would have.
    """
    request, figures = _side_by_side_request(task), dict[str, float]()
    problem = replace(request.problem, policy_value=None)
    runs = request.runs()[: len(request.seeds)]
    learner = runs[0].settings.learner
    one, many = (
        Program(problem, runs[0].restrictions, runs[0].settings, len(runs), parallel=n) for n in (1, PARALLEL)
    )
    with _without_updates():
        single, module = (compile_for_h100(*x.chunk(), donated=1)[0] for x in (one, many))
        play = _player(many, module)
    length = accelerator.planner_steps(learner, 1) if learner.traits.plans else learner.traits.train_every
    before = single.per_turn({}).kernels / (accelerator.rounds_per_test(learner, 1) * length)
    for name, batch in {"": runs, "_of_one_seed": runs[:1] * len(runs)}.items():
        lengths, steps, episode = play(batch, _TICKS * PARALLEL)
        counts = _per_step(module.per_turn(lengths), steps)
        figures |= {f"parallel_{x}{name}": counts[x] for x in ("waits_per_step", "kernels_per_step")}
        figures |= {f"fall{name}": before / counts["kernels_per_step"], f"steps_per_episode{name}": episode}
    return {"seeds": len(runs), "kernels_per_step": before} | figures


def _side_by_side_request(task: str) -> Request:
    """The recommender's planner, or CartPole with two rules under `"csrl"` or `"auto"`."""
    if task == "recommender":
        return paper_request(task)
    given = training._cartpole() | {"methods": [task], "episodes": 1, "seeds": matched.SEEDS}
    rules = csrl.restrictions(
        toward=lambda obs: (jnp.arange(2) == (obs[2] > 0)) | (jnp.abs(obs[2]) < 0.05),
        away=lambda obs: (jnp.arange(2) != (obs[2] > 0)) | (jnp.abs(obs[2]) < 0.05),
    )
    return check_request(**given | {"rules": rules} | ({"learner": None} if task == "auto" else {}))


def breakout() -> dict[str, Any]:
    """PQN with no rules, as the MinAtar workload runs it. Its steps are those of all episodes of a seed."""
    env, params = gymnax.make(BREAKOUT)
    method = csrl.Method(auto=True, learner=minatar.LEARNER, parallel=MinAtar.PARALLEL)
    request = check_request(
        env, env_params=params, methods={"ours": method}, steps=10**6, seeds=MinAtar.SEEDS
    )
    runs = request.runs()
    program = Program(request.problem, request.rules, runs[0].settings, len(runs), parallel=MinAtar.PARALLEL)
    module, figures = compile_for_h100(*program.chunk(), donated=1)
    with _without_updates():
        lengths, steps, _ = _player(program, module)(runs, _TICKS * MinAtar.PARALLEL)
    return figures | _per_step(module.per_turn(lengths), steps) | {"seeds": len(runs)}


def _without_updates() -> AbstractContextManager[object]:
    """Programs that are traced in this context never learn, so their episodes stay as short as at first."""

    def skip(simulator: Simulator, device: object, state: State, *_: object) -> State:
        owed = state.is_owed * simulator.algorithm.learner.traits.train_every
        next_burst = jnp.where(owed > 0, state.steps + owed, state.next_burst)
        return state._replace(next_burst=next_burst, learners=xla.barrier(state.learners))

    return mock.patch.object(Simulator, "learn", skip)


def peer(path: str, types: list[Any], kept: list[int], convention: int, name: str) -> dict[str, Any]:
    """Count a loop that `peer_export` wrote. A turn is a rollout of PQN, or else a step and its update."""
    specs = [jax.ShapeDtypeStruct(*each) for each in types]
    blank = jax.export.export(jax.jit(lambda leaves: leaves), platforms=["cuda"])(specs)
    exported = xla.import_module(b"", Path(path).read_bytes(), lambda: blank, kept, convention)
    module, figures = compile_for_h100(exported.call, (list(exported.in_avals),), donated=0)
    turn, problem = module.per_turn({}), paper_request("cartpole").problem
    if name.endswith(BREAKOUT):
        return figures | _per_step(turn, MinAtar.ROLLOUT) | {"seeds": MinAtar.SEEDS}
    widths = (*problem.env.observation_space(problem.params).shape, *matched.HIDDEN, problem.num_actions)
    weights = sum((inputs + 1) * outputs for inputs, outputs in itertools.pairwise(widths))
    return (
        figures
        | _per_step(turn, 1)
        | _per_update(turn.written, weights * matched.SEEDS)
        | {"seeds": matched.SEEDS, "learners_trained": 1}
    )


def _per_step(turn: Counts, steps: float) -> dict[str, float]:
    return {
        "waits_per_step": turn.waits / steps,
        "kernels_per_step": turn.kernels / steps,
        "written_mb_per_step": turn.written / steps / 1e6,
    }


def _per_update(written: float, weights: int) -> dict[str, float]:
    return {
        "written_mb_per_update": written / 1e6,
        "written_over_floor": written / (_FLOOR_PER_WEIGHT * weights),
    }


def _measure_environment(problem: Problem, seeds: int) -> Lengths:
    """The lengths of the environment's loops, over the longest episode's worth of random actions."""
    env, params = problem.env, problem.params

    def step(state: Any, key: jax.Array) -> tuple[Any, None]:
        action_key, step_key = jax.random.split(key)
        return env.step(step_key, state, jax.random.randint(action_key, (), 0, problem.num_actions), params)[
            1
        ], None

    def play(key: jax.Array) -> Any:
        keys = jax.random.split(key, 1 + params.max_steps_in_episode)
        return jax.lax.scan(step, env.reset(keys[0], params)[1], keys[1:])[0]

    keys = jax.random.split(jax.random.key(0), seeds)
    counter = Counter(jax.vmap(play), keys)
    counter(keys)
    return counter.lengths()


def _measure_sampling(batched: Program, seeds: int) -> Lengths:
    """The tries of prioritized sampling for all seeds and learners, on the priorities of one trained run."""
    settings, rules = batched.example, batched.restrictions
    run = training._Batch(Program(batched.problem, rules, settings, None), [0])
    while (left := _TRAINING_STEPS - run.counts()[1]) > 0:
        run.advance(left)
    memory = settings.learner.memory(batched.problem.shapes(rules))
    learners = np.tile(np.flatnonzero(~rules.single_action), seeds)
    arguments = jax.random.split(jax.random.key(0), len(learners)), run.states.store, learners
    counter = Counter(jax.vmap(memory.sample, (0, None, 0)), *arguments)
    counter(*arguments)
    return counter.lengths()


def _measure_planners(program: Program, runs: list[Run], module: Module) -> tuple[Lengths, float]:
    """The lengths of the loops in the runs' first rounds, and the mean steps that a run takes in a round."""
    settings = program.join([run.settings for run in runs])
    states = jax.jit(jax.vmap(program.init))(settings)
    arguments = settings, states, jnp.array([run.goal for run in runs]), jnp.int32(_PLANNER_ROUNDS)
    counter = Counter(program.chunk()[0], *arguments)
    states, _ = counter(*arguments)
    return counter.lengths(), float(np.mean(states.steps)) / counter.runs(module.site(module.outer_loop))


def _player(program: Program, module: Module) -> Callable[[list[Run], int], tuple[Lengths, float, float]]:
    """Plays runs for so many steps. It gives the lengths of loops, and the steps in a turn and an episode."""
    function, specs = program.chunk()
    with xla.plain(True):  # the same loops, but a CPU is spared the work of a GPU's threads
        counter = Counter(function, *specs)

    def play(runs: list[Run], steps: int) -> tuple[Lengths, float, float]:
        settings = program.join([run.settings for run in runs])
        states = program.join([start(run.settings) for run in runs])
        counter.reset()
        while np.mean(states.steps) < steps:
            states, _ = counter(settings, states, np.tile(training._FOREVER, (len(runs), 1)), np.int32(1))
        taken, turns = float(np.mean(states.steps)), counter.runs(module.site(module.outer_loop))
        ended = float(np.mean(states.bandit.tally.started.sum(-1))) - program.parallel
        return counter.lengths(), taken / turns, taken / ended

    start = jax.jit(program.init)
    return play
