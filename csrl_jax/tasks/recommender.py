"""The recommender task of Mu et al. (2022): 13 restrictions on variability, and linear UCRL."""

import itertools

import jax.numpy as jnp
import numpy as np

from csrl_jax import exact
from csrl_jax.base.control import take
from csrl_jax.elimination import Elimination
from csrl_jax.learners.ucrl.linear import LinearModel, LinearUCRL
from csrl_jax.loop.methods import Method
from csrl_jax.rules.rule import Rule
from csrl_jax.rules.sets import Restrictions, restrictions
from csrl_jax.selection.ucb import UCB
from csrl_jax.tasks.methods import PAPERS
from csrl_jax.tasks.task import Preset, Task
from envs_jax import recommender
from envs_jax.recommender import EMPTY, FEATURES, GENRES, HISTORIES, SUCCESSORS, VARIABILITY

OPTIMAL = ("U", "g2", "g3", "g4", "e4")
"""The restrictions that tie for the highest value, to one part in 100,000."""
ORACLE = "e4"
"""The tightest of them."""

_RETURN_RANGE = (0.0, 1900.0)  # 500 steps at the highest expected reward, 3.78
_SIZES = {Preset.SMOKE: (2, 300), Preset.QUICK: (10, 30_000), Preset.PAPER: (200, 30_000)}


def _masks() -> dict[str, np.ndarray]:
    """Each rule as a table `bool[S, A]`. An empty slot counts toward the least variability asked for."""
    reachable = VARIABILITY + (HISTORIES == EMPTY).sum(-1, keepdims=True)
    exactly = {n: (reachable >= n) & (n >= VARIABILITY) for n in (2, 3, 4)}
    return {
        **{f"g{n}": reachable >= n for n in (2, 3, 4, 5)},
        **{f"e{n}": exactly[n] for n in (2, 3, 4)},
        **{f"o{n}": exactly[n] & ~np.isin(GENRES, ["Drama"]) for n in (2, 3, 4)},
        **{f"t{n}": exactly[n] & ~np.isin(GENRES, ["Adventure", "Drama"]) for n in (2, 3)},
    }


def _look_up(table: np.ndarray) -> Rule:
    return Rule(lambda view: take(jnp.asarray(table), view.obs))


def rules() -> Restrictions:
    """`U`; variability at least N (`gN`) or exactly N (`eN`); and `eN` less one or two genres."""
    chains = ("g2 g3 g4 g5", "g2 e2 o2 t2", "g3 e3 o3 t3", "g4 e4 o4")
    order = [pair for chain in chains for pair in itertools.pairwise(chain.split())]
    return restrictions({name: _look_up(table) for name, table in _masks().items()}, order=order)


def optimal_values() -> dict[str, float]:
    """The highest expected return under each restriction."""
    return exact.optimal_values(recommender.RecommenderParams(), rules())


def learner() -> LinearUCRL:
    """Linear UCRL with the tuned confidence widths, which all methods use."""
    groups = np.arange(len(GENRES)) * len(GENRES) + VARIABILITY - 1
    return LinearUCRL(
        LinearModel(SUCCESSORS, FEATURES, groups),
        max_reward=5.0,
        noise=0.1,
        weight_norm=6.5,
        leave_width=0.2,
    )


def task(preset: Preset | str = Preset.QUICK) -> Task:
    """CSRL, SSBAS, the unconstrained learner and the oracle, with each episode's exact policy value."""
    preset = Preset(preset)
    env, params = recommender.make()
    seeds, episodes = _SIZES[preset]
    arguments = {
        "env": env,
        "env_params": params,
        "rules": rules(),
        "learner": learner(),
        "selector": UCB(),
        "elimination": Elimination(margin=2),
        "methods": {**PAPERS, "oracle": Method(only=(ORACLE,))},
        "return_range": _RETURN_RANGE,
        "policy_value": exact.policy_value(params),
        "episodes": episodes,
        "seeds": seeds,
    }
    return Task("recommender", preset, window=20 if preset == Preset.SMOKE else 100, arguments=arguments)
