"""The screening's page for a domain expert."""

import numpy as np

from csrl_jax.logs.log import Log
from csrl_jax.screening import crossfit, page
from csrl_jax.screening.findings import Finding, Findings
from csrl_jax.screening.proximal import Trial
from csrl_jax.screening.rows import Rows
from csrl_jax.screening.tree import Tree

_MOST_ACTIONS = 12


def _mix(best: Finding, log: Log) -> list[dict[str, object]]:
    """The actions that practice or the policy takes most, with their shares."""
    now = np.bincount(log.action, minlength=len(log.actions)) / len(log)
    larger = np.maximum(now, best.mix)
    shown = np.sort(np.argsort(-larger, kind="stable")[:_MOST_ACTIONS])
    return [{"label": log.actions[a], "now": now[a], "then": best.mix[a]} for a in shown if larger[a]]


def render(findings: Findings, rows: Rows, tree: Tree, trial: Trial | None, outcome: str) -> str:
    """The effects in a `trial` are shown in place of a recommendation."""
    log, best, estimates = rows.log, findings.recommended, [rule.estimate for rule in findings.rules]
    return page.render(
        "csrl_jax.screening",
        "report.html",
        amount=page.rounding(findings.practice, estimates),
        place=page.axis(estimates),
        findings=findings,
        best=best,
        log=log,
        rows=rows,
        tree=tree,
        drawing=page.drawing(tree, log),
        proximal=trial and page.effects(trial),
        outcome=outcome,
        mix=best and _mix(best, log),
        cut_short=int((rows.last & ~rows.ends).sum()),
        folds=crossfit.FOLDS,
    )
