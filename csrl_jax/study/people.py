"""A simulator of people like those of a pilot.

A new person takes after one of the pilot's, with that one's first observation and lasting levels. The
outcome, the chance of stopping and the next observation are regressions on the observation, the action and
the recent actions. Their noise is that of one of the pilot's rows. Each draw of them is one possible world.
"""

from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces
from jax import Array

from csrl_jax.base.columns import Numbers
from csrl_jax.base.errors import InputError
from csrl_jax.base.masks import weighted_choice
from csrl_jax.logs.log import Log
from csrl_jax.screening.encoding import Scaling
from csrl_jax.screening.intervals import LEAST_EPISODES
from csrl_jax.screening.rows import running
from csrl_jax.study import regression

_FEW_VALUES, _MOST_ENTRIES, _MOST_WEIGHTS, _MOST_ROWS = 7, 64, 900, 200_000
_KNOTS = (-0.67, 0.0, 0.67)
"""The quartiles of a standardised column, at which a response may step. The steps are centred."""
_FADE = 0.7
"""Of the count of recent actions other than the first, which stands for a burden that no column shows."""
_REWARD, _TERMINATED, _LEFT = range(3)
_OWN = "Give `simulator=`, or read the log with fewer `features`."


class _Entries(NamedTuple):
    """Columns as numbers to regress. Entry i is column `source[i]`, or a flag for its `value[i]`.

    A column with few values has a flag for each, and a missing value is one of them.
    """

    source: np.ndarray
    value: np.ndarray
    is_flag: np.ndarray
    usual: np.ndarray

    @classmethod
    def of(cls, obs: np.ndarray, words: list[bool]) -> "_Entries":
        entries = []
        for place, (values, is_words) in enumerate(zip(obs.T, words, strict=True)):
            distinct = np.unique(values)
            if is_words or len(distinct) <= _FEW_VALUES:
                entries += [(place, value, True, 0) for value in distinct]
            else:
                entries.append((place, 0, False, np.nanmedian(values)))
                entries += [(place, np.nan, True, 0)] * bool(np.isnan(values).any())
        source, value, is_flag, usual = map(np.array, zip(*entries, strict=True))
        return cls(source, value.astype(np.float32), is_flag, usual.astype(np.float32))

    def __call__(self, obs: Numbers, xp: ModuleType = np) -> Any:
        values = obs[..., self.source]
        flags = (values == self.value) | (xp.isnan(values) & np.isnan(self.value))
        return xp.where(self.is_flag, flags, xp.where(xp.isnan(values), self.usual, values)).astype(
            np.float32
        )


@dataclass(frozen=True, eq=False)
class _Design:
    """From an observation, its history and an action to the regressors."""

    entries: _Entries
    scaling: Scaling
    shares: np.ndarray
    horizon: int

    def __call__(self, obs: Any, burden: Any, step: Any, action: Any, xp: ModuleType = np) -> Any:
        x = self.scaling(self.entries(obs, xp), xp)
        numbers = x[..., ~self.entries.is_flag]
        bends = [xp.abs(numbers) - 0.8, *(xp.tanh(4 * (numbers - knot)) + 0.74 * knot for knot in _KNOTS)]
        history = xp.stack([burden, 3.5 * (step / self.horizon - 0.5)], -1)[..., : 2 * (self.horizon > 1)]
        base = xp.concatenate([xp.ones_like(x[..., :1]), x, *bends, history], -1)
        taken = ((action[..., None] == np.arange(len(self.shares))) - self.shares)[..., 1:]
        effects = (taken[..., None] * base[..., None, :]).reshape(*base.shape[:-1], -1)
        return xp.concatenate([base, effects], -1)

    def main_effects(self, size: int) -> np.ndarray:
        """`bool[size]`: the regressors for the outcome's level, each action's effect, and the burden's.

        These are not shrunk. Shrinking the actions' later cost, and not their benefit, would flatter them.
        """
        found = np.zeros((len(self.shares), size // len(self.shares)), bool)
        found[:, 0] = True
        found[0, -2] |= self.horizon > 1
        return found.ravel()

    def treated(self, action: Any) -> Any:
        return (action > 0) - (1 - self.shares[0])


@struct.dataclass
class Person(environment.EnvState):
    """`donor` is the pilot's person that this one takes after, and `response` is added to each effect."""

    obs: Array
    donor: Array
    response: Array
    burden: Array
    has_left: Array


@struct.dataclass(kw_only=True)
class World(environment.EnvParams):
    """One draw.

    Attributes:
        weights, levels: `float[outputs, P]` and `float[outputs, people]`.
        response: the mean and the standard deviation of a person's own part of the effects.
    """

    weights: Any
    levels: Any
    response: Any


class People(environment.Environment[Person, World]):
    """`worlds` stacks the draws. The outputs are the reward, two ways to stop, and the next entries."""

    any_key = True

    def __init__(self, log: Log, horizon: int, draws: int, rng: np.random.Generator):
        obs, after = (x.reshape(len(log), -1).astype(np.float32) for x in (log.obs, log.next_obs))
        entries = _Entries.of(obs, [bool(log.states) or x in log.columns.categories for x in log.columns])
        _check(log, entries)
        shares = np.bincount(log.action, minlength=len(log.actions)).astype(np.float32) / len(log)
        self._log, self._design = log, _Design(entries, Scaling.of(entries(obs)), shares, horizon)
        treated, goes_on = self._design.treated(log.action), ~log.last
        x = self._design(obs, (running(treated, log.step, _FADE) - treated) / _FADE, log.step, log.action)

        same = (obs == after) | (np.isnan(obs) & np.isnan(after))
        self._lasts, early = same[goes_on].all(0), log.step < horizon - 1
        y = np.column_stack([log.reward, log.terminated, log.last & ~log.terminated, entries(after)])
        changing = (
            goes_on[:, None]
            & ~self._lasts[entries.source]
            & (entries.is_flag | ~np.isnan(after[:, entries.source]))
        )
        known, wide = (
            np.column_stack([np.ones(len(log), bool), early, early, changing]),
            np.zeros((y.shape[1], x.shape[1]), bool),
        )
        wide[:, 0], wide[_REWARD] = True, self._design.main_effects(x.shape[1])
        weights, levels = regression.draw(x, y, known, log.episode, wide, draws, rng)
        levels[:, _TERMINATED : _LEFT + 1] = 0  # a person stops once, so a level would only repeat that

        residuals = known * (y - x @ weights.mean(0).T - levels[0].T[log.episode])
        self._noise = (residuals[goes_on] if goes_on.any() else residuals).astype(np.float32)
        self._starts, self._outcomes = obs[log.step == 0], np.unique(log.reward).astype(np.float32)
        self._ends = bool(log.terminated[~early].mean() > 0.5) if (~early).any() else False
        numbers = np.vstack([entries(obs), entries(after)])
        self._range, self._is_whole = (numbers.min(0), numbers.max(0)), (numbers % 1 == 0).all(0)
        response = _responses(residuals[:, _REWARD], treated, log.episode, draws, rng)
        arrays = {"weights": weights, "levels": levels, "response": response}
        self.worlds = World(
            max_steps_in_episode=np.full(draws, horizon, np.int32), **jax.tree.map(np.float32, arrays)
        )

    def _shown(self, obs: Array) -> Array:
        return obs[0].astype(jnp.int32) if self._log.states else obs

    def reset_env(self, key: Array, params: World) -> tuple[Array, Person]:
        first, second = jax.random.split(key)
        donor = jax.random.randint(first, (), 0, len(self._starts))
        response = params.response[0] + params.response[1] * jax.random.normal(second, (), jnp.float32)
        obs = jnp.asarray(self._starts)[donor]
        return self._shown(obs), Person(jnp.int32(0), obs, donor, response, jnp.float32(0), jnp.bool(False))

    def step_env(
        self, key: Array, state: Person, action: Any, params: World
    ) -> tuple[Array, Person, Array, Array, dict[str, Array]]:
        design, keys = self._design, jax.random.split(key, 3)
        step = jnp.minimum(state.time, design.horizon - 1)
        mean = (
            params.weights @ design(state.obs, state.burden, step, action, jnp)
            + jnp.asarray(params.levels)[:, state.donor]
        )
        noise = jnp.asarray(self._noise)[jax.random.randint(keys[0], (), 0, len(self._noise))]
        chance, treated = jax.random.uniform(keys[1], (3,), jnp.float32), design.treated(action)
        reward = mean[_REWARD] + state.response * treated
        if len(self._outcomes) == 2:
            low, high = self._outcomes
            reward = jnp.where(low + chance[_REWARD] * (high - low) < reward, high, low)
        else:
            reward += noise[_REWARD]
        stops, obs = chance < mean[:3], self._next(keys[2], state.obs, mean[3:], noise[3:])
        after = Person(
            state.time + 1, obs, state.donor, state.response, _FADE * state.burden + treated, stops[_LEFT]
        )
        terminated = stops[_TERMINATED] | (self._ends & (after.time >= params.max_steps_in_episode))
        return self._shown(obs), after, reward, terminated, {}

    def _next(self, key: Array, obs: Array, mean: Array, noise: Array) -> Array:
        entries, numbers = self._design.entries, jnp.clip(mean + noise, *self._range)
        numbers, columns = jnp.where(self._is_whole, jnp.round(numbers), numbers), []
        for place, own in enumerate(jax.random.split(key, len(obs))):
            mine = np.flatnonzero(entries.source == place)
            if self._lasts[place]:
                columns.append(obs[place])
            elif entries.is_flag[mine[0]]:
                word = weighted_choice(own, jnp.maximum(mean[mine], 0), jnp.ones(len(mine), bool))
                columns.append(jnp.asarray(entries.value[mine])[word])
            else:
                is_missing = len(mine) > 1 and jax.random.uniform(own) < mean[mine[1]]
                columns.append(jnp.where(is_missing, jnp.nan, numbers[mine[0]]))
        return jnp.stack(columns).astype(jnp.float32)

    def is_truncated(self, state: Person, params: World) -> Array:
        return state.has_left | (state.time >= params.max_steps_in_episode)

    @property
    def default_params(self) -> World:
        return jax.tree.map(lambda x: x[0], self.worlds)

    def action_space(self, params: World | None = None) -> spaces.Discrete:
        return spaces.Discrete(len(self._log.actions))


def _check(log: Log, entries: _Entries) -> None:
    size = len(entries.source)
    weights = len(log.actions) * (3 + size + (1 + len(_KNOTS)) * (~entries.is_flag).sum())
    if log.episodes < LEAST_EPISODES:
        raise InputError(f"A simulator needs {LEAST_EPISODES} episodes, and the log has {log.episodes}.")
    if size > _MOST_ENTRIES or weights > _MOST_WEIGHTS:
        raise InputError(
            f"A simulator is fitted to at most {_MOST_ENTRIES} numbers, words and states, with at most "
            f"{_MOST_WEIGHTS} weights for the actions. This log has {size:,}, and needs {weights:,}. {_OWN}"
        )
    if len(log) > _MOST_ROWS:
        raise InputError(
            f"A simulator is fitted to at most {_MOST_ROWS:,} rows. Use a sample of the episodes."
        )
    if len(unseen := np.setdiff1d(np.arange(len(log.actions)), log.action)):
        raise InputError(f"The log never takes the action {log.actions[unseen[0]]!r}. Give `simulator=`.")


def _responses(
    residuals: np.ndarray, treated: np.ndarray, person: np.ndarray, draws: int, rng: np.random.Generator
) -> np.ndarray:
    """`float[draws, 2]`, as in `World`. People's effects vary by as much as noise does not explain."""
    centred = treated - (np.bincount(person, treated) / np.bincount(person))[person]
    information, sums = np.bincount(person, centred**2), np.bincount(person, centred * residuals)
    excess = sums**2 - information * residuals.var()
    weights = rng.dirichlet(np.ones(len(sums)), draws)
    spread = np.sqrt(np.maximum(weights @ excess, 0) / np.maximum(weights @ information**2, 1e-9))
    return np.column_stack([rng.normal(0, spread / len(sums) ** 0.5), spread])
