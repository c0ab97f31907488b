"""Bounds on the actions' probabilities, a grid over the environment, and one seed's verdicts."""

import contextlib
import sqlite3

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import csrl_jax as csrl
from csrl_jax.loop.chances import bounded, checked
from envs_jax import tabular


def test_bounded_chances_keep_their_order_and_change_only_if_they_must():
    rng, bounds = np.random.default_rng(0), checked((0.1, 0.6))
    legal = (rng.random((2000, 4)) < 0.7) | np.eye(4, dtype=bool)[rng.integers(4, size=2000)]
    own = rng.dirichlet(np.full(4, 0.7), 2000) * legal
    own = np.float32(own / own.sum(1, keepdims=True))
    found = np.asarray(jax.jit(jax.vmap(bounded, (0, 0, None)))(own, legal, bounds), float)
    chooses = legal & (legal.sum(1, keepdims=True) > 1)
    np.testing.assert_allclose(found.sum(1), 1, atol=1e-6)
    assert not found[~legal].any() and found[chooses].min() >= 0.1 and found[chooses].max() <= 0.6
    inside = (((own >= 0.1) & (own <= 0.6)) | ~chooses).all(1)
    np.testing.assert_allclose(found[inside], own[inside], atol=1e-6)
    assert (np.diff(np.take_along_axis(found, (own + legal).argsort(1), 1)) >= -1e-6).all()
    np.testing.assert_allclose(bounded(jnp.eye(3)[0], np.ones(3, bool), bounds), [0.6, 0.2, 0.2], atol=1e-6)


@pytest.mark.slow
def test_a_cohort_keeps_to_its_bounds_and_its_hard_mask_and_logs_the_true_probabilities(tmp_path):
    rules = csrl.restrictions(first=lambda obs: jnp.arange(3) == 0, hard=lambda obs: jnp.arange(3) <= obs[0])
    given = {"learner": csrl.AutoDQN(hidden=(4,), replay_size=600), "probability_range": (0.1, 0.8)}
    rng = np.random.default_rng(0)
    with csrl.Cohort(np.zeros(1), 3, rules, journal=tmp_path / "j", **given) as cohort:
        actions = cohort.act(rng.integers(3, size=(600, 1)), episode=range(600))
        cohort.observe(None, rng.normal(actions), True, episode=range(600))
        cohort.act(rng.integers(3, size=(100_000, 1)), episode=range(600, 100_600))
    with contextlib.closing(sqlite3.connect(tmp_path / "j")) as database:
        made = pd.read_sql_query("SELECT * FROM decisions WHERE episode >= 600", database)
    assert (made["action"] <= made["x0"]).all() and (made.query("x0 == 0")["probability"] == 1).all()
    assert made.query("x0 > 0")["probability"].between(0.1, 0.8).all()
    for (_, _), part in made.groupby(["rule", "x0"]):
        by_action = part.groupby("action")["probability"]
        chance, share = by_action.mean(), by_action.size() / len(part)
        assert chance.sum() == pytest.approx(1, abs=1e-3)
        assert (np.abs(share - chance) <= 4 * np.sqrt(chance * (1 - chance) / len(part)) + 1e-6).all()
    favoured = made.query("x0 == 2 and probability > 0.79").groupby("rule")["action"].mean()
    assert favoured.to_dict() == {"U": 2, "first": 0}


@pytest.mark.slow
def test_a_sweep_is_bounded_under_a_grid_over_its_environment_and_judges_one_seed():
    env, _ = tabular.make(np.ones((1, 2, 1)), [[0.0, 1.0]], horizon=4)
    rules, grid = (
        csrl.restrictions(idle=lambda s: jnp.arange(2) == 0),
        {"env_params.max_steps_in_episode": [4, 2]},
    )
    given = {
        "methods": ["auto"],
        "learner": csrl.DoubleDQN(hidden=(), warmup=8, learning_rate=0.1, epsilon_decay=0.5),
    }
    result = csrl.sweep(
        env,
        rules,
        episodes=400,
        seeds=[3, 5],
        grid=grid,
        probability_range=(0.25, 0.75),
        progress=False,
        **given,
    )
    frame = result.to_frame().query("episode > 20")
    assert (frame["length"] == frame["env_params.max_steps_in_episode"]).all()
    paid = frame.groupby("rule")["episode_return"].sum() / frame.groupby("rule")["length"].sum()
    assert paid["U"] == pytest.approx(0.75, abs=0.03) and 0.1 < paid["idle"] < 0.4
    alone = result.verdicts(seed=5).xs("idle", level="rule")
    own = result.to_frame().query("seed == 5 and rule == 'idle'").groupby("length")["episode_return"].mean()
    np.testing.assert_allclose(alone["mean_return"], own[[4, 2]], rtol=1e-5)
    assert (alone["seeds"] == 1).all()
    with pytest.raises(csrl.InputError, match="no seed 4"):
        result.verdicts(seed=4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"probability_range": (0.4, 0.8)}, "at most 1/3"),
        ({"probability_range": (0.1, 0.4)}, "include 0.5"),
        ({"probability_range": 0.1}, "two finite numbers"),
        ({"budget": csrl.Budget(manual=True)}, "Only a cohort has `deploy`"),
        ({"budget": csrl.Budget(3, 9, manual=True)}, "Remove its `episodes`"),
        ({"grid": {"env_params.nois": [1]}}, "Did you mean 'noise'"),
        ({"grid": {"env_params.noise": ["loud"]}}, "must be a number"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, message):
    env, _ = tabular.make(np.ones((1, 3, 1)), np.zeros((1, 3)), horizon=2)
    with pytest.raises(csrl.InputError, match=message):
        csrl.sweep(env, episodes=9, **options)
