"""How a JAX peer is compiled, trained and timed."""

import importlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scripts.benchmarks import apart, matched

_TURNS = 100
"""Calls of `Peer.turn` in one compiled loop."""


class Peer(NamedTuple):
    """One seed of a DQN.

    Attributes:
        turn: plays a step in each of the seed's environments, and makes the updates that follow.
        counts: the updates and the steps so far.
        ends: whether each stored step ended its episode.
    """

    init: Callable[[jax.Array], Any]
    turn: Callable[[Any], Any]
    counts: Callable[[Any], tuple[Any, Any]]
    ends: Callable[[Any], Any]


def epsilon(steps: jax.Array) -> jax.Array:
    return jnp.maximum(matched.EPSILON_DECAY ** jnp.maximum(steps - matched.WARMUP, 0), matched.EPSILON_FLOOR)


def _compile(name: str, seeds: np.ndarray) -> tuple[Peer, Any, Any, float]:
    """The peer `module:function`, its `init` and loop for `seeds` of this shape, and the time they took."""
    module, function = name.split(":")
    peer = getattr(importlib.import_module(f"scripts.benchmarks.peers.{module}"), function)()

    def init(seed: jax.Array) -> Any:
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), peer.init(jax.random.PRNGKey(seed)))

    def loop(state: Any) -> Any:
        return jax.lax.fori_loop(0, _TURNS, lambda _, state: peer.turn(state), state)

    started, lift = time.perf_counter(), jax.vmap if seeds.ndim else lambda function: function
    start = jax.jit(lift(init)).lower(seeds).compile()
    advance = jax.jit(lift(loop), donate_argnums=0).lower(start(seeds)).compile()
    return peer, start, advance, time.perf_counter() - started


def _counts(peer: Peer, state: Any) -> np.ndarray:
    return np.array([np.sum(x) for x in jax.device_get(peer.counts(state))])


def _figures(compile_seconds: float, rates: np.ndarray) -> dict[str, Any]:
    return {"compile_seconds": compile_seconds, "updates_per_second": rates[0], "steps_per_second": rates[1]}


def pace(name: str, seeds: int | list[int], seconds: float) -> dict[str, Any]:
    """The steady rates of one seed, or of a list of them under `vmap`."""
    numbers = np.asarray(seeds, np.int32)
    peer, start, advance, compile_seconds = _compile(name, numbers)
    state = start(numbers)
    while (before := _counts(peer, state))[1] < matched.WARMUP * numbers.size:
        state = advance(state)
    apart.start_together()
    started = time.perf_counter()
    while time.perf_counter() - started < seconds:
        state = jax.block_until_ready(advance(state))
    return _figures(compile_seconds, (_counts(peer, state) - before) / (time.perf_counter() - started))


def learn(name: str, seeds: list[int], steps: int) -> dict[str, Any]:
    """Train the seeds one after another. `steps` must fit in the replay, from which episodes are read."""
    peer, start, advance, compile_seconds = _compile(name, np.zeros((), np.int32))
    apart.start_together()
    started, counts, returns = time.perf_counter(), np.zeros(2), []
    for seed in seeds:
        state = start(np.int32(seed))
        for _ in range(steps // _TURNS):
            state = advance(state)
        counts += _counts(peer, state)
        ends = np.flatnonzero(np.ravel(peer.ends(state))[:steps]) + 1
        returns.append(matched.late_return(np.diff(ends, prepend=0), steps))
    return _figures(compile_seconds, counts / (time.perf_counter() - started)) | {"returns": returns}
