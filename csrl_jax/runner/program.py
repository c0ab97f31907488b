"""The compiled loop for runs that differ only in traced settings."""

import copy
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from csrl_jax.base import contexts, xla
from csrl_jax.base.contexts import compiler_options
from csrl_jax.learners import native
from csrl_jax.loop import accelerator, cpu
from csrl_jax.loop.algorithm import Algorithm
from csrl_jax.loop.evaluation import Cursor, Evaluation
from csrl_jax.loop.problem import Problem
from csrl_jax.loop.simulator import Simulator
from csrl_jax.loop.state import Settings, State
from csrl_jax.native import build
from csrl_jax.rules.sets import Restrictions
from csrl_jax.runner.layout import Layout


class Program:
    """Starts and advances batches of runs, from any thread.

    With `batch=None` a batch is one run, under the CPU driver. Otherwise it is `batch` runs under
    the accelerator driver. `kernel` says whether the native kernel is there, and is asked only if
    it could serve.
    """

    def __init__(
        self,
        problem: Problem,
        restrictions: Restrictions,
        example: Settings,
        batch: int | None,
        kernel: Callable[[], bool] = build.is_available,
        parallel: int = 1,
    ):
        self.parallel = parallel
        self.problem, self.restrictions, self.example = (
            problem.seen_by(example.learner),
            restrictions,
            example,
        )
        self.layout, self.native = Layout(batch), batch is None and native.suits(example.learner) and kernel()
        self._shapes = self.problem.shapes(restrictions)._replace(interleaved=parallel > 1, parallel=parallel)
        self._init = jax.jit(self.init).trace(example)
        self.begin_evaluation = jax.jit(
            self.first_cursor, static_argnums=3, compiler_options=compiler_options()
        )
        self.evaluate = jax.jit(self.next_cursor, compiler_options=compiler_options())
        self._lock = threading.Lock()
        self._compiled: dict[int | None, Any] = {}
        self._traced: dict[int, Any] = {}
        self._working_bytes: dict[int | None, int] = {}

    def laid_out(self, layout: Layout) -> "Program":
        """The same program for other batches. What concerns a single run is not traced again."""
        other = copy.copy(self)
        other.layout, other._lock, other._compiled, other._traced = layout, threading.Lock(), {}, {}
        return other

    def _simulator(self, settings: Settings) -> Simulator:
        algorithm = Algorithm(settings, self.problem, self.restrictions, self._shapes, self.native)
        return Simulator(algorithm, self.parallel)

    @contexts.true_float32()
    def init(self, settings: Settings) -> State:
        return self._simulator(settings).init()

    @property
    def state_spec(self) -> State:
        """The shapes of one run's state. Nothing is allocated."""
        return self._init.out_info

    @property
    def stack_sizes(self) -> tuple[int, ...]:
        """How many learners a chunk may train side by side, largest first. Each size is compiled apart."""
        if self.layout.batch is None:
            return (len(self.restrictions),)
        return accelerator.stack_sizes(self.example, self.restrictions)

    def chunk(self, stack_size: int | None = None) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """The function `(settings, state, goal, rounds) -> (state, log)`, and its argument types."""

        @contexts.true_float32()
        def advance(settings: Settings, *arguments: Any) -> Any:
            if self.layout.batch is None:
                return cpu.run(self._simulator(settings), *arguments)
            return accelerator.run(self._simulator(settings), stack_size or self.stack_sizes[0], *arguments)

        goal, count = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in [(2,), ()])
        return self.layout.spread(advance), (
            *self.layout.specs((self.example, self.state_spec, goal)),
            count,
        )

    def _trace(self, size: int) -> Any:
        if size not in self._traced:
            function, specs = self.chunk(size)
            self._traced[size] = jax.jit(function, donate_argnums=1).trace(*specs)
        return self._traced[size]

    @property
    def working_bytes(self) -> int:
        """What a chunk may hold on a device beside its states. `compile` reuses the trace that this reads."""
        if (batch := self.layout.batch) not in self._working_bytes:
            one = self if len(self.layout.devices) < 2 else self.laid_out(Layout(batch))
            self._working_bytes[batch] = xla.working_bytes(one._trace(self.stack_sizes[0]).jaxpr)
        return self._working_bytes[batch]

    def compile(self, stack_size: int | None = None) -> tuple[Any, Any]:
        """The compiled `init` and chunk. They are compiled once, whichever thread asks first."""
        size = stack_size or self.stack_sizes[0]
        with self._lock:
            if None not in self._compiled:
                self._compiled[None] = self._init.lower().compile()
            if size not in self._compiled:
                self._compiled[size] = self.layout.lower(self._trace(size)).compile(compiler_options())
            return self._compiled[None], self._compiled[size]

    def start(self, settings: Settings) -> State:
        """A run's first state. It is made alone, so it depends on the seed and not on the batch."""
        return self.compile()[0](settings)

    def advance(
        self, settings: Any, states: Any, goals: Any, rounds: int, stack_size: int | None = None
    ) -> tuple[Any, Any]:
        """One chunk for a batch made by `join`. `states` is consumed."""
        return self.compile(stack_size)[1](settings, states, goals, np.int32(rounds))

    def join(self, runs: Sequence[Any]) -> Any:
        return self.layout.join(runs)

    @staticmethod
    def progress(states: State) -> tuple[Any, ...]:
        """The episodes played with each restriction, the `Status`, the steps, and `State.retired`."""
        return states.bandit.tally.uses, states.status, states.steps, states.retired

    @contexts.true_float32()
    def first_cursor(self, settings: Settings, state: State, k: jax.Array, episodes: int) -> Cursor:
        return Evaluation(self.problem, self.restrictions, settings, state, k).begin(episodes)

    @contexts.true_float32()
    def next_cursor(
        self, settings: Settings, state: State, k: jax.Array, cursor: Cursor, steps: jax.Array
    ) -> Cursor:
        return Evaluation(self.problem, self.restrictions, settings, state, k).advance(cursor, steps)
