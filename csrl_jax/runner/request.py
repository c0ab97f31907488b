"""A sweep's arguments, checked before anything is compiled."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from csrl_jax.base import scaling, trees
from csrl_jax.base.errors import InputError, check_count, check_range
from csrl_jax.base.inputs import as_path
from csrl_jax.loop.effects import Effects
from csrl_jax.loop.methods import Method, Run, grid_axes, make_runs, resolve, seed_numbers
from csrl_jax.loop.problem import Problem
from csrl_jax.rules.sets import Restrictions, as_restrictions
from csrl_jax.runner.plan import results_bytes

_ADDRESS = re.compile(r"([\w.-]+|\[[\da-fA-F:]+\]):(?P<port>\d{1,5})")


@dataclass(frozen=True)
class Request:
    """What to run, with every default filled in."""

    problem: Problem
    rules: Restrictions
    methods: dict[str, Method]
    grid: dict[str, list[Any]]
    seeds: Sequence[int]
    return_range: tuple[float, float] | None

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Request":
        """From all of `sweep`'s arguments by name. Raises `InputError` for a bad one."""
        given = SimpleNamespace(**arguments)
        env, rules = given.env, as_restrictions(given.rules)
        if not hasattr(env, "default_params"):
            raise InputError(
                f"`env` must be a gymnax environment, not {type(env).__name__}. For others, use Agent."
            )
        check_count("evaluate", given.evaluate, 0)
        _check_address(given.cluster)
        if given.batch is not None:
            check_count("batch", given.batch)
        if given.return_range is not None:
            check_range("return_range", given.return_range)
        params = env.default_params if given.env_params is None else given.env_params
        scale = scaling.as_function(given.scale_observation)
        shared = Method(
            None, True, given.learner, given.selector, given.elimination, given.episodes, given.budget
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
            methods=methods,
            grid=grid,
            seeds=seed_numbers(given.seeds),
            return_range=given.return_range,
        )
        for method in request.methods.values():
            check_count("episodes", method.episodes)
        results_bytes(request.size, max(request.episodes.values()), 0)
        for run in replace(request, seeds=request.seeds[:1]).runs():
            run.settings.learner.check_task(env, params, run.episodes)
        return request

    @property
    def episodes(self) -> dict[str, int]:
        return {name: int(method.episodes or 0) for name, method in self.methods.items()}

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
                    "layers": _layers(env),
                },
                "one_hot": self.problem.one_hot,
                "restrictions": self.rules.names,
                "declared_order": self.rules.order and sorted(self.rules.order),
                "return_range": self.return_range,
                "policy_value": self.problem.policy_value is not None,
                "method_names": list(self.methods),
                "methods": {name: replace(method, episodes=None) for name, method in self.methods.items()},
                "grid": list(self.grid.items()),
                "unused": Effects(self.methods, self.rules, self.grid).unused_paths(),
            }
        )


def _layers(env: Any) -> dict[str, Any]:
    """An environment's class and plain attributes, and those of the one that it wraps."""
    plain = {k: v for k, v in vars(env).items() if isinstance(v, str | int | float) and not k.startswith("_")}
    inner = vars(env).get("_env")
    return {"type": type(env).__name__, **plain, "wraps": None if inner is None else _layers(inner)}


def _check_address(cluster: Any) -> None:
    address = isinstance(cluster, str) and _ADDRESS.fullmatch(cluster)
    if cluster not in (None, "auto") and (not address or not 0 < int(address["port"]) < 2**16):
        raise InputError(f'`cluster` must be "auto" or the "host:port" of a Ray head, not {cluster!r}.')
