"""The compiled loop for lanes that differ only in traced settings."""

import os
import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from csrl_jax.control import LANES, Strategy
from csrl_jax.evaluation import greedy_returns
from csrl_jax.loop import Loop, State
from csrl_jax.problem import Problem
from csrl_jax.restriction_sets import Restrictions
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
    """Starts and advances batches of lanes.

    With `batch=None` a batch is one lane, run as it is. Otherwise it is `batch` lanes under
    `vmap`. It runs on the calling thread's default device.
    """

    def __init__(self, problem: Problem, restrictions: Restrictions, example: Settings, batch: int | None):
        self.problem, self.restrictions, self.example, self.batch = problem, restrictions, example, batch
        self._lock = threading.Lock()
        self._compiled: dict[Any, tuple[Any, Any]] = {}
        self._init = jax.jit(lambda settings: self.loop(settings).init())
        self._evaluate = jax.jit(self._greedy_returns, static_argnums=2, compiler_options=compiler_options())

    def loop(self, settings: Settings) -> Loop:
        strategy = Strategy(vectorised=self.batch is not None)
        return Loop(self.problem, Team(settings, self.restrictions, self._shapes, strategy))

    @cached_property
    def _shapes(self) -> Any:
        return self.problem.shapes(self.restrictions)

    @cached_property
    def state_spec(self) -> State:
        """The shapes of one lane's state. Nothing is allocated."""
        return self._init.eval_shape(self.example)

    def chunk(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """The function `(settings, state, episodes, rounds) -> (state, log)`, and its argument types."""

        def run(settings: Settings, state: State, episodes: jax.Array, rounds: jax.Array) -> Any:
            return self.loop(settings).run(state, episodes, rounds)

        count = jax.ShapeDtypeStruct((), jnp.int32)
        specs = (self.example, self.state_spec, count)
        if self.batch is None:
            return run, (*specs, count)
        specs = jax.tree.map(lambda x: jax.ShapeDtypeStruct((self.batch, *x.shape), x.dtype), specs)
        return jax.vmap(run, in_axes=(0, 0, 0, None), axis_name=LANES), (*specs, count)

    @cached_property
    def _run(self) -> tuple[Any, tuple[Any, ...]]:
        function, specs = self.chunk()
        return jax.jit(function, donate_argnums=1, compiler_options=compiler_options()), specs

    def compile(self) -> tuple[Any, Any]:
        """Compile once per device, whichever thread asks first."""
        device = jax.config.values["jax_default_device"]
        with self._lock:
            if device not in self._compiled:
                run, specs = self._run
                self._compiled[device] = self._init.lower(self.example).compile(), run.lower(*specs).compile()
            return self._compiled[device]

    def start(self, settings: Settings) -> State:
        """A lane's first state. It is made alone, so it depends on the seed and not on the batch."""
        return self.compile()[0](settings)

    def advance(self, settings: Any, states: Any, episodes: Any, rounds: int) -> tuple[Any, Any]:
        """One chunk for a batch made by `join`. `states` is consumed."""
        return self.compile()[1](settings, states, episodes, np.int32(rounds))

    def join(self, lanes: Sequence[Any]) -> Any:
        """One tree per lane as a batch on the device. A short batch repeats its last lane."""
        if self.batch is None:
            return jax.tree.map(jnp.array, lanes[0])
        padded = [*lanes, *[lanes[-1]] * (self.batch - len(lanes))]
        return jax.tree.map(lambda *xs: jnp.stack(xs), *padded)

    def part(self, batch: Any, lane: int) -> Any:
        """One lane of a batch."""
        return batch if self.batch is None else jax.tree.map(lambda x: x[lane], batch)

    def _greedy_returns(self, settings: Settings, states: Any, episodes: int) -> jax.Array:
        return greedy_returns(
            self.problem, self.restrictions, settings.learner, states, seed=settings.seed, episodes=episodes
        )

    def evaluate(self, settings: Settings, state: State, episodes: int) -> np.ndarray:
        """Each learner's mean greedy return, `float[K]`."""
        return np.asarray(self._evaluate(settings, state.learners.states, episodes)).mean(-1)
