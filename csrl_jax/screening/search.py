"""The small decision tree with the highest sum of scores, as in policytree (Sverdrup et al., 2020).

The search is exhaustive over two levels at a time. A split stays only if its gain is more than luck.
"""

import itertools
import math
from types import ModuleType
from typing import NamedTuple

import numpy as np
from scipy import stats

from csrl_jax.base.columns import Columns, Numbers

_THRESHOLDS, _MOST_WORDS, _FEW_WORDS, _MOST_COLUMNS = 48, 128, 6, 30
_LEAST_ROWS, _LEAST_SHARE = 20, 0.02
"""Of a leaf."""
_SHORT = 20_000
"""Up to this many rows, twice as many columns are searched."""
_MOST_GROUPS = 48
"""Of one column's words. The search's memory grows with the square of a column's splits."""
_LUCK = 0.02
_LATER_SPLIT = 2.0
"""Standard errors of gain that a split needs, once one has shown that people call for different actions."""


class Split(NamedTuple):
    """True for a value that is at most `threshold` or is among `words`, and for NaN if `missing`."""

    column: int
    threshold: float = -math.inf
    words: tuple[int, ...] = ()
    missing: bool = False

    def holds(self, value: Numbers, xp: ModuleType = np) -> Numbers:
        among = (value[..., None] == np.array(self.words, np.int32)).any(-1)
        return xp.where(xp.isnan(value), self.missing, among | (value <= np.float32(self.threshold)))


class Node(NamedTuple):
    """A leaf is an action's index in place of a node."""

    split: Split
    yes: "Node | int"
    no: "Node | int"


def decide(tree: Node | int, obs: Numbers, xp: ModuleType = np) -> Numbers:
    """`[..., D] -> int[...]`."""
    if not isinstance(tree, Node):
        return xp.full(obs.shape[:-1], tree)
    holds = tree.split.holds(obs[..., tree.split.column], xp)
    return xp.where(holds, decide(tree.yes, obs, xp), decide(tree.no, obs, xp))


def _splits(tree: Node | int) -> int:
    return 1 + _splits(tree.yes) + _splits(tree.no) if isinstance(tree, Node) else 0


def _roundest(low: float, high: float) -> float:
    """The number with the fewest digits from `low` to `high`."""
    if low <= 0 <= high:
        return 0.0
    first = -math.ceil(math.log10(max(abs(low), abs(high))))
    for digits, halves in itertools.product(range(first, first + 8), (1, 2)):
        number = round(round((low + high) / 2 * halves, digits) / halves, digits + 1)
        if low <= number <= high:
            return number
    return float(str(np.float32(low)))


def _groups(scores: np.ndarray, word: np.ndarray, common: np.ndarray) -> set[frozenset[int]]:
    """For each action, the `common` words under which it does best: the first, the first two, and so on.

    Among many words some group always looks good, so there are none unless the words differ beyond luck.
    """
    groups: set[frozenset[int]] = set()
    if len(common) < 2:
        return groups
    for score in (scores - scores.mean(1, keepdims=True)).T:
        centred, counts = score - score.mean(), np.bincount(word)[common]
        sums, squares = (np.bincount(word, x)[common] for x in (centred, centred**2))
        if stats.chi2.sf((sums**2 / (squares + 1e-12)).sum(), len(common) - 1) < _LUCK / scores.shape[1]:
            order = common[np.argsort(-sums / counts)]
            groups |= {frozenset(order[:size]) for size in range(1, len(common) + 1)}
    totals = np.stack([np.bincount(word, score) for score in scores.T], 1)

    def worth(group: frozenset[int]) -> float:
        inside = totals[sorted(group)].sum(0)
        return inside.max() + (totals.sum(0) - inside).max()

    return set(sorted(groups, key=worth, reverse=True)[:_MOST_GROUPS])


class _Column(NamedTuple):
    """A column's splits, the rows' `bins: int[N]`, and `sides: float[splits, bins]`, 1 where one holds."""

    splits: list[Split]
    sides: np.ndarray
    bins: np.ndarray

    @classmethod
    def of(
        cls, place: int, values: np.ndarray, scores: np.ndarray, *, words: bool, ordered: bool
    ) -> "_Column":
        missing, splits = np.isnan(values), []
        distinct, inverse, counts = np.unique(values[~missing], return_inverse=True, return_counts=True)
        bins = np.zeros(len(values), int)
        if words:
            common = np.argsort(-counts, kind="stable")[:_MOST_WORDS]
            common = common[counts[common] >= _LEAST_ROWS / 2]
            groups = _groups(scores[~missing], inverse, common)
            sizes = range(1, len(common) if len(common) <= _FEW_WORDS else 2)
            groups |= {frozenset(x) for size in sizes for x in itertools.combinations(common, size)}
            listed = sorted(
                (tuple(int(distinct[i]) for i in sorted(x)) for x in groups), key=lambda x: (len(x), x)
            )
            splits += [Split(place, words=each) for each in listed]
            bins[~missing] = np.where(np.isin(inverse, common), inverse + 1, 0)
        if ordered and len(distinct):
            ends = np.quantile(values[~missing], np.linspace(0.01, 0.99, _THRESHOLDS + 1), method="nearest")
            ranges = (
                itertools.pairwise(ends)
                if len(distinct) > _THRESHOLDS
                else zip(distinct, distinct, strict=True)
            )
            whole = math.floor if (distinct % 1 == 0).all() else float
            thresholds = sorted({whole(_roundest(float(low), float(high))) for low, high in ranges})
            splits = [Split(place, each) for each in thresholds] + splits
            bins = bins * (len(thresholds) + 1) + np.searchsorted(np.array(thresholds, np.float32), values)
        if missing.any():
            splits += [split._replace(missing=True) for split in (Split(place), *splits)]
        _, first, bins = np.unique(np.where(missing, -1, bins), return_index=True, return_inverse=True)
        return cls(splits, np.array([split.holds(values[first]) for split in splits], float), bins)


class _Search:
    def __init__(self, obs: np.ndarray, scores: np.ndarray, columns: list[_Column]):
        self._obs, self._scores, self._columns = obs, scores, columns
        self._channels = np.vstack([scores.T, np.ones(len(scores))])
        self._least = max(_LEAST_ROWS, _LEAST_SHARE * len(scores))
        self._first_split = math.sqrt(2 * math.log(8 * max(len(columns), 1)))

    def _sums(self, rows: np.ndarray, *columns: _Column) -> np.ndarray:
        """`float[A + 1, splits, ...]`: each action's score and the count, over rows where they hold."""
        shape = tuple(column.sides.shape[1] for column in columns)
        cell = np.ravel_multi_index(tuple(column.bins[rows] for column in columns), shape)
        sums = np.stack([np.bincount(cell, x[rows], math.prod(shape)) for x in self._channels])
        sums = sums.reshape(-1, *shape) @ columns[-1].sides.T
        return columns[0].sides @ sums if len(columns) == 2 else sums

    def _worth(self, sums: np.ndarray) -> np.ndarray:
        """Of a leaf with its best action."""
        return np.where(sums[-1] >= self._least, sums[:-1].max(0), -np.inf)

    def _root(self, rows: np.ndarray, look_ahead: bool) -> Split | None:
        total = self._channels[:, rows].sum(1)[:, None]
        own = [self._sums(rows, column) for column in self._columns]
        best = [np.stack([self._worth(sums), self._worth(total - sums)]) for sums in own]
        for j, k in itertools.combinations_with_replacement(range(len(own) * look_ahead), 2):
            both = self._sums(rows, self._columns[j], self._columns[k])
            first, second = own[j][:, :, None] - both, own[k][:, None] - both
            leaves = [self._worth(x) for x in (both, first, second, total[..., None] - both - first - second)]
            best[j] = np.maximum(best[j], [(leaves[0] + leaves[1]).max(1), (leaves[2] + leaves[3]).max(1)])
            best[k] = np.maximum(best[k], [(leaves[0] + leaves[2]).max(0), (leaves[1] + leaves[3]).max(0)])
        worth = np.concatenate([[-np.inf], *(each.sum(0) for each in best)])
        # Of splits that differ only by rounding, the first is the plainest.
        place = np.argmax(worth >= worth.max() - 1e-9 * len(rows))
        return [None, *(split for column in self._columns for split in column.splits)][place]

    def best(self, rows: np.ndarray, depth: int, *, whole: bool = False) -> Node | int:
        """A shallower tree, unless the best single split or the best pair leads to a clearly better one."""
        if not depth:
            return int(self._scores[rows].sum(0).argmax())
        kept = self.best(rows, depth - 1, whole=whole)
        for split in filter(None, dict.fromkeys(self._root(rows, ahead) for ahead in (False, True)[:depth])):
            holds = split.holds(self._obs[rows, split.column])
            tree = Node(split, self.best(rows[holds], depth - 1), self.best(rows[~holds], depth - 1))
            new, old = (self._scores[rows, decide(each, self._obs[rows])] for each in (tree, kept))
            first = self._first_split if whole and not isinstance(kept, Node) else _LATER_SPLIT
            added = _splits(tree) - _splits(kept)
            needed = math.hypot(first, *[_LATER_SPLIT] * (added - 1)) if added > 0 else 0
            if (new - old).sum() > needed * np.linalg.norm(new - old) + 1e-9:
                kept = tree
        return kept


def _variation(column: _Column, scores: np.ndarray) -> float:
    """The most that one of its splits tells the actions' scores apart."""
    centred = scores - scores.mean(0) - (scores - scores.mean(0)).mean(1, keepdims=True)
    sums = np.stack([column.sides @ np.bincount(column.bins, x) for x in centred.T])
    size = column.sides @ np.bincount(column.bins)
    return float(((sums**2).sum(0) / (1 + size * (1 - size / len(scores)))).max())


def best_tree(
    obs: np.ndarray, scores: np.ndarray, columns: Columns, depth: int, *, states: bool
) -> Node | int:
    """From `obs: float[N, D]` and `scores: float[N, A]`. Numbered `states` split as numbers or as words."""
    words = [states or name in columns.categories for name in columns]
    found = [
        _Column.of(place, values, scores, words=is_words, ordered=states or not is_words)
        for place, (values, is_words) in enumerate(zip(obs.T, words, strict=True))
        if not np.isnan(values).all()
    ]
    found = [column for column in found if column.splits]
    if len(found) > (most := _MOST_COLUMNS * (2 if len(obs) <= _SHORT else 1)):
        found = sorted(found, key=lambda column: -_variation(column, scores))[:most]
    return _Search(obs, scores, found).best(np.arange(len(obs)), depth, whole=True)
