"""Writing a comparison's figure and its table side by side."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from csrl_jax.base import files
from csrl_jax.results.plots import save_figure


def write(stem: Path, figure: Figure, table: pd.DataFrame) -> None:
    """Write `stem.png` and `stem.csv`, and print the table."""
    with files.replacing(stem.with_suffix(".csv")) as scratch:
        table.to_csv(scratch, float_format="%.6g")
    save_figure(figure, stem.with_suffix(".png"))
    print(table.to_string(float_format="{:.4g}".format, na_rep=""))
    print(f"Wrote {stem}.png and {stem}.csv.")
