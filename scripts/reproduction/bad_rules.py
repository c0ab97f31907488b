"""For each task, a set in which every rule keeps its learner well below the best return."""

import functools

import jax.numpy as jnp

from csrl_jax.rules.rule import top_actions
from csrl_jax.rules.sets import UNRESTRICTED, Restrictions, restrictions
from csrl_jax.tasks import lander as lander_task
from csrl_jax.tasks import recommender as recommender_task
from envs_jax import hiv as hiv_env

_SKILLS = 51


def education() -> Restrictions:
    """Each rule teaches only every third skill, and so earns at most 17."""
    thirds = {f"third{i}": lambda obs, i=i: jnp.arange(_SKILLS) % 3 == i for i in range(3)}
    return restrictions(thirds, order=[])


def hiv() -> Restrictions:
    """Never treat, always give both drugs, or take what the patient's own policy likes least."""
    row = hiv_env.KNOWN_GROUPS.index(2)

    def always(action: int, obs: object) -> jnp.ndarray:
        return jnp.eye(4)[action]

    return restrictions(
        never=top_actions(functools.partial(always, 0)),
        always=top_actions(functools.partial(always, 3)),
        contrary=top_actions(lambda obs: -hiv_env.known_policy_values(obs)[row], 2),
        order=[],
    )


def lander() -> Restrictions:
    """The three worst pilots."""
    return lander_task.rules().only(UNRESTRICTED, "p0", "p1", "p2")


def recommender() -> Restrictions:
    """The five rules whose best policy is worth under 90% of the optimum."""
    return recommender_task.rules().only(UNRESTRICTED, "e2", "o2", "o3", "t2", "t3")
