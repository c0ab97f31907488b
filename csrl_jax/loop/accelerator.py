"""The accelerator driver: learners under `vmap`, in runs under `vmap`, in scans of fixed length.

The host waits for the device at every test of a `while` or a `cond`, so work that is not due is
masked rather than skipped. Only the learners that have something to learn are in the stack that is
trained. Its size is fixed during a *stage* of `STAGE_STEPS` steps per slot, and `stack_size` gives it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree
from jax import Array, lax

from csrl_jax.base import scalars, xla
from csrl_jax.base.control import each, like, put, select, stack_of_one, take
from csrl_jax.learners.protocol import Learner, Report, is_shared
from csrl_jax.loop.algorithm import Batches, Policy
from csrl_jax.loop.problem import Problem
from csrl_jax.loop.simulator import LOG_SIZE, Simulator
from csrl_jax.loop.state import NEVER, Learners, Settings, State, Status
from csrl_jax.rules.sets import Restrictions

T = TypeVar("T")
Y = TypeVar("Y")
RUNS = "runs"
"""The name of the `vmap` axis over seeds and hyperparameters."""
STAGE_STEPS = 2**12
_STEPS_PER_TEST = 32
_TURNS_PER_KERNEL = 64
_SHORT_ROUND, _LONG_EPISODE = 4, 128


def stack_sizes(settings: Settings, rules: Restrictions) -> tuple[int, ...]:
    """The sizes that the stack may have, largest first. Each is a program, so they are few."""
    if settings.learner.traits.plans:
        return (len(rules),)
    if is_shared(settings.learner):
        return (1,)
    learning = ~rules.single_action
    largest, least = max(1, int(learning.sum())), (learning & ~rules.looser.any(0)).sum()
    powers = (2**n for n in reversed(range(largest.bit_length())))
    return (largest, *(size for size in powers if least <= size <= 2 * largest / 3))


def stage(steps: Any, parallel: int) -> Any:
    return (steps.astype(np.uint32) // np.uint32(parallel) // STAGE_STEPS).astype(np.int32)


def stack_size(sizes: tuple[int, ...], retired: np.ndarray, stages: np.ndarray, current: int) -> int:
    """The size for the stage `current` of a batch. `retired: int[N, K]` and `stages: int[N]` are its runs'.

    It depends on what the runs had dropped when that stage began, and never on where a chunk ended.
    """
    needed = (retired[stages >= current] > current).sum(-1).max()
    return min((size for size in sizes if size >= needed), default=sizes[0])


def finishes_late(problem: Problem, period: int) -> bool:
    """Whether episodes are concluded once in a round of `period` steps, rather than after every step.

    That saves a reset and a choice of learner in the other steps, and changes no run's course. But a run
    sits out up to a round after each episode, so rounds must be short and episodes may be long.
    """
    limit = getattr(problem.params, "max_steps_in_episode", 0)
    return period <= _SHORT_ROUND and bool(limit >= _LONG_EPISODE)


def _anywhere(condition: Array) -> Array:
    """Whether `condition` holds in any run. One value for all runs keeps a branch real."""
    return lax.pmax(condition, RUNS)


@dataclass(frozen=True, eq=False)
class _Masking:
    """The `Device` that masks. Its stack holds only the learners `members: int[M]`.

    Attributes:
        singly: at most one learner is due at a time.
        wanted: false if the run will not use what `when` gives.
    """

    members: Array
    singly: bool
    wanted: Array | bool = True

    def when(self, condition: Array, function: Callable[[T], T], operand: T) -> T:
        """Skip rare and costly work unless a run needs it, at the price of a wait."""
        wanted = self.wanted & condition
        return lax.cond(_anywhere(wanted), lambda x: select(wanted, function(x), x), lambda x: x, operand)

    def scan(
        self, step: Callable[[T, Array], tuple[T, Y]], carry: T, out: Y, start: Array, count: Array
    ) -> tuple[T, Y]:
        """Where it can, one kernel takes many turns. Otherwise each turn costs several, and a wait."""
        stop = start + count

        def one(i: Array, carry: T, _: Array) -> tuple[Array, T, Y]:
            after, y = step(carry, i)
            return (i < stop).astype(jnp.int32), select(i < stop, after, carry), stack_of_one(y)

        def repeat(some: Callable[[Array, T, Array], tuple[Array, T, Y]]) -> tuple[T, Y]:
            def turn(now: tuple[Array, T, Y]) -> tuple[Array, T, Y]:
                taken, carry, ys = some(*now[:2], stop)

                def written(x: Array, y: Array) -> Array:
                    ahead = np.arange(len(y), dtype=np.int32)
                    return x.at[jnp.where(ahead < taken, now[0] + ahead, len(x))].set(y, mode="drop")

                return now[0] + taken, carry, jax.tree.map(written, now[2], like(ys, out))

            with jax.named_scope(f"turns_of_{step.__name__}"):  # tells these loops apart in a profile
                return lax.while_loop(lambda now: _anywhere(now[0] < stop), turn, (start, carry, out))[1:]

        def folded() -> tuple[T, Y]:
            try:
                return repeat(lambda i, x, stop: scalars.in_one_kernel(step, x, i, stop, _TURNS_PER_KERNEL))
            except scalars.TooComplex:
                return repeat(one)

        return xla.by_platform(cpu=lambda: repeat(one), accelerator=folded)

    def update(self, due: Array, function: Callable[[T], T], stack: T) -> T:
        return select(due, jax.vmap(function)(stack), stack)

    def train(self, learner: Learner, due: Array, batches: Batches, learners: Learners) -> Learners:
        def update(k: Array, state: ArrayTree) -> tuple[ArrayTree, Report]:
            key, batch = batches(k)
            state, report = learner.update_if(due[k], key, state, batch)
            return state, like(report, learners.reports)

        if self.singly:
            k = jnp.argmax(due).astype(jnp.int32)
            state, report = update(k, take(learners.states, k))
            states, reports = put(learners.states, k, state), stack_of_one(report)
        else:
            states, reports = each(update, self.members, learners.states)
            slots = jnp.argmax(jnp.arange(len(due))[:, None] == self.members, axis=1)
            reports = jax.tree.map(lambda x: x[slots], reports)
        # Or XLA repeats the optimiser's step inside the kernels that act, and copies the old weights for it.
        return Learners(xla.barrier(states), select(due, reports, learners.reports))

    def freeze(self, due: Array, learners: Learners, copies: T) -> T:
        def copy(_: Array, copies: T) -> T:
            places = jnp.where(due[self.members], self.members, len(due))
            return jax.tree.map(lambda x, y: x.at[places].set(y, mode="drop"), copies, learners.states)

        return lax.fori_loop(0, _anywhere(due.any()).astype(jnp.int32), copy, copies)


@dataclass(frozen=True, eq=False)
class _Chunk:
    """One chunk of one run, which started from the state `first`."""

    simulator: Simulator
    device: _Masking
    first: State
    goal: Array

    def is_live(self, state: State) -> Array:
        simulator, counted = self.simulator, state.bandit.episodes - self.first.bandit.episodes
        live = simulator.is_short(state, self.goal) & (counted < LOG_SIZE)
        if simulator.algorithm.plans:
            return live
        return live & (stage(state.steps, simulator.parallel) == stage(self.first.steps, simulator.parallel))

    def _learn(self, state: State) -> State:
        simulator = self.simulator
        now = self.is_live(state) | simulator.is_behind(state, self.goal)
        bursts = math.ceil(simulator.parallel / simulator.algorithm.learner.traits.train_every)
        return simulator.learn(self.device, state, self.goal, now, bursts)

    def _step(self, state: State, policy: Policy, live: Array) -> State:
        simulator, slots = self.simulator, state.slots
        wanted = live & simulator.wanted(state, self.goal) if simulator.parallel > 1 else live[None]
        moves = wanted & ~slots.worlds.last & ~(wanted & simulator.stuck(slots.worlds)).any()
        before = slots.episodes, slots.worlds
        *after, store = simulator.step(policy, *before, state.store, state.steps, moves)
        if simulator.algorithm.plans and len(moves) == 1:  # its tables go first, or old states are copied
            moves, store = xla.barrier((moves, store))
        episodes, worlds = select(moves, tuple(after), before) if len(moves) == 1 else after
        slots, steps = (
            slots._replace(episodes=episodes, worlds=worlds),
            state.steps + moves.sum(dtype=jnp.int32),
        )
        return simulator.diagnosed(state._replace(slots=slots, store=store, steps=steps), wanted)

    def _finish(self, state: State, log: Array, policy: Policy) -> tuple[State, Array]:
        """Conclude the episodes that have ended, and start the next."""
        simulator, before = self.simulator, self.first.bandit.episodes
        if simulator.parallel > 1:
            return simulator.follow_all(self.device, state, log, before)
        ended = state.slots.worlds.last[0] & (state.status == Status.HEALTHY)
        bandit, slots, row = simulator.follow_one(replace(self.device, wanted=ended), state, policy)
        log = put(log, state.bandit.episodes - before, row)
        # Once all that reads the old arrays is done, the selection overwrites them without a copy.
        ended, following, log, current, store = xla.barrier(
            (ended, (bandit, slots), log, (state.bandit, state.slots), state.store)
        )
        bandit, slots = select(ended, following, current)
        return state._replace(bandit=bandit, slots=slots, store=store), log

    def _settled(self, old: State, state: State, log: Array) -> tuple[State, Array]:
        """`state`, with its slots' numbers written last and together. XLA would copy many of them singly."""
        if (size := self.simulator.parallel) == 1:
            return state, log
        slots, steps, store, status, log = xla.barrier(
            (state.slots, state.steps, state.store, state.status, log)
        )
        slots, steps = jax.tree.map(
            lambda x, y: jnp.where(status >= Status.HEALTHY, x, y) if x.size in (1, size) else x,
            (slots, steps),
            (old.slots, old.steps),
        )
        return state._replace(slots=slots, steps=steps, store=store, status=status), log

    def deep_round(self, state: State, log: Array) -> tuple[State, Array]:
        """The bursts that are owed, then the steps up to the next. A run that gets there early waits."""
        simulator, algorithm = self.simulator, self.simulator.algorithm
        period = algorithm.learner.traits.train_every
        late = simulator.parallel == 1 and finishes_late(algorithm.problem, period)

        def step(_: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
            state, log = carry
            live = self.is_live(state) & ~state.is_owed
            state = algorithm.deploy(self.device, state, live)
            policy = simulator.policy(state)
            state = self._step(state, policy, live)
            return (state, log) if late else self._settled(carry[0], *self._finish(state, log, policy))

        state, log = lax.fori_loop(0, math.ceil(period / simulator.parallel), step, (self._learn(state), log))
        return self._finish(state, log, simulator.policy(state)) if late else (state, log)

    def planner_round(self, state: State, log: Array) -> tuple[State, Array]:
        """Plan if it is time, then take some steps. A run whose episode ends sits the rest out."""
        simulator, algorithm = self.simulator, self.simulator.algorithm
        now = self.is_live(state) | simulator.is_behind(state, self.goal)
        state = algorithm.deploy(self.device, self._learn(state), now)
        policy, length = simulator.policy(state), planner_steps(algorithm.learner, simulator.parallel)
        after = lax.fori_loop(0, length, lambda _, x: self._step(x, policy, self.is_live(x)), state)
        return self._settled(state, *self._finish(after, log, policy))


def planner_steps(learner: Learner, parallel: int) -> int:
    """Of each slot, in a planner's round."""
    return min(learner.traits.horizon or _STEPS_PER_TEST, _STEPS_PER_TEST) if parallel == 1 else 1


def rounds_per_test(learner: Learner, parallel: int) -> int:
    """The rounds between two tests of whether a chunk is over, each of which makes the host wait."""
    return (
        1 if learner.traits.plans else math.ceil(_STEPS_PER_TEST / max(learner.traits.train_every, parallel))
    )


def run(simulator: Simulator, size: int, state: State, goal: Array, rounds: Array) -> tuple[State, Array]:
    """Go on for about `rounds` rounds, to the stage's end, or until the `goal` is reached.

    It must be under `vmap(axis_name=RUNS)`. `size` is the stack's. Returns the new state and a log,
    whose first rows are the records of the episodes that were counted.
    """
    algorithm, stack, parallel = simulator.algorithm, state.learners.states, simulator.parallel
    count, current = len(state.learners.reports.loss), stage(state.steps, parallel)
    retired = jnp.where(algorithm.restrictions.single_action, 0, state.retired)  # as in a migrated state
    members = jnp.arange(count) if size == count else jnp.argsort(retired <= current, stable=True)[:size]
    if size < count:  # a learner with a single action is left out, and takes that action with any weights
        simulator = replace(simulator, place=lambda k: jnp.argmax(members == k))
    singly = algorithm.plans and not algorithm.settings.budget and parallel == 1
    chunk = _Chunk(simulator, _Masking(members.astype(jnp.int32), singly), state, goal)
    one_round = chunk.planner_round if algorithm.plans else chunk.deep_round
    turns = rounds_per_test(algorithm.learner, parallel)

    def with_stack(state: State, states: ArrayTree) -> State:
        return state._replace(learners=state.learners._replace(states=states))

    def goes_on(carry: tuple[State, Array, Array]) -> Array:
        return _anywhere((chunk.is_live(carry[0]) & (carry[2] > 0)) | simulator.is_behind(carry[0], goal))

    def several(carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        state, log = lax.fori_loop(0, turns, lambda _, x: one_round(*x), carry[:2])
        return state, log, carry[2] - turns

    if size < count:
        state = with_stack(state, jax.tree.map(lambda x: x[members], stack))
    state, log, _ = lax.while_loop(goes_on, several, (state, simulator.empty_log(), rounds))
    if size < count:
        trained = state.learners.states
        state = with_stack(
            state, jax.tree.map(lambda x, y: x.at[members].set(y, unique_indices=True), stack, trained)
        )
    # A dropped rule's open episodes still need its weights, unless they act through copies.
    unused = (state.bandit.tally.open == 0) | (state.copies is not None)
    dropped = ~state.bandit.active & unused & (retired == NEVER)
    return state._replace(retired=jnp.where(dropped, current + 1, retired)), log
