"""Simulated people as a log's rows, and how far they are like the pilot's."""

from collections.abc import Iterable

import numpy as np

from csrl_jax.logs.log import Log
from csrl_jax.results import tables
from csrl_jax.screening.proximal import Trial, as_words
from csrl_jax.study.calendar import Diary

_MOST_COLUMNS, _MOST_ACTIONS = 12, 6


def as_trial(diary: Diary, like: Log) -> Trial:
    real = np.asarray(diary.chance) > 0
    obs, action, chance, legal, reward = (np.asarray(x)[real] for x in diary)
    named = obs.reshape(len(obs), -1).astype(np.float32), as_words(like.columns, like.states), like.actions
    return Trial(*named, action, chance.astype(float), legal, reward.astype(float), np.nonzero(real)[1])


def middle(values: np.ndarray, share: float) -> np.ndarray:
    """The ends of a range that holds that share of further draws. The usual quantiles would hold fewer."""
    return np.quantile(values, [(1 - share) / 2, (1 + share) / 2], method="weibull")


def _mean(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else np.nan


def _statistics(
    log: Log, obs: np.ndarray, action: np.ndarray, reward: np.ndarray, step: np.ndarray
) -> dict[str, float]:
    person, later, centred = np.cumsum(step == 0) - 1, step > 0, reward - reward.mean()
    found = {"Mean outcome of a decision": reward.mean(), "Standard deviation of the outcomes": reward.std()}
    if log.step.any():
        found["Decisions per person"] = len(step) / (person[-1] + 1)
        found["Standard deviation of people's mean outcomes"] = (
            np.bincount(person, reward) / np.bincount(person)
        ).std()
        found["Correlation of an outcome with the last"] = _mean(
            (centred * np.roll(centred, 1))[later]
        ) / max(centred.var(), 1e-300)
    for a, label in enumerate(log.actions[:_MOST_ACTIONS]):
        found[f"Mean outcome of {label}"] = _mean(reward[action == a])
    numbers = [
        i for i, name in enumerate(log.columns) if name not in log.columns.categories and not log.states
    ]
    for i in numbers[:_MOST_COLUMNS] * bool(log.step.any()):
        found[f"Mean of {log.columns[i]}"] = _mean(obs[:, i])
    return found


def compare(pilot: Log, diaries: Iterable[Diary]) -> tables.Table:
    """Statistics of the pilot beside those of simulated pilots under current practice."""
    seen = _statistics(pilot, pilot.obs.reshape(len(pilot), -1), pilot.action, pilot.reward, pilot.step)
    trials = (as_trial(each, pilot) for each in diaries)
    simulated = np.array(
        [list(_statistics(pilot, x.obs, x.action, x.reward, x.step).values()) for x in trials]
    )
    rows = []
    for (name, value), values in zip(seen.items(), simulated.T, strict=True):
        known = values[~np.isnan(values)]
        median, low, high = (np.median(known), *middle(known, 0.95)) if len(known) else [np.nan] * 3
        fits = low - 1e-5 * abs(value) <= value <= high + 1e-5 * abs(value)
        rows.append(
            {"statistic": name, "pilot": value, "simulated": median, "low": low, "high": high, "fits": fits}
        )
    return tables.table(rows, ["statistic"], ["pilot", "simulated", "low", "high", "fits"])
