"""gymnax's four MinAtar games (Young and Tian, 2019), with a rule of thumb for each and its opposite.

An observation is `float[row, column, channel]`, with row 0 at the top. The rules were written from the games'
source before any training, and were never tuned.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import gymnax
import jax.numpy as jnp
import numpy as np
from jax import Array

from csrl_jax.base.errors import check_choice
from csrl_jax.learners.pqn.learner import PQN
from csrl_jax.loop.methods import Method
from csrl_jax.rules.sets import UNRESTRICTED, Restrictions, restrictions
from csrl_jax.tasks.task import Preset, Task

Mask = Callable[[Array], Array]
_CELLS = np.arange(10, dtype=np.float32)
_FAR = 100.0
"""More than any distance on the board."""


def _place(board: Array) -> tuple[Array, Array]:
    """The row and column of the only cell that is set."""
    return (board * _CELLS[:, None]).sum(), (board * _CELLS).sum()


def _cheapest(costs: Array) -> Array:
    return costs == costs.min()


def asterix(obs: Array) -> Array:
    """Keep a cell away from the enemies in your row, and otherwise head for the nearest treasure."""
    row, column = _place(obs[..., 0])
    rows = jnp.clip(row + np.array([0, 0, -1, 0, 1], np.float32), 1, 8)[
        :, None
    ]  # wait, left, up, right, down
    columns = jnp.clip(column + np.array([0, -1, 0, 1, 0], np.float32), 0, 9)[:, None]
    # A row holds at most one thing. An empty one has it far outside the board.
    enemy, treasure = ((obs[..., channel] * (_CELLS + _FAR)).sum(1) - _FAR for channel in (1, 3))
    danger = ((rows == _CELLS) & (jnp.abs(columns - enemy) <= 1)).any(1)
    distance = (jnp.abs(rows - _CELLS) + jnp.abs(columns - treasure)).min(1)
    return _cheapest(2 * _FAR * danger + jnp.minimum(distance, _FAR))


def breakout(obs: Array) -> Array:
    """While the ball falls, keep the paddle within reach of where it will land."""
    (_, paddle), (row, column), (last_row, last_column) = (_place(obs[..., channel]) for channel in range(3))
    # A ball that has just bounced is still in its last row, or its last column.
    falls = (row > last_row) | ((row == last_row) & (row < 8))
    heading = jnp.where(column == last_column, jnp.sign(4.5 - column), column - last_column)
    # The paddle returns the ball from under row 8, or from where it would enter row 9.
    straight = column + heading * (np.array([8, 9], np.float32) - row)
    landings = jnp.minimum(jnp.maximum(straight, -1 - straight), 19 - straight)
    paddles = jnp.clip(paddle + np.array([0, -1, 1], np.float32), 0, 9)[:, None]  # wait, left, right
    return _cheapest(falls * jnp.maximum(jnp.abs(paddles - landings).min(1), 8 - row))


def freeway(obs: Array) -> Array:
    """Go up unless a car in the next lane is in your way or about to be, and never walk into one."""
    lane = (obs[1:, 4, 0, None, None] * obs[:-1, 2:7]).sum(0)  # its five cells around the chicken's column
    cars, trails = lane[:, 1] > 0, lane[:, 2:].sum(1) > 0
    coming = (cars[1] & trails[0]) | (cars[3] & trails[4])
    up = np.array([False, True, False])  # wait, up, down
    return coming | (up != cars[2])


def space_invaders(obs: Array) -> Array:
    """Get out from under a bullet. Otherwise fire if an alien is overhead, and never just wait."""
    cannon = obs[9, :, 0]
    columns = jnp.clip(
        (cannon * _CELLS).sum() + np.array([0, -1, 1, 0], np.float32), 0, 9
    )  # wait, left, right, fire
    danger = ((columns[:, None] == _CELLS) & (obs[7:9, :, 5].sum(0) > 0)).any(1)
    overhead = (obs[..., 1] * cannon).sum() > 0
    return _cheapest(
        _FAR * danger + np.array([2, 0, 0, 0], np.float32) + overhead * np.array([0, 1, 1, 0], np.float32)
    )


def opposite(rule: Mask) -> Mask:
    def mask(obs: Array) -> Array:
        """Do what the rule of thumb forbids, wherever it forbids anything."""
        allowed = rule(obs)
        return ~allowed | allowed.all()

    return mask


GAMES: dict[str, tuple[str, Mask]] = {
    "asterix": ("Asterix-MinAtar", asterix),
    "breakout": ("Breakout-MinAtar", breakout),
    "freeway": ("Freeway-MinAtar", freeway),
    "space-invaders": ("SpaceInvaders-MinAtar", space_invaders),
}
"""Each game's name in gymnax, and its rule of thumb."""
EVALUATION_EPISODES = {"asterix": 32, "breakout": 20, "freeway": 8, "space-invaders": 1}
"""Greedy episodes per score. Breakout's only chance is its start, and Space Invaders has none."""
RULE_SETS = {"none": (UNRESTRICTED,), "good": (UNRESTRICTED, "thumb"), "bad": (UNRESTRICTED, "opposite")}
_LEARNER = PQN(epsilon_floor=0.05)
"""These are the settings of the peer that it is compared with, and were not tuned."""


def rules(game: str) -> Restrictions:
    rule = GAMES[game][1]
    return restrictions(thumb=rule, opposite=opposite(rule), order=[])


def task(game: str, preset: Preset | str = Preset.QUICK) -> Task:
    """PQN under the selector of `auto`, with the same settings for each of `RULE_SETS`."""
    check_choice("game", game, GAMES)
    preset, (env, params) = Preset(preset), gymnax.make(GAMES[game][0])
    learner, seeds, steps = {
        Preset.SMOKE: (PQN(hidden=(16,), rollout=128, epsilon_steps=2000), 2, 12_000),
        Preset.QUICK: (_LEARNER, 10, 1_000_000),
        Preset.PAPER: (_LEARNER, 30, 1_000_000),
    }[preset]
    arguments = {
        "env": env,
        "env_params": params,
        "rules": rules(game),
        "learner": learner,
        "methods": {name: Method(only, auto=True) for name, only in RULE_SETS.items()},
        "steps": steps,
        "seeds": seeds,
        "evaluate": EVALUATION_EPISODES[game],
    }
    return Task(f"minatar-{game}", preset, 100, arguments)


def long_task(game: str, preset: Preset | str = Preset.QUICK) -> Task:
    """Ten million steps with no rules, at PQN's defaults. Only Asterix has a wider network."""
    short = task(game, preset)
    learner = PQN(hidden=(256, 64)) if game == "asterix" else PQN()
    changes: dict[Preset, dict[str, Any]] = {
        Preset.SMOKE: {"steps": 24_000},
        Preset.QUICK: {"steps": 10_000_000, "learner": learner, "seeds": 3},
        Preset.PAPER: {"steps": 10_000_000, "learner": learner},
    }
    methods = {"none": short.arguments["methods"]["none"]}
    arguments = {**short.arguments, **changes[short.preset], "methods": methods}
    return replace(short, name=f"{short.name}-long", arguments=arguments)
