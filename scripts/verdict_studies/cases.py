"""Simulated learners whose true gain is known: `U`, the rule on trial, and a second rule."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

U, RULE, OTHER = range(3)
Draw = Callable[[np.random.Generator, int, np.ndarray], np.ndarray]


class Case(NamedTuple):
    """One kind of task.

    Attributes:
        draw: from a generator, the number of runs R and the share of the run gone by (`float[E, 1, 1]`),
            what each learner would earn in each episode: `float[E, R, 3]`.
        seeds: the sizes of the studies.
        gain: the rule's true gain, where it is one number.
        drops: whether rules are dropped, as early as `Elimination()` allows.
    """

    draw: Draw
    episodes: int = 2000
    seeds: tuple[int, ...] = (1, 5, 50)
    gain: float | None = 0.0
    drops: bool = False

    def waves(self, parallel: int) -> int:
        """Of `parallel` episodes that start together. At least three, so that learners can improve."""
        return max(3, -(-self.episodes // parallel))


def _normal(rng: np.random.Generator, runs: int, time: np.ndarray) -> np.ndarray:
    return rng.standard_normal((len(time), runs, 3), np.float32)


def _uniform(rng: np.random.Generator, runs: int, time: np.ndarray) -> np.ndarray:
    return rng.random((len(time), runs, 3), np.float32)


def _skewed(rng: np.random.Generator, runs: int, time: np.ndarray) -> np.ndarray:
    """Log-normal, with mean 0, standard deviation 1 and skewness 6."""
    return (np.exp(_normal(rng, runs, time)) - np.e**0.5) / (np.e**2 - np.e) ** 0.5


def _rise(time: np.ndarray) -> np.ndarray:
    """Three standard deviations, most of them in the first third of the run."""
    return 3 * (1 - np.exp(-5 * time))


def _takeoff(rng: np.random.Generator, runs: int, time: np.ndarray) -> np.ndarray:
    """From 0 to 1 within about a fifth of the run, at a moment that depends on the seed."""
    return 1 / (1 + np.exp(-25 * (time - rng.uniform(0.15, 0.5, (runs, 1)).astype(np.float32))))


def _behind(rng: np.random.Generator, runs: int, time: np.ndarray) -> np.ndarray:
    """The second rule is good from the start, so the other two seldom act while they catch up."""
    return _normal(rng, runs, time) + np.where(np.arange(3) == OTHER, 3, _rise(time))


def _lucky(rng: np.random.Generator, runs: int, time: np.ndarray) -> np.ndarray:
    """Each learner of each seed is better or worse by luck, so the gain is zero only on average."""
    return _normal(rng, runs, time) + rng.normal(0, 0.5, (runs, 3))


def _worst_while_u_learns(rng: np.random.Generator, runs: int, time: np.ndarray) -> np.ndarray:
    """As on Acrobot: every learner earns -500 until it first reaches the goal, and the rule never does."""
    reaches = _uniform(rng, runs, time) < _takeoff(rng, runs, time) * [1, 0, 0]
    return -500 + reaches * 400 * _uniform(rng, runs, time)


_HALF = np.array([0, 0.5, 0], np.float32)

NO_EFFECT = {
    "normal": Case(_normal),
    "0/1": Case(lambda *a: _uniform(*a) < 0.5),
    "0/1, 5% ones": Case(lambda *a: _uniform(*a) < 0.05, 500),
    "skewed": Case(_skewed),
    "rule 3 times as noisy": Case(lambda *a: _normal(*a) * [1, 3, 1]),
    "U 3 times as noisy, drops": Case(lambda *a: _normal(*a) * [3, 1, 1], 500, drops=True),
    "improving": Case(lambda *a: _normal(*a) + _rise(a[2])),
    "improving, little noise": Case(lambda *a: _normal(*a) + 10 * _rise(a[2]), 500),
    "improving, 60 episodes": Case(lambda *a: _normal(*a) + 2 * _rise(a[2]), 60),
    "improving, skewed, unequal": Case(lambda *a: _skewed(*a) * [1, 3, 1] + _rise(a[2]), 500),
    "improving, 0/1, drops": Case(lambda *a: _uniform(*a) < 0.9 * _takeoff(*a), 500, drops=True),
    "improving, drops": Case(lambda *a: _normal(*a) + _rise(a[2]), 500, drops=True),
    "improving behind a good rule": Case(_behind, 500),
    "gain varies by seed": Case(_lucky, 500, (5, 50)),
}
HARMFUL = {
    "half a deviation worse": Case(lambda *a: _normal(*a) - _HALF, seeds=(10,), gain=-0.5),
    "the same, 0/1": Case(lambda *a: _uniform(*a) < 0.5 - _HALF / 2, seeds=(10,), gain=-0.25),
    "the same, skewed": Case(lambda *a: _skewed(*a) - _HALF, seeds=(10,), gain=-0.5),
    "the same, improving": Case(lambda *a: _normal(*a) + _rise(a[2]) - _HALF, seeds=(10,), gain=-0.5),
    "the same, drops": Case(lambda *a: _normal(*a) - _HALF, seeds=(10,), gain=-0.5, drops=True),
    "worst return": Case(lambda *a: _uniform(*a) * [1, 0, 1], 200, (5,), -0.5),
    "worst return, 0/1": Case(lambda *a: _uniform(*a) < [0.7, 0, 0.7], 2000, (5,), -0.7),
    "worst return, U learns late, drops": Case(_worst_while_u_learns, 200, (5,), None, drops=True),
}
# No target: under a greedy selector the rule acts once, and in a fifth of the runs U earns only zeros too.
STARVED = {"worst return, 0/1, short": HARMFUL["worst return, 0/1"]._replace(episodes=200)}
ONE_RUN = {"half a deviation worse, one run": HARMFUL["half a deviation worse"]._replace(seeds=(1,))}
CASES = NO_EFFECT | HARMFUL | STARVED | ONE_RUN
