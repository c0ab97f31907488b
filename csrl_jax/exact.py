"""Exact values in a finite MDP, by dynamic programming, so that regret needs no sampling."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array, lax
from scipy import sparse

from csrl_jax.base import xla
from csrl_jax.base.chains import Chain
from csrl_jax.base.errors import InputError
from csrl_jax.base.inputs import as_array
from csrl_jax.base.masks import pick
from csrl_jax.rules.rule import View
from csrl_jax.rules.sets import Restrictions
from envs_jax import recommender, tabular

__all__ = ["optimal_values", "policy_value", "stochastic_value"]

Params = tabular.TabularParams | recommender.RecommenderParams


class _Model(NamedTuple):
    """S states, A actions, and B possible next states of each pair.

    Attributes:
        rewards: `float[S, A]`.
        successors: `int[S, A, B]`.
        probabilities: `float[S, A, B]`. With whatever probability is missing, the episode ends.
        start: `float[S]`.
    """

    rewards: np.ndarray
    successors: np.ndarray
    probabilities: np.ndarray
    start: np.ndarray


def _model(params: Params) -> _Model:
    if isinstance(params, recommender.RecommenderParams):
        stay, start = 1 - params.leave_probabilities, np.eye(1, len(recommender.HISTORIES))[0]
        return _Model(params.expected_rewards, recommender.SUCCESSORS[..., None], stay[..., None], start)
    if not isinstance(params, tabular.TabularParams):
        raise InputError(
            "Exact values need the params of envs_jax.tabular.make(...) or of Recommender-v0, "
            f"not a {type(params).__name__}."
        )
    rewards, moves, start = (np.asarray(x, float) for x in (params.rewards, params.transitions, params.start))
    moves = moves / moves.sum(-1, keepdims=True) * ~np.asarray(params.terminal)
    return _Model(rewards, *tabular.branches(moves), start)


def optimal_values(params: Params, rules: Restrictions) -> dict[str, float]:
    """The highest expected return under each restriction, by backward induction in float64.

    It covers `params.max_steps_in_episode` steps, without discount, and policies that read the clock.
    """
    model = _model(params)
    size, num_actions = model.rewards.shape
    masks = jax.jit(jax.vmap(lambda obs: rules.allowed(View(obs), num_actions)[0], out_axes=1))
    allowed = np.asarray(masks(np.arange(size, dtype=np.int32)))
    moves, values = _matrix(model), np.zeros((len(rules), size))
    for _ in range(int(params.max_steps_in_episode)):
        q = model.rewards + (moves @ values.T).T.reshape(allowed.shape)
        values = np.where(allowed.any(-1), q.max(-1, where=allowed, initial=-np.inf), 0.0)
    return dict(zip(rules.names, (values @ model.start).tolist(), strict=True))


def _matrix(model: _Model) -> sparse.csr_array:
    """The probabilities of moving, with a row for each pair and a column for each next state."""
    (size, actions, _), possible = model.successors.shape, model.probabilities > 0
    pairs = np.broadcast_to(np.arange(size * actions).reshape(size, actions, 1), possible.shape)
    entries = model.probabilities[possible], (pairs[possible], model.successors[possible])
    return sparse.csr_array(entries, shape=(size * actions, size))


def stochastic_value(params: Params, probabilities: npt.ArrayLike) -> float:
    """The expected return of a policy that may choose at random, in float64.

    Args:
        params: of a finite MDP.
        probabilities: `float[S, A]`, each action's in each state; or `float[H, S, A]`, by the step too.
    """
    model, horizon = _model(params), int(params.max_steps_in_episode)
    policy, shape = as_array("probabilities", probabilities, None, float), model.rewards.shape
    if policy.shape not in (shape, (horizon, *shape)):
        raise InputError(
            f"`probabilities` has shape {policy.shape}; it must be {shape} or {(horizon, *shape)}."
        )
    if (bad := ~((policy >= 0).all(-1) & np.isclose(policy.sum(-1), 1, atol=1e-5))).any():
        raise InputError(f"probabilities{np.argwhere(bad)[0].tolist()} must be at least 0 and sum to 1.")
    moves, values = _matrix(model), np.zeros(len(model.start))
    for at_step in np.broadcast_to(policy, (horizon, *shape))[::-1]:
        values, later = (at_step * (model.rewards + (moves @ values).reshape(shape))).sum(1), values
        if policy.ndim == 2 and np.allclose(values, later, rtol=1e-13, atol=0):
            break
    return float(values @ model.start)


def policy_value(params: Params) -> Callable[[Callable[..., Array]], Array]:
    """A function from a policy `(obs, step) -> action` to its expected return, for `sweep`.

    The policy may instead give probabilities, `float[A]`. On the recommender, which has no clock, it must
    give an action, and is called without a step.
    """
    model, horizon = _model(params), int(params.max_steps_in_episode)
    states = np.arange(len(model.start), dtype=np.int32)

    def stationary(policy: Callable[..., Array]) -> Array:
        # Without the barrier, XLA spends seconds evaluating the rules at every state as it compiles.
        actions = jax.vmap(policy)(xla.barrier(states))
        tables = model.rewards, 1 - model.probabilities[..., 0], model.successors[..., 0]
        step = Chain(*(pick(jnp.asarray(table), actions) for table in tables))
        return (step.repeat(horizon).reward * model.start).sum()

    def by_step(policy: Callable[..., Array]) -> Array:
        def earlier(values: Array, step: Array) -> tuple[Array, None]:
            actions = jax.vmap(lambda obs: policy(obs, step))(states)
            if actions.ndim == 2:
                q = model.rewards + (model.probabilities * values[model.successors]).sum(-1)
                return (actions * q).sum(1).astype(jnp.float32), None
            rewards, successors, probabilities = (jnp.asarray(table)[states, actions] for table in model[:3])
            return rewards + (probabilities * values[successors]).sum(-1), None

        values, _ = lax.scan(earlier, jnp.zeros(len(states), jnp.float32), jnp.arange(horizon), reverse=True)
        return (values * model.start).sum()

    return stationary if isinstance(params, recommender.RecommenderParams) else by_step
