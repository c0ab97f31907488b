import json

import numpy as np
import pytest
import xarray as xr

from csrl_jax import Result


def _synthetic(returns, chosen=None, *, rules=("U", "a"), grid=None, planner=False, **config):
    """A result from each method's returns `float[*grid, S, E]`. Methods not in `chosen` have only `U`."""
    grid, chosen = grid or {}, chosen or {}
    lengths = {method: np.shape(values)[-1] for method, values in returns.items()}
    lanes, longest = (len(returns), *np.shape(next(iter(returns.values())))[:-1]), max(lengths.values())
    values, picks = np.full((*lanes, longest), np.nan, np.float32), np.full((*lanes, longest), -1, np.int16)
    for m, (method, length) in enumerate(lengths.items()):
        values[m, ..., :length], picks[m, ..., :length] = returns[method], chosen.get(method, 0)
    lane = ("method_name", *grid, "seed")
    member = [[method in chosen or rule == "U" for rule in rules] for method in returns]
    variables = {
        "episode_return": ((*lane, "episode"), values),
        "delta": ((*lane, "episode"), values * 0),
        "chosen": ((*lane, "episode"), picks),
        "dropped_at": ((*lane, "restriction"), np.zeros((*lanes, len(rules)), np.int32)),
        "member": (("method_name", "restriction"), member),
        "best": (lane, np.zeros(lanes, np.int16)),
        "failure": (lane, np.full(lanes, "", object)),
    }
    if not planner:
        for name, factor in (("loss", 1), ("q", 10)):
            curves = factor * (1 + np.arange(len(rules), dtype=np.float32)) + 0 * values[..., None]
            variables[name] = ((*lane, "episode", "restriction"), curves)
    coords = {"method_name": list(returns), **grid, "seed": range(lanes[-1]), "restriction": list(rules)}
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
        "seeds": list(range(lanes[-1])),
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
