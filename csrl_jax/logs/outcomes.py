"""A log's rewards, and the rows that lack their action or reward."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from csrl_jax.base.errors import InputError
from csrl_jax.base.names import listed
from csrl_jax.logs import cells
from csrl_jax.logs.episodes import Episodes
from csrl_jax.logs.table import Table


def _stray_codes(values: np.ndarray) -> np.ndarray:
    """Which rewards are numbers such as -9999 that also lie far from the others."""
    coded = cells.is_code(values)
    rest = values[~coded & ~np.isnan(values)]
    if not coded.any() or not rest.size or not (width := np.ptp(rest)):
        return np.zeros(len(values), bool)
    low = (values < rest.min() - 3 * width) | ((values < 0) & (rest.min() >= 0))
    return coded & (low | (values > rest.max() + 3 * width))


def rewards(table: Table, name: str, doubt_codes: bool) -> tuple[pd.Series, np.ndarray]:
    """The column, and its `float64[N]` with NaN where a reward is missing."""
    column = table.measured(table.take(name, "reward"))
    values = cells.numbers(column, table.decimal, "a reward is a number, or a flag such as yes or no")
    cells.refuse(column, np.abs(values) > cells.LARGEST, "a reward is a finite number")
    if doubt_codes and not table.trusted and (stray := _stray_codes(values)).any():
        codes = [int(code) for code in np.unique(values[stray])]
        need = (
            f"it looks like a code for a missing reward. If so, give `na_values={codes}`. If it is real, "
            "give `na_values=[]`"
        )
        cells.refuse(column, stray, need)
    return column, values


def complete(
    acted: pd.Series,
    action: np.ndarray,
    labels: Sequence[Hashable],
    paid: pd.Series,
    reward: np.ndarray,
    rows: Episodes,
    drop: bool,
) -> np.ndarray:
    """`bool[N]` in the table's order: the episode has its actions and rewards up to this row."""
    lacking = (action < 0) | np.isnan(reward)
    if lacking.any() and not drop:
        advice = "Give `drop_missing=True` to leave out such rows"
        advice += "" if rows.last.all() else " and the rest of their episodes"
        lost = pd.Series(np.isnan(reward)).groupby(action).agg(["sum", "size"]).drop(-1, errors="ignore")
        if lost["sum"].any():
            shares = listed(
                [f"{count:,} of {size:,} after {labels[n]!r}" for n, count, size in lost.itertuples()]
            )
            advice = (
                f"Rewards are missing in {shares}. Write 0 where there was none. {advice}, which can mislead "
                "if the outcome decides who goes missing"
            )
        cells.refuse(acted, action < 0, f"the action is missing. {advice}")
        cells.refuse(paid, lacking, f"the reward is missing. {advice}")
    kept = np.empty(len(action), bool)
    kept[rows.order] = ~pd.Series(lacking[rows.order]).groupby(rows.episode).cummax().to_numpy()
    if not kept.any():
        raise InputError("No episode starts with a row that has both an action and a reward.")
    return kept
