"""A warm cohort beside a cold one and the screened policy, on the task Nudges."""

from collections.abc import Callable

import numpy as np
import pandas as pd

import csrl_jax as csrl

DAYS, GAMMA = 20, 0.9
Decide = Callable[[np.ndarray, np.ndarray, int], np.ndarray]
"""From people's ids, their measurements and the day, to their actions."""


def effects(x: np.ndarray) -> np.ndarray:
    """`float[N, 3]`: what each action adds to the day's outcome."""
    return np.stack([0 * x[:, 0], 0.5 + 0.3 * x[:, 1], 0.3 + 0.6 * (x[:, 2] > 0.3)], axis=1)


def follow(
    decide: Decide, ids: np.ndarray, rng: np.random.Generator, cohort: csrl.Cohort | None = None
) -> tuple[pd.DataFrame, float]:
    """The people's log, and their mean return without the noise that no action changes."""
    x, days, total = rng.normal(size=(len(ids), 8)) * (np.arange(8) > 0), [], 0.0
    for day in range(DAYS):
        actions = decide(ids, x, day)
        mean = effects(x)[np.arange(len(ids)), actions] - x[:, 0]
        reward, total = mean + 0.5 * x[:, 3] + rng.normal(size=len(ids)), total + mean.mean()
        columns = {"episode": ids, "step": day, "action": actions, "reward": reward}
        days.append(pd.DataFrame(x).add_prefix("x").assign(**columns, truncated=day == DAYS - 1))
        x = np.column_stack(
            [0.7 * x[:, 0] + 0.2 * (actions > 0), 0.8 * x[:, 1:] + 0.6 * rng.normal(size=(len(x), 7))]
        )
        if cohort:
            cohort.observe(x, reward, truncated=day == DAYS - 1, episode=ids)
    return pd.concat(days, ignore_index=True), total


def practice(x: np.ndarray, errs: float) -> np.ndarray:
    """`float[N, 3]`: the chances of a nearly optimal policy that acts at random with chance `errs`."""
    return (1 - errs) * np.eye(3)[(effects(x) - [0, 0.6, 0.6]).argmax(1)] + errs / 3


def _drawn(chances: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return (chances.cumsum(1)[:, :-1] < rng.random((len(chances), 1))).sum(1)


def study(seed: int, people: int, errs: float, cold: bool = True) -> dict[str, float]:
    """The mean returns of 400 people, who come 100 at a time after a pilot of `people`."""
    rng, waves = np.random.default_rng([people, seed]), np.arange(400).reshape(4, -1)

    def usual(ids: np.ndarray, x: np.ndarray, day: int) -> np.ndarray:
        return _drawn(practice(x, errs), rng)

    table, _ = follow(usual, np.arange(people), rng)
    chances = practice(table.filter(regex="^x").to_numpy(), errs)[np.arange(len(table)), table["action"]]
    screening = csrl.screen(csrl.read_log(table.assign(probability=chances), 3), seed=seed)
    ranking = screening.recommended and np.vectorize(screening.policy(), signature="(d)->()")

    def served(decide: Decide, cohort: csrl.Cohort | None = None) -> float:
        world = np.random.default_rng(seed)
        return float(np.mean([follow(decide, ids, world, cohort)[1] for ids in waves]))

    def live(cohort: csrl.Cohort) -> float:
        return served(lambda ids, x, _: cohort.act(x, episode=ids), cohort)

    found = {
        "practice": served(usual),
        "warm": live(csrl.Cohort.warm_start(screening, gamma=GAMMA, seed=seed)),
    }
    found["screened"] = served(lambda _, x, __: ranking(x)) if ranking else found["practice"]
    return found | ({"cold": live(csrl.Cohort(np.zeros(8), 3, gamma=GAMMA, seed=seed))} if cold else {})
