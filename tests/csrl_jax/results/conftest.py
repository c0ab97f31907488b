import json

import numpy as np
import pytest
import xarray as xr

from csrl_jax import Result


def _synthetic(
    returns, chosen=None, *, rules=("U", "a"), grid=None, planner=False, failed=None, step=None, **config
):
    """A result from each method's returns `float[*grid, S, E]`. Methods not in `chosen` have only `U`.

    `failed` maps the place of a run to the episodes that it played. `step: int[M, *grid, S, E]` is when
    episodes were counted, and those past the `steps` of `config` are left out.
    """
    grid, chosen = grid or {}, chosen or {}
    lengths = {method: np.shape(values)[-1] for method, values in returns.items()}
    runs, longest = (len(returns), *np.shape(next(iter(returns.values())))[:-1]), max(lengths.values())
    values, picks = np.full((*runs, longest), np.nan, np.float32), np.full((*runs, longest), -1, np.int16)
    for m, (method, length) in enumerate(lengths.items()):
        values[m, ..., :length], picks[m, ..., :length] = returns[method], chosen.get(method, 0)
    failure = np.full(runs, "", object)
    for place, played in (failed or {}).items():
        values[place][..., played:], picks[place][..., played:], failure[place] = np.nan, -1, "diverged"
    step = np.arange(1, longest + 1) if step is None else np.asarray(step)
    late = np.broadcast_to(step > max(config.get("steps", {0: np.inf}).values()), picks.shape)
    values[late], picks[late] = np.nan, -1
    run = ("method_name", *grid, "seed")
    member = [[method in chosen or rule == "U" for rule in rules] for method in returns]
    variables = {
        "episode_return": ((*run, "episode"), values),
        "delta": ((*run, "episode"), values * 0),
        "chosen": ((*run, "episode"), picks),
        "step": ((*run, "episode"), step * (picks >= 0)),
        "dropped_at": ((*run, "restriction"), np.zeros((*runs, len(rules)), np.int32)),
        "member": (("method_name", "restriction"), member),
        "best": (run, np.zeros(runs, np.int16)),
        "failure": (run, failure),
    }
    if not planner:
        for name, factor in (("loss", 1), ("q", 10)):
            curves = factor * (1 + np.arange(len(rules), dtype=np.float32)) + 0 * values[..., None]
            variables[name] = ((*run, "episode", "restriction"), curves)
    coords = {"method_name": list(returns), **grid, "seed": range(runs[-1]), "restriction": list(rules)}
    elimination = {"threshold": 0.05, "patience": 2, "margin": 0.0}
    usual = {
        "name": "Synthetic",
        "env": {"name": "None-v0"},
        "restrictions": rules,
        "order": [],
        "return_range": None,
        "methods": {method: {"elimination": elimination} for method in returns},
        "grid": list(grid.items()),
        "episodes": lengths,
        "seeds": list(range(runs[-1])),
        "evaluate": 0,
        "warnings": [],
        "versions": {"csrl-jax": "0"},
        "backend": "cpu",
    }
    coords["episode"] = np.arange(1, longest + 1)
    return Result(xr.Dataset(variables, coords, {"config": json.dumps(usual | config)}))


@pytest.fixture(scope="session")
def synthetic():
    return _synthetic
