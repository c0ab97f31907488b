"""Bringing a stored run of an earlier format to today's. Today's passes through unchanged."""

import json
from typing import Any

import numpy as np

from csrl_jax.base import trees
from csrl_jax.learners.migrations import Arrays, upgrade
from csrl_jax.loop.state import NEVER, Record, Settings, State

_MOVED = {
    ".bandit.calm": ".bandit.streak",
    **dict.fromkeys((".bandit.worth", ".bandit.value"), ".slots.value"),
    **dict.fromkeys((".bandit.appraised", ".bandit.valued_plan"), ".slots.valued_plan"),
}
_INTO_SLOT = {
    ".world.episode.reward": ".episodes.shaped.total",
    ".world.episode.excess": ".episodes.shaped.excess",
    ".world.episode": ".episodes",
    ".world.raw_return": ".episodes.raw.total",
    ".world.excess": ".episodes.raw.excess",
    ".world.fallbacks": ".episodes.fallbacks",
    **{f".world.{name}": f".worlds.seen.{name}" for name in ("obs", "allowed", "empty")},
    ".world": ".worlds",
    ".bandit.selector.offer": ".episodes.draw.offer",
}
"""What a run kept of its one episode. The first entry that starts a name applies."""
_LATER_SETTINGS: dict[str, dict[str, Any]] = {
    "DoubleDQN": {"n_step": 1, "moments": "float32", "optimizer": None},
    "UCRL": {"least_growth": 1.0},
    "Rainbow": {"moments": "float32", "optimizer": None},
}


def _format_2(arrays: Arrays) -> Arrays:
    """Format 1 had no rounding errors of sums, no observation to restart from, and no stages."""
    restart = {f".world.restart{name[10:]}": x for name, x in arrays.items() if name.startswith(".world.obs")}
    zeros = {f".world{part}.excess": np.zeros((), np.float32) for part in ("", ".episode")}
    return restart | zeros | {".retired": np.full(arrays[".bandit.active"].shape, NEVER)} | arrays


def checkpoint(arrays: Arrays, like: State, settings: Settings, decided: bool = False) -> Arrays:
    """Until format 2, a run had one episode. `decided` says that it has acted since its last transition."""
    if ".bandit.chosen" not in arrays:
        return arrays
    arrays = upgrade({_MOVED.get(name, name): x for name, x in _format_2(arrays).items()}, like)
    uses, chosen, made = arrays[".bandit.tally.uses"], arrays[".bandit.chosen"], ".bandit.deployment"
    slot = {
        ".episodes.number": uses.sum(dtype=np.int32),
        ".episodes.draw.arm": arrays.get(".bandit.selector.arm", chosen),
        ".episodes.deployment": arrays.get(f"{made}.number", np.int32(0)),
        ".episodes.latest": np.int32(0),
    }
    for name, x in arrays.items():
        if old := next(filter(name.startswith, _INTO_SLOT), None):
            slot[_INTO_SLOT[old] + name.removeprefix(old)] = x
    steps, period = int(arrays[".steps"]), settings.learner.traits.train_every
    is_new = arrays.get(f"{made}.start") == uses.sum() and not (slot[".episodes.steps"] or decided)
    rows = arrays["rows"] if len(arrays["rows"]) else np.empty((0, Record.width(len(uses), settings) - 2))
    clocks = np.divmod(np.cumsum(rows[:, Record._fields.index("length")], dtype=np.int64), 2**16)
    return (
        arrays
        | {f".slots{name}": np.asarray(x)[None] for name, x in slot.items()}
        | {
            "rows": np.insert(rows.astype(np.float32), Record._fields.index("clock_high"), clocks, axis=1),
            ".next_burst": np.array(-(-(steps + decided) // period) * period).astype(np.int32),
            ".bandit.tally.open": (np.arange(len(uses)) == chosen).astype(np.int32),
            f"{made}.is_new": np.array(is_new),
        }
    )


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
    known = {"probability_range": None} if described.get("type") == "Method" else known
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
