"""A log, arranged for estimation: its horizon, its rewards' unit, and weights that make up for drop-out.

A *point* is an observation under one logging policy. There are P points, N rows and A actions.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import signal, sparse

from csrl_jax.base.columns import Columns
from csrl_jax.logs.log import Log
from csrl_jax.screening import boosting, strata
from csrl_jax.screening.encoding import Encoding, Scaling

LEAST_FOLLOWED = 0.1
"""The horizon ends before drop-out has left a smaller share of the episodes than this."""
_WILD = 20
"""Rewards are pulled in until the most extreme one holds at most one part in this many of their variance."""
_MOST_ROWS = 200_000


@dataclass(frozen=True, eq=False)
class Rows:
    """Whole episodes, in order. Rewards are `(logged - centre) / unit`.

    Attributes:
        obs, logger, groups: by point. `strata.groups` says what the last are.
        point: `int[N]`, each row's.
        guess: `int[N]`, what the row itself says of the next point. Where the log lacks the next
            observation of an episode that was cut short, this is every row's own point.
        tamed: the rewards with wild ones pulled in. Models learn from these, and estimates use `reward`.
        ends: `bool[N]`, no reward follows, because the episode terminated or reached the horizon.
        weight: one over the chance that the episode was not cut short before this row.
        onward: the next row's `weight`, or 0 in an episode's last row.
        horizon: the number of steps over which returns are summed.
        limited: whether so many episodes reach the horizon that it is taken as a time limit.
        summed: the steps whose rewards each row holds. It is above 1 if each episode kept its first action.
    """

    log: Log
    obs: np.ndarray
    logger: np.ndarray
    groups: np.ndarray
    point: np.ndarray
    guess: np.ndarray
    action: np.ndarray
    probability: np.ndarray | None
    reward: np.ndarray
    tamed: np.ndarray
    step: np.ndarray
    ends: np.ndarray
    weight: np.ndarray
    horizon: int
    limited: bool
    centre: float
    unit: float
    summed: int = 1

    def __len__(self) -> int:
        return len(self.step)

    @cached_property
    def episode(self) -> np.ndarray:
        return np.cumsum(self.step == 0) - 1

    @cached_property
    def episodes(self) -> int:
        return int(self.episode[-1]) + 1

    @cached_property
    def last(self) -> np.ndarray:
        return np.roll(self.step == 0, -1)

    @cached_property
    def onward(self) -> np.ndarray:
        return np.roll(self.weight, -1) * ~self.last

    @cached_property
    def later(self) -> sparse.csr_array:
        """A sparse `[N, P]` matrix that gives a function of the point at each row's next step, on average.

        It takes the function at `guess`, and the rows that go on correct that for those that were cut short.
        """
        seen, rows = self.onward / self.weight, np.tile(np.arange(len(self)), 2)
        entries = (
            np.append(seen, (1 - seen) * ~self.ends),
            (rows, np.append(np.roll(self.point, -1), self.guess)),
        )
        matrix = sparse.csr_array(entries, shape=(len(self), len(self.obs)))
        matrix.eliminate_zeros()
        return matrix

    def by_episode(self, values: np.ndarray) -> np.ndarray:
        """`float[N] -> float[episodes]`, the sums."""
        return np.bincount(self.episode, values)

    def so_far(self, values: np.ndarray, decay: float = 1.0) -> np.ndarray:
        """Each row's sum over itself and the earlier rows of its episode, which fade by `decay` a step."""
        return running(values, self.step, decay)

    def to_come(self, values: np.ndarray, decay: float = 1.0) -> np.ndarray:
        """The same over itself and the later rows."""
        left = np.bincount(self.episode)[self.episode] - 1 - self.step
        return running(values[::-1], left[::-1], decay)[::-1]

    def before(self, values: np.ndarray) -> np.ndarray:
        """The previous row's value, or 0 at an episode's start."""
        return np.roll(values, 1) * (self.step > 0)

    def only(self, kept: np.ndarray) -> tuple["Rows", np.ndarray]:
        """The rows that are `kept: bool[N]`, and the indices here of their points."""
        points, places = np.unique([self.point[kept], self.guess[kept]], return_inverse=True)
        names = ("action", "probability", "reward", "tamed", "step", "ends", "weight")
        own: Any = {name: x[kept] for name in names if (x := getattr(self, name)) is not None}
        point, guess = places.reshape(2, -1)
        return replace(
            self,
            obs=self.obs[points],
            logger=self.logger[points],
            groups=self.groups[points],
            point=point,
            guess=guess,
            **own,
        ), points


def running(values: np.ndarray, step: np.ndarray, decay: float) -> np.ndarray:
    """The fading sums of `Rows.so_far`."""
    sums = np.append(0, signal.lfilter([1.0], [1.0, -decay], values))
    return sums[1:] - decay ** (step + 1.0) * sums[np.arange(len(step)) - step]


def held_out(rows: Rows, rng: np.random.Generator) -> np.ndarray:
    """`bool[N]`: a fifth of the episodes, which tell a model when to stop."""
    return (rng.permutation(rows.episodes) % 5 == 4)[rows.episode]


def _horizon(log: Log) -> tuple[int, bool]:
    """The chance of not having dropped out by each step is Kaplan and Meier's estimate."""
    present = np.bincount(log.step)
    ended, lost = (np.bincount(log.step, x) for x in (log.terminated, log.last & ~log.terminated))
    followed = np.cumprod(np.append(1, 1 - lost / np.maximum(present - ended, 1)))[:-1]
    horizon = int((followed >= LEAST_FOLLOWED).sum())
    reaching = present[horizon - 1]
    return horizon, bool(reaching >= 5 and reaching / followed[horizon - 1] >= 0.01 * log.episodes)


def _tamed(reward: np.ndarray) -> np.ndarray:
    """Adaptive winsorising, after Wang, Zheng, Zhou and Zhou (2021). Light tails are left as they are."""
    tamed = reward
    for _ in range(40 if len(reward) > 5 * _WILD else 0):
        centre, reach = tamed.mean(), tamed.std() * np.sqrt(len(reward) / _WILD)
        tamed = np.clip(reward, centre - reach, centre + reach)
        if not 1e-6 * reach < tamed.std() * np.sqrt(len(reward) / _WILD) < 0.95 * reach:
            break
    return tamed


def _points(log: Log, foreseen: bool) -> tuple[np.ndarray, ...]:
    """The points' observations, logging policies and groups, and each row's point and guess."""
    extra = np.flatnonzero(log.last & ~log.terminated & ~log.censored & foreseen)
    obs, logger = np.concatenate([log.obs, log.next_obs[extra]]), np.append(log.logger, log.logger[extra])
    groups, point = strata.groups(log), np.arange(len(log))
    groups = np.concatenate([groups, groups[extra]])
    guess = point + (foreseen & ~log.last)
    guess[extra] = np.arange(len(log), len(obs))
    if not log.states:
        return obs, logger, groups, point, guess
    places = obs
    for part in (logger, *groups.T):
        _, first, places = np.unique(
            places.astype(np.int64) << 32 | part, return_index=True, return_inverse=True
        )
    return obs[first], logger[first], groups[first], places[point], places[guess]


def _weights(rows: Rows, rng: np.random.Generator) -> np.ndarray:
    """Inverse probabilities of censoring (Robins and Rotnitzky, 1992), given a row and its past."""
    log, at_risk = rows.log, np.flatnonzero(~rows.ends)
    if not rows.last[at_risk].any():
        return np.ones(len(rows))
    obs, columns = rows.obs.reshape(len(rows.obs), -1).astype(np.float32), log.columns
    if log.states:
        obs, columns = np.repeat(obs, 2, 1), Columns(("number", "name"), {"name": ()})
    seen, actions = Encoding.of(obs, columns)(obs), rows.action[:, None].astype(np.float32)
    past = [rows.so_far(x) / (rows.step + 1) for x in (rows.tamed, rows.action)]
    parts = [
        seen[rows.point],
        Encoding.of(actions, Columns(["a"], {"a": ()}))(actions),
        rows.step,
        rows.tamed,
    ]
    parts += [*past, *([seen[rows.guess]] if (rows.guess != rows.point).any() else [])]
    x = np.column_stack([part[at_risk].astype(np.float32) for part in parts])
    some = rng.permutation(len(x))[:_MOST_ROWS]
    sample = boosting.Sample(x, held_out(rows, rng)[at_risk], Scaling.of(x)).where(some)
    model, costs = boosting.classify(sample, 1 * rows.last[at_risk][some], 2), np.zeros(len(rows))
    costs[at_risk] = -np.log(np.maximum(boosting.probabilities(model, x)[:, 0], LEAST_FOLLOWED))
    return np.exp(np.minimum(rows.before(rows.so_far(costs)), np.log(100)))


def _first_rows(rows: Rows) -> Log:
    """Where nobody's action changes, an episode is one decision, and its return is the reward."""
    log, yes = rows.log, np.ones(rows.episodes, bool)
    firsts: Any = {name: x[log.step == 0] for name, x in vars(log).items() if isinstance(x, np.ndarray)}
    returns = rows.unit * rows.by_episode(rows.weight * rows.reward) + rows.centre * rows.horizon
    return replace(log, **firsts | {"reward": returns, "terminated": yes, "last": yes, "censored": ~yes})


def arrange(log: Log, rng: np.random.Generator) -> Rows:
    horizon, limited = _horizon(log)
    kept, tamed, final = log.step < horizon, _tamed(log.reward), log.step == horizon - 1
    # If every episode has the same length, a constant in the rewards is no part of any gain.
    centre = 0.0 if (log.terminated & kept & ~final).any() else float(tamed[kept].mean())
    unit = float(tamed.std() or np.abs(tamed - centre).max() or 1)
    obs, logger, groups, point, guess = _points(log, foreseen=not (log.censored & kept & ~final).any())
    rows = Rows(
        log=log,
        obs=obs,
        logger=logger,
        groups=groups,
        point=point,
        guess=guess,
        action=log.action,
        probability=log.probability,
        reward=(log.reward - centre) / unit,
        tamed=(tamed - centre) / unit,
        step=log.step,
        ends=log.terminated | final,
        weight=np.ones(len(log)),
        horizon=horizon,
        limited=limited,
        centre=centre,
        unit=unit,
    )
    rows = rows if kept.all() else rows.only(kept)[0]
    rows = replace(rows, weight=_weights(rows, rng))
    in_arms = horizon > 1 and (log.action == np.roll(log.action, -1))[~log.last].all()
    return replace(arrange(_first_rows(rows), rng), summed=horizon) if in_arms else rows
