"""The programs that a cohort needs beyond an agent's: decisions in batches, and late returns."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from csrl_jax.agent.reader import Reader
from csrl_jax.agent.steps import Steps, program
from csrl_jax.base.control import like, take
from csrl_jax.base.keys import Stream, stream_key
from csrl_jax.base.masks import with_fallback
from csrl_jax.learners.protocol import actor_of, is_shared
from csrl_jax.loop.cpu import Driver, when
from csrl_jax.loop.state import Bandit, Learners, Record, Settings
from csrl_jax.rules.rule import View
from csrl_jax.rules.sets import Restrictions

_BATCH_SIZES = (1, 32, 256)
"""Each size is compiled once. Other batches are padded or cut up."""


class CohortSteps:
    def __init__(self, steps: Steps, reader: Reader):
        self._steps, self._reader = steps, reader
        self._decide = program(self._decide_all)
        self.credit = program(self._credit, static_argnames="rules")
        self.plan = program(self._plan, donate_argnames="learners")

    def decide(
        self, settings: Settings, states: Any, learners: np.ndarray, rows: Any
    ) -> tuple[np.ndarray, ...]:
        """For N `rows` of arguments: the masks, whether each is finite, actions, probabilities.

        The masks are the rules' own, without the one passed by hand.
        """
        shared, started = is_shared(settings.learner), []
        for k in [0] if shared else np.unique(learners):
            mine = np.arange(len(learners)) if shared else np.flatnonzero(learners == k)
            size = next((size for size in _BATCH_SIZES if size >= len(mine)), _BATCH_SIZES[-1])
            for at in np.resize(mine, (-(-len(mine) // size), size)):
                whose = learners[at] if shared else np.int32(k)
                started.append(
                    (at, self._decide(settings, states, whose, jax.tree.map(lambda x, at=at: x[at], rows)))
                )
        found = tuple(np.empty((len(learners), *x.shape[1:]), x.dtype) for x in started[0][1])
        for at, parts in started:
            for whole, part in zip(found, parts, strict=True):
                whole[at] = np.asarray(part)
        return found

    def _decide_all(self, settings: Settings, states: Any, k: Array, rows: Any) -> tuple[Array, ...]:
        return jax.vmap(
            lambda k, row: self._decide_one(settings, states, k, *row), (0 if k.ndim else None, 0)
        )(k, rows)

    def _decide_one(
        self,
        settings: Settings,
        states: Any,
        k: Array,
        obs: Any,
        hard: Array,
        guide: Array,
        bonus: Array,
        place: Array,
    ) -> tuple[Array, ...]:
        """`place` is the episode's number and its step, which together fix the decision's randomness."""
        learner, (masks, finite) = settings.learner, self._reader.look(View(obs))
        allowed = with_fallback(masks[:-1], masks[-1] & hard)[0]
        actor = actor_of(learner, states, k)
        if is_shared(learner):
            actor = learner.follow(actor, (guide >= 0) & take(allowed, guide), bonus)
        key = jax.random.fold_in(stream_key(settings.seed, Stream.ACT, place[0]), place[1])
        arguments = key, learner.at_step(actor, place[1]), self._steps.problem.perceive(obs), take(allowed, k)
        action = jnp.int32(learner.act(*arguments).action)
        return masks, finite, action, learner.probabilities(*arguments)[action]

    def _credit(
        self,
        settings: Settings,
        rules: Restrictions,
        bandit: Bandit,
        reports: Any,
        information: Array,
        episode: Any,
    ) -> tuple[Bandit, Array]:
        """The bandit after an episode that was drawn earlier, and the episode's record."""
        algorithm: Any = self._steps.loop(settings, rules).algorithm
        (arm, offer, value, length, fallbacks, deployment), in_force = episode, bandit.selector.offer
        k = arm % len(rules)
        drawn = bandit._replace(chosen=k, selector=bandit.selector._replace(arm=arm, offer=offer))
        after = algorithm.eliminate(algorithm.credit(drawn, value), jnp.nan)
        after = after._replace(selector=after.selector._replace(offer=in_force))
        after = algorithm.select(algorithm.redeploy(when, after, information) if settings.budget else after)
        dropped = take(bandit.active & ~after.active, k)
        scalars = (
            value,
            value,
            jnp.nan,
            length,
            k,
            jnp.nan,
            dropped,
            fallbacks,
            reports.switches.sum(),
            deployment,
        )
        return like(after, bandit), Record(
            *scalars, reports.loss, reports.q, *algorithm.assignment(drawn)
        ).row()

    def _plan(self, settings: Settings, bandit: Bandit, learners: Learners, store: Any) -> Learners:
        """Any active planner may be drawn next, so all of them plan."""
        loop = self._steps.loop(settings)
        key, memory = loop.algorithm.key(Stream.UPDATE, bandit.episodes), loop.algorithm.memory
        return Driver(loop).train(bandit.active, lambda k: (key, memory.sample(key, store, k)), learners)
