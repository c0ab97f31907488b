"""Gymnax environments in pure JAX, usable without `csrl_jax`."""

import importlib
from typing import Any

from gymnax.environments.environment import Environment, EnvParams

__all__ = ["make"]

_MODULES = {
    "Education-v0": "education",
    "HIV-v0": "hiv",
    "LunarLander-v0": "lander",
    "Recommender-v0": "recommender",
}


def make(name: str, **options: Any) -> tuple[Environment, EnvParams]:
    """Return `(env, params)` for the named environment. `HIV-v0` takes the option `group`."""
    if name not in _MODULES:
        raise ValueError(f"Unknown environment {name!r}. Choose from: {', '.join(_MODULES)}.")
    return importlib.import_module(f"envs_jax.{_MODULES[name]}").make(**options)
