"""What a rehearsal found: its tables, its figure and its page."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from csrl_jax.results import output, tables
from csrl_jax.results.result import saved
from csrl_jax.screening import page
from csrl_jax.screening.screening import Screening
from csrl_jax.study.checks import middle

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SCENARIOS = {"full": 1.0, "halved": 0.5, "none": 0.0}
"""By name, the share of the actions' effects that is kept."""
_KEYS = ["people", "effects"]
_FOUND = ("higher", "lower", "differs", "helpful", "harmful")
_STYLES: dict[str, dict[str, Any]] = {
    "full": {"color": "#2563a8", "marker": "o", "label": "Full effects"},
    "halved": {"color": "#c2700a", "marker": "s", "linestyle": "--", "label": "Effects halved"},
    "none": {"color": "#56606b", "marker": "x", "linestyle": ":", "label": "No effects"},
}
_MOST_PANELS = 12


@dataclass(frozen=True, eq=False, repr=False)
class Rehearsal:
    """What `rehearse` gives.

    Attributes:
        runs: a row per simulated study, with its `people`, `effects` and `gain`, and each of its findings.
        fit: statistics of the pilot beside the middle 95% of those of simulated pilots.
    """

    runs: pd.DataFrame
    fit: pd.DataFrame
    _screening: Screening
    _plan: dict[str, Any]

    def summary(self) -> tables.Table:
        """For each size and strength of the effects, what the study does for the people in it.

        `gain` is their mean return, less what the same people would have had under current practice. Nine
        studies in ten have a gain from `low` to `high`, and `worse` is the chance of one below zero.
        """
        rows = []
        for key, gains in self.runs.groupby(_KEYS, sort=False)["gain"]:
            low, high = middle(gains.to_numpy(), 0.9)
            found = {"gain": gains.mean(), "low": low, "high": high, "worse": (gains < 0).mean()}
            rows.append(dict(zip(_KEYS, key, strict=True)) | found)
        return tables.table(rows, _KEYS, ["gain", "low", "high", "worse"])

    def power(self) -> tables.Table:
        """For each finding and size, the share of the studies that report it, by strength of the effects.

        A finding counts in either direction. The column `none` is the rate of false findings.
        """
        found = self.runs.set_index(_KEYS).drop(columns=["run", "gain"]).isin(_FOUND).groupby(_KEYS).mean()
        rows = [
            {"finding": name, "people": size, **found[name][size]}
            for name in found
            for size in found.index.unique("people")
        ]
        return tables.table(rows, ["finding", "people"], list(SCENARIOS))

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """The gain, the chance of doing worse and each power, by size. It is saved if `path` is given."""
        from matplotlib.figure import Figure
        from matplotlib.ticker import PercentFormatter

        from csrl_jax.results.plots import literal

        summary, power = self.summary(), self.power()
        names = list(power.index.unique("finding"))[: _MOST_PANELS - 2]
        sizes, rows = summary.index.unique("people").to_numpy(), -(-(2 + len(names)) // 2)
        figure = Figure(figsize=(8, 0.4 + 2.6 * rows), layout="constrained")
        gain, *shares = panels = [figure.add_subplot(rows, 2, i + 1) for i in range(2 + len(names))]
        for i, (scenario, style) in enumerate(_STYLES.items()):
            own, aside = summary.xs(scenario, level="effects"), 0.012 * (i - 1) * np.ptp(sizes)
            gain.plot(sizes + aside, own["gain"], **style)
            gain.vlines(sizes + aside, own["low"], own["high"], color=style["color"], alpha=0.5)
            for axes, values in zip(
                shares, [own["worse"], *(power.loc[x][scenario] for x in names)], strict=True
            ):
                axes.plot(sizes, values, clip_on=False, **style)
        titles = [
            "Gain per person, with its 90% range",
            "Chance of doing worse",
            *(f"Power: {x}" for x in names),
        ]
        for axes, title in zip(panels, titles, strict=True):
            axes.set(xlabel="People", xticks=sizes)
            axes.set_title(
                literal(title if len(title) < 46 else title[:44] + "\N{HORIZONTAL ELLIPSIS}"), fontsize=10
            )
            axes.spines[["top", "right"]].set_visible(False)
        for axes in shares:
            axes.set_ylim(0, 1)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        figure.get_layout_engine().set(h_pad=0.15)  # type: ignore[union-attr, call-arg]
        figure.legend(*gain.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
        return saved(figure, path)

    def report(self, path: str | os.PathLike[str], *, outcome: str = "total reward") -> None:
        """Write one HTML page for those who approve the study. `outcome` says what a return measures."""
        from csrl_jax.results.report import image

        summary, power = (list(x.reset_index().itertuples()) for x in (self.summary(), self.power()))
        values = {"summary": summary, "power": power, "fit": list(self.fit.reset_index().itertuples())}
        text = page.render(
            "csrl_jax.study",
            "rehearsal.html",
            amount=page.rounding(0, summary),
            plan=self._plan,
            log=self._screening.log,
            rules=self._screening.restrictions,
            runs=self.runs["run"].nunique(),
            figure=image(self.plot()),
            outcome=outcome,
            **values,
        )
        output.write(path, text.encode())

    def __repr__(self) -> str:
        misfits = list(self.fit.index[~self.fit["fits"]])
        fit = f"The simulator matches {self.fit['fits'].sum()} of {len(self.fit)} statistics of the pilot."
        fit += f" It misses: {'; '.join(misfits)}." * bool(misfits)
        return f"Gain per person over current practice\n{self.summary()}\n\nPower\n{self.power()}\n\n{fit}"
