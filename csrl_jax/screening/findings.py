"""What a screening found, as plain numbers for its summary and its report."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from csrl_jax.logs.log import Log
from csrl_jax.rules.sets import UNRESTRICTED, Restrictions
from csrl_jax.screening.intervals import Estimate
from csrl_jax.screening.rows import Rows

_CHANGES, _LEAST_SHARE = 5, 0.03
_LEAST_EPISODES = 10
"""A change that concerns fewer is not described, since its typical values could be one person's."""


class Masks(NamedTuple):
    """By point: each rule in the hard mask `bool[K, P, A]`, that mask `bool[P, A]`, two `bool[K, P]`."""

    allowed: np.ndarray
    legal: np.ndarray
    binds: np.ndarray
    empty: np.ndarray


class Change(NamedTuple):
    """A way in which a policy departs from the most usual action.

    Attributes:
        share: of all logged decisions.
        states: the commonest numbered states in which it does so.
        columns: for measurements, the most distinctive columns: each name, and its typical value there
            and overall. For words, the second is the commonest word there and the third is None.
    """

    usual: Hashable
    instead: Hashable
    share: float
    states: list[int]
    columns: list[tuple[str, str | float, float | None]]


class Finding(NamedTuple):
    """One restriction. Shares are of the logged decisions.

    Attributes:
        followed: the share that it allows, among those at which it binds.
        empty: the share at which it allows nothing, so that every legal action is used.
        departs: the share at which its policy does not take the most usual action.
        mix: `float[A]`, the share at which its policy takes each action.
    """

    name: str
    description: str
    binds: float
    obeyed: float
    followed: float
    empty: float
    departs: float
    mix: np.ndarray
    changes: list[Change]
    estimate: Estimate


class Findings(NamedTuple):
    """A whole screening.

    Attributes:
        hard: the hard mask's description; None if there is no such mask.
        illegal: the share of logged decisions that the hard mask forbids.
    """

    practice: float
    rules: list[Finding]
    hard: str | None
    illegal: float

    @property
    def recommended(self) -> Finding | None:
        """The first of the highest lower bounds, if any is above zero."""
        better = [rule for rule in self.rules if rule.estimate.verdict == "better"]
        return max(better, key=lambda rule: rule.estimate.low, default=None)


def _telling(
    log: Log, there: np.ndarray, everywhere: np.ndarray
) -> list[tuple[str, str | float, float | None]]:
    found: list[tuple[float, tuple[str, str | float, float | None]]] = []
    for name, *both in zip(log.columns, there.T, everywhere.T, strict=True):
        here, overall = (x[~np.isnan(x)] for x in both)
        if len(here) < max(_LEAST_EPISODES, len(there) / 2):
            continue
        if words := log.columns.categories.get(name):
            word = np.bincount(here.astype(int)).argmax()
            share = np.mean(here == word)
            found.append(
                (2 * (share - np.mean(overall == word)) * (share > 2 / 3), (name, words[word], None))
            )
        else:
            typical = float(np.median(here))
            rank = (np.mean(overall < typical) + np.mean(overall <= typical)) / 2
            distance = 2.5 * abs(rank - 0.5) * (typical != np.median(overall))
            found.append((distance, (name, typical, float(np.median(overall)))))
    return [said for distance, said in sorted(found, key=lambda each: -each[0])[:2] if distance >= 0.25]


def changes_of(rows: Rows, sample: np.ndarray, usual: np.ndarray, taken: np.ndarray) -> list[Change]:
    """The commonest ways in which the actions `taken` differ from the `usual`, at a `sample` of the rows."""
    log, obs, episode = rows.log, rows.obs[rows.point[sample]], rows.episode[sample]
    pairs = np.where(usual == taken, -1, usual * len(log.actions) + taken)
    kinds, counts = np.unique(pairs[pairs >= 0], return_counts=True)
    changes = []
    commonest = np.argsort(-counts, kind="stable")[:_CHANGES]
    for kind in kinds[commonest[counts[commonest] >= _LEAST_SHARE * counts.sum()]]:
        there, states, columns = obs[pairs == kind], [], []
        if len(np.unique(episode[pairs == kind])) < _LEAST_EPISODES:
            continue
        if log.states:
            seen, visits = np.unique(there, return_counts=True)
            states = seen[np.argsort(-visits, kind="stable")].tolist()
        else:
            columns = _telling(log, there, obs)
        before, after = divmod(int(kind), len(log.actions))
        changes.append(
            Change(log.actions[before], log.actions[after], len(there) / len(obs), states, columns)
        )
    return changes


def collect(
    rows: Rows,
    rules: Restrictions,
    masks: Masks,
    estimates: Sequence[Estimate],
    *,
    practice: float,
    sample: np.ndarray,
    usual: np.ndarray,
    policies: np.ndarray,
) -> Findings:
    """At a `sample: int[M]` of the rows, `usual: int[M]` and `policies: int[K, M]` are the actions."""
    found = []
    for k, (name, rule, estimate) in enumerate(zip(rules.names, rules.rules, estimates, strict=True)):
        obeyed, bound = masks.allowed[k, rows.point, rows.action], masks.binds[k, rows.point]
        described = rule.description if rule else ""
        found.append(
            Finding(
                name=name,
                description="Every legal action is allowed." if name == UNRESTRICTED else described,
                binds=float(bound.mean()),
                obeyed=float(obeyed.mean()),
                followed=float(obeyed[bound].mean()) if bound.any() else np.nan,
                empty=float(masks.empty[k, rows.point].mean()),
                departs=float((policies[k] != usual).mean()),
                mix=np.bincount(policies[k], minlength=len(rows.log.actions)) / len(sample),
                changes=changes_of(rows, sample, usual, policies[k]),
                estimate=estimate,
            )
        )
    hard = None if rules.hard is None else rules.hard.description
    return Findings(practice, found, hard, float((~masks.legal[rows.point, rows.action]).mean()))
