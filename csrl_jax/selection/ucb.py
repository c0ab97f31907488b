"""Selectors by upper confidence bounds: the paper's (Eq. 1), and two that forget early returns.

An open episode shrinks its learner's bonus as a finished one does, so those that start together spread out.
"""

from typing import NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array

from csrl_jax.base.control import put
from csrl_jax.base.errors import InputError, check_count, check_number
from csrl_jax.selection.protocol import Selector, Tally

_LONGEST_WINDOW = 100_000


@struct.dataclass
class UCB(Selector):
    """The paper's selector: the scaled mean return plus `c * sqrt(log h) / n ** exponent`.

    Attributes:
        c: the weight of exploration.
        exponent: 1/2 as in the paper's experiments; its theorem covers values below 1/2.
    """

    c: float = 1.0
    exponent: float = 0.5

    def check(self) -> None:
        check_number("selector.c", self.c, 0, 1e30)
        check_number("selector.exponent", self.exponent, 0, 1)

    def init(self, size: int) -> tuple[()]:
        return ()

    def observe(self, state: tuple[()], tally: Tally, k: Array, value: Array) -> tuple[()]:
        return state

    def scores(self, state: tuple[()], tally: Tally) -> Array:
        episode = tally.started.sum() + 1
        bonus = jnp.sqrt(jnp.log(episode)) / jnp.maximum(tally.started, 1) ** self.exponent
        return (tally.mean - tally.low) / tally.width + self.c * bonus


@struct.dataclass
class AdaptiveUCB(Selector):
    """The recommended selector: UCB in units of the returns' own spread, on means that favour late returns.

    It makes the same choices at any scale or offset of the rewards, and needs no `return_range`.

    Attributes:
        c: the weight of exploration, in standard deviations of all returns so far.
        recency: a learner's i-th return weighs about `i ** recency`. Zero gives the plain mean.
        reserve: of the first h episodes, `U` gets at least `reserve * sqrt(h)`, since it can overtake a
            bad rule only by acting. In a set without `U`, they go to the first restriction.
    """

    c: float = 2.0
    recency: float = 3.0
    reserve: float = 1.0

    def check(self) -> None:
        for name in ("c", "recency", "reserve"):
            check_number(f"selector.{name}", getattr(self, name), 0, 1e30)

    def init(self, size: int) -> Array:
        return jnp.zeros(size, jnp.float32)

    def observe(self, state: Array, tally: Tally, k: Array, value: Array) -> Array:
        weight = (self.recency + 1) / (jnp.maximum(tally.uses, 1) + self.recency)
        return jnp.where(jnp.arange(len(state)) == k, state + weight * (value - state), state)

    def scores(self, state: Array, tally: Tally) -> Array:
        uses, played = tally.uses, jnp.maximum(tally.uses.sum(), 1)
        overall = (uses * tally.mean).sum() / played
        spread = jnp.sqrt((tally.squares + uses * (tally.mean - overall) ** 2).sum() / played)
        started, total = tally.started, jnp.maximum(tally.started.sum(), 1)
        bonus = jnp.sqrt(jnp.log1p(total) / jnp.maximum(started, 1))
        # While all returns are equal, as before the first sparse reward, the learners take turns.
        scores = (state - overall) / jnp.where(spread > 0, spread, 1.0) + self.c * bonus
        owed = (jnp.arange(len(uses)) == 0) & (started < self.reserve * jnp.sqrt(total + 1))
        return jnp.where(owed, jnp.inf, scores)


class Window(NamedTuple):
    """A ring of the last episodes: `learners: int[W]`, -1 where empty, and `returns: float[W]`."""

    learners: Array
    returns: Array


@struct.dataclass
class SlidingWindowUCB(Selector):
    """UCB on the last `window` episodes alone (Garivier and Moulines, 2011).

    Attributes:
        c: the weight of exploration, on returns scaled to [0, 1].
        window: in episodes of all learners together. One that has none of them acts next.
    """

    c: float = 0.2
    window: int = struct.field(pytree_node=False, default=1000)

    def check(self) -> None:
        check_number("selector.c", self.c, 0, 1e30)
        check_count("selector.window", self.window)
        check_number("selector.window", self.window, 1, _LONGEST_WINDOW)

    def init(self, size: int) -> Window:
        if self.window < size:
            raise InputError(
                f"selector.window ({self.window}) must be at least the number of restrictions ({size})."
            )
        return Window(jnp.full(self.window, -1, jnp.int32), jnp.zeros(self.window, jnp.float32))

    def observe(self, state: Window, tally: Tally, k: Array, value: Array) -> Window:
        return put(state, (tally.uses.sum() - 1) % self.window, Window(jnp.int32(k), jnp.float32(value)))

    def scores(self, state: Window, tally: Tally) -> Array:
        mine = state.learners == jnp.arange(len(tally.uses))[:, None]
        known, uses = mine.sum(1), mine.sum(1) + tally.open
        mean = jnp.where(known > 0, (mine * state.returns).sum(1) / jnp.maximum(known, 1), tally.mean)
        bonus = jnp.sqrt(jnp.log1p(uses.sum()) / jnp.maximum(uses, 1))
        return jnp.where(uses > 0, (mean - tally.low) / tally.width + self.c * bonus, jnp.inf)
