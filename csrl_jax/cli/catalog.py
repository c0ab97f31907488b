"""What an experiment can name. It is discovered, so a new part needs no entry here."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable

import gymnax

import csrl_jax
import envs_jax
from csrl_jax import tasks as task_modules
from csrl_jax.learners.protocol import Learner
from csrl_jax.selection.protocol import Selector
from csrl_jax.selection.randomised import Randomised
from csrl_jax.tasks.task import Preset, Task

LIBRARIES = ("jumanji", "pgx")
"""Their environments are named as `library/name`."""
_PROTOCOLS = {"learner": Learner, "selector": Selector}


def environments() -> list[str]:
    return [*envs_jax.registered_envs, *gymnax.registered_envs]


def is_part(part: str, kind: object) -> bool:
    """Whether `kind` is a class with the methods of a `"learner"` or a `"selector"`."""
    methods = [name for name, _ in inspect.getmembers(_PROTOCOLS[part], inspect.isfunction) if name[0] != "_"]
    if part == "selector" and kind is Randomised:
        return True
    return isinstance(kind, type) and all(hasattr(kind, name) for name in methods)


def parts(part: str) -> dict[str, type]:
    """The learners or the selectors that `csrl_jax` exports."""
    exported = {name: getattr(csrl_jax, name) for name in csrl_jax.__all__}
    return {name: kind for name, kind in exported.items() if is_part(part, kind)}


def tasks() -> dict[str, Callable[[Preset], Task]]:
    """The function `task` of each module of `csrl_jax.tasks` that has one."""
    names = (module.name for module in pkgutil.iter_modules(task_modules.__path__))
    modules = {name: importlib.import_module(f"{task_modules.__name__}.{name}") for name in names}
    return {name: module.task for name, module in modules.items() if hasattr(module, "task")}
