"""Fitting a sweep's runs to the machine: which share a program, and how many run at once."""

import math
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax

from csrl_jax.base import contexts, trees, xla
from csrl_jax.base.errors import InputError
from csrl_jax.base.resources import cores, device_bytes, gibibytes, host_bytes
from csrl_jax.learners.protocol import is_shared
from csrl_jax.loop.methods import UNLIMITED, Run
from csrl_jax.loop.problem import Problem
from csrl_jax.loop.state import Record
from csrl_jax.native import build
from csrl_jax.runner.layout import Layout
from csrl_jax.runner.program import Program

_COPIES = 3
"""A run's state is held this many times at worst: itself, a copy that XLA makes, and a checkpoint."""
_LAUNCH_BYTES = 2**29
"""A GPU updates about this many bytes in the time that it takes to launch one step's hundred kernels."""
_USUAL_LENGTH = 100
"""A guess at an episode's steps, which only weighs a run limited by steps against one that is not."""
_ADVICE = (
    "Use fewer seeds, episodes, steps or grid points, or a smaller parallel, replay_size or network. "
    "Nothing was started."
)


class Capacity(NamedTuple):
    """What there is to run batches on.

    Attributes:
        devices: those that share each vectorised batch. A cluster's task has one, which is not listed.
        slots: the batches that can run at once, if memory allows.
        memory: the bytes that a batch may take on each device.
        pooled: whether all slots draw on that same memory.
        kernel: says whether runs can use the native kernel, which it may have to build.
    """

    backend: str
    devices: tuple[Any, ...]
    slots: int
    memory: int
    pooled: bool
    kernel: Callable[[], bool] = build.is_available


def local_capacity(vectorised: bool, kept: int) -> Capacity:
    """This machine's, when the host keeps `kept` bytes of results."""
    backend = contexts.backend()
    devices = contexts.devices() if vectorised or backend != "cpu" else ()
    devices = devices[:1] if xla.plain.value else devices
    count = max(1, len(devices))
    share = (host_bytes() - kept) // count  # an accelerator's states also pass through the host
    if backend == "cpu":
        return Capacity(backend, devices, max(1, cores() // count), share, pooled=True)
    return Capacity(backend, devices, 1, min(share, device_bytes() or share), pooled=False)


def fewest_episodes(problem: Problem, runs: Sequence[Run]) -> int:
    """The episodes that results must hold for each run, even if all of them last to the time limit."""
    longest = max(1, int(min(getattr(problem.params, "max_steps_in_episode", UNLIMITED), UNLIMITED)))
    return max(min(run.episodes, run.steps // longest) if run.steps else run.episodes for run in runs)


def _episode_bytes(curves: int) -> int:
    return 4 * (len(Record._fields) + curves)


def results_bytes(runs: int, episodes: int, curves: int) -> int:
    """Check that a sweep's results fit in memory. `curves` is the number of per-learner columns."""
    size = runs * (episodes * _episode_bytes(curves) + 2**12)
    if size > (available := host_bytes()):
        raise InputError(
            f"The results of {runs:,} runs of {episodes:,} episodes need {gibibytes(size)} of memory, "
            f"and {gibibytes(available)} is free. {_ADVICE}"
        )
    return size


@dataclass(frozen=True)
class Plan:
    """Batches in the order in which they start, how many run at once, and their memory in all.

    `room` is the most episodes per run whose results would fit in the memory that is left.
    """

    batches: list[tuple[Program, list[Run]]]
    slots: int
    memory: int
    room: int

    @property
    def programs(self) -> list[Program]:
        return list(dict.fromkeys(program for program, _ in self.batches))

    @property
    def kernels(self) -> dict[str, str]:
        """What computes each method's learners: `"native"`, `"jax"`, or `"both"` over its grid."""
        used = defaultdict(set)
        for program, runs in self.batches:
            for run in runs:
                used[run.method].add("native" if program.native else "jax")
        return {method: names.pop() if len(names) == 1 else "both" for method, names in sorted(used.items())}

    def check_disk(self, directory: Path) -> None:
        needed = sum(len(runs) * trees.size_in_bytes(program.state_spec) for program, runs in self.batches)
        written = sum(path.stat().st_size for path in directory.glob("checkpoints/*.npz"))
        if needed - written > (free := shutil.disk_usage(directory).free):
            raise InputError(
                f"The checkpoints need {gibibytes(needed)} in {directory}, "
                f"and {gibibytes(free)} is free. {_ADVICE}"
            )


def weight(run: Run) -> float:
    """The rough cost of a whole run, to order the work and to estimate the time left."""
    learners = 2 if is_shared(run.settings.learner) else (~run.restrictions.single_action).sum()
    return (2.0 + float(learners)) * min(run.episodes, (run.steps or math.inf) / _USUAL_LENGTH)


def batch_bytes(program: Program, limit: float = math.inf) -> int:
    """The memory that a batch needs on each of its devices, or just its states' if that passes `limit`.

    Tracing a planner makes tables, so what cannot fit is not traced.
    """
    states = (program.layout.batch or 1) * _COPIES * trees.size_in_bytes(program.state_spec)
    return states if states > limit else states + program.working_bytes


def _step_bytes(single: Program) -> float:
    """About what a run's updates write in a step, before any learner is dropped."""
    learner, share = single.example.learner, single.stack_sizes[0] / len(single.restrictions)
    rate = getattr(learner, "updates", 1) / learner.traits.train_every
    return trees.size_in_bytes(single.state_spec.learners) * share * rate


def _parts(single: Program, runs: list[Run], backend: str) -> list[list[Run]]:
    """The sets of runs that may share a batch.

    A batch's stack shrinks only as far as its fullest run's. So where it can shrink, runs that drop
    learners under different rules, or never, are kept apart. On an accelerator, small stacks are not.
    """
    if len(single.stack_sizes) == 1:
        return [runs]
    by_rule = defaultdict(list)
    for run in runs:
        by_rule[tuple(map(float, jax.tree.leaves(run.settings.elimination)))].append(run)
    small = backend != "cpu" and len(runs) / len(by_rule) * _step_bytes(single) < _LAUNCH_BYTES
    return [runs] if small else list(by_rule.values())


def _vectorised(
    single: Program, runs: list[Run], batch: int | None, capacity: Capacity
) -> Iterator[tuple[Program, list[Run]]]:
    """Programs for even batches that fit, each with its runs."""
    programs = dict[Layout, Program]()
    for part in _parts(single, runs, capacity.backend):
        devices = capacity.devices[: len(part)]
        each = math.ceil(len(part) / max(1, len(devices)))
        most = batch or math.ceil(each / capacity.slots)
        while True:
            layout = Layout(size := math.ceil(each / math.ceil(each / most)), devices)
            program = programs.setdefault(layout, single.laid_out(layout))
            if batch or size == 1 or (needed := batch_bytes(program, capacity.memory)) <= capacity.memory:
                break
            most = max(1, size * capacity.memory // needed)
        yield program, part


def make_plan(
    problem: Problem, runs: Sequence[Run], batch: int | None, measure: Callable[[bool, int], Capacity]
) -> Plan:
    """On a CPU, one run per core at a time. Otherwise, or if `batch` is given, runs under `vmap`.

    `measure` has the arguments of `local_capacity`.
    """
    groups = defaultdict(list)
    for run in runs:
        shapes = tuple(leaf.shape for leaf in jax.tree.leaves(run.settings))
        form = jax.tree.structure(run.settings), shapes, run.parallel, repr(run.env_changes)
        groups[run.restrictions, form].append(run)

    curves = max(
        (2 * (not run.settings.learner.traits.plans) + run.settings.is_randomised) * len(run.restrictions)
        for run in runs
    )
    episodes = fewest_episodes(problem, runs)
    kept = results_bytes(len(runs), episodes, curves)
    capacity = measure(batch is not None, kept)
    batches, largest = [], 0
    for members in groups.values():
        first, vectorised = members[0], batch is not None or capacity.backend != "cpu"
        program = Program(
            problem.changed(first.env_changes),
            first.restrictions,
            first.settings,
            1 if vectorised else None,
            capacity.kernel,
            first.parallel,
        )
        parts = _vectorised(program, members, batch, capacity) if vectorised else [(program, members)]
        for program, part in parts:
            needed, width = batch_bytes(program, capacity.memory), program.layout.width
            if needed > capacity.memory:
                raise InputError(
                    f"A batch of {program.layout.batch or 1} of {part[0].method!r} needs {gibibytes(needed)} "
                    f"of memory, and {gibibytes(capacity.memory)} is free. {_ADVICE}"
                )
            largest = max(largest, needed)
            batches += [(program, part[i : i + width]) for i in range(0, len(part), width)]
    batches.sort(key=lambda item: -weight(item[1][0]))
    slots = min(capacity.slots, len(batches), capacity.memory // largest if capacity.pooled else len(batches))
    working = slots * largest * max(1, len(capacity.devices))
    spare = max(0, host_bytes() - kept - working * capacity.pooled)
    return Plan(batches, slots, kept + working, episodes + spare // (len(runs) * _episode_bytes(curves)))
