"""Algorithm 1 of Mu et al. (2022), for one run. Every method is a configuration of it.

    for each episode:
        select a learner
        for each step: act with it, share the transition, and let the active learners learn
        measure how much it changed
        eliminate it if it has converged and is beaten

`episodes` joins these steps to an environment, and the drivers `cpu` and `accelerator` repeat them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from csrl_jax import selection
from csrl_jax.base.control import like, take
from csrl_jax.base.keys import Stream, stream_key
from csrl_jax.base.sums import Sum
from csrl_jax.learners.memory import Memory, Shapes, Transition
from csrl_jax.learners.protocol import Choice, Learner, Report, is_shared
from csrl_jax.loop.state import Bandit, Episode, Learners, Settings
from csrl_jax.rules.sets import Restrictions

Train = Callable[[Array, Callable[[Array], tuple[Array, Any]], Learners], Learners]
"""A driver's way to update the learners that are `due: bool[K]`, given each one's key and batch."""
_RECENT = 10
"""A learner's recent return is a moving average over about this many of its episodes."""


@dataclass(frozen=True, eq=False)
class Algorithm:
    """K learners under one selector. It is built inside a traced function, around `settings`."""

    settings: Settings
    restrictions: Restrictions
    shapes: Shapes

    def select(self, bandit: Bandit) -> Bandit:
        """Choose the learner of the next episode (Eq. 1)."""
        key = self.key(Stream.SELECT, bandit.episodes)
        scores = self.settings.selector.scores(bandit.selector, bandit.tally)
        chosen = selection.choose(key, scores=scores, count=bandit.tally.uses, active=bandit.active)
        return bandit._replace(chosen=chosen)

    def act(self, actor: Any, episode: Episode, obs: Any, allowed: Array, steps: Array) -> Choice:
        """The action among `allowed: bool[A]` of the learner whose state is `actor`."""
        now = self.learner.at_step(actor, episode.steps)
        action, value, bootstrap = self.learner.act(self.key(Stream.ACT, steps), now, obs, allowed)
        return Choice(jnp.int32(action), jnp.float32(value), jnp.float32(bootstrap))

    def share(
        self, episode: Episode, store: Any, choice: Choice, transition: Transition, keep: Array
    ) -> tuple[Episode, Any]:
        """Store a transition for every learner that allows it, and add it to the episode's sums."""
        errors = episode.errors.add(jnp.where(episode.steps > 0, episode.pending + choice.bootstrap, 0.0))
        reward = Sum(episode.reward, episode.excess).add(transition.reward)
        episode = Episode(episode.steps + 1, *reward, transition.reward - choice.value, errors)
        return episode, like(self.memory.add(store, transition, keep), store)

    def learn(
        self, train: Train, bandit: Bandit, learners: Learners, store: Any, steps: Array, now: Array
    ) -> tuple[Learners, Any]:
        """If `now`, update the learners that are `learning` and have enough to learn from."""
        if not self.plans and self.restrictions.single_action.all():
            return learners, store

        due = now & self.learning(bandit) & self.memory.ready(store)

        def draw(k: Array) -> tuple[Array, Any]:
            sample, update = (
                jax.random.fold_in(self.key(x, steps), k) for x in (Stream.SAMPLE, Stream.UPDATE)
            )
            return update, self.memory.sample(sample, store, due if is_shared(self.learner) else k)

        learners = train(self.in_stack(due), draw, learners)
        return learners, self.memory.take_feedback(store, learners.reports.feedback, due)

    def learning(self, bandit: Bandit) -> Array:
        """`bool[K]`: the chosen planner, or every active deep learner that has anything to learn."""
        if self.plans:
            return jnp.arange(len(bandit.active)) == bandit.chosen
        return bandit.active & ~self.restrictions.single_action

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

    def measure(self, bandit: Bandit, episode: Episode, reports: Report, bootstrap: Array) -> Array:
        """`delta`, the change of the learner that just acted, in scaled returns (Eq. 2 and 3).

        `bootstrap` is the discounted value of the episode's last state: 0 if the task ended.
        """
        if self.plans:
            change = take(reports.loss, bandit.chosen)
        else:
            errors = episode.errors.add(episode.pending + bootstrap)
            change = self.settings.elimination.change(errors, episode.steps)
        fixed = take(jnp.asarray(self.restrictions.single_action), bandit.chosen)
        return jnp.where(fixed, 0.0, change) / bandit.tally.width

    def eliminate(self, bandit: Bandit, delta: Array) -> Bandit:
        """Drop the learner that just acted if it has converged, is beaten, and has a looser heir."""
        k, rule = bandit.chosen, self.settings.elimination
        mine, looser = jnp.arange(len(bandit.active)) == k, jnp.asarray(self.restrictions.looser)
        streak = jnp.where(delta <= rule.threshold, take(bandit.streak, k) + 1, 0)
        drop = rule.drops(k, streak=streak, tally=bandit.tally, active=bandit.active, looser=looser)
        return bandit._replace(
            streak=jnp.where(mine, streak, bandit.streak), active=bandit.active & ~(mine & drop)
        )

    def leader(self, bandit: Bandit) -> tuple[Array, Array] | None:
        """The rule that leads the chosen learner (-1 for none) and its bonus, if the selector ever leads."""
        return None

    def assignment(self, bandit: Bandit) -> tuple[Array, ...]:
        """What a record keeps of how the learner was drawn: `Record.led` and `Record.probability`."""
        return ()

    def in_stack(self, learners: Array) -> Array:
        """The states of `learners: bool[K]`, as a mask over the stack. One state may serve them all."""
        return learners.any(keepdims=True) if is_shared(self.learner) else learners

    def is_update_time(self, *, steps: Any, length: Any) -> Any:
        """Whether to learn before the run's step `steps`, which is its episode's step `length`."""
        return length == 0 if self.plans else steps % self.learner.traits.train_every == 0

    @property
    def learner(self) -> Learner:
        return self.settings.learner

    @property
    def memory(self) -> Memory:
        return self.learner.memory(self.shapes)

    @property
    def plans(self) -> bool:
        return self.learner.traits.plans

    def key(self, stream: Stream, count: Array | int) -> Array:
        return stream_key(self.settings.seed, stream, count)
