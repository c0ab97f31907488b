"""Learning curves. Figures are made without pyplot, so they need no display."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from csrl_jax import files
from csrl_jax.results import statistics

_POINTS = 600


def literal(text: object) -> str:
    """Text that Matplotlib shows as it is: no mathematics, and not hidden from a legend."""
    escaped = str(text).replace("$", r"\$")
    return "\u200b" + escaped if escaped.startswith("_") else escaped


def draw_curves(
    axes: Axes,
    curves: Mapping[str, np.ndarray],
    *,
    window: int,
    styles: Mapping[str, Mapping[str, object]] | None = None,
) -> None:
    """For each label, the smoothed mean of `float[S, E]` with its 95% interval."""
    for label, samples in curves.items():
        samples = statistics.complete(samples)
        if not samples.size:
            continue
        shown = np.unique(np.linspace(0, samples.shape[1] - 1, _POINTS).astype(int))
        mean, low, high = statistics.mean_interval(statistics.smooth(samples, window)[:, shown])
        style: dict = {"linewidth": 1.4, **(styles or {}).get(label, {})}
        (line,) = axes.plot(shown + 1, mean, label=literal(label), **style)
        axes.fill_between(shown + 1, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set_xlabel("Episode")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(fontsize="small", frameon=False)


def save_figure(figure: Figure, path: Path) -> None:
    with files.replacing(path) as scratch:
        figure.savefig(scratch, dpi=110)
