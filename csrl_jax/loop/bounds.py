"""Refusing a learner whose bound on rewards or returns the environment breaks.

Such a learner caps its values at the bound. The actions then tie, and it learns nothing, with no error.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from csrl_jax.base.errors import InputError
from csrl_jax.learners.deep.rainbow import Rainbow
from csrl_jax.learners.lsvi.learner import LSVI
from csrl_jax.learners.ucrl.linear import LinearUCRL
from csrl_jax.learners.ucrl.tabular import UCRL
from csrl_jax.loop.problem import Problem
from csrl_jax.rules.check import Samples

_MOVES, _LEAST_REPEATS, STANDARD_ERRORS = 4, 50, 5
OUTSIDE = 0.1
"""The share of sampled returns that may lie outside Rainbow's default atoms."""


def _shaped(problem: Problem, rewards: Any) -> np.ndarray:
    return np.array(rewards if problem.shape_reward is None else jax.lax.map(problem.shaped, rewards), float)


def _check_max_reward(problem: Problem, samples: Samples, bound: float) -> None:
    """One high reward may be luck, so the moves that paid most are made again, many times each."""
    rewards, limit = _shaped(problem, samples.reward), bound + 1e-4 * abs(bound)
    if not (rewards > limit).any() or (repeats := len(rewards) // _MOVES) < _LEAST_REPEATS:
        return
    places = np.repeat(np.argsort(-rewards)[:_MOVES], repeats)
    again = samples.replay(jax.tree.map(lambda x: x[places], samples.moves))["reward"]
    again = _shaped(problem, again).reshape(_MOVES, repeats)
    means = again.mean(1)
    if (beyond := means - STANDARD_ERRORS * again.std(1) / np.sqrt(repeats) > limit).any():
        highest = means[beyond].max()
        raise InputError(
            f"learner.max_reward is {bound:g}, but a step's expected reward reaches {highest:.3g}. "
            "Scale the rewards down with `shape_reward`, or raise max_reward together with the learner's "
            "`beta` or `noise`, which are in the same units."
        )


def _check_atoms(problem: Problem, samples: Samples, gamma: float) -> None:
    (low, high), returns = Rainbow.value_range, _shaped(problem, samples.reward)
    if np.abs(returns).max() <= 1.001 * high * (1 - gamma):
        return
    goes_on = ~samples.replay(samples.moves)["last step"][:-1] & (np.diff(samples.owner) == 0)
    for i in np.flatnonzero(goes_on)[::-1]:
        returns[i] += gamma * returns[i + 1]
    if (np.abs(returns) > 1.001 * high).mean() > OUTSIDE:
        raise InputError(
            f"Rainbow's default value_range is ({low:g}, {high:g}), but the discounted returns of random "
            f"play run from {returns.min():.3g} to {returns.max():.3g}. Give a `value_range` that covers the "
            "returns, or scale the rewards down with `shape_reward`."
        )


def has_max_reward(learner: Any) -> bool:
    return isinstance(learner, LSVI | UCRL | LinearUCRL)


def has_default_atoms(learner: Any) -> bool:
    """A `value_range` that the user chose may clip on purpose, so only the default one is checked."""
    return isinstance(learner, Rainbow) and tuple(learner.value_range) == Rainbow.value_range


def check(problem: Problem, samples: Samples, learners: Sequence[Any]) -> None:
    if bounds := [float(x.max_reward) for x in learners if has_max_reward(x)]:
        _check_max_reward(problem, samples, min(bounds))
    if gammas := [float(x.gamma) for x in learners if has_default_atoms(x)]:
        _check_atoms(problem, samples, max(gammas))
