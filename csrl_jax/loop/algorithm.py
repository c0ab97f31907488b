"""Algorithm 1 of Mu et al. (2022), as pure steps over N open episodes. Every method is a configuration of it.

    for each episode:
        select a learner
        for each step: act with it, share the transition, and let the active learners learn
        credit its return, and measure how much it changed
        eliminate it if it has converged and is beaten

The paper has N = 1. Otherwise the episodes take their steps side by side, and are counted in the order in
which they started. `simulator` calls these steps for a sweep, and `serving.live` for an agent or a cohort.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array, lax

from csrl_jax import deployment
from csrl_jax.base.control import each, first, like, stack_of_one, take
from csrl_jax.base.keys import Stream, stream_key
from csrl_jax.base.masks import pick, rank, weighted_choice
from csrl_jax.deployment import Deployment
from csrl_jax.learners import native
from csrl_jax.learners.memory import Memory, Shapes, Transition
from csrl_jax.learners.protocol import (
    Choice,
    Learner,
    NotedChoice,
    Report,
    actor_of,
    blank_report,
    can_follow,
    consulted,
    consults,
    is_shared,
)
from csrl_jax.loop.chances import bounded
from csrl_jax.loop.problem import Problem
from csrl_jax.loop.state import Bandit, Episode, Learners, Move, Record, Seen, Settings, State, Status
from csrl_jax.rules.sets import UNRESTRICTED, Restrictions
from csrl_jax.selection.protocol import Draw, Selector, Situation, Tally, choose, empty_tally, with_defaults

T = TypeVar("T")
Y = TypeVar("Y")
Batches = Callable[[Array], tuple[Array, ArrayTree]]
"""From a learner's number to the key and the batch of its update."""
Policy = Callable[[Episode, Seen, Array], tuple[Choice, Array | None]]
"""From N episodes, what they see and their decisions' numbers, to choices and their probabilities."""


class Device(Protocol):
    """How work that is not always due gets done. A CPU skips it, and an accelerator mostly masks it."""

    def when(self, condition: Array, function: Callable[[T], T], operand: T) -> T:
        """`function(operand)` if `condition`, else `operand`. It may copy: keep `operand` small."""

    def scan(
        self, step: Callable[[T, Array], tuple[T, Y]], carry: T, out: Y, start: Array, count: Array
    ) -> tuple[T, Y]:
        """`carry, out[i] = step(carry, i)` for `count` numbers from `start` on. Keep `carry` small."""

    def update(self, due: Array, function: Callable[[T], T], stack: T) -> T:
        """`stack`, with `function` applied to the members that are `due`."""

    def train(self, learner: Learner, due: Array, batches: Batches, learners: Learners) -> Learners:
        """Update the states that are `due`."""

    def freeze(self, due: Array, learners: Learners, copies: T) -> T:
        """Copy the states that are `due`."""


@dataclass(frozen=True, eq=False)
class Algorithm:
    """K learners under one selector. It is built inside a traced function, around `settings`.

    Attributes:
        problem: gives what learners see of observations and rewards. Its environment is not used.
        native: updates and decisions are made by the native kernel.
        chances: decisions come with their probabilities, and else with None.
    """

    settings: Settings
    problem: Problem
    restrictions: Restrictions
    shapes: Shapes
    native: bool = False
    chances: bool = False

    def init(self) -> State:
        """A run in which no episode has started."""
        settings, size, zero = self.settings, len(self.restrictions), jnp.int32(0)
        unrestricted = self._in_stack(jnp.asarray([x == UNRESTRICTED for x in self.restrictions.names]))
        keys = jax.random.split(self.key(Stream.WEIGHTS, 0), len(unrestricted))
        states = jax.vmap(lambda key, flag: self.learner.init(key, self.shapes, flag))(keys, unrestricted)
        blank = blank_report(self.learner, self.shapes)
        reports = jax.tree.map(lambda x: jnp.zeros((len(keys), *x.shape), x.dtype), blank)
        bandit = Bandit(
            active=jnp.ones(size, bool),
            streak=jnp.zeros(size, jnp.int32),
            recent=jnp.zeros(size, jnp.float32),
            tally=empty_tally(size, settings.return_range),
            selector=self.selector.init(size),
            deployment=settings.budget and deployment.first(settings.budget, size),
        )
        bandit = bandit if settings.budget else self.prepare(bandit)
        copies = states if settings.budget and not self.plans else None
        status = jnp.int32(Status.HEALTHY)
        return State(zero, zero, status, bandit, Learners(states, reports), self.memory.init(), copies)

    def select(self, bandit: Bandit, number: Array) -> tuple[Bandit, Episode]:
        """Start the episode that follows `number` others, with a learner of its own (Eq. 1)."""
        key, tally, current = self.key(Stream.SELECT, number), bandit.tally, bandit.deployment
        if current:
            favourite = current.next_learner(key, tally.started)
        else:
            scores = self.selector.scores(bandit.selector, tally)
            favourite = choose(key, scores=scores, tally=tally, active=bandit.active)
        draw = self.selector.draw(key, bandit.selector, favourite)
        episode = Episode.new(number, draw, current.number if current else jnp.int32(0))
        return bandit._replace(tally=tally.start(self.whose(draw))), jax.tree.map(jnp.asarray, episode)

    def act(
        self, learner: Learner, actor: ArrayTree, episode: Episode, seen: Seen, number: Array
    ) -> tuple[Choice, Array | None]:
        """The run's decision `number`, by the learner whose state is `actor`, and its probability."""
        arm, offer = episode.draw
        if offer and is_shared(learner):
            favoured = (arm == len(self.restrictions)) & take(seen.allowed, offer.guide)
            actor = learner.follow(actor, favoured, take(offer.bonus, arm))
        actor = consulted(learner, actor, seen.allowed, self.shapes.evidence)
        obs, allowed = self.problem.perceive(seen.obs), take(seen.allowed, self.whose(episode.draw))
        given = self.key(Stream.ACT, number), learner.at_step(actor, episode.steps), obs, allowed
        made = learner.act(*given)
        choice = Choice(jnp.int32(made[0]), jnp.float32(made[1]), jnp.float32(made[2]))
        chance = jnp.float32(learner.probabilities(*given)[choice.action]) if self.chances else None
        if self.settings.probability_range is not None:
            choice, chance = self._redrawn(learner, given, choice, seen, number)
        return made._replace(**choice._asdict()) if isinstance(made, NotedChoice) else choice, chance

    def share(
        self, store: ArrayTree, steps: Array, episodes: Episode, moves: Move, keep: Array
    ) -> tuple[ArrayTree, Episode]:
        """Add each move to its episode's sums, and store those to `keep` for every learner that allows them.

        Last moves go first, as in a live system, where any other is whole only at the next decision.
        """
        if len(keep) == 1:
            episode, transition = self._absorb(*first((episodes, moves)), steps)
            return like(self.memory.add(store, transition.cleaned(), keep[0]), store), stack_of_one(episode)
        places = jnp.where(
            moves.last, rank(keep & moves.last), (keep & moves.last).sum() + rank(keep & ~moves.last)
        )
        episodes, transitions = jax.vmap(self._absorb)(episodes, moves, steps + places.astype(jnp.int32))
        return like(self.memory.add_by_slot(store, transitions, keep, places), store), episodes

    def learn(self, device: Device, state: State, now: Array, bursts: Array | int) -> State:
        """If `now`, make up to `bursts` of those that are owed, for the active learners with a choice."""
        has_choice = ~self.restrictions.single_action

        def burst(_: Array | int, state: State) -> State:
            owed = now & state.is_owed
            if has_choice.any():
                state = self._train(device, state, owed & state.bandit.active & has_choice, state.next_burst)
            return state._replace(next_burst=state.next_burst + owed * self.learner.traits.train_every)

        once = isinstance(bursts, int) and bursts == 1
        return burst(0, state) if once else lax.fori_loop(0, bursts, burst, state)

    def plan(self, device: Device, state: State, now: Array, starting: Array, crowded: Array) -> State:
        """A planner's `learn`. Under a budget all plan for a new deployment, and at no other time.

        Otherwise those that are `starting: bool[K]` an episode do. If the run is `crowded` with other
        episodes than one, all active ones also plan, as soon as an episode's worth of steps has come.
        """
        active, current, owed = state.bandit.active, state.bandit.deployment, now & crowded & state.is_owed
        due = active & current.is_new if current else starting | (active & owed)
        state = self._train(device, state, now & due, state.steps)
        period = self.learner.traits.horizon or 1
        return state._replace(next_burst=jnp.where(owed, state.steps + period, state.next_burst))

    def deploy(self, device: Device, state: State, now: Array) -> State:
        """If `now`, let a new deployment's policies act. Deep learners train on behind their copies."""
        if not (current := state.bandit.deployment):
            return state
        if state.copies is not None:
            due = self._in_stack(now & current.is_new & state.bandit.active)
            state = state._replace(copies=device.freeze(due, state.learners, state.copies))
        current = current._replace(is_new=current.is_new & ~now)
        return state._replace(bandit=state.bandit._replace(deployment=current))

    def credit(self, bandit: Bandit, episode: Episode) -> Bandit:
        """Count a finished episode's return for its learner."""
        value = episode.shaped.total
        tally = bandit.tally.add(self.whose(episode.draw), jnp.clip(value, *self.settings.return_range))
        state, recent = self.selector.credit(bandit.selector, tally, bandit.recent, episode.draw, value)
        return like(bandit._replace(tally=tally, selector=state, recent=recent), bandit)

    def measure(self, bandit: Bandit, episode: Episode, reports: Report) -> Array:
        """`delta`, the change of a finished episode's learner, in scaled returns (Eq. 2 and 3)."""
        k = self.whose(episode.draw)
        if self.plans:
            change = take(reports.loss, k)
        else:
            change = self.settings.elimination.change(episode.errors.add(episode.pending), episode.steps)
        fixed = take(jnp.asarray(self.restrictions.single_action), k)
        return jnp.where(fixed, 0.0, change) / bandit.tally.width

    def eliminate(self, bandit: Bandit, episode: Episode, delta: Array) -> Bandit:
        """Drop the episode's learner if it has converged, is beaten, and has a looser heir."""
        k, rule = self.whose(episode.draw), self.settings.elimination
        mine, looser = jnp.arange(len(bandit.active)) == k, jnp.asarray(self.restrictions.looser)
        if (beaten := self.selector.beaten(bandit.selector)) is not None:
            # Its test is against `U`. `eliminate=False` sets the threshold to minus infinity.
            drop = beaten & (k > 0) & self._has_baseline & (rule.threshold > -jnp.inf)
            return bandit._replace(active=bandit.active & ~(mine & drop))
        # A policy that was frozen before any episode cannot have converged.
        streak = jnp.where(
            (delta <= rule.threshold) & (episode.deployment != 1), take(bandit.streak, k) + 1, 0
        )
        drop = rule.drops(k, streak=streak, tally=bandit.tally, active=bandit.active, looser=looser)
        return bandit._replace(
            streak=jnp.where(mine, streak, bandit.streak), active=bandit.active & ~(mine & drop)
        )

    def count(self, bandit: Bandit, episode: Episode, reports: Report) -> tuple[Bandit, Array]:
        """The three steps that follow an episode. Also gives `delta`."""
        bandit = self.credit(bandit, episode)
        delta = self.measure(bandit, episode, reports)
        return self.eliminate(bandit, episode, delta), delta

    def renew(
        self,
        device: Device,
        bandit: Bandit,
        finished: Array,
        information: Array | None,
        asked: Array | bool = False,
    ) -> Bandit:
        """Once episodes have ended, let the selector's next draws follow them: now, or at a deployment.

        A manual budget makes one only if it is `asked` to.
        """
        budget, current = self.settings.budget, bandit.deployment
        if not (budget and current and information is not None):
            return self.prepare(bandit)

        def following(old: tuple[Deployment, ArrayTree]) -> tuple[Deployment, ArrayTree]:
            state = self.prepare(bandit).selector
            share = partial(self.selector.shares, state, bandit.tally, self._situation(bandit))
            known = {"episodes": finished, "information": information, "uses": bandit.tally.started}
            return like((deployment.following(budget, current, share, **known), state), old)

        due = deployment.is_due(budget, current, episodes=finished, information=information)
        made, state = device.when(due | asked, following, (current, bandit.selector))
        return bandit._replace(deployment=made, selector=state)

    def prepare(self, bandit: Bandit) -> Bandit:
        state = self.selector.prepare(bandit.selector, self._situation(bandit))
        return bandit._replace(selector=like(state, bandit.selector))

    def information(self, store: ArrayTree, decisions: Array) -> Array | None:
        """What `renew` takes."""
        return self.memory.information(store, decisions) if self.settings.budget else None

    def select_all(
        self, device: Device, bandit: Bandit, number: Array, count: Array, size: int
    ) -> tuple[Bandit, Episode]:
        """`select` for `count` episodes in turn, from `number`. It gives `size`, and they come first."""
        blank = jax.eval_shape(self.select, bandit, number)[1]

        def one(tally: Tally, i: Array) -> tuple[Tally, Draw]:
            after, episode = self.select(bandit._replace(tally=tally), number + i)
            return after.tally, episode.draw

        draws = jax.tree.map(lambda x: jnp.zeros((size, *x.shape), x.dtype), blank.draw)
        tally, draws = device.scan(one, bandit.tally, draws, jnp.int32(0), count)
        made = bandit.deployment.number if bandit.deployment else jnp.int32(0)
        numbers = number + jnp.arange(size, dtype=jnp.int32)
        return bandit._replace(tally=tally), jax.vmap(Episode.new, (0, 0, None))(numbers, draws, made)

    def policy(self, states: ArrayTree, draws: Draw, place: Callable[[Array], Array] = lambda k: k) -> Policy:
        """`act` for N episodes that have these draws. Learner k is member `place(k)` of the `states`."""
        places = each(place, self.whose(draws))
        learner = self._fastest(crowd=len(places) > 1)
        if len(places) == 1:
            return partial(each, partial(self.act, learner, actor_of(learner, states, places[0])))
        if is_shared(learner):
            act = jax.vmap(lambda k, *given: self.act(learner, actor_of(learner, states, k), *given))
            return partial(act, places)

        def by_everyone(*given: Any) -> tuple[Choice, Array | None]:
            """Asking each learner about all episodes costs less than fetching each episode's weights."""
            answers = each(lambda actor: jax.vmap(partial(self.act, learner, actor))(*given), states)
            return jax.tree.map(lambda x: jnp.take_along_axis(x, places[None], 0, mode="clip")[0], answers)

        return by_everyone

    def record(self, state: State, before: Bandit, after: Bandit, episode: Episode, delta: Array) -> Record:
        """Of the episode whose count took the bandit from `before` to `after`."""
        (arm, offer), k, reports = episode.draw, self.whose(episode.draw), state.learners.reports
        return Record(
            raw_return=episode.raw.total,
            shaped_return=episode.shaped.total,
            policy_value=jnp.nan,
            length=episode.steps,
            chosen=k,
            delta=delta,
            dropped=take(before.active & ~after.active, k),
            fallbacks=episode.fallbacks,
            switches=reports.switches.sum(),
            deployment=episode.deployment,
            clock_high=state.steps >> 16,
            clock_low=state.steps & 0xFFFF,
            loss=reports.loss,
            q=reports.q,
            led=arm != k if offer else (),
            probability=offer.by_learner() if offer else (),
        )

    def diagnose(self, state: State, episodes: Episode | None = None, stuck: Array | bool = False) -> Array:
        """The run's `Status`. The first cause found stays."""
        reports, status = state.learners.reports, state.status
        returns = episodes.raw.total + episodes.shaped.total if episodes else 0.0
        causes = {
            Status.NON_FINITE_RETURN: ~jnp.isfinite(returns).all(),
            Status.DIVERGED: ~jnp.isfinite(reports.loss + reports.q).all(),
            Status.NO_LEGAL_ACTION: stuck,
        }
        for cause, found in causes.items():
            status = jnp.where((status == Status.HEALTHY) & found, jnp.int32(cause), status)
        return status

    def whose(self, draw: Draw) -> Array:
        """The learner that acts."""
        return draw.arm % len(self.restrictions) if draw.offer else draw.arm

    def key(self, stream: Stream, count: Array | int) -> Array:
        return stream_key(self.settings.seed, stream, count)

    @property
    def learner(self) -> Learner:
        return self.settings.learner

    @property
    def selector(self) -> Selector:
        return with_defaults(self.settings.selector)

    @cached_property
    def memory(self) -> Memory:
        return self.learner.memory(self.shapes)

    @property
    def plans(self) -> bool:
        return self.learner.traits.plans

    @property
    def _has_baseline(self) -> bool:
        return self.restrictions.names[0] == UNRESTRICTED

    def _fastest(self, crowd: bool = False) -> Learner:
        return native.on_kernel(self.learner, crowd) if self.native else self.learner

    def _situation(self, bandit: Bandit) -> Situation:
        leads = self._has_baseline and can_follow(self.learner)
        return Situation(
            bandit.active, bandit.recent, self._has_baseline, leads, self.plans, consults(self.learner)
        )

    def _in_stack(self, learners: Array) -> Array:
        """The states of `learners: bool[K]`, as a mask over the stack. One state may serve them all."""
        return learners.any(keepdims=True) if is_shared(self.learner) else learners

    def _train(self, device: Device, state: State, wanted: Array, steps: Array) -> State:
        """Update the learners that are `wanted: bool[K]` and have enough to learn from."""
        memory, store = self.memory, state.store
        due = wanted & memory.ready(store)

        def batches(k: Array) -> tuple[Array, ArrayTree]:
            sample, update = (
                jax.random.fold_in(self.key(x, steps), k) for x in (Stream.SAMPLE, Stream.UPDATE)
            )
            return update, memory.sample(sample, store, due if is_shared(self.learner) else k)

        learners = device.train(self._fastest(), self._in_stack(due), batches, state.learners)
        store = memory.take_feedback(store, learners.reports.feedback, due)
        return state._replace(learners=learners, store=store)

    def _redrawn(
        self, learner: Learner, given: tuple[Any, ...], choice: Choice, seen: Seen, number: Array
    ) -> tuple[Choice, Array | None]:
        """The decision under `probability_range`. A learner with no probabilities counts as certain."""
        places, own = jnp.arange(self.shapes.num_actions), jnp.float32(learner.probabilities(*given))
        legal = seen.allowed[0] if self._has_baseline else jnp.ones(len(places), bool)
        own = jnp.where(jnp.isnan(own).any(), places == choice.action, own)
        chances = bounded(own, legal, self.settings.probability_range)
        action = weighted_choice(self.key(Stream.BOUND, number), chances, legal)
        value = jnp.float32(learner.act(given[0], given[1], given[2], places == action).value)
        return Choice(action, value, choice.bootstrap), pick(chances, action) if self.chances else None

    def _absorb(self, episode: Episode, move: Move, place: Array) -> tuple[Episode, Transition]:
        """The episode after its move, and the transition, which follows `place` others of the run."""
        before, choice, reward, terminated, last, after = move
        transition = Transition(
            step=episode.steps,
            obs=self.problem.perceive(before.obs),
            action=choice.action,
            reward=self.problem.shaped(reward),
            next_obs=self.problem.perceive(after.obs),
            terminated=terminated,
            last=last,
            shared=lax.dynamic_index_in_dim(before.allowed, choice.action, axis=1, keepdims=False),
            next_allowed=after.allowed,
            gap=place - episode.latest if self.shapes.interleaved else 1,
            note=getattr(choice, "note", None),
            allowed=before.allowed if is_shared(self.learner) else None,
        )
        absorbed = episode._replace(
            steps=episode.steps + 1,
            latest=place if self.shapes.interleaved else episode.latest,
            raw=episode.raw.add(reward),
            shaped=episode.shaped.add(transition.reward),
            pending=transition.reward - choice.value,
            errors=episode.errors.add(jnp.where(episode.steps > 0, episode.pending + choice.bootstrap, 0.0)),
            fallbacks=episode.fallbacks + take(before.empty, self.whose(episode.draw)),
        )
        return like(absorbed, episode), transition
