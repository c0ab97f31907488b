"""LSVI-UCB's memory for any observations: the transitions themselves."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array, lax

from csrl_jax.base.control import put, select, take
from csrl_jax.base.masks import pack, unpack
from csrl_jax.base.sums import Sum
from csrl_jax.learners.lsvi import ridge_regression
from csrl_jax.learners.lsvi.model import Model, Planning
from csrl_jax.learners.lsvi.ridge_regression import Features, Information, optimistic, product
from csrl_jax.learners.memory import Transition
from csrl_jax.learners.planning import state_values
from csrl_jax.learners.protocol import Report

_BLOCK = 128
"""Next states are valued this many at a time, so a plan skips the slots that are still empty."""


class Linear(NamedTuple):
    """One step's Q: `weights: float[d]`, `root: float[d, d]`. A frozen policy stacks H of them."""

    weights: Array
    root: Array
    beta: Array
    cap: Array

    def q(self, phi: Array) -> Array:
        """`float[..., d] -> float[...]`."""
        width = jnp.linalg.norm(product(phi, self.root.T), axis=-1)
        return optimistic(estimate=product(phi, self.weights), width=width, beta=self.beta, cap=self.cap)


class Row(NamedTuple):
    """A stored transition, all zeros in an empty slot.

    Attributes:
        phi: `float[d]`.
        shared: `bool[K]`, the learners that allow its action.
        next_allowed: `bool[K, A]`, packed. It is empty if the task ended.
    """

    phi: Array
    reward: Array
    shared: Array
    next_obs: ArrayTree
    next_allowed: Array


class Transitions(NamedTuple):
    """`roots: float[H, d, d]`, `rows` with leading axes `[H, capacity]`, and their `sizes: int[H]`."""

    evidence: Information
    roots: Sum
    rows: Row
    sizes: Array


def regress(*, phi: Array, targets: Array, root: Array, ridge: float) -> Array:
    """`inverse(Lambda) @ phi.T @ targets`, for `phi: float[N, d]`.

    The second pass solves for what the first left over, which cancels the rounding in `root`.
    """
    weights = jnp.zeros(len(root), jnp.float32)
    for _ in range(2):
        residual = product(targets - product(phi, weights), phi) - ridge * weights
        weights += product(product(root, residual), root)
    return weights


@dataclass(frozen=True, eq=False)
class StoredTransitions(Model):
    """Keeps the first `capacity` transitions of each step, and learns nothing from later ones."""

    capacity: int
    features: Features

    @cached_property
    def dim(self) -> int:
        return ridge_regression.dimension(self.features, self.shapes)

    def init(self) -> Transitions:
        shapes = self.shapes
        allowed = jnp.zeros((shapes.num_learners, shapes.num_actions), bool)
        row = Row(jnp.zeros(self.dim, jnp.float32), jnp.float32(0), allowed[:, 0], shapes.obs, pack(allowed))
        rows = jax.tree.map(lambda x: jnp.zeros((self.horizon, self.capacity, *x.shape), x.dtype), row)
        roots = ridge_regression.first_roots(horizon=self.horizon, dim=self.dim, ridge=self.ridge)
        return Transitions(Information.none(self.horizon), roots, rows, jnp.zeros(self.horizon, jnp.int32))

    def add(self, store: Transitions, transition: Transition, keep: Array) -> Transitions:
        step, size = transition.step, take(store.sizes, transition.step)
        counts = self.counts(transition, keep) & (size < self.capacity)
        phi = jnp.where(counts, jnp.asarray(self.features(transition.obs, transition.action), jnp.float32), 0)
        onward = pack(transition.next_allowed & ~transition.terminated)
        row = Row(phi, transition.reward, transition.shared, transition.next_obs, onward)

        def write(array: Array, value: Array) -> Array:
            start, value = (step, size, *[jnp.int32(0)] * value.ndim), value[None, None]
            old = lax.dynamic_slice(array, start, value.shape)
            return lax.dynamic_update_slice(array, select(counts, value, old), start)

        root, _, gain = ridge_regression.absorb(root=take(store.roots, step), phi=phi)
        return Transitions(
            store.evidence.add(transition, gain=gain, keep=keep),
            put(store.roots, step, root),
            jax.tree.map(write, store.rows, row),
            put(store.sizes, step, size + counts),
        )

    def blank_policy(self) -> Linear:
        per_step = jnp.zeros(self.horizon, jnp.float32)
        roots = jnp.zeros((self.horizon, self.dim, self.dim), jnp.float32)
        return Linear(roots[:, 0], roots, per_step, per_step)

    def _next_values(self, rows: Row, size: Array, k: Array, later: Linear) -> Array:
        """The maximum of `later` over the allowed actions of each next state: `float[capacity]`."""
        num_actions, block = self.shapes.num_actions, min(_BLOCK, self.capacity)

        def value_block(number: Array, values: Array) -> Array:
            # A block that would overrun the end is moved back, by the read and the write alike.
            part = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, number * block, block), rows)
            phi = jax.vmap(lambda obs: ridge_regression.of_each_action(self.features, obs, num_actions))(
                part.next_obs
            )
            allowed = unpack(part.next_allowed[:, k], num_actions)
            top = state_values(later.q(phi), allowed)
            return lax.dynamic_update_slice_in_dim(values, top, number * block, 0)

        return lax.fori_loop(0, -(-size // block), value_block, jnp.zeros(self.capacity, jnp.float32))

    def plan(self, store: Transitions, k: Array, old: Linear, planning: Planning) -> tuple[Linear, Report]:
        """States cannot be listed, so Eq. 2 is a mean over the stored pairs that k allows."""

        def back(
            later: Linear, step: tuple[Row, Array, Array, Array, Linear]
        ) -> tuple[Linear, tuple[Linear, Array]]:
            rows, size, root, cap, before = step
            targets = rows.reward + self._next_values(rows, size, k, later)
            weights = regress(phi=rows.phi, targets=targets, root=root, ridge=self.ridge)
            now = Linear(weights, root, jnp.float32(planning.beta), cap)
            q = now.q(rows.phi)
            terms = jnp.stack([jnp.abs(q - before.q(rows.phi)), q, jnp.ones_like(q)])
            return now, (now, jnp.where(rows.shared[:, k], terms, 0.0).sum(1))

        past_the_end = take(self.blank_policy(), jnp.int32(0))
        steps = (store.rows, store.sizes, store.roots.total, planning.caps, old)
        new, sums = lax.scan(back, past_the_end, steps, reverse=True)[1]
        change, total, pairs = sums.sum(0)
        return new, Report(loss=change / jnp.maximum(pairs, 1), q=total / jnp.maximum(pairs, 1))
