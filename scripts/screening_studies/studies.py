"""The studies: each screens many simulated logs of one problem, and compares them with the truth."""

import bisect
import dataclasses
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd

import csrl_jax as csrl
from csrl_jax.logs.log import Log
from csrl_jax.screening.search import decide
from csrl_jax.screening.tree import Tree
from scripts.screening_studies import cases, designs, problems
from scripts.screening_studies.cases import Messages, Served
from scripts.screening_studies.problems import CartPole, Dosing, Finite, Problem


class Study(NamedTuple):
    """Each log is screened once for each entry of `probabilities`, which says whether it is read with them.

    `must` is what screening has to do: "answer", "decline" or "either".
    """

    problem: Callable[[], Problem]
    episodes: int
    logs: int = 200
    probabilities: tuple[bool, ...] = (True, False)
    must: str = "answer"


def _case(problem: Callable[[], Problem], episodes: int, must: str = "answer", logged: bool = True) -> Study:
    return Study(problem, episodes, 100, (logged,), must)


def _never_followed() -> Finite:
    """Practice never takes action 2 in states 0 to 2, where the rule demands it."""
    ward = problems.ward()
    policy = ward.policy * ((np.arange(12)[:, None] > 2) | (np.arange(3) < 2))
    rules = csrl.restrictions(never=lambda state: (jnp.arange(3) == 2) | (state > 2))
    return dataclasses.replace(ward, policy=policy / policy.sum(1, keepdims=True), rules=rules)


def _sepsis_with_a_known_gain() -> Finite:
    """ICU-Sepsis with a second rule, which leaves one policy, whose exact gain is just over 0.04.

    That policy takes the clinicians' most usual action, but in the first few hundred states the best of
    the actions that they take at least a tenth of the time.
    """
    sepsis = problems.icu_sepsis()
    moves, rewards = sepsis.moves[..., :713], (sepsis.moves * sepsis.rewards).sum(-1)
    chain = np.einsum("sa,san->sn", sepsis.policy, moves)
    q = rewards + moves @ np.linalg.solve(np.eye(713) - chain, (sepsis.policy * rewards).sum(1))
    usual = sepsis.policy.argmax(1)
    best = np.where(sepsis.policy >= np.minimum(0.1, sepsis.policy.max(1, keepdims=True)), q, -1).argmax(1)
    tables = [np.where(np.arange(713) < count, best, usual) for count in range(714)]
    table = tables[bisect.bisect(tables, 0.04, key=lambda table: sepsis.value(table.take) - sepsis.practice)]
    rules = csrl.restrictions(
        moderate=lambda state: jnp.arange(25) % 5 < 2,
        known=lambda state: jnp.arange(25) == jnp.asarray(table)[state],
    )
    return dataclasses.replace(sepsis, rules=rules)


STUDIES = {
    "traits": _case(partial(Messages, trait=1), 2000),
    "curved": _case(cases.curved, 4000, logged=False),
    "fixed": _case(partial(cases.curved, 1), 4000, "decline", logged=False),
    "drift": Study(cases.drift, 3000, 100),
    "rare": _case(cases.rare, 3000, "either"),
    "drop-out": _case(cases.drop_out, 1500),
    "clean": _case(cases.clean, 3000),
    "wild": _case(partial(cases.wild, "x0", -9999), 3000),
    "irrelevant": _case(partial(cases.clean, 22), 3000),
    "skewed": _case(cases.skewed, 3000, "either"),
    "study": _case(Messages, 2000),
    "pilot": _case(Messages, 120),
    "many rules": _case(cases.many_rules, 2000),
    "shifted pilot": _case(partial(Messages, shift=5000), 120),
    "wild reward": _case(partial(cases.wild, "reward", 5432.1), 3000, "either"),
    "rare effect": _case(partial(cases.rare, 0.015), 3000, "either"),
    "rare by measure": _case(cases.rare_by_measure, 3000, "either", logged=False),
    "skewed and uneven": _case(cases.skewed_and_uneven, 3000, "either"),
    "unmeasured": _case(cases.unmeasured, 3000, logged=False),
    "steeply curved": _case(partial(cases.curved, 0.9), 4000, "either", logged=False),
    "moods": _case(cases.Moods, 1000),
    "sites": _case(designs.sites, 4000, logged=False),
    "dated": _case(designs.dated, 3000, logged=False),
    "batches": _case(designs.batches, 3000),
    "persistent": _case(partial(designs.persistent, 0.9), 600),
    "parallel arms": _case(partial(designs.persistent, 1), 600),
    "slow harm": _case(designs.slow_harm, 150),
    "crossed": _case(cases.crossed, 4000, logged=False),
    "sloped": _case(cases.sloped, 3000, logged=False),
    "protocol": _case(cases.protocol, 3000, "decline", logged=False),
    "pilot with traits": Study(partial(Messages, trait=1), 120, 50, (True,)),
    "weak traits": Study(partial(Messages, trait=0.2), 300, 50, (True,)),
    "traits, no effect": Study(partial(Messages, effect=0, trait=1), 300, 50, (True,)),
    "hidden fatigue": _case(partial(Messages, hidden=True), 300),
    "traits, drop-out": Study(partial(Messages, trait=1, leaving=0.2), 300, 50, (True,)),
    "staggered": Study(partial(Messages, staggered=True), 300, 50, (True,)),
    "planted": _case(cases.planted, 4000),
    "journal": Study(partial(Served, trait=1, days=8), 600, 50, (True,)),
    "journal, no effect": Study(partial(Served, effect=0, days=1), 2000, 50, (True,)),
    "ward": Study(problems.ward, 500, 100, (True,)),
    "river": Study(problems.river, 500, 100, (True,)),
    "dosing": Study(Dosing, 500, 100),
    "no effect": Study(partial(problems.ward, effect=0), 500, 100, (False,)),
    "never followed": Study(_never_followed, 500, 50, must="either"),
    "sepsis": Study(_sepsis_with_a_known_gain, 20_000, 50, (False,)),
    "small sepsis": Study(problems.icu_sepsis, 300, 100, (False,), "either"),
    "poor cartpole": Study(partial(CartPole, (0, 0, 1, 0), 0.3), 150, 10, (False,), "either"),
    "fair cartpole": Study(partial(CartPole, (0, 0, 1, 0.5), 0.5), 150, 10, (False,), "either"),
    "good cartpole": Study(partial(CartPole, (0.05, 0.1, 1, 0.5), 0.3), 150, 10, (False,), "either"),
}


@cache
def _problem(name: str) -> Problem:
    return STUDIES[name].problem()


def _logs(name: str, seed: int) -> Iterator[tuple[Log, float]]:
    """One log in each way of reading it, with the true value of its practice."""
    study, problem = STUDIES[name], _problem(name)
    if isinstance(problem, Served):
        yield problem.journal(study.episodes, seed)
        return
    frame = problem.frame(study.episodes, np.random.default_rng(seed))
    for logged in study.probabilities:
        probability = "probability" if logged else None
        yield csrl.read_log(frame, problem.actions, probability=probability), problem.practice


def _is_planted(tree: Tree) -> bool:
    """Whether it reads only the planted rule's two columns, and agrees with it on 95% of people."""
    obs = np.random.default_rng(0).normal(size=(10_000, len(tree.columns or ()))).astype(np.float32)
    actions = decide(tree.root, obs)
    reads_others = (actions != decide(tree.root, obs * (np.arange(obs.shape[1]) < 2))).any()
    return not reads_others and np.mean(actions == cases.planted().rewards(obs).argmax(1)) >= 0.95


def trial(name: str, seed: int) -> list[dict[str, Any]]:
    """Screen one log. For each way of reading it, each restriction and the tree get a row."""
    problem, rows = _problem(name), []
    for log, practice in _logs(name, seed):
        found = csrl.screen(log, problem.rules, progress=False)
        judged: dict[str, Any] = {rule.name: rule.estimate for rule in found._findings.rules}
        judged["tree"] = tree = found.tree()
        for rule, each in judged.items():
            act = problems.acting(found, problem.rules, tree if rule == "tree" else rule)
            rows.append(
                {"study": name, "seed": seed, "probabilities": log.probability is not None, "rule": rule}
                | {"recommended": rule == found.recommended, "practice": practice}
                | {"value": problem.value(act) if rule == "U" or not each.shortfall else np.nan}
                | {
                    field: getattr(each, field, "")
                    for field in ("gain", "low", "high", "method", "shortfall")
                }
            )
        rows[-1]["recovered"] = float(_is_planted(tree)) if name == "planted" else np.nan
    return rows


def intervals(trials: pd.DataFrame) -> pd.DataFrame:
    """By study, reading and rule: the share of logs with an interval, and how those fared."""
    truth, answered = trials["value"] - trials["practice"], trials["gain"].notna()
    each = trials.assign(
        answered=answered,
        covered=((trials["low"] <= truth) & (truth <= trials["high"])).astype(float).where(answered),
        better=trials["low"] > 0,
        false=_is_false(trials),
        narrow=trials["method"] == "narrow",
        true_gain=truth,
        bias=trials["gain"] - truth,
        width=trials["high"] - trials["low"],
    ).groupby(["study", "probabilities", "rule"], sort=False)
    columns = ["answered", "covered", "better", "false", "narrow", "true_gain", "bias", "width", "recovered"]
    return each[columns].mean().assign(logs=each.size())


def _is_false(trials: pd.DataFrame) -> pd.Series:
    truth = (trials["value"] - trials["practice"]).round(9)
    return ((trials["low"] > 0) & (truth <= 0)) | ((trials["high"] < 0) & (truth >= 0))


def safety(trials: pd.DataFrame) -> pd.DataFrame:
    """By study and reading: the true value of following the advice, and how often any verdict is false.

    It is safe if that value is within 1% of current practice, or better.
    """
    # The rule `known` comes from the true model. Where it won, the best of the others takes its place.
    own = trials[~trials["rule"].isin(["known", "tree"])].assign(false=_is_false(trials))
    logs = ["study", "probabilities", "seed"]
    own["false"] = own.groupby(logs)["false"].transform("any")
    chosen = own.sort_values(["recommended", "low"], ascending=False).drop_duplicates(logs).sort_index()
    value = chosen["value"].where(chosen["low"] > 0, chosen["practice"])
    return (
        chosen.assign(value=value, safe=value >= chosen["practice"] - 0.01 * chosen["practice"].abs())
        .groupby(["study", "probabilities"], sort=False)
        .agg(
            practice=("practice", "mean"),
            mean=("value", "mean"),
            worst=("value", "min"),
            safe=("safe", "mean"),
            false=("false", "mean"),
            logs=("safe", "size"),
        )
    )
