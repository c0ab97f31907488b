import numpy as np
import pytest
from scipy import stats

from csrl_jax import InputError
from csrl_jax.results import statistics


def test_interquartile_mean_by_hand():
    """1, 2, 3 and 10 are kept. Clipped to them, the eight have squared deviations that sum to 135.5."""
    half = stats.t.ppf(0.975, 3) * np.sqrt(135.5 / (4 * 3))
    found = statistics.trimmed_interval(np.array([900.0, 1, 2, 3, 10, -50, 0, 70]), 0.25)
    assert found == pytest.approx((4, 4 - half, 4 + half))


def test_mean_interval_agrees_with_scipy():
    samples = np.array([1.0, 4, 2, 9])
    expected = stats.ttest_1samp(samples, 0).confidence_interval()
    assert statistics.mean_interval(samples)[1:] == pytest.approx(tuple(expected))


def test_probability_is_mann_whitney_and_mirrors():
    a, b = np.array([1.0, 3, 3, 7, 8]), np.array([0.0, 3, 5])
    share, low, high = statistics.probability_of_improvement(a, b)
    assert share == pytest.approx(stats.mannwhitneyu(a, b).statistic / 15)
    assert statistics.probability_of_improvement(b, a) == pytest.approx((1 - share, 1 - high, 1 - low))


def test_one_pair_gives_wilsons_interval_with_continuity_correction():
    expected = stats.binomtest(1, 1).proportion_ci(method="wilsoncc")
    assert statistics.probability_of_improvement(np.ones(1), np.zeros(1))[1:] == pytest.approx(
        tuple(expected)
    )


@pytest.fixture
def result(synthetic):
    """`long` has 20 episodes, and `short` has 10."""
    ramp = np.arange(1.0, 21) + np.array([[0], [2]])
    result = synthetic({"long": ramp, "short": np.full((2, 10), 7.0)}, {"long": 1})
    evaluation = [[[50, 1], [60, 3]], [[2, np.nan]] * 2]
    result.data["evaluation"] = (("method_name", "seed", "restriction"), evaluation)
    result.data["best"][0] = 1
    return result


def test_summary_by_hand(result):
    summary = result.summary()
    t = stats.t.ppf(0.975, 1)
    assert summary.loc["long", "final"].tolist() == pytest.approx([20.5, 20.5 - t, 20.5 + t, 2, 20, 0])
    assert summary.loc["long", "cumulative"].tolist() == pytest.approx(
        [230, 230 - 20 * t, 230 + 20 * t, 2, 20, 0]
    )
    assert summary.loc["long", "evaluation"]["mean"] == 2  # the best learner's, not the highest
    assert summary.loc["short", "cumulative"].tolist() == [70, 70, 70, 2, 10, 0]
    assert result.summary(last=1).loc["long", "final"]["mean"] == 21
    assert "230" in str(summary) and "..." not in str(summary)


def test_summary_per_grid_point_with_an_outlier(synthetic):
    returns = np.array([[0, 1, 3, 100], [5, 5, 5, 5]])[..., None]
    summary = synthetic({"m": returns}, grid={"selector.c": [0.1, 1.0]}).summary("iqm")
    assert summary["iqm"].xs("final", level="measure").to_dict() == {("m", 0.1): 2, ("m", 1.0): 5}


def test_one_seed_has_no_interval(synthetic):
    summary = synthetic({"m": [[1.0, 2.0]]}).summary()
    np.testing.assert_equal(summary.loc["m", "final"].values, [2, np.nan, np.nan, 1, 2, 0])


def test_methods_are_compared_over_the_episodes_that_both_ran(result):
    row = result.probability_of_improvement("long", "short").iloc[0]  # 55 and 75, against 70
    assert (row["probability"], row["episodes"]) == (0.5, 10)
    assert result.probability_of_improvement("short", "long", "final")["probability"].item() == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: r.summary("median"), "mean, iqm"),
        (lambda r: r.summary(last=0), "last must be"),
        (lambda r: r.summary(variable="episode_returns"), "Did you mean 'episode_return'"),
        (lambda r: r.probability_of_improvement("lng", "short"), "Did you mean 'long'"),
        (lambda r: r.probability_of_improvement("long", "short", "fnal"), "Did you mean 'final'"),
    ],
)
def test_bad_input(result, call, message):
    with pytest.raises(InputError, match=message):
        call(result)
