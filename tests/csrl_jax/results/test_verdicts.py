import numpy as np
import pytest

from csrl_jax.results.verdicts import gain


def bandit(rng, means, seeds):
    """Returns and choices `[S, E]` of UCB over learners whose expected returns are `means[K, E]`."""
    size, episodes = means.shape
    returns, chosen = np.zeros((seeds, episodes)), np.zeros((seeds, episodes), int)
    count, total, lanes = np.zeros((seeds, size)), np.zeros((seeds, size)), np.arange(seeds)
    for h in range(episodes):
        scores = total / np.maximum(count, 1) + 0.2 * np.sqrt(np.log(h + 1) / np.maximum(count, 1))
        chosen[:, h] = k = np.where(count == 0, 100 + rng.random(count.shape), scores).argmax(1)
        returns[:, h] = means[k, h] + rng.normal(0, 0.05, seeds)
        count[lanes, k] += 1
        total[lanes, k] += returns[:, h]
    return returns, chosen


RISING = np.linspace(0.1, 0.9, 200)


def test_gain_by_hand():
    returns = np.array([10.0, 5, 30, 40, 20, 60, 500])
    ours, theirs = np.array([1, 4]), np.array([0, 2, 3, 5, 6])
    assert gain(returns, ours=ours, theirs=theirs) == ((5 - 20) + (20 - 50)) / 2
    assert gain(returns, ours=theirs, theirs=ours) == 22.5
    assert np.isnan(gain(returns, ours=ours[:0], theirs=theirs))


def test_a_starved_rule_is_named_harmful(synthetic):
    returns, chosen = bandit(np.random.default_rng(0), np.stack([RISING, RISING + 0.2, 0 * RISING]), 10)
    verdicts = synthetic({"m": returns}, {"m": chosen}, rules=("U", "good", "bad")).verdicts().loc["m"]
    assert verdicts["verdict"].tolist() == ["baseline", "helpful", "harmful"]
    assert verdicts.loc["bad", "share"] < 0.02 and verdicts.loc["bad", "dropped"] == 0
    assert verdicts.loc["good", "low"] < 0.2 < verdicts.loc["good", "high"]


def test_a_rule_that_changes_nothing_is_seldom_judged(synthetic):
    returns, chosen = bandit(np.random.default_rng(0), np.stack([RISING, RISING]), 600)
    shape, grid = (60, 10, -1), {"selector.c": list(range(60))}
    verdicts = synthetic({"m": returns.reshape(shape)}, {"m": chosen.reshape(shape)}, grid=grid).verdicts()
    assert (verdicts.xs("a", level="rule")["verdict"] == "unclear").mean() >= 0.9


def test_a_rule_that_helped_early_is_not_blamed_for_later_learning(synthetic):
    chosen = np.where(np.arange(200) < 20, np.arange(200) % 2, 0)
    returns = RISING + 0.1 * chosen + np.random.default_rng(0).normal(0, 0.01, (5, 200))
    verdicts = synthetic({"m": returns}, {"m": chosen}).verdicts().loc["m"]
    assert verdicts.loc["a", "mean_return"] < verdicts.loc["U", "mean_return"]
    assert verdicts.loc["a", "verdict"] == "helpful"


def test_usage_leaves_out_failed_seeds_and_methods_without_a_choice(synthetic):
    returns, chosen = [[1, 2, 3, 4], [5, 6, 7, 8], [9, 9, 9, 9]], [[1, 0, 0, 0], [1, 0, 1, 0], [1, 1, 1, 1]]
    result = synthetic({"m": returns, "alone": returns}, {"m": chosen})
    result.data["dropped_at"][0, :, 1] = [1, 3, 4]
    result.data["failure"][0, 2] = "diverged"
    verdicts = result.verdicts()
    assert verdicts.index.tolist() == [("m", "U"), ("m", "a")]
    columns = ["share", "mean_return", "dropped", "dropped_at", "seeds"]
    assert verdicts.loc[("m", "a"), columns].tolist() == pytest.approx([3 / 8, 13 / 3, 2, 2, 2])


def test_no_verdict_from_one_seed_or_without_u(synthetic):
    result = synthetic({"m": [[1, 50, 2, 60]]}, {"m": [0, 1, 0, 1]})
    assert result.verdicts().loc[("m", "a"), "verdict"] == "unclear"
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
