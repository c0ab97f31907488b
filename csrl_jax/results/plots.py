"""Learning curves. Figures are made without pyplot, so they need no display."""

import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.transforms import ScaledTranslation

from csrl_jax.base.errors import check_choice
from csrl_jax.results import output, statistics

POINTS = 600


def literal(text: object) -> str:
    """Text that Matplotlib shows as it is: no mathematics, and not hidden from a legend."""
    escaped = str(text).replace("$", r"\$")
    return "\u200b" + escaped if escaped.startswith("_") else escaped


def legend_columns(labels: Sequence[str], inches: float) -> int:
    """How many columns of these labels fit side by side in a legend that is `inches` wide."""
    font = FontProperties(size="small")
    widest = max(text_to_path.get_text_width_height_descent(text, font, False)[0] for text in labels)
    return max(1, int(72 * inches / (widest + 3 * font.get_size_in_points())))


def _legend_below(axes: Axes) -> None:
    """Put the legend under the axis label, where no choice of limits can bring a curve."""
    labels = axes.get_legend_handles_labels()[1]
    if not labels:
        return
    inches = axes.figure.dpi_scale_trans
    axes.legend(
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        bbox_transform=axes.transAxes + ScaledTranslation(0, -0.42, inches),
        ncols=legend_columns(labels, axes.bbox.transformed(inches.inverted()).width),
        fontsize="small",
        frameon=False,
        handlelength=1.6,
        handletextpad=0.5,
        columnspacing=1.0,
        labelspacing=0.25,
    )


def draw_curves(
    axes: Axes,
    curves: Mapping[str, np.ndarray],
    *,
    window: int,
    styles: Mapping[str, Mapping[str, object]] | None = None,
    steps: Mapping[str, np.ndarray] | None = None,
) -> None:
    """For each label, the smoothed mean of `float[S, E]` with its 95% interval.

    The columns are episodes, unless each label's `steps: int[E]` are given.
    The legend goes below the axes, so the figure needs a constrained layout.
    """
    for label, samples in curves.items():
        places = np.arange(1, samples.shape[1] + 1) if steps is None else steps[label]
        places, samples = places[~np.isnan(samples).any(0)], statistics.complete(samples)
        if not samples.size:
            continue
        shown = np.unique(np.linspace(0, samples.shape[1] - 1, POINTS).astype(int))
        mean, low, high = statistics.mean_interval(statistics.smooth(samples, window)[:, shown])
        style: dict = {"linewidth": 1.4, **(styles or {}).get(label, {})}
        (line,) = axes.plot(places[shown], mean, label=literal(label), **style)
        axes.fill_between(places[shown], low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set_xlabel("Episode" if steps is None else "Environment step")
    axes.spines[["top", "right"]].set_visible(False)
    _legend_below(axes)


def save_figure(figure: Figure, path: str | os.PathLike[str]) -> None:
    """Write an image in the format that the path's suffix names."""
    suffix, image = Path(path).suffix.lower(), io.BytesIO()
    check_choice("image format", suffix, [f".{name}" for name in figure.canvas.get_supported_filetypes()])
    figure.savefig(image, format=suffix[1:], dpi=110)
    output.write(path, image.getvalue())
