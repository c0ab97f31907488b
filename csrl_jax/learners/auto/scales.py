"""The running scales that make a network indifferent to the units of observations and rewards."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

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
