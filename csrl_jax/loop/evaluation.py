"""Greedy play after training, in chunks, so that even an endless episode can be interrupted."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from csrl_jax.base.control import first, put, take
from csrl_jax.base.keys import Stream, stream_key
from csrl_jax.base.sums import Sum
from csrl_jax.learners.protocol import actor_of, consulted
from csrl_jax.loop.problem import Problem
from csrl_jax.loop.state import Settings, State
from csrl_jax.rules.rule import View
from csrl_jax.rules.sets import Restrictions

LONGEST_EPISODE = 2**20
"""An episode is given up after this many steps, or after as many as all of training took if that is more."""


class Position(NamedTuple):
    """Where an episode stands. `key` is a key's data, and `allowed` is `bool[K, A]`."""

    key: Array
    obs: Any
    env_state: Any
    allowed: Array
    steps: Array
    reward: Sum


class Cursor(NamedTuple):
    """One learner's evaluation so far. The runner reads the first two leaves.

    Attributes:
        finished: whether there is nothing left to play.
        returns: `float[episodes]`, NaN where an episode has not ended.
    """

    finished: Array
    returns: Array
    episode: Array
    position: Position


@dataclass(frozen=True, eq=False)
class Evaluation:
    """Learner k of a trained run. All meet the same starts, unless a wrapper's state carries over."""

    problem: Problem
    restrictions: Restrictions
    settings: Settings
    state: State
    k: Array

    def _allowed(self, view: View) -> Array:
        return self.restrictions.allowed(view, self.problem.num_actions)[0]

    def _start(self, episode: Array, carried: View) -> Position:
        key, reset_key = jax.random.split(stream_key(self.settings.seed, Stream.EVALUATE, episode))
        view = carried if self.problem.carries_over else self.problem.reset(reset_key)
        nothing = Sum.of(jnp.float32(0))
        return Position(
            jax.random.key_data(key), view.obs, view.state, self._allowed(view), jnp.int32(0), nothing
        )

    def begin(self, episodes: int) -> Cursor:
        episode, world = first(self.state.slots[:2])
        # Under a wrapper, an episode that training left open is played out first, and does not count.
        number = -jnp.int32(self.problem.carries_over & (episode.steps > 0))
        position = self._start(number, View(world.seen.obs, world.env_state))
        return Cursor(jnp.bool(False), jnp.full(episodes, jnp.nan, jnp.float32), number, position)

    def advance(self, cursor: Cursor, steps: Array) -> Cursor:
        """Play at most `steps` steps. It ends early if the hard mask leaves no action."""
        learner = self.settings.learner
        actor = actor_of(learner, self.state.learners.states, self.k)
        longest = jnp.maximum(self.state.steps, LONGEST_EPISODE)

        def step(carry: tuple[Cursor, Array]) -> tuple[Cursor, Array]:
            (_, returns, episode, at), left = carry
            key, step_key = jax.random.split(jax.random.wrap_key_data(at.key, impl="philox4x32"))
            now = learner.at_step(consulted(learner, actor, at.allowed, self.restrictions.evidence), at.steps)
            action = learner.greedy(now, self.problem.perceive(at.obs), take(at.allowed, self.k))
            view, reward, _, last, restart = self.problem.step(step_key, at.env_state, action)
            total = at.reward.add(reward)
            after = Position(
                jax.random.key_data(key), view.obs, view.state, self._allowed(view), at.steps + 1, total
            )
            after = lax.cond(last, lambda: self._start(episode + 1, View(restart, view.state)), lambda: after)
            returns = put(returns, episode, jnp.where(last & at.allowed.any(), total.total, jnp.nan))
            finished = (episode + last == len(returns)) | ~at.allowed.any() | (after.steps >= longest)
            return Cursor(finished, returns, episode + last, after), left - 1

        return lax.while_loop(lambda carry: ~carry[0].finished & (carry[1] > 0), step, (cursor, steps))[0]
