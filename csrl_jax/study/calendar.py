"""The algorithm's steps on a calendar: people enter, decide daily, and get a new policy on set days.

It makes the decisions of a `Cohort` that is asked each morning and told each night, in one compiled program.
Person i has slot i, and people enter in that order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from csrl_jax.base.control import select, take
from csrl_jax.base.keys import Stream, stream_key
from csrl_jax.base.masks import leading, weighted_choice
from csrl_jax.loop.algorithm import Algorithm
from csrl_jax.loop.cpu import CORE, bursts_owed
from csrl_jax.loop.problem import Problem
from csrl_jax.loop.state import Bandit, Episode, Move, Record, Seen, State
from csrl_jax.rules.rule import View

NOBODY = 2**30
"""The day of entry of a slot that stays empty."""
_GROUP = 50


class Plan(NamedTuple):
    """One run.

    Attributes:
        entry: `int[N]`, each person's first day, or `NOBODY`.
        effect: the chance that an action is carried out. Otherwise one of current practice is, unseen.
    """

    seed: Array
    entry: Array
    effect: Array


class Diary(NamedTuple):
    """What happened, with leading axes `[N, days]`. `chance` is 0 once a person has stopped."""

    obs: Array
    action: Array
    chance: Array
    legal: Array
    reward: Array


class _Day(NamedTuple):
    """`moves` are the last ones. Those that are `waiting` are shared once their episodes go on."""

    state: State
    episodes: Episode
    views: View
    moves: Move
    waiting: Array
    over: Array
    decisions: Array
    records: Array
    diary: Diary


@dataclass(frozen=True, eq=False)
class Calendar:
    """People in a `problem`, for up to `days` decisions each.

    Attributes:
        see: the masks at an observation.
        practice: current practice's `float[A]` chances at an observation.
    """

    problem: Problem
    see: Callable[[Any], Seen]
    practice: Callable[[Any], Array]
    days: int

    def _start(self, seed: Array, size: int) -> View:
        return jax.vmap(lambda i: self.problem.reset(stream_key(seed, Stream.RESET, i)))(jnp.arange(size))

    def _usual(self, seed: Array, number: Array, obs: Any) -> tuple[Array, Array, Array]:
        """Current practice's action and its chance, and a uniform number."""
        chances, keys = self.practice(obs), jax.random.split(stream_key(seed, Stream.PRACTICE, number))
        action = weighted_choice(keys[0], chances, chances > 0)
        return action, chances[action], jax.random.uniform(keys[1], dtype=jnp.float32)

    def _move(
        self, seed: Array, number: Array, view: View, action: Array
    ) -> tuple[View, Array, Array, Array]:
        """A person's luck depends on `number` alone, so it is the same under any policy."""
        after, reward, terminated, last, _ = self.problem.step(
            stream_key(seed, Stream.STEP, number), view.state, action
        )
        return View(after.obs, after.state), reward, terminated, last | (number % self.days == self.days - 1)

    def under_practice(self, seed: Array, size: int) -> Diary:
        """The same people, with the same luck, had they not been in the study."""

        def day(carry: tuple[View, Array], number: Array) -> tuple[tuple[View, Array], Diary]:
            view, over = carry
            action, chance, _ = self._usual(seed, number, view.obs)
            after, reward, _, last = self._move(seed, number, view, action)
            legal = self.see(view.obs).allowed[0]
            return (select(over, view, after), over | last), Diary(
                view.obs, action, chance * ~over, legal, jnp.where(over, 0.0, reward)
            )

        numbers = np.arange(size * self.days, dtype=np.int32).reshape(size, -1)
        return jax.vmap(lambda view, own: lax.scan(day, (view, jnp.bool(False)), own)[1])(
            self._start(seed, size), numbers
        )

    def study(
        self, algorithm: Algorithm, state: State, plan: Plan, every: Array
    ) -> tuple[Diary, Array, Array]:
        """Also gives the episodes' records and the run's status. A manual budget deploys `every` few days."""
        size, group, views = (
            len(plan.entry),
            min(len(plan.entry), _GROUP),
            self._start(plan.seed, len(plan.entry)),
        )
        people, nobody, yes = jnp.arange(size, dtype=jnp.int32), jnp.zeros(size, bool), jnp.bool(True)

        def decide(now: _Day, people: Array, places: Array) -> tuple[Move, View, Diary]:
            """For these people, who have these `places` in the day's order."""
            episodes, views = jax.tree.map(lambda x: x[people], (now.episodes, now.views))
            seen, policy = jax.vmap(self.see)(views.obs), algorithm.policy(now.state.acting, episodes.draw)
            numbers = people * self.days + episodes.steps
            choices, chances = policy(episodes, seen, now.decisions + places)
            usual, _, luck = jax.vmap(self._usual, (None, 0, 0))(plan.seed, numbers, seen.obs)
            done = jnp.where(luck < plan.effect, choices.action, usual)
            after, reward, terminated, last = jax.vmap(self._move, (None, 0, 0, 0))(
                plan.seed, numbers, views, done
            )
            moves = Move(seen, choices, reward, terminated, last, jax.vmap(self.see)(after.obs))
            return moves, after, Diary._make([seen.obs, choices.action, chances, seen.allowed[:, 0], reward])

        def shared(now: _Day, keep: Array) -> _Day:
            store, episodes = algorithm.share(now.state.store, now.state.steps, now.episodes, now.moves, keep)
            state = now.state._replace(store=store, steps=now.state.steps + keep.sum(dtype=jnp.int32))
            return now._replace(state=state, episodes=select(keep, episodes, now.episodes))

        def morning(now: _Day, day: Array) -> _Day:
            state, manual = now.state, algorithm.settings.budget is not None
            asked = (day > 0) & (day % every == 0)
            if not manual:
                now = shared(now, now.waiting)
                state = now.state
            information = algorithm.information(state.store, now.decisions)
            state = state._replace(
                bandit=algorithm.renew(CORE, state.bandit, now.over.sum(dtype=jnp.int32), information, asked)
            )
            due = state.bandit.deployment.is_new if state.bandit.deployment else yes
            state = algorithm.learn(CORE, state, due, due * bursts_owed(algorithm, state))
            now = now._replace(state=algorithm.deploy(CORE, state, yes))
            now = shared(now, now.waiting) if manual else now
            first, entering = (plan.entry < day).sum(dtype=jnp.int32), plan.entry == day
            bandit, new = algorithm.select_all(
                CORE, now.state.bandit, first, entering.sum(dtype=jnp.int32), size
            )
            episodes = select(entering, jax.tree.map(lambda x: x[people - first], new), now.episodes)
            return now._replace(state=now.state._replace(bandit=bandit), episodes=episodes)

        def night(now: _Day) -> _Day:
            def count(bandit: Bandit, i: Array) -> tuple[Bandit, Array]:
                episode = take(now.episodes, i)
                after, delta = algorithm.count(bandit, episode, now.state.learners.reports)
                return after, algorithm.record(now.state, bandit, after, episode, delta).row()

            counted, oldest = now.state.bandit.episodes, jnp.where(now.over, size, people).min()
            bandit, records = CORE.scan(count, now.state.bandit, now.records, counted, oldest - counted)
            state = now.state._replace(bandit=bandit, status=algorithm.diagnose(now.state, now.episodes))
            return now._replace(state=state, records=records)

        def one_day(day: Array, now: _Day) -> _Day:
            now = morning(now, day)
            live = (plan.entry <= day) & ~now.over
            order, count = leading(live), live.sum(dtype=jnp.int32)

            def some(i: Array, old: tuple[Move, View, Diary]) -> tuple[Move, View, Diary]:
                """Only those who are in the study today cost anything."""
                places = i * group + np.arange(group, dtype=np.int32)
                own = order[jnp.minimum(places, count - 1)]
                *new, entry = decide(now, own, places)
                steps, own = now.episodes.steps[own], jnp.where(places < count, own, size)
                moves, views = jax.tree.map(lambda x, y: x.at[own].set(y, mode="drop"), old[:2], tuple(new))
                return (
                    moves,
                    views,
                    jax.tree.map(lambda x, y: x.at[own, steps].set(y, mode="drop"), old[2], entry),
                )

            moves, views, diary = lax.fori_loop(
                jnp.int32(0), -(-count // group), some, (now.moves, now.views, now.diary)
            )
            ended = live & moves.last
            now = now._replace(views=views, moves=moves, diary=diary, decisions=now.decisions + count)
            now = now._replace(waiting=live & ~ended, over=now.over | ended)
            return night(shared(now, ended))

        episodes = algorithm.select_all(CORE, state.bandit, jnp.int32(0), jnp.int32(0), size)[1]
        records = jnp.zeros(
            (size, Record.width(len(algorithm.restrictions), algorithm.settings)), jnp.float32
        )
        start = _Day(state, episodes, views, None, nobody, nobody, jnp.int32(0), records, None)  # type: ignore[arg-type]
        moves, _, entry = jax.eval_shape(decide, start, people, people)
        start = start._replace(
            moves=jax.tree.map(jnp.zeros_like, moves),
            diary=jax.tree.map(lambda x: jnp.zeros((size, self.days, *x.shape[1:]), x.dtype), entry),
        )
        last = jnp.where(plan.entry < NOBODY, plan.entry, 0).max()
        end = lax.fori_loop(jnp.int32(0), last + self.days, one_day, start)
        return end.diary, end.records, end.state.status
