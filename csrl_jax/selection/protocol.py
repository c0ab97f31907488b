"""What the loop asks of a selector, and the returns that it keeps for all of them."""

from abc import abstractmethod
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax

from csrl_jax.base.control import like
from csrl_jax.base.masks import masked_argmax, uniform_choice

_RECENT = 10
"""A learner's recent return is a moving average over about this many of its episodes."""


class Tally(NamedTuple):
    """The returns counted so far, in the reward's units and clipped to the task's range.

    Attributes:
        uses: `int[K]`, returns per learner.
        mean: `float[K]`.
        squares: `float[K]`, summed squared deviations from the mean.
        low, high: the range that scales returns to [0, 1]: the given one, or else the one seen.
        open: `int[K]`, each learner's episodes whose returns are still to come.
    """

    uses: Array
    mean: Array
    squares: Array
    low: Array
    high: Array
    open: Array

    @property
    def width(self) -> Array:
        return jnp.where(self.high > self.low, self.high - self.low, 1.0)

    @property
    def started(self) -> Array:
        """`int[K]`: each learner's episodes, with or without a return."""
        return self.uses + self.open

    def start(self, k: Array) -> "Tally":
        return self._replace(open=self.open + (jnp.arange(len(self.uses)) == k))

    def add(self, k: Array, value: Array) -> "Tally":
        """Count one return for learner k, by Welford's update."""
        mine = jnp.arange(len(self.uses)) == k
        count = self.uses + mine
        deviation = jnp.where(mine, value - self.mean, 0.0)
        mean = self.mean + deviation / jnp.maximum(count, 1)
        squares = self.squares + deviation * (value - mean)
        bounds = jnp.minimum(self.low, value), jnp.maximum(self.high, value)
        return Tally(count, mean, squares, *bounds, jnp.maximum(self.open - mine, 0))


def empty_tally(size: int, return_range: Array) -> Tally:
    """`return_range` is `float[2]`; infinite ends are learned from the returns."""
    low, high = jnp.where(jnp.isfinite(return_range), return_range, -return_range)
    counts, numbers = jnp.zeros(size, jnp.int32), jnp.zeros(size, jnp.float32)
    return Tally(counts, numbers, numbers, low, high, counts)


class Offer(NamedTuple):
    """The terms of a random draw among K + 1 *arms*: the K learners, and then `U` once more, led by a rule.

    Attributes:
        probabilities: `float[K + 1]`, of each arm.
        guide: the rule that leads the last arm.
        bonus: `float[K + 1]`, what each arm adds to the actions that it favours.
    """

    probabilities: Array
    guide: Array
    bonus: Array

    def by_learner(self) -> Array:
        """`float[K]`: each learner's probability. The led arm's episodes are `U`'s."""
        chances = self.probabilities
        return chances[:-1] + (jnp.arange(len(chances) - 1) == 0) * chances[-1]


class Draw(NamedTuple):
    """Who acts in an episode: learner `arm % K`. `offer` is None unless it was drawn at random."""

    arm: Array
    offer: Offer | None = None


class Situation(NamedTuple):
    """What a selector may know of the learners beyond their returns.

    Attributes:
        active: `bool[K]`.
        recent: `float[K]`, as `Selector.credit` last gave it.
        baseline, leads, plans: learner 0 is `U`; a rule can lead it; the learners are planners.
    """

    active: Array
    recent: Array
    baseline: bool
    leads: bool
    plans: bool
    consults: bool = False


class Selector(Protocol):
    """A bandit over the K learners: a `flax.struct.dataclass` of settings, with pure methods.

    Write `check`, `init`, `observe` and `scores`. The rest have defaults, which let the highest score act.
    Fields are traced as float32. Returns come in the order in which their episodes started.
    """

    @abstractmethod
    def check(self) -> None:
        """Raise `InputError` for a bad setting."""

    @abstractmethod
    def init(self, size: int) -> Any:
        """Whatever it keeps for `size` learners beyond the tally, as a pytree of arrays."""

    @abstractmethod
    def observe(self, state: Any, tally: Tally, k: Array, value: Array) -> Any:
        """The state after learner k's return `value`, which `tally` already includes."""

    @abstractmethod
    def scores(self, state: Any, tally: Tally) -> Array:
        """`float[K]`. A learner's score is read only once it has a return."""

    def prepare(self, state: Any, situation: Situation) -> Any:
        """The state for the draws to come. It is asked after new returns, or under a budget to deploy."""
        return state

    def draw(self, key: Array, state: Any, favourite: Array) -> Draw:
        """Who acts next. The `favourite` has the highest score, or is furthest behind its share."""
        return Draw(favourite)

    def credit(self, state: Any, tally: Tally, recent: Array, draw: Draw, value: Array) -> tuple[Any, Array]:
        """The state after the return of an earlier draw, and `float[K]` to name the best learner by."""
        weight = (jnp.arange(len(recent)) == draw.arm) / jnp.clip(tally.uses, 1, _RECENT)
        state = self.observe(state, tally, draw.arm, jnp.clip(value, tally.low, tally.high))
        return state, recent + weight * (value - recent)

    def shares(self, state: Any, tally: Tally, situation: Situation, episodes: Array) -> Array:
        """How it would share a deployment's `episodes` if each learner went on earning its recent return.

        A learner that has no return goes first, and is expected to do as well as the best.
        """
        used, recent = tally.uses > 0, situation.recent
        expected = jnp.where(used, recent, jnp.max(recent, where=used, initial=-jnp.inf))
        expected = jnp.where(used.any(), jnp.clip(expected, tally.low, tally.high), 0.0)

        def pretend(_: Array, carry: tuple[Any, Tally]) -> tuple[Any, Tally]:
            state, tally = carry
            scores = jnp.where(tally.uses == 0, jnp.inf, self.scores(state, tally))
            k = masked_argmax(scores, situation.active)
            tally = tally.start(k).add(k, expected[k])
            return like((self.observe(state, tally, k, expected[k]), tally), carry)

        return (lax.fori_loop(0, episodes, pretend, (state, tally))[1].uses - tally.uses) / episodes

    def beaten(self, state: Any) -> Array | None:
        """`bool[K]`, the rules to drop, if it has a test of its own. None leaves that to `Elimination`."""
        return None


class _Lent(Selector):
    def __init__(self, own: Selector):
        vars(self).update({name: getattr(own, name) for name in Selector.__abstractmethods__})

    check = init = observe = scores = None  # type: ignore[assignment]


def with_defaults(selector: Selector) -> Selector:
    """A selector need not subclass `Selector`. One that has only the four methods is lent the others."""
    return selector if Selector in type(selector).__mro__ else _Lent(selector)


def choose(key: Array, *, scores: Array, tally: Tally, active: Array) -> Array:
    """The active learner with the highest score. But one with no return yet is kept at an even share."""
    unknown, started = active & (tally.uses == 0), tally.started
    fewest = jnp.min(started, where=unknown, initial=2**30)
    is_owed = fewest <= jnp.sum(started, where=active) // active.sum()
    best = masked_argmax(scores, active & ~unknown)
    return jnp.where(is_owed, uniform_choice(key, unknown & (started == fewest)), best)
