"""How a JAX peer is compiled, trained and timed."""

import importlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scripts.benchmarks import apart, matched


class Peer(NamedTuple):
    """One seed of a learner.

    Attributes:
        turn: plays one or more steps in each of the seed's environments, and makes the updates that follow.
        counts: the updates and the steps so far.
        ends: whether each stored step ended its episode, if it has a replay.
        turns: calls of `turn` in one compiled loop.
    """

    init: Callable[[jax.Array], Any]
    turn: Callable[[Any], Any]
    counts: Callable[[Any], tuple[Any, Any]]
    ends: Callable[[Any], Any] | None = None
    turns: int = 100


def epsilon(steps: jax.Array) -> jax.Array:
    return jnp.maximum(matched.EPSILON_DECAY ** jnp.maximum(steps - matched.WARMUP, 0), matched.EPSILON_FLOOR)


def load(name: str) -> Peer:
    """The peer `module:function`, or `module:function:argument`."""
    module, function, *arguments = name.split(":")
    return getattr(importlib.import_module(f"scripts.benchmarks.peers.{module}"), function)(*arguments)


def compiled(
    name: str, seeds: np.ndarray, options: dict[str, Any] | None = None
) -> tuple[Peer, Any, Any, float]:
    """The peer, its `init` and loop for `seeds` of this shape, and the time that XLA took."""
    peer = load(name)

    def init(seed: jax.Array) -> Any:
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), peer.init(jax.random.PRNGKey(seed)))

    def loop(state: Any) -> Any:
        return jax.lax.fori_loop(0, peer.turns, lambda _, state: peer.turn(state), state)

    started, lift = time.perf_counter(), jax.vmap if seeds.ndim else lambda function: function
    start = jax.jit(lift(init)).lower(seeds).compile()
    advance = jax.jit(lift(loop), donate_argnums=0).lower(start(seeds)).compile(options)
    return peer, start, advance, time.perf_counter() - started


def _counts(peer: Peer, state: Any) -> np.ndarray:
    return np.array([np.sum(x) for x in jax.device_get(peer.counts(state))])


def _figures(compile_seconds: float, rates: np.ndarray) -> dict[str, Any]:
    return {"compile_seconds": compile_seconds, "updates_per_second": rates[0], "steps_per_second": rates[1]}


def pace(
    name: str, seeds: int | list[int], seconds: float, options: dict[str, Any] | None = None
) -> dict[str, Any]:
    """The steady rates of one seed, or of a list of them under `vmap`."""
    numbers = np.asarray(seeds, np.int32)
    peer, start, advance, compile_seconds = compiled(name, numbers, options)
    state = start(numbers)
    while (before := _counts(peer, state))[1] < matched.WARMUP * numbers.size:
        state = advance(state)
    apart.start_together()
    started, used = time.perf_counter(), time.process_time()
    while time.perf_counter() - started < seconds:
        state = jax.block_until_ready(advance(state))
    counts = _counts(peer, state) - before
    figures = _figures(compile_seconds, counts / (time.perf_counter() - started))
    return figures | {"steps_per_cpu_second": counts[1] / (time.process_time() - used)}


def learn(name: str, seeds: list[int], steps: int) -> dict[str, Any]:
    """Train the seeds one after another. `steps` must fit in the replay, from which episodes are read."""
    peer, start, advance, compile_seconds = compiled(name, np.zeros((), np.int32))
    assert peer.ends
    apart.start_together()
    started, counts, returns = time.perf_counter(), np.zeros(2), []
    for seed in seeds:
        state = start(np.int32(seed))
        for _ in range(steps // peer.turns):
            state = advance(state)
        counts += _counts(peer, state)
        ends = np.flatnonzero(np.ravel(peer.ends(state))[:steps]) + 1
        returns.append(matched.late_return(np.diff(ends, prepend=0), steps))
    return _figures(compile_seconds, counts / (time.perf_counter() - started)) | {"returns": returns}
