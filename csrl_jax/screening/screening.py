"""Screening rules on a log: the best policy that it supports inside each, and that policy's gain."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from csrl_jax.base import contexts, resources
from csrl_jax.base.errors import InputError, check_choice, check_count
from csrl_jax.base.masks import masked_argmax
from csrl_jax.logs.log import Log
from csrl_jax.policy.greedy import Policy
from csrl_jax.results import output, tables
from csrl_jax.rules.check import show
from csrl_jax.rules.rule import View
from csrl_jax.rules.sets import Restrictions, as_restrictions
from csrl_jax.screening import crossfit, improvement, report
from csrl_jax.screening.evaluation import Problem
from csrl_jax.screening.features import MOST_CENTRES, Features, Measurements, States
from csrl_jax.screening.findings import Findings, collect

LONGEST_EPISODE, MOST_COLUMNS = 10_000, 500
_CHUNK = 8192


@dataclass(frozen=True)
class _Ranking:
    """The part of a learner that a `Policy` calls, for restriction k of some fixed scores."""

    scores: Callable[[Any], Array]
    k: int

    def at_step(self, state: Any, step: Any) -> Any:
        return state

    def greedy(self, state: Any, obs: Any, allowed: Array) -> Array:
        return masked_argmax(self.scores(obs)[self.k], allowed)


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
    _scores: Callable[[Any], Array]

    @property
    def practice(self) -> float:
        """The mean return of the logged episodes."""
        return self._findings.practice

    @property
    def values(self) -> np.ndarray:
        """`float[K]`: the estimated return of each restriction's policy, or NaN for too little data."""
        return self.practice + np.array([rule.gain for rule in self._findings.rules])

    @property
    def errors(self) -> np.ndarray:
        """`float[K]`: the standard errors of `values`."""
        return np.array([rule.value_error for rule in self._findings.rules])

    @property
    def recommended(self) -> str:
        """The restriction whose gain has the highest lower bound. Without evidence for another, it is `U`."""
        return self._findings.recommended.name

    def summary(self) -> tables.Table:
        """A row per restriction.

        `binds` is the share of logged decisions at which it forbids a legal action, and `obeyed` the
        share that it allows. `gain` is its policy's return less that of current practice, with a 95%
        interval from `low` to `high`. `verdict` is better, worse, unclear or too little data.
        """
        columns = ["binds", "obeyed", "value", "gain", "low", "high", "verdict"]
        rows = [
            rule._asdict() | {"rule": rule.name, "value": self.practice + rule.gain, "verdict": rule.verdict}
            for rule in self._findings.rules
        ]
        return tables.table(rows, ["rule"], columns)

    @contexts.true_float32()
    def actions(self, obs: Any) -> Array:
        """`int32[K]`: each restriction's action at one raw observation, as a pure JAX function.

        Where the hard mask allows nothing it gives 0. `policy` reports that case.
        """
        obs = jnp.asarray(obs)
        allowed = self.restrictions.at_observation(obs, len(self.log.actions))
        return masked_argmax(self._scores(obs), allowed)

    def policy(self, restriction: str | None = None) -> Policy:
        """A restriction's policy, by default the recommended one. It gives indices into `log.actions`."""
        name = self.recommended if restriction is None else restriction
        check_choice("restriction", name, self.restrictions.names)
        ranking: Any = _Ranking(self._scores, self.restrictions.names.index(name))
        example = View(jax.ShapeDtypeStruct(self.log.obs.shape[1:], self.log.obs.dtype))
        rules, log = self.restrictions.only(name), self.log
        return Policy(ranking, (), rules, len(log.actions), None, example, 0, log.columns, log.actions)

    def report(self, path: str | os.PathLike[str], *, outcome: str = "total reward") -> None:
        """Write one HTML page for a domain expert. `outcome` says what an episode's return measures."""
        output.write(path, report.render(self._findings, self.log, outcome).encode())

    def __repr__(self) -> str:
        practice = tables.number(self.practice)
        return f"{self.summary()!r}\n\nCurrent practice: {practice}. Recommended: {self.recommended}."


def _check(log: Any, rules: Restrictions) -> None:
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
    points = len(np.unique(log.obs)) if log.states else len(log)
    width = 0 if log.states else 4 * (len(log.columns) + MOST_CENTRES)
    needed = 300 * len(log) + points * (width + 24 * len(rules) + len(log.actions) * (48 + len(rules)))
    if needed > (free := resources.host_bytes()):
        raise InputError(
            f"Screening this log needs about {resources.gibibytes(needed)}, and {resources.gibibytes(free)} "
            "is free. Use a sample of its episodes, or fewer rules."
        )


@contexts.true_float32()
def _masks(rules: Restrictions, points: np.ndarray, num_actions: int) -> tuple[np.ndarray, np.ndarray]:
    """Each rule inside the hard mask, `bool[K, P, A]`, and the hard mask, `bool[P, A]`."""
    # Chunks of a few fixed sizes, run without `jit`, reuse the operations that earlier logs compiled.
    size = min(_CHUNK, max(1024, 1 << (len(points) - 1).bit_length()))
    at = jax.vmap(lambda obs: rules.written(View(obs), num_actions), out_axes=(1, 0))
    inside = np.empty((len(rules), len(points), num_actions), bool)
    legal = np.empty(inside.shape[1:], bool)
    for start in range(0, len(points), size):
        written, hard = map(np.asarray, at(points.take(np.arange(start, start + size), 0, mode="clip")))
        part, count = slice(start, start + size), len(points) - start
        inside[:, part], legal[part] = (written & hard)[:, :count], hard[:count]
    return inside, legal


def screen(log: Log, rules: Restrictions | None = None, *, seed: int = 0) -> Screening:
    """Estimate, from a log alone, what the best policy inside each rule would gain over current practice.

    Policies are chosen and judged on different episodes. They keep to the most usual action where the
    log says little. The estimates assume that the log's columns hold all that drove its decisions.

    Args:
        log: from `read_log`.
        rules: from `restrictions`. They may read only the observation.
        seed: decides how the episodes are split.
    """
    rules = as_restrictions(rules)
    _check(log, rules)
    rules = rules.bound(log.columns, log.actions)
    check_count("seed", seed, least=0)
    _masks(rules, log.obs[:1], len(log.actions))  # a broken rule fails before the work starts
    rng = np.random.default_rng(seed)
    features: Features = States(log) if log.states else Measurements(log, rng)
    allowed, legal = _masks(rules, features.points, len(log.actions))
    if (stuck := ~np.asarray(legal.any(1))[features.point]).any():
        raise InputError(
            f"The hard mask allows no action at the logged observation {show(log.obs[stuck][0])}."
        )
    empty: Any = ~allowed.any(-1)
    for mask, where in zip(allowed, empty, strict=True):
        mask[where] = legal[where]
    binds = np.array([(mask != legal).any(-1) for mask in allowed])

    problem = Problem(log, features)
    estimates = crossfit.estimate(problem, allowed, binds, rng)
    lookup = features.lookup(np.stack([each.advantages.coefficients for each in estimates]))
    doubts = np.array([[each.advantages.doubt] for each in estimates], np.float32)

    def scores(obs: Any) -> Array:
        if jnp.shape(obs) != log.obs.shape[1:]:
            raise InputError(
                f"The observation has shape {jnp.shape(obs)}; the log's have {log.obs.shape[1:]}."
            )
        advantages, probabilities, support = lookup(jnp.asarray(obs))
        return improvement.scores(advantages, doubts, probabilities, support, jnp)

    findings = collect(problem, rules, estimates, allowed=allowed, legal=legal, binds=binds, empty=empty)
    return Screening(log, rules, findings, scores)
