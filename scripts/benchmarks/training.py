"""Our side of the training workloads: the programs that `sweep` runs, with every learner at work."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gymnax
import jax
import numpy as np

import csrl_jax as csrl
from csrl_jax.base import scaling
from csrl_jax.loop.methods import make_settings
from csrl_jax.loop.problem import Problem
from csrl_jax.loop.state import Record
from csrl_jax.runner.program import Program
from csrl_jax.tasks import education, hiv, lander
from scripts.benchmarks import apart, matched
from scripts.benchmarks.work import Sizes

_TASKS = {"education": education.task, "hiv": hiv.task, "lander": lander.task}
_FOREVER = np.array([2**30, -1], np.int32)
_CHUNK_SECONDS = 0.5


def _cartpole() -> dict[str, Any]:
    env, params = gymnax.make("CartPole-v1")
    learner = csrl.DoubleDQN(
        learning_rate=matched.LEARNING_RATE,
        gamma=matched.GAMMA,
        epsilon_decay=matched.EPSILON_DECAY,
        epsilon_floor=matched.EPSILON_FLOOR,
        target_period=matched.TARGET_PERIOD,
        warmup=matched.WARMUP,
        hidden=matched.HIDDEN,
        batch_size=matched.BATCH,
        replay_size=matched.REPLAY,
        train_every=1,
        updates=1,
    )
    return {"env": env, "env_params": params, "rules": csrl.restrictions(), "learner": learner}


def _compile(given: dict[str, Any], batch: int | None) -> tuple[Program, dict[str, Any]]:
    """The program for the arguments of a sweep, with no elimination, and its sizes and compile time."""
    learner, rules, started = given["learner"], given["rules"], time.perf_counter()
    scale = scaling.as_function(given.get("scale_observation"))
    problem = Problem(given["env"], given["env_params"], scale, given.get("shape_reward"))
    method = csrl.Method(
        eliminate=False, learner=learner, selector=csrl.UCB(), elimination=csrl.Elimination()
    )
    program = Program(problem, rules, make_settings(method, 0, given.get("return_range")), batch)
    program.compile()
    seconds, outputs = time.perf_counter() - started, problem.num_actions
    if isinstance(learner, csrl.Rainbow):
        outputs = (outputs + 1) * learner.atoms
    sizes = Sizes(
        widths=(problem.shapes(rules).obs.size, *learner.hidden, outputs),
        learners=int((~rules.single_action).sum()),
        batch=learner.batch_size,
        train_every=learner.train_every,
        updates=learner.updates,
    )
    return program, {"compile_seconds": seconds, "sizes": sizes}


class _Batch:
    """Seeds in training, in chunks of about half a second."""

    def __init__(self, program: Program, seeds: Sequence[int]):
        self.program, self.rounds = program, 1
        self._runs: list[Any] = [program.example._replace(seed=np.asarray(seed, np.uint32)) for seed in seeds]
        self.settings, self._goals = program.join(self._runs), program.join([_FOREVER] * len(seeds))
        self.states = program.join([program.start(run) for run in self._runs])

    def counts(self) -> np.ndarray:
        """The updates, steps and episodes so far, over all seeds."""
        states = self.states
        counted = states.learners.states.updates, states.steps, states.bandit.tally.uses
        return np.array([np.sum(x, dtype=np.int64) for x in jax.device_get(counted)])

    def advance(self, most: int = 2**30) -> Any:
        """Play a chunk of at most `most` rounds, and return its log."""
        started, rounds = time.perf_counter(), min(self.rounds, most)
        self.states, log = self.program.advance(self.settings, self.states, self._goals, rounds)
        if np.any(jax.device_get(self.states.status)):
            raise RuntimeError("The benchmark's run diverged.")
        self.rounds = int(np.clip(rounds * _CHUNK_SECONDS / (time.perf_counter() - started), 1, 16 * rounds))
        return log

    def fill(self, steps: int) -> None:
        """Play `steps` steps for each seed without learning, which fills the replay quickly."""
        settings, never = self.settings, np.float32(2**30)
        self.settings = self.program.join(
            [run._replace(learner=run.learner.replace(warmup=never)) for run in self._runs]
        )
        while (left := steps - self.counts()[1] // len(self._runs)) > 0:
            self.advance(left)
        self.settings, self.rounds = settings, 1

    def pace(self, seconds: float) -> np.ndarray:
        """`counts` per second, over at least `seconds`."""
        before, started = self.counts(), time.perf_counter()
        while time.perf_counter() - started < seconds:
            self.advance()
        return (self.counts() - before) / (time.perf_counter() - started)


def pace(
    task: str,
    preset: str = "quick",
    *,
    seconds: float,
    fill: int = 10_000,
    batch: int | None = None,
    restricted: bool = True,
    changes: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """The steady rates of a seed on each core, or of `batch` seeds under `vmap` on the default device.

    Args:
        fill: the steps that each seed plays before it starts to learn.
        changes: settings of the learner that replace the task's.
    """
    given = _cartpole() if task == "cartpole" else dict(_TASKS[task](preset).arguments)
    given["learner"] = given["learner"].replace(**changes or {})
    given["rules"] = given["rules"] if restricted else csrl.restrictions()
    program, figures = _compile(given, batch)
    groups = [range(batch)] if batch else [range(i, i + 1) for i in range(len(apart.cores()))]
    batches = [_Batch(program, seeds) for seeds in groups]
    with ThreadPoolExecutor(len(batches)) as threads:
        list(threads.map(lambda each: each.fill(fill), batches))
        apart.start_together()
        list(threads.map(lambda each: each.pace(seconds / 6), batches))
        updates, steps, _ = np.sum(list(threads.map(lambda each: each.pace(seconds), batches)), axis=0)
    if memory := jax.local_devices()[0].memory_stats():
        figures["peak_device_memory_mib"] = memory["peak_bytes_in_use"] / 2**20
    return figures | {"updates_per_second": updates, "steps_per_second": steps}


def learn_cartpole(seeds: list[int], steps: int) -> dict[str, Any]:
    """Train each seed for `steps` steps, one on each core at a time, as `sweep` does."""
    program, figures = _compile(_cartpole(), None)

    def train(seed: int) -> tuple[np.ndarray, float]:
        run, counts = _Batch(program, [seed]), np.zeros(3, int)
        run.rounds = 256
        lengths: list[float] = []
        while counts[1] < steps:
            log, counts = run.advance(steps - counts[1]), run.counts()
            lengths += Record.from_rows(np.asarray(log)[: counts[2] - len(lengths)], 1).length.tolist()
        return counts, matched.late_return(lengths, steps)

    started = time.perf_counter()
    with ThreadPoolExecutor(len(apart.cores())) as threads:
        counts, returns = zip(*threads.map(train, seeds), strict=True)
    updates, played, _ = np.sum(counts, axis=0) / (time.perf_counter() - started)
    return figures | {"updates_per_second": updates, "steps_per_second": played, "returns": returns}
