"""Running a plan's batches from threads, on this machine or on a cluster."""

import contextlib
import importlib.util
import threading
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Protocol

import numpy as np

from csrl_jax.base import contexts
from csrl_jax.base.errors import InputError
from csrl_jax.base.resources import cores
from csrl_jax.loop.methods import Run
from csrl_jax.results.collect import RunOutput
from csrl_jax.runner.batches import Chunks, Job, Worker, make_job, play
from csrl_jax.runner.plan import Capacity, Plan, local_capacity
from csrl_jax.runner.program import Program


class Executor(Protocol):
    """Where batches are played."""

    backend: str

    def capacity(self, vectorised: bool, kept: int) -> Capacity: ...

    def prepare(self, program: Program, evaluate: int) -> None:
        """Do the work that all of a program's batches share."""

    def play(self, program: Program, job: Job) -> Chunks: ...

    def run(self, worker: Worker, program: Program, runs: Sequence[Run]) -> list[RunOutput]: ...


class Local:
    """This process. XLA releases the interpreter lock, so each thread fills a core or the devices."""

    def __init__(self) -> None:
        self.backend = contexts.backend()

    def capacity(self, vectorised: bool, kept: int) -> Capacity:
        return local_capacity(vectorised, kept)

    def prepare(self, program: Program, evaluate: int) -> None:
        program.compile()

    def play(self, program: Program, job: Job) -> Chunks:
        return play(program, job)

    def run(self, worker: Worker, program: Program, runs: Sequence[Run]) -> list[RunOutput]:
        return worker.run(program, runs, lambda job: play(program, job))


def open_executor(cluster: str | None) -> contextlib.AbstractContextManager[Executor]:
    if cluster is None:
        return contextlib.nullcontext(Local())
    if importlib.util.find_spec("ray") is None:
        raise InputError("`cluster` needs Ray. Install csrl-jax with its extra: pip install '.[ray]'.")
    from csrl_jax.runner.cluster import connect

    return connect(cluster)


class _Queue:
    """A plan's batches in order, passing over those whose program is still being prepared."""

    def __init__(self, plan: Plan):
        self._waiting = {program: deque[tuple[int, list[Run]]]() for program in plan.programs}
        for place, (program, runs) in enumerate(plan.batches):
            self._waiting[program].append((place, runs))
        self._ready: list[Program] = []
        self._changed = threading.Condition()

    def release(self, program: Program) -> None:
        with self._changed:
            self._ready.append(program)
            self._changed.notify_all()

    def take(self) -> tuple[Program, list[Run]]:
        with self._changed:
            ready = self._changed.wait_for(lambda: [x for x in self._ready if self._waiting[x]])
            program = min(ready, key=lambda x: self._waiting[x][0][0])
            return program, self._waiting[program].popleft()[1]


def execute(plan: Plan, executor: Executor, worker: Worker) -> Generator[RunOutput, None, None]:
    """Prepare the programs side by side, and run each batch once its program and a slot are ready.

    Batches never communicate, so a fast one does not wait for a slow one.
    """
    queue, slots = _Queue(plan), threading.Semaphore(plan.slots)

    @contexts.carried
    def prepare(program: Program) -> list[RunOutput]:
        try:
            executor.prepare(program, worker.evaluate)
        except BaseException:
            worker.stop.set()
            raise
        finally:
            queue.release(program)
        return []

    @contexts.carried
    def next_batch() -> list[RunOutput]:
        with slots:
            return executor.run(worker, *queue.take())

    # Cores that run no batch, as beside an accelerator, compile the later programs meanwhile.
    with ThreadPoolExecutor(max(plan.slots, min(cores(), len(plan.programs)))) as pool:
        try:
            futures = [pool.submit(prepare, program) for program in plan.programs]
            futures += [pool.submit(next_batch) for _ in plan.batches]
            finished = as_completed(futures)
            del futures  # each holds its outputs
            for done in finished:
                yield from done.result()
        finally:
            worker.stop.set()
            pool.shutdown(cancel_futures=True)


def estimate_seconds(plan: Plan, executor: Executor, evaluate: int, probe_seconds: float = 3.0) -> float:
    """Extrapolate from the pace that each program reaches in a few seconds."""
    pace = {}
    for program, runs in dict(plan.batches).items():
        executor.prepare(program, evaluate)
        job, spent = make_job(runs, [None] * len(runs), 0, checkpoints=False), 0.0
        # For episodes and for steps: the seconds that each took lately, and those since the last.
        pace[program], seconds, steps = np.full(2, np.inf), np.zeros(2), 0
        with contextlib.closing(executor.play(program, job)) as chunks:
            for chunk in chunks:
                new = np.array([sum(map(len, chunk.rows)), sum(chunk.steps) - steps]) / len(runs)
                spent, seconds, steps = spent + chunk.seconds, seconds + chunk.seconds, sum(chunk.steps)
                np.divide(seconds, new, out=pace[program], where=new > 0)
                seconds[new > 0] = 0
                if spent > probe_seconds and (new[0] or runs[0].steps):
                    break
    times = [min(pace[x] * (runs[0].episodes, runs[0].steps or np.inf)) for x, runs in plan.batches]
    return sum(filter(np.isfinite, times)) / plan.slots
