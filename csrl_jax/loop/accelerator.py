"""The accelerator driver: learners under `vmap`, in runs under `vmap`, in scans of fixed length.

The host waits for the device at every test of a `while` or a `cond`, so work that is not due is
masked rather than skipped. Only the learners that have something to learn are in the stack that is
trained. Its size is fixed during a *stage* of `STAGE_STEPS` steps, and `stack_size` gives it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from csrl_jax.base import xla
from csrl_jax.base.control import like, put, select, take
from csrl_jax.learners.protocol import actor_of, is_shared
from csrl_jax.loop import budget
from csrl_jax.loop.episodes import Episodes
from csrl_jax.loop.problem import Problem
from csrl_jax.loop.state import LOG_SIZE, NEVER, Learners, Record, Settings, State, Status
from csrl_jax.rules.sets import Restrictions

T = TypeVar("T")
RUNS = "runs"
"""The name of the `vmap` axis over seeds and hyperparameters."""
STAGE_STEPS = 2**12
_STEPS_PER_TEST = 32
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


def stage(steps: Any, parallel: int = 1) -> Any:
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
    return lax.pmax(condition.astype(jnp.int32), RUNS) > 0


def _when(live: Array, condition: Array, function: Callable[[T], T], operand: T) -> T:
    """Skip rare and costly work unless a live run needs it, at the price of a wait."""
    wanted = live & condition
    return lax.cond(_anywhere(wanted), lambda x: select(wanted, function(x), x), lambda x: x, operand)


@dataclass(frozen=True, eq=False)
class _Chunk:
    """One chunk of one run. In its states, `learners.states` holds only the `members: int[M]`."""

    episodes: Episodes
    members: Array
    first: State
    goal: Array
    limit: Array

    def is_live(self, state: State) -> Array:
        live = (state.status == Status.HEALTHY) & (state.bandit.episodes < self.goal)
        live &= (self.limit < 0) | (state.steps < self.limit)
        return (
            live if self.episodes.algorithm.plans else live & (stage(state.steps) == stage(self.first.steps))
        )

    def _actor(self, state: State) -> Any:
        """A learner with a single action is not in the stack, and takes that action with any weights."""
        learner, k = self.episodes.algorithm.learner, state.bandit.chosen
        if state.copies is not None:
            return actor_of(learner, state.copies, k)
        return actor_of(
            learner, state.learners.states, k if is_shared(learner) else jnp.argmax(self.members == k)
        )

    def _train(self, due: Array, draw: Callable[[Array], tuple[Array, Any]], learners: Learners) -> Learners:
        algorithm = self.episodes.algorithm

        def update(k: Array, state: Any) -> tuple[Any, Any]:
            key, batch = draw(k)
            state, report = algorithm.learner.update_if(due[k], key, state, batch)
            return state, like(report, take(learners.reports, k))

        if algorithm.plans and not algorithm.settings.budget:  # only the chosen planner can be due
            k = jnp.argmax(due).astype(jnp.int32)
            state, report = update(k, take(learners.states, k))
            states, reports = put(learners.states, k, state), jax.tree.map(lambda x: x[None], report)
        else:
            states, reports = jax.vmap(update)(self.members, learners.states)
            slots = jnp.argmax(jnp.arange(len(due))[:, None] == self.members, axis=1)
            reports = jax.tree.map(lambda x: x[slots], reports)
        return Learners(states, select(due, reports, learners.reports))

    def _learn(self, state: State) -> State:
        algorithm, steps = self.episodes.algorithm, state.steps
        now = self.is_live(state) & algorithm.is_update_time(steps=steps, length=state.world.episode.steps)
        learners, store = algorithm.learn(self._train, state.bandit, state.learners, state.store, steps, now)
        return state._replace(learners=learners, store=store)

    def _freeze(self, state: State, live: Array) -> State:
        """As a deployment starts, copy the learners that will act in it. The originals train on."""
        if state.copies is None:
            return state
        deployed = self.episodes.algorithm.in_stack(budget.deployed(state.bandit))
        due = (live & (state.world.episode.steps == 0) & deployed)[self.members]

        def copy(_: Array, copies: Any) -> Any:
            places = jnp.where(due, self.members, len(state.bandit.active))
            return jax.tree.map(lambda x, y: x.at[places].set(y, mode="drop"), copies, state.learners.states)

        return state._replace(
            copies=lax.fori_loop(0, _anywhere(due.any()).astype(jnp.int32), copy, state.copies)
        )

    def _step(self, state: State, actor: Any, live: Array) -> State:
        episodes, before = self.episodes, state.world
        live &= ~before.last & ~episodes.is_stuck(before)
        world, store = episodes.step(actor, state.bandit, before, state.store, state.steps, live)
        state = state._replace(world=select(live, world, before), store=store, steps=state.steps + live)
        return state._replace(status=episodes.diagnose(state))

    def _finish(self, state: State, log: Array, actor: Any) -> tuple[State, Array]:
        """If the episode has ended, conclude it and start the next."""
        ended = state.world.last & (state.status == Status.HEALTHY)
        bandit, row = self.episodes.conclude(partial(_when, ended), state, actor)
        log = put(log, state.bandit.episodes - self.first.bandit.episodes, row)
        following = self.episodes.reset(state.bandit.episodes + 1, state.world), bandit
        # Once all that reads the old arrays is done, the selection overwrites them without a copy.
        ended, following, log, current, store = xla.barrier(
            (ended, following, log, (state.world, state.bandit), state.store)
        )
        world, bandit = select(ended, following, current)
        return state._replace(world=world, bandit=bandit, store=store), log

    def deep_round(self, state: State, log: Array) -> tuple[State, Array]:
        """A burst of updates, then the steps up to the next. A run that is out of phase sits some out."""
        period = self.episodes.algorithm.learner.traits.train_every
        late = finishes_late(self.episodes.problem, period)

        def step(carry: tuple[State, Array], phase: Array) -> tuple[tuple[State, Array], None]:
            state, log = carry
            live = self.is_live(state) & (state.steps % period == phase)
            state = self._freeze(state, live)
            actor = self._actor(state)
            state = self._step(state, actor, live)
            return ((state, log) if late else self._finish(state, log, actor)), None

        state, log = lax.scan(step, (self._learn(state), log), jnp.arange(period, dtype=jnp.int32))[0]
        return self._finish(state, log, self._actor(state)) if late else (state, log)

    def planner_round(self, state: State, log: Array) -> tuple[State, Array]:
        """Plan if an episode starts, then take some steps. A run whose episode ends sits the rest out."""
        state = self._learn(state)
        actor, horizon = self._actor(state), self.episodes.algorithm.learner.traits.horizon
        length = min(horizon or _STEPS_PER_TEST, _STEPS_PER_TEST)
        state = lax.fori_loop(0, length, lambda _, x: self._step(x, actor, self.is_live(x)), state)
        return self._finish(state, log, actor)


def run(episodes: Episodes, size: int, state: State, goal: Array, rounds: Array) -> tuple[State, Array]:
    """Go on for about `rounds` rounds, to the stage's end, or until `goal: int[2]`, episodes or steps in all.

    It must be under `vmap(axis_name=RUNS)`. `size` is the stack's. Returns the new state and a log,
    whose first rows are the records of the episodes that ended.
    """
    algorithm, stack, current = episodes.algorithm, state.learners.states, stage(state.steps)
    count, period = len(state.learners.reports.loss), algorithm.learner.traits.train_every
    retired = jnp.where(algorithm.restrictions.single_action, 0, state.retired)  # as in a migrated state
    members = jnp.arange(count) if size == count else jnp.argsort(retired <= current, stable=True)[:size]
    chunk = _Chunk(
        episodes,
        members.astype(jnp.int32),
        state,
        jnp.minimum(goal[0], state.bandit.episodes + LOG_SIZE),
        goal[1],
    )
    one_round = chunk.planner_round if algorithm.plans else chunk.deep_round
    rounds_per_test = 1 if algorithm.plans else math.ceil(_STEPS_PER_TEST / period)

    def with_stack(state: State, states: Any) -> State:
        return state._replace(learners=state.learners._replace(states=states))

    def several(carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        state, log = lax.fori_loop(0, rounds_per_test, lambda _, x: one_round(*x), carry[:2])
        return state, log, carry[2] - rounds_per_test

    if size < count:
        state = with_stack(state, jax.tree.map(lambda x: x[members], stack))
    state, log, _ = lax.while_loop(
        lambda carry: _anywhere(chunk.is_live(carry[0])) & (carry[2] > 0),
        several,
        (state, Record.empty_log(len(algorithm.restrictions), algorithm.settings), rounds),
    )
    if size < count:
        trained = state.learners.states
        state = with_stack(
            state, jax.tree.map(lambda x, y: x.at[members].set(y, unique_indices=True), stack, trained)
        )
    dropped = ~state.bandit.active & (retired == NEVER)
    return state._replace(retired=jnp.where(dropped, current + 1, retired)), log
