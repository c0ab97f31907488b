"""What a screening found, as plain numbers for its summary and its report."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from csrl_jax.logs.log import Log
from csrl_jax.rules.sets import UNRESTRICTED, Restrictions
from csrl_jax.screening.crossfit import Estimate
from csrl_jax.screening.evaluation import Problem

TOO_LITTLE_DATA = "too little data"
_CHANGES = 5


class Change(NamedTuple):
    """A way in which a policy departs from the most usual action.

    Attributes:
        share: of all logged decisions.
        states: the commonest numbered states in which it does so.
        columns: for measurements, the most distinctive columns: each name, median there, and overall median.
    """

    usual: Any
    instead: Any
    share: float
    states: list[int]
    columns: list[tuple[str, float, float]]


class Finding(NamedTuple):
    """One restriction. Shares are of the logged decisions; the other numbers are those of `Estimate`.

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
    gain: float
    low: float
    high: float
    value_error: float
    effective_episodes: float
    unsupported: float
    shortfall: str

    @property
    def verdict(self) -> str:
        if self.shortfall:
            return TOO_LITTLE_DATA
        return "better" if self.low > 0 else "worse" if self.high < 0 else "unclear"


class Findings(NamedTuple):
    """A whole screening.

    Attributes:
        hard: the hard mask's description; None if there is no such mask.
        illegal: the share of logged decisions that the hard mask forbids.
        horizon, limited: as in `Problem`.
    """

    practice: float
    rules: list[Finding]
    hard: str | None
    illegal: float
    horizon: int
    limited: bool

    @property
    def recommended(self) -> Finding:
        """The first of the highest lower bounds. The first restriction counts as 0 if it has none."""
        first, *others = self.rules
        lows = np.nan_to_num([rule.low for rule in others], nan=-np.inf)
        return self.rules[int(np.argmax([np.nan_to_num(first.low), *lows]))]


def _changes(log: Log, usual: np.ndarray, taken: np.ndarray) -> list[Change]:
    pairs = np.where(usual == taken, -1, usual * len(log.actions) + taken)
    kinds, counts = np.unique(pairs[pairs >= 0], return_counts=True)
    sample, changes = log.obs[:: 1 + len(log) // 20_000], []
    for kind in kinds[np.argsort(-counts, kind="stable")[:_CHANGES]]:
        there, states, columns = log.obs[pairs == kind], [], []
        if log.states:
            seen, visits = np.unique(there, return_counts=True)
            states = seen[np.argsort(-visits, kind="stable")].tolist()
        else:
            here, overall = np.median(there, 0), np.median(sample, 0)
            distance = np.abs(here - overall) / np.maximum(sample.std(0, dtype=float), 1e-30)
            telling = [c for c in np.argsort(-distance)[:2] if distance[c] >= 0.25]
            columns = [(log.columns[c], float(here[c]), float(overall[c])) for c in telling]
        before, after = divmod(int(kind), len(log.actions))
        changes.append(
            Change(log.actions[before], log.actions[after], len(there) / len(log), states, columns)
        )
    return changes


def collect(
    problem: Problem,
    rules: Restrictions,
    estimates: Sequence[Estimate],
    *,
    allowed: np.ndarray,
    legal: np.ndarray,
    binds: np.ndarray,
    empty: np.ndarray,
) -> Findings:
    """The masks are by point: `allowed: bool[K, P, A]`, `legal: bool[P, A]`, and two of `bool[K, P]`."""
    log, point = problem.log, problem.features.point
    usual, found = problem.features.probabilities.argmax(1)[point], []
    for k, (name, rule, estimate) in enumerate(zip(rules.names, rules.rules, estimates, strict=True)):
        obeyed, bound, taken = allowed[k, point, log.action], binds[k, point], estimate.policy[point]
        described = rule.description if rule else ""
        found.append(
            Finding(
                name=name,
                description="Every legal action is allowed." if name == UNRESTRICTED else described,
                binds=float(bound.mean()),
                obeyed=float(obeyed.mean()),
                followed=float(obeyed[bound].mean()) if bound.any() else np.nan,
                empty=float(empty[k, point].mean()),
                departs=float((taken != usual).mean()),
                mix=np.bincount(taken, minlength=len(log.actions)) / len(log),
                changes=_changes(log, usual, taken),
                **{field: getattr(estimate, field) for field in Finding._fields if field in Estimate._fields},
            )
        )
    return Findings(
        practice=float(log.returns.mean()),
        rules=found,
        hard=None if rules.hard is None else rules.hard.description,
        illegal=float((~legal[point, log.action]).mean()),
        horizon=problem.horizon,
        limited=problem.limited,
    )
