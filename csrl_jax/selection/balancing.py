"""A selector that balances the learners' regrets."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from csrl_jax.base.control import put, take
from csrl_jax.base.errors import check_number, check_positive
from csrl_jax.selection.protocol import Selector, Tally


@struct.dataclass
class RegretBalancing(Selector):
    """Data-driven regret balancing, ED2RB (Pacchiano, Dann and Gentile, 2024).

    Each learner has a potential, an estimate of the regret that it has caused. The lowest acts next.

    Attributes:
        c: the width of the confidence bounds, on returns scaled to [0, 1].
        floor: `d_min`. After n episodes, a learner's regret counts as at least `floor * sqrt(n)`.
        delta: the bounds' probability of failing.
    """

    c: float = 0.3
    floor: float = 0.3
    delta: float = 0.05

    def check(self) -> None:
        check_number("selector.c", self.c, 0, 1e30)
        check_positive("selector.floor", self.floor)
        check_number("selector.delta", self.delta, 1e-20, 1)

    def init(self, size: int) -> Array:
        return jnp.full(size, self.floor, jnp.float32)

    def observe(self, state: Array, tally: Tally, k: Array, value: Array) -> Array:
        uses = jnp.maximum(tally.uses, 1).astype(jnp.float32)
        mean = (tally.mean - tally.low) / tally.width
        width = self.c * jnp.sqrt(jnp.log(len(uses) * jnp.maximum(jnp.log(uses), 1) / self.delta) / uses)
        surely = jnp.max(mean - width, where=tally.uses > 0, initial=-jnp.inf)
        regret = jnp.maximum(uses * (surely - mean - width), self.floor * jnp.sqrt(uses))
        return put(state, k, take(jnp.clip(regret, state, 2 * state), k))

    def scores(self, state: Array, tally: Tally) -> Array:
        """Until its returns come, an open episode adds to the regret at the rate of a square root."""
        return -state * jnp.sqrt(1 + tally.open / jnp.maximum(tally.uses, 1))
