"""Bringing a stored agent or cohort of an earlier format to today's. Today's pass through unchanged."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from csrl_jax.base import trees
from csrl_jax.learners.migrations import Arrays
from csrl_jax.loop import migrations
from csrl_jax.serving.episodes import Transcript, add
from csrl_jax.serving.journal import Journal
from csrl_jax.serving.live import Live

_RENAMED = {
    **dict.fromkeys(("['moving']", "['resting']", "['stepping']", "['learning']"), ""),
    "['pending'].arrival.sight": "['pending'].result.observation",
    "['pending'].arrival": "['pending'].result",
}
_MERGED = (
    "This agent's planner had numbered its states from 0, and so mixed some of them up. Its records are "
    "kept, and its tables start afresh."
)


def _run(arrays: Arrays, meta: Any, live: Live, decided: bool) -> tuple[Arrays, dict[str, Any]]:
    """What both hold. `decided` says that a decision has been made since the last move was shared."""
    for old, new in _RENAMED.items():
        arrays = {name.replace(old, new): array for name, array in arrays.items()}
    arrays = migrations.checkpoint(arrays, live.programs.spec, live.settings, decided)
    arrays = {name.replace(".slots.episodes", ".slots"): array for name, array in arrays.items()}
    count, progress, ceiling = len(arrays["rows"]), meta["progress"], meta.get("ceiling") or {}
    return arrays | {"numbers": np.arange(count)}, meta | {
        "masked": progress["masked"],
        "decisions": progress["steps"] + progress["awaiting"],
        "finished": count,
        "frontier": count,
        "crowd": 1,
        "is_stale": False,
        "ceiling": {name: value for name, value in ceiling.items() if name != "total"},
    }


def _moved(arrays: Arrays, old: str, new: str) -> Arrays:
    return {new + name.removeprefix(old): x for name, x in arrays.items() if name.startswith(old)}


def agent(arrays: Arrays, meta: Any, live: Live, first_state: int) -> tuple[Arrays, Any]:
    """`first_state` is the observation at which today's planner starts its tables."""
    if "progress" not in meta:
        return arrays, meta
    progress = meta["progress"]
    arrays, meta = _run(arrays, meta, live, decided := progress["awaiting"] or meta["pending"])
    if decided:
        allowed, empty = (arrays[f".slots.worlds.seen.{name}"] for name in ("allowed", "empty"))
        choice = [arrays[f".choice.{name}"] for name in ("action", "value", "bootstrap")]
        arrays |= _moved(arrays, ".slots.worlds.seen.obs", "['decision'].row.obs") | {
            "['decision'].row.masks": np.concatenate([allowed & ~empty[..., None], allowed[:, :1]], axis=1),
            "['decision'].choice": np.array(choice, np.float32),
        }
    if meta["pending"]:
        seen = _moved(arrays, "['pending'].result.observation", "['outcome'][0]")
        arrays |= {name: x[None] for name, x in seen.items()} | {
            "['outcome'][1]": arrays["['pending'].result.signals"][0],
            "['outcome'][2]": arrays["['pending'].mask"],
            "['outcome'][3]": np.full(3, np.nan, np.float32),
        }
    if meta.get("first_state", 0) != first_state:
        fresh = trees.to_arrays(live.programs.init(live.settings, np.empty(0)))
        arrays |= {name: x for name, x in fresh.items() if name.startswith((".store", ".learners"))}
        arrays |= {".bandit.deployment.is_new": np.array(True)}
        live.tell(_MERGED)
        meta["warnings"] = [*meta["warnings"], _MERGED]
    return arrays, meta | {"owes_mask": progress["owes_mask"], "logged": progress.get("logged", 0)}


def cohort(arrays: Arrays, meta: Any, live: Live, journal: Journal) -> tuple[Arrays, Any]:
    """A cohort had learned only from its finished episodes, and had counted them as they finished."""
    if "progress" not in meta:
        return arrays, meta
    started, numbers, call = dict[Hashable, Transcript](), list[int](), 0
    for episodes, steps, batch in journal.calls():
        if len(numbers) >= len(arrays["rows"]):
            break
        for episode in add(started, episodes, steps, batch):
            numbers += [episode.number] * (0 in episode.rewards)
            episode.forget()
        call += 1
    if len(numbers) != len(arrays["rows"]):
        return arrays, {"call": math.inf}
    arrays = arrays | {"['stepping'].steps": np.array(meta["progress"]["steps"]).astype(np.int32)}
    arrays, meta = _run(arrays, meta, live, True)
    still_open = [each.number for each in started.values() if not each.is_complete]
    form = live.programs.episodes
    rows = form.pack(journal.drawn(still_open)) if still_open else np.empty((0, form.width), np.uint32)
    arrays |= {f".slots{name}": x for name, x in trees.to_arrays(form.unpack(rows)).items()}
    decisions = sum(len(each.actions) for each in started.values())
    more = {
        "call": call,
        "decisions": decisions,
        "crowd": len(still_open),
        "frontier": max(numbers, default=-1) + 1,
    }
    return arrays | {"numbers": np.array(numbers, np.int64)}, meta | more
