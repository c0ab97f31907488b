"""The progress bar, and the user's callback."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from rich import progress
from rich.console import Console

from csrl_jax.loop.methods import Run
from csrl_jax.loop.state import Record
from csrl_jax.runner.plan import weight


@dataclass(frozen=True)
class Update:
    """The episodes that one run has played since its last update. A `callback` receives these.

    Attributes:
        point: the run's grid values.
        restrictions: the names of its K restrictions, which `chosen`, `loss` and `q` follow.
        episode: `int[E]`, counted from 1. `episode_return`, `chosen` and `delta` match it.
        loss, q: `float[E, K]`.
        steps: the run's environment steps so far.
    """

    method: str
    point: dict[str, object]
    seed: int
    restrictions: tuple[str, ...]
    episode: np.ndarray
    episode_return: np.ndarray
    chosen: np.ndarray
    delta: np.ndarray
    loss: np.ndarray
    q: np.ndarray
    steps: int


class Monitor:
    """Takes reports from any thread, and passes them on one at a time."""

    def __init__(
        self, runs: Sequence[Run], title: str, show: bool, callback: Callable[[Update], None] | None
    ):
        self.bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("left:"),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            refresh_per_second=2,
            speed_estimate_period=120,
            disable=not show,
        )
        self._total = sum(map(weight, runs))
        self._task = self.bar.add_task(title, total=self._total)
        self._callback, self._lock = callback, threading.Lock()
        self._seen: dict[tuple[int, ...], tuple[int, float]] = {}

    def report(self, run: Run, before: int, rows: np.ndarray, steps: int, played: bool) -> None:
        with self._lock:
            seen, done = self._seen.get(run.place, (0, 0.0))  # a batch that is run again repeats episodes
            before, rows = max(before, seen), rows[max(0, seen - before) :]
            share = max(done, (before + len(rows)) / run.episodes, steps / (run.steps or np.inf))
            self._seen[run.place] = before + len(rows), share
            if not played:  # restored work shortens the job, and says nothing about its pace
                self._total -= weight(run) * (share - done)
                self.bar.update(self._task, total=self._total)
                return
            self.bar.advance(self._task, weight(run) * (share - done))
            if self._callback and len(rows):
                record = Record.from_rows(rows, len(run.restrictions))
                update = Update(
                    method=run.method,
                    point=run.point,
                    seed=run.seed,
                    restrictions=run.restrictions.names,
                    episode=before + 1 + np.arange(len(rows)),
                    episode_return=record.raw_return,
                    chosen=record.chosen.astype(int),
                    delta=record.delta,
                    loss=record.loss,
                    q=record.q,
                    steps=steps,
                )
                self._callback(update)

    def finish(self) -> None:
        self.bar.update(self._task, total=1, completed=1)
