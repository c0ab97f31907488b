"""Algorithm 1 joined to an environment: N slots, each of which always holds an open episode.

A *goal* is `int[2]`: the episodes to play in all, and the steps in all or -1. An episode beyond it is drawn,
but waits in its slot.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree
from jax import Array, lax

from csrl_jax.base.control import each, first, like, put, select, stack_of_one, take
from csrl_jax.base.keys import Stream
from csrl_jax.base.masks import rank
from csrl_jax.base.retuning import once
from csrl_jax.base.rows import RowFormat
from csrl_jax.learners.protocol import actor_of, consulted
from csrl_jax.loop.algorithm import Algorithm, Device, Policy
from csrl_jax.loop.state import NEVER, Bandit, Episode, Move, Record, Seen, Slots, State, Status, World
from csrl_jax.rules.rule import View
from csrl_jax.selection.protocol import Draw
from csrl_jax.selection.randomised import Randomised

_Counting = tuple[Bandit, Array, Array]
LOG_SIZE = 1024
"""A chunk ends once it has counted this many episodes, so that no program depends on a run's length."""
AHEAD = 32
"""A slot waits if this many episodes per slot have started since the oldest that is open."""


@dataclass(frozen=True, eq=False)
class Simulator:
    """`place` says where a learner's state is in the stack, if a driver has gathered only some."""

    algorithm: Algorithm
    parallel: int
    place: Callable[[Array], Array] = lambda k: k

    def init(self) -> State:
        """A run's first state, with its first episodes drawn."""
        algorithm, size, zero = self.algorithm, self.parallel, jnp.int32(0)
        state, counts = algorithm.init(), jnp.zeros(len(algorithm.restrictions), jnp.int32)
        bandit, episodes = lax.scan(algorithm.select, state.bandit, zero + np.arange(size, dtype=np.int32))
        finished = jnp.zeros((self._ring, _format(episodes).width), jnp.uint32) if size > 1 else None
        slots = Slots(episodes, each(self._reset, episodes.number), finished, jnp.float32(counts), counts)
        retired = jnp.where(algorithm.restrictions.single_action, counts, NEVER)
        return state._replace(bandit=bandit, slots=slots, retired=retired)

    def empty_log(self) -> Array:
        """A chunk's rows. The first one that is not a record, which may be the spare last, takes junk."""
        width = Record.width(len(self.algorithm.restrictions), self.algorithm.settings)
        return jnp.zeros((LOG_SIZE + self._ring + 1, width), jnp.float32)

    def wanted(self, state: State, goal: Array) -> Array:
        """`bool[N]`: the slots whose episodes may be played."""
        return state.slots.episodes.number < jnp.minimum(goal[0], state.bandit.episodes + max(self._ring, 1))

    def room(self, state: State, goal: Array) -> Array:
        """The steps that the goal leaves to each slot."""
        return jnp.where(goal[1] < 0, NEVER, (goal[1] - state.steps) // self.parallel)

    def is_short(self, state: State, goal: Array) -> Array:
        """Whether the run can go on, and has not reached its goal."""
        short = (state.bandit.episodes < goal[0]) & (self.room(state, goal) > 0)
        return short & (state.status == Status.HEALTHY)

    def is_behind(self, state: State, goal: Array) -> Array:
        """Whether it has reached its goal, but is still to learn from the last steps of its many episodes."""
        if self.parallel == 1:
            return jnp.bool(False)
        owed = state.is_owed & (state.status == Status.HEALTHY) & (goal[0] > 0)
        return owed & ~self.is_short(state, goal)

    def learn(self, device: Device, state: State, goal: Array, now: Array, bursts: Array | int) -> State:
        """If `now`, make the updates that come before the next decisions."""
        algorithm, episodes = self.algorithm, state.slots.episodes
        if not algorithm.plans:
            return algorithm.learn(device, state, now, bursts)
        wanted = self.wanted(state, goal) if self.parallel > 1 else jnp.ones(1, bool)
        whose = jnp.arange(len(algorithm.restrictions))[:, None] == algorithm.whose(episodes.draw)
        starting = (whose & wanted & (episodes.steps == 0)).any(1)
        crowded = (wanted.sum() != 1) | self.is_behind(state, goal)
        return algorithm.plan(device, state, now, starting, crowded)

    def policy(self, state: State) -> Policy:
        """It serves until the learners are next updated or an episode ends."""
        return self.algorithm.policy(state.acting, state.slots.episodes.draw, self._place(state))

    def step(
        self, policy: Policy, episodes: Episode, worlds: World, store: ArrayTree, steps: Array, live: Array
    ) -> tuple[Episode, World, ArrayTree]:
        """Act once in every slot, and share the transitions of the `live` ones.

        The others stay as they were, unless there is only one slot: it then holds junk.
        """
        numbers = steps + rank(live) if self.parallel > 1 else steps[None]
        choices = policy(episodes, worlds.seen, numbers)[0]
        choices = once(choices) if self.parallel > 1 else choices
        after, rewards = each(self._move, worlds.env_state, choices.action, numbers)
        if self.parallel > 1:
            rewards, terminated, last = once((rewards, after.terminated, after.last))
            after = select(live, after._replace(terminated=terminated, last=last), worlds)
        moves = Move(worlds.seen, choices, rewards, after.terminated, after.last, after.seen)
        store, absorbed = self.algorithm.share(store, steps, episodes, moves, live)
        return select(live, absorbed, episodes) if self.parallel > 1 else absorbed, after, store

    def stuck(self, worlds: World) -> Array:
        """`bool[N]`: the hard mask leaves no action. It is never widened, so the run stops."""
        if self.algorithm.restrictions.hard is None:
            return jnp.zeros(self.parallel, bool)
        return ~worlds.last & ~worlds.seen.allowed[:, 0].any(-1)

    def diagnosed(self, state: State, wanted: Array) -> State:
        stuck = (self.stuck(state.slots.worlds) & wanted).any()
        return state._replace(status=self.algorithm.diagnose(state, state.slots.episodes, stuck))

    def follow_one(
        self, device: Device, state: State, policy: Policy, compiled: Callable[[Any], Any] = lambda f: f
    ) -> tuple[Bandit, Slots, Array]:
        """Count the only slot's episode and start the next. Also gives its record, as a row.

        `compiled` may change how the bandit's arithmetic is compiled.
        """
        algorithm, episode = self.algorithm, first(self._closed(state, policy))
        information = algorithm.information(state.store, state.steps)

        def judge(_: tuple[()]) -> tuple[Bandit, Array, Draw]:
            bandit, delta = algorithm.count(state.bandit, episode, state.learners.reports)
            bandit = algorithm.renew(device, bandit, episode.number + 1, information)
            bandit, following = algorithm.select(bandit, episode.number + 1)
            return bandit, delta, following.draw

        bandit, delta, draw = compiled(judge)(())
        slots, row = self._row(device, state, algorithm.record(state, state.bandit, bandit, episode, delta))
        made = bandit.deployment.number if bandit.deployment else episode.deployment
        episodes = stack_of_one(Episode.new(episode.number + 1, draw, made))
        worlds = each(self._reset, episodes.number, slots.worlds)
        return like(bandit, state.bandit), slots._replace(episodes=episodes, worlds=worlds), row

    def follow_all(
        self,
        device: Device,
        state: State,
        log: Array,
        before: Array,
        compiled: Callable[[Any], Any] = lambda f: f,
    ) -> tuple[State, Array]:
        """Count what can be counted, and start episodes where others ended. `log` starts after `before`."""
        algorithm, slots, started = self.algorithm, state.slots, state.bandit.started
        ended, episodes = slots.worlds.last & (state.status == Status.HEALTHY), slots.episodes
        if not algorithm.plans:
            has_future = (ended & ~slots.worlds.terminated).any()
            pending = device.when(
                has_future, lambda _: self._closed(state, self.policy(state)).pending, episodes.pending
            )
            episodes = episodes._replace(pending=pending)
        rows = _format(episodes)
        places = jnp.where(ended, episodes.number % self._ring, self._ring)
        finished = slots.finished.at[places].set(jax.vmap(rows.encode)(episodes), mode="drop")
        countable = jnp.where(ended, started, episodes.number).min() - state.bandit.episodes

        def count(carry: _Counting, i: Array) -> tuple[_Counting, Array]:
            bandit, value, plan = carry
            episode = rows.decode(take(finished, (before + i) % self._ring))
            after, delta = algorithm.count(bandit, episode, state.learners.reports)
            valued = state._replace(slots=slots._replace(value=value, valued_plan=plan))
            kept, row = self._row(device, valued, algorithm.record(state, bandit, after, episode, delta))
            return like((after, kept.value, kept.valued_plan), carry), row

        def judge(log: Array) -> tuple[Bandit, Array, Array, Array, Episode | None]:
            carry, at = (state.bandit, slots.value, slots.valued_plan), state.bandit.episodes - before
            (bandit, value, plan), log = device.scan(count, carry, log, at, countable)
            if self._has_no_choice(episodes.draw):
                tally = bandit.tally._replace(open=bandit.tally.open + free)
                return bandit._replace(tally=tally), value, plan, log, None
            renewed = algorithm.renew(device, bandit, started - self.parallel + free, information)
            bandit, new = algorithm.select_all(
                device, select(free > 0, renewed, bandit), started, free, self.parallel
            )
            return bandit, value, plan, log, new

        free, information = ended.sum(dtype=jnp.int32), algorithm.information(state.store, state.steps)
        bandit, value, plan, log, new = compiled(judge)(log)
        if new is None:  # each slot keeps its draw
            new = jax.vmap(Episode.new)(started + rank(ended), episodes.draw, episodes.deployment)
        else:
            new = jax.tree.map(lambda x: x[rank(ended)], new)
        episodes = select(ended, new, slots.episodes)
        _, worlds = device.update(ended, lambda x: (x[0], self._reset(*x)), (episodes.number, slots.worlds))
        return state._replace(bandit=bandit, slots=Slots(episodes, worlds, finished, value, plan)), log

    @property
    def _ring(self) -> int:
        return AHEAD * self.parallel if self.parallel > 1 else 0

    def _has_no_choice(self, draw: Draw) -> bool:
        """Whether all episodes have the same draw, whatever their returns."""
        settings = self.algorithm.settings
        known = draw.offer is None or type(settings.selector) is Randomised
        return known and len(self.algorithm.restrictions) == 1 and settings.budget is None

    def _place(self, state: State) -> Callable[[Array], Array]:
        return self.place if state.copies is None else lambda k: k

    def _see(self, view: View) -> Seen:
        algorithm = self.algorithm
        return Seen(view.obs, *algorithm.restrictions.allowed(view, algorithm.problem.num_actions))

    def _reset(self, number: Array, ended: World | None = None) -> World:
        """The start of the episode that follows `number` others, in a slot whose last one `ended`."""
        problem, no = self.algorithm.problem, jnp.bool(False)
        if ended is not None and problem.carries_over:
            view = View(ended.restart, ended.env_state)
        else:
            view = problem.reset(self.algorithm.key(Stream.RESET, number))
        return World(self._see(view), view.state, no, no, view.obs if problem.carries_over else None)

    def _move(self, env_state: ArrayTree, action: Array, number: Array) -> tuple[World, Array]:
        problem, reads = self.algorithm.problem, self.algorithm.restrictions.reads
        move = self.algorithm.key(Stream.STEP, number), env_state, action
        view, reward, terminated, last, restart = outcome = problem.step(*move)
        seen = self._see(problem.true_view(*move, outcome) if "state" in reads else view)
        return World(seen, view.state, terminated, last, restart), reward

    def _closed(self, state: State, policy: Policy) -> Episode:
        """The episodes, with the values of their last states in their last errors (Eq. 3)."""
        episodes, (seen, _, terminated, *_) = state.slots.episodes, state.slots.worlds
        has_future = ~terminated & seen.allowed[:, 0].any(-1)
        choices = policy(episodes, seen, jnp.full(self.parallel, state.steps))[0]
        return episodes._replace(pending=episodes.pending + jnp.where(has_future, choices.bootstrap, 0.0))

    def _row(self, device: Device, state: State, record: Record) -> tuple[Slots, Array]:
        """With the exact value of its learner's policy, which is worked out unless that plan was valued."""
        algorithm, slots, k = self.algorithm, state.slots, record.chosen
        learner, problem, value = algorithm.learner, algorithm.problem, algorithm.problem.policy_value
        if value is None:
            return slots, record.row()
        actor = actor_of(learner, state.acting, self._place(state)(k))

        def greedy(obs: ArrayTree, step: Array | None = None) -> Array:
            allowed = algorithm.shapes.allowed(obs)
            now = learner.at_step(consulted(learner, actor, allowed, algorithm.shapes.evidence), step)
            return learner.greedy(now, problem.perceive(obs), allowed[k])

        plan = take(state.learners.reports.switches, k)
        changed = (plan == 0) | (plan != take(slots.valued_plan, k))
        exact = device.when(changed, lambda _: jnp.float32(value(greedy)), take(slots.value, k))
        slots = slots._replace(value=put(slots.value, k, exact), valued_plan=put(slots.valued_plan, k, plan))
        return slots, record._replace(policy_value=exact).row()


def _format(episodes: Episode) -> RowFormat:
    return RowFormat(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), episodes))
