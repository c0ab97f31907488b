import numpy as np
import pandas as pd
import pytest
from scipy import stats

from csrl_jax import InputError, SweepWarning, aggregate
from csrl_jax.results import statistics


def rising(finals):
    """`float[..., S, 10]`: curves that go straight from 0 to these returns."""
    return np.asarray(finals, float)[..., None] * np.linspace(0, 1, 10)


@pytest.fixture
def two(synthetic):
    return {
        "small": synthetic({"a": rising([1, 2, 4, 8]), "b": rising([0, 1, 2, 3])}),
        "$large$": synthetic({"a": rising([300, 500, 700, 9e6]), "b": rising([100, 200, 400, 600])}),
    }


def test_given_references_agree_with_scipy(two):
    found = aggregate(two, reference={"small": 10, "$large$": (100, 600), "another": 1})
    a, b = [0.1, 0.2, 0.4, 0.8, 0.4, 0.8, 1.2, 17999.8], [0, 0.1, 0.2, 0.3, 0, 0.2, 0.6, 1]
    np.testing.assert_allclose(found.scores()["normalised"].xs("a", level="method"), a)
    np.testing.assert_allclose(found.summary()["iqm"], stats.trim_mean([a, b], 0.25, axis=1))
    wins = [stats.mannwhitneyu(a[i : i + 4], b[i : i + 4]).statistic / 16 for i in (0, 4)]
    assert found.probability_of_improvement().loc[("a", "b"), "probability"] == np.mean(wins)
    assert found.profiles([0, 0.5])["share"].tolist() == pytest.approx([1, 0.5, 0.75, 0.25])
    average = aggregate(two, reference=dict.fromkeys(two, 1), measure="average").scores()
    np.testing.assert_allclose(average["raw"], found.scores()["raw"] / 2, rtol=1e-6)


@pytest.mark.parametrize("by", ["episodes", "steps"])
def test_the_default_scale_is_the_range_of_the_median_curves(two, synthetic, by):
    two["rare"] = synthetic({"a": rising([0, 0, 0, 7]), "b": rising([0, 0, 0, 0])})
    two["flat"] = synthetic(dict.fromkeys("ab", np.full((4, 10), -200)))
    scales = aggregate(two, by=by).tasks()[["zero", "one"]]
    assert scales.values.tolist() == [[0, 3], [0, 600], [0, 7], [-200, 0]]


def test_a_task_with_more_seeds_weighs_no_more(synthetic):
    results = {"few": synthetic({"a": rising([0, 0])}), "many": synthetic({"a": rising([1] * 30)})}
    found = aggregate(results, reference=dict.fromkeys(results, 1))
    assert [found.summary()["iqm"].item(), found.profiles([0.5])["share"].item()] == pytest.approx([0.5, 0.5])
    assert len(found.plot().axes) == 2
    one_seed = aggregate({**results, "one": synthetic({"a": rising([1])})})
    assert one_seed.summary()[["low", "high"]].isna().values.all()


def test_methods_are_compared_on_the_same_tasks_and_episodes(two, synthetic):
    two["short"] = synthetic({"b": rising([9, 9])[:, :4], "a": rising([9, 9]), "c": np.ones((2, 2))})
    with pytest.warns(SweepWarning, match="not every task has them: c"):
        found = aggregate(two)
    assert found.methods == ["a", "b"] and found.scores()["raw"].xs("short").tolist() == [3] * 4
    assert aggregate(two, methods=["a"]).tasks()["horizon"].tolist() == [10] * 3


def test_grid_points_are_methods_of_their_own_unless_one_is_chosen(synthetic):
    results = {task: synthetic({"a": rising([[1, 2], [3, 4]])}, grid={"selector.c": [1, 5]}) for task in "xy"}
    assert aggregate(results).methods == ["a, selector.c = 1", "a, selector.c = 5"]
    chosen = aggregate(results, points={"x": {"selector.c": 5}, "y": {"selector.c": 1}})
    assert chosen.methods == ["a"] and chosen.scores()["raw"].tolist() == [3, 4, 1, 2]
    with pytest.raises(InputError, match="no method in common"):
        aggregate(results, points={"x": {"selector.c": 5}})


def test_a_failed_run_counts_and_loses(synthetic):
    result = synthetic({"a": rising([9, 9]), "b": rising([0, 0])}, failed={(0, 1): 8})
    found = aggregate({"x": result})
    assert found.scores()["raw"].tolist() == [9, 0, 0, 0] and found.summary()["failed"].tolist() == [1, 0]
    assert found.probability_of_improvement("b", "a")["probability"].item() == 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reference": {"small": 1}}, "has no reference scores"),
        ({"reference": {"small": (2, 2), "$large$": 1}}, "task 'small' must be two finite"),
        ({"reference": 3}, "must map each task"),
        ({"measure": "evaluation"}, "has no evaluation"),
        ({"methods": ["c"]}, "Unknown method of task 'small'"),
        ({"points": {"smal": {}}}, "Did you mean 'small'"),
        ({"points": {"small": {"c": 1}}}, "No run has the point"),
    ],
)
def test_bad_input(two, options, message):
    with pytest.raises(InputError, match=message):
        aggregate(two, **options)


def test_the_files_and_a_plot_that_a_wild_score_does_not_squeeze(two, tmp_path):
    found = aggregate(two)
    found.save(tmp_path)
    assert (tmp_path / "aggregate.txt").read_text() == f"{found}\n" and "$large$" in str(found)
    assert (tmp_path / "aggregate.png").read_bytes().startswith(b"\x89PNG")
    assert pd.read_csv(tmp_path / "scores.csv")["raw"].max() == 9e6
    assert found.plot().axes[-1].get_xlim()[1] < 5


def test_one_task_of_0s_and_1s_has_at_least_the_exact_binomial_interval():
    exact = stats.binomtest(0, 10).proportion_ci()
    assert statistics.stratified_interval([np.zeros(10)], 0)[1:] == pytest.approx(exact, abs=0.02)


def levels(shape):
    return np.linspace(0.2, 0.9, shape[0])[:, None]


CASES = {
    "normal": lambda rng, shape: rng.normal(0.5, 1, shape),
    "rare success": lambda rng, shape: 1.0 * (rng.random(shape) < 0.3),
    "rare collapse": lambda rng, shape: (
        (rng.random(shape) < 0.8) * levels(shape) + rng.normal(0, 0.02, shape)
    ),
    "wild": lambda rng, shape: levels(shape) + 0.3 * rng.standard_cauchy(shape),
}


@pytest.mark.parametrize("shape", [(4, 3), (8, 5)], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_how_often_the_intervals_miss_and_that_they_are_not_idly_wide(case, shape):
    rng, draw = np.random.default_rng(0), CASES[case]
    many, others = (draw(rng, (shape[0], 20_000)) for _ in range(2))
    truths = [stats.trim_mean(many, 0.25, axis=None), np.mean(many > 0.8), 0.5, np.mean(many + 0.3 > others)]
    found = []
    for _ in range(150):
        a, b = draw(rng, shape), draw(rng, shape)
        pairs = (list(zip(a + shift, b, strict=True)) for shift in (0, 0.3))
        scores = statistics.stratified_interval(a, 0.25), statistics.stratified_interval(1.0 * (a > 0.8), 0)
        found.append([*scores, *map(statistics.stratified_improvement, pairs)])
    centre, low, high = np.transpose(found, (2, 0, 1))
    rates, widths = (
        np.mean((low > truths) | (high < truths), 0),
        np.median(high - low, 0) / centre.std(0) / 3.92,
    )
    print(f"{rates=} {widths=}")
    assert rates.max() < 0.08 and widths.max() < (4 if shape[1] == 3 else 2.5)
