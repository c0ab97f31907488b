"""A policy that can be read: a small decision tree, chosen on some episodes and judged on the others."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, SupportsInt

import jax.numpy as jnp
import numpy as np
from jax import Array

from csrl_jax.base.columns import Columns, Numbers
from csrl_jax.policy.greedy import Policy
from csrl_jax.results.tables import number
from csrl_jax.rules.rule import Rule, View
from csrl_jax.rules.sets import UNRESTRICTED, Restrictions
from csrl_jax.screening import intervals, search
from csrl_jax.screening.fold import Fold
from csrl_jax.screening.intervals import Estimate
from csrl_jax.screening.measurements import LEAST_CHANCE
from csrl_jax.screening.models import LEAST_SUPPORT
from csrl_jax.screening.policies import policy_fields
from csrl_jax.screening.rows import Rows
from csrl_jax.screening.search import Node, Split

DEEPEST = 4
_JUDGING = 0.4
"""The share of the episodes."""
_IMITATING = 1.7
"""A policy that learned from all episodes has seen the luck of those that judge its tree. The interval is
widened by this factor, which allows for luck of 2.2 standard errors in the whole log."""
_MOST_ROWS, _MOST_ACTIONS = 100_000, 32
_Path = Sequence[tuple[Split, bool]]


def _either(words: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def condition(split: Split, holds: bool, columns: Columns) -> str:
    """A split, or its opposite, in words."""
    name = columns[split.column]
    known = columns.categories.get(name)
    if not split.words and split.threshold == -np.inf:
        return f"{name} is {'missing' if holds else 'not missing'}"
    if not split.words:
        said = f"{'at most' if holds else 'above'} {np.format_float_positional(split.threshold, trim='-')}"
    elif known:
        mine, others = (
            [word for i, word in enumerate(known) if (i in split.words) == x] for x in (holds, not holds)
        )
        said = (
            _either(mine)
            if 0 < len(mine) <= max(len(others), 3) or not others
            else f"other than {_either(others)}"
        )
        said = said if mine else "missing"
    else:
        said = f"{'' if holds else 'other than '}{_either(list(map(str, split.words)))}"
    takes_missing = name in columns.optional and split.missing == holds and said != "missing"
    return f"{name} is {said}{' (or is missing)' * takes_missing}"


def _leaves(tree: Node | int, path: _Path = ()) -> Iterator[tuple[_Path, int]]:
    """Each leaf's conditions and action. A bound makes an earlier one on the same side needless."""
    if not isinstance(tree, Node):
        yield path, tree
        return
    new = tree.split
    for holds, child in ((True, tree.yes), (False, tree.no)):
        same = [
            (old, side)
            for old, side in path
            if (old.column, side, old.missing) == (new.column, holds, new.missing)
        ]
        needless = [step for step in same if not (new.words or step[0].words)]
        yield from _leaves(child, (*(step for step in path if step not in needless), (new, holds)))


def _merged(path: _Path) -> _Path:
    """Two bounds on one column that no number meets say only that it is missing."""
    for below, above in itertools.product(path, path):
        (one, at_most), (other, also) = below, above
        numbers = one.column == other.column and not (one.words or other.words)
        if numbers and at_most and not also and one.threshold <= other.threshold:
            return [*(x for x in path if x[0].column != one.column), (Split(one.column, missing=True), True)]
    return path


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Tree(Policy):
    """A decision tree from `Screening.tree`. It is a `Policy`, it serves as a rule, and `str` reads it out.

    Attributes:
        choices: each action in words. A bare number comes with the name of its column.
        gain, low, high: its gain over current practice and that gain's 95% interval, or NaN.
        verdict: better, worse, unclear or too little data.
        shortfall: why there is too little data, or "".
        judged_on: the number of episodes behind the gain. None of them helped to choose the tree.
        shares: the share of the logged decisions that reach each leaf.
        overruled: the share of each leaf's decisions at which its action is forbidden.
        agreement: if it stands for another policy, the share of the judging decisions at which the two agree.
    """

    root: Node | int
    choices: tuple[str, ...]
    fallback: tuple[int, ...]
    gain: float
    low: float
    high: float
    verdict: str
    shortfall: str
    judged_on: int
    shares: tuple[float, ...]
    overruled: tuple[float, ...]
    agreement: float | None = None

    def sentences(self) -> list[str]:
        """A sentence for each leaf, and one for where a rule or the hard mask forbids a leaf's action."""
        columns, labels, said = self.columns or Columns(()), self.choices, []
        for path, action in _leaves(self.root):
            each = [condition(split, holds, columns) for split, holds in _merged(path)]
            conditions = (", and " if any(" or " in x for x in each) else " and ").join(each)
            said.append(
                f"If {conditions}, choose {labels[action]}." if path else f"Always choose {labels[action]}."
            )
        limits = [f"the rule {self.restriction!r}"] * (self.restriction != UNRESTRICTED)
        if limits := limits + ["the hard mask"] * (self.restrictions.hard is not None):
            order = ", ".join(labels[action] for action in self.fallback)
            said.append(
                f"Where {_either(limits)} forbids that, choose the first that is allowed of: {order}."
            )
        return said

    @property
    def rule(self) -> Rule:
        """The rule that allows only the tree's action. `restrictions(name=tree)` takes it by itself."""

        def mask(view: View) -> Array:
            action, _ = self.decide(view.obs)
            return jnp.arange(self.num_actions) == action

        layouts: Any = frozenset({(self.columns, self.labels)})
        return Rule(mask, description=" ".join(self.sentences()), layouts=layouts)

    def __repr__(self) -> str:
        found = f"There is too little data to judge this tree. {self.shortfall}"
        if not self.shortfall:
            found = (
                f"Its gain over current practice is {number(self.gain)} ({self.verdict}), with a 95% "
                f"interval from {number(self.low)} to {number(self.high)}, on {self.judged_on:,} episodes "
                "that did not choose it."
            )
        return "\n".join([*self.sentences(), found])


def _scores(fold: Fold, rows: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """`float[rows, A]`: the doubly robust advantage of each action."""
    point, taken, model = fold.rows.point[rows], fold.rows.action[rows], fold.model
    best = fold.choose(allowed)  # later decisions are taken to be good ones
    scores, places = best.effects.advantages[point].astype(float), np.arange(len(rows))
    residual = best.errors[rows] - scores[places, taken]
    scores[places, taken] += residual / np.maximum(model.chance[rows], LEAST_CHANCE)
    # An action that the log hardly shows there counts as clearly worse than the usual one.
    usual = model.habit[point].argmax(1)
    unknown = (model.support[point] < LEAST_SUPPORT) & (np.arange(scores.shape[1]) != usual[:, None])
    scores = np.where(unknown, scores[places, usual][:, None] - residual.std(), scores)
    return scores * fold.rows.weight[rows, None]


def _fallback(scores: np.ndarray, allowed: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """The actions, best first where something is forbidden. Ties keep the order of `usual`."""
    limited = allowed & ~allowed.all(1, keepdims=True)
    means = (scores * limited).sum(0) / np.maximum(limited.sum(0), 1)
    return usual[np.argsort(-np.where(limited.sum(0) >= LEAST_SUPPORT, means, -np.inf)[usual], kind="stable")]


def grow(
    whole: Rows,
    rules: Restrictions,
    allowed: np.ndarray,
    binds: np.ndarray,
    depth: int,
    seed: int,
    imitated: np.ndarray | None = None,
) -> Tree:
    """`rules` is a set of one, with its masks `allowed: bool[P, A]` and where it `binds: bool[P]`.

    With the actions `imitated: int[P]`, the tree is the one that agrees with those most often.
    """
    log, rng = whole.log, np.random.default_rng([seed, 1])
    needed = int(intervals.LEAST_EPISODES / _JUDGING)
    test = rng.permutation(whole.episodes) < int(_JUDGING * whole.episodes)
    counts = np.bincount(whole.action[~test[whole.episode]], minlength=len(log.actions))
    order = np.argsort(-counts, kind="stable")

    def ranking(obs: Numbers, xp: ModuleType = np) -> Numbers:
        named = search.decide(root, obs[..., None] if log.states else obs, xp)
        return xp.where(np.arange(len(order)) == named[..., None], 1, -np.argsort(order).astype(np.float32))

    root: Node | int = int(order[0])
    found: Estimate = intervals.too_few(whole.episodes, needed)
    if whole.episodes >= needed:
        fold, actions = Fold(whole, test, rng), order[:_MOST_ACTIONS]
        inside, rows = allowed[fold.points], rng.permutation(np.flatnonzero(fold.train))[:_MOST_ROWS]
        obs = fold.rows.obs[fold.rows.point[rows]].reshape(len(rows), -1)
        scores, here = _scores(fold, rows, inside), inside[fold.rows.point[rows]]
        if imitated is not None:
            scores = 1.0 * (imitated[fold.points][fold.rows.point[rows], None] == np.arange(len(order)))
        order = _fallback(scores, here, order)
        instead = np.take_along_axis(scores, order[here[:, order].argmax(1)][:, None], 1)
        scores = np.where(here, scores, instead - 1e-6)[:, actions]  # a tie goes to what is allowed
        root = _relabelled(
            search.best_tree(obs, scores, log.columns, depth, states=bool(log.states)), actions.take
        )
        trial = fold.judge(np.where(inside, ranking(fold.rows.obs), -np.inf).argmax(1))
        (found,) = intervals.estimate(whole, fold.tested(), [trial], binds[None], [0])
        if imitated is not None:
            low, high = (found.gain + _IMITATING * (end - found.gain) for end in (found.low, found.high))
            found = found._replace(low=low, high=high)
    leaves = itertools.count()
    obs = whole.obs.reshape(len(whole.obs), -1)
    reached = search.decide(_relabelled(root, lambda _: next(leaves)), obs)[whole.point]
    sizes, forbidden = np.bincount(reached), ~allowed[whole.point, search.decide(root, obs)[whole.point]]
    judged, taken = whole.point[test[whole.episode]], np.where(allowed, ranking(whole.obs), -np.inf).argmax(1)
    return Tree(
        **policy_fields(log, ranking, rules),
        **{name: getattr(found, name) for name in ("gain", "low", "high", "verdict", "shortfall")},
        root=root,
        choices=tuple(x if isinstance(x, str) else f"{log.action_column} = {x}" for x in log.actions),
        fallback=tuple(order.tolist()),
        judged_on=int(test.sum()),
        shares=tuple(sizes / len(whole)),
        overruled=tuple(np.bincount(reached, forbidden) / sizes),
        agreement=None if imitated is None or not len(judged) else float((taken == imitated)[judged].mean()),
    )


def _relabelled(tree: Node | int, label: Callable[[int], SupportsInt]) -> Node | int:
    if not isinstance(tree, Node):
        return int(label(tree))
    return Node(tree.split, _relabelled(tree.yes, label), _relabelled(tree.no, label))
