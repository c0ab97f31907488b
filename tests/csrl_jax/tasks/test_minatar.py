"""The rules of thumb, on boards drawn by hand and against the games themselves."""

import gymnax
import jax
import numpy as np
import pytest

from csrl_jax.tasks import minatar

SHAPES = {"asterix": 4, "breakout": 4, "freeway": 7, "space-invaders": 6}
ACTIONS = {"asterix": "wlurd", "breakout": "wlr", "freeway": "wud", "space-invaders": "wlrf"}
BOARDS = [  # the cells that are set, as (row, column, channel), and the initials of the allowed actions
    ("asterix", [(5, 5, 0)], "wlurd"),
    ("asterix", [(5, 5, 0), (5, 7, 1)], "wlud"),
    ("asterix", [(5, 5, 0), (2, 8, 3), (8, 0, 3)], "ur"),
    ("asterix", [(5, 5, 0), (2, 8, 3), (4, 4, 1)], "r"),
    ("asterix", [(1, 0, 0), (1, 1, 1)], "d"),
    ("breakout", [(9, 0, 0), (6, 5, 1), (7, 4, 2)], "wlr"),
    ("breakout", [(9, 0, 0), (8, 5, 1), (8, 4, 2)], "wlr"),
    ("breakout", [(9, 4, 0), (8, 5, 1), (7, 4, 2)], "r"),
    ("breakout", [(9, 5, 0), (8, 5, 1), (7, 4, 2)], "wr"),
    ("breakout", [(9, 0, 0), (6, 5, 1), (5, 4, 2)], "r"),
    ("breakout", [(9, 7, 0), (4, 1, 1), (3, 2, 2)], "wl"),
    ("freeway", [(9, 4, 0), (7, 4, 1), (7, 3, 2)], "u"),
    ("freeway", [(9, 4, 0), (8, 4, 1), (8, 3, 2)], "wd"),
    ("freeway", [(5, 4, 0), (4, 5, 1), (4, 6, 6)], "wud"),
    ("freeway", [(5, 4, 0), (4, 5, 1), (4, 4, 6)], "u"),
    ("space-invaders", [(9, 5, 0), (2, 5, 1)], "f"),
    ("space-invaders", [(9, 5, 0), (2, 6, 1)], "lrf"),
    ("space-invaders", [(9, 5, 0), (2, 5, 1), (8, 5, 5)], "lr"),
    ("space-invaders", [(9, 0, 0), (7, 0, 5)], "r"),
]


@pytest.mark.parametrize(("game", "cells", "expected"), BOARDS)
def test_a_rule_and_its_opposite_on_a_board(game, cells, expected):
    obs, rule, actions = np.zeros((10, 10, SHAPES[game]), np.float32), minatar.GAMES[game][1], ACTIONS[game]
    obs[tuple(np.transpose(cells))] = 1
    allowed, opposed = (np.array(list(actions))[np.asarray(f(obs))] for f in (rule, minatar.opposite(rule)))
    assert "".join(allowed) == expected
    assert set(opposed) == (set(actions) - set(expected) or set(actions))


def test_breakouts_rule_allows_just_the_moves_after_which_the_game_can_still_return_the_ball():
    env, params = gymnax.make("Breakout-MinAtar")
    key = jax.random.key(0)
    start = env.reset(key, params)[1]

    def check(paddle, column, direction):
        """From row 5, one step shows the trail, and three more decide."""
        state = start.replace(pos=paddle, ball_y=5, ball_x=column, ball_dir=direction)
        obs, state, *_ = env.step_env(key, state, 0, params)

        def survives(plan):
            def step(state, action):
                return env.step_env(key, state, action, params)[1], None

            return ~jax.lax.scan(step, state, plan)[0].terminal

        plans = np.indices((3, 3, 3)).reshape(3, -1).T
        return minatar.breakout(obs), jax.vmap(survives)(plans).reshape(3, 9).any(1)

    paddle, column, direction = np.indices((10, 10, 2)).reshape(3, -1)
    allowed, saves = jax.device_get(jax.jit(jax.vmap(check))(paddle, column, direction + 2))
    assert 50 < saves.any(1).sum() < 200
    np.testing.assert_array_equal(allowed[saves.any(1)], saves[saves.any(1)])
