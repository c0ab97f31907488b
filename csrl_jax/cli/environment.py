"""An experiment's `[env]` table."""

import dataclasses
import importlib.util
from collections.abc import Callable, Mapping
from typing import Any

import gymnax
import jax.numpy as jnp
import numpy as np

import envs_jax
from csrl_jax.base.errors import InputError, check_choice
from csrl_jax.cli import catalog, values
from csrl_jax.cli.references import References, is_reference
from csrl_jax.loop.adapters import is_foreign

_KEYS = {"name": str, "options": dict, "params": dict}


def make(table: Mapping[str, Any], references: References) -> tuple[object, object]:
    """`(env, params)`. Only gymnax has `params`."""
    for key, value in table.items():
        check_choice("key in [env]", key, _KEYS)
        values.checked(f"env.{key}", value, _KEYS[key])
    if "name" not in table:
        raise InputError('[env] needs a name, such as name = "CartPole-v1". `csrl list` shows them.')
    name, options = table["name"], table.get("options", {})
    made = _source(name, references)
    if callable(made):
        made = values.build("env.options", options, made, references, f"Making {name}")
    elif options:
        raise InputError(f"{name} is already made, so it takes no [env.options].")
    env, params = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if is_foreign(env):
        if "params" in table:
            raise InputError(f"{name} takes no [env.params]. Settings for making it go in [env.options].")
        return env, params
    if not hasattr(env, "default_params"):
        raise InputError(
            f"{name} must give a gymnax environment, (env, params), or an environment of Jumanji or pgx, "
            f"not a {type(env).__name__}."
        )
    return env, _replace(
        "env.params", env.default_params if params is None else params, table.get("params", {})
    )


def _source(name: str, references: References) -> object:
    """An environment, or a function or class that makes one."""
    if is_reference(name):
        return references.find("env.name", name)
    library, _, own = name.partition("/")
    if library in catalog.LIBRARIES:
        return _from_library(library, own)
    check_choice("environment", name, catalog.environments())
    return envs_jax.factory(name) if name in envs_jax.registered_envs else type(gymnax.make(name)[0])


def _from_library(library: str, name: str) -> Callable[..., object]:
    if importlib.util.find_spec(library) is None:
        raise InputError(f'{library}/{name} needs an extra: pip install "csrl-jax[{library}]".')
    module = importlib.import_module(library)
    if library == "pgx":
        check_choice("environment of pgx", name, module.available_envs())
        return lambda: module.make(name)
    check_choice("environment of Jumanji", name, sorted(module.registered_environments()))

    def make(**options: object) -> object:
        if name.startswith("Sokoban") and not options.get("generator"):
            raise InputError(f'{name} would download its levels. Give options.generator = "file.py:name".')
        return module.make(name, **options)

    return make


def _replace(where: str, params: Any, table: Mapping[str, Any]) -> Any:
    """`params` with the table's values. Their present values, more than their hints, give the types."""
    if not table:
        return params
    hints, changes = values.parameters(type(params)), {}
    for key, value in table.items():
        check_choice(f"key in [{where}]", key, hints)
        present, place = getattr(params, key), f"{where}.{key}"
        if dataclasses.is_dataclass(present) or hasattr(present, "_replace"):
            changes[key] = _replace(place, present, values.checked(place, value, dict))
        elif hasattr(present, "dtype"):
            hint: Any = {"b": bool, "i": int, "u": int}.get(present.dtype.kind, float)
            for size in reversed(np.shape(present)):
                hint = tuple.__class_getitem__((hint,) * size)
            changes[key] = jnp.asarray(values.checked(place, value, hint), present.dtype)
        else:
            by_value = isinstance(present, int | float | str) and hints[key] is not float
            changes[key] = values.checked(place, value, type(present) if by_value else hints[key])
    return (
        params._replace(**changes) if hasattr(params, "_replace") else dataclasses.replace(params, **changes)
    )
