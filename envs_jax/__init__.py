"""Gymnax environments in pure JAX, usable without `csrl_jax`."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # importing gymnax takes seconds
    from gymnax.environments.environment import Environment, EnvParams

__all__ = ["factory", "make", "registered_envs"]

_MODULES = {
    "Education-v0": "education",
    "HardLinearMDP-v0": "linear_mdp",
    "HIV-v0": "hiv",
    "ICU-Sepsis-v0": "sepsis",
    "LunarLander-v0": "lander",
    "Messages-v0": "messages",
    "Recommender-v0": "recommender",
}
registered_envs = tuple(_MODULES)


def factory(name: str) -> Callable[..., tuple[Environment, EnvParams]]:
    """Return the function that makes the named environment. Its parameters are the options."""
    if name not in _MODULES:
        raise ValueError(f"Unknown environment {name!r}. Choose from: {', '.join(_MODULES)}.")
    return importlib.import_module(f"envs_jax.{_MODULES[name]}").make


def make(name: str, **options: object) -> tuple[Environment, EnvParams]:
    """Return `(env, params)` for the named environment. `HIV-v0` takes the option `group`."""
    return factory(name)(**options)
