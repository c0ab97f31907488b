"""The probabilities of the actions that were taken, and a test that they can be that."""

from collections.abc import Hashable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from csrl_jax.base.errors import InputError, check_number
from csrl_jax.base.names import key, listed
from csrl_jax.logs import actions, cells
from csrl_jax.logs.table import Table

Given = str | float | Mapping[Any, str | float] | None
FALSE_ALARMS = 1e-5
_STAKES = (0.01, 0.03, 0.1, 0.3, 0.6, 0.9, 0.999)


def _impossible(action: np.ndarray, chance: np.ndarray, count: int) -> bool:
    """Whether the log shows that these are not the chances of its actions.

    If they are, then each payoff below has a mean of at most 1, whatever came before and whichever
    actions were forbidden. Staking a share of one's wealth on it, row after row, then multiplies that
    wealth by `1 / a` with a chance of at most `a` (Ville's inequality).
    """
    if count == 2 and 0 < action.mean() < 1 and not np.ptp(chance) and abs(chance[0] - 0.5) > 0.01:
        return bool(chance[0] ** len(chance) < 1e-3)  # in each row, the other action had another chance
    # Rounded chances, and odds that are a quarter too low, are let through.
    weight = 1 / np.minimum(1.25 * chance / (1 + 0.25 * chance) + 0.005, 1)
    # With two actions, a row shows both chances, so rows are grouped by them. No round number is an edge.
    group = (10 * np.where(action == 1, chance, 1 - chance) + 0.432).astype(int) * (count == 2)
    pairs, cell = np.unique(group * count + action, return_inverse=True)
    others = np.bincount(group)[pairs // count] - np.bincount(cell)
    # Where one action has a chance above a half, the rest of the chance belongs to actions below a half.
    majority = np.where(chance > 0.51, weight, chance >= 0.49)
    wealth = [
        np.append(
            np.bincount(cell, np.log1p(stake * (weight - 1))) + others * np.log1p(-stake),
            np.log1p(stake * (majority - 1)).sum(),
        )
        for stake in _STAKES
    ]
    bets = len(_STAKES) * (1 + (22 if count == 2 else count))
    return bool(np.max(wealth) > np.log(bets / FALSE_ALARMS))


def _by_action(
    table: Table,
    given: Mapping[Hashable, Any],
    labels: Sequence[Hashable],
    action: np.ndarray,
    kept: np.ndarray,
) -> np.ndarray:
    """The chance of each row's action, from a number or a column for each action but at most one."""
    places = actions.match(pd.Series(list(given), dtype=object), labels, ".")
    if (places < 0).any() or len(set(places)) != len(given) or len(given) < max(len(labels) - 1, 1):
        raise InputError(
            f"`probability` must give the chance of each of the actions {listed(labels)}, or of all but one. "
            f"It has {listed(list(given))}."
        )
    taken, total = np.full(table.size, np.nan), np.zeros(table.size)
    columns = {
        key(x): table.codes(table.take(x, "probability")) for x in set(given.values()) if isinstance(x, str)
    }
    for place, value in zip(places, given.values(), strict=True):
        if isinstance(value, str):
            value = cells.numbers(column := columns[key(value)], table.decimal)
            cells.refuse(column, kept & ~((value >= 0) & (value <= 1)), "a chance is from 0 to 1")
        else:
            check_number("An action's chance", value, 0, 1)
        taken, total = np.where(action == place, value, taken), total + value
    if (wrong := kept & ((total > 1.02) | ((total < 0.98) & (len(given) == len(labels))))).any():
        raise InputError(f"The chances in `probability` add up to {total[wrong][0]:.3g}, and not to 1.")
    return np.where(np.isin(action, places), taken, 1 - total)


def read(
    table: Table,
    given: Given,
    column: pd.Series,
    labels: Sequence[Hashable],
    action: np.ndarray,
    kept: np.ndarray,
) -> np.ndarray | None:
    """`float64[N]` in the table's order, or None. Only rows that are `kept` need a probability."""
    example = f"`probability={{{labels[-1]!r}: %r}}`"
    if "probability" not in map(key, given.values() if isinstance(given, Mapping) else [given]):
        table.leave_out("probability", "is not used as `probability`")
    if given is None or (given == "probability" and "probability" not in table):
        return None
    if isinstance(given, str):
        logged = table.codes(table.take(given, "probability"))
        if np.isnan(chance := cells.numbers(logged, table.decimal)).all() and given == "probability":
            return None
        advice = (
            f"If it is the chance of one action, such as treatment, say which, as in {example % logged.name}"
        )
        need = f"the probability of an action that was taken is above 0 and at most 1. {advice}"
        cells.refuse(logged, kept & ~((chance > 0) & (chance <= 1 + 1e-6)), need)
        doubt = f"The column {logged.name!r} cannot hold the probability of each row's action. {advice}"
    elif isinstance(given, Mapping):
        chance = _by_action(table, given, labels, action, kept)
        cells.refuse(column, kept & ~(chance > 0), "`probability` gives this action no chance")
        doubt = "The actions were not taken with the chances in `probability`. Check which action has which"
    else:
        check_number("`probability`", given, 0, 1)
        if not isinstance(given, Real) or abs(given - 1 / len(labels)) > 0.1 / len(labels):
            raise InputError(
                f"{len(labels)} actions cannot each have the chance {given}. Say which has it, as in "
                f"{example % given}."
            )
        chance = np.full(table.size, 1 / len(labels))
        doubt = f"The actions were not equally likely. Give their chances, as in {example % 0.3}"
    # Rows that are dropped for their outcome count too, or drop-out would look like a wrong chance.
    chance, known = np.minimum(chance, 1), (action >= 0) & (chance > 0)
    if not table.trusted and _impossible(action[known], chance[known], len(labels)):
        rows = pd.Series(chance[known]).groupby(action[known]).agg(["size", "mean"]).head(5)
        seen = "; ".join(
            f"{labels[place]!r} has {size / known.sum():.0%} of the rows, with a mean chance of {mean:.2g}"
            for place, size, mean in rows.itertuples()
        )
        raise InputError(
            f"{doubt}. Here {seen}. If the chances are not known, or are not those of single rows, give "
            "`probability=None`."
        )
    return chance
