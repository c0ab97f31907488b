"""Problems whose policies have exact values, and logs of their current practice."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import special

import csrl_jax as csrl
from csrl_jax.rules.sets import Restrictions
from csrl_jax.screening.screening import Screening
from csrl_jax.screening.tree import Tree
from envs_jax import sepsis

Act = Callable[[np.ndarray], np.ndarray]
"""A policy for many observations at once."""


class Problem(Protocol):
    @property
    def rules(self) -> Restrictions: ...

    @property
    def actions(self) -> int: ...

    @property
    def practice(self) -> float:
        """The true value of current practice."""

    def frame(self, episodes: int, rng: np.random.Generator) -> pd.DataFrame:
        """A log of current practice, with probabilities."""

    def value(self, act: Act) -> float:
        """The true value of a policy."""


def acting(screening: Screening, rules: Restrictions, policy: str | Tree) -> Act:
    """A restriction's policy, or a tree with no rule. NumPy evaluates it, which spares compilations."""
    k = 0 if isinstance(policy, Tree) else screening.restrictions.names.index(policy)
    ranking = cast(Any, policy.learner).ranking if isinstance(policy, Tree) else screening._rankings[k]

    def act(obs: np.ndarray) -> np.ndarray:
        obs = np.zeros(len(obs), np.int32) if screening.log.states and obs.ndim > 1 else obs
        allowed = np.asarray(_masks(rules, len(screening.log.actions))(obs))[:, k]
        if (allowed.sum(1) == 1).all():
            return allowed.argmax(1)
        return np.where(allowed, ranking(obs), -np.inf).argmax(1)

    return act


@functools.cache
def _masks(rules: Restrictions, actions: int) -> Callable[[np.ndarray], jax.Array]:
    return jax.jit(jax.vmap(lambda obs: rules.at_observation(obs, actions)))


def draw(cumulative: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return (cumulative < rng.random((len(cumulative), 1)) * cumulative[:, -1:]).sum(1)


def stacked(steps: list[dict[str, Any]]) -> pd.DataFrame:
    sizes = [len(step["episode"]) for step in steps]
    columns = {name: np.concatenate([step[name] for step in steps]) for name in steps[0]}
    return pd.DataFrame({"step": np.repeat(np.arange(len(steps)), sizes), **columns})


@dataclass(frozen=True, eq=False)
class Finite:
    """A finite MDP. Moving to a state past the last row of `policy` ends the episode.

    Attributes:
        moves, rewards: `float[S, A, S + ends]`.
        policy: `float[S, A]`, current practice.
    """

    moves: np.ndarray
    rewards: np.ndarray
    start: np.ndarray
    policy: np.ndarray
    horizon: int
    noise: float
    rules: Restrictions

    @property
    def actions(self) -> int:
        return self.policy.shape[1]

    @functools.cached_property
    def _ladder(self) -> np.ndarray:
        """Each pair's cumulative probabilities, raised by its number, so that one search serves all."""
        cumulative = self.moves.reshape(self.policy.size, -1).cumsum(1)
        return (cumulative / cumulative[:, -1:] + np.arange(self.policy.size)[:, None]).ravel()

    @functools.cached_property
    def _expected(self) -> np.ndarray:
        return (self.moves * self.rewards).sum(-1)

    def frame(self, episodes: int, rng: np.random.Generator) -> pd.DataFrame:
        episode, state = np.arange(episodes), rng.choice(len(self.start), episodes, p=self.start)
        steps: list[dict[str, Any]] = []
        habit = self.policy.cumsum(1)
        while len(episode) and len(steps) < self.horizon:
            action = draw(habit[state], rng)
            place = np.searchsorted(self._ladder, state * self.actions + action + rng.random(len(state)))
            after = place % self.moves.shape[-1]
            reward = self.rewards[state, action, after] + self.noise * rng.normal(size=len(state))
            chance = self.policy[state, action]
            steps.append(dict(episode=episode, state=state, action=action, reward=reward, probability=chance))
            episode, state = episode[after < len(self.policy)], after[after < len(self.policy)]
        return stacked(steps)

    def _value(self, moves: np.ndarray, rewards: np.ndarray) -> float:
        here, total = self.start, 0.0
        for _ in range(self.horizon):
            here, total = (here @ moves)[: len(here)], total + here @ rewards
            if here.sum() < 1e-7:
                break
        return float(total)

    @functools.cached_property
    def practice(self) -> float:
        return self._value(
            np.einsum("sa,san->sn", self.policy, self.moves), (self.policy * self._expected).sum(1)
        )

    def value(self, act: Act) -> float:
        states = np.arange(len(self.policy), dtype=np.int32)
        action = act(states)
        return self._value(self.moves[states, action], self._expected[states, action])


def ward(effect: float = 1.0) -> Finite:
    """A random MDP of 12 states and 3 actions, which ends with probability 0.2 at each step.

    With no `effect`, all actions do the same.
    """
    rng = np.random.default_rng(0)
    moves, rewards = rng.dirichlet(np.full(12, 0.5), (12, 3)), rng.normal(0, 0.3, (12, 3, 1))
    moves, rewards = (x[:, :1] + effect * (x - x[:, :1]) for x in (moves, rewards))
    moves = np.concatenate([0.8 * moves, np.full((12, 3, 1), 0.2)], -1)
    policy = 0.1 + 0.7 * rng.dirichlet(np.ones(3), 12)
    rules = csrl.restrictions(
        gentle=lambda state: (jnp.arange(3) < 2) | (state >= 6),
        fixed=lambda state: jnp.arange(3) == state % 3,
    )
    return Finite(moves, np.broadcast_to(rewards, moves.shape), np.full(12, 1 / 12), policy, 500, 1.0, rules)


def river() -> Finite:
    """A chain of 6 states with a limit of 12 steps. Drifting pays a little; the far end pays more."""
    moves, rewards, states = np.zeros((6, 2, 6)), np.zeros((6, 2, 6)), np.arange(6)
    moves[states, 0, np.maximum(states - 1, 0)] = 1
    for shift, chance in ((-1, 0.05), (0, 0.25), (1, 0.7)):
        moves[states, 1, np.clip(states + shift, 0, 5)] += chance
    rewards[0, 0], rewards[5, 1] = 0.1, 1
    rules = csrl.restrictions(
        swim=lambda state: (jnp.arange(2) == 1) | (state < 2),
        rest=lambda state: (jnp.arange(2) == 0) | (state < 4),
    )
    return Finite(moves, rewards, np.eye(6)[0], np.tile([0.35, 0.65], (6, 1)), 12, 0.2, rules)


@functools.cache
def icu_sepsis() -> Finite:
    """The clinicians' policy, and a rule that caps vasopressors."""
    params, policy = sepsis.make()[1], sepsis.clinicians()[:713]
    moves = np.asarray(params.transitions, float)[:713]
    rewards = np.broadcast_to(params.move_rewards, params.transitions.shape)[:713]
    start = np.asarray(params.start, float)[:713]
    rules = csrl.restrictions(moderate=lambda state: jnp.arange(25) % sepsis.LEVELS < 2)
    return Finite(moves / moves.sum(-1, keepdims=True), rewards, start / start.sum(), policy, 500, 0.0, rules)


class Dosing:
    """Four doses, chosen from two measurements: a level that the doses move, and a fixed frailty.

    Values come from dynamic programming on a grid of 161 by 81 points, which is exact to about 0.002.
    """

    actions, horizon = 3, 4
    rules = csrl.restrictions(
        careful=lambda obs: (jnp.arange(3) < 2) | (obs[1] < 0.5),
        eager=lambda obs: (jnp.arange(3) > 0) | (obs[0] < -0.5),
    )
    _level, _frailty = np.linspace(-4, 4, 161), (np.arange(81) + 0.5) / 81
    _grid = np.stack(np.meshgrid(_level, _frailty, indexing="ij"), -1).reshape(-1, 2)

    @staticmethod
    def _habit(obs: np.ndarray) -> np.ndarray:
        return 0.05 + 0.85 * special.softmax(np.outer(0.8 * obs[:, 0] - obs[:, 1] + 0.3, np.arange(3)), 1)

    @staticmethod
    def _next_level(level: Any, action: Any) -> Any:
        return 0.7 * level + 0.4 - 0.4 * action

    @staticmethod
    def _reward(obs: np.ndarray, action: Any) -> np.ndarray:
        return -np.sqrt(1 + obs[:, 0] ** 2) + 0.3 * action * (np.tanh(obs[:, 0]) - obs[:, 1] + 0.3)

    def frame(self, episodes: int, rng: np.random.Generator) -> pd.DataFrame:
        obs, steps = np.stack([rng.normal(size=episodes), rng.random(episodes)], 1), []
        for _ in range(self.horizon):
            habit = self._habit(obs)
            action, episode = draw(habit.cumsum(1), rng), np.arange(episodes)
            reward = self._reward(obs, action) + rng.normal(0, 0.5, episodes)
            seen = dict(episode=episode, level=obs[:, 0], frailty=obs[:, 1])
            steps.append(seen | dict(action=action, reward=reward, probability=habit[episode, action]))
            obs = np.stack([rng.normal(self._next_level(obs[:, 0], action), 0.5), obs[:, 1]], 1)
        return stacked(steps)

    def _value(self, policy: np.ndarray) -> float:
        means = self._next_level(self._level[:, None, None], np.arange(3)[:, None])
        moves = special.softmax(-2 * (self._level - means) ** 2, -1)
        rewards = np.stack([self._reward(self._grid, action) for action in range(3)], 1)
        values = np.zeros((len(self._level), len(self._frailty)))
        for _ in range(self.horizon):
            later = (moves @ values).swapaxes(1, 2).reshape(-1, 3)
            values = (policy * (rewards + later)).sum(1).reshape(values.shape)
        return float(special.softmax(-(self._level**2) / 2) @ values.mean(1))

    @functools.cached_property
    def practice(self) -> float:
        return self._value(self._habit(self._grid))

    def value(self, act: Act) -> float:
        return self._value(np.eye(3)[act(self._grid.astype(np.float32))])


@dataclass(frozen=True)
class CartPole:
    """Gymnasium's CartPole-v1 under a linear controller that acts at random with probability `noise`.

    Values are means of simulated episodes: 4,000 for practice, and 200 for another policy.
    """

    gains: tuple[float, float, float, float]
    noise: float
    actions = 2
    rules = csrl.restrictions(toward=lambda obs: (jnp.arange(2) == (obs[2] > 0)) | (jnp.abs(obs[2]) < 0.1))

    @staticmethod
    def step(obs: np.ndarray, action: np.ndarray) -> np.ndarray:
        _, speed, angle, spin = obs.T
        push = (20.0 * action - 10 + 0.05 * spin**2 * np.sin(angle)) / 1.1
        turn = (9.8 * np.sin(angle) - np.cos(angle) * push) / (0.5 * (4 / 3 - 0.1 * np.cos(angle) ** 2 / 1.1))
        return obs + 0.02 * np.stack([speed, push - 0.05 * turn * np.cos(angle) / 1.1, spin, turn], 1)

    def _play(self, act: Act, episodes: int, rng: np.random.Generator) -> list[tuple[np.ndarray, ...]]:
        """Each step's observations and actions, and which episodes were running before it and after it."""
        obs, alive = rng.uniform(-0.05, 0.05, (episodes, 4)), np.ones(episodes, bool)
        steps: list[tuple[np.ndarray, ...]] = []
        while alive.any() and len(steps) < 500:
            action = act(obs.astype(np.float32))
            after = np.where(alive[:, None], self.step(obs, action), obs)
            stays = alive & (np.abs(after[:, 0]) <= 2.4) & (np.abs(after[:, 2]) <= np.radians(12))
            steps.append((obs, action, alive, stays))
            obs, alive = after, stays
        return steps

    def _noisy(self, rng: np.random.Generator) -> Act:
        return lambda obs: ((obs @ self.gains > 0) ^ (rng.random(len(obs)) < self.noise / 2)).astype(int)

    def frame(self, episodes: int, rng: np.random.Generator) -> pd.DataFrame:
        steps = []
        for step, (obs, action, alive, stays) in enumerate(self._play(self._noisy(rng), episodes, rng)):
            meant = action == (obs.astype(np.float32) @ self.gains > 0)
            columns = dict(zip(("position", "speed", "angle", "spin"), obs.T, strict=True)) | {
                "episode": np.arange(episodes),
                "action": action,
                "reward": np.ones(episodes),
                "probability": np.where(meant, 1 - self.noise / 2, self.noise / 2),
                "truncated": stays & (step == 499),
            }
            steps.append({name: values[alive] for name, values in columns.items()})
        return stacked(steps)

    def _mean(self, act: Act, episodes: int) -> float:
        return sum(step[2].sum() for step in self._play(act, episodes, np.random.default_rng(1))) / episodes

    @functools.cached_property
    def practice(self) -> float:
        return self._mean(self._noisy(np.random.default_rng(0)), 4000)

    def value(self, act: Act) -> float:
        return self._mean(act, 200)
