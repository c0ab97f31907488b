"""One seed of CSRL in a gymnax environment. Every method is this loop.

A round is: learn if it is time; step until an episode ends or the next update is due; and, if
the episode ended, measure, eliminate, select and reset. Under `vmap`, seeds wait for each other's
updates, which costs a deep learner nothing once they are in step.
"""

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from csrl_jax.control import as_one_kernel, put, take
from csrl_jax.experience import Transition
from csrl_jax.learners.protocol import Choice, at_step
from csrl_jax.problem import Outcome, Problem
from csrl_jax.rules import View
from csrl_jax.team import Bandit, Episode, Learners, Stream, Team, new_episode

LOG_SIZE = 1024
"""The most episodes in one chunk. It is fixed, so no program depends on a run's length."""


class Status(enum.IntEnum):
    """Why a seed stopped early."""

    HEALTHY, NON_FINITE_RETURN, DIVERGED, NO_LEGAL_ACTION = range(4)


class World(NamedTuple):
    """The environment between two steps.

    Attributes:
        allowed: `bool[K, A]` at `obs`.
        empty: `bool[K]`, the rules that leave no action at `obs`.
        raw_return: the episode's rewards so far, before shaping.
        fallbacks: the episode's steps at which the chosen rule left no action.
    """

    obs: Any
    env_state: Any
    allowed: Array
    empty: Array
    episode: Episode
    raw_return: Array
    fallbacks: Array
    terminated: Array
    last: Array


def first_world(view: View, allowed: Array, empty: Array) -> World:
    """The world at an episode's start."""
    no = jnp.bool(False)
    return World(view.obs, view.state, allowed, empty, new_episode(), jnp.float32(0), jnp.int32(0), no, no)


class State(NamedTuple):
    """Everything that a seed needs to go on. A checkpoint is this tree.

    Under a budget, `copies` are the deep learners' states as they were last deployed.
    """

    steps: Array
    status: Array
    world: World
    bandit: Bandit
    learners: Learners
    store: Any
    copies: Any

    @property
    def actor(self) -> Any:
        """The state with which the chosen learner acts."""
        return take(self.learners.states if self.copies is None else self.copies, self.bandit.chosen)


class Record(NamedTuple):
    """What is kept of an episode. `loss` and `q` are `float[K]`; the rest are scalars."""

    raw_return: Any
    shaped_return: Any
    policy_value: Any
    length: Any
    chosen: Any
    delta: Any
    dropped: Any
    fallbacks: Any
    switches: Any
    deployment: Any
    loss: Any
    q: Any

    @classmethod
    def width(cls, size: int) -> int:
        """The length of a row, with `size` learners."""
        return len(cls._fields) - 2 + 2 * size

    @classmethod
    def from_rows(cls, rows: Any) -> "Record":
        """Columns by name, from the rows `float[E, 10 + 2K]` that `Loop.run` gives."""
        scalars, size = len(cls._fields) - 2, (rows.shape[1] - len(cls._fields) + 2) // 2
        return cls._make([*rows[:, :scalars].T, rows[:, scalars:-size], rows[:, -size:]])


@dataclass(frozen=True, eq=False)
class Loop:
    problem: Problem
    team: Team

    @property
    def _scalar(self) -> bool:
        """Whether the work is so small that launching kernels would cost more than running them."""
        return getattr(self.team.learner, "scalar_steps", False) and not self.team.strategy.vectorised

    def _masks(self, view: View) -> tuple[Array, Array]:
        return self.team.restrictions.allowed(view, self.problem.num_actions)

    def reset(self, episodes: Array) -> World:
        view = self.problem.reset(self.team.key(Stream.RESET, episodes))
        return first_world(view, *self._masks(view))

    def init(self) -> State:
        zero, (bandit, learners, store) = jnp.int32(0), self.team.init()
        copies = self.team.first_copies(learners)
        return State(zero, jnp.int32(Status.HEALTHY), self.reset(zero), bandit, learners, store, copies)

    def step(
        self, actor: Any, k: Array, world: World, store: Any, steps: Array, keep: Array
    ) -> tuple[World, Any]:
        """Act once with learner k, whose state is `actor`, and share the transition."""
        choice = self.choose(actor, k, world, steps)
        outcome = self.problem.step(self.team.key(Stream.STEP, steps), world.env_state, choice.action)
        return self.absorb(k, world, store, choice, outcome, self._masks(outcome.view), keep)

    def choose(self, actor: Any, k: Array, world: World, steps: Array) -> Choice:
        """The action of learner k, whose state is `actor`."""
        now = at_step(self.team.learner, actor, world.episode.steps)
        return self.team.act(now, self.problem.perceive(world.obs), take(world.allowed, k), steps)

    def absorb(
        self, k: Array, world: World, store: Any, choice: Choice, outcome: Outcome, masks: Any, keep: Array
    ) -> tuple[World, Any]:
        """Share what `choice` led to. `masks` are `allowed` and `empty` at the next observation."""
        problem, team = self.problem, self.team
        (view, reward, terminated, last), (allowed, empty) = outcome, masks
        transition = Transition(
            step=world.episode.steps,
            obs=problem.perceive(world.obs),
            action=choice.action,
            reward=problem.shaped(reward),
            next_obs=problem.perceive(view.obs),
            terminated=terminated,
            last=last,
            shared=lax.dynamic_index_in_dim(world.allowed, choice.action, axis=1, keepdims=False),
            next_allowed=allowed,
        )
        episode, store = team.share(world.episode, store, choice, transition, keep)
        raw_return, fallbacks = world.raw_return + reward, world.fallbacks + take(world.empty, k)
        return World(
            view.obs, view.state, allowed, empty, episode, raw_return, fallbacks, terminated, last
        ), store

    def _stuck(self, world: World) -> Array:
        """The hard mask leaves no action. It is never widened, so the seed stops."""
        if self.team.restrictions.hard is None:
            return jnp.bool(False)
        return ~world.last & ~world.allowed[0].any()

    def play(self, state: State, actor: Any, live: Array) -> State:
        """Step until any lane's episode ends or its next update is due."""
        team, strategy = self.team, self.team.strategy

        def once(carry: tuple[World, Any, Array, Array]) -> tuple[World, Any, Array, Array]:
            before, store, steps, _ = carry
            keep = live if strategy.vectorised else jnp.bool(True)
            world, store = self.step(actor, state.bandit.chosen, before, store, steps, keep)
            pause = world.last | team.is_update_time(world.episode, steps + 1) | self._stuck(world)
            return strategy.masked(live, world, before), store, steps + keep, ~strategy.anywhere(live & pause)

        def until_pause(carry: tuple[World, Any, Array, Array]) -> tuple[World, Any, Array, Array]:
            return lax.while_loop(lambda carry: carry[-1], once, carry)

        run = as_one_kernel(until_pause) if self._scalar else until_pause
        world, store, steps, _ = run((state.world, state.store, state.steps, strategy.anywhere(live)))
        return state._replace(world=world, store=store, steps=steps)

    def finish(self, state: State, actor: Any) -> tuple[World, Bandit, Array]:
        """Conclude the episode that has just ended, and start the next. Also gives its record."""
        bandit, row = self.conclude(state, actor)
        return self.reset(bandit.episodes), bandit, row

    def conclude(self, state: State, actor: Any) -> tuple[Bandit, Array]:
        """Measure, eliminate and select after an episode. Also gives its record."""
        team, world, k, reports = self.team, state.world, state.bandit.chosen, state.learners.reports
        final = self.choose(actor, k, world, state.steps)
        bootstrap = jnp.where(world.terminated | ~world.allowed[k].any(), 0.0, final.bootstrap)
        information = team.information(state.store, state.steps)

        def judge(_: tuple[()]) -> tuple[Bandit, Array]:
            bandit, episode = state.bandit, world.episode
            return team.conclude(bandit, episode, reports, bootstrap=bootstrap, information=information)

        bandit, delta = (as_one_kernel(judge) if self._scalar else judge)(())

        def greedy(obs: Any, step: Any = None) -> Array:
            now = at_step(team.learner, actor, step)
            return team.learner.greedy(now, self.problem.perceive(obs), team.shapes.allowed(obs)[k])

        if (policy_value := self.problem.policy_value) is not None:
            bandit = team.appraise(bandit, k, reports, lambda: policy_value(greedy))
        record = Record(
            raw_return=world.raw_return,
            shaped_return=world.episode.reward,
            policy_value=bandit.worth[k] if self.problem.policy_value else jnp.nan,
            length=world.episode.steps,
            chosen=k,
            delta=delta,
            dropped=state.bandit.active[k] & ~bandit.active[k],
            fallbacks=world.fallbacks,
            switches=reports.switches.sum(),
            deployment=state.bandit.deployment.number if team.settings.budget else 0,
            loss=reports.loss,
            q=reports.q,
        )
        return bandit, jnp.concatenate([jnp.asarray(x).astype(jnp.float32).ravel() for x in record])

    def diagnose(self, state: State) -> Array:
        """The seed's `Status`. The first cause found stays."""
        world, reports = state.world, state.learners.reports
        causes = {
            Status.NON_FINITE_RETURN: ~jnp.isfinite(world.raw_return + world.episode.reward),
            Status.DIVERGED: ~jnp.isfinite(reports.loss + reports.q).all(),
            Status.NO_LEGAL_ACTION: self._stuck(world),
        }
        status = state.status
        for cause, found in causes.items():
            status = jnp.where((status == Status.HEALTHY) & found, jnp.int32(cause), status)
        return status

    def run(self, state: State, episodes: Array, rounds: Array) -> tuple[State, Array]:
        """Go on for at most `rounds` rounds, or until `episodes` in all have been played.

        Where a chunk ends changes no number. Returns the new state and `LOG_SIZE + 1` rows, of
        which the first are the records of the episodes that ended.
        """
        team, strategy, start = self.team, self.team.strategy, state.bandit.episodes
        goal = jnp.minimum(episodes, start + LOG_SIZE)
        blank = jnp.zeros(Record.width(len(team.restrictions)), jnp.float32)

        def is_live(state: State) -> Array:
            return (state.status == Status.HEALTHY) & (state.bandit.episodes < goal)

        def one_round(carry: tuple[State, Array]) -> tuple[State, Array]:
            state, done = carry
            live = is_live(state) & ~self._stuck(state.world)
            due = team.is_update_time(state.world.episode, state.steps)
            if strategy.vectorised:  # an update costs as much for one lane as for all, so all take it at once
                live &= ~(due & strategy.anywhere(live & ~due))
            learners, store = team.learn(state.bandit, state.learners, state.store, state.steps, live & due)
            starts = live & (state.world.episode.steps == 0)
            copies = team.freeze(state.bandit, learners, state.copies, starts)
            state = state._replace(learners=learners, store=store, copies=copies)
            state = self.play(state, state.actor, live)
            return state._replace(status=self.diagnose(state)), done + 1

        def has_ended(state: State) -> Array:
            return state.world.last & (state.status == Status.HEALTHY)

        def goes_on(state: State, done: Array) -> Array:
            return strategy.anywhere(is_live(state)) & (done < rounds)

        def one_episode(carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
            state, done, log = carry
            state, done = lax.while_loop(
                lambda now: goes_on(*now) & ~strategy.anywhere(has_ended(now[0])), one_round, (state, done)
            )
            actor = state.actor
            world, bandit, row = strategy.when(
                has_ended(state), lambda _: self.finish(state, actor), (state.world, state.bandit, blank)
            )
            log = put(log, state.bandit.episodes - start, row)
            return state._replace(world=world, bandit=bandit), done, log

        log = jnp.zeros((LOG_SIZE + 1, len(blank)), jnp.float32)
        state, _, log = lax.while_loop(
            lambda carry: goes_on(*carry[:2]), one_episode, (state, jnp.int32(0), log)
        )
        return state, log
