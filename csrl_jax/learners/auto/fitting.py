"""Bayesian least-squares value iteration over a replay (Osband, Van Roy and Wen, 2016).

The rows are sorted by action into chunks, and every loop runs over only as many chunks as are filled. Rewards
and values are in units of the largest reward.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from csrl_jax.base.control import largest, put, select, take
from csrl_jax.base.masks import pick
from csrl_jax.learners.auto.linear import DRAWS, Layout, Linear, leanings, with_shares
from csrl_jax.learners.auto.regression import Coefficients, Factors
from csrl_jax.learners.auto.replay import Held

T = TypeVar("T")
_MOST_ROWS, _MOST_PRODUCTS, _CHUNK = 2**16, 2**33, 256
_MOST_PADDING = 2048
"""Each action's last chunk is padded, so with many actions the chunks are smaller."""
_ROUNDS, _BACKUPS = 3, 6
"""A fit updates the priors this many times, each after this many Bellman backups."""
FIRST_PRIOR, _WIDE_PRIOR, _WIDEST_PRIOR = 0.02, 10.0, 1e4
_LONGEST_HORIZON, _LEAST_NOISE = 1000.0, 1e-5
_SEARCH_NOISE = 0.3
"""What a search takes for the noise's standard deviation, as a share of the largest possible value."""


class Fit(NamedTuple):
    """A posterior.

    Attributes:
        priors: `float[groups]`, variances over the noise's.
        searches: the rewards have given no lead yet, so the priors are wide and the values optimistic.
    """

    linear: Linear
    priors: Array
    searches: Array


class _Chunks(NamedTuple):
    """Rows with leading axes `[chunks, size]`. Padding has no features, reward or discount.

    A CPU clears the room for all rows at every fit, so the rules are kept as masks, and centred when used.
    """

    features: Array
    reward: Array
    discount: Array
    next_features: Array
    next_rules: Array
    next_shares: Array
    next_allowed: Array

    def next_values(self, linear: Linear) -> Array:
        return linear.values(self.next_features, self.next_rules - self.next_shares[..., None])


class _Sums(NamedTuple):
    """Over all rows.

    Attributes:
        grams, paid: for each action, of the features' products with themselves and with the reward.
        counts: of the squared rewards, the rewards of zero, and the rows that terminate.
        extremes: the highest reward, and minus the lowest.
    """

    grams: Array
    paid: Array
    counts: Array
    extremes: Array


def _most_rows(layout: Layout, held: Held) -> int:
    backups = _ROUNDS * _BACKUPS * layout.actions * (layout.features + 8 * layout.rules)
    products = layout.shared**2 + 2 * len(held.inputs.mean) * layout.features + backups
    return min(held.room, _MOST_ROWS, max(_MOST_PRODUCTS // products, _CHUNK))


@dataclass(frozen=True)
class _Sorted:
    """A replay's rows by action. If it holds too many, one is taken from each of some equal stretches."""

    count: Array
    owners: Array
    used: Array
    size: int
    members: Callable[[Array], tuple[Array, Array]]
    """From a chunk's number to its rows' places, and which of them are not padding."""

    @classmethod
    def of(cls, held: Held, layout: Layout) -> "_Sorted":
        rows, actions = _most_rows(layout, held), layout.actions
        index, count = jnp.arange(rows, dtype=jnp.int32), jnp.minimum(held.count, rows)
        size = int(np.clip(min(rows // 4, _MOST_PADDING) // actions, 8, _CHUNK))

        def place(i: Array) -> Array:
            # A fixed place in each stretch would meet only some of the steps of equally long episodes.
            within = (i.astype(jnp.uint32) * np.uint32(0x9E3779B9) >> 8) * np.float32(2**-24)
            thinned = jnp.minimum(((i + within) * (held.count / rows)).astype(jnp.int32), held.count - 1)
            return jnp.where(held.count > rows, thinned, i)

        taken = jnp.where(index < count, held.actions(place(index)), actions)
        keys = lax.sort(taken * rows + index, is_stable=False)
        filled = (taken == np.arange(actions)[:, None]).sum(1, dtype=jnp.int32)
        spans, chunks = -(-filled // size), np.arange(-(-rows // size) + actions, dtype=np.int32)[:, None]
        past = chunks >= (np.tri(actions, dtype=bool) * spans).sum(1)
        owners = jnp.minimum(past.sum(1, dtype=jnp.int32), actions - 1)
        before, ends = (past * spans).sum(1, dtype=jnp.int32), (past * filled).sum(1, dtype=jnp.int32)

        def members(c: Array) -> tuple[Array, Array]:
            within = size * (c - before[c]) + np.arange(size, dtype=np.int32)
            real = (within < filled[owners[c]]) & ~past[c, -1]
            return place(keys.at[ends[c] + within].get(mode="clip") % rows), real

        return cls(count.astype(jnp.float32), owners, largest(spans.sum(dtype=jnp.int32)), size, members)

    def fold(self, function: Callable[[Array, T], T], start: T, wanted: Array | bool = True) -> T:
        return lax.fori_loop(jnp.int32(0), self.used * wanted, function, start)

    def added(self, sums: Array, c: Array, term: Array) -> Array:
        """`sums`, with `term` added for the action of chunk c."""
        return put(sums, self.owners[c], take(sums, self.owners[c]) + term)

    def empty(self, *shape: int, kind: type = jnp.float32) -> Array:
        return lax.empty((len(self.owners), self.size, *shape), kind)


def _read(rows: _Sorted, held: Held, linear: Linear, gamma: Array, unit: Array) -> tuple[_Chunks, _Sums]:
    layout = linear.layout

    def read(c: Array, carry: tuple[_Chunks, _Sums]) -> tuple[_Chunks, _Sums]:
        (chunks, sums), (places, real) = carry, rows.members(c)
        steps = held.steps(places)
        features, next_features = jnp.split(linear.features(jnp.vstack([steps.obs, steps.next_obs])), 2)
        favoured = pick(leanings(steps.rules, steps.allowed), steps.action[:, None])
        by_rule = (favoured[..., None] * features[:, None, : layout.per_rule]).reshape(rows.size, -1)
        features = jnp.where(real[:, None], jnp.hstack([features, by_rule]), 0.0)
        reward, ends = jnp.where(real, steps.reward / unit, 0.0), steps.terminated
        later = next_features, *with_shares(steps.next_rules, steps.next_allowed), steps.next_allowed
        return put(chunks, c, _Chunks(features, reward, gamma * (real & ~ends), *later)), _Sums(
            rows.added(sums.grams, c, features.T @ features),
            rows.added(sums.paid, c, reward @ features),
            sums.counts + jnp.stack([reward**2, real & (reward == 0), real & ends]).sum(1),
            jnp.maximum(sums.extremes, jnp.where(real, jnp.stack([reward, -reward]), -1).max(1)),
        )

    (actions, width), empty = (layout.actions, layout.shared), rows.empty
    rules = empty(layout.rules, actions, kind=bool), empty(layout.rules)
    later = empty(layout.features), *rules, empty(actions, kind=bool)
    zeros = (jnp.zeros(shape, jnp.float32) for shape in ((actions, width, width), (actions, width), 3))
    return rows.fold(
        read, (_Chunks(empty(width), empty(), empty(), *later), _Sums._make([*zeros, -np.ones(2, "f")]))
    )


def _is_barren(sums: _Sums, count: Array) -> Array:
    """Whether the best reward so far is the usual one: nothing at all, or a cost for every step."""
    (_, zeros, ends), (best, loss) = sums.counts, sums.extremes
    return jnp.where(best == 0, 4 * zeros >= count, (best < 0) & (best == -loss) & (ends == 0))


def _is_noisy(sums: _Sums, factors: Factors, count: Array) -> Array:
    """Whether the features leave a tenth or more of the rewards' variance unexplained."""
    shared, own = factors.mean(sums.paid)
    explained = sums.paid.sum(0) @ shared + (sums.paid[:, : own.shape[1]] * own).sum()
    left, squares = sums.counts[0] - explained, sums.counts[0] - sums.paid[:, 0].sum() ** 2 / count
    return left > 0.1 * squares + 1e-3 * sums.counts[0]


def _with_weights(old: Linear, weights: Coefficients) -> Linear:
    """The `weights` are stacked."""
    base, rules = jnp.split(weights.shared, [old.layout.features], axis=1)
    rules = rules.reshape(len(base), *old.rules.shape[1:])
    return old._replace(actions=base[:, None] + weights.own, rules=rules)


def _without_log(
    rows: _Sorted, held: Held, chunks: _Chunks, sums: _Sums, linear: Linear, blank: Coefficients
) -> Linear:
    """Deviations under wide priors, given only the live rows, as if no reward could be explained."""

    def add(c: Array, grams: Array) -> Array:
        live = chunks.features[c] * (rows.members(c)[0] >= held.logged)[:, None]
        return rows.added(grams, c, live.T @ live)

    factors = Factors.of(rows.fold(add, 0 * sums.grams), jax.tree.map(lambda x: x + _WIDE_PRIOR, blank))
    variance = sums.counts[0] / rows.count - (sums.paid[:, 0].sum() / rows.count) ** 2
    return _with_weights(linear, factors.deviations(DRAWS)).scaled(jnp.sqrt(jnp.maximum(variance, 1e-6)))


@jax.jit  # so that it is traced once for all programs of the same shapes
def refit(old: Fit, held: Held, gamma: Array | float) -> Fit:
    """The values inside the union of the restrictions, starting from the `old` values and priors."""
    unit, gamma = jnp.where(held.largest_reward > 0, held.largest_reward, 1.0), jnp.float32(gamma)
    linear = old.linear.scaled(1 / unit)._replace(inputs=held.inputs)
    layout, horizon = linear.layout, jnp.minimum(1 / (1 - gamma), _LONGEST_HORIZON)
    rows, groups = _Sorted.of(held, layout), layout.groups()
    chunks, sums = _read(rows, held, linear, gamma, unit)
    blank = Coefficients(0 * sums.paid[0], 0 * sums.paid[:, : layout.features])

    open_minded = [_without_log(rows, held, chunks, sums, linear, blank)] if held.logged else []

    def one_round(i: Array, carry: tuple[Fit, Array]) -> tuple[Fit, Array]:
        (linear, priors, searches), bonus = carry
        wide = searches | (np.arange(len(groups)) == 0)
        factors = Factors.of(sums.grams, blank.like(jnp.where(wide, _WIDE_PRIOR, priors[groups])))
        doubt, noise_of_search = _with_weights(linear, factors.deviations(DRAWS)), _SEARCH_NOISE * horizon
        searches &= ~_is_noisy(sums, factors, rows.count)
        low = -horizon * jnp.maximum(sums.extremes[1], 0)
        high = horizon * (jnp.maximum(sums.extremes[0], 0) + searches * _WIDE_PRIOR * noise_of_search)

        def with_bonus(c: Array, bonus: Array) -> Array:
            deviations = take(chunks, c).next_values(doubt)
            return put(bonus, c, noise_of_search * jnp.sqrt((deviations**2).mean(1)))

        bonus = rows.fold(with_bonus, bonus, largest(jnp.int32(searches & (i == 0))))

        def backup(_: Array, carry: tuple[Linear, Coefficients, Array]) -> tuple[Linear, Coefficients, Array]:
            def add(c: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
                chunk = take(chunks, c)
                q = chunk.next_values(carry[0])[:, 0] + jnp.where(searches, bonus[c], 0.0)
                later = jnp.minimum(jnp.max(q, axis=1, where=chunk.next_allowed, initial=low), high)
                y = chunk.reward + jnp.where(chunk.discount > 0, chunk.discount * later, 0.0)
                return rows.added(found[0], c, y @ chunk.features), put(found[1], c, y)

            moments, targets = rows.fold(add, (0 * sums.paid, carry[2]))
            centre = moments[:, 0].sum() / rows.count
            mean = factors.mean(moments - centre * sums.grams[:, 0])
            mean = mean._replace(shared=mean.shared + centre * (np.arange(layout.shared) == 0))
            return _with_weights(linear, jax.tree.map(lambda x: x[None], mean)), mean, targets

        linear, mean, targets = lax.fori_loop(0, _BACKUPS, backup, (linear.only_mean(), blank, rows.empty()))

        def add_errors(c: Array, total: Array) -> Array:
            weights = mean.shared + jnp.pad(mean.own[rows.owners[c]], (0, layout.shared - layout.features))
            return total + ((targets[c] - chunks.features[c] @ weights) ** 2).sum()

        errors = rows.fold(add_errors, rows.count * _LEAST_NOISE**2)
        noise, learned = factors.evidence(mean, errors, rows.count, groups)
        # Rows that were thinned out would have narrowed the posterior too.
        scale = jnp.where(searches, noise_of_search, jnp.sqrt(noise * rows.count / held.count))
        parts = linear[2:], doubt.scaled(scale)[2:], *(each[2:] for each in open_minded)
        stacked = (jnp.concatenate(part) for part in zip(*parts, strict=True))
        # With hardly any noise, all priors are narrowed alike. Capping each would make them all equal.
        priors = jnp.where(searches, priors, learned / jnp.maximum(learned.max() / _WIDEST_PRIOR, 1))
        return Fit(Linear(*linear[:2], *stacked), priors, searches), bonus

    start = (
        Fit(linear, old.priors, _is_barren(sums, rows.count) & (not held.logged)),
        rows.empty(layout.actions),
    )
    new, _ = lax.fori_loop(0, _ROUNDS, one_round, start)
    new = new._replace(linear=new.linear.scaled(unit))
    return select(jnp.isfinite(new.linear.actions.sum() + new.priors.sum()), new, old)
