"""The screening's page for a domain expert. Its template escapes every value, and it loads nothing."""

import math
from collections.abc import Callable, Iterator

import jinja2
import numpy as np

from csrl_jax.logs.log import Log
from csrl_jax.results.tables import number
from csrl_jax.rules.sets import UNRESTRICTED
from csrl_jax.screening import crossfit
from csrl_jax.screening.findings import Finding, Findings
from csrl_jax.screening.intervals import Estimate
from csrl_jax.screening.rows import Rows
from csrl_jax.screening.search import Node
from csrl_jax.screening.tree import Tree, condition

_MOST_ACTIONS = 12


def _percent(share: float) -> str:
    if math.isnan(share):
        return "-"
    return "under 1%" if 0 < share < 0.01 else "over 99%" if 0.99 < share < 1 else f"{share:.0%}"


def _rough(value: float) -> str:
    return number(value) if abs(value) >= 1000 else f"{value:.3g}"


def _rounding(practice: float, estimates: list[Estimate]) -> Callable[..., str]:
    """Write outcomes to two digits of the narrowest interval, so that none looks more exact than it is."""
    widths = [each.high - each.low for each in estimates if each.high > each.low]
    width = max(min(widths, default=abs(practice) / 10), abs(practice) / 1e6) or 1
    decimals = max(0, 1 - math.floor(math.log10(width)))
    style = f",.{decimals}f" if decimals < 9 and width < 1e12 else ".3g"
    return lambda value, sign="": format(value, f"{sign}z{style}").replace("-", "\N{MINUS SIGN}")


def _axis(estimates: list[Estimate]) -> Callable[[float], float]:
    """From a gain to its place, in percent, on an axis that holds zero and every interval."""
    ends = [0, *(end for each in estimates if not each.shortfall for end in (each.low, each.high))]
    low, span = min(ends), (max(ends) - min(ends)) or 1
    return lambda gain: round(4 + 92 * (gain - low) / span, 1)


def _mix(best: Finding, log: Log) -> list[dict[str, object]]:
    """The actions that practice or the policy takes most, with their shares."""
    now = np.bincount(log.action, minlength=len(log.actions)) / len(log)
    larger = np.maximum(now, best.mix)
    shown = np.sort(np.argsort(-larger, kind="stable")[:_MOST_ACTIONS])
    return [{"label": log.actions[a], "now": now[a], "then": best.mix[a]} for a in shown if larger[a]]


def _drawing(
    node: Node | int, tree: Tree, log: Log, shares: Iterator[tuple[float, float]]
) -> dict[str, object]:
    if not isinstance(node, Node):
        return {
            "action": tree.choices[node],
        } | dict(zip(("share", "overruled"), next(shares), strict=True))
    sides = ((True, node.yes), (False, node.no))
    return {
        "branches": [
            (condition(node.split, holds, log.columns), _drawing(x, tree, log, shares)) for holds, x in sides
        ]
    }


def render(findings: Findings, rows: Rows, tree: Tree, outcome: str) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("csrl_jax.screening", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    log, best, estimates = rows.log, findings.recommended, [rule.estimate for rule in findings.rules]
    amount = _rounding(findings.practice, estimates)
    templates.filters.update(
        rough=_rough, number=number, percent=_percent, amount=amount, place=_axis(estimates)
    )
    return templates.get_template("report.html").render(
        findings=findings,
        best=best,
        log=log,
        rows=rows,
        tree=tree,
        drawing=_drawing(tree.root, tree, log, zip(tree.shares, tree.overruled, strict=True)),
        outcome=outcome,
        mix=best and _mix(best, log),
        cut_short=int((rows.last & ~rows.ends).sum()),
        unrestricted=UNRESTRICTED,
        folds=crossfit.FOLDS,
    )
