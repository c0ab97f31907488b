"""A selector that draws each episode's learner at random, and drops a rule only on evidence.

It has K + 1 *arms*: the K learners, and then `U` once more, *led* by the best rule. A Q-learner that only
watches others act learns poorly (Ostrovski, Castro and Dabney, 2021), so `U` must keep a share of the
episodes. Adding a bonus to the best rule's actions makes that share nearly free.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from csrl_jax.base.errors import check_number
from csrl_jax.base.masks import masked_argmax
from csrl_jax.selection.protocol import Draw, Offer, Selector, Situation, Tally

MOST_BONUS = 3.0
_FIRST_BONUS, _BONUS_RANGE = 0.3, (1e-3, MOST_BONUS)
_BONUS_RATES, _TOLERANCES = (0.2, 0.05), (0.1, 0.02)
"""For an arm that follows a rule, and for one that follows a screening's safe policy. A bonus settles where
its arm is a tolerance behind what it follows, in standard deviations of a return."""
_TRIALS, _SETTLED = 1.0, 0.5
"""Beside a `U` that explores well, the rules together get episode h with a probability of at least about the
first over sqrt(h). A rule's part of that falls once it is behind `U` by the second, in standard errors."""
_PATIENCE = 30.0
"""The episodes after which a rule that is ahead of `AutoDQN`'s `U` bears half of the `caution`."""
PRIOR_EPISODES = 30.0
"""The most that a screening's estimate counts for."""


class Estimates(NamedTuple):
    """What the selector knows. Returns are in units of `unit`, so that their squares never overflow.

    Attributes:
        offer: the one in force.
        weight, mean, squares: `float[K + 1]`: episodes, their mean and their squared deviations, all fading.
        bonus: `float[K + 1]`, for the next offer.
        promised: `float[K + 1]`, the return of an arm's safe policy from a screening; NaN if it has none.
        evidence: `float[K]`, the log of an e-value against each rule being as good as `U`.
    """

    offer: Offer
    episodes: Array
    unit: Array
    weight: Array
    mean: Array
    squares: Array
    bonus: Array
    promised: Array
    evidence: Array

    def variances(self) -> Array:
        """Of each arm's returns, drawn toward that of all arms where it has few episodes."""
        total = jnp.maximum(self.weight.sum(), 1e-6)
        overall = (self.weight * self.mean).sum() / total
        between = (self.weight * (self.mean - overall) ** 2).sum() / total
        spare = jnp.maximum(self.weight - 1, 0)
        pooled = (self.squares.sum() + between) / (spare.sum() + 1)
        return (self.squares + 2 * pooled) / (spare + 2) + 1e-12

    def errors(self) -> Array:
        """The standard error of each arm's mean."""
        return jnp.sqrt(self.variances() / jnp.maximum(self.weight, 1e-6))

    def undecided(self) -> Array:
        """From 1 for an arm that may be as good as `U`, to 0 for one that is clearly worse."""
        squares = self.variances() / jnp.maximum(self.weight, 1)
        lead = (self.mean - self.mean[0]) / jnp.sqrt(squares + squares[0])
        return jnp.where(self.weight > 0, jnp.minimum(2 * jax.scipy.special.ndtr(lead + _SETTLED), 1), 1)

    def recent(self) -> Array:
        """`float[K]`: a cautious estimate of each learner's return, to name the best policy by."""
        return jnp.where(self.weight > 0, self.unit * (self.mean - self.errors()), -jnp.inf)[:-1]


@struct.dataclass
class Randomised(Selector):
    """The selector of the method `"auto"`. It needs no `return_range`, and replaces `Elimination`.

    Each learner is drawn with about the probability that it is the best, judged on its recent returns.
    Results keep these probabilities. A rule is dropped once there is evidence that it is worse than `U`.

    Attributes:
        share: of the episodes, the least that `U` gets if its learner can be led by a rule.
        alone: of the episodes, the least that `U` gets with no lead. Verdicts rest on these.
        risk: a rough bound on the probability that a run drops any rule that changes nothing.
        recency: the i-th of h episodes weighs about `(i / h) ** recency`.
        caution: with a planner or `AutoDQN`, a rule's return counts for this many standard errors less.
    """

    share: float = 0.3
    alone: float = 0.1
    risk: float = 0.05
    recency: float = 3.0
    caution: float = 3.0

    def check(self) -> None:
        for name in ("share", "alone", "risk"):
            check_number(f"selector.{name}", getattr(self, name), 0, 1)
        for name in ("recency", "caution"):
            check_number(f"selector.{name}", getattr(self, name), 0, 10)

    def init(self, size: int) -> Estimates:
        zeros, zero = jnp.zeros(size + 1, jnp.float32), jnp.float32(0)
        bonus = zeros.at[-1].set(_FIRST_BONUS)
        offer = Offer(zeros.at[:-1].set(1 / size), jnp.int32(0), bonus)
        return Estimates(offer, zero, zero, zeros, zeros, zeros, bonus, zeros + jnp.nan, zeros[:-1])

    def seeded(
        self, state: Estimates, *, values: Array, errors: Array, spread: Array, practice: Array
    ) -> Estimates:
        """With each restriction's estimated return, `float[K]`, where one return varies by `spread`."""
        unit = jnp.abs(values).max() + spread + 1e-30
        weight = jnp.append(jnp.fmin((spread / errors) ** 2, PRIOR_EPISODES), 0.0)
        return state._replace(
            episodes=weight.sum(),
            unit=unit,
            weight=weight,
            mean=jnp.append(values / unit, 0.0),
            squares=weight * (spread / unit) ** 2,
            bonus=jnp.ones_like(weight),
            promised=jnp.append(jnp.maximum(values, practice), practice) / unit,
        )

    def prepare(self, state: Estimates, situation: Situation) -> Estimates:
        """With the offer that the returns so far call for. It does not depend on the open episodes."""
        active, _, baseline, leads, plans, consults = situation
        arms, mean, errors = jnp.arange(len(state.mean)), state.mean, state.errors()
        is_rule, wary = jnp.append(active, False) & (arms > 0), baseline and (plans or consults)
        if wary:  # this `U` explores well by itself, so the burden of proof is on the rules
            patience = 0 if plans else _PATIENCE * (mean > mean[0])
            caution = self.caution * (state.episodes + 1) / (state.episodes + 1 + patience)
            mean -= caution * errors * ((arms > 0) & (plans | (arms < arms[-1])))
        rules = is_rule & (state.weight > 0)
        guide = masked_argmax(mean - errors, rules)
        led = leads & rules.any() & (mean[guide] > mean[0])
        open_, tried = jnp.append(active, led), state.weight > 0
        best = masked_argmax(mean, open_ & tried)
        behind = jnp.where(tried, (mean[best] - mean) / jnp.hypot(errors, errors[best]), 0.0)
        odds = open_ * jax.scipy.special.ndtr(-behind)
        chances = odds / odds.sum()
        if baseline:
            floors = (arms == 0) * self.alone + (arms == arms[-1]) * led * jnp.maximum(
                self.share - self.alone, 0
            )
            if wary:  # caution alone would leave the rules too few episodes for a verdict
                trials = (1 - self.alone) * _TRIALS * tried.any() / jnp.sqrt(state.episodes + 6)
                floors += trials * state.undecided() * is_rule / jnp.maximum(active.sum() - 1, 1)
            chances = floors + (1 - floors.sum()) * chances
        return state._replace(offer=Offer(chances.astype(jnp.float32), guide, state.bonus))

    def scores(self, state: Estimates, tally: Tally) -> Array:
        """Each learner's probability."""
        return state.offer.by_learner()

    def shares(self, state: Estimates, tally: Tally, situation: Situation, episodes: Array) -> Array:
        return self.scores(state, tally)

    def draw(self, key: Array, state: Estimates, favourite: Array) -> Draw:
        chances = state.offer.probabilities
        noise = jax.random.gumbel(key, chances.shape, jnp.float32)
        return Draw(masked_argmax(jnp.log(chances) + noise, chances > 0), state.offer)

    def credit(
        self, state: Estimates, tally: Tally, recent: Array, draw: Draw, value: Array
    ) -> tuple[Estimates, Array]:
        """A return is weighed under the offer of its own draw, which may no longer be in force."""
        after = self.observe(state._replace(offer=draw.offer or state.offer), tally, draw.arm, value)
        return after._replace(offer=state.offer), after.recent()

    def observe(self, state: Estimates, tally: Tally, k: Array, value: Array) -> Estimates:
        """After arm k, drawn under `state.offer`, has earned `value`."""
        unit = jnp.maximum(state.unit, jnp.abs(value))
        shrink, value = (
            jnp.where(unit > 0, x / jnp.where(unit > 0, unit, 1), 0.0) for x in (state.unit, value)
        )
        state = state._replace(
            unit=unit,
            mean=shrink * state.mean,
            squares=shrink**2 * state.squares,
            promised=shrink * state.promised,
        )
        mine, variances = jnp.arange(len(state.mean)) == k, state.variances()
        fade = 1 - self.recency / (state.episodes + 10 + 4 * len(mine))
        weight, deviation = fade * state.weight + mine, jnp.where(mine, value - state.mean, 0.0)
        mean = state.mean + deviation / jnp.maximum(weight, 1)

        # A led arm loosens its lead for as long as it keeps up with what it follows.
        followed = jnp.where(jnp.isnan(state.promised), state.mean[state.offer.guide], state.promised)
        ahead = jnp.clip((value - followed) / jnp.sqrt(variances), -3, 3)
        rate, tolerance = (
            jnp.where(jnp.isnan(state.promised), *pair) for pair in (_BONUS_RATES, _TOLERANCES)
        )
        # Many episodes may share one offer, and must not wind up the next one's bonus.
        bonus = jnp.clip(
            state.bonus * jnp.exp(-rate * (ahead + tolerance)),
            jnp.minimum(state.offer.bonus / 3, state.bonus),
            jnp.maximum(state.offer.bonus * 3, state.bonus),
        )
        bonus = jnp.clip(bonus, *_BONUS_RANGE)
        return state._replace(
            episodes=state.episodes + 1,
            weight=weight,
            mean=mean,
            squares=fade * state.squares + deviation * (value - mean),
            bonus=jnp.where(mine & (state.bonus > 0), bonus, state.bonus),
            evidence=jnp.maximum(state.evidence + _evidence(state, variances, k, value), 0),
        )

    def beaten(self, state: Estimates) -> Array:
        """`bool[K]`: the rules that there is enough evidence against.

        The evidence starts afresh whenever it turns negative, so that a rule that `U` overtakes late is
        still dropped. The threshold allows for those fresh starts, which grow rarer with time.
        """
        tests = max(len(state.evidence) - 1, 1) * jnp.log(jnp.e + state.episodes) ** 3
        return state.evidence > jnp.log(tests / self.risk)


def _evidence(state: Estimates, variances: Array, k: Array, value: Array) -> Array:
    """`float[K]`: by how much the return `value` helps to tell whether a rule or `U` earned it, as a log.

    If a rule changes nothing, the return says nothing about the draw, whatever the noise or the trend. The
    ratio of any forecast of the draw to its true probability is then an e-value. This forecast takes low
    returns for the rule's, by as much as the earlier returns suggest.
    """
    chances, mean, arms = state.offer.probabilities[:-1], state.mean[:-1], jnp.arange(len(state.evidence))
    gap = jnp.maximum(mean[0] - mean, 0) * ((state.weight[:-1] > 0) & (state.weight[0] > 0))
    log_odds = jnp.clip(2 * gap * ((mean + mean[0]) / 2 - value) / (variances[:-1] + variances[0]), -5, 5)
    share = chances / jnp.maximum(chances + chances[0], 1e-30)
    change = jnp.where(arms == k, log_odds, 0.0) - jnp.log1p(share * jnp.expm1(log_odds))
    return jnp.where((arms == k) | (k == 0), change, 0.0)
