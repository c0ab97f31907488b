"""A program as StableHLO over plain lists of arrays, which runs without the code that it came from."""

import functools
import socket
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from csrl_jax.base.contexts import compiler_options
from csrl_jax.base.errors import InputError
from csrl_jax.loop.evaluation import Cursor
from csrl_jax.native import build
from csrl_jax.runner.layout import Layout
from csrl_jax.runner.program import Program

Leaves = list[jax.Array]


class ExportedProgram(NamedTuple):
    """A program's serialised functions.

    Attributes:
        chunks: the chunk for each size of the stack, largest first.
        native: whether the chunks call the native kernel.
        evaluation: `begin_evaluation` and `evaluate`; None if nothing is to be evaluated.
        progress: the places, among a state's leaves, of what `Program.progress` gives.
    """

    init: bytes
    chunks: tuple[tuple[int, bytes], ...]
    native: bool
    evaluation: tuple[bytes, bytes] | None
    batch: int | None
    parallel: int
    progress: tuple[int, ...]


def pack(program: Program, platform: str, evaluate: int) -> ExportedProgram:
    """Trace a program for `platform`, which this machine need not have."""
    settings: Any = jax.tree.structure(program.example)
    state: Any = jax.tree.structure(program.state_spec)
    *trees, goal, rounds = program.chunk()[1]
    allowed = [jax.export.DisabledSafetyCheck.custom_call(build.TARGET)]

    def export(function: Callable[..., object], *specs: object) -> bytes:
        try:
            exporter = jax.export.export(jax.jit(function), platforms=[platform], disabled_checks=allowed)
            return bytes(exporter(*specs).serialize())
        except NotImplementedError as error:
            raise InputError(
                "This sweep cannot be sent to a cluster. The environment and the rules must not call "
                f"back into Python, as `jax.debug.print` and `jax.pure_callback` do. ({error})"
            ) from error

    def init(given: Leaves) -> Leaves:
        return jax.tree.leaves(program.init(settings.unflatten(given)))

    def chunk(size: int, given: Leaves, leaves: Leaves, *counts: jax.Array) -> tuple[Leaves, jax.Array]:
        after, log = program.chunk(size)[0](settings.unflatten(given), state.unflatten(leaves), *counts)
        return jax.tree.leaves(after), log

    def begin(given: Leaves, leaves: Leaves, k: jax.Array) -> Cursor:
        return program.first_cursor(settings.unflatten(given), state.unflatten(leaves), k, evaluate)

    def evaluation() -> tuple[bytes, bytes]:
        specs, cursor = jax.tree.flatten(jax.eval_shape(begin, *run, rounds))

        def go_on(given: Leaves, leaves: Leaves, k: jax.Array, at: Leaves, steps: jax.Array) -> Leaves:
            trained = settings.unflatten(given), state.unflatten(leaves)
            return jax.tree.leaves(program.next_cursor(*trained, k, jax.tree.unflatten(cursor, at), steps))

        first = export(lambda *arguments: jax.tree.leaves(begin(*arguments)), *run, rounds)
        return first, export(go_on, *run, rounds, specs, rounds)

    run = jax.tree.leaves(program.example), jax.tree.leaves(program.state_spec)
    return ExportedProgram(
        init=export(init, run[0]),
        chunks=tuple(
            (size, export(functools.partial(chunk, size), *map(jax.tree.leaves, trees), goal, rounds))
            for size in program.stack_sizes
        ),
        native=program.native,
        evaluation=evaluation() if evaluate else None,
        batch=program.layout.batch,
        parallel=program.parallel,
        progress=program.progress(state.unflatten(range(state.num_leaves))),
    )


def _load(serialised: bytes, **options: Any) -> jax.stages.Compiled:
    exported: Any = jax.export.deserialize(bytearray(serialised))
    specs, _ = exported.in_tree.unflatten([jax.ShapeDtypeStruct(x.shape, x.dtype) for x in exported.in_avals])
    return jax.jit(exported.call, **options).lower(*specs).compile()


class ImportedProgram:
    """An exported program compiled for this machine, with those methods of `Program` that `play` needs."""

    def __init__(self, exported: ExportedProgram):
        if exported.native and not build.load():
            raise InputError(
                f"The node {socket.gethostname()} joined during the sweep, and cannot build the native "
                "kernel. Give it a C++ compiler, or start the sweep again to go on without the kernel."
            )
        options, chunks = compiler_options(), dict(exported.chunks)
        self.stack_sizes, self.parallel = tuple(chunks), exported.parallel
        self.layout, self._places = Layout(exported.batch), exported.progress
        self.start = _load(exported.init)
        self._chunk = functools.cache(
            lambda size: _load(chunks[size], donate_argnums=1, compiler_options=options)
        )
        if exported.evaluation:
            self._begin, self.evaluate = (
                _load(each, compiler_options=options) for each in exported.evaluation
            )

    def advance(
        self, settings: Leaves, states: Leaves, goals: jax.Array, rounds: int, size: int | None
    ) -> tuple[Leaves, jax.Array]:
        return self._chunk(size or self.stack_sizes[0])(settings, states, goals, np.int32(rounds))

    def progress(self, states: Leaves) -> tuple[jax.Array, ...]:
        return tuple(states[place] for place in self._places)

    def begin_evaluation(self, settings: Leaves, state: Leaves, k: np.int32, episodes: int) -> Leaves:
        """The number of episodes is the one that was given to `pack`."""
        return self._begin(settings, state, k)


@functools.lru_cache(maxsize=32)
def unpack(exported: ExportedProgram) -> ImportedProgram:
    """Compile an exported program, once in each process."""
    return ImportedProgram(exported)
