"""An experiment's tables as the arguments of `sweep`."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from csrl_jax.base.errors import InputError, check_choice
from csrl_jax.base.inputs import as_path
from csrl_jax.cli import catalog, environment, values
from csrl_jax.cli.references import References, is_reference
from csrl_jax.deployment import Budget
from csrl_jax.learners.auto.learner import AutoDQN
from csrl_jax.loop.effects import Effects
from csrl_jax.loop.methods import (
    BUILT_IN,
    ENV_PREFIX,
    NOW_AUTO,
    Method,
    complete,
    defaults,
    grid_axes,
    override,
    usual_names,
)
from csrl_jax.rules.sets import Restrictions, restrictions
from csrl_jax.tasks.task import Preset

_SETTINGS = ("learner", "selector", "elimination")
_PARTS = (*_SETTINGS, "budget")
_LENGTH = dict.fromkeys(("episodes", "steps", "parallel"), int)
_PLAIN: dict[str, object] = {
    "name": str,
    **_LENGTH,
    "seeds": int | tuple[int, ...],
    "evaluate": int,
    "gamma": float,
    "batch": int,
    "cluster": str,
    **dict.fromkeys(("return_range", "probability_range"), tuple[float, float]),
}
_MOVE = "Put it above the file's first [table]."
_BOUND = float | tuple[float, ...]
_KEYS: dict[str, object] = {
    **_PLAIN,
    **dict.fromkeys(("out", "task", "preset", "hard", "shape_reward", "policy_value"), str),
    **dict.fromkeys(("env", "grid", "tasks", *_PARTS), dict),
    "rules": dict | str,
    "order": tuple[tuple[str, str], ...],
    "scale_observation": str | tuple[_BOUND, _BOUND],
    "methods": tuple[str, ...] | dict,
}
_METHOD_KEYS: dict[str, object] = {
    "only": str | tuple[str, ...],
    "eliminate": bool,
    **_LENGTH,
    **dict.fromkeys(_PARTS, dict),
}


def sweep_arguments(document: Mapping[str, object], path: Path) -> dict[str, Any]:
    """The arguments that the file at `path`, read as `document`, asks for."""
    given, references = values.table("", document, _KEYS), References(path.parent)
    problem = _task(given) if "task" in given else _own_problem(given, references)
    if "steps" in given:  # it takes the place of a task's length
        problem.pop("episodes", None)
    arguments = {
        "name": path.stem,
        "seeds": 5,
        **problem,
        **{key: given[key] for key in _PLAIN if key in given},
    }
    if "episodes" not in arguments and "steps" not in arguments:
        raise InputError(
            "Say how long to train, such as episodes = 300 or steps = 50000, above the file's first [table]."
        )
    arguments["out"] = out_of(given, path)
    for key in ("scale_observation", "shape_reward", "policy_value"):
        if key in given:
            arguments[key] = (
                references.function(key, given[key]) if isinstance(given[key], str) else given[key]
            )
    arguments["rules"] = arguments.get("rules") or restrictions()
    methods = arguments["methods"] = _methods(given, arguments, references)
    gamma = arguments.get("gamma")
    if gamma is not None and not any(
        x.auto and isinstance(x.learner, AutoDQN) and x.learner.gamma == gamma for x in methods.values()
    ):
        raise InputError(
            "`gamma` is the discount of the method 'auto'. Any other learner has it under [learner]."
        )
    hint = NOW_AUTO * (list(methods) == ["auto"] and "methods" not in given)
    arguments["grid"] = {
        **(arguments.get("grid") or {}),
        **_grid(given.get("grid", {}), arguments, references, hint),
    }
    return _without_unused(given, arguments)


def out_of(document: Mapping[str, object], path: Path) -> Path:
    """Where the experiment in the file at `path` keeps its results."""
    if "out" not in document:
        return Path("results") / path.stem
    return path.parent / as_path(values.checked("out", document["out"], str))


def _without_unused(given: Mapping[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Leave out what a method has no use for, unless the file asks for it in vain: `sweep` refuses that."""
    methods = complete(arguments["methods"], Method())
    effects = Effects(methods, arguments["rules"], arguments["grid"])

    def is_in(tables: Mapping[str, Any], key: str) -> bool:
        part, _, setting = key.partition(".")
        return part in tables and (not setting or setting in tables[part])

    def pruned(name: str) -> Method:
        method, own = methods[name], given.get("methods", {}).get(name, {})
        for key in sorted(effects.unused(name).keys() - {"return_range"}, reverse=True):
            if not is_in(own, key) and not (is_in(given, key) and effects.why_unused(key)):
                part, _, setting = key.partition(".")
                usual = setting and {key: getattr(type(getattr(method, part)), setting)}
                without: Any = {part: None}
                method = override(method, usual) if usual else dataclasses.replace(method, **without)
        return method

    spare = {"gamma", *_SETTINGS, *(given.keys() & _PARTS)}
    if "return_range" not in given and effects.why_unused("return_range"):
        spare.add("return_range")
    kept = {key: value for key, value in arguments.items() if key not in spare}
    return kept | {"methods": {name: pruned(name) for name in methods}}


def _task(given: Mapping[str, Any]) -> dict[str, Any]:
    for key in ("env", "rules", "hard", "order"):
        if key in given:
            raise InputError(f"A task brings its own environment and rules. Remove `task` or `{key}`.")
    tasks, preset = catalog.tasks(), given.get("preset", Preset.QUICK)
    check_choice("task", given["task"], tasks)
    check_choice("preset", preset, map(str, Preset))
    task = tasks[given["task"]](Preset(preset))
    return {"name": task.name, "estimate": preset == Preset.PAPER, **task.arguments}


def _own_problem(given: Mapping[str, Any], references: References) -> dict[str, Any]:
    if "preset" in given:
        raise InputError("`preset` sets the size of a built-in task, but no `task` is given.")
    if "env" not in given:
        raise InputError('Name an environment, as in env = "CartPole-v1", or a task. `csrl list` shows both.')
    env, params = environment.make(given["env"], references)
    return {"env": env, "env_params": params, "rules": _rules(given, references)}


def _rules(given: Mapping[str, Any], references: References) -> Restrictions:
    table = given.get("rules", {})
    if isinstance(table, str):
        found = references.find("rules", table)
        if not isinstance(found, Restrictions):
            raise InputError(
                f"{table} must come from csrl_jax.restrictions(...). List single rules in [rules]."
            )
        if "hard" in given or "order" in given:
            raise InputError(f"Give `hard` and `order` to csrl_jax.restrictions(...) in {table}.")
        return found
    for name, value in table.items():
        if name == "hard" or (name in _KEYS and not is_reference(value)):
            raise InputError(f"`{name}` under [rules] would be an ordinary rule. {_MOVE}")
    return restrictions(
        {name: references.function(f"rules.{name}", reference) for name, reference in table.items()},
        hard=references.function("hard", given["hard"]) if "hard" in given else None,
        order=given.get("order"),
    )


def _part(where: str, base: Any, table: Mapping[str, object], references: References) -> Any:
    """`base` with the table's settings. Another `type` starts from that type's defaults."""
    part, kind, settings = where.rpartition(".")[2], type(base), dict(table)
    typed = part != "elimination"
    if typed and "type" in settings:
        name = values.checked(f"{where}.type", settings.pop("type"), str)
        if not is_reference(name):
            check_choice(part, name, catalog.parts(part))
        kind = references.find(f"{where}.type", name) if is_reference(name) else catalog.parts(part)[name]
        if not catalog.is_part(part, kind):
            raise InputError(f"{where}.type: {name} is not a class with the methods of a {part}.")
    for key in settings:
        if key in _KEYS and key not in values.parameters(kind):
            raise InputError(f"`{key}` is not a key of [{where}]. {_MOVE}")
        check_choice(f"key in [{where}]", key, [*(["type"] if typed else []), *values.parameters(kind)])
    if kind is type(base):
        return dataclasses.replace(base, **values.arguments(where, settings, kind, references))
    return values.build(where, settings, kind, references)


def _budget(where: str, table: Mapping[str, object], episodes: int | None, references: References) -> Budget:
    """Unless the table says otherwise, deployments are spread over the run's `episodes`."""
    if episodes is None and "episodes" not in table:
        raise InputError(f"With `steps` alone, [{where}] needs `episodes`, to spread its deployments over.")
    return values.build(where, {"episodes": episodes, **table}, Budget, references)


def _default(part: str, method: Method, arguments: Mapping[str, Any]) -> Any:
    """A task's part, or else the usual one. `auto` takes from a task only its planner or its discount."""
    learner = arguments.get("learner")
    if not method.auto or (part == "learner" and learner and learner.traits.plans):
        return arguments.get(part) or getattr(defaults(), part)
    return getattr(defaults(True, arguments.get("gamma", getattr(learner, "gamma", None))), part)


def _methods(
    given: Mapping[str, Any], arguments: Mapping[str, Any], references: References
) -> dict[str, Method]:
    named = any(part in given or part in arguments for part in _SETTINGS)
    usual = arguments.get("methods") or usual_names(named, arguments["rules"])
    known = BUILT_IN | (dict(usual) if isinstance(usual, Mapping) else {})
    methods, reached = {}, set()
    for name, table in given.get("methods", {name: {} for name in usual}).items():
        where = f"methods.{name}"
        changes = values.table(where, table, _METHOD_KEYS)
        if not changes:
            check_choice("method", name, known)
        method = known.get(name, Method())
        if "episodes" in given or "steps" in given:
            changes.setdefault("episodes", None)
        for part in _SETTINGS:
            # What the file says for all methods also reaches a task's method that has its own part.
            own = getattr(method, part) or _default(part, method, arguments)
            shared = _part(part, own, given.get(part, {}), references)
            table = changes.get(part, {})
            changes[part] = _part(f"{where}.{part}", shared, table, references)
            if type(changes[part]) is type(shared):
                reached |= {(part, key) for key in given.get(part, {}) if key == "type" or key not in table}
        if "budget" in given or "budget" in changes:
            episodes = changes.get("episodes", method.episodes) or arguments.get("episodes")
            terms = given.get("budget", {}) | changes.get("budget", {})
            reached |= {("budget", key) for key in terms if key not in changes.get("budget", {})}
            place = f"{where}.budget" if "budget" in changes else "budget"
            changes["budget"] = _budget(place, terms, episodes, references)
        methods[name] = dataclasses.replace(method, **changes)
    if lost := {(part, key) for part in _PARTS for key in given.get(part, {})} - reached:
        raise InputError(
            f"`{'.'.join(min(lost))}` would have no effect: every method has its own. Remove it."
        )
    return methods


def _grid(
    table: Mapping[str, object], arguments: Mapping[str, Any], references: References, advice: str
) -> dict[str, list[object]]:
    grid = {}
    for method in arguments["methods"].values():
        hints = {
            f"{part}.{name}": hint
            for part in _PARTS
            if getattr(method, part) is not None
            for name, hint in values.parameters(type(getattr(method, part))).items()
        }
        for key, options in grid_axes(table).items():
            if key.startswith(ENV_PREFIX):
                grid[key] = options
                continue
            try:
                check_choice("key in [grid]", key, hints)
            except InputError as error:
                raise InputError(f"{error}{advice}") from None
            grid[key] = [
                values.argument(f"Each value of grid.{key}", option, hints[key], references)
                for option in options
            ]
    return grid
