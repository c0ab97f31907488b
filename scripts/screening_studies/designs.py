"""Logs whose design misleads: sites, dates, batches, actions that persist, and harm that comes slowly.

Two standard normal columns bear on nothing, so a policy's gain depends only on how often it treats.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from scripts.screening_studies.cases import TREAT
from scripts.screening_studies.problems import Act


@dataclass(frozen=True)
class Design:
    """Practice treats half of the time, and treating always would gain `gain`. Values count from practice."""

    columns: Callable[[int, np.random.Generator], dict[str, Any]]
    gain: float = 0.0
    actions, rules, practice = 2, TREAT, 0.0

    def frame(self, episodes: int, rng: np.random.Generator) -> pd.DataFrame:
        columns = self.columns(episodes, rng)
        shape = columns["action"].shape
        if len(shape) == 2:
            columns |= dict(zip(("episode", "step"), np.indices(shape), strict=True))
        columns = dict(x0=rng.normal(size=shape), x1=rng.normal(size=shape)) | columns
        return pd.DataFrame({name: np.broadcast_to(x, shape).ravel() for name, x in columns.items()})

    def value(self, act: Act) -> float:
        obs = np.random.default_rng(1).normal(size=(5000, 2)).astype(np.float32)
        return self.gain and self.gain * (2 * float(act(obs).mean()) - 1)


def sites() -> Design:
    """No effect. Of 200 sites, the better ones treat more."""

    def columns(people: int, rng: np.random.Generator) -> dict[str, Any]:
        level = rng.normal(size=200)[site := rng.integers(200, size=people)]
        action = 1 * (rng.random(people) < 0.15 + 0.7 / (1 + np.exp(-2 * level)))
        return dict(site=np.char.add("site ", site.astype(str)), action=action, reward=rng.normal(level))

    return Design(columns)


def dated() -> Design:
    """No effect. Over 1,000 days, outcomes rise by 1 and the chance of treatment from 0.2 to 0.8."""

    def columns(people: int, rng: np.random.Generator) -> dict[str, Any]:
        date = np.datetime64("2020-01-01") + (day := rng.integers(1000, size=people))
        action = 1 * (rng.random(people) < 0.2 + 0.0006 * day)
        return dict(date=date.astype(str), action=action, reward=rng.normal(day / 1000))

    return Design(columns)


def batches() -> Design:
    """A fair coin, a treatment that adds 2, and a new deployment for every five people."""

    def columns(people: int, rng: np.random.Generator) -> dict[str, Any]:
        action, batch = rng.integers(2, size=people), np.arange(people) // 5
        return dict(deployment=batch, action=action, reward=rng.normal(2 * action), probability=0.5)

    return Design(columns, 1.0)


def persistent(kept: float) -> Design:
    """Ten steps, hidden baselines, and a treatment that adds 0.5. An action is `kept` with that chance."""

    def columns(people: int, rng: np.random.Generator) -> dict[str, Any]:
        keeps = rng.random((people, 10)) < kept
        action = (rng.integers(2, size=(people, 1)) + np.cumsum(~keeps, 1)) % 2
        chance = np.where(np.arange(10) == 0, 0.5, np.where(keeps, kept, 1 - kept))
        reward = rng.normal(rng.normal(size=(people, 1)) + 0.5 * action)
        return dict(action=action, reward=reward, probability=chance)

    return Design(columns, 2.5)


def slow_harm() -> Design:
    """30 days and a fair coin. Treatment adds 0.2 at once, and takes 0.02 from every later day."""

    def columns(people: int, rng: np.random.Generator) -> dict[str, Any]:
        action = rng.integers(2, size=(people, 30))
        reward = rng.normal(0.2 * action - 0.02 * (action.cumsum(1) - action))
        return dict(action=action, reward=reward, probability=0.5)

    return Design(columns, (30 * 0.2 - 0.02 * 30 * 29 / 2) / 2)
