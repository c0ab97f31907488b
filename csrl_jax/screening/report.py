"""The screening's page for a domain expert. Its template escapes every value, and it loads nothing."""

import math
from collections.abc import Callable
from typing import Any

import jinja2
import numpy as np

from csrl_jax.logs.log import Log
from csrl_jax.results.tables import number
from csrl_jax.rules.sets import UNRESTRICTED
from csrl_jax.screening import crossfit
from csrl_jax.screening.findings import Findings

_MOST_ACTIONS = 12


def _percent(share: float) -> str:
    if math.isnan(share):
        return "-"
    return "under 1%" if 0 < share < 0.01 else "over 99%" if 0.99 < share < 1 else f"{share:.0%}"


def _rough(value: float) -> str:
    return number(value) if abs(value) >= 1000 else f"{value:.3g}"


def _rounding(findings: Findings) -> Callable[..., str]:
    """Write outcomes to two digits of the narrowest interval, so that none looks more exact than it is."""
    widths = [rule.high - rule.low for rule in findings.rules if rule.high > rule.low]
    width = max(min(widths, default=abs(findings.practice) / 10), abs(findings.practice) / 1e4) or 1
    decimals = max(0, 1 - math.floor(math.log10(width)))
    style = f",.{decimals}f" if decimals < 9 and width < 1e12 else ".3g"
    return lambda value, sign="": format(value, f"{sign}z{style}").replace("-", "\N{MINUS SIGN}")


def _axis(findings: Findings) -> Callable[[float], float]:
    """From a gain to its place, in percent, on an axis that holds zero and every interval."""
    ends = [0, *(end for rule in findings.rules if not rule.shortfall for end in (rule.low, rule.high))]
    low, span = min(ends), (max(ends) - min(ends)) or 1
    return lambda gain: round(4 + 92 * (gain - low) / span, 1)


def _mix(findings: Findings, log: Log) -> list[dict[str, Any]]:
    """The actions that practice or the recommended policy takes most, with their shares."""
    now, then = np.bincount(log.action, minlength=len(log.actions)) / len(log), findings.recommended.mix
    larger = np.maximum(now, then)
    shown = np.sort(np.argsort(-larger, kind="stable")[:_MOST_ACTIONS])
    return [{"label": log.actions[a], "now": now[a], "then": then[a]} for a in shown if larger[a]]


def render(findings: Findings, log: Log, outcome: str) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("csrl_jax.screening", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters.update(
        rough=_rough, number=number, percent=_percent, amount=_rounding(findings), place=_axis(findings)
    )
    return templates.get_template("report.html").render(
        findings=findings,
        best=findings.recommended,
        log=log,
        outcome=outcome,
        mix=_mix(findings, log),
        cut_short=int((log.last & ~log.terminated & (log.step < findings.horizon - 1)).sum()),
        censored=int(log.censored.sum()),
        unrestricted=UNRESTRICTED,
        folds=crossfit.FOLDS,
    )
