"""The compiled loop for lanes that differ only in traced settings."""

import copy
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from csrl_jax.control import Strategy
from csrl_jax.evaluation import greedy_returns
from csrl_jax.loop import Loop, State
from csrl_jax.problem import Problem
from csrl_jax.restriction_sets import Restrictions
from csrl_jax.runner.layout import Layout
from csrl_jax.team import Settings, Team

CPU_OPTIONS: dict[str, Any] = {
    # Cores are filled with whole seeds. At these sizes, splitting one product among them, or
    # handing it to a kernel library, costs more than it gains.
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_experimental_ynn_fusion_type": "",
    # Splitting a large operation inside `as_one_kernel` would also fail to compile.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}


def compiler_options() -> dict[str, Any]:
    return CPU_OPTIONS if jax.default_backend() == "cpu" else {}


def keep_compilations() -> None:
    """Turn on JAX's cache of compiled programs, unless the user has chosen a place for it."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(root / "csrl-jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
        compilation_cache.reset_cache()


class Program:
    """Starts and advances batches of lanes, from any thread.

    With `batch=None` a batch is one lane, run as it is. Otherwise it is `batch` lanes under `vmap`.
    """

    def __init__(self, problem: Problem, restrictions: Restrictions, example: Settings, batch: int | None):
        self.problem, self.restrictions, self.example = problem, restrictions, example
        self.layout = Layout(batch)
        self._shapes = problem.shapes(restrictions)
        self._init = jax.jit(self.init).trace(example)
        self._evaluate = jax.jit(self.greedy_returns, static_argnums=2, compiler_options=compiler_options())
        self._lock = threading.Lock()
        self._compiled: tuple[Any, Any] | None = None

    def laid_out(self, layout: Layout) -> "Program":
        """The same program for other batches. What concerns a single lane is not traced again."""
        other = copy.copy(self)
        other.layout, other._lock, other._compiled = layout, threading.Lock(), None
        return other

    def loop(self, settings: Settings) -> Loop:
        strategy = Strategy(vectorised=self.layout.batch is not None)
        return Loop(self.problem, Team(settings, self.restrictions, self._shapes, strategy))

    def init(self, settings: Settings) -> State:
        return Loop(self.problem, Team(settings, self.restrictions, self._shapes, Strategy())).init()

    @property
    def state_spec(self) -> State:
        """The shapes of one lane's state. Nothing is allocated."""
        return self._init.out_info

    def chunk(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """The function `(settings, state, episodes, rounds) -> (state, log)`, and its argument types."""

        def run(settings: Settings, state: State, episodes: jax.Array, rounds: jax.Array) -> Any:
            return self.loop(settings).run(state, episodes, rounds)

        count = jax.ShapeDtypeStruct((), jnp.int32)
        return self.layout.spread(run), (*self.layout.specs((self.example, self.state_spec, count)), count)

    def compile(self) -> tuple[Any, Any]:
        """Compile once, whichever thread asks first."""
        with self._lock:
            if self._compiled is None:
                function, specs = self.chunk()
                run = self.layout.lower(jax.jit(function, donate_argnums=1).trace(*specs))
                self._compiled = self._init.lower().compile(), run.compile(compiler_options())
            return self._compiled

    def start(self, settings: Settings) -> State:
        """A lane's first state. It is made alone, so it depends on the seed and not on the batch."""
        return self.compile()[0](settings)

    def advance(self, settings: Any, states: Any, episodes: Any, rounds: int) -> tuple[Any, Any]:
        """One chunk for a batch made by `join`. `states` is consumed."""
        return self.compile()[1](settings, states, episodes, np.int32(rounds))

    def join(self, lanes: Sequence[Any]) -> Any:
        return self.layout.join(lanes)

    @staticmethod
    def progress(states: State) -> tuple[Any, Any]:
        """The episodes played with each restriction, and the `Status`."""
        return states.bandit.tally.uses, states.status

    def greedy_returns(self, settings: Settings, state: State, episodes: int) -> jax.Array:
        """`float[K, episodes]`."""
        learner, states = settings.learner, state.learners.states
        return greedy_returns(
            self.problem, self.restrictions, learner, states, seed=settings.seed, episodes=episodes
        )

    def evaluate(self, settings: Settings, state: State, episodes: int) -> np.ndarray:
        """Each learner's mean greedy return, `float[K]`."""
        return np.asarray(self._evaluate(settings, state, episodes)).mean(-1)
