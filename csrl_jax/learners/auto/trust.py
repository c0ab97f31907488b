"""How far the network is trusted beside the linear model: by how each predicts what it has not seen."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from csrl_jax.base.masks import pick
from csrl_jax.learners.auto import fitting
from csrl_jax.learners.auto.fitting import Fit
from csrl_jax.learners.auto.heads import Weights
from csrl_jax.learners.auto.linear import Linear, leanings
from csrl_jax.learners.auto.replay import Held
from csrl_jax.learners.auto.scales import Standardiser, ValueScale

Outputs = Callable[[Weights, Array], Array]
_GROWTH = 10
"""The posterior is fitted again once one in this many of the transitions is new."""
_TEST_ROWS, _TEST_MEMORY = 512, 0.7
_LOW, _HIGH = 0.15, 0.35
"""Trust rises from 0 to 1 as the lower bound of `_share` rises from the first to the second."""


def _share(errors: Array) -> tuple[Array, Array]:
    """The network's in the mixture that predicts best, and two standard errors of that."""
    (own, both), (_, other) = errors
    apart = jnp.maximum(own + other - 2 * both, 1e-12)
    left = jnp.maximum(own - (own - both) ** 2 / apart, 0) / (own + other + 1e-12)
    return (own - both) / apart, 2 * jnp.sqrt(left / apart)


class Head(NamedTuple):
    """The network with one head, and its scales."""

    weights: Weights
    inputs: Standardiser
    values: ValueScale

    def at(self, outputs: Outputs, x: Array) -> Array:
        """`float[B, D] -> float[B, A]`, in the reward's units."""
        return self.values.centre + self.values.spread * outputs(self.weights, self.inputs(x))


class Posterior(NamedTuple):
    """The latest fit, and the network's standing beside it.

    Attributes:
        rival: the network as it was then. Both are tested on the transitions that have come since.
        errors: `float[2, 2]`, the fading products of the model's and the network's errors in those tests.
        trust: the network's share of a value.
        total, updates: the replay's and the network's, then.
    """

    fit: Fit
    rival: Head
    errors: Array
    trust: Array
    total: Array
    updates: Array

    @classmethod
    def blank(cls, key: Array, rival: Head, rules: int, logged: bool) -> "Posterior":
        linear = Linear.blank(key, rival.inputs, len(rival.weights.rows) - 1, rules, logged)
        priors = jnp.full(linear.layout.groups().max() + 1, fitting.FIRST_PRIOR, jnp.float32)
        never = jnp.zeros((2, 2), jnp.float32), jnp.float32(0), jnp.int32(0), jnp.int32(0)
        return cls(Fit(linear, priors, jnp.bool(False)), rival, *never)

    def is_stale(self, held: Held, updates: Array) -> Array:
        """Whether the replay has grown enough, or the network's updates have doubled, as they do on a log."""
        return (held.since(self.total) > held.count // _GROWTH) | (updates // 2 > self.updates)

    def rests(self, logged: bool) -> Array:
        """Whether many tests have shown that the network is not needed for now.

        After a log it can only veto the linear model's changes, so there it need not be clearly behind.
        """
        behind = logged | (sum(_share(self.errors)) < _HIGH)
        return behind & (jnp.trace(self.errors) >= _TEST_ROWS / 2) & (self.trust == 0)

    def renewed(self, held: Held, rival: Head, updates: Array, gamma: float, outputs: Outputs) -> "Posterior":
        errors = _TEST_MEMORY * self.errors + jnp.where(self.total > 0, self._test(held, gamma, outputs), 0.0)
        share, margin = _share(errors)
        trust = jnp.where(errors.any(), jnp.clip((share - margin - _LOW) / (_HIGH - _LOW), 0, 1), self.trust)
        fit = fitting.refit(self.fit, held, gamma)
        return Posterior(fit, rival, errors * ~fit.searches, trust * ~fit.searches, held.total, updates)

    def _test(self, held: Held, gamma: float, outputs: Outputs) -> Array:
        """The products of each one's own temporal-difference errors. Every tested row weighs the same."""
        ages, linear = np.arange(min(_TEST_ROWS, held.room), dtype=np.int32), self.fit.linear.only_mean()
        fresh = jnp.minimum(held.since(self.total), held.count)
        places = held.count - 1 - (ages * jnp.maximum(fresh / len(ages), 1)).astype(jnp.int32)
        steps, real = held.steps(jnp.maximum(places, 0)), ages < fresh
        x, allowed = jnp.vstack([steps.obs, steps.next_obs]), jnp.vstack([steps.allowed, steps.next_allowed])
        masks = leanings(jnp.vstack([steps.rules, steps.next_rules]), allowed)
        values = linear.values(linear.features(x), masks)[:, 0], self.rival.at(outputs, x)
        now, later = jnp.split(jnp.stack(values), 2, axis=1)
        future = jnp.where(steps.terminated, 0.0, later.max(-1, where=steps.next_allowed, initial=-jnp.inf))
        errors = jnp.where(real, steps.reward + gamma * future - pick(now, steps.action), 0.0)
        errors = jnp.where(real, errors - errors.sum(1, keepdims=True) / jnp.maximum(real.sum(), 1), 0.0)
        errors /= jnp.abs(errors).max() + 1e-30
        products = errors @ errors.T
        return jnp.nan_to_num(products * real.sum(dtype=jnp.float32) / jnp.trace(products))
