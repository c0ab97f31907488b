"""Screening rules on a log: the best policy that it supports inside each, and that policy's gain."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from rich.console import Console
from rich.progress import track

from csrl_jax.base import contexts, resources
from csrl_jax.base.errors import InputError, check_choice, check_count
from csrl_jax.base.masks import masked_argmax
from csrl_jax.base.names import pick
from csrl_jax.logs.log import Log
from csrl_jax.policy.greedy import Policy
from csrl_jax.results import output, tables
from csrl_jax.rules.check import show
from csrl_jax.rules.rule import View
from csrl_jax.rules.sets import NAN_ADVICE, Restrictions, as_restrictions
from csrl_jax.screening import report
from csrl_jax.screening.crossfit import crossfit
from csrl_jax.screening.encoding import MOST_WORDS
from csrl_jax.screening.findings import Findings, Masks
from csrl_jax.screening.models import Ranking
from csrl_jax.screening.policies import imitation, policy_fields
from csrl_jax.screening.proximal import Trial
from csrl_jax.screening.rows import Rows, arrange
from csrl_jax.screening.tree import DEEPEST, Tree, grow

LONGEST_EPISODE, MOST_COLUMNS = 10_000, 500
_CHUNK = 8192
_SLOW = 20_000
"""The rows from which screening takes long enough for a progress bar."""


@dataclass(frozen=True, eq=False, repr=False)
class Screening:
    """What a log says of K restrictions. `screen` makes one.

    Attributes:
        log: the log.
        restrictions: the rules, with `U` first.
    """

    log: Log
    restrictions: Restrictions
    _findings: Findings
    _rankings: Sequence[Ranking]
    _rows: Rows
    _masks: Masks
    _seed: int

    @property
    def practice(self) -> float:
        """The mean return of current practice. Episodes that were cut short count as if they had gone on."""
        return self._findings.practice

    @property
    def values(self) -> np.ndarray:
        """`float[K]`: the estimated return of each restriction's policy, or NaN for too little data."""
        return self.practice + np.array([rule.estimate.gain for rule in self._findings.rules])

    @property
    def errors(self) -> np.ndarray:
        """`float[K]`: the standard errors of `values`."""
        return np.array([rule.estimate.value_error for rule in self._findings.rules])

    @property
    def recommended(self) -> str | None:
        """Of the restrictions that are shown to help, the one whose gain has the highest lower bound.

        It is None if there is none: keep current practice.
        """
        return best.name if (best := self._findings.recommended) else None

    def summary(self) -> tables.Table:
        """A row per restriction.

        `binds` is the share of logged decisions at which it forbids a legal action, and `obeyed` the
        share that it allows. `gain` is its policy's return less that of current practice. The intervals
        from `low` to `high` all hold together, 95 times in 100. `verdict` is better, worse, unclear or
        too little data.
        """
        rows = [
            rule._asdict()
            | rule.estimate._asdict()
            | {"rule": rule.name, "value": value, "verdict": rule.estimate.verdict}
            for rule, value in zip(self._findings.rules, self.values, strict=True)
        ]
        return tables.table(rows, ["rule"], ["binds", "obeyed", "value", "gain", "low", "high", "verdict"])

    @contexts.true_float32()
    def actions(self, obs: object) -> Array:
        """`int32[K]`: each restriction's action at one raw observation, as a pure JAX function.

        Where the hard mask allows nothing it gives 0. `policy` reports that case.
        """
        obs = self._one(obs)
        scores = {key: ranking(obs, jnp) for key, ranking in {id(x): x for x in self._rankings}.items()}
        allowed = self.restrictions.at_observation(obs, len(self.log.actions))
        return masked_argmax(jnp.stack([scores[id(ranking)] for ranking in self._rankings]), allowed)

    @contexts.true_float32()
    def chances(self, obs: object) -> Array:
        """`float32[A]`: how often current practice takes each action at one raw observation.

        It is a pure JAX function. An action that the hard mask forbids has no chance. Where practice takes
        only such actions, `U`'s policy stands in for it.
        """
        obs, size = self._one(obs), len(self.log.actions)
        legal = self.restrictions.at_observation(obs, size)[0]
        weights = jnp.where(legal, self._imitation(obs, jnp), 0)
        instead = legal & (jnp.arange(size) == self.actions(obs)[0])
        return jnp.where(weights.any(), weights / jnp.maximum(weights.sum(), 1e-30), instead)

    @cached_property
    def _imitation(self) -> Ranking:
        return imitation(self.log, self._rankings[0])

    def _one(self, obs: object) -> Array:
        obs = jnp.asarray(self.log.columns.read(obs))
        if obs.ndim != 1:
            raise InputError(f"This takes one observation, not {len(obs):,}. Use jax.vmap for many.")
        return obs[0].astype(jnp.int32) if self.log.states else obs

    def policy(self, restriction: str | None = None) -> Policy:
        """A restriction's policy, by default the recommended one. It gives indices into `log.actions`."""
        if (name := self.recommended if restriction is None else restriction) is None:
            raise InputError(
                "No policy is shown to beat current practice, so keep that. To try one in a trial all the "
                f"same, name its restriction, as in policy({self.restrictions.names[0]!r})."
            )
        ranking = self._rankings[self._index(name)]
        return Policy(**policy_fields(self.log, ranking, self.restrictions.only(name)))

    def tree(self, restriction: str | None = None, *, depth: int = 2) -> Tree:
        """The best decision tree inside the hard mask and a restriction, by default `U`.

        It has at most `depth` levels of splits, from 0 to 4. Three fifths of the episodes choose it,
        and the others give its gain.
        """
        check_count("depth", depth, 0)
        if depth > DEEPEST:
            raise InputError(f"A tree that can be read has a depth of at most {DEEPEST}, not {depth}.")
        k = 0 if restriction is None else self._index(restriction)
        rules = self.restrictions.only(self.restrictions.names[k])
        return grow(self._rows, rules, self._masks.allowed[k], self._masks.binds[k], depth, self._seed)

    def effects(self, by: Sequence[str] = (), *, reference: object = None) -> tables.Table:
        """Each action's effect on the next outcome, overall and at each level of the columns `by`.

        A pilot that is too small to show a policy's gain can often show these. Each has its own 95% interval,
        with errors clustered by episode. A column of numbers is split into thirds, and also gets the change
        in the effect per unit. `differs` is the p-value of the effect being the same at all of its levels.

        Args:
            by: the names of columns of the observation.
            reference: the label of the action that the others are compared with; by default the first.
        """
        names = [by] if isinstance(by, str) else list(by)
        columns = pick("The log", [(name, name) for name in self.log.columns], list(map(str, names)))
        labels = [(str(label), i) for i, label in enumerate(self.log.actions)]
        (base,) = [0] if reference is None else pick("The list of actions", labels, [str(reference)])
        rows = [x._asdict() | {"verdict": x.verdict} for x in self._trial.effects(columns, base)]
        shown = ["effect", "low", "high", "verdict", "decisions", *["differs"] * bool(columns)]
        return tables.table(rows, ["action", "column", "level"][: 3 if columns else 1], shown)

    @cached_property
    def _trial(self) -> Trial:
        return Trial.of(self._rows, self._masks.legal, self._seed)

    def report(self, path: str | os.PathLike[str], *, outcome: str = "total reward") -> None:
        """Write one HTML page for a domain expert. `outcome` says what an episode's return measures."""
        tree, trial = self.tree(self.recommended), None if self.recommended else self._trial
        output.write(path, report.render(self._findings, self._rows, tree, trial, outcome).encode())

    def _index(self, name: str) -> int:
        check_choice("restriction", name, self.restrictions.names)
        return self.restrictions.names.index(name)

    def __repr__(self) -> str:
        advice = self.recommended or "keep current practice, since no policy is shown to beat it"
        reasons = [f"{rule.name}: {why}" for rule in self._findings.rules if (why := rule.estimate.shortfall)]
        conclusion = f"Current practice: {tables.number(self.practice)}. Recommended: {advice}."
        return "\n\n".join(filter(None, [repr(self.summary()), "\n".join(reasons), conclusion]))


def _check(log: object, rules: Restrictions) -> None:
    if not isinstance(log, Log):
        raise InputError(f"`log` must come from csrl_jax.read_log(...), not be a {type(log).__name__}.")
    if others := rules.reads - {"obs"}:
        raise InputError(
            f"A log holds only observations, and these rules read {' and '.join(sorted(others))}."
        )
    if (longest := log.step.max() + 1) > LONGEST_EPISODE:
        raise InputError(
            f"Screening takes episodes of up to {LONGEST_EPISODE:,} steps, and one has {longest:,}."
        )
    if len(log.columns) > MOST_COLUMNS:
        raise InputError(f"Screening takes up to {MOST_COLUMNS} feature columns, not {len(log.columns):,}.")
    points = min(len(log), len(np.unique(log.obs)) * (int(log.logger.max()) + 1)) if log.states else len(log)
    width = len(log.columns) + sum(min(len(words), MOST_WORDS) for words in log.columns.categories.values())
    by_point = 24 * width + len(log.actions) * (64 + len(rules))
    needed = len(log) * (700 + 64 * len(rules)) + points * by_point
    resources.require("Screening this log", needed, "Use a sample of its episodes, or fewer rules.")


@contexts.true_float32()
def masks_at(rules: Restrictions, points: np.ndarray, num_actions: int) -> Masks:
    allowed = np.ones((len(rules), len(points), num_actions), bool)
    legal = np.ones(allowed.shape[1:], bool)
    # Chunks of a few fixed sizes, run without `jit`, reuse the operations that earlier logs compiled.
    size = min(_CHUNK, max(1024, 1 << (len(points) - 1).bit_length()))
    at = jax.vmap(lambda obs: rules.written(View(obs), num_actions), out_axes=(1, 0))
    for start in range(0, len(points), size):
        written, hard = map(np.asarray, at(points.take(np.arange(start, start + size), 0, mode="clip")))
        part, count = slice(start, start + size), len(points) - start
        allowed[:, part], legal[part] = (written & hard)[:, :count], hard[:count]
    empty: Any = ~allowed.any(-1)
    for mask, where in zip(allowed, empty, strict=True):
        mask[where] = legal[where]
    return Masks(allowed, legal, np.array([(mask != legal).any(-1) for mask in allowed]), empty)


def screen(log: Log, rules: Restrictions | None = None, *, seed: int = 0, progress: bool = True) -> Screening:
    """Estimate, from a log alone, what the best policy inside each rule would gain over current practice.

    Policies are chosen and judged on different episodes. They keep to the most usual action where the
    log says little. Without logged probabilities, the estimates assume that the log's columns hold all
    that drove its decisions.

    Args:
        log: from `read_log`.
        rules: from `restrictions`. They may read only the observation.
        seed: decides how the episodes are split.
        progress: show a progress bar for a large log.
    """
    rules = as_restrictions(rules)
    _check(log, rules)
    rules = rules.bound(log.columns, log.actions)
    check_count("seed", seed, least=0)
    masks_at(rules, log.obs[:1], len(log.actions))  # a broken rule fails before the work starts
    rng = np.random.default_rng(seed)
    rows = arrange(log, rng)
    masks = masks_at(rules, rows.obs, len(log.actions))
    if (stuck := rows.point[~masks.legal[rows.point].any(1)]).size:
        obs = rows.obs[stuck[0]]
        advice = f" {NAN_ADVICE}" if np.isnan(obs).any() else ""
        raise InputError(f"The hard mask allows no action at the logged observation {show(obs)}.{advice}")
    shown = progress and len(log) >= _SLOW
    bar = partial(track, description="Screening", console=Console(stderr=True), disable=not shown)
    return Screening(log, rules, *crossfit(rows, rules, masks, rng, bar), rows, masks, seed)
