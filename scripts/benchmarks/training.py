"""The whole training loop's pace, beside PyTorch's and against the size of the replay."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

import csrl_jax as csrl
from csrl_jax import scaling
from csrl_jax.problem import Problem
from csrl_jax.runner.methods import make_settings
from csrl_jax.runner.plan import cores
from csrl_jax.runner.program import Program
from csrl_jax.tasks import lander
from csrl_jax.tasks.task import Preset, Task

SECONDS = 6.0


def program_for(task: Task, learner: Any, rules: Any) -> Program:
    """The program that `sweep` runs for the task, with no elimination, so that every learner works."""
    given = task.arguments
    scale = scaling.as_function(given.get("scale_observation"))
    problem = Problem(given["env"], given["env_params"], scale, given.get("shape_reward"))
    method = csrl.Method(
        eliminate=False, learner=learner, selector=csrl.UCB(), elimination=csrl.Elimination()
    )
    program = Program(problem, rules, make_settings(method, 0, given["return_range"]), None)
    program.compile()
    return program


def pace(program: Program, seed: int, warm_steps: int = 10_000) -> np.ndarray:
    """One seed's updates and steps per second, once it has played `warm_steps`."""
    settings = program.example._replace(seed=np.asarray(seed, np.uint32))
    state, forever = program.join([program.start(settings)]), np.int32(2**30)

    def counts() -> np.ndarray:
        return np.array([np.sum(x) for x in jax.device_get((state.learners.states.updates, state.steps))])

    while counts()[1] < warm_steps:
        state, _ = program.advance(settings, state, forever, 200)
        if state.status:
            raise RuntimeError("The benchmark's run diverged.")
    before, started = counts(), time.perf_counter()
    while time.perf_counter() - started < SECONDS:
        state, _ = jax.block_until_ready(program.advance(settings, state, forever, 200))
    return (counts() - before) / (time.perf_counter() - started)


def beside_pytorch(task: Task) -> dict[str, float]:
    """Both sides use every core: ours with a seed on each, PyTorch with a process on each."""
    from scripts.benchmarks import pytorch_loop

    learner, rules, started = task.arguments["learner"], task.arguments["rules"], time.perf_counter()
    program = program_for(task, learner, rules)
    compile_seconds = time.perf_counter() - started
    with ThreadPoolExecutor(cores()) as threads:
        ours = np.sum(list(threads.map(lambda seed: pace(program, seed), range(cores()))), axis=0)
    sizes = pytorch_loop.Sizes(
        inputs=program.state_spec.world.obs.size,
        hidden=learner.hidden,
        actions=program.problem.num_actions,
        learners=int((~rules.single_action).sum()),
        batch=learner.batch_size,
        train_every=learner.train_every,
        updates=learner.updates,
    )
    with ProcessPoolExecutor(cores(), multiprocessing.get_context("spawn")) as processes:
        theirs = np.sum(list(processes.map(pytorch_loop.run, [sizes] * cores(), [SECONDS] * cores())), axis=0)
    return {
        "updates_per_second": ours[0],
        "pytorch_updates_per_second": theirs[0],
        "steps_per_second": ours[1],
        "pytorch_steps_per_second": theirs[1],
        "speedup": ours[0] / theirs[0],
        "compile_seconds": compile_seconds,
    }


def against_replay_size() -> dict[str, float]:
    """Unrestricted Rainbow on the lander, with a full prioritized replay of 1e3 and of 1e6."""
    task, rates = lander.task(Preset.QUICK), {}
    for size in (10**3, 10**6):
        learner = task.arguments["learner"].replace(replay_size=size)
        program = program_for(task, learner, csrl.restrictions())
        rates[f"microseconds_per_step_at_{size}"] = 1e6 / pace(program, 0, warm_steps=size)[1]
    return rates
