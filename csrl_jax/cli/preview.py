"""Checking an experiment without compiling or training."""

from typing import Any

import jax
import jax.numpy as jnp

from csrl_jax.base import trees
from csrl_jax.base.user_code import explained
from csrl_jax.runner.sweep import check_request


def preview(arguments: dict[str, Any]) -> dict[str, Any]:
    """The configuration that `sweep(**arguments)` would run, as JSON data, once it has passed its checks."""
    request = check_request(**arguments)
    problem, rules = request.problem, request.rules
    shown_elsewhere = (
        "env_params",
        "rules",
        "learner",
        "selector",
        "elimination",
        "episodes",
        "steps",
        "parallel",
    )
    given = {key: value for key, value in arguments.items() if key not in shown_elsewhere}
    problem.shapes(rules)

    def first_step() -> None:
        key = jax.random.key(0)
        start = problem.reset(key)
        outcome = problem.step(key, start.state, jnp.int32(0))
        problem.shaped(outcome.reward)
        with explained("A rule"):
            for view in (start, outcome.view):
                rules.written(view, problem.num_actions)

    jax.eval_shape(first_step)
    return trees.describe(
        {
            **given,
            "out": str(given["out"]),
            "runs": request.size,
            "env": request.identity()["env"],
            "restrictions": rules.names,
            "hard": rules.hard is not None,
            "order": "inferred" if rules.order is None else sorted(rules.order),
            "methods": request.methods,
        }
    )
