"""Small runs of the studies in `scripts/check_screening.py`, on logs whose truth is known."""

import numpy as np
import pandas as pd
import pytest

import csrl_jax as csrl
from csrl_jax import exact
from envs_jax import tabular
from scripts.screening_studies import cases, problems, studies

pytestmark = pytest.mark.slow


def trials(name, count):
    return pd.DataFrame([row for seed in range(1000, 1000 + count) for row in studies.trial(name, seed)])


@pytest.mark.parametrize(
    ("name", "count", "least_gain"),
    [
        ("ward", 3, 0.6),
        ("river", 2, 3),
        ("dosing", 1, 0.3),
        ("curved", 3, 0.12),
        ("wild", 3, 0.45),
        ("irrelevant", 3, 0.45),
        ("wild reward", 3, 0.45),
        ("hidden fatigue", 2, 3),
        ("batches", 3, 0.95),
        ("persistent", 3, 2),
        ("parallel arms", 3, 2),
    ],
)
def test_intervals_cover_the_truth_and_policies_improve(name, count, least_gain):
    rates = studies.intervals(trials(name, count))
    assert rates["answered"].min() == 1 and rates["covered"].mean() >= 0.6
    assert (rates["bias"].abs() < rates["width"] / 2).all()
    assert rates["true_gain"].xs("U", level="rule").min() > least_gain


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("no effect", 12),
        ("drift", 12),
        ("rare", 30),
        ("drop-out", 8),
        ("sloped", 10),
        ("many rules", 3),
        ("sites", 3),
        ("dated", 6),
        ("crossed", 4),
    ],
)
def test_no_effect_is_seldom_given_a_verdict(name, count):
    rates = studies.intervals(each := trials(name, count))
    assert rates["answered"].min() == 1 and rates["true_gain"].abs().max() < 1e-6
    assert rates["false"].mean() <= 0.12 and each["recommended"].sum() <= 1


def test_people_who_differ_in_their_baselines():
    """A model that takes the moving average for the person's state finds three times the true gain."""
    rates = studies.intervals(trials("traits", 1))
    assert rates["covered"].min() == 1 and rates["narrow"].max() == 0
    assert rates["true_gain"].xs("U", level="rule").min() > 3.5 and rates["width"].max() < 16


def test_slow_harm_is_not_called_a_gain_in_a_small_trial():
    rates = studies.intervals(trials("slow harm", 6))
    assert rates["answered"].min() == 1 and rates["better"].mean() <= 0.12


def test_a_confounder_that_is_the_difference_of_two_readings():
    rng = np.random.default_rng(0)
    obs = rng.normal(size=(8000, 6))
    change, obs[:, 1] = np.abs(obs[:, 1]), 0.95 * obs[:, 0] + 0.31 * obs[:, 1]
    action = 1 * (rng.random(8000) < np.where(change > 0.7, 0.8, 0.2))
    frame = pd.DataFrame(obs, columns=list("abcdef")).assign(action=action, reward=rng.normal(change))
    assert abs(csrl.screen(csrl.read_log(frame), cases.TREAT).summary().gain["treat"]) < 0.04


def test_a_cohorts_own_journal():
    rates = studies.intervals(trials("journal", 1))
    assert rates["answered"].min() == 1 and rates["covered"].mean() >= 0.75


@pytest.mark.parametrize("name", ["fixed", "protocol"])
def test_a_practice_that_never_varies_is_declined(name):
    assert trials(name, 2)["shortfall"].str.contains("nothing to compare|almost no cases").all()


def test_a_rule_never_followed_gets_no_estimate():
    answered = studies.intervals(trials("never followed", 2))["answered"]
    assert answered.xs("U", level="rule").min() == 1 and answered.xs("never", level="rule").max() == 0


def test_a_planted_tree_is_recovered():
    assert trials("planted", 6)["recovered"].mean() >= 0.8


def test_the_studies_true_values_agree_with_other_code():
    import gymnasium

    river, env, rng = problems.river(), gymnasium.make("CartPole-v1"), np.random.default_rng(0)
    _, params = tabular.make(river.moves, river.rewards, horizon=river.horizon)
    assert river.practice == pytest.approx(exact.stochastic_value(params, river.policy), rel=1e-5)
    dosing = problems.Dosing()
    assert dosing.frame(40_000, rng).reward.sum() / 40_000 == pytest.approx(dosing.practice, abs=0.03)
    obs = env.reset(seed=0)[0][None]
    for action in (1, 1, 0):
        np.testing.assert_allclose(
            obs := problems.CartPole.step(obs, action), [env.step(action)[0]], atol=1e-6
        )
    messages = cases.Messages(days=5)
    assert messages.frame(20_000, rng).reward.sum() / 20_000 == pytest.approx(messages.practice, abs=0.05)
    always = sum(0.5 - 0.5 * (1 - 0.7**day) for day in range(5))
    assert messages.value(lambda obs: np.ones(len(obs), int)) == pytest.approx(always)


def test_irrelevant_columns_do_not_bias_the_estimate():
    """It is set against the estimate that knows the true policy and outcomes, which shares its noise."""
    errors = []
    for seed in range(5):
        frame = cases.clean(22).frame(3000, np.random.default_rng(seed))
        sign = np.sign(frame.x0)
        agrees = frame.action == (sign > 0)
        oracle = (
            (sign > 0).mean()
            + (2 * agrees * (frame.reward - frame.action * sign)).mean()
            - frame.reward.mean()
        )
        errors.append(csrl.screen(csrl.read_log(frame)).summary().gain["U"] - oracle)
    assert abs(np.mean(errors)) < 0.01
