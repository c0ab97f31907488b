"""PQN on the four MinAtar games, beside rejax's: steps per CPU-second, and scores after a million steps."""

import functools
import hashlib
import json
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnax
import numpy as np

import csrl_jax as csrl
from csrl_jax.base import files, xla
from csrl_jax.results.collect import software
from csrl_jax.results.statistics import mean_interval
from csrl_jax.tasks.minatar import EVALUATION_EPISODES, GAMES
from scripts.benchmarks import apart
from scripts.benchmarks.apart import Job
from scripts.benchmarks.figures import Figures
from scripts.benchmarks.matched import MinAtar
from scripts.benchmarks.peers import environments
from scripts.reproduction.intervals import difference_interval

LEARNER = csrl.PQN(
    gamma=MinAtar.GAMMA,
    learning_rate=MinAtar.LEARNING_RATE,
    td_lambda=MinAtar.LAMBDA,
    epsilon_steps=MinAtar.EPSILON_STEPS,
    epsilon_floor=MinAtar.EPSILON_FLOOR,
    hidden=MinAtar.HIDDEN,
    rollout=MinAtar.ROLLOUT,
    batch_size=MinAtar.BATCH,
    epochs=MinAtar.EPOCHS,
)
_RATE, _SECONDS, _LIMIT = "steps_per_cpu_second", 8.0, 3600


def _rejax(function: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """A job of rejax's. Its seeds are fastest in turn, and with the options that we give XLA."""
    arguments = arguments | {"options": xla.compiler_options("cpu")}
    job = Job(f"peers.{function}", arguments, apart.cores()[-1:], environments.python("rejax"))
    return apart.run([job], seconds=_LIMIT)[0]


def rejax_scores(game: str) -> list[float]:
    """Each seed's. They are kept in rejax's environment for as long as what decides them stays the same."""
    arguments = {
        "game": GAMES[game][0],
        "seeds": list(range(MinAtar.SEEDS)),
        "steps": MinAtar.STEPS,
        "episodes": EVALUATION_EPISODES[game],
    }
    versions = {name: x for name, x in dict(software()["versions"]).items() if name != "csrl-jax"}  # type: ignore[call-overload]
    settings = {name: value for name, value in vars(MinAtar).items() if name.isupper()}
    key = hashlib.sha256(json.dumps([arguments, settings, versions]).encode()).hexdigest()[:16]
    path = Path(environments.python("rejax")).parents[1] / f"scores-{game}-{key}.json"
    if not path.exists():
        result = _rejax("rejax_pqn:learn", arguments)
        with files.replacing(path) as scratch:
            scratch.write_text(json.dumps(result))
    return json.loads(path.read_text())["scores"]


def _sweep(game: str, **arguments: Any) -> csrl.Result:
    env, params = gymnax.make(GAMES[game][0])
    method = csrl.Method(auto=True, learner=LEARNER, parallel=MinAtar.PARALLEL)
    return csrl.sweep(env, env_params=params, methods={"ours": method}, progress=False, **arguments)


def our_pace(
    game: str, seeds: int = 2, steps: int = MinAtar.STEPS, batch: int | None = None
) -> dict[str, float]:
    """Of whole runs. A first sweep compiles, and one of a single step shows what is not training."""
    clocks = [(time.process_time(), time.perf_counter())]
    for length in (MinAtar.PARALLEL, MinAtar.PARALLEL, steps):
        _sweep(game, steps=length, seeds=seeds, batch=batch)
        clocks.append((time.process_time(), time.perf_counter()))
    _, warm, whole = np.diff(clocks, axis=0)
    rates = seeds * (steps - MinAtar.PARALLEL) / (whole - warm)
    return {_RATE: rates[0], "steps_per_second": rates[1]}


def our_scores(game: str) -> dict[str, list[float]]:
    result = _sweep(game, steps=MinAtar.STEPS, seeds=MinAtar.SEEDS, evaluate=EVALUATION_EPISODES[game])
    return {"scores": result.data["evaluation"].values.ravel().tolist()}


def _interval(name: str, values: Sequence[np.ndarray]) -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), map(float, values), strict=True))


def measure(figures: Figures) -> None:
    """The two are timed one after the other on one core. Intervals are 95% ones over seeds."""
    speedups = []
    for game, (name, _) in GAMES.items():
        ours, peer, rates, scores = f"{game}, ours", f"{game}, rejax", {}, {}
        with figures.trying(ours), tempfile.TemporaryDirectory() as folder:
            job = functools.partial(
                apart.run_one, arguments={"game": game}, cache=Path(folder), seconds=_LIMIT
            )
            scores[ours] = np.array(job("minatar:our_scores", on=apart.cores())["scores"])
            rates[ours] = job("minatar:our_pace", on=apart.cores()[-1:])[_RATE]
        with figures.trying(peer):
            timed = {"name": f"rejax_pqn:with_our_settings:{name}", "seeds": 0, "seconds": _SECONDS}
            rates[peer] = _rejax("jax_runs:pace", timed)[_RATE]
            scores[peer] = np.array(rejax_scores(game))
        for contender in (x for x in rates if x in scores):
            figures.add(
                contender, {_RATE: rates[contender]} | _interval("score", mean_interval(scores[contender]))
            )
        if len(rates) == len(scores) == 2:
            speedups.append(rates[ours] / rates[peer])
            lead = _interval("our_lead", difference_interval(scores[ours], scores[peer]))
            figures.add(peer, {"our_speedup": speedups[-1]} | lead)
    if len(speedups) == len(GAMES):
        figures.add("geometric mean", {"our_speedup": statistics.geometric_mean(speedups)})
