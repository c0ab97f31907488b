"""The running scales that make a network indifferent to the units of observations and rewards."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from csrl_jax.base import xla
from csrl_jax.base.control import select

_RANGES = 8.0
"""No feature's scale is below its range over this, so that a rare flag does not become a huge input."""
_LARGEST_INPUT, _LEAST_SPREAD = 10.0, 0.05
ABSENT = -(2.0**127)
"""Stands for a missing value, which counts as its feature's mean."""


class Standardiser(NamedTuple):
    """Maps a feature to `(x - mean) * inverse`. One that has never varied becomes 0."""

    mean: Array
    inverse: Array

    def __call__(self, x: Array) -> Array:
        x = jnp.where(x == ABSENT, self.mean, x)
        return jnp.clip((x - self.mean) * self.inverse, -_LARGEST_INPUT, _LARGEST_INPUT)


class Moments(NamedTuple):
    """Of every feature, over all steps so far: `float[D]`, apart from the count."""

    steps: Array
    mean: Array
    variance: Array
    low: Array
    high: Array

    @classmethod
    def none(cls, size: int) -> "Moments":
        zeros = jnp.zeros(size, jnp.float32)
        return cls(jnp.float32(0), zeros, zeros, zeros + jnp.inf, zeros - jnp.inf)

    def add(self, x: Array) -> "Moments":
        """Welford's update. From 2**24 steps the count stops, and the oldest steps slowly fade."""
        low, high = (jnp.where(x == ABSENT, bound, x) for bound in (self.low, self.high))
        before = jnp.where((self.low > self.high) & (x != ABSENT), x, self.mean)  # a feature's first value
        count, x = self.steps + 1, jnp.where(x == ABSENT, before, x)
        mean = before + (x - before) / count
        variance = self.variance + ((x - before) * (x - mean) - self.variance) / count
        return Moments(count, mean, variance, jnp.minimum(self.low, low), jnp.maximum(self.high, high))

    def add_all(self, x: Array, keep: Array) -> "Moments":
        """`add` for each of the rows `x: float[N, D]` that is kept, in order."""

        def add(moments: Moments, row: tuple[Array, Array]) -> tuple[Moments, None]:
            return select(row[1], moments.add(row[0]), moments), None

        if len(x) == 1:
            return add(self, (x[0], keep[0]))[0]

        def in_turn(given: tuple[Moments, Array, Array]) -> Moments:
            return lax.scan(add, given[0], given[1:])[0]

        # On a CPU, one kernel that walks down the rows is many times as fast as cumulative sums.
        cpu = xla.as_one_kernel(in_turn)
        return xla.by_platform((self, x, keep), cpu=cpu, accelerator=lambda given: Moments._merged(*given))

    def _merged(self, x: Array, keep: Array) -> "Moments":
        there = keep[:, None] & (x != ABSENT)
        first = jnp.take_along_axis(x, there.argmax(0)[None], axis=0)[0]
        start = jnp.where((self.low > self.high) & there.any(0), first, self.mean)
        offsets = jnp.where(there, x - start, 0.0)
        counts = jnp.minimum(self.steps + jnp.cumsum(keep, dtype=jnp.float32), 2.0**24)
        # A missing value counts as the mean at its time. Each value moves that by its rate, and shrinks
        # the earlier moves. The first of all is `start` itself, so any rate serves it.
        rates = there / jnp.maximum(counts, 2)[:, None]
        left = jnp.cumprod(1 - rates, axis=0)
        means = left * jnp.cumsum(rates * offsets / left, axis=0)
        offsets, count = jnp.where(keep[:, None] & ~there, means, offsets), jnp.maximum(counts[-1], 1)
        shift, square = offsets.sum(0) / count, (offsets**2).sum(0) / count
        variance = self.variance + (square - shift**2 - self.variance * (keep.sum(dtype=jnp.float32) / count))
        low, high = x.min(0, where=there, initial=jnp.inf), x.max(0, where=there, initial=-jnp.inf)
        return Moments(
            counts[-1],
            start + shift,
            jnp.maximum(variance, 0),
            jnp.minimum(self.low, low),
            jnp.maximum(self.high, high),
        )

    def standardiser(self) -> Standardiser:
        span = self.high - self.low
        varies = span > 1e-6 * jnp.abs(self.mean)
        scale = jnp.where(varies, jnp.maximum(jnp.sqrt(self.variance), span / _RANGES), 1.0)
        return Standardiser(self.mean, varies / scale)


class ValueScale(NamedTuple):
    """A value is `centre + spread * output`, as in PopArt (van Hasselt et al., 2016)."""

    centre: Array
    spread: Array

    def following(self, *, mean: Array, square: Array, rate: Array) -> "ValueScale":
        """Moved by `rate` toward targets whose `mean` and mean `square` are given in this scale's units.

        The spread stays above a share of the centre, since all targets may be equal for a while.
        """
        shift = rate * mean
        variance = jnp.maximum(1 - rate + rate * square - shift**2, 1e-4)
        centre = self.centre + self.spread * shift
        return ValueScale(
            centre, jnp.maximum(self.spread * jnp.sqrt(variance), _LEAST_SPREAD * jnp.abs(centre))
        )
