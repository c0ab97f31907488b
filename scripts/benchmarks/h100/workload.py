"""The H100 workload: what XLA's GPU compiler makes of the `paper` preset. It needs no GPU and times none."""

import tempfile
from pathlib import Path
from typing import Any

from scripts.benchmarks import apart, matched
from scripts.benchmarks.apart import Job
from scripts.benchmarks.figures import Figures
from scripts.benchmarks.h100 import estimate, plugin, programs
from scripts.benchmarks.peers import environments
from scripts.reproduce_fig2 import TASKS

_SECONDS = 3600
"""Far above any compilation that ends at all, even on a busy machine."""
_DROPPED = "education_11_dropped"
_OURS: dict[str, dict[str, Any]] = {
    "education": {"task": "education"},
    "education_bfloat16": {"task": "education", "moments": "bfloat16"},
    _DROPPED: {"task": "education", "dropped": 11},
    "education_auto": {"task": "education", "auto": True},
    "hiv": {"task": "hiv"},
    "hiv_bfloat16": {"task": "hiv", "moments": "bfloat16"},
    "lander": {"task": "lander"},
    "recommender": {"task": "recommender"},
    "lsvi": {"task": "lsvi"},
}
_PEERS = {
    "rejax": ("rejax", "rejax_dqn:with_our_settings", matched.SEEDS),
    "flashbax": ("jax", "flashbax_dqn:with_our_settings", matched.SEEDS),
    "rejax_breakout": ("rejax", f"rejax_pqn:with_our_settings:{programs.BREAKOUT}", matched.MinAtar.SEEDS),
}
"""Each one's environment, name and seeds."""


def _count(folder: Path, function: str, **arguments: Any) -> dict[str, Any]:
    job = {"folder": str(folder), "function": function, "arguments": arguments}
    result = apart.run_one("h100.plugin:call", job, apart.cores(), seconds=_SECONDS)
    result["compile_memory_mib"] = result.pop("peak_memory_mib")
    return result


def _count_peer(folder: Path, environment: str, name: str, seeds: int) -> dict[str, Any]:
    """The peer is traced in its own environment, and compiled by the same XLA as our programs."""
    with tempfile.TemporaryDirectory() as scratch:
        path = str(Path(scratch) / "loop")
        arguments = {"name": name, "seeds": seeds, "path": path}
        job = Job("h100.peer_export:write", arguments, apart.cores(), environments.python(environment))
        (written,) = apart.run([job])
        exported = {x: written[x] for x in ("types", "kept", "convention")}
        return _count(folder, "peer", path=path, name=name, **exported)


def measure(figures: Figures) -> None:
    folder, counts = plugin.install(), {}
    with figures.trying("cartpole"):
        figures.add("cartpole", _count(folder, "ours", task="cartpole"))
    with figures.trying("breakout"):
        figures.add("breakout", _count(folder, "breakout"))
    for name, peer in _PEERS.items():
        with figures.trying(name):
            figures.add(name, _count_peer(folder, *peer))
    for task in ("csrl", "auto", "recommender"):
        with figures.trying(name := f"{task}_updates_aside"):
            figures.add(name, _count(folder, "side_by_side", task=task))
    for name, arguments in _OURS.items():
        with figures.trying(name):
            counts[name] = _count(folder, "ours", **arguments)
            figures.add(name, counts[name])
    if {"education", _DROPPED} <= counts.keys():
        after, before = (counts[name]["written_mb_per_update"] for name in (_DROPPED, "education"))
        figures.add(_DROPPED, {"written_over_undropped": after / before})
    if TASKS.keys() <= counts.keys():
        for task in TASKS:
            figures.add(task, estimate.task_hours(task, counts[task]))
        totals = {name: sum(figures[name].values()) for name in figures if name.startswith("estimated_hours")}
        figures.add("figure2", totals | {"assumptions": estimate.ASSUMPTIONS})
