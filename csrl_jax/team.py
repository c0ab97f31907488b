"""The steps of CSRL for one seed, apart from any environment.

Select, act, share, learn, measure, eliminate (Mu et al., 2022, Algorithm 1). `loop` runs them
against a gymnax environment, and `Agent` calls them one step at a time.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from csrl_jax import deployment, selection
from csrl_jax.control import Strategy, put, take
from csrl_jax.elimination import Elimination, Errors
from csrl_jax.experience import Memory, Shapes, Transition
from csrl_jax.learners.protocol import Choice, Learner, Report
from csrl_jax.restriction_sets import UNRESTRICTED, Restrictions
from csrl_jax.selection import Selector, Tally

_RECENT = 10
"""A learner's recent return is a moving average over about this many of its episodes."""


class Stream(enum.IntEnum):
    """Independent sources of randomness within a seed."""

    WEIGHTS, SELECT, ACT, SAMPLE, UPDATE, RESET, STEP, EVALUATE, AUDIT = range(9)


def stream_key(seed: Array, stream: Stream, count: Array | int) -> Array:
    """The key for a stream's `count`-th use, so no key is ever stored.

    Philox is several times as fast as JAX's default generator on a CPU.
    """
    data = jnp.stack([jnp.asarray(seed, jnp.uint32), jnp.uint32(stream)])
    return jax.random.fold_in(jax.random.wrap_key_data(data, impl="philox4x32"), count)


class Settings(NamedTuple):
    """What the user chose for one lane. Every leaf is traced.

    `return_range` is `float[2]`, infinite where it is not known. `budget` is None for no limit.
    """

    seed: Any
    learner: Learner
    selector: Selector
    elimination: Elimination
    return_range: Any
    budget: deployment.Terms | None = None


class Bandit(NamedTuple):
    """Who may act and how each has done.

    Attributes:
        chosen: the learner of the current episode.
        active: `bool[K]`.
        calm: `int[K]`, uses in a row with `delta` at most the threshold.
        recent: `float[K]`, a moving average of returns, which names the best policy at the end.
        worth: `float[K]`, the exact value of each learner's policy when it was last computed.
        appraised: `int[K]`, the number of the plan that `worth` belongs to; 0 for none.
        deployment: under a budget, the `Deployment` in force.
    """

    chosen: Array
    active: Array
    calm: Array
    recent: Array
    worth: Array
    appraised: Array
    tally: Tally
    selector: Any
    deployment: Any

    @property
    def episodes(self) -> Array:
        return self.tally.uses.sum()

    @property
    def best(self) -> Array:
        """The active learner that has lately done best."""
        return jnp.argmax(jnp.where(self.active & (self.tally.uses > 0), self.recent, -jnp.inf))


class Episode(NamedTuple):
    """Sums over the episode so far.

    Attributes:
        reward: the return that learners and the selector see.
        pending: the last step's `reward - Q(s, a)`, which awaits the next state's value.
    """

    steps: Array
    reward: Array
    pending: Array
    errors: Errors


def new_episode() -> Episode:
    zero = jnp.float32(0)
    return Episode(jnp.int32(0), zero, zero, Errors(zero, zero))


class Learners(NamedTuple):
    """K learners' states and their latest reports, stacked."""

    states: Any
    reports: Report


@dataclass(frozen=True, eq=False)
class Team:
    """K learners under one selector. It is built inside a traced function, around `settings`."""

    settings: Settings
    restrictions: Restrictions
    shapes: Shapes
    strategy: Strategy

    @property
    def learner(self) -> Learner:
        return self.settings.learner

    @property
    def memory(self) -> Memory:
        return self.learner.memory(self.shapes)

    @property
    def plans(self) -> bool:
        return self.learner.train_every is None

    def key(self, stream: Stream, count: Array | int) -> Array:
        return stream_key(self.settings.seed, stream, count)

    def init(self) -> tuple[Bandit, Learners, Any]:
        """The bandit with its first choice made, the learners, and the empty memory."""
        size, store = len(self.restrictions), self.memory.init()
        keys = jax.random.split(self.key(Stream.WEIGHTS, 0), size)
        unrestricted = np.array(self.restrictions.names) == UNRESTRICTED
        states = jax.vmap(lambda key, flag: self.learner.init(key, self.shapes, flag))(keys, unrestricted)
        zero = jnp.int32(0)
        _, report = jax.eval_shape(lambda: self._update(zero, take(states, zero), store, zero))
        reports = jax.tree.map(lambda x: jnp.zeros((size, *x.shape), x.dtype), report)
        bandit = Bandit(
            chosen=zero,
            active=jnp.ones(size, bool),
            calm=jnp.zeros(size, jnp.int32),
            recent=jnp.zeros(size),
            worth=jnp.zeros(size),
            appraised=jnp.zeros(size, jnp.int32),
            tally=selection.empty_tally(size, self.settings.return_range),
            selector=self.settings.selector.init(size),
            deployment=self.settings.budget and deployment.first(self.settings.budget, size),
        )
        return self.select(bandit), Learners(states, reports), store

    def select(self, bandit: Bandit) -> Bandit:
        """Choose the learner of the next episode."""
        key = self.key(Stream.SELECT, bandit.episodes)
        if bandit.deployment:
            return bandit._replace(chosen=bandit.deployment.next_learner(key, bandit.tally.uses))
        scores = self.settings.selector.scores(bandit.selector, bandit.tally)
        chosen = selection.choose(key, scores=scores, count=bandit.tally.uses, active=bandit.active)
        return bandit._replace(chosen=chosen)

    def act(self, actor: Any, obs: Any, allowed: Array, steps: Array) -> Choice:
        """The chosen learner's action at the seed's step number `steps`. `allowed: bool[A]`."""
        return self.learner.act(self.key(Stream.ACT, steps), actor, obs, allowed)

    def share(
        self, episode: Episode, store: Any, choice: Choice, transition: Transition, keep: Array
    ) -> tuple[Episode, Any]:
        """Store a transition for every learner that allows it, and add it to the episode's sums."""
        error = jnp.where(episode.steps > 0, episode.pending + choice.bootstrap, 0.0)
        reward = transition.reward
        sums = Episode(
            episode.steps + 1, episode.reward + reward, reward - choice.value, episode.errors.add(error)
        )
        return sums, self.memory.add(store, transition, keep)

    def _update(self, k: Array, state: Any, store: Any, steps: Array) -> tuple[Any, Report]:
        sample_key = jax.random.fold_in(self.key(Stream.SAMPLE, steps), k)
        update_key = jax.random.fold_in(self.key(Stream.UPDATE, steps), k)
        return self.learner.update(update_key, state, self.memory.lesson(sample_key, store, k))

    def is_update_time(self, episode: Episode, steps: Array) -> Array:
        """Whether `learn` has work to do before the seed's step number `steps`."""
        period = self.learner.train_every
        return episode.steps == 0 if period is None else steps % period == 0

    def learn(
        self, bandit: Bandit, learners: Learners, store: Any, steps: Array, now: Array
    ) -> tuple[Learners, Any]:
        """If `now`, update the chosen planner, or every active learner that has anything to learn.

        Under a budget, all active planners may plan as a deployment starts, and at no other time.
        """
        if self.plans and bandit.deployment:
            wanted = bandit.active & (bandit.episodes == bandit.deployment.start)
        elif self.plans:
            wanted = jnp.arange(len(bandit.active)) == bandit.chosen
        elif self.restrictions.single_action.all():
            return learners, store
        else:
            wanted = bandit.active & ~self.restrictions.single_action
        due = now & wanted & self.memory.ready(store)
        learners = self.strategy.for_each(
            due, lambda k, member: Learners(*self._update(k, member.states, store, steps)), learners
        )
        return learners, self.memory.revise(store, learners.reports.feedback, due)

    def first_copies(self, learners: Learners) -> Any:
        """Room for the frozen policies that act under a budget. Planners need none."""
        return learners.states if self.settings.budget and not self.plans else None

    def freeze(self, bandit: Bandit, learners: Learners, copies: Any, episode_starts: Array) -> Any:
        """As a deployment starts, copy the learners that will act in it. The originals train on."""
        if copies is None:
            return None
        due = bandit.active & episode_starts & (bandit.episodes == bandit.deployment.start)
        return self.strategy.for_each(due, lambda k, _: take(learners.states, k), copies)

    def information(self, store: Any, steps: Array) -> Array:
        """The memory's own measure of what has come in, or else the logarithm of the steps."""
        memory = self.memory
        return memory.information(store) if hasattr(memory, "information") else jnp.log1p(steps)

    def redeploy(self, bandit: Bandit, information: Array) -> Bandit:
        """Make the next deployment, if one is due."""
        terms, selector = self.settings.budget, self.settings.selector
        if terms is None:
            return bandit
        due = deployment.is_due(terms, bandit.deployment, episodes=bandit.episodes, information=information)
        made = self.strategy.when(
            due,
            lambda old: deployment.following(terms, old, selector, bandit, information),
            bandit.deployment,
        )
        return bandit._replace(deployment=made)

    def measure(self, bandit: Bandit, episode: Episode, reports: Report, bootstrap: Array) -> Array:
        """The change of the learner that just acted, in the reward's units (Eq. 2 and 3).

        `bootstrap` is the discounted value of the episode's last state: 0 if the task ended.
        """
        if self.plans:
            change = reports.loss[bandit.chosen]
        else:
            errors = episode.errors.add(episode.pending + bootstrap)
            change = self.settings.elimination.change(errors, episode.steps)
        return jnp.where(jnp.asarray(self.restrictions.single_action)[bandit.chosen], 0.0, change)

    def appraise(self, bandit: Bandit, k: Array, reports: Report, value: Callable[[], Array]) -> Bandit:
        """Set learner k's `worth` to `value()`, unless it still follows the plan that was valued."""
        plan = take(reports.switches, k)
        changed = (plan == 0) | (plan != take(bandit.appraised, k))
        worth = self.strategy.when(changed, lambda _: jnp.float32(value()), take(bandit.worth, k))
        return bandit._replace(worth=put(bandit.worth, k, worth), appraised=put(bandit.appraised, k, plan))

    def credit(self, bandit: Bandit, value: Array) -> Bandit:
        """Count the return `value` for the learner that just acted."""
        k, clipped = bandit.chosen, jnp.clip(value, *self.settings.return_range)
        tally = bandit.tally.add(k, clipped)
        weight = (jnp.arange(len(bandit.active)) == k) / jnp.clip(tally.uses, 1, _RECENT)
        return bandit._replace(
            tally=tally,
            recent=bandit.recent + weight * (value - bandit.recent),
            selector=self.settings.selector.observe(bandit.selector, tally, k, clipped),
        )

    def eliminate(self, bandit: Bandit, delta: Array) -> Bandit:
        """Drop the learner that just acted if it has converged, is beaten, and has a looser heir."""
        k, rule = bandit.chosen, self.settings.elimination
        mine = jnp.arange(len(bandit.active)) == k
        calm = jnp.where(delta <= rule.threshold, bandit.calm[k] + 1, 0)
        if bandit.deployment:  # a policy that was frozen before any episode cannot have converged
            calm = jnp.where(bandit.deployment.number > 1, calm, 0)
        looser = jnp.asarray(self.restrictions.looser)
        drop = rule.drops(k, calm=calm, tally=bandit.tally, active=bandit.active, looser=looser)
        return bandit._replace(calm=jnp.where(mine, calm, bandit.calm), active=bandit.active & ~(mine & drop))

    def conclude(
        self, bandit: Bandit, episode: Episode, reports: Report, *, bootstrap: Array, information: Array
    ) -> tuple[Bandit, Array]:
        """End an episode: measure, eliminate, select. Also returns `delta`, in scaled returns."""
        bandit = self.credit(bandit, episode.reward)
        delta = self.measure(bandit, episode, reports, bootstrap) / bandit.tally.width
        return self.select(self.redeploy(self.eliminate(bandit, delta), information)), delta
