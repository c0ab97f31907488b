"""Running one batch of lanes to its end, in chunks, with checkpoints between them."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from csrl_jax.loop import State, Status
from csrl_jax.runner.directory import RunDirectory
from csrl_jax.runner.methods import Lane
from csrl_jax.runner.program import Program

CHUNK_SECONDS = 1.0
CHECKPOINT_SECONDS = 30.0


class Outcome(NamedTuple):
    """A lane at its end.

    Attributes:
        rows: one record per episode.
        best: the active learner that did best lately, whose state is `best_state`.
        evaluation: each learner's mean greedy return, if that was asked for.
    """

    lane: Lane
    rows: np.ndarray
    status: Status
    best: int
    best_state: Any
    evaluation: np.ndarray | None


@dataclass
class Worker:
    """What every batch of a sweep needs.

    Attributes:
        report: called with a lane, its number of earlier episodes, new rows, and whether they
            were just played rather than restored.
        stop: once set, batches write a checkpoint and return nothing.
    """

    directory: RunDirectory | None
    evaluate: int
    report: Callable[[Lane, int, np.ndarray, bool], None]
    stop: threading.Event = field(default_factory=threading.Event)

    def _open(self, program: Program, lane: Lane) -> tuple[State, list[np.ndarray]]:
        if self.directory and self.directory.has(lane):
            state, rows = self.directory.load(lane, program.state_spec)
            if state.status == Status.HEALTHY:  # a failed run starts over, in case its cause was mended
                self.report(lane, 0, rows, False)
                return state, [rows]
        return program.start(lane.settings), []

    def _close(self, program: Program, lane: Lane, state: State, rows: np.ndarray) -> Outcome:
        status, best = Status(int(state.status)), int(jax.device_get(state.bandit).best)
        wanted = self.evaluate and status == Status.HEALTHY
        evaluation = program.evaluate(lane.settings, state, self.evaluate) if wanted else None
        best_state = jax.tree.map(lambda x: np.array(np.asarray(x)[best]), state.learners.states)
        return Outcome(lane, rows, status, best, best_state, evaluation)

    def run(self, program: Program, lanes: Sequence[Lane]) -> list[Outcome]:
        if self.stop.is_set():
            return []
        opened, logs = zip(*(self._open(program, lane) for lane in lanes), strict=True)
        settings, states = program.join([lane.settings for lane in lanes]), program.join(opened)
        goals = program.join([np.int32(lane.episodes) for lane in lanes])
        del opened

        def progress() -> tuple[np.ndarray, bool]:
            counts, status = jax.device_get((states.bandit.tally.uses, states.status))
            played = np.atleast_1d(counts.sum(-1))
            return played, bool(((played < np.asarray(goals)) & (status == Status.HEALTHY)).any())

        def save() -> None:
            for i, lane in enumerate(lanes):
                if self.directory:
                    self.directory.save(lane, program.part(states, i), np.concatenate(logs[i]))

        played, unfinished = progress()
        rounds, saved_at = 16, time.monotonic()
        while unfinished:
            started, before = time.monotonic(), played
            states, log = program.advance(settings, states, goals, rounds)
            played, unfinished = progress()
            now, log = time.monotonic(), np.asarray(log)
            rounds = int(
                np.clip(rounds * CHUNK_SECONDS / max(now - started, 1e-3), 1, min(16 * rounds, 2**30))
            )
            for i in range(len(lanes)):
                logs[i].append(program.part(log, i)[: played[i] - before[i]].copy())
            try:
                for i, lane in enumerate(lanes):
                    self.report(lane, int(before[i]), logs[i][-1], True)
            except BaseException:  # from the user's callback
                save()
                raise
            stopping = self.stop.is_set()
            if stopping or not unfinished or now - saved_at > CHECKPOINT_SECONDS:
                save()
                saved_at = time.monotonic()
            if stopping:
                break
        if unfinished:
            return []
        return [
            self._close(program, lane, program.part(states, i), np.concatenate(logs[i]))
            for i, lane in enumerate(lanes)
        ]
