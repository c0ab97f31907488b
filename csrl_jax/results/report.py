"""The HTML report. Its template escapes every value, and the page loads nothing."""

import base64
import io
import json
from collections.abc import Hashable, Sequence

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from csrl_jax.results import charts, comparison, verdicts
from csrl_jax.results.groups import Group
from csrl_jax.results.tables import number
from csrl_jax.rules.check import without_example

_RETURN = "episode_return"


def image(figure: Figure) -> str:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=120)
    return "data:image/png;base64," + base64.b64encode(content.getvalue()).decode()


def _rows(frame: pd.DataFrame) -> list[dict[Hashable, object]]:
    return frame.reset_index().to_dict("records")


def _section(group: Group) -> dict[str, object]:
    several = len(group.rules) > 1
    return {
        "title": group.noted(group.title),
        "seeds": len(group.seeds),
        "verdicts": _rows(verdicts.verdicts([group], _RETURN)) if several else [],
        "drops": _rows(verdicts.drops([group])),
        "rules": image(charts.rules(group)) if several else None,
        "learners": image(charts.learners(group)) if charts.has_learner_curves(group) else None,
    }


def render(groups: Sequence[Group], statistic: str) -> str:
    config = {**groups[0].config, "warnings": list(map(without_example, groups[0].config["warnings"]))}
    first, *others = dict.fromkeys(group.method for group in groups)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("csrl_jax.results", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters["number"] = number
    return templates.get_template("report.html").render(
        config=config,
        axes=list(groups[0].point),
        statistic=statistic,
        by=groups[0].by,
        summary=_rows(comparison.summary(groups, statistic, None, _RETURN)),
        improvements=[
            row
            for other in others
            for measure in ("final", comparison.WHOLE_RUN[groups[0].by])
            for row in _rows(comparison.improvement(groups, first, other, measure, None, _RETURN))
        ],
        curves=[
            image(charts.returns(groups, variable, None))
            for variable in (_RETURN, "shaped_return", "policy_value")
            if variable in groups[0].data
        ],
        sections=[_section(group) for group in groups],
        config_text=json.dumps(config, indent=2, ensure_ascii=False),
    )
