"""A sweep's arguments, checked before anything is compiled."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from csrl_jax.base import scaling, trees
from csrl_jax.base.errors import InputError, check_count, check_range
from csrl_jax.base.inputs import as_path
from csrl_jax.deployment import MANUAL_ADVICE
from csrl_jax.loop.adapters import Adapter, adapted, with_legal
from csrl_jax.loop.chances import check_fits
from csrl_jax.loop.effects import PARTS, Effects
from csrl_jax.loop.methods import Method, Run, grid_axes, make_runs, resolve, seed_numbers
from csrl_jax.loop.problem import Problem
from csrl_jax.rules.sets import Restrictions, as_restrictions
from csrl_jax.runner.plan import fewest_episodes, results_bytes

_ADDRESS = re.compile(r"([\w.-]+|\[[\da-fA-F:]+\]):(?P<port>\d{1,5})")


@dataclass(frozen=True)
class Request:
    """What to run, with every default filled in."""

    problem: Problem
    rules: Restrictions
    methods: dict[str, Method]
    grid: dict[str, list[object]]
    seeds: Sequence[int]
    return_range: tuple[float, float] | None

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Request":
        """From all of `sweep`'s arguments by name. Raises `InputError` for a bad one."""
        given = SimpleNamespace(**arguments)
        env, params = adapted(given.env, given.env_params)
        rules = with_legal(as_restrictions(given.rules), env)
        check_count("evaluate", given.evaluate, 0)
        _check_address(given.cluster)
        if given.batch is not None:
            check_count("batch", given.batch)
        if given.return_range is not None:
            check_range("return_range", given.return_range)
        scale = scaling.as_function(given.scale_observation)
        shared = Method(
            **{key: arguments[key] for key in (*PARTS, "episodes", "steps", "parallel", "probability_range")}
        )
        grid = grid_axes(given.grid)
        stored = given.out is not None and (as_path(given.out) / "checkpoints").exists()
        methods = resolve(
            given.methods,
            shared,
            rules,
            gamma=given.gamma,
            return_range=given.return_range,
            grid=grid,
            stored=stored,
        )
        request = cls(
            problem=Problem(env, params, scale, given.shape_reward, given.policy_value),
            rules=rules,
            methods={name: _with_length(method) for name, method in methods.items()},
            grid=grid,
            seeds=seed_numbers(given.seeds),
            return_range=given.return_range,
        )
        results_bytes(request.size, 0, 0)
        runs = replace(request, seeds=request.seeds[:1]).runs()
        results_bytes(request.size, fewest_episodes(request.problem, runs), 0)
        for run in runs:
            if (method := request.methods[run.method]).budget and method.budget.manual:
                raise InputError(MANUAL_ADVICE)
            check_fits(method.probability_range, run.restrictions, request.problem.num_actions)
            _check_task(request.problem.changed(run.env_changes), run)
        return request

    @property
    def limits(self) -> dict[str, dict[str, int | None]]:
        """The `episodes` and the `steps` of each method. None is no limit."""
        return {
            unit: {name: (x := getattr(method, unit)) and int(x) for name, method in self.methods.items()}
            for unit in ("episodes", "steps")
        }

    @property
    def size(self) -> int:
        """The number of runs."""
        return len(self.methods) * math.prod(map(len, self.grid.values())) * len(self.seeds)

    def runs(self) -> list[Run]:
        return make_runs(self.methods, self.grid, self.seeds, self.rules, self.return_range)

    def identity(self) -> dict[str, Any]:
        """What must stay the same for a stored run to go on, as JSON data."""
        env, params = self.problem.env, self.problem.params
        return trees.describe(
            {
                "env": {
                    "name": getattr(env, "name", env),
                    "version": getattr(env, "version", 0),
                    "params": params,
                    "layers": _layers(env.source if isinstance(env, Adapter) else env),
                },
                "restrictions": self.rules.names,
                "declared_order": self.rules.order and sorted(self.rules.order),
                "return_range": self.return_range,
                "policy_value": self.problem.policy_value is not None,
                "method_names": list(self.methods),
                "methods": {name: replace(x, episodes=None, steps=None) for name, x in self.methods.items()},
                "grid": list(self.grid.items()),
                "unused": Effects(self.methods, self.rules, self.grid).unused_paths(),
            }
        )


def _with_length(method: Method) -> Method:
    """Checked, and with its learner's own `parallel` if it has none, as far as its limits allow."""
    if method.episodes is None and method.steps is None:
        raise InputError("Say how long to train, with `episodes`, `steps` or both.")
    if method.parallel is not None:
        check_count("parallel", method.parallel)
    for unit, limit in (("episodes", method.episodes), ("steps", method.steps)):
        if limit is not None:
            check_count(unit, limit)
            if limit < (method.parallel or 1):
                raise InputError(f"{unit} must be at least parallel ({method.parallel:,}), not {limit:,}.")
    usual = method.learner.traits.parallel if method.learner else None
    return replace(
        method, parallel=method.parallel or min(filter(None, (usual, method.episodes, method.steps)))
    )


def _check_task(problem: Problem, run: Run) -> None:
    """The learner must suit as many episodes as the run could play, were each a single step."""
    check = functools.partial(run.settings.learner.check_task, problem.env, problem.params)
    if run.steps is None or run.episodes <= run.steps:
        return check(run.episodes)
    check(1)
    try:
        check(run.steps)
    except InputError as error:
        raise InputError(f"{error} {run.steps:,} steps could be that many. Limit `episodes` too.") from None


def _layers(env: object) -> dict[str, object]:
    """An environment's class and plain attributes, and those of the one that it wraps."""
    plain = {k: v for k, v in vars(env).items() if isinstance(v, str | int | float) and not k.startswith("_")}
    inner = vars(env).get("_env")
    return {"type": type(env).__name__, **plain, "wraps": None if inner is None else _layers(inner)}


def _check_address(cluster: object) -> None:
    address = isinstance(cluster, str) and _ADDRESS.fullmatch(cluster)
    if cluster not in (None, "auto") and (not address or not 0 < int(address["port"]) < 2**16):
        raise InputError(f'`cluster` must be "auto" or the "host:port" of a Ray head, not {cluster!r}.')
