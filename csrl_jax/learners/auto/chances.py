"""From a posterior over the actions' values to the log of each action's weight in the draw."""

import jax.numpy as jnp
from jax import Array

from csrl_jax.base.masks import pick
from csrl_jax.learners.auto.linear import DRAWS
from csrl_jax.selection.randomised import MOST_BONUS

_TEMPER = 0.4
"""Actions are drawn as if the posterior had this share of its spread."""
_SAFE_PROOF, _USUAL_PROOF, _UNUSUAL_PROOF = 0.3, 1.0, 2.5
"""After a log, the standard deviations of evidence that count for nothing: between actions that are equally
safe, for another that practice takes, and for one that it does not."""
_USUAL = 0.2
"""Practice takes an action if its weight is this share of the largest."""
_PRACTICE_SHARE, _FIRST_STRAY, _MOST_STRAY = 0.1, 3e-4, 0.05


def _spreads(deviations: Array, action: Array) -> Array:
    """The standard deviation of each value less that of `action`."""
    return jnp.sqrt(((deviations - pick(deviations, action)[:, None]) ** 2).mean(0)) + 1e-12


def _leads(q: Array, spreads: Array, action: Array) -> Array:
    # XLA may work out a value twice and round it differently, so an action's lead over itself is set to zero.
    return jnp.where(jnp.arange(len(q)) == action, 0.0, jnp.clip((q - pick(q, action)) / spreads, -1e3, 1e3))


def _log_odds(z: Array) -> Array:
    """Of the tempered normal distribution function, by the cubic of Page (1977)."""
    return 1.6 * (z / _TEMPER) + 0.07 * (z / _TEMPER) ** 3


def sampled(q: Array, deviations: Array, best: Array) -> Array:
    """The odds that a draw ranks each action above the `best`. With two actions this is Thompson sampling."""
    return _log_odds(jnp.minimum(_leads(q, _spreads(deviations, best), best), 0))


def anchored(*, values: Array, deviations: Array, safe: Array, practice: Array, bonus: Array) -> Array:
    """The weights `safe: float[A]`, moved by as much of the evidence as is beyond doubt.

    `values: float[2, A]` must agree, since a network's values of actions that a log lacks can be anything.
    An action that `practice` avoids is judged by the live rows, since a log only extrapolates to it.
    The selector raises `bonus` while returns lag, which asks for more proof. It lowers it while they keep up,
    which gives a little weight to every action.
    """
    safe, practice = (x / jnp.maximum(x.max(), 1e-30) for x in (safe, practice))
    usual, first = jnp.minimum(practice / _USUAL, 1), safe.argmax()
    spreads = _spreads(deviations[:DRAWS], first) ** usual * _spreads(deviations[-DRAWS:], first) ** (
        1 - usual
    )
    one, other = (_leads(q, spreads, first) for q in values)
    strictness = jnp.maximum(bonus / jnp.maximum(MOST_BONUS - bonus, 1e-6), 1)
    proof = _UNUSUAL_PROOF + (_USUAL_PROOF - _UNUSUAL_PROOF) * usual + (_SAFE_PROOF - _USUAL_PROOF) * safe**2
    better = jnp.maximum(jnp.minimum(one, other) - strictness * proof, 0)
    worse = jnp.maximum(-jnp.maximum(one, other) - strictness * jnp.minimum(proof, _USUAL_PROOF), 0)
    stray = _PRACTICE_SHARE * practice + jnp.minimum(_FIRST_STRAY / bonus, _MOST_STRAY)
    return jnp.log(jnp.maximum(safe, stray / strictness)) + _log_odds(better - worse)
