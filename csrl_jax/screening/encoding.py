"""A log's columns as the numbers that models take: a flag for each common word and for a missing value."""

from types import ModuleType
from typing import NamedTuple

import numpy as np

from csrl_jax.base.columns import Columns, Numbers

MOST_WORDS = 32
"""Of one column. The rarer ones are not told apart."""
_LEAST_ROWS, _SAMPLE = 10, 50_000


class Encoding(NamedTuple):
    """Entry i is column `source[i]`: as a number if `word[i]` is -1, or else as a flag for that word.

    The word -2 stands for a missing value, which as a number becomes `usual[i]`.
    """

    source: np.ndarray
    word: np.ndarray
    usual: np.ndarray

    @classmethod
    def of(cls, obs: np.ndarray, columns: Columns) -> "Encoding":
        entries: list[tuple[int, int, float]] = []
        for place, (name, values) in enumerate(zip(columns, obs[:: 1 + len(obs) // _SAMPLE].T, strict=True)):
            present = values[~np.isnan(values)]
            if name in columns.categories:
                words, counts = np.unique(present, return_counts=True)
                common = np.argsort(-counts, kind="stable")[:MOST_WORDS]
                entries += [(place, int(words[i]), 0) for i in common if counts[i] >= _LEAST_ROWS]
            else:
                entries.append((place, -1, np.median(present) if len(present) >= _LEAST_ROWS else 0))
            if len(values) - len(present) >= _LEAST_ROWS:
                entries.append((place, -2, 0))
        source, word, usual = zip(*entries or [(0, -2, 0)], strict=True)
        return cls(np.array(source), np.array(word, np.int32), np.array(usual, np.float32))

    def __call__(self, obs: Numbers, xp: ModuleType = np) -> Numbers:
        """`float32[..., D] -> float32[..., E]`, with NumPy or with `jax.numpy` as `xp`."""
        values = obs[..., self.source]
        missing = xp.isnan(values)
        flags = xp.where(self.word == -2, missing, values == self.word)
        return xp.where(self.word == -1, xp.where(missing, self.usual, values), flags).astype(np.float32)


class Scaling(NamedTuple):
    """Columns standardised for a linear model, with wild values pulled in so that none has much leverage."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray) -> "Scaling":
        x = x[:: 1 + len(x) // _SAMPLE].astype(float)
        least, first, median, third, most = np.quantile(x, [0.002, 0.25, 0.5, 0.75, 0.998], axis=0)
        reach = np.where(third > first, 4 * (third - first), np.inf)
        low, high = np.maximum(least, median - reach), np.minimum(most, median + reach)
        inside = np.clip(x, low, high)
        scale = np.where(high > low, inside.std(0), np.inf)
        return cls(*(each.astype(np.float32) for each in (low, high, inside.mean(0), scale)))

    def __call__(self, x: Numbers, xp: ModuleType = np) -> Numbers:
        return (xp.clip(x, self.low, self.high) - self.mean) / self.scale
