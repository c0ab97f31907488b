"""Models for observations that are measurements: boosted trees for practice, outcomes and effects.

An action's effect is fitted to what the other two models leave unexplained, by the R-learner (Nie and
Wager, 2021), so a poor fit to the outcome does not pass for an effect.
"""

import itertools
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from csrl_jax.base.columns import Numbers
from csrl_jax.screening import boosting
from csrl_jax.screening.boosting import Boosted, Sample
from csrl_jax.screening.encoding import Encoding, Scaling
from csrl_jax.screening.models import Effects, supported_first
from csrl_jax.screening.rows import Rows, held_out

LEAST_CHANCE = 0.02
"""Trees cannot tell a smaller chance from none. For an action that is rare overall it is lower."""
MOST_ACTIONS = 16
"""Actions with trees of their own. The rarer ones have the same effect everywhere."""
_LEAST_ROWS, _LEAST_EPISODES = 20, 15
_MOST_LINEAR, _MOST_CURVED, _ROWS_PER_FEATURE = 24, 4, 150
_PESSIMISM = 1.0
"""Standard errors of an action's mean that are taken off its advantage."""


class _Actions(NamedTuple):
    """`group: int[A]` is each action's class in the model of practice, and `counts: float[A]` its rows."""

    group: np.ndarray
    counts: np.ndarray

    def habit(self, model: Boosted, x: Numbers, xp: ModuleType = np) -> Numbers:
        within = self.counts / np.maximum(np.bincount(self.group, self.counts), 1)[self.group]
        return boosting.probabilities(model, x, xp)[..., self.group] * within.astype(np.float32)

    def support(self, habit: Any, xp: ModuleType = np) -> Any:
        total = self.counts.sum()
        return xp.where(habit >= np.minimum(LEAST_CHANCE, self.counts / total / 4), habit * total, 0)

    def scores(self, advantages: Any, habit: Any, xp: ModuleType = np) -> Any:
        """`advantages` are in standard deviations of the noise."""
        support = self.support(habit, xp)
        return supported_first(advantages - _PESSIMISM / xp.sqrt(1 + support), habit, support, xp)


class _Trees(NamedTuple):
    """One fold's models. An action's effect is over the others: from `effects`, or else in `constant`."""

    encoding: Encoding
    actions: _Actions
    practice: Boosted
    effects: dict[int, Boosted]
    constant: np.ndarray

    def advantages(self, x: Numbers, habit: Numbers, xp: ModuleType = np) -> Numbers:
        effects = xp.zeros_like(habit) + self.constant
        for action, model in self.effects.items():
            unit = [-1, 1] if len(self.constant) == 2 else np.arange(len(self.constant)) == action
            effects += model(x, xp) * np.array(unit, np.float32)
        return effects * (1 - habit)


class _Pooled(NamedTuple):
    folds: Sequence[_Trees]

    def __call__(self, obs: Any, xp: ModuleType = np) -> Any:
        habits, advantages = [], []
        for fold in self.folds:
            x = fold.encoding(obs, xp)
            habits.append(fold.actions.habit(fold.practice, x, xp))
            advantages.append(fold.advantages(x, habits[-1], xp))
        actions = self.folds[0].actions._replace(counts=np.mean([f.actions.counts for f in self.folds], 0))
        return actions.scores(sum(advantages) / len(habits), sum(habits) / len(habits), xp)

    def support(self, obs: Any, xp: ModuleType = np) -> Any:
        """`float[..., A]`, in proportion to the actions' chances under current practice."""
        habits = [fold.actions.habit(fold.practice, fold.encoding(obs, xp), xp) for fold in self.folds]
        return self.folds[0].actions.support(sum(habits) / len(habits), xp)


class Measurements:
    """A `Model` of the rows that are `train: bool[N]`."""

    rounds = 1
    confounders: np.ndarray | None = None

    def __init__(self, rows: Rows, train: np.ndarray, rng: np.random.Generator):
        self._rows, self._train = rows, train
        self._encoding = Encoding.of(rows.obs, rows.log.columns)
        self._x = x = self._encoding(rows.obs)
        # With nothing held out there are no trees, whose splits would show a few people's measurements.
        stopping = held_out(rows, rng) & (len(np.unique(rows.episode[train])) >= _LEAST_EPISODES)
        self._sample = Sample(x[rows.point[train]], stopping[train], Scaling.of(x), rows.probability is None)

        counts = np.bincount(rows.action[train], minlength=len(rows.log.actions)).astype(float)
        common = np.argsort(-counts, kind="stable")[:MOST_ACTIONS]
        self._common = np.sort(common[counts[common] >= _LEAST_ROWS])
        group = np.full(len(counts), len(self._common))
        group[self._common] = np.arange(len(self._common))
        if not counts[group == len(self._common)].any():
            group = np.minimum(group, len(self._common) - 1)
        self._actions = _Actions(group, counts)
        self._practice = self._fit_practice(self._sample)
        self.habit = self._actions.habit(self._practice, x)
        self.support = self._actions.support(self.habit)
        self.chance = self._estimated_chance() if rows.probability is None else rows.probability
        self.features, self.plain = self._features()

    def _fit_practice(self, sample: Sample) -> Boosted:
        group = self._actions.group
        return boosting.classify(sample, group[self._rows.action[self._train]], max(group.max() + 1, 2))

    def _estimated_chance(self) -> np.ndarray:
        rows, habit = self._rows, self.habit
        if rows.logger.any():
            means = [np.bincount(rows.logger[rows.point], y) for y in (rows.action, np.ones(len(rows)))]
            x = np.column_stack([self._x, rows.logger, (means[0] / np.maximum(means[1], 1))[rows.logger]])
            x = x.astype(np.float32)
            sample = self._sample._replace(x=x[rows.point[self._train]], scaling=Scaling.of(x))
            habit = self._actions.habit(self._fit_practice(sample), x)
        return np.maximum(habit[rows.point, rows.action], LEAST_CHANCE / 4)

    def _features(self) -> tuple[np.ndarray, np.ndarray]:
        """The trees' outputs, the columns that they use most, and products of those; and the `plain` ones."""
        rows, train, targets = self._rows, self._train, [self._rows.tamed]
        if rows.horizon > 1:
            returns = rows.to_come(rows.tamed * rows.weight) / rows.weight
            targets.append(returns - (np.bincount(rows.step, returns) / np.bincount(rows.step))[rows.step])
        ones = np.ones(train.sum())
        outcomes = [boosting.regress(self._sample, y[train], ones, y[train].mean()) for y in targets]
        models, z = [*outcomes, self._practice], self._sample.scaling(self._x)
        used = np.argsort(-sum(model.importance for model in models), kind="stable")
        room, linear = max(4, len(rows) // _ROWS_PER_FEATURE), []
        if len(used) > min(room, _MOST_LINEAR):
            linear = [column for model in models for column in model.linear(self._x).T[:2]]
        columns = list(z.T[used[: min(room, _MOST_LINEAR)]])
        curved = itertools.combinations_with_replacement(used[:_MOST_CURVED], 2)
        pairs = sorted(curved, key=lambda pair: pair[0] != pair[1])[: max(room - len(linear + columns), 0)]
        products = [z[:, i] * z[:, j] for i, j in pairs]
        fitted = [model(self._x)[:, 0] for model in outcomes if model.booster]
        if rows.probability is None and self._practice.booster:
            self.confounders = _white([*fitted, *self.habit.T[np.argsort(-self._actions.counts)[:3]]])
        plain = linear + columns if rows.horizon > 1 else columns + products
        return _white(linear + columns + fitted + products), _white(plain)

    def effects(self, errors: np.ndarray) -> Effects:
        rows, train = self._rows, self._train
        action, habit = rows.action[train], self.habit[rows.point[train]]
        noise = max(errors[train].std(), 1e-6)
        errors = errors[train] / noise
        # With these weights, actions are taken as `habit` says, whatever else their chances depended on.
        weights = (
            np.minimum(habit[np.arange(len(action)), action] / self.chance[train], 20) * rows.weight[train]
        )
        constant, effects, binary = np.zeros(habit.shape[1], np.float32), {}, habit.shape[1] == 2
        for a in np.flatnonzero(self._actions.counts >= _LEAST_ROWS / 2):
            surprise = (action == a) - habit[:, a]
            surprise = np.copysign(np.maximum(np.abs(surprise), 1e-3), surprise)
            terms, information = weights * surprise * errors, weights * surprise**2
            mean = terms.sum() / information.sum()
            luck = np.sum((terms - mean * information) ** 2) / max(terms.sum() ** 2, 1e-300)
            mean *= max(0, 1 - luck)  # James and Stein's shrinkage
            if a not in self._common or (binary and len(self._common) < 2):
                constant[a] = mean
            elif a or not binary:  # one of two actions gains what the other loses
                settings = {"num_leaves": 6, "min_sum_hessian_in_leaf": 5, "lambda_l2": 10}
                effects[int(a)] = boosting.regress(
                    self._sample, errors / surprise, information, mean, **settings
                )
        trees = _Trees(self._encoding, self._actions, self._practice, effects, constant)
        advantages = trees.advantages(self._x, self.habit)
        return Effects(noise * advantages, self._actions.scores(advantages, self.habit), trees)

    def features_for(self, policy: np.ndarray, effects: Effects) -> np.ndarray:
        at = np.arange(len(policy)), policy
        more = np.stack([effects.advantages[at], np.log(np.maximum(self.habit[at], LEAST_CHANCE))], 1)
        return np.column_stack([self.features, np.clip(_standardised(more), -4, 4)])

    @staticmethod
    def pooled(rankings: Sequence[_Trees]) -> _Pooled:
        return _Pooled(rankings)


def _standardised(columns: np.ndarray) -> np.ndarray:
    size, columns = np.abs(columns).max(0), columns - columns.mean(0, dtype=float)
    spread = np.sqrt(np.einsum("nf,nf->f", columns, columns) / len(columns))
    return np.divide(columns, np.where(spread > 1e-6 * size, spread, np.inf), out=columns)


def _white(features: list[np.ndarray]) -> np.ndarray:
    """A constant, and uncorrelated columns of variance 1 that span the features."""
    standard = _standardised(np.stack(features, 1))
    variances, axes = np.linalg.eigh(standard.T @ standard / len(standard))
    kept = variances > 1e-3
    white = standard @ np.pad(axes[:, kept] / np.sqrt(variances[kept]), ((0, 0), (1, 0)))
    white[:, 0] = 1
    return white
