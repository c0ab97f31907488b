import numpy as np
import pytest

import csrl_jax as csrl
from csrl_jax.results import evidence
from envs_jax import tabular


def bandit(rng, means, seeds):
    """Returns and choices `[S, E]` of UCB over learners whose expected returns are `means[K, E]`."""
    size, episodes = means.shape
    returns, chosen = np.zeros((seeds, episodes)), np.zeros((seeds, episodes), int)
    count, total, runs = np.zeros((seeds, size)), np.zeros((seeds, size)), np.arange(seeds)
    for h in range(episodes):
        scores = total / np.maximum(count, 1) + 0.2 * np.sqrt(np.log(h + 1) / np.maximum(count, 1))
        chosen[:, h] = k = np.where(count == 0, 100 + rng.random(count.shape), scores).argmax(1)
        returns[:, h] = means[k, h] + rng.normal(0, 0.05, seeds)
        count[runs, k] += 1
        total[runs, k] += returns[:, h]
    return returns, chosen


RISING = np.linspace(0.1, 0.9, 200)


def judge(synthetic, returns, chosen, dropped_at=0):
    result = synthetic({"m": returns}, {"m": chosen})
    result.data["dropped_at"][..., 1] = dropped_at
    return result.verdicts().loc["m", "a"]


def test_weights_by_hand():
    """After one episode of the rule, its lean is 1/4 and its lead 1/2. A third learner changes neither."""
    weights = evidence.balance(np.array([[1, 0, -1], [1, 1, 0]]))
    np.testing.assert_allclose(
        weights, [[0.5, 0, 0.5 + 1 / 8 + 1 / 40], [0.5, 0.5 - 1 / 8 - 1 / 40, 0]], 1e-6
    )


def test_no_weight_depends_on_a_later_choice():
    side = np.random.default_rng(0).integers(-1, 2, (20, 100))
    np.testing.assert_array_equal(evidence.balance(side)[:, :40], evidence.balance(side[:, :40]))


def test_episodes_count_up_to_the_one_after_which_the_rule_was_dropped():
    chosen, dropped_at = np.array([[0, 2, 1, 0]] * 2), np.array([[0, 3, 0], [0, 0, 2]])
    assert evidence.sides(chosen, dropped_at, rule=1, baseline=0).tolist() == [[-1, 0, 1, 0], [-1, 0, 1, -1]]


def test_rules_that_change_nothing_in_a_real_sweep_are_unclear():
    env, params = tabular.make(np.ones((1, 4, 1)), np.full((1, 4), 0.5), horizon=1, noise=1.0)
    rules = csrl.restrictions(low=lambda obs: np.arange(4) < 2, high=lambda obs: np.arange(4) >= 2)
    run = csrl.sweep(
        env,
        rules,
        env_params=params,
        learner=csrl.UCRL(1, horizon=1),
        selector=csrl.AdaptiveUCB(),
        methods=["csrl"],
        episodes=2000,
        seeds=20,
        progress=False,
    )
    verdicts = run.verdicts().loc["csrl"].loc[["low", "high"]]
    assert verdicts["verdict"].tolist() == ["unclear", "unclear"]
    assert (verdicts["high"] - verdicts["low"]).max() < 0.4
    assert verdicts["gain"].abs().max() < 0.15


@pytest.mark.parametrize("seeds", [1, 4])
def test_units_do_not_matter_and_swapping_the_learners_mirrors_the_gain(synthetic, seeds):
    returns, chosen = bandit(np.random.default_rng(0), np.full((2, 200), [[0.5], [0.55]]), seeds)
    columns = ["gain", "low", "high"]
    gain, low, high = judge(synthetic, returns, chosen)[columns]
    assert 0 < low < 0.05 < high
    scaled = judge(synthetic, 1e9 * returns - 3e9, chosen)[columns] / 1e9
    assert scaled.tolist() == pytest.approx([gain, low, high], 1e-3)
    assert judge(synthetic, returns, 1 - chosen)[columns].tolist() == pytest.approx(
        [-gain, -high, -low], 1e-3
    )


@pytest.mark.parametrize("seeds", [1, 5])
@pytest.mark.parametrize(("gain", "verdict"), [(0, "unclear"), (2, "helpful")])
def test_returns_without_noise(synthetic, seeds, gain, verdict):
    chosen = np.random.default_rng(0).integers(0, 2, (seeds, 100))
    row = judge(synthetic, 0.1 + gain * chosen, chosen)
    assert row["verdict"] == verdict
    assert row[["gain", "low", "high"]].tolist() == pytest.approx([gain] * 3, abs=1e-5)


@pytest.mark.parametrize(
    ("seeds", "dropped_at", "rule_rises", "verdict"),
    [
        (5, 40, False, "harmful"),
        (4, 40, False, "unclear"),
        (5, 38, False, "unclear"),
        (5, 40, True, "unclear"),
    ],
)
def test_a_rule_stuck_at_the_worst_return(synthetic, seeds, dropped_at, rule_rises, verdict):
    """U first rises in episode 39, by amounts too unequal for a t interval."""
    chosen = np.where(np.arange(100) < dropped_at, np.arange(100) % 2, 0)
    returns = np.full((seeds, 100), -500.0)
    returns[:, 38:] += (chosen[38:] == 0) * np.array([300, 1, 2, 5, 3])[:seeds, None]
    returns[0, 39] += rule_rises
    row = judge(synthetic, returns, chosen, dropped_at)
    assert row["verdict"] == verdict and (row["high"] <= 0 or verdict == "unclear")


def test_seeds_that_never_used_the_rule_are_left_out(synthetic):
    returns, chosen = bandit(np.random.default_rng(0), np.full((2, 200), 0.5), 3)
    chosen[2] = 0
    columns = ["gain", "low", "high"]
    expected = judge(synthetic, returns[:2], chosen[:2])[columns].tolist()
    assert judge(synthetic, returns, chosen)[columns].tolist() == pytest.approx(expected)
    unused = judge(synthetic, returns, 0)
    assert unused["verdict"] == "unclear" and unused[columns].isna().all()


def test_a_starved_rule_is_named_harmful(synthetic):
    returns, chosen = bandit(np.random.default_rng(0), np.stack([RISING, RISING + 0.2, 0 * RISING]), 10)
    verdicts = synthetic({"m": returns}, {"m": chosen}, rules=("U", "good", "bad")).verdicts().loc["m"]
    assert verdicts["verdict"].tolist() == ["baseline", "helpful", "harmful"]
    assert verdicts.loc["bad", "share"] < 0.02 and verdicts.loc["bad", "dropped"] == 0
    assert verdicts.loc["good", "low"] < 0.2 < verdicts.loc["good", "high"]


def test_a_rule_that_helped_early_is_not_blamed_for_later_learning(synthetic):
    chosen = np.where(np.arange(200) < 20, np.arange(200) % 2, 0)
    returns = RISING + 0.1 * chosen + np.random.default_rng(0).normal(0, 0.01, (5, 200))
    verdicts = synthetic({"m": returns}, {"m": chosen}).verdicts().loc["m"]
    assert verdicts.loc["a", "mean_return"] < verdicts.loc["U", "mean_return"]
    assert verdicts.loc["a", "verdict"] == "helpful"


def test_usage_counts_what_was_played_in_methods_with_a_choice(synthetic):
    returns, chosen = [[1, 2, 3, 4], [5, 6, 7, 8], [9, 9, 9, 9]], [[1, 0, 0, 0], [1, 0, 1, 0], [1, 1, 1, 1]]
    result = synthetic({"m": returns, "alone": returns}, {"m": chosen}, failed={(0, 2): 1})
    result.data["dropped_at"][0, :, 1] = [1, 3, 0]
    verdicts = result.verdicts()
    assert verdicts.index.tolist() == [("m", "U"), ("m", "a")]
    columns = ["share", "mean_return", "dropped", "dropped_at", "seeds", "failed"]
    assert verdicts.loc[("m", "a"), columns].tolist() == pytest.approx([4 / 9, 22 / 4, 2, 2, 3, 1])


def test_no_verdict_from_a_few_episodes_or_without_u(synthetic):
    result = synthetic({"m": [[1, 50, 2, 60]]}, {"m": [0, 1, 0, 1]})
    row = result.verdicts().loc["m", "a"]
    assert row["verdict"] == "unclear" and row["gain"] > 40 and np.isnan(row["low"])
    result = synthetic({"m": [[1, 5, 5, 5]]}, {"m": [1, 2, 2, 2]}, rules=("U", "a", "b"))
    result.data["member"][0, 0] = False
    verdicts = result.verdicts().loc["m"]
    assert verdicts["share"].to_dict() == {"a": 0.25, "b": 0.75}
    assert set(verdicts["verdict"]) == {"no baseline"}


def test_drops_by_hand(synthetic):
    rules, chosen = ("U", "gone", "wide", "tight", "other"), [0, 1, 2, 3, 4, 3, 4, 3, 0]
    result = synthetic(
        {"m": np.zeros((2, 1, 9))},
        {"m": chosen},
        rules=rules,
        grid={"elimination.threshold": [0.01, 0.25]},
        order=[["gone", "tight"], ["wide", "tight"]],
        return_range=[0, 10],
    )
    data = result.data
    data["shaped_return"] = data["episode_return"] + np.array([1, 10, 7, -5, 6, 3, 90, 3, 99])
    data["delta"][:] = [9, 9, 9, 9, 9, 0.2, 9, -0.4, 9]
    data["dropped_at"][0, 1, 0] = [0, 2, 0, 8, 0]
    assert result.drops().loc["m", 0.25, "tight", 0].to_dict() == {
        "episode": 8,
        "max_delta": pytest.approx(0.2),
        "threshold": 0.25,
        "patience": 2,
        "looser": "U, wide",
        "mean": 2,
        "leader": "other",
        "leader_mean": 8,
    }


def test_with_a_margin_the_leader_is_one_that_clears_it(synthetic):
    returns, chosen = [[[0, 100, 10, 10, 1, 1]]], [0, 0, 2, 2, 1, 1]
    result = synthetic({"m": returns}, {"m": chosen}, rules=("U", "a", "b"), grid={"elimination.margin": [2]})
    result.data["dropped_at"][..., 1] = 6
    assert result.drops()["leader"].item() == "b"
