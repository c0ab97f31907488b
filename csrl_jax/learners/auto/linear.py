"""Action values that are linear in fixed features of the inputs and in the rules' masks, with their doubt."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from csrl_jax.learners.auto.scales import Standardiser
from csrl_jax.learners.network import Layer

DRAWS = 16
_WAVES, _KNOTS, _FEW_INPUTS = 32, (-0.6, 0.6), 24
_MOST_FEATURES, _MOST_ENTRIES, _MOST_RULE_FEATURES = 256, 2**18, 160


class Layout(NamedTuple):
    """How many features of each kind there are. They lie in this order, after a constant.

    Attributes:
        raw: the inputs, or random projections of them if they are too many.
        bends: soft steps in single inputs.
        waves: random Fourier features (Rahimi and Recht, 2007), which mix the inputs.
        per_rule: a rule's mask is multiplied by the first this many features.
    """

    raw: int
    bends: int
    waves: int
    actions: int
    rules: int
    per_rule: int

    @classmethod
    def of(cls, inputs: int, actions: int, rules: int) -> "Layout":
        room = min(_MOST_FEATURES, max(math.isqrt(_MOST_ENTRIES // actions), 8)) - 1
        waves = min(_WAVES, room // 3)
        raw = min(inputs, room - waves)
        bends = len(_KNOTS) * raw
        bends *= raw <= _FEW_INPUTS and raw + bends + waves <= room
        varies = raw <= _FEW_INPUTS and rules * (1 + raw) <= _MOST_RULE_FEATURES
        return cls(raw, bends, waves, actions, rules, 1 + raw * varies)

    @property
    def features(self) -> int:
        return 1 + self.raw + self.bends + self.waves

    @property
    def shared(self) -> int:
        """The features with the rules' after them."""
        return self.features + self.rules * self.per_rule

    def groups(self) -> np.ndarray:
        """For each weight of the regression, flat, the number of the group whose prior it has."""
        inputs = np.arange(self.raw) * (self.raw <= 64)
        after = inputs.max() + 2
        bends = after + np.tile(inputs, len(_KNOTS))[: self.bends]
        base = np.concatenate([[0], 1 + inputs, bends, np.full(self.waves, 2 * after)])
        rules = 2 * np.arange(self.rules)[:, None] + (np.arange(self.per_rule) > 0)
        parts = base, 3 * after + rules.ravel(), np.tile(-1 - base, self.actions)
        return np.unique(np.concatenate(parts), return_inverse=True)[1].astype(np.int32)

    def basis(self, key: Array, inputs: int) -> Layer:
        """Each feature is a little out of place, so that a policy's file hides the inputs' moments."""
        keys, size = jax.random.split(key, 3), self.features
        mixed = jax.random.normal(keys[0], (inputs, size), jnp.float32) * inputs**-0.5
        stretch, shift = jax.random.uniform(keys[1], (2, size), jnp.float32, -0.1, 0.1)
        phases = jax.random.uniform(keys[2], (self.waves,), jnp.float32, 0, 2 * np.pi)
        raw = jnp.eye(inputs, dtype=jnp.float32) if self.raw == inputs else mixed[:, : self.raw]
        bends = jnp.tile(2 * raw, len(_KNOTS))[:, : self.bends]
        kernel = jnp.hstack([0 * raw[:, :1], raw, bends, mixed[:, size - self.waves :]])
        knots = np.repeat(np.array(_KNOTS, np.float32), self.raw)[: self.bends]
        bias = jnp.concatenate([np.ones(1, np.float32), np.zeros(self.raw, np.float32), -2 * knots, phases])
        return Layer(kernel * (1 + stretch), bias + shift * (np.arange(size) > 0))


class Linear(NamedTuple):
    """The posterior's mean, and then `DRAWS` deviations from it, in the reward's units.

    After a log, as many more follow, which show what the live rows alone leave open.

    Attributes:
        actions: `float[S, A, F]`.
        rules: `float[S, R, per_rule]`, for R rules.
    """

    inputs: Standardiser
    basis: Layer
    actions: Array
    rules: Array

    @classmethod
    def blank(cls, key: Array, inputs: Standardiser, actions: int, rules: int, logged: bool) -> "Linear":
        layout = Layout.of(len(inputs.mean), actions, rules)
        shapes = (actions, layout.features), (rules, layout.per_rule)
        weights = (jnp.zeros((1 + DRAWS * (1 + logged), *shape), jnp.float32) for shape in shapes)
        return cls(inputs, layout.basis(key, len(inputs.mean)), *weights)

    @property
    def layout(self) -> Layout:
        return Layout.of(len(self.inputs.mean), self.actions.shape[1], self.rules.shape[1])

    def features(self, x: Array) -> Array:
        """`float[B, D] -> float[B, F]`."""
        layout, z = self.layout, self.inputs(x) @ self.basis.kernel + self.basis.bias
        straight, bends, waves = jnp.split(z, [1 + layout.raw, 1 + layout.raw + layout.bends], axis=1)
        return jnp.hstack([straight, jnp.tanh(bends), jnp.cos(waves)])

    def only_mean(self) -> "Linear":
        return self._replace(actions=self.actions[:1], rules=self.rules[:1])

    def scaled(self, factor: Array) -> "Linear":
        return self._replace(actions=factor * self.actions, rules=factor * self.rules)

    def values(self, features: Array, leanings: Array) -> Array:
        """`float[B, F], float[B, R, A] -> float[B, S, A]`."""
        # Given three axes, XLA would transpose the weights at every call.
        flat = jnp.inner(features, self.actions.reshape(-1, features.shape[1]))
        q = flat.reshape(len(features), *self.actions.shape[:2])
        if not self.rules.size:
            return q
        weights = jnp.einsum("bz,srz->bsr", features[:, : self.rules.shape[-1]], self.rules)
        return q + (weights[..., None] * leanings[:, None]).sum(2)


def with_shares(masks: Array, allowed: Array) -> tuple[Array, Array]:
    """The rules' `masks: bool[..., R, A]` inside `allowed: bool[..., A]`, and the share that each leaves."""
    masks, count = masks & allowed[..., None, :], jnp.maximum(allowed.sum(-1, dtype=jnp.float32), 1)
    return masks, masks.sum(-1, dtype=jnp.float32) / count[..., None]


def leanings(masks: Array, allowed: Array) -> Array:
    """The rules' masks, centred over the actions that are allowed."""
    masks, shares = with_shares(masks, allowed)
    return masks - shares[..., None]
