"""Bringing stored sweeps and agents from format 1 to format 2. A later file passes through unchanged."""

import json
from types import SimpleNamespace
from typing import Any

import numpy as np

from csrl_jax.base import trees
from csrl_jax.learners.migrations import Arrays, upgrade
from csrl_jax.loop.state import NEVER

_RENAMED = {
    ".bandit.calm": ".bandit.streak",
    ".bandit.worth": ".bandit.value",
    ".bandit.appraised": ".bandit.valued_plan",
    "['moving']": "['stepping']",
    "['resting']": "['learning']",
    "['pending'].arrival.sight": "['pending'].result.observation",
    "['pending'].arrival": "['pending'].result",
}
_LATER_SETTINGS: dict[str, dict[str, Any]] = {
    "DoubleDQN": {"n_step": 1, "moments": "float32", "optimizer": None},
    "UCRL": {"least_growth": 1.0},
    "Rainbow": {"moments": "float32", "optimizer": None},
}


def _renamed(arrays: Arrays, world: str) -> Arrays:
    """Under today's names, and with the rounding errors of sums at zero."""
    for old, new in _RENAMED.items():
        arrays = {name.replace(old, new): array for name, array in arrays.items()}
    return {f"{world}{part}.excess": np.zeros((), np.float32) for part in ("", ".episode")} | arrays


def checkpoint(arrays: Arrays) -> Arrays:
    if ".retired" in arrays or ".bandit.active" not in arrays:
        return arrays
    restart = {f".world.restart{name[10:]}": x for name, x in arrays.items() if name.startswith(".world.obs")}
    return _renamed(arrays, ".world") | restart | {".retired": np.full(arrays[".bandit.active"].shape, NEVER)}


def agent(arrays: Arrays, like: Any) -> Arrays:
    """An agent's or a cohort's arrays, which name the learners' parts otherwise than a sweep's do."""
    homes = {".store": "stepping", ".learners": "learning", ".copies": "learning"}
    arrays = _renamed(arrays, "['stepping'].world")
    for part, home in homes.items():
        arrays = {name.replace(f"['{home}']{part}", part): x for name, x in arrays.items()}
    arrays = upgrade(arrays, SimpleNamespace(**like["stepping"]._asdict(), **like["learning"]._asdict()))
    for part, home in homes.items():
        arrays = {f"['{home}']" * name.startswith(part) + name: x for name, x in arrays.items()}
    return arrays


def fingerprint(arrays: Arrays) -> Arrays:
    """A sweep kept the rules' masks apart from the hard mask, and an agent did not."""
    if "['rules'][0]" not in arrays:
        return arrays
    arrays = dict(arrays)
    masks = np.concatenate([arrays.pop("['rules'][0]"), arrays.pop("['rules'][1]")[:, None]], axis=1)
    return arrays | {"['masks']": masks}


def settings(described: Any) -> Any:
    """Stored settings, with the values at which they ran for those that did not exist yet."""
    if not isinstance(described, dict):
        return described
    known = _LATER_SETTINGS.get(str(described.get("type")), {}) if "gamma" in described else {}
    return known | {key: settings(value) for key, value in described.items()}


def differences(stored: Any, given: Any) -> list[str]:
    """Where a stored run's settings differ from the `given` ones, in words, but for those with no effect."""
    given, before = json.loads(json.dumps(given)), list(stored.get("methods", ()))
    if list(given.get("methods", ())) == ["auto"] and before in (["csrl"], ["csrl", "unconstrained"]):
        step = f"methods={json.dumps(before)}" if "grid" in given else 'method="csrl"'
        cause = "it ran the paper's method, and a call that names none now runs 'auto'"
        return [f"{cause}. To go on with it, add {step}"]
    return list(
        trees.differences(settings(stored), given, skip={"unused", "one_hot", *given.get("unused", ())})
    )
