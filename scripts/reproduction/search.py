"""The search that tunes CSRL and the learner with no rules alike: a climb along ladders of settings."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from csrl_jax.results.result import Result
from csrl_jax.tasks.methods import Point

LADDERS: dict[str, tuple[float, ...]] = {
    "updates_per_step": tuple(2.0**n for n in range(-8, 5)),
    "learning_rate": tuple(1e-3 * 2.0**n for n in range(-8, 9)),
    "gamma": (0, 0.3, 0.6, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 1),
    "n_step": (1, 2, 3, 5, 8, 13, 21, 34, 55),
    "epsilon_decay": (0, 0.9, 0.99, 0.997, 0.999, 0.9997, 0.9999, 0.99997, 0.99999, 1),
    "epsilon_floor": (0, 0.01, 0.03, 0.1, 0.3, 1),
}


def _neighbours(point: Point, most_updates: float) -> Iterator[tuple[str, Point]]:
    for name, ladder in LADDERS.items():
        rung = ladder.index(point[name])
        for value in (*ladder[max(rung - 1, 0) : rung], *ladder[rung + 1 : rung + 2]):
            if name != "updates_per_step" or value <= most_updates:
                yield name, {**point, name: value}


def seed_scores(result: Result) -> list[list[float]]:
    """Each method's mean return on each seed. Minus infinity for a failure compares alike across sweeps."""
    return result.curves().mean("episode").where(result.data["failure"] == "", -np.inf).values.tolist()


def merit(scores: np.ndarray) -> tuple[int, float]:
    """What ranks candidates: fewer failed seeds, and then a higher mean score on the others."""
    done = np.isfinite(scores)
    return int(done.sum()), scores[done].mean() if done.any() else -math.inf


def _leads(scores: np.ndarray, over: np.ndarray) -> bool:
    """By fewer failures. Or with none, by over a standard error, so that noise seldom moves the climb."""
    if not np.isfinite([scores, over]).all():
        return merit(scores)[0] > merit(over)[0]
    gains = scores - over
    return gains.mean() > gains.std(ddof=1) / math.sqrt(len(gains))


def climb(
    start: Point, score: Callable[[Sequence[Point]], Sequence[np.ndarray]], most_updates: float
) -> Point:
    """A point that no neighbour on any ladder leads. `score` gives each point's `float[seeds]`.

    Each turn scores all neighbours. It takes the best step, or all leading steps at once if that is better.
    """
    point = start
    while True:
        steps = list(_neighbours(point, most_updates))
        here, *around = score([point, *(other for _, other in steps)])
        leading = [
            (merit(scores), *step) for scores, step in zip(around, steps, strict=True) if _leads(scores, here)
        ]
        if not leading:
            return point
        leading.sort(key=lambda step: step[0])
        together = {**point, **{name: other[name] for _, name, other in leading}}
        point = together if merit(score([together])[0]) > leading[-1][0] else leading[-1][2]
