"""Logs of the kinds that mislead an estimate: traits, confounding, drift, drop-out, rare and wild values.

Columns are standard normal and the noise has standard deviation 1, unless a case says otherwise. True
values are means of expected rewards over people who meet the same random numbers under every policy.
"""

import functools
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd

import csrl_jax as csrl
from csrl_jax.logs.log import Log
from csrl_jax.rules.sets import Restrictions
from scripts.screening_studies.problems import Act, draw, stacked

Table = Callable[[np.ndarray], np.ndarray]
"""From `float[N, D]` observations to `float[N, A]`."""

TREAT = csrl.restrictions(treat=lambda _: jnp.arange(2) == 1)


def _named(obs: np.ndarray) -> dict[str, np.ndarray]:
    return {f"x{i}": column for i, column in enumerate(obs.T)}


def _coin(obs: np.ndarray) -> np.ndarray:
    return np.full((len(obs), 2), 0.5)


@dataclass(frozen=True, eq=False)
class OneStep:
    """One decision for each person. `spoil` changes the finished log."""

    columns: int
    rewards: Table
    habit: Table = _coin
    noise: Callable[[np.random.Generator, np.ndarray], np.ndarray] = lambda rng, mean: rng.normal(mean)
    spoil: Callable[[pd.DataFrame], pd.DataFrame] = lambda frame: frame
    rules: Restrictions = field(default_factory=csrl.restrictions)

    @functools.cached_property
    def _people(self) -> np.ndarray:
        return np.random.default_rng(1).normal(size=(20_000, self.columns)).astype(np.float32)

    @property
    def actions(self) -> int:
        return self.habit(self._people[:1]).shape[1]

    def frame(self, episodes: int, rng: np.random.Generator) -> pd.DataFrame:
        obs, each = rng.normal(size=(episodes, self.columns)), np.arange(episodes)
        action = draw(self.habit(obs).cumsum(1), rng)
        reward, chance = self.noise(rng, self.rewards(obs)[each, action]), self.habit(obs)[each, action]
        return self.spoil(pd.DataFrame(_named(obs) | dict(action=action, reward=reward, probability=chance)))

    @functools.cached_property
    def practice(self) -> float:
        return float((self.habit(self._people) * self.rewards(self._people)).sum(1).mean())

    def value(self, act: Act) -> float:
        return float(self.rewards(self._people)[np.arange(len(self._people)), act(self._people)].mean())


def _treatment(
    effect: Callable[[np.ndarray], Any], baseline: Callable[[np.ndarray], Any] = lambda _: 0
) -> Table:
    return lambda obs: np.stack(
        [baseline(obs) + 0 * obs[:, 0], baseline(obs) + effect(obs) + 0 * obs[:, 0]], 1
    )


def clean(columns: int = 2, **changes: Any) -> OneStep:
    """A fair coin, and a treatment that adds the sign of x0."""
    return OneStep(columns, _treatment(lambda obs: np.sign(obs[:, 0])), **changes)


def wild(column: str, value: float) -> OneStep:
    return clean(spoil=lambda frame: frame.assign(**{column: frame[column].mask(frame.index == 7, value)}))


def skewed() -> OneStep:
    return clean(noise=lambda rng, mean: mean + rng.lognormal(0, 2, len(mean)) - np.exp(2))


def curved(chance: float = 0.8) -> OneStep:
    """Action 1 has that chance where abs(x1) > 1, and action 0 elsewhere. Action 1 adds 0.3 to -x1^2."""

    def habit(obs: np.ndarray) -> np.ndarray:
        return np.where(np.arange(3) == (np.abs(obs[:, 1:2]) > 1), chance, (1 - chance) / 2)

    return OneStep(12, lambda obs: 0.3 * (np.arange(3) == 1) - obs[:, 1:2] ** 2, habit)


def protocol() -> OneStep:
    """Practice treats exactly those outside a circle, where outcomes are worse. Treatment does nothing."""

    def habit(obs: np.ndarray) -> np.ndarray:
        return 1.0 * (np.arange(2) == (np.hypot(obs[:, :1], obs[:, 1:2]) > 1.2))

    return OneStep(
        4, _treatment(lambda _: 0, lambda obs: -np.hypot(obs[:, 0], obs[:, 1])), habit, rules=TREAT
    )


def crossed() -> OneStep:
    """No effect. Where x0 and x1 have the same sign, outcomes are 2 higher and 80%, not 20%, are treated."""

    def habit(obs: np.ndarray) -> np.ndarray:
        return np.where(obs[:, :1] * obs[:, 1:2] > 0, [0.2, 0.8], [0.8, 0.2])

    return OneStep(
        10, _treatment(lambda _: 0, lambda obs: np.sign(obs[:, 0] * obs[:, 1])), habit, rules=TREAT
    )


def sloped() -> OneStep:
    """Ten columns each raise both the chance of treatment and the outcome. Treatment does nothing."""

    def habit(obs: np.ndarray) -> np.ndarray:
        chance = 0.1 + 0.8 / (1 + np.exp(-0.5 * obs.sum(1)))
        return np.stack([1 - chance, chance], 1)

    return OneStep(10, _treatment(lambda _: 0, lambda obs: 0.5 * obs.sum(1)), habit, rules=TREAT)


def rare(effect: float = 0.0) -> OneStep:
    """4% are treated, and 0.2% of the others have the outcome. Everyone is in one numbered state."""
    return OneStep(
        1,
        _treatment(lambda _: effect, lambda _: 0.002),
        lambda obs: np.tile([0.96, 0.04], (len(obs), 1)),
        lambda rng, mean: 1.0 * (rng.random(len(mean)) < mean),
        lambda frame: frame.drop(columns="x0").assign(state=0),
        TREAT,
    )


def rare_by_measure() -> OneStep:
    """The same with no effect, among measurements. Both treatment and the outcome are likelier if x0 > 0."""

    def habit(obs: np.ndarray) -> np.ndarray:
        return np.where(obs[:, :1] > 0, [0.85, 0.15], [0.95, 0.05])

    risk = _treatment(lambda _: 0, lambda obs: 0.001 + 0.004 * (obs[:, 0] > 0))
    return OneStep(4, risk, habit, rare().noise, rules=TREAT)


def skewed_and_uneven() -> OneStep:
    """No effect, log-normal noise, and a tenth treated, whose mean is then usually too low."""
    return OneStep(
        2,
        _treatment(lambda _: 0),
        lambda obs: np.tile([0.9, 0.1], (len(obs), 1)),
        skewed().noise,
        rules=TREAT,
    )


def unmeasured() -> OneStep:
    """No effect. Those with x0 > 0.5 are treated more often and do worse, and their x0 is missing."""

    def habit(obs: np.ndarray) -> np.ndarray:
        return np.where(obs[:, :1] > 0.5, [0.15, 0.85], [0.8, 0.2])

    def spoil(frame: pd.DataFrame) -> pd.DataFrame:
        return frame.assign(x0=frame.x0.mask(frame.x0 > 0.5))

    return OneStep(
        6, _treatment(lambda _: 0, lambda obs: -2.0 * (obs[:, 0] > 0.5)), habit, spoil=spoil, rules=TREAT
    )


def many_rules() -> OneStep:
    """No effect, and 20 rules that each treat by a threshold on one column."""
    rules = {
        f"rule {i}": lambda obs, i=i: jnp.arange(2) == (obs[i % 10] > (i // 10) - 0.5) for i in range(20)
    }
    return OneStep(10, _treatment(lambda _: 0), rules=csrl.restrictions(rules))


def planted() -> OneStep:
    """Treatment adds 0.5 where x0 > 0.3 and x1 <= 0.5, and takes away as much elsewhere."""
    effect = _treatment(lambda obs: ((obs[:, 0] > 0.3) & (obs[:, 1] <= 0.5)) - 0.5, lambda obs: obs[:, 2])
    return OneStep(8, effect)


@dataclass(frozen=True)
class NoEffect:
    """Numbered states in which no action matters, so that every policy's gain is 0."""

    frame: Callable[[int, np.random.Generator], pd.DataFrame]
    practice: float
    actions, rules = 2, TREAT

    def value(self, act: Act) -> float:
        return self.practice


def drift() -> NoEffect:
    """The second half has another deployment, rewards higher by 1, and is treated four times as often."""

    def frame(episodes: int, rng: np.random.Generator) -> pd.DataFrame:
        late = np.arange(episodes) >= episodes / 2
        treated = rng.random(episodes) < 0.2 + 0.6 * late
        columns = dict(state=rng.integers(3, size=episodes), deployment=1 * late, action=1 * treated)
        return pd.DataFrame(
            columns | dict(reward=rng.normal(late), probability=0.2 + 0.6 * (treated == late))
        )

    return NoEffect(frame, 0.5)


def drop_out() -> NoEffect:
    """Five steps and a fair coin. After a treated step with a negative reward, half leave."""

    def frame(episodes: int, rng: np.random.Generator) -> pd.DataFrame:
        episode, steps = np.arange(episodes), []
        for step in range(5):
            action, reward = rng.integers(2, size=len(episode)), rng.normal(size=len(episode))
            leaves = (action == 1) & (reward < 0) & (rng.random(len(episode)) < 0.5) & (step < 4)
            columns = dict(
                episode=episode, state=rng.integers(3, size=len(episode)), action=action, reward=reward
            )
            steps.append(columns | dict(truncated=leaves, probability=np.full(len(episode), 0.5)))
            episode = episode[~leaves]
        return stacked(steps)

    return NoEffect(frame, 0.0)


@dataclass(frozen=True)
class Moods:
    """Ten steps and a fair coin. Treatment adds 0.3, and hidden baselines differ as much as the noise.

    The numbered state is the last reward, cut into four classes.
    """

    actions, rules, practice = 2, TREAT, 1.5

    def _play(self, act: Act | None, people: int, rng: np.random.Generator) -> pd.DataFrame:
        level, state, steps = rng.normal(size=people), np.full(people, 4, np.int32), []
        for _ in range(10):
            action = rng.integers(2, size=people) if act is None else act(state)
            reward = rng.normal(level + 0.3 * action)
            steps.append(dict(episode=np.arange(people), state=state, action=action, reward=reward))
            state = np.digitize(reward, [-1, 0, 1]).astype(np.int32)
        return stacked(steps).assign(probability=0.5)

    def frame(self, episodes: int, rng: np.random.Generator) -> pd.DataFrame:
        return self._play(None, episodes, rng)

    def value(self, act: Act) -> float:
        return 3 * float(self._play(act, 5000, np.random.default_rng(1)).action.mean())


@dataclass(frozen=True)
class Messages:
    """Some `days` and a fair coin. A message adds `effect` times 0.5 + 0.4 x1, and fatigue is taken away.

    Fatigue is x0, which becomes 0.7 of itself plus 0.15 for a message. The other three columns keep 0.6
    of themselves.

    Attributes:
        trait: the standard deviation of a hidden baseline. With one, x4 is a moving average of the outcomes.
        hidden: fatigue is not logged.
        leaving: the chance of dropping out after a message and a reward below -1.
        staggered: people enter on different days, and the log ends before half of them have finished.
    """

    effect: float = 1.0
    trait: float = 0.0
    shift: float = 0.0
    hidden: bool = False
    leaving: float = 0.0
    staggered: bool = False
    days: int = 30
    actions, rules = 2, TREAT

    def play(self, act: Act | None, people: int, rng: np.random.Generator) -> Iterator[dict[str, Any]]:
        """Each day's rows. With no `act`, the coin decides. `mean` is what the actions did to the reward."""
        x, level = rng.normal(size=(people, 5)), self.trait * rng.normal(size=people)
        x[:, [0, 4]] = 0
        for _ in range(self.days):
            obs = x[:, self.hidden : 4 + bool(self.trait)].astype(np.float32)
            coin = rng.integers(2, size=people)
            action = coin if act is None else act(obs)
            mean = self.effect * (action * (0.5 + 0.4 * x[:, 1]) - x[:, 0])
            reward = level + rng.normal(mean)
            yield _named(obs) | dict(episode=np.arange(people), action=action, reward=reward, mean=mean)
            x[:, 0], x[:, 4] = 0.7 * x[:, 0] + 0.15 * action, 0.7 * x[:, 4] + 0.3 * reward
            x[:, 1:4] = 0.6 * x[:, 1:4] + 0.8 * rng.normal(size=(people, 3))

    def frame(self, episodes: int, rng: np.random.Generator) -> pd.DataFrame:
        frame = stacked(list(self.play(None, episodes, rng))).drop(columns="mean")
        leaves = (frame.action == 1) & (frame.reward < -1) & (rng.random(len(frame)) < self.leaving)
        leaves |= self.staggered & (frame.step == rng.integers(2 * self.days, size=episodes)[frame.episode])
        frame = frame.assign(truncated=leaves, reward=frame.reward + self.shift, probability=0.5)
        return frame[leaves.groupby(frame.episode).cumsum() == leaves]

    @property
    def practice(self) -> float:
        return self.days * self.shift + self.effect * sum(0.25 * 0.7**day for day in range(self.days))

    def value(self, act: Act) -> float:
        steps = list(
            self.play(act, int(self.effect != 0) * 45_000 // self.days + 1, np.random.default_rng(1))
        )
        # The mean of x1 is known to be 0, so its part that no policy changes is taken out.
        luck = self.effect * 0.2 * sum(step[f"x{1 - self.hidden}"].mean() for step in steps)
        share = 2 * np.mean([step["action"] for step in steps])
        return float(self.days * self.shift + sum(step["mean"].mean() for step in steps) - share * luck)


@dataclass(frozen=True)
class Served(Messages):
    """The same people in ten waves, served by a cohort that learns as it goes, among two rules and `U`."""

    rules = csrl.restrictions(
        keen=lambda obs: jnp.arange(2) == (obs[1] > -0.5), rested=lambda obs: jnp.array([True, obs[0] < 0.1])
    )

    def journal(self, episodes: int, seed: int) -> tuple[Log, float]:
        """Its log, and the true value of what it did, which differs from one journal to the next."""
        rng, total, example = np.random.default_rng(seed), 0.0, np.zeros(4 + bool(self.trait))
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "journal.db"
            with csrl.Cohort(example, 2, self.rules, gamma=0.9, journal=path, seed=seed) as cohort:
                for ids in np.array_split(np.arange(episodes), 10):
                    days = self.play(functools.partial(cohort.act, episode=ids), len(ids), rng)
                    for day, rows in enumerate(days, 1):
                        cohort.observe(None, rows["reward"], np.full(len(ids), day == self.days), episode=ids)
                        total += rows["mean"].sum()
            return csrl.read_log(path), total / episodes
