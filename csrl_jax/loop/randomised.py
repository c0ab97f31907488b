"""Algorithm 1 under the selector `Randomised`, with or without a budget."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from csrl_jax import deployment
from csrl_jax.base.control import like, select, take
from csrl_jax.base.keys import Stream
from csrl_jax.base.masks import masked_argmax
from csrl_jax.learners.protocol import can_follow
from csrl_jax.loop.algorithm import Algorithm
from csrl_jax.loop.budget import Budgeted, When
from csrl_jax.loop.state import Bandit
from csrl_jax.rules.sets import UNRESTRICTED
from csrl_jax.selection.randomised import Estimates, Offer


class RandomDraws(Algorithm):
    """The steps that change when the learner is drawn at random, and rules are dropped on evidence."""

    @property
    def _selector(self) -> Any:
        return self.settings.selector

    @property
    def _has_baseline(self) -> bool:
        return self.restrictions.names[0] == UNRESTRICTED

    def offer(self, bandit: Bandit) -> Offer:
        """The probabilities that the returns so far call for."""
        leads = self._has_baseline and can_follow(self.learner)
        return self._selector.offer(
            bandit.selector, active=bandit.active, baseline=self._has_baseline, leads=leads, plans=self.plans
        )

    def select(self, bandit: Bandit) -> Bandit:
        return self.draw(
            bandit._replace(selector=bandit.selector._replace(offer=self.offer(bandit))), bandit.episodes
        )

    def draw(self, bandit: Bandit, number: Array) -> Bandit:
        """Draw the arm of episode `number` under the offer in force."""
        chances = bandit.selector.offer.probabilities
        noise = jax.random.gumbel(self.key(Stream.SELECT, number), chances.shape, jnp.float32)
        arm = masked_argmax(jnp.log(chances) + noise, chances > 0)
        return bandit._replace(chosen=arm % len(bandit.active), selector=bandit.selector._replace(arm=arm))

    def leader(self, bandit: Bandit) -> tuple[Array, Array]:
        state: Estimates = bandit.selector
        led = state.arm == len(bandit.active)
        return jnp.where(led, state.offer.guide, -1), take(state.offer.bonus, state.arm)

    def credit(self, bandit: Bandit, value: Array) -> Bandit:
        state = like(self._selector.observe(bandit.selector, value), bandit.selector)
        tally = bandit.tally.add(bandit.chosen, jnp.clip(value, *self.settings.return_range))
        return bandit._replace(tally=tally, selector=state, recent=state.recent())

    def eliminate(self, bandit: Bandit, delta: Array) -> Bandit:
        """Only the rule that just acted can go. `eliminate=False` sets the threshold to minus infinity."""
        mine = (jnp.arange(len(bandit.active)) == bandit.chosen) & (bandit.chosen > 0)
        allowed = self._has_baseline & (self.settings.elimination.threshold > -jnp.inf)
        return bandit._replace(
            active=bandit.active & ~(mine & allowed & self._selector.beaten(bandit.selector))
        )

    def assignment(self, bandit: Bandit) -> tuple[Array, ...]:
        return bandit.selector.arm == len(bandit.active), bandit.selector.offer.by_learner()


class BudgetedDraws(RandomDraws, Budgeted):
    """A deployment freezes the offer too."""

    def select(self, bandit: Bandit) -> Bandit:
        return self.draw(bandit, bandit.episodes)

    def redeploy(self, when: When, bandit: Bandit, information: Array) -> Bandit:
        budget: Any = self.settings.budget
        due = deployment.is_due(budget, bandit.deployment, episodes=bandit.episodes, information=information)
        offer = self.offer(bandit)
        shares = offer.by_learner()
        following = deployment.following(budget, bandit.deployment, bandit, information, lambda _: shares)
        old = bandit.deployment, bandit.selector.offer
        made, offer = select(due, like((following, offer), old), old)
        return bandit._replace(deployment=made, selector=bandit.selector._replace(offer=offer))
