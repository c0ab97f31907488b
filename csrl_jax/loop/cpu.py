"""The CPU driver: one run alone on a core, which skips all work that is not due.

A round is: learn if it is time, then step until the episode ends or the next update is due.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from csrl_jax.base.control import put, take
from csrl_jax.base.xla import as_one_kernel
from csrl_jax.learners.protocol import actor_of, update_in_stack
from csrl_jax.loop import budget
from csrl_jax.loop.episodes import Episodes
from csrl_jax.loop.state import LOG_SIZE, Bandit, Learners, Record, State, Status, World

T = TypeVar("T")
_LONGEST_ROUND = 4096
"""A planner's round ends after this many steps, so that an endless episode can be interrupted."""


def when(condition: Array, function: Callable[[T], T], operand: T) -> T:
    """`function(operand)` if `condition`, else `operand`. It may copy: keep `operand` small."""
    return lax.cond(condition, function, lambda same: same, operand)


def for_each(due: Array, function: Callable[[Array, T], T], stack: T) -> T:
    """Apply `function(k, stack)` for each k that is `due: bool[K]`, in turn and in place."""
    if len(due) == 1:
        return lax.fori_loop(0, due[0].astype(jnp.int32), lambda _, x: function(jnp.int32(0), x), stack)
    rank = jnp.cumsum(due, dtype=jnp.int32)
    return lax.fori_loop(0, rank[-1], lambda i, x: function(jnp.sum(rank <= i, dtype=jnp.int32), x), stack)


@dataclass(frozen=True, eq=False)
class Driver:
    episodes: Episodes

    def _compiled(self, function: Callable[[T], Any]) -> Callable[[T], Any]:
        """Where steps are so small that launching kernels would cost more than running them, one kernel."""
        traits = self.episodes.algorithm.learner.traits
        return as_one_kernel(function) if traits.plans and traits.states is not None else function

    def train(self, due: Array, draw: Callable[[Array], tuple[Array, Any]], learners: Learners) -> Learners:
        learner = self.episodes.algorithm.learner

        def update(k: Array, old: Learners) -> Learners:
            key, batch = draw(k)
            states, report = update_in_stack(learner, key, old.states, k, batch)
            return Learners(states, put(old.reports, k, report))

        return for_each(due, update, learners)

    def freeze(self, bandit: Bandit, learners: Learners, copies: Any, episode_starts: Array) -> Any:
        """As a deployment starts, copy the learners that will act in it. The originals train on."""
        if copies is None:
            return None
        due = episode_starts & self.episodes.algorithm.in_stack(budget.deployed(bandit))
        return for_each(due, lambda k, old: put(old, k, take(learners.states, k)), copies)

    def actor(self, state: State) -> Any:
        """The state with which the chosen learner acts."""
        states = state.learners.states if state.copies is None else state.copies
        return actor_of(self.episodes.algorithm.learner, states, state.bandit.chosen)

    def conclude(self, state: State, actor: Any) -> tuple[Bandit, Array]:
        return self.episodes.conclude(when, state, actor, self._compiled)

    def _play(self, state: State, limit: Array) -> State:
        """Step until the episode ends or the next update is due."""
        episodes, algorithm, actor = self.episodes, self.episodes.algorithm, self.actor(state)

        def once(carry: tuple[World, Any, Array, Array]) -> tuple[World, Any, Array, Array]:
            world, store, steps, _ = carry
            world, store = episodes.step(actor, state.bandit, world, store, steps, jnp.bool(True))
            pause = (steps + 1) % (
                _LONGEST_ROUND if algorithm.plans else algorithm.learner.traits.train_every
            ) == 0
            pause |= steps + 1 == limit
            return world, store, steps + 1, ~(world.last | pause | episodes.is_stuck(world))

        def until_pause(carry: tuple[World, Any, Array, Array]) -> tuple[World, Any, Array, Array]:
            return lax.while_loop(lambda carry: carry[-1], once, carry)

        play = self._compiled(until_pause)
        world, store, steps, _ = play(
            (state.world, state.store, state.steps, ~episodes.is_stuck(state.world))
        )
        return state._replace(world=world, store=store, steps=steps)

    def _round(self, state: State, limit: Array) -> State:
        algorithm, length = self.episodes.algorithm, state.world.episode.steps
        now = algorithm.is_update_time(steps=state.steps, length=length)
        learners, store = algorithm.learn(
            self.train, state.bandit, state.learners, state.store, state.steps, now
        )
        copies = self.freeze(state.bandit, learners, state.copies, length == 0)
        state = self._play(state._replace(learners=learners, store=store, copies=copies), limit)
        return state._replace(status=self.episodes.diagnose(state))

    def run(self, state: State, goal: Array, rounds: Array) -> tuple[State, Array]:
        """Go on for at most `rounds` rounds, or until `goal: int[2]`, the episodes or the steps in all.

        Where a chunk ends changes no number. Returns the new state and a log, whose first rows are
        the records of the episodes that ended.
        """
        start, (episodes, limit) = state.bandit.episodes, goal
        goal, log = (
            jnp.minimum(episodes, start + LOG_SIZE),
            Record.empty_log(len(state.bandit.active), self.episodes.algorithm.settings),
        )

        def goes_on(state: State, left: Array) -> Array:
            return (state.status == Status.HEALTHY) & (left > 0) & ((limit < 0) | (state.steps < limit))

        def episode(carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
            state, left, log = carry
            state, left = lax.while_loop(
                lambda now: goes_on(*now) & ~now[0].world.last,
                lambda now: (self._round(now[0], limit), now[1] - 1),
                (state, left),
            )
            actor = self.actor(state)

            def finish(_: Any) -> tuple[World, Bandit, Array]:
                bandit, row = self.conclude(state, actor)
                return self.episodes.reset(bandit.episodes, state.world), bandit, row

            ended = state.world.last & (state.status == Status.HEALTHY)
            world, bandit, row = when(ended, finish, (state.world, state.bandit, jnp.zeros_like(log[0])))
            return (
                state._replace(world=world, bandit=bandit),
                left,
                put(log, state.bandit.episodes - start, row),
            )

        state, _, log = lax.while_loop(
            lambda now: goes_on(*now[:2]) & (now[0].bandit.episodes < goal), episode, (state, rounds, log)
        )
        return state, log
