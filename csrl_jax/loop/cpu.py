"""The CPU driver: one run alone on a core, which skips all work that is not due.

A round is: learn if it is time, then step until an episode ends or the next update is due.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array, lax

from csrl_jax.base.control import first, put, stack_of_one, take
from csrl_jax.base.masks import leading
from csrl_jax.base.retuning import retuned
from csrl_jax.base.xla import as_one_kernel, fits_one_kernel
from csrl_jax.learners.protocol import Learner, is_shared, update_in_stack
from csrl_jax.loop.algorithm import Algorithm, Batches
from csrl_jax.loop.simulator import LOG_SIZE, Simulator
from csrl_jax.loop.state import Episode, Learners, State, Status, World

T = TypeVar("T")
Y = TypeVar("Y")
_Stepping = tuple[Episode, World, ArrayTree, Array, Array]
_TINY_WORLD = 64
_LONGEST_ROUND = 4096
"""A planner's round ends after this many steps, so that an endless episode can be interrupted."""


def _for_each(due: Array, function: Callable[[Array, T], T], stack: T) -> T:
    """Apply `function(k, stack)` for each k that is `due: bool[K]`, in turn and in place."""
    if len(due) == 1:
        return lax.fori_loop(0, due[0].astype(jnp.int32), lambda _, x: function(jnp.int32(0), x), stack)
    rank = jnp.cumsum(due, dtype=jnp.int32)
    return lax.fori_loop(0, rank[-1], lambda i, x: function(jnp.sum(rank <= i, dtype=jnp.int32), x), stack)


@dataclass(frozen=True)
class _Skipping:
    """The `Device` that skips. If the run is `tiny`, one kernel draws each batch."""

    tiny: bool = False

    def when(self, condition: Array, function: Callable[[T], T], operand: T) -> T:
        return lax.cond(condition, function, lambda same: same, operand)

    def scan(
        self, step: Callable[[T, Array], tuple[T, Y]], carry: T, out: Y, start: Array, count: Array
    ) -> tuple[T, Y]:
        def turn(i: Array, old: tuple[T, Y]) -> tuple[T, Y]:
            carry, y = step(old[0], i)
            return carry, put(old[1], i, y)

        return lax.fori_loop(start, start + count, turn, (carry, out))

    def update(self, due: Array, function: Callable[[T], T], stack: T) -> T:
        order, count = leading(due), due.sum()

        def one(i: Array, stack: T) -> T:
            return put(stack, order[i], function(take(stack, order[i])))

        return as_one_kernel(lambda stack: lax.fori_loop(0, count, one, stack))(stack)

    def train(self, learner: Learner, due: Array, batches: Batches, learners: Learners) -> Learners:
        def update(k: Array, old: Learners) -> Learners:
            key, batch = as_one_kernel(lambda _: batches(k))(()) if self.tiny else batches(k)
            states, report = update_in_stack(learner, key, old.states, k, batch)
            return Learners(states, put(old.reports, k, report))

        return _for_each(due, update, learners)

    def freeze(self, due: Array, learners: Learners, copies: T) -> T:
        return _for_each(due, lambda k, old: put(old, k, take(learners.states, k)), copies)  # type: ignore[misc]


CORE = _Skipping()


def bursts_owed(algorithm: Algorithm, state: State) -> Array:
    return (state.steps - state.next_burst) // algorithm.learner.traits.train_every + 1


def _compiled(simulator: Simulator) -> Callable[[Any], Any]:
    """Where steps are so small that launching kernels would cost more than running them, one kernel."""
    traits = simulator.algorithm.learner.traits
    return as_one_kernel if traits.plans and traits.states and simulator.parallel == 1 else lambda f: f


def _tiny(simulator: Simulator, state: State) -> Simulator | None:
    """It with no native decisions, if a network and a world are so small that one kernel should step both."""
    algorithm, slots = simulator.algorithm, state.slots
    size = sum(x.size for x in jax.tree.leaves(slots.worlds))
    if (
        not algorithm.native
        or simulator.parallel > 1
        or len(algorithm.restrictions) > 1
        or is_shared(algorithm.learner)
        or size > _TINY_WORLD
    ):
        return None
    plain = replace(simulator, algorithm=replace(algorithm, native=False))
    given = slots.episodes, slots.worlds, state.store, state.steps, jnp.ones(1, bool)
    return (
        plain if fits_one_kernel(jax.make_jaxpr(lambda: plain.step(plain.policy(state), *given))()) else None
    )


def _round(simulator: Simulator, state: State, goal: Array) -> State:
    algorithm, size, yes = simulator.algorithm, simulator.parallel, jnp.bool(True)
    tiny = _tiny(simulator, state)
    state = simulator.learn(
        _Skipping(tiny is not None), state, goal, yes, 1 if size == 1 else bursts_owed(algorithm, state)
    )
    state = algorithm.deploy(CORE, state, yes)
    policy, slots = (tiny or simulator).policy(state), state.slots
    wanted = simulator.wanted(state, goal) if size > 1 else None
    pause = _LONGEST_ROUND if algorithm.plans and size == 1 else state.next_burst - state.steps
    each = 1 if wanted is None else jnp.maximum(wanted.sum(dtype=jnp.int32), 1)
    ticks = jnp.minimum(jnp.maximum(-(-pause // each), 1), simulator.room(state, goal))

    # With an axis of length 1 on its results, XLA would repeat the environment's step for each of them.
    bare, stacked = (first, stack_of_one) if size == 1 else (lambda x: x,) * 2
    step = partial(simulator.step, policy) if size == 1 else retuned(partial(simulator.step, policy))

    def goes_on(worlds: World, left: Array) -> Array:
        stops = worlds.last | simulator.stuck(worlds)
        if wanted is None:
            return jnp.where(stops[0], 0, left)
        return jnp.where((stops & wanted).any() | ~wanted.any(), 0, left)

    def tick(carry: _Stepping) -> _Stepping:
        (episodes, worlds), (store, steps, left) = stacked(carry[:2]), carry[2:]
        live = jnp.ones(1, bool) if wanted is None else wanted
        episodes, worlds, store = step(episodes, worlds, store, steps, live)
        return bare(episodes), bare(worlds), store, steps + each, goes_on(worlds, left - 1)

    compiled: Callable[[Any], Any] = as_one_kernel if tiny else _compiled(simulator)
    play = compiled(lambda carry: lax.while_loop(lambda carry: carry[-1] > 0, tick, carry))
    *after, store, steps, _ = play(
        (*bare((slots.episodes, slots.worlds)), state.store, state.steps, goes_on(slots.worlds, ticks))
    )
    episodes, worlds = stacked(after)
    state = state._replace(slots=slots._replace(episodes=episodes, worlds=worlds), store=store, steps=steps)
    return simulator.diagnosed(state, yes if wanted is None else wanted)


def run(simulator: Simulator, state: State, goal: Array, rounds: Array) -> tuple[State, Array]:
    """Go on for at most `rounds` rounds, or until the `goal` is reached.

    Where a chunk ends changes no number. Returns the new state and a log, whose first rows are
    the records of the episodes that were counted.
    """
    before = state.bandit.episodes

    def goes_on(state: State, left: Array) -> Array:
        works = simulator.is_short(state, goal) & (left > 0) & (state.bandit.episodes - before < LOG_SIZE)
        return works | simulator.is_behind(state, goal)

    def until_one_ends(carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        state, left, log = carry
        state, left = lax.while_loop(
            lambda now: goes_on(*now) & ~now[0].slots.worlds.last.any(),
            lambda now: (_round(simulator, now[0], goal), now[1] - 1),
            (state, left),
        )
        if simulator.parallel > 1:
            state, log = simulator.follow_all(CORE, state, log, before, as_one_kernel)
            return state, left, log
        policy, ended = simulator.policy(state), state.slots.worlds.last[0] & (state.status == Status.HEALTHY)
        bandit, slots, row = CORE.when(
            ended,
            lambda _: simulator.follow_one(CORE, state, policy, _compiled(simulator)),
            (state.bandit, state.slots, jnp.zeros_like(log[0])),
        )
        return state._replace(bandit=bandit, slots=slots), left, put(log, state.bandit.episodes - before, row)

    start = state, rounds, simulator.empty_log()
    state, _, log = lax.while_loop(lambda now: goes_on(*now[:2]), until_one_ends, start)
    return state, log
