"""The workloads: who runs, with what, on which cores. Every measurement has a process of its own."""

import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from scripts.benchmarks import apart, cohort, logs, matched, minatar, rehearsal, sweeps, work
from scripts.benchmarks.apart import Job
from scripts.benchmarks.figures import Figures
from scripts.benchmarks.h100 import workload as h100
from scripts.benchmarks.peers import environments

SECONDS = 4.0
"""How long a steady rate is timed for."""
LEARNING_SEEDS = dict.fromkeys(("ours", "rejax", "flashbax"), matched.SEEDS) | {"sb3": 4, "sbx": 4}
"""The slowest peers train fewer seeds. Seeds run in turn, so the rate does not depend on how many."""
SCALING_BASE = {"seeds": 2, "episodes": 100, "restrictions": 2}

_XLA_FLAGS = {"rejax": "", "flashbax": "--xla_cpu_use_thunk_runtime=false"}
"""jax 0.6's older CPU runtime runs the flashbax loop twice as fast, and rejax no faster."""
_IN_TURN, _VMAP_PER_CORE, _ONE_VMAP = "in turn", "vmap per core", "one vmap"


@functools.cache
def _limits(cores: int) -> dict[str, float]:
    """The limits of this many cores, all measured at once."""
    results = apart.run([Job("limits:core", {}, [core]) for core in apart.cores()[:cores]])
    return {name: sum(result[name] for result in results) for name in ("gflops", "gigabytes")}


def _add_ours(figures: Figures, name: str, result: dict[str, Any], cores: int) -> work.Sizes:
    """Add a result from `training`, with its share of the cores' limits."""
    sizes = work.Sizes(*result["sizes"])
    rates = {"updates": result["updates_per_second"], "steps": result["steps_per_second"]}
    figures.add(name, _together([result]) | work.shares(sizes, **rates, runs=1, **_limits(cores)))
    return sizes


def _ours(figures: Figures, name: str, function: str, **arguments: Any) -> work.Sizes:
    """Measure with a function of `training`, on all cores."""
    cores = apart.cores()
    return _add_ours(figures, name, apart.run_one(f"training:{function}", arguments, cores), len(cores))


def _together(results: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The figures of processes that ran side by side: rates and memory add up, and compilation overlaps."""
    figures = {name: sum(x[name] for x in results) for name in ("updates_per_second", "steps_per_second")}
    figures["compile_seconds"] = max(x["compile_seconds"] for x in results)
    figures["peak_memory_mib"] = sum(x["peak_memory_mib"] for x in results)
    if returns := [value for x in results for value in x.get("returns", ())]:
        figures["return"] = statistics.fmean(returns)
        figures["return_standard_error"] = statistics.stdev(returns) / len(returns) ** 0.5
        figures["return_seeds"] = len(returns)
    return figures


def _per_core(seeds: int) -> dict[int, list[int]]:
    """Seeds dealt out to the cores, with at least one for each."""
    cores = apart.cores()
    return {core: list(range(i, max(seeds, len(cores)), len(cores))) for i, core in enumerate(cores)}


def _jax_peer(peer: str, settings: str, layout: str, *, learn: bool = False) -> dict[str, Any]:
    places: list[tuple[list[int], Any]]
    if learn:
        places = [([core], seeds) for core, seeds in _per_core(LEARNING_SEEDS[peer]).items()]
    elif layout == _ONE_VMAP:
        places = [(apart.cores(), list(range(matched.SEEDS)))]
    else:
        dealt = _per_core(matched.SEEDS).items()
        places = [([core], seeds[0] if layout == _IN_TURN else seeds) for core, seeds in dealt]
    function, length = ("learn", {"steps": matched.STEPS}) if learn else ("pace", {"seconds": SECONDS})
    arguments, python = {"name": f"{peer}_dqn:{settings}", **length}, environments.python("jax")
    jobs = [
        Job(f"peers.jax_runs:{function}", arguments | {"seeds": seeds}, cores, python, _XLA_FLAGS[peer])
        for cores, seeds in places
    ]
    return _together(apart.run(jobs)) | {"layout": layout}


def _best_layout(figures: Figures, peer: str, others: Sequence[str]) -> None:
    """Add the peer's return, and its figures in the fastest of its layouts. The slower ones get rows too."""
    results = []
    with figures.trying(peer):
        results.append(_jax_peer(peer, "with_our_settings", _IN_TURN, learn=True))
        for layout in others:
            with figures.trying(f"{peer} ({layout})"):
                results.append(_jax_peer(peer, "with_our_settings", layout))
        best = max(results, key=lambda result: result["updates_per_second"])
        figures.add(peer, results[0] | best)
        for result in results:
            if result is not best:
                figures.add(f"{peer} ({result['layout']})", result)


def _pytorch(figures: Figures, sizes: work.Sizes) -> None:
    with figures.trying("pytorch"):
        arguments, python = {"shape": sizes, "seconds": SECONDS}, environments.python("torch")
        jobs = [Job("peers.pytorch_loop:pace", arguments, [core], python) for core in apart.cores()]
        figures.add("pytorch", _together(apart.run(jobs)))


def _stable_baselines(figures: Figures, peer: str, library: str) -> None:
    with figures.trying(peer):
        arguments, python = {"library": library, "steps": matched.STEPS}, environments.python("torch")
        jobs = [
            Job("peers.sb3_dqn:learn", arguments | {"seeds": seeds}, [core], python)
            for core, seeds in _per_core(LEARNING_SEEDS[peer]).items()
        ]
        figures.add(peer, _together(apart.run(jobs)))


def _compare(figures: Figures, peers: Sequence[str]) -> None:
    rates = figures.get("updates_per_second", {})
    for peer in peers:
        if "ours" in rates and peer in rates:
            figures.add(peer, {"our_speedup": rates["ours"] / rates[peer]})


def machine(figures: Figures) -> None:
    for name, cores in (("one core", 1), ("all cores", len(apart.cores()))):
        limits = _limits(cores)
        figures.add(name, {"matmul_gflops": limits["gflops"], "gigabytes_per_second": limits["gigabytes"]})


def cartpole(figures: Figures) -> None:
    with figures.trying("ours"):
        seeds = list(range(LEARNING_SEEDS["ours"]))
        _pytorch(figures, _ours(figures, "ours", "learn_cartpole", seeds=seeds, steps=matched.STEPS))
    _best_layout(figures, "rejax", (_VMAP_PER_CORE, _ONE_VMAP))
    _best_layout(figures, "flashbax", ())  # `vmap` makes it slower
    _stable_baselines(figures, "sb3", "stable_baselines3")
    _stable_baselines(figures, "sbx", "sbx")
    with figures.trying("rejax_recommended"):
        layout = figures.get("layout", {}).get("rejax", _IN_TURN)
        figures.add("rejax_recommended", _jax_peer("rejax", "with_its_own_settings", layout))
    _compare(figures, ("rejax", "flashbax", "sb3", "sbx", "pytorch"))


def _quick(task: str, figures: Figures) -> None:
    _pytorch(figures, _ours(figures, "ours", "pace", task=task, seconds=SECONDS))
    _compare(figures, ("pytorch",))


def paper(figures: Figures) -> None:
    for task in ("education", "hiv"):
        with figures.trying(task):
            _ours(figures, task, "pace", task=task, preset="paper", seconds=SECONDS, fill=3000)


def replay(figures: Figures) -> None:
    """Unrestricted Rainbow on the lander, with its prioritized replay full. Each size has one core."""
    sizes, shared = (10**3, 10**6), {"task": "lander", "restricted": False, "seconds": SECONDS}
    jobs = [
        Job("training:pace", shared | {"fill": size, "changes": {"replay_size": size}}, [core])
        for size, core in zip(sizes, itertools.cycle(apart.cores()))
    ]
    for size, result in zip(sizes, apart.run(jobs), strict=True):
        _add_ours(figures, name := f"{size:,} transitions", result, cores=1)
        figures.add(name, {"microseconds_per_step": 1e6 / result["steps_per_second"]})


def scaling(figures: Figures) -> None:
    """Whole sweeps at 1x and 10x each size with an empty cache, and then two with the first one's cache."""
    cores = apart.cores()[:2]

    def run(name: str, on: Sequence[int], cache: Path | None, **changes: int) -> None:
        arguments = SCALING_BASE | changes | {"launched": time.time()}
        figures.add(name, apart.run_one("scaling:sweep", arguments, on, cache=cache))

    with tempfile.TemporaryDirectory() as folder:
        run("base", cores, Path(folder))
        for size, count in SCALING_BASE.items():
            run(name := f"10x {size}", cores, None, **{size: 10 * count})
            for metric in ("seconds", "compile_seconds", "peak_memory_mib"):
                figures.add(name, {f"{metric}_over_base": figures[metric][name] / figures[metric]["base"]})
        run("warm cache", cores, Path(folder))
        run("10x seeds, one core, warm cache", cores[:1], Path(folder), seeds=10 * SCALING_BASE["seeds"])
    gain = figures["seconds"]["10x seeds, one core, warm cache"] / figures["seconds"]["10x seeds"]
    figures.add("10x seeds", {"speedup_over_one_core": gain})


def _on_one_core(module: str, metric: str, figures: Figures) -> None:
    figures[metric] = apart.run_one(f"{module}:measure", {}, apart.cores()[:1])
    figures.add("whole process", {"peak_memory_mib": figures[metric].pop("peak_memory_mib")})


WORKLOADS: dict[str, Callable[[Figures], None]] = {
    "machine": machine,
    "cartpole": cartpole,
    "minatar": minatar.measure,
    "education": functools.partial(_quick, "education"),
    "hiv": functools.partial(_quick, "hiv"),
    "paper": paper,
    "auto": sweeps.heads,
    "scaling": scaling,
    "replay": replay,
    "lander": functools.partial(_on_one_core, "lander", "steps_per_second"),
    "recommender": functools.partial(_on_one_core, "recommender", "episodes_per_second"),
    "lsvi": functools.partial(_on_one_core, "lsvi", "episodes_per_second"),
    "sepsis": sweeps.large_table,
    "logs": logs.measure,
    "cohort": cohort.measure,
    "rehearsal": rehearsal.measure,
    "h100": h100.measure,
}
