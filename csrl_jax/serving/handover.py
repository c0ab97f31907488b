"""The page with which a cohort's study is handed over to a domain expert."""

import datetime
from typing import Any, NamedTuple

import jax
import numpy as np

from csrl_jax.logs.log import Log
from csrl_jax.loop.fingerprint import in_chunks, shaped
from csrl_jax.loop.methods import Method
from csrl_jax.loop.state import State
from csrl_jax.results.result import Result
from csrl_jax.rules.rule import View
from csrl_jax.screening import page
from csrl_jax.screening.findings import changes_of
from csrl_jax.screening.proximal import Trial
from csrl_jax.screening.rows import Rows, arrange
from csrl_jax.screening.screening import masks_at
from csrl_jax.screening.tree import grow
from csrl_jax.serving.deployments import Deployments
from csrl_jax.serving.live import Live
from csrl_jax.serving.programs import Observation
from csrl_jax.serving.reader import Reader
from csrl_jax.serving.warm_start import over_rows

_DEPTH, _SAMPLE, _MOST_DEPLOYMENTS = 2, 10_000, 30


class Study(NamedTuple):
    """The parts of a cohort that the page describes. `result` is None until an episode has finished."""

    name: str
    live: Live
    reader: Reader
    deployments: Deployments
    method: Method
    is_warm: bool
    result: Result | None

    def actions(self, state: State, states: Any, k: int, obs: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The greedy ones of restriction k, at a log's observations."""
        live, obs = self.live, shaped(obs.reshape(len(obs), -1), self.reader.spec.obs)
        seen = Observation(obs, self.reader.respond(View(obs))[0])
        actor = live.programs.final(live.settings, states, state.bandit, np.int32(k))
        return in_chunks(
            lambda x: jax.device_get(live.programs.greedy(live.settings, actor, np.int32(k), *x)),
            (seen, steps),
        )


def _history(study: Study, rows: Rows, rng: np.random.Generator) -> list[dict[str, Any]]:
    """Each deployment's policy under `U` beside the one before, at the same logged decisions."""
    sample, names, found, before = (
        np.sort(rng.permutation(len(rows))[:_SAMPLE]),
        study.live.rules.names,
        [],
        None,
    )
    for made in list(study.deployments.made.values())[-_MOST_DEPLOYMENTS:]:
        state = study.deployments.state(made.deployment)
        taken = study.actions(state, state.acting, 0, rows.obs[rows.point[sample]], rows.step[sample])
        mix = np.bincount(taken, minlength=len(rows.log.actions)) / len(taken)
        entry: dict[str, Any] = {
            "made": made,
            "date": made.time and datetime.datetime.fromtimestamp(made.time, datetime.UTC),
            "shares": [(name, share) for name, share in zip(names, made.shares, strict=True) if share],
            "untrained": not made.moves and not study.is_warm,
            "mix": [(rows.log.actions[a], mix[a]) for a in np.argsort(-mix, kind="stable")[:5] if mix[a]],
            "changed": None if before is None else float(np.mean(taken != before)),
            "changes": [] if before is None else changes_of(rows, sample, before, taken)[:3],
        }
        found.append(entry)
        before = None if entry["untrained"] else taken
    return found


def render(study: Study, log: Log, outcome: str) -> str:
    """`log` is the cohort's journal."""
    live, rng = study.live, np.random.default_rng(0)
    rows, k = arrange(log, rng), live.state.bandit.best
    rules = over_rows(study.reader.schema, log).bound(log.columns, log.actions)
    masks, steps = masks_at(rules, rows.obs, len(log.actions)), np.zeros(len(rows.obs), np.int32)
    steps[rows.point] = rows.step
    state = live.learned(k)
    final = study.actions(state, state.learners.states, k, rows.obs, steps)
    tree = grow(rows, rules.only(rules.names[k]), masks.allowed[k], masks.binds[k], _DEPTH, 0, final)
    verdicts = list(study.result.verdicts().reset_index().itertuples()) if study.result else []
    chances = None if log.probability is None else log.probability[log.probability < 1]
    return page.render(
        "csrl_jax.serving",
        "handover.html",
        amount=page.rounding(log.returns.mean(), [tree, *verdicts]),
        place=page.axis(verdicts),
        study=study,
        log=log,
        rules=rules,
        outcome=outcome,
        mean=rows.unit * rows.by_episode(rows.reward * rows.weight).mean() + rows.centre * rows.horizon,
        horizon=rows.horizon * rows.summed,
        tree=tree,
        drawing=page.drawing(tree, log),
        verdicts={x.rule: x for x in verdicts},
        proximal=page.effects(Trial.of(rows, masks.legal, 0)),
        history=_history(study, rows, rng),
        counts=np.bincount(log.action, minlength=len(log.actions)),
        chances=(chances.min(), chances.max()) if chances is not None and chances.size else None,
    )
