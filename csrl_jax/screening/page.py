"""What the pages for a domain expert share. Their templates escape every value, and load nothing."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import jinja2

from csrl_jax.logs.log import Log
from csrl_jax.results.tables import number
from csrl_jax.rules.sets import UNRESTRICTED
from csrl_jax.screening.proximal import Trial, notable
from csrl_jax.screening.search import Node
from csrl_jax.screening.tree import Tree, condition

_MOST_COMPARED = 400
"""Pairs of an action and a column that a page searches for an effect that varies."""


class Interval(Protocol):
    @property
    def low(self) -> float: ...

    @property
    def high(self) -> float: ...


def _percent(share: float) -> str:
    if math.isnan(share):
        return "-"
    return "under 1%" if 0 < share < 0.01 else "over 99%" if 0.99 < share < 1 else f"{share:.0%}"


def _rough(value: float) -> str:
    return number(value) if abs(value) >= 1000 else f"{value:.3g}"


def rounding(level: float, intervals: Sequence[Interval]) -> Callable[..., str]:
    """Write outcomes to two digits of the narrowest interval, so that none looks more exact than it is."""
    widths = [each.high - each.low for each in intervals if each.high > each.low]
    width = max(min(widths, default=abs(level) / 10), abs(level) / 1e6) or 1
    decimals = max(0, 1 - math.floor(math.log10(width)))
    style = f",.{decimals}f" if decimals < 9 and width < 1e12 else ".3g"
    return lambda value, sign="": format(value, f"{sign}z{style}").replace("-", "\N{MINUS SIGN}")


def axis(intervals: Sequence[Interval]) -> Callable[[float], float]:
    """From a gain to its place, in percent, on an axis that holds zero and every interval."""
    ends = [0, *(end for each in intervals for end in (each.low, each.high) if math.isfinite(end))]
    low, span = min(ends), (max(ends) - min(ends)) or 1
    return lambda gain: round(4 + 92 * (gain - low) / span, 1)


def drawing(tree: Tree, log: Log) -> dict[str, object]:
    def draw(node: Node | int, shares: Iterator[tuple[float, float]]) -> dict[str, object]:
        if not isinstance(node, Node):
            return {"action": tree.choices[node]} | dict(
                zip(("share", "overruled"), next(shares), strict=True)
            )
        sides = ((True, node.yes), (False, node.no))
        return {"branches": [(condition(node.split, x, log.columns), draw(y, shares)) for x, y in sides]}

    return draw(tree.root, zip(tree.shares, tree.overruled, strict=True))


def effects(trial: Trial) -> dict[str, object]:
    """What the macro `effects` takes."""
    searched = len(trial.columns) * (len(trial.labels) - 1) <= _MOST_COMPARED
    found = [x for x in (notable(trial, 0) if searched else trial.effects((), 0)) if math.isfinite(x.effect)]
    return {
        "rows": found,
        "reference": trial.labels[0],
        "searched": searched,
        "lacking": len(trial.labels) - 1 - sum(not x.column for x in found),
        "amount": rounding(0, found),
        "place": axis(found),
    }


def render(package: str, name: str, **values: Any) -> str:
    """The template `name` of a `package`. It may extend `page.html`, and import from `macros.html`."""
    loaders = [jinja2.PackageLoader(each, ".") for each in (package, "csrl_jax.screening")]
    templates = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters.update(rough=_rough, number=number, percent=_percent)
    templates.filters.update({key: values[key] for key in ("amount", "place") if key in values})
    templates.globals["unrestricted"] = UNRESTRICTED
    return templates.get_template(name).render(**values)
