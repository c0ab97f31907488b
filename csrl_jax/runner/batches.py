"""Running one batch of runs to its end, in chunks, with checkpoints between them."""

import contextlib
import threading
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from chex import ArrayTree

from csrl_jax.base.errors import InputError
from csrl_jax.learners.protocol import actor_of
from csrl_jax.loop import accelerator
from csrl_jax.loop.methods import Run, reached
from csrl_jax.loop.state import State, Status
from csrl_jax.results.collect import RunOutput
from csrl_jax.runner.directory import RunDirectory
from csrl_jax.runner.program import Program

CHUNK_SECONDS = 1.0
CHECKPOINT_SECONDS = 30.0


class Job(NamedTuple):
    """What to do with a batch. Each list has an entry per run.

    Attributes:
        states: where to go on from, or None to start.
        goals: as `Run.goal` gives them.
        evaluate: greedy episodes to play at the end.
        checkpoint_seconds: the least time between chunks that are `due`.
    """

    settings: Sequence[ArrayTree]
    states: list[ArrayTree | None]
    goals: list[np.ndarray]
    evaluate: int
    chunk_seconds: float
    checkpoint_seconds: float


class Chunk(NamedTuple):
    """What a batch did in about a second.

    Attributes:
        rows: each run's new records.
        steps: each run's in all.
        due: whether it is time for a checkpoint, as it is after the last chunk of training.
        states: the batch's, until the next chunk is asked for. A cluster sends only those that are due,
            and there are none during an evaluation.
        evaluations: each run's, after the last chunk only.
    """

    rows: list[np.ndarray]
    steps: list[int]
    seconds: float
    due: bool
    states: ArrayTree | None
    evaluations: list[np.ndarray | None] | None


Chunks = Generator[Chunk, None, None]


def make_job(runs: Sequence[Run], states: list[ArrayTree | None], evaluate: int, checkpoints: bool) -> Job:
    settings, goals = [run.settings for run in runs], [run.goal for run in runs]
    period = CHECKPOINT_SECONDS if checkpoints else np.inf
    return Job(settings, states, goals, evaluate, CHUNK_SECONDS, period)


def play(program: Any, job: Job) -> Chunks:
    """Do a job in this process, with a `Program` or an `ImportedProgram`. The job's states are consumed."""
    layout, count = program.layout, len(job.settings)

    def first(run: int) -> ArrayTree:
        state, job.states[run] = job.states[run], None
        state = program.start(job.settings[run]) if state is None else state
        return state if layout.batch is None else jax.device_get(state)  # one device could not hold all

    settings, states = layout.join(job.settings), layout.join([first(run) for run in range(count)])
    wanted = np.array([*job.goals, *[(0, 0)] * (layout.width - count)], np.int32)  # padding never plays

    def progress() -> list[np.ndarray]:
        """Each run's episodes, steps, health, whether it has more to play, and `State.retired`."""
        found = jax.device_get(program.progress(states))
        uses, status, steps, retired = (x[None] if layout.batch is None else x for x in found)
        played, healthy = uses.sum(-1), status == Status.HEALTHY
        return [played, steps, healthy, healthy & ~reached(wanted, played, steps, program.parallel), retired]

    (played, steps, healthy, running, retired), rounds, last = progress(), 16, False
    save_at = time.monotonic() + job.checkpoint_seconds
    while not last:
        started, before, goals, size = time.monotonic(), played, wanted, None
        if len(program.stack_sizes) > 1 and running.any():
            # The runs of a batch go through each stage together, on a stack of that stage's size.
            stages = accelerator.stage(steps, program.parallel)
            current = stages[running].min()
            goals = np.where((stages == current)[:, None], wanted, 0)
            size = accelerator.stack_size(program.stack_sizes, retired[:count], stages[:count], current)
        states, log = program.advance(settings, states, layout.join(list(goals)), rounds, size)
        played, steps, healthy, running, retired = progress()
        now, last = time.monotonic(), not running.any()
        rows = [x[: played[i] - before[i]].copy() for i, x in enumerate(layout.split(log, count))]
        due = last or now > save_at
        taken, done = steps[:count].astype(np.uint32).tolist(), last and not job.evaluate
        yield Chunk(rows, taken, now - started, due, states, [None] * count if done else None)
        if due:  # a large batch is slow to save, and must not spend over a tenth of its time on that
            save_at = time.monotonic() + max(job.checkpoint_seconds, 10 * (time.monotonic() - now))
        rounds = _rescaled(rounds, job.chunk_seconds / max(now - started, 1e-3))
    if job.evaluate:
        idle = Chunk([x[:0] for x in rows], taken, 0.0, False, None, None)
        yield from _evaluate(program, job, states, healthy, idle, retired.shape[1])


def _rescaled(count: int, factor: float) -> int:
    return int(np.clip(count * factor, 1, min(16 * count, 2**30)))


def _evaluate(
    program: Any, job: Job, states: ArrayTree, healthy: np.ndarray, idle: Chunk, size: int
) -> Chunks:
    """Play each of `size` learners greedily. The chunk `idle` lets the runner stop meanwhile."""
    evaluations: list[np.ndarray | None] = [None] * len(job.settings)
    steps, reported = 256, time.monotonic()
    for run, state in enumerate(program.layout.split(states, len(job.settings))):
        if not healthy[run]:
            continue
        trained, means = jax.device_put((job.settings[run], state)), []
        for k in np.arange(size, dtype=np.int32):
            cursor, finished = program.begin_evaluation(*trained, k, job.evaluate), False
            while not finished:
                started, cursor = time.monotonic(), program.evaluate(*trained, k, cursor, np.int32(steps))
                finished, returns = jax.device_get(jax.tree.leaves(cursor)[:2])
                if not finished:
                    steps = _rescaled(steps, job.chunk_seconds / max(time.monotonic() - started, 1e-3))
                if time.monotonic() > reported + job.chunk_seconds:
                    yield idle
                    reported = time.monotonic()
            means.append(returns.mean())
        evaluations[run] = np.array(means)
    yield idle._replace(due=True, states=states, evaluations=evaluations)


@dataclass
class Worker:
    """Takes batches from their checkpoints to their outputs, wherever they are played.

    Attributes:
        report: called with a run, its number of earlier episodes, new rows, its steps in all, and
            whether the rows were just played rather than restored.
        room: the most episodes of a run that the results can hold.
        stop: once set, batches write a checkpoint if their states are at hand, and return nothing.
    """

    directory: RunDirectory | None
    evaluate: int
    report: Callable[[Run, int, np.ndarray, int, bool], None]
    room: int
    stop: threading.Event = field(default_factory=threading.Event)

    def _restore(self, program: Program, run: Run) -> tuple[State | None, list[np.ndarray]]:
        if self.directory and self.directory.has(run):
            state, rows = self.directory.load(run, program.state_spec, program.problem)
            if state.status == Status.HEALTHY:  # a failed run starts over, in case its cause was mended
                self.report(run, 0, rows, int(state.steps), False)
                return state, [rows]
        return None, []

    def _save(
        self,
        program: Program,
        runs: Sequence[Run],
        states: ArrayTree | None,
        logs: Sequence[list[np.ndarray]],
    ) -> None:
        if self.directory and states is not None:
            for run, state, log in zip(runs, program.layout.split(states, len(runs)), logs, strict=True):
                self.directory.save(run, state, np.concatenate(log))

    def _check_room(self, runs: Sequence[Run], played: Sequence[int]) -> None:
        if (most := max(played)) > self.room:
            kept = " The checkpoints are kept." if self.directory else ""
            raise InputError(
                f"{runs[played.index(most)]} has played {most:,} episodes, and free memory holds the results "
                f"of only {self.room:,} per run. Use fewer steps, seeds or grid points, or more memory.{kept}"
            )

    def run(self, program: Program, runs: Sequence[Run], player: Callable[[Job], Chunks]) -> list[RunOutput]:
        if self.stop.is_set():
            return []
        states, logs = map(list, zip(*(self._restore(program, run) for run in runs), strict=True))
        played = [sum(map(len, log)) for log in logs]
        self._check_room(runs, played)
        if not self.evaluate and all(
            state is not None and reached(run.goal, episodes, state.steps, run.parallel)
            for run, episodes, state in zip(runs, played, states, strict=True)
        ):
            return list(map(_output, runs, states, logs, [None] * len(runs)))

        job = make_job(runs, states, self.evaluate, checkpoints=self.directory is not None)
        del states
        with contextlib.closing(player(job)) as chunks:
            for chunk in chunks:
                for log, rows in zip(logs, chunk.rows, strict=True):
                    log.append(rows)
                try:
                    for i, run in enumerate(runs):
                        self.report(run, played[i], chunk.rows[i], chunk.steps[i], True)
                        played[i] += len(chunk.rows[i])
                    self._check_room(runs, played)
                except BaseException:  # also from the user's callback
                    self._save(program, runs, chunk.states, logs)
                    raise
                stopping = self.stop.is_set()
                if stopping or chunk.due:
                    self._save(program, runs, chunk.states, logs)
                if chunk.evaluations is not None:
                    ends = program.layout.split(chunk.states, len(runs))
                    return list(map(_output, runs, ends, logs, chunk.evaluations))
                if stopping:
                    break
        return []


def _output(run: Run, state: State, log: list[np.ndarray], evaluation: np.ndarray | None) -> RunOutput:
    best = int(state.bandit.best)
    best_state = jax.tree.map(np.array, actor_of(run.settings.learner, state.learners.states, best))
    return RunOutput(run, np.concatenate(log), Status(int(state.status)), best, best_state, evaluation)
