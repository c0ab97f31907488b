"""CartPole and Acrobot, with rules of thumb that help and rules that do harm."""

from typing import Any

import gymnax
import jax.numpy as jnp

from csrl_jax.rules.rule import top_actions
from csrl_jax.rules.sets import Restrictions, restrictions


def _toward(side: Any, margin: float) -> Any:
    """Push left, or right, unless `side` is past `margin` the other way."""
    return jnp.array([side < margin, side > -margin])


def cartpole() -> tuple[Any, Any, Restrictions, Restrictions]:
    """The environment, its parameters, good rules and bad ones."""
    good = restrictions(
        follow=lambda obs: _toward(obs[2] + obs[3], 0.3),
        centre=lambda obs: _toward(0.05 * obs[0] + 0.2 * obs[1] + 2 * obs[2] + obs[3], 0.15),
    )
    bad = restrictions(
        oppose=top_actions(lambda obs: jnp.array([obs[2], -obs[2]])),
        tilt=top_actions(lambda obs: jnp.array([-obs[2], obs[2]])),
    )
    env, params = gymnax.make("CartPole-v1")
    return env, params, good, bad


def acrobot() -> tuple[Any, Any, Restrictions, Restrictions]:
    """The actions are torques of -1, 0 and 1 at the elbow, whose speed is `obs[5]`."""
    torques = jnp.array([-1.0, 0.0, 1.0])
    good = restrictions(
        pump=top_actions(lambda obs: torques * obs[5]),
        never_brake=lambda obs: torques * obs[5] >= -0.5,
    )
    bad = restrictions(
        brake=top_actions(lambda obs: -torques * obs[5]),
        never_pump=lambda obs: torques * obs[5] <= 0,
    )
    env, params = gymnax.make("Acrobot-v1")
    return env, params, good, bad
