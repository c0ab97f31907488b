"""LSVI-UCB's memories for finitely many states, whose cost does not grow with the episodes.

A regression target is `reward + V(next state)`. So it is enough to regress the reward and the
indicator of each next state once, as they come, and to combine the fits with any later `V`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from csrl_jax.base import xla
from csrl_jax.base.control import put, take
from csrl_jax.base.errors import InputError
from csrl_jax.base.masks import masked_argmax
from csrl_jax.base.sums import Sum
from csrl_jax.learners.lsvi import ridge_regression
from csrl_jax.learners.lsvi.model import Model, Planning
from csrl_jax.learners.lsvi.ridge_regression import Features, Information, optimistic, product
from csrl_jax.learners.memory import Transition
from csrl_jax.learners.planning import entry, increase, state_values
from csrl_jax.learners.protocol import Report

T = TypeVar("T")
_NOT_NUMBERED = (
    "With learner.states, an observation must be a state's number, unscaled, not {}. "
    "For other observations, give `features` and `capacity` instead."
)
_WRITTEN_OUT = 16
"""Up to this many features, sums written out term by term beat a matrix product on a CPU."""


class Table(NamedTuple):
    """A frozen policy: `q: float[H, S, A]`, and `best: int[H, S]`, the greedy allowed actions."""

    q: Array
    best: Array

    def choose(self, step: Array, obs: Array, allowed: Array) -> tuple[Array, Array]:
        """The best action among `allowed: bool[A]`, and its value."""
        best = self.best[step, obs]
        action = lax.cond(allowed[best], lambda: best, lambda: masked_argmax(self.q[step, obs], allowed))
        return action, self.q[step, obs, action]


@dataclass(frozen=True, eq=False)
class _Finite(Model):
    """A memory for S numbered states, whose policies are tables."""

    states: int

    def blank_policy(self) -> Table:
        shape = (self.horizon, self.states, self.shapes.num_actions)
        return Table(jnp.zeros(shape, jnp.float32), jnp.zeros(shape[:2], jnp.int32))

    def backward_induction(
        self, backup: Callable[[T, Array], Array], steps: T, old: Table, k: Array
    ) -> tuple[Table, Report]:
        """Restriction k's table by `backup(steps[h], values)`, and its change from `old` (Eq. 2 of CSRL).

        `backup` maps the next step's `values: float[S]` to `float[S, A]`.
        """
        try:
            allowed = self.masks(self.states, k)
        except InputError as error:
            raise InputError(
                "With learner.states, rules may read only the observation. Give `features` and `capacity` "
                f"instead to use this one. ({error})"
            ) from error

        def back(values: Array, step: T) -> tuple[Array, Array]:
            q = backup(step, values)
            return state_values(q, allowed), q

        q = lax.scan(back, jnp.zeros(len(allowed), jnp.float32), steps, reverse=True)[1]
        new = Table(q, xla.wide_argmax(q, allowed))

        def mean(x: Array) -> Array:
            return jnp.where(allowed, x.mean(0), 0.0).sum() / allowed.sum()

        return new, Report(loss=mean(jnp.abs(new.q - old.q)), q=mean(new.q))


@jax.jit
def _widths(roots: Array, phi: Array) -> Array:
    """`sqrt(phi^T inverse(Lambda) phi)`: `float[H, d, d], float[d, N] -> float[H, N]`."""

    def at_step(root: Array) -> Array:
        if len(phi) > _WRITTEN_OUT:
            return jnp.linalg.norm(product(root, phi), axis=0)
        columns = list(phi)
        return jnp.sqrt(sum(sum(x * y for x, y in zip(row, columns, strict=True)) ** 2 for row in root))

    return lax.map(at_step, roots)


class Fits(NamedTuple):
    """Each step's regressions.

    Attributes:
        roots: `float[H, d, d]`.
        weights: `float[H, 1 + S, d]`, for the reward and then for each next state's indicator.
    """

    evidence: Information
    roots: Sum
    weights: Array


@dataclass(frozen=True, eq=False)
class Regressions(_Finite):
    """The memory for any features of S states."""

    features: Features

    @cached_property
    def dim(self) -> int:
        self.check_numbered(_NOT_NUMBERED)
        return ridge_regression.dimension(self.features, self.shapes)

    def init(self) -> Fits:
        roots = ridge_regression.first_roots(horizon=self.horizon, dim=self.dim, ridge=self.ridge)
        return Fits(
            Information.none(self.horizon),
            roots,
            jnp.zeros((self.horizon, 1 + self.states, self.dim), jnp.float32),
        )

    def add(self, store: Fits, transition: Transition, keep: Array) -> Fits:
        step, counts = transition.step, self.counts(transition, keep)
        phi = jnp.where(counts, jnp.asarray(self.features(transition.obs, transition.action), jnp.float32), 0)
        arrived = (jnp.arange(-1, self.states) == transition.next_obs) & ~transition.terminated
        targets = jnp.where(counts & (jnp.arange(1 + self.states) == 0), transition.reward, arrived)
        root, weights = take((store.roots, store.weights), step)
        root, solved, gain = ridge_regression.absorb(root=root, phi=phi)
        weights += jnp.outer(targets - (weights * phi).sum(1), solved)
        evidence = store.evidence.add(transition, gain=gain, keep=keep)
        return Fits(evidence, *put((store.roots, store.weights), step, (root, weights)))

    def _feature_table(self) -> Array:
        """`float[d, S * A]`."""
        numbers = jnp.arange(self.states, dtype=self.shapes.obs.dtype)
        table = jax.vmap(
            lambda obs: ridge_regression.of_each_action(self.features, obs, self.shapes.num_actions)
        )
        return table(numbers).reshape(-1, self.dim).T

    def plan(self, store: Fits, k: Array, old: Table, planning: Planning) -> tuple[Table, Report]:
        with jax.ensure_compile_time_eval():
            table = np.asarray(self._feature_table())
        # Widths are most of the work, and equal features share one.
        distinct, place = np.unique(table, axis=1, return_inverse=True)

        def backup(step: tuple[Array, Array, Array], values: Array) -> Array:
            weights, width, cap = step
            w = weights[0] + (values[:, None] * weights[1:]).sum(0)
            q = optimistic(estimate=product(w, jnp.asarray(table)), width=width, beta=planning.beta, cap=cap)
            return q.reshape(self.states, -1)

        spread = place.ravel() + distinct.shape[1] * np.arange(self.horizon)[:, None]
        steps = (store.weights, _widths(store.roots.total, distinct).ravel()[spread], planning.caps)
        return self.backward_induction(backup, steps, old, k)


class VisitCounts(NamedTuple):
    """`visits: int[H, S, A]`, `rewards: float[H, S, A]` as fitted, and `moves: int[H, S, A, S]`."""

    evidence: Information
    visits: Array
    rewards: Array
    moves: Array


@dataclass(frozen=True, eq=False)
class Counts(_Finite):
    """The memory for one-hot features. `Lambda` is diagonal, so no d x d matrix is needed."""

    @property
    def dim(self) -> int:
        return self.states * self.shapes.num_actions

    def init(self) -> VisitCounts:
        self.check_numbered(_NOT_NUMBERED)
        shape = (self.horizon, self.states, self.shapes.num_actions)
        moves = jnp.zeros((*shape, self.states), jnp.int32)
        return VisitCounts(
            Information.none(self.horizon), jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32), moves
        )

    def add(self, store: VisitCounts, transition: Transition, keep: Array) -> VisitCounts:
        counts = self.counts(transition, keep)
        index = (transition.step, jnp.int32(transition.obs), transition.action)
        weight = self.ridge + entry(store.visits, index)
        correction = (transition.reward - entry(store.rewards, index)) / (weight + 1)
        return VisitCounts(
            store.evidence.add(transition, gain=jnp.where(counts, jnp.log1p(1 / weight), 0.0), keep=keep),
            increase(store.visits, index, counts),
            increase(store.rewards, index, jnp.where(counts, correction, 0.0)),
            increase(store.moves, (*index, jnp.int32(transition.next_obs)), counts & ~transition.terminated),
        )

    def plan(self, store: VisitCounts, k: Array, old: Table, planning: Planning) -> tuple[Table, Report]:
        def backup(step: tuple[Array, Array, Array, Array], values: Array) -> Array:
            visits, rewards, moves, cap = step
            weight = self.ridge + visits
            estimate = rewards + (moves * values).sum(-1) / weight
            return optimistic(estimate=estimate, width=1 / jnp.sqrt(weight), beta=planning.beta, cap=cap)

        steps = (store.visits, store.rewards, store.moves, planning.caps)
        return self.backward_induction(backup, steps, old, k)
