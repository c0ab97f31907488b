"""Fitting a sweep's lanes to the machine: which share a program, and how many run at once."""

import itertools
import math
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil

from csrl_jax import trees
from csrl_jax.errors import InputError
from csrl_jax.loop import LOG_SIZE, Record
from csrl_jax.problem import Problem
from csrl_jax.runner.methods import Lane
from csrl_jax.runner.program import Program

_COPIES = 3
"""A lane's state is held this many times at worst: itself, scratch space, and a checkpoint."""
_ADVICE = (
    "Use fewer seeds, episodes or grid points, or a smaller replay_size or network. Nothing was started."
)


def cores() -> int:
    """The CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def gibibytes(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB"


def _host_bytes() -> int:
    """Free memory, within a container's limit if there is one."""
    free, limit = psutil.virtual_memory().available, Path("/sys/fs/cgroup/memory.max")
    if limit.is_file() and (text := limit.read_text().strip()).isdigit():
        return min(free, int(text) - psutil.Process().memory_info().rss)
    return free


def _device_bytes(kept: int) -> int:
    """The memory that each device can give to batches, when the host keeps `kept` bytes of results."""
    stats = jax.local_devices()[0].memory_stats()
    if not stats:
        return _host_bytes() - kept
    return stats["bytes_limit"] - stats["bytes_in_use"]


def results_bytes(lanes: int, episodes: int, curves: int) -> int:
    """Check that a sweep's results fit in memory. `curves` is the number of per-learner columns."""
    size = lanes * (episodes * 4 * (len(Record._fields) + curves) + 2**12)
    if size > (available := _host_bytes()):
        raise InputError(
            f"The results of {lanes:,} runs of {episodes:,} episodes need {gibibytes(size)} of memory, "
            f"and {gibibytes(available)} is free. {_ADVICE}"
        )
    return size


@dataclass(frozen=True)
class Plan:
    """Batches in the order in which they start, and the device of each thread that runs them."""

    batches: list[tuple[Program, list[Lane]]]
    devices: list[Any]
    memory: int

    @property
    def programs(self) -> list[Program]:
        return list(dict.fromkeys(program for program, _ in self.batches))

    def check_disk(self, directory: Path) -> None:
        needed = sum(len(lanes) * trees.size_in_bytes(program.state_spec) for program, lanes in self.batches)
        written = sum(path.stat().st_size for path in directory.glob("checkpoints/*.npz"))
        if needed - written > (free := shutil.disk_usage(directory).free):
            raise InputError(
                f"The checkpoints need {gibibytes(needed)} in {directory}, "
                f"and {gibibytes(free)} is free. {_ADVICE}"
            )

    def estimate_seconds(self, probe_seconds: float = 3.0) -> float:
        """Extrapolate from the pace that each program reaches in a few seconds."""
        pace: dict[Program, float] = {}
        for program, lanes in dict(self.batches).items():
            settings = program.join([lane.settings for lane in lanes])
            states = program.join([program.start(lane.settings) for lane in lanes])
            played, deadline = 0, time.monotonic() + probe_seconds
            while program not in pace or (time.monotonic() < deadline and played < lanes[0].episodes):
                more, started = min(played + 1, LOG_SIZE), time.monotonic()
                played += more
                goals = program.join([np.int32(played)])
                states = jax.block_until_ready(program.advance(settings, states, goals, 2**30)[0])
                pace[program] = (time.monotonic() - started) / more
        return sum(pace[program] * lanes[0].episodes for program, lanes in self.batches) / len(self.devices)


def weight(lane: Lane) -> float:
    """The rough cost of one of the lane's episodes, to order the work and to estimate the time left."""
    return 2.0 + float((~lane.restrictions.single_action).sum())


def make_plan(problem: Problem, lanes: Sequence[Lane], batch: int | None) -> Plan:
    """On a CPU, one lane per core at a time. Otherwise, or if `batch` is given, lanes under `vmap`."""
    groups = defaultdict(list)
    for lane in lanes:
        shapes = tuple(leaf.shape for leaf in jax.tree.leaves(lane.settings))
        groups[lane.restrictions, jax.tree.structure(lane.settings), shapes].append(lane)

    alone, devices = batch is None and jax.default_backend() == "cpu", jax.local_devices()
    curves = max(
        0 if lane.settings.learner.train_every is None else 2 * len(lane.restrictions) for lane in lanes
    )
    kept = results_bytes(len(lanes), max(lane.episodes for lane in lanes), curves)
    available = _device_bytes(kept)
    batches, largest = [], 0
    for members in groups.values():
        first = members[0]
        program = Program(problem, first.restrictions, first.settings, None)
        each, size = _COPIES * trees.size_in_bytes(program.state_spec), 1
        if not alone:
            most = batch or max(1, min(available // each, math.ceil(len(members) / len(devices))))
            size = math.ceil(len(members) / math.ceil(len(members) / most))
            program = Program(problem, first.restrictions, first.settings, size)
        if size * each > available:
            raise InputError(
                f"A batch of {size} of {first.method!r} needs {gibibytes(size * each)} of memory, "
                f"and {gibibytes(available)} is free. {_ADVICE}"
            )
        largest = max(largest, size * each)
        batches += [(program, members[i : i + size]) for i in range(0, len(members), size)]
    batches.sort(key=lambda item: -weight(item[1][0]) * item[1][0].episodes)
    if jax.default_backend() == "cpu":  # its devices share the cores and the memory
        devices = list(itertools.islice(itertools.cycle(devices), min(cores(), available // largest)))
    devices = devices[: len(batches)]
    return Plan(batches, devices, kept + len(devices) * largest)
