"""The fitted simulator and the rehearsal, against worlds whose truth is known."""

from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import csrl_jax as csrl
from csrl_jax.cli.app import app
from csrl_jax.study import regression
from csrl_jax.study.people import People
from csrl_jax.study.rehearsal import Rehearsal
from scripts.study_checks import worlds


@pytest.mark.parametrize("kind", ["effect", "none", "rare", "wild"])
def test_the_regressions_doubt_covers_the_truth_where_people_differ(kind):
    covered, person = [], np.repeat(np.arange(40), 8)
    for seed in range(25):
        rng = np.random.default_rng(seed)
        x = np.column_stack([np.ones(320), rng.normal(size=40)[person], rng.normal(size=(320, 4))])
        truth = np.array([0.3, 0.4, 0, 0, 0]) * (kind == "effect")
        noise = {"rare": 1.0 * (rng.random(320) < 0.02), "wild": rng.lognormal(0, 2, 320)}
        y = x[:, 1:] @ truth + noise.get(kind, rng.normal(size=320) + rng.normal(size=40)[person])
        wide = np.arange(6)[None] < 2
        weights = regression.draw(x, y[:, None], np.ones((320, 1), bool), person, wide, 40, rng).weights[
            :, 0, 1:
        ]
        covered.append(np.abs(weights.mean(0) - truth) <= 1.645 * weights.std(0))
    assert np.mean(covered) >= 0.85 and np.mean(covered, 0).min() >= 0.7


def test_simulated_people_keep_their_words_gaps_levels_and_drop_out():
    rng, rows = np.random.default_rng(0), []
    for person, level in enumerate(rng.normal(size=200)):
        for day in range(min(rng.geometric(0.1), 6)):
            own = {
                "site": "ab"[person % 2],
                "weekday": (person + day) % 7,
                "score": rng.normal() if rng.random() < 0.7 else np.nan,
            }
            rows.append(
                own
                | {
                    "episode": person,
                    "step": day,
                    "action": (a := rng.integers(2)),
                    "reward": rng.normal(level + a, 0.3),
                }
            )
    log = csrl.read_log(pd.DataFrame(rows), features=["site", "weekday", "score"])
    env = People(log, 6, 1, rng)

    def two_days(key):
        keys, world = jax.random.split(key, 3), env.default_params
        obs, state = env.reset_env(keys[0], world)
        after, state, first, ended, _ = env.step_env(keys[1], state, jax.numpy.int32(0), world)
        return (
            obs,
            after,
            first,
            env.step_env(keys[2], state, jax.numpy.int32(1), world)[2],
            ended | env.is_truncated(state, world),
        )

    obs, after, first, second, stopped = map(
        np.asarray, jax.jit(jax.vmap(two_days))(jax.random.split(jax.random.key(0), 3000))
    )
    assert (obs[:, 0] == after[:, 0]).all() and np.mean(after[:, 1] == (obs[:, 1] + 1) % 7) > 0.98
    assert np.isnan(after[:, 2]).mean() == pytest.approx(0.3, abs=0.07) and stopped.mean() == pytest.approx(
        0.1, abs=0.04
    )
    assert (second - first).mean() == pytest.approx(1, abs=0.15) and np.corrcoef(first, second)[0, 1] > 0.8


@pytest.mark.parametrize("kind", ["normal", "wild"])
def test_the_range_of_few_runs_holds_nine_further_gains_in_ten(kind):
    """Each size stands for another rehearsal of 19 runs."""
    gains = np.random.default_rng(0).normal(size=(1000, 20))
    gains = np.exp(2 * gains) if kind == "wild" else gains
    runs = pd.DataFrame(
        {"people": np.repeat(range(1000), 19), "effects": "full", "gain": gains[:, 1:].ravel()}
    )
    found = Rehearsal(runs, None, None, {}).summary()
    assert np.mean((found["low"] <= gains[:, 0]) & (gains[:, 0] <= found["high"])) == pytest.approx(
        0.9, abs=0.03
    )


def test_simulated_messages_cost_later_what_they_do_in_truth():
    """The fatigue is too slight for one pilot to show, so a sparse prior would take it for none."""
    truth, costs = replace(worlds.NO_EFFECT, effect=0.3, tiring=0.05), []
    for seed in range(12):
        log = csrl.read_log(worlds.pilot(truth, seed), worlds.ACTIONS, features=["mood"])
        env = People(log, 30, 20, np.random.default_rng(seed))
        after = [env._design(log.obs[:1], np.full(1, x), np.ones(1), np.zeros(1, int))[0] for x in (0, 1)]
        costs.append(env.worlds.weights[:, 0].mean(0) @ (after[0] - after[1]))
    assert np.mean(costs) == pytest.approx(0.05, abs=0.015)


@pytest.mark.slow
def test_the_command_foresees_the_gain_and_the_power_and_few_false_findings(tmp_path, monkeypatch):
    """A message adds to each of 6 outcomes, and its chance can rise by 0.3, from a half to 0.8."""
    monkeypatch.chdir(tmp_path)
    (pilot := worlds.pilot(replace(worlds.NO_EFFECT, effect=0.6), 0, 100, 6)).to_csv("pilot.csv", index=False)
    effect = -pilot.groupby("action")["reward"].mean().diff().iloc[1]
    options = (
        "--actions none,message --features mood,weather --people 30,90 --entry 3 --update-every 3 --runs 15"
    )
    run = CliRunner().invoke(
        app, f"rehearse pilot.csv {options} --probability-range 0.1,0.8 --gamma 0.5 --csv runs.csv"
    )
    assert run.exit_code == 0, run.output
    runs = pd.read_csv("runs.csv").set_index(["effects", "people"]).sort_index()
    gains, most = runs.loc["full", 90]["gain"], 6 * 0.3 * effect
    assert gains.min() > 0 and most / 2 < gains.mean() < most  # it starts at the pilot's coin
    assert runs.loc["halved"]["gain"].mean() == pytest.approx(runs.loc["full"]["gain"].mean() / 2, rel=0.2)
    power = runs["effect of message"].isin(["higher", "lower"]).groupby(["effects", "people"]).mean()
    assert (
        power["full", 90] > 0.85
        and power["halved", 30] < power["halved", 90]
        and power["none"].mean() <= 0.15
    )
    assert (
        "With 90 people" in (tmp_path / "rehearsal.html").read_text()
        and "The simulator matches" in run.output
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"people": []}, "`people` is empty"),
        ({"people": [100, 0.5]}, "whole number"),
        ({"people": 10**9}, "This rehearsal needs about"),
        ({"entry": [0, 0]}, "a share of the people"),
        ({"by": ["height"]}, "has no 'height'"),
        ({"env_params": worlds.NO_EFFECT}, "without a `simulator`"),
        ({"learner": csrl.DoubleDQN()}, "must be an AutoDQN"),
        ({}, "needs 20 episodes"),
    ],
)
def test_a_bad_plan_is_refused_before_any_work(options, message):
    table = pd.DataFrame(
        {"x": np.arange(10) / 3, "action": np.arange(10) % 2, "reward": np.sin(np.arange(10))}
    )
    with pytest.raises(csrl.InputError, match=message):
        csrl.rehearse(csrl.read_log(table, features=["x"]), **{"people": 50} | options)
