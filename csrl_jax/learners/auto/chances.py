"""From a posterior over the actions' values to the log of each action's weight in the draw."""

import jax.numpy as jnp
from jax import Array

from csrl_jax.base.masks import pick
from csrl_jax.learners.auto.linear import DRAWS
from csrl_jax.selection.randomised import MOST_BONUS

_TEMPER = 0.4
"""Actions are drawn as if the posterior had this share of its spread."""
_USUAL_PROOF, _UNUSUAL_PROOF = 0.7, 2.5
"""After a log, the standard deviations that count for nothing, for an action that practice takes and for one
that it does not."""
_PRACTICE_SHARE, _FIRST_STRAY, _MOST_STRAY = 0.1, 3e-4, 0.05


def _leads(q: Array, deviations: Array, action: Array) -> Array:
    """How far each value lies above that of `action`, in the posterior's standard deviations."""
    gaps = deviations - pick(deviations, action)[:, None]
    return jnp.clip((q - pick(q, action)) / (jnp.sqrt((gaps**2).mean(0)) + 1e-12), -1e3, 1e3)


def _log_odds(z: Array) -> Array:
    """Of the tempered normal distribution function, by the cubic of Page (1977)."""
    return 1.6 * (z / _TEMPER) + 0.07 * (z / _TEMPER) ** 3


def sampled(q: Array, deviations: Array, best: Array) -> Array:
    """The odds that a draw ranks each action above the `best`. With two actions this is Thompson sampling."""
    return _log_odds(_leads(q, deviations, best))


def anchored(*, values: Array, deviations: Array, safe: Array, practice: Array, bonus: Array) -> Array:
    """The weights `safe: float[A]`, moved by as much of the evidence as is beyond doubt.

    `values: float[2, A]` must agree, since a network's values of actions that a log lacks can be anything.
    An action that `practice` avoids is judged by the wide priors, since only the priors speak of it at first.
    The selector raises `bonus` while returns lag, which asks for more proof. It lowers it while they keep up,
    which gives a little weight to every action.
    """
    safe, practice = (x / jnp.maximum(x.max(), 1e-30) for x in (safe, practice))
    narrow, wide = deviations[:DRAWS], deviations[-DRAWS:]
    usual, first = jnp.minimum(2 * practice, 1), safe.argmax()
    one, other = (usual * _leads(q, narrow, first) + (1 - usual) * _leads(q, wide, first) for q in values)
    strictness = jnp.maximum(bonus / jnp.maximum(MOST_BONUS - bonus, 1e-6), 1)
    proof = _UNUSUAL_PROOF + (_USUAL_PROOF - _UNUSUAL_PROOF) * usual
    better = jnp.maximum(jnp.minimum(one, other) - strictness * proof, 0)
    worse = jnp.maximum(-jnp.maximum(one, other) - strictness * _USUAL_PROOF, 0)
    stray = _PRACTICE_SHARE * practice + jnp.minimum(_FIRST_STRAY / bonus, _MOST_STRAY)
    return jnp.log(jnp.maximum(safe, stray / strictness)) + _log_odds(better - worse)
