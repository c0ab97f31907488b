"""Batches as Ray tasks. Nodes get traced programs and send back chunks; only the driver touches files."""

import contextlib
import logging
import socket
import threading
from collections.abc import Iterator, Sequence
from importlib import metadata
from typing import Any

import jax
import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from csrl_jax.base import caches
from csrl_jax.base.errors import InputError
from csrl_jax.base.resources import device_bytes
from csrl_jax.loop.methods import Run
from csrl_jax.native import build
from csrl_jax.results.collect import RunOutput
from csrl_jax.runner.batches import Chunks, Job, Worker, play
from csrl_jax.runner.exported import ExportedProgram, pack, unpack
from csrl_jax.runner.plan import Capacity, batch_bytes
from csrl_jax.runner.program import Program

_ATTEMPTS = 5
_BACKLOG = 8
"""A task waits while this many of its chunks are unread."""
_CONNECT_SECONDS = 3.0
_POLL_SECONDS = 0.25
_LOST = (
    exceptions.WorkerCrashedError,
    exceptions.NodeDiedError,
    exceptions.LocalRayletDiedError,
    exceptions.ObjectLostError,
    exceptions.OutOfMemoryError,
)


def _versions() -> str:
    return ", ".join(f"{name} {metadata.version(name)}" for name in ("csrl-jax", "jax", "jaxlib"))


def _check_versions(driver: str) -> None:
    if (node := _versions()) != driver:
        raise InputError(f"The node {socket.gethostname()} has {node}, but the driver has {driver}.")


def _describe_gpu(versions: str) -> tuple[str, int]:
    """On a node: the platform to trace for, and the memory of the task's GPU."""
    _check_versions(versions)
    if (memory := device_bytes()) is None:
        raise InputError(
            f"Ray gives the node {socket.gethostname()} a GPU, but its JAX finds none. "
            "Install JAX for that GPU, or start the node with --num-gpus=0."
        )
    return jax.export.default_export_platform(), memory


def _has_kernel(versions: str) -> bool:
    """On a node: build the native kernel for its processor."""
    _check_versions(versions)
    return build.load()


def _play_batch(versions: str, exported: ExportedProgram, job: Job) -> Chunks:
    """On a node: do a job. Settings and states are lists of leaves."""
    _check_versions(versions)
    with caches.compilations():
        for chunk in play(unpack(exported), job):
            yield chunk._replace(states=jax.device_get(chunk.states) if chunk.due else None)


def _get(reference: ray.ObjectRef) -> Any:
    """A task's result, or the mistake that it found as a plain `InputError`."""
    try:
        return ray.get(reference)
    except exceptions.RayTaskError as error:
        if isinstance(error.cause, InputError):
            raise InputError(str(error.cause)) from None
        if "ModuleNotFoundError" in error.traceback_str:
            missing = error.traceback_str.strip().splitlines()[-1]
            raise InputError(f"Install csrl-jax on every node of the cluster. ({missing})") from None
        raise


class Cluster:
    """A connected Ray cluster, as an `Executor`. If it has GPUs each task takes one, and otherwise a core."""

    def __init__(self) -> None:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        unit = "GPU" if any(node.get("GPU", 0) >= 1 for node in nodes) else "CPU"
        nodes = [node for node in nodes if node.get(unit, 0) >= 1]
        if not nodes:
            raise InputError("The cluster has no node with a CPU or a GPU. Start its workers first.")
        self._versions, self._exporteds = _versions(), dict[Program, ray.ObjectRef]()
        self._slots = sum(int(node[unit]) for node in nodes)
        self._memory = int(max(node.get("memory", 0) for node in nodes))
        self.backend = self._platform = unit.lower()

        variables = {"JAX_ENABLE_X64": str(int(jax.config.values["jax_enable_x64"]))}
        if unit == "CPU":  # XLA would hand small operations to a thread for each of the node's cores
            variables |= {"JAX_PLATFORMS": "cpu", "PJRT_NPROC": "1"}
        # Ray's own retries need a task to yield the same chunks again, and ours depend on the clock.
        options: dict[str, Any] = {
            "num_cpus": int(unit == "CPU"),
            "num_gpus": int(unit == "GPU"),
            "max_retries": 0,
            "runtime_env": {"env_vars": variables},
        }
        backlog: dict[str, Any] = {"_generator_backpressure_num_objects": _BACKLOG}
        free: dict[str, Any] = options | {"num_cpus": 0}
        self._probe, self._kernel = ray.remote(**free)(_has_kernel), dict[str, bool]()
        self._task = ray.remote(**options, **backlog)(_play_batch)
        if unit == "GPU":
            self._platform, memory = _get(ray.remote(**options)(_describe_gpu).remote(self._versions))
            self._memory = min(memory, *(int(node.get("memory", 0) / node[unit]) for node in nodes))

    def capacity(self, vectorised: bool, kept: int) -> Capacity:
        return Capacity(self.backend, (), self._slots, self._memory, pooled=False, kernel=self._has_kernel)

    def _has_kernel(self) -> bool:
        """Whether every node can build the native kernel. All runs of a sweep take the same path."""
        if self.backend != "cpu" or not build.is_wanted():
            return False
        nodes = [
            node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1
        ]
        asked = {
            node: self._probe.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=True)
            ).remote(self._versions)
            for node in nodes
            if node not in self._kernel
        }
        self._kernel |= {node: _get(answer) for node, answer in asked.items()}
        return all(self._kernel.values())

    def prepare(self, program: Program, evaluate: int) -> None:
        if program not in self._exporteds:
            self._exporteds[program] = ray.put(pack(program, self._platform, evaluate))

    def play(self, program: Program, job: Job, stop: threading.Event | None = None) -> Chunks:
        """The chunks of one task, which is cancelled if they are dropped or `stop` is set."""
        job = job._replace(
            settings=[jax.tree.leaves(settings) for settings in job.settings],
            states=[jax.tree.leaves(job.states.pop(0)) or None for _ in job.settings],
        )
        task = self._task.options(memory=batch_bytes(program))
        stream: Any = task.remote(self._versions, self._exporteds[program], job)
        del job
        structure: Any = jax.tree.structure(program.state_spec)
        try:
            while not (stop and stop.is_set()):
                if ray.wait([stream], timeout=_POLL_SECONDS, fetch_local=False)[0]:
                    chunk = _get(next(stream))
                    yield chunk._replace(states=chunk.states and structure.unflatten(chunk.states))
                    if chunk.evaluations is not None:
                        return
                    del chunk  # or its states would stay in this node's memory
        finally:
            ray.cancel(stream)

    def run(self, worker: Worker, program: Program, runs: Sequence[Run]) -> list[RunOutput]:
        """Run a batch, and again from its last checkpoint if its worker or node is lost."""
        for _ in range(_ATTEMPTS):
            try:
                return worker.run(program, runs, lambda job: self.play(program, job, worker.stop))
            except _LOST as error:
                cause = str(error).strip().splitlines()[0]
        raise InputError(f"The cluster lost the batch of {runs[0]} {_ATTEMPTS} times. {cause}")


@contextlib.contextmanager
def connect(address: str) -> Iterator[Cluster]:
    """Join the cluster at `address` for a while. A connection that the user made is used, and kept."""
    if ray.is_initialized():
        if address not in ("auto", current := ray.get_runtime_context().gcs_address):
            raise InputError(
                f"This process is connected to the Ray cluster at {current}, not {address}. "
                'Pass cluster="auto", or call ray.shutdown() first.'
            )
        yield Cluster()
        return
    try:
        if address != "auto":  # Ray itself would keep trying for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.WARNING)
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot join a Ray cluster at {address}: {error}") from None
    try:
        yield Cluster()
    finally:
        ray.shutdown()
