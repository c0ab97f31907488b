"""Keeping people's rows out of a policy, where a learner's state would give them away."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.stats import rankdata

from csrl_jax.learners.auto.learner import Actor
from csrl_jax.learners.auto.scales import Standardiser
from csrl_jax.learners.auto.trust import Head
from csrl_jax.learners.lsvi.finite import Table
from csrl_jax.learners.lsvi.stored import Linear
from csrl_jax.learners.network import Layer
from csrl_jax.learners.protocol import Learner
from csrl_jax.learners.ucrl.linear import LinearUCRL
from csrl_jax.learners.ucrl.tabular import UCRL

FEWEST_ROWS = 5
"""At each step, a linear policy leaves out a feature that fewer episodes than this have had."""


def _ranks(q: Array) -> Array:
    """The order of the actions. The value of one that was tried once would show that one reward."""
    return jnp.asarray(rankdata(np.asarray(q), "min", axis=-1), np.float32)


def _coarse(inputs: Standardiser, first: Layer) -> tuple[Standardiser, Layer]:
    """The same first layer, on inputs that are standardised by round numbers.

    After one person the mean is that person's row, and after two the mean and the spread give both.
    """
    mean, inverse = (np.asarray(x, float) for x in inputs)
    varies = inverse > 0
    unit = 2 ** np.ceil(-np.log2(np.where(varies, inverse, 1)))
    centre, kernel = np.where(varies, np.round(mean / unit) * unit, 0), np.asarray(first.kernel, float)
    first = first._replace(
        kernel=(kernel * (inverse * unit)[:, None]).astype(np.float32),
        bias=jnp.asarray(np.asarray(first.bias) + ((centre - mean) * inverse) @ kernel, np.float32),
    )
    return Standardiser(*(jnp.asarray(x, np.float32) for x in (centre, varies / unit))), first


def _with_coarse_inputs(actor: Actor) -> Actor:
    (weights, inputs, values), linear = actor.head, actor.linear
    inputs, first = _coarse(inputs, weights.torso[0])
    head = Head(weights._replace(torso=(first, *weights.torso[1:])), inputs, values)
    inputs, basis = _coarse(linear.inputs, linear.basis)
    return actor._replace(head=head, linear=linear._replace(inputs=inputs, basis=basis))


def discreet(learner: Learner, state: Any) -> Any:
    """A state that chooses as `state` does, and says less about the data behind it."""
    if isinstance(state, Actor):
        return jax.tree.map(jnp.asarray, _with_coarse_inputs(state))
    if isinstance(learner, UCRL | LinearUCRL):
        return state._replace(q=_ranks(state.q))
    if isinstance(table := getattr(state, "policy", None), Table):
        return state._replace(policy=table._replace(q=_ranks(table.q)))
    return state


def without_rare_features(learner: Any, state: Any, store: Any) -> Any:
    """An LSVI policy over stored transitions, refitted at each step without that step's rare features.

    If one row alone has a feature, that feature's line of `Lambda` is the row. The root is renewed too,
    since one that was built a row at a time can be taken apart again. Other states pass unchanged.
    """
    if not isinstance(getattr(state, "policy", None), Linear):
        return state
    weights, roots = (np.array(x, float) for x in state.policy[:2])
    prior = float(learner.ridge) * np.eye(weights.shape[1])
    for step, phi in enumerate(np.asarray(store.rows.phi)):
        gram = np.linalg.inv(roots[step].T @ roots[step])
        # The policy may be older than the latest rows. Its diagonal shows how far it had read.
        seen = np.cumsum(phi != 0, axis=0)
        needed = np.sum(np.square(phi, dtype=float), axis=0, where=seen <= FEWEST_ROWS)
        kept = (seen[-1] >= FEWEST_ROWS) & (np.diag(gram - prior) >= 0.999 * needed)
        common = np.where(np.outer(kept, kept), gram, prior)
        if not kept.all():
            weights[step] = np.linalg.solve(common, np.where(kept, gram @ weights[step], 0))
        roots[step] = np.linalg.inv(np.linalg.cholesky(common))
    renewed = (jnp.asarray(x, np.float32) for x in (weights, roots))
    return state._replace(policy=Linear(*renewed, *state.policy[2:]))
