"""Checking an experiment without compiling or training."""

from typing import Any

import jax

from csrl_jax import scaling, trees
from csrl_jax.errors import check_count, check_range
from csrl_jax.problem import Problem
from csrl_jax.runner.methods import Method, grid_axes, make_lanes, resolve, seed_numbers


def preview(arguments: dict[str, Any]) -> dict[str, Any]:
    """The configuration that `sweep(**arguments)` would run, as JSON data, once it has passed its checks."""
    given = dict(arguments)
    env, rules, return_range = given.pop("env"), given.pop("rules"), given.get("return_range")
    params = given.pop("env_params", None) or env.default_params
    defaults = Method(**{key: given.pop(key) for key in ("learner", "selector", "elimination", "episodes")})
    methods, seeds = resolve(given.pop("methods"), defaults), seed_numbers(given["seeds"])
    check_count("evaluate", given.get("evaluate", 0), 0)
    if given.get("batch") is not None:
        check_count("batch", given["batch"])
    if return_range is not None:
        check_range("return_range", return_range)
    lanes = make_lanes(methods, grid_axes(given["grid"]), seeds[:1], rules, return_range)
    for lane in lanes:
        if hasattr(lane.settings.learner, "check_task"):
            lane.settings.learner.check_task(env, params, lane.episodes)

    problem = Problem(env, params, scaling.as_function(given.get("scale_observation")))
    problem.shapes(rules)
    jax.eval_shape(lambda: rules.written(problem.reset(jax.random.key(0)), problem.num_actions))
    return trees.describe(
        {
            **given,
            "out": str(given["out"]),
            "runs": len(lanes) * len(seeds),
            "env": {"name": getattr(env, "name", env), "params": params},
            "restrictions": rules.names,
            "hard": rules.hard is not None,
            "order": "inferred" if rules.order is None else sorted(rules.order),
            "methods": methods,
        }
    )
