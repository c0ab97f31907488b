"""The settings that every contender shares: CartPole's, with its measure of learning, and MinAtar's."""

import itertools
import statistics
from collections.abc import Iterable

SEEDS = 32
STEPS = 5_000
HIDDEN = (64, 64)
BATCH = 32
REPLAY = 20_000
LEARNING_RATE = 1e-3
GAMMA = 0.99
TARGET_PERIOD = 100
WARMUP = 100
EPSILON_DECAY = 0.999
"""Per step, from the end of the warm-up."""
EPSILON_FLOOR = 0.05


class MinAtar:
    """PQN's. The schedule of epsilon is rejax's default for a million steps."""

    SEEDS = 10
    STEPS = 1_000_000
    HIDDEN = (64, 64)
    PARALLEL = 128
    ROLLOUT = 32 * PARALLEL
    BATCH = 128
    EPOCHS = 2
    LEARNING_RATE = 5e-4
    GAMMA = 0.99
    LAMBDA = 0.65
    EPSILON_STEPS = 100_000
    EPSILON_FLOOR = 0.05


def late_return(lengths: Iterable[float], steps: int) -> float:
    """The mean return of the episodes that end in the second half of a run's first `steps` steps.

    On CartPole an episode's return is its length.
    """
    lengths = [float(length) for length in lengths]
    ends = itertools.accumulate(lengths)
    return statistics.fmean(n for n, end in zip(lengths, ends, strict=True) if steps / 2 < end <= steps)
