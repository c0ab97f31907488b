"""An experiment with several `[tasks]`: a sweep for each, and how to aggregate them."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from csrl_jax.base.errors import InputError, check_choice, check_count
from csrl_jax.cli import document, values
from csrl_jax.cli.experiment import sweep_arguments
from csrl_jax.results import across, axes
from csrl_jax.results.collect import label

_OPTIONS = {"measure": str, "last": int, "by": str}
_WHOLE_FILE = {"tasks", "aggregate", "out"}


class Suite(NamedTuple):
    """The arguments of `sweep` for each of the `tasks`, and the `options` of `aggregate`."""

    tasks: dict[str, dict[str, Any]]
    options: dict[str, Any]


@contextlib.contextmanager
def about(task: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"In [tasks.{task}]: {error}") from error


def read(given: Mapping[str, Any], path: Path, out: Path) -> Suite:
    """Each task's table is laid over the rest of the file at `path`. Its results go to a folder in `out`."""
    tables = values.checked("tasks", given["tasks"], dict)
    _check_folders(list(tables), out)
    tables = {name: values.checked(f"tasks.{name}", table, dict) for name, table in tables.items()}
    shared = {key: value for key, value in given.items() if key not in {*_WHOLE_FILE, "name"}}
    for key in _replaced(shared, list(tables.values())):
        raise InputError(f"`{key}` would have no effect: every task has its own. Remove it.")
    title = values.checked("name", given["name"], str) + ": " if "name" in given else ""
    tasks, reference = {}, {}
    for name, table in tables.items():
        with about(name):
            for key in sorted(table.keys() & _WHOLE_FILE):
                raise InputError(f"`{key}` is for the whole file, and not for one task.")
            own = document.layered({"name": title + name}, shared, table)
            if "reference" in own:
                reference[name] = values.checked("reference", own.pop("reference"), across.Reference)
            tasks[name] = sweep_arguments(own, path) | {"out": out / name}
    options = values.table("aggregate", given.get("aggregate", {}), _OPTIONS)
    options["reference"] = across.as_scales(reference, list(tasks)) if reference else None
    _check_aggregate(tasks, options)
    return Suite(tasks, options)


def _check_folders(names: list[str], out: Path) -> None:
    if not names:
        raise InputError("[tasks] is empty. Give each task a table, such as [tasks.maze].")
    for name in names:
        if not re.fullmatch(r"[\w-]{1,60}", name):
            raise InputError(
                f"A task's name is its folder's: up to 60 letters, digits, _ or -, not {name!r}."
            )
        if [other.casefold() for other in names].count(name.casefold()) > 1:
            raise InputError(f"Two tasks are named {name!r} but for case, so they could share a folder.")
    if (out / "run.npz").exists():
        raise InputError(f"{out} holds a single task's run. Move it into a folder there, or give --out.")


def _replaced(shared: Mapping[str, Any], tables: list[Any]) -> Iterator[str]:
    """The keys of `shared` that every table sets anew."""
    for key, value in shared.items():
        if all(isinstance(table, dict) and key in table for table in tables):
            inner = _replaced(value, [table[key] for table in tables]) if isinstance(value, dict) else [""]
            yield from (f"{key}.{rest}".rstrip(".") for rest in inner)


def _check_aggregate(tasks: Mapping[str, Mapping[str, Any]], options: Mapping[str, Any]) -> None:
    """What can be known before training."""
    check_choice("aggregate.measure", options.get("measure", "final"), across.MEASURES)
    check_choice("aggregate.by", options.get("by", axes.STEPS), axes.AXES)
    check_count("aggregate.last", options.get("last", 1))
    if options.get("measure") == "evaluation" and not all(task.get("evaluate") for task in tasks.values()):
        raise InputError("The measure 'evaluation' needs `evaluate` in every task.")
    across.shared_methods({name: _entries(task) for name, task in tasks.items()})


def _entries(task: Mapping[str, Any]) -> list[str]:
    """Each method at each grid point."""
    titles = list(task["methods"])
    for key, options in task["grid"].items():
        titles = [f"{title}, {key} = {label(option)}" for title in titles for option in options]
    return titles
