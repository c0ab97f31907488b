import numpy as np
import pandas as pd
import pytest

import csrl_jax as csrl
from csrl_jax.logs import chances


def trial(chance, size=2000):
    rng = np.random.default_rng(0)
    chance = rng.uniform(*chance, size)
    action = np.where(rng.random(size) < chance, "drug", "placebo")
    return pd.DataFrame({"action": action, "reward": rng.normal(size=size), "probability": chance})


@pytest.mark.parametrize("chance", [(0.3, 0.3), (0.7, 0.7), (0.9, 0.9), (0.1, 0.9), (0.25, 0.75), (0.6, 0.9)])
def test_the_chance_of_treatment_is_not_that_of_the_action(chance):
    frame = trial(chance)
    with pytest.raises(csrl.InputError, match=r"cannot hold.*probability=\{'\w+': 'probability'\}"):
        csrl.read_log(frame)
    right = np.where(frame.action == "drug", frame.probability, 1 - frame.probability)
    for log in (
        csrl.read_log(frame, probability={"drug": "probability"}),
        csrl.read_log(frame.assign(probability=right)),
    ):
        np.testing.assert_allclose(log.probability, right)
        assert "probability" not in log.columns


def test_constant_chances():
    frame = trial((0.25, 0.25)).drop(columns="probability")
    log = csrl.read_log(frame, probability={"Drug": 0.25})
    assert log.probability.tolist() == np.where(frame.action == "drug", 0.25, 0.75).tolist()
    assert set(csrl.read_log(trial((0.5, 0.5)), probability=0.5).probability) == {0.5}
    for given, message in (
        (0.25, "cannot each have"),
        (0.5, "not equally likely"),
        ({"placebo": 0.25}, "which action has which"),
        ({"drug": 0.25, "placebo": 0.5}, "add up to 0.75"),
        ({"drug": 0}, "no chance"),
        ({"drag": 0.25}, "each of the actions"),
        ({"drug": 25}, "from 0 to 1"),
    ):
        with pytest.raises(csrl.InputError, match=message):
            csrl.read_log(frame, probability=given)


def test_the_chance_of_any_treatment_among_three_arms():
    frame = pd.DataFrame({"action": np.arange(300) % 3, "reward": 0, "probability": 2 / 3})
    with pytest.raises(csrl.InputError, match="cannot hold"):
        csrl.read_log(frame)


def test_drop_out_is_not_taken_for_a_wrong_chance():
    frame = trial((0.5, 0.5))
    frame.loc[(frame.action == "drug") & (frame.reward < 0.5), "reward"] = None
    assert csrl.read_log(frame, drop_missing=True).dropped == frame.reward.isna().sum()


@pytest.mark.parametrize("count", [2, 3, 10])
def test_true_chances_pass_with_rare_and_forbidden_actions_and_rounding(count):
    rng = np.random.default_rng(count)
    for size, sharpness in [(30, 1), (300, 0.3), (3000, 3)] * 40 + [(50_000, 1)]:
        weights = rng.gamma(sharpness, size=(size, count)) + 1e-9
        weights[:, 1:] *= rng.random((size, count - 1)) < 0.7
        policy = weights / weights.sum(1, keepdims=True)
        action = (policy.cumsum(1) < rng.random((size, 1))).sum(1)
        taken = policy[np.arange(size), action]
        assert not chances._impossible(action, taken, count)
        assert not chances._impossible(action, taken.round(2).clip(0.01), count)
