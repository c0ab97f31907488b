"""Boosted trees from LightGBM, which stop growing once they fit held-out episodes no better.

Trees follow a slope across many columns badly, so each model also gets a linear fit as one more column,
and the differences of columns that move together, such as a measure and its baseline.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from csrl_jax.base.columns import Numbers
from csrl_jax.screening.encoding import Scaling

_MOST_ROUNDS, _PATIENCE, _LEAST_ROWS = 200, 6, 40
_MOST_PAIRS, _CORRELATED = 8, 0.7
_MOST_BENDS, _BEND = 3, 4.0
_SETTINGS = {
    "learning_rate": 0.2,
    "min_data_in_leaf": 20,
    "lambda_l2": 2.0,
    "max_bin": 127,
    "bin_construct_sample_cnt": 5000,
    "boost_from_average": False,
    "force_col_wise": True,
    "deterministic": True,
    "num_threads": 1,
    "verbosity": -1,
}


class Sample(NamedTuple):
    """Rows to learn from. Those that are `held_out: bool[N]` only say when to stop.

    If `thorough`, the trees also get a quadratic fit, where the rows call for one.
    """

    x: np.ndarray
    held_out: np.ndarray
    scaling: Scaling
    thorough: bool = False

    def where(self, rows: np.ndarray) -> "Sample":
        return self._replace(x=self.x[rows], held_out=self.held_out[rows])


@dataclass(frozen=True, eq=False)
class Boosted:
    """`float32[..., E] -> float[..., C]`: an `offset: float[C]`, plus any trees.

    Attributes:
        slopes: `float[E, L]`, the linear fits and the differences.
        bends: each `float[E, E]`, the quadratic fits.
    """

    offset: np.ndarray
    scaling: Scaling
    slopes: np.ndarray
    bends: tuple[np.ndarray, ...]
    booster: Any = None

    def linear(self, x: np.ndarray) -> np.ndarray:
        return self.scaling(x) @ self.slopes

    def extended(self, x: Numbers, xp: ModuleType = np) -> Numbers:
        """All the columns that the trees may split on."""
        z = self.scaling(x, xp)
        quadratic: list[Numbers] = [(z @ bend * z).sum(-1, keepdims=True) for bend in self.bends]
        return xp.concatenate([x, z @ self.slopes, *quadratic], -1)

    def __call__(self, x: Numbers, xp: ModuleType = np) -> Numbers:
        """LightGBM evaluates NumPy's rows, and with `jax.numpy` as `xp` a copy of the trees evaluates one."""
        if self.booster is None:
            return xp.zeros((*x.shape[:-1], 1), np.float32) + self.offset
        extended = self.extended(x, xp)
        if xp is not np:
            return self._forest(extended).reshape(-1, len(self.offset)).sum(0) + self.offset
        raw = self.booster.predict(extended, raw_score=True, num_threads=1)
        return raw.reshape(len(x), -1) + self.offset

    @property
    def importance(self) -> np.ndarray:
        """`float[E]`: each column's share of what the trees explain, through the other fits too."""
        if self.booster is None:
            return np.zeros(len(self.slopes))
        direct, derived = np.split(self.booster.feature_importance("gain"), [len(self.slopes)])
        parts = np.column_stack([self.slopes**2, *((bend**2).sum(1) for bend in self.bends)])
        gains = direct + parts @ (derived / np.maximum(parts.sum(0), 1e-30))
        return gains / max(gains.sum(), 1e-30)

    @cached_property
    def _forest(self) -> "_Forest":
        return _Forest.of([tree["tree_structure"] for tree in self.booster.dump_model()["tree_info"]])


class _Forest(NamedTuple):
    """T trees of at most L leaves. A leaf is reached if every split on its path goes its way.

    Attributes:
        column, threshold: `[T, L - 1]`, the splits.
        path: `int8[T, L, L - 1]`, 1 where a leaf is left of a split, and -1 where it is right of it.
        value: `float[T, L]`.
    """

    column: np.ndarray
    threshold: np.ndarray
    path: np.ndarray
    value: np.ndarray

    @classmethod
    def of(cls, trees: list[dict[str, Any]]) -> "_Forest":
        def nodes(
            node: dict[str, Any], turns: dict[int, int]
        ) -> Iterator[tuple[dict[str, Any], dict[int, int]]]:
            yield node, turns
            for side, turn in (("left_child", 1), ("right_child", -1)):
                if side in node:
                    yield from nodes(node[side], turns | {node["split_index"]: turn})

        walked = [list(nodes(tree, {})) for tree in trees]
        count, leaves = len(trees), max(map(len, walked)) // 2 + 1
        column, threshold = np.zeros((count, leaves - 1), np.int32), np.zeros((count, leaves - 1))
        path, value = np.zeros((count, leaves, leaves - 1), np.int8), np.zeros((count, leaves), np.float32)
        for t, tree in enumerate(walked):
            for node, turns in tree:
                if (split := node.get("split_index")) is not None:
                    column[t, split], threshold[t, split] = node["split_feature"], node["threshold"]
                else:
                    leaf = node.get("leaf_index", 0)
                    value[t, leaf], path[t, leaf, list(turns)] = node["leaf_value"], list(turns.values())
        rounded = threshold.astype(np.float32)  # rounding up would send the next value the other way
        return cls(
            column, np.where(rounded > threshold, np.nextafter(rounded, -np.inf), rounded), path, value
        )

    def __call__(self, x: np.ndarray | Array) -> Any:
        """`float[T]`: each tree's value at one row."""
        turns = jnp.where(x[self.column] <= self.threshold, 1, -1).astype(jnp.int8)
        return ((self.path * turns[:, None] >= 0).all(-1) * self.value).sum(-1)


def _differences(gram: np.ndarray) -> np.ndarray:
    """`float[E, L]`: for the most correlated pairs of columns, what one holds beyond the other."""
    spread = np.sqrt(np.diag(gram)) + 1e-9
    correlation = np.triu(gram / np.outer(spread, spread), 1)
    strength = np.where(abs(correlation) < 0.999, abs(correlation), 0).ravel()
    pairs = np.argsort(-strength, kind="stable")[:_MOST_PAIRS]
    first, second = np.divmod(pairs[strength[pairs] > _CORRELATED], len(gram))
    unit = np.diag(1 / spread) * spread.max()
    return unit[:, first] - correlation[first, second] * unit[:, second]


def _bend(z: np.ndarray, residual: np.ndarray) -> np.ndarray:
    """`float32[E, E]`: the products of two columns that go with the residual beyond luck.

    Two columns that act only together show in neither, so a tree would seldom try a split on one.
    """
    sums, variances = (z.T * residual) @ z, (z.T * residual) ** 2 @ z**2
    return np.where(sums**2 > _BEND**2 * variances + 1e-9, sums / len(z), 0).astype(np.float32)


def _fits(
    sample: Sample, targets: np.ndarray, weight: np.ndarray
) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
    """The `slopes` and `bends` of a model."""
    z, weight = sample.scaling(sample.x[~sample.held_out]).astype(float), weight[~sample.held_out]
    weighted = z.T * weight
    ridge = np.eye(z.shape[1]) * (1e-3 * weight.sum() + 1e-9)
    fits = np.linalg.solve((gram := weighted @ z) + ridge, weighted @ targets[~sample.held_out])
    residuals = (targets[~sample.held_out] - z @ fits).T[: _MOST_BENDS * sample.thorough]
    bends = (_bend(z, each * weight) for each in residuals)
    return np.hstack([fits, _differences(gram)]).astype(np.float32), tuple(filter(np.any, bends))


def _grow(
    sample: Sample,
    plain: Boosted,
    label: np.ndarray,
    weight: np.ndarray,
    loss: float,
    **settings: float | str,
) -> Boosted:
    """`plain` with trees, if they bring the held-out rows' mean loss below its `loss`."""
    import lightgbm  # it needs OpenMP, which nothing but screening does

    x = plain.extended(sample.x)
    start = np.broadcast_to(plain.offset, (len(x), len(plain.offset))).squeeze()
    settings = _SETTINGS | {"num_leaves": int(np.clip(len(x) ** 0.25, 4, 16))} | settings

    def dataset(rows: np.ndarray, reference: lightgbm.Dataset | None = None) -> lightgbm.Dataset:
        return lightgbm.Dataset(x[rows], label[rows], reference, weight[rows], init_score=start[rows])

    train = dataset(~sample.held_out)
    stop = lightgbm.early_stopping(_PATIENCE, verbose=False, min_delta=1e-4 * loss)
    booster = lightgbm.train(
        settings, train, _MOST_ROUNDS, [dataset(sample.held_out, train)], callbacks=[stop]
    )
    (best,) = booster.best_score["valid_0"].values()
    return replace(plain, booster=booster) if best < 0.9999 * loss else plain


def _is_enough(sample: Sample) -> bool:
    held_out = sample.held_out.sum()
    return held_out >= _LEAST_ROWS / 4 and len(sample.x) - held_out >= _LEAST_ROWS


def regress(
    sample: Sample, y: np.ndarray, weight: np.ndarray, offset: float, **settings: float | str
) -> Boosted:
    """Weighted least squares, starting from the constant `offset`. There is one output."""
    fits = _fits(sample, (y - offset)[:, None], weight)
    plain, out = Boosted(np.array([offset], np.float32), sample.scaling, *fits), sample.held_out
    if (
        not _is_enough(sample)
        or not (loss := np.average((y[out] - offset) ** 2, weights=weight[out])) > 1e-12
    ):
        return plain
    return _grow(sample, plain, y, weight, loss, objective="regression", **settings)


def classify(sample: Sample, label: np.ndarray, classes: int) -> Boosted:
    """A model for `probabilities`, from labels that count from 0."""
    counts, ones = np.bincount(label, minlength=classes) + 0.01, np.ones(len(label))
    shares, binary = counts / counts.sum(), classes == 2
    fits = _fits(sample, ((label[:, None] == np.arange(classes)) - shares)[:, int(binary) :], ones)
    logits = np.log(shares[1:] / shares[0] if binary else shares)
    plain = Boosted(logits.astype(np.float32), sample.scaling, *fits)
    if not _is_enough(sample) or len(label) - counts.max() < _LEAST_ROWS / 4:
        return plain
    kind = {"objective": "binary"} if binary else {"objective": "multiclass", "num_class": classes}
    return _grow(sample, plain, label, ones, -np.log(shares[label[sample.held_out]]).mean(), **kind)


def probabilities(model: Boosted, x: Numbers, xp: ModuleType = np) -> Numbers:
    """`float[..., classes]`, from a model that `classify` made of at least two classes."""
    logits = model(x, xp)
    if len(model.offset) == 1:
        logits = xp.concatenate([xp.zeros_like(logits), logits], -1)
    odds = xp.exp(logits - logits.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)
