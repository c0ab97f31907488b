"""Results over environment steps, in which runs have different numbers of episodes."""

import numpy as np
import pytest

from csrl_jax import InputError

NEVER = 10**6


@pytest.fixture
def by_steps(synthetic):
    def make(returns, step, chosen=None, *, steps=100, **more):
        limits = {"episodes": dict.fromkeys(returns), "steps": dict.fromkeys(returns, steps)}
        return synthetic(returns, chosen, step=step, **limits | more)

    return make


@pytest.fixture
def ragged(by_steps):
    """Seed 0 counts episode n at step 5n, with return n, under `U`. Seed 1 counts two waves under `a`."""
    step = [5 * np.arange(1, 21), [30, 30, 75, 75, *[NEVER] * 16]]
    return by_steps({"m": [np.arange(1, 21), [10, 30, 40, 60, *[0] * 16]]}, step, {"m": [[0], [1]]})


def test_each_seed_counts_once_however_many_episodes_it_has(ragged):
    summary = ragged.summary().loc["m"]
    average = (10.5 + (7 * 20 + 3 * 50) / 10) / 2
    assert summary["mean"].to_dict() == pytest.approx({"final": (19.5 + 50) / 2, "average": average})
    assert summary[["steps", "failed"]].values.tolist() == [[100, 0]] * 2
    assert ragged.summary(last=71).loc[("m", "final"), "mean"] == (13 + 35) / 2
    verdicts = ragged.verdicts()
    assert verdicts["share"].tolist() == pytest.approx([0.5, 0.5]) and not verdicts["failed"].any()


def test_curves_hold_their_last_value_where_nothing_is_counted(ragged):
    curves = ragged.curves().sel(method_name="m", step=[1, 29, 74, 75, 100])
    assert curves.values.tolist() == [[1, 5, 14, 15, 20], [20, 20, 20, 50, 50]]
    assert ragged.curves("q").sel(restriction="a").values.tolist() == [[[20] * 100] * 2]
    (axes,) = ragged.plot(window=10).axes
    assert axes.get_xlabel() == "Environment step" and axes.lines[0].get_xydata()[-1].tolist() == [100, 34.75]
    ragged.data["dropped_at"][0, 1, 1] = 4
    used, dropped = ragged.plot_rules().axes
    assert set(used.patches[0].get_data().values) == {0.5}
    assert dropped.lines[1].get_xydata().tolist() == [[0, 0], [75, 0.5], [100, 0.5]]


def test_either_axis_ends_where_the_first_seed_did(ragged, synthetic):
    summary = ragged.summary(by="episodes").loc["m"]
    assert summary[["mean", "episodes", "failed"]].values.tolist() == [[32, 4, 0], [75, 4, 0]]
    assert ragged.curves(by="episodes").count("episode").values.tolist() == [[4, 4]]
    assert ragged.plot(by="episodes").axes[0].lines[0].get_xdata().tolist() == [1, 2, 3, 4]

    step = np.array([[[10], [20]], [[5], [5]]]) * np.arange(1, 11)
    result = synthetic({"a": [np.arange(1, 11)] * 2, "b": np.full((2, 10), 4)}, step=step)
    assert "episodes" in result.summary()
    assert result.summary(by="steps").loc[("a", "final"), ["mean", "steps"]].tolist() == [7.5, 100]
    row = result.probability_of_improvement("a", "b", "final", by="steps").iloc[0]  # 5 and 2, against 4
    assert (row["probability"], row["steps"]) == (0.5, 50)
    with pytest.raises(InputError, match="Did you mean 'steps'"):
        result.summary(by="step")


def test_a_limit_on_steps_that_ended_no_run_leaves_the_axis_alone(by_steps):
    for steps, axis in ((100, "episodes"), (9, "steps")):
        assert axis in by_steps({"m": np.ones((2, 10))}, None, steps=steps, episodes={"m": 10}).summary()


def test_only_a_run_that_failed_is_given_the_lowest_return(by_steps):
    returns, step = np.array([[1, *[9] * 9]] * 2), np.array([[10], [25]]) * np.arange(1, 11)
    result = by_steps({"a": returns, "b": returns}, step, failed={(1, 0): 5})
    assert result.curves().sel(step=[50, 51, 100]).values.reshape(4, 3).tolist() == [
        [9, 9, 9],
        [9, 9, 9],
        [9, 1, 1],
        [9, 9, 9],
    ]
    assert result.summary().xs("final", level="measure")[["mean", "failed"]].values.tolist() == [
        [9, 0],
        [5, 1],
    ]
    assert result.probability_of_improvement("a", "b", "final")["probability"].item() == 0.75


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("by", ["steps", "episodes"])
def test_a_seed_with_no_episode_is_not_left_out(by_steps, by, tmp_path):
    result = by_steps({"m": np.ones((2, 2))}, [[40, 80], [NEVER] * 2], {"m": [0, 1]})
    summary = result.summary(by=by)
    assert summary["mean"].isna().all() and not summary["failed"].any()
    result.report(tmp_path / "report.html", by=by)
    assert f">{by.capitalize()}</th>" in (tmp_path / "report.html").read_text()


def test_a_dropped_rule_is_active_until_its_open_episodes_are_over(synthetic):
    result = synthetic({"m": np.ones((1, 6))}, {"m": [0, 1, 0, 1, 0, 0]})
    result.data["dropped_at"][..., 1] = 2
    assert result.active().values[0, 0, :, 1].tolist() == [True] * 4 + [False] * 2


def missed(table, truth):
    return ((truth < table["low"]) | (table["high"] < truth)).mean()


def test_error_rates_where_better_seeds_and_better_episodes_last_longer(by_steps):
    """400 studies of 5 seeds. A seed's mean return is normal around 0, and sets its episodes' length.

    Half of the studies count their episodes 16 at a time.
    """
    rng = np.random.default_rng(0)
    skill = rng.normal(size=(400, 5, 1))
    returns = skill + rng.normal(size=(400, 5, 1024))
    step = np.cumsum(np.ceil(10 * np.exp(0.5 * np.clip(returns, -3, 3))), -1, dtype=int)
    step[::2] = np.repeat(step[::2, :, 15::16], 16, -1)
    result = by_steps({"m": returns}, step, steps=3000, grid={"study": [*range(400)]}, planner=True)
    assert result.data["episode_return"].mean() < -0.3  # what pooling the episodes would give
    for _, table in result.summary().groupby("measure"):
        assert 0.025 < missed(table, 0) < 0.075 and abs(table["mean"].mean()) < 0.08


def test_a_verdict_does_not_lean_to_the_seeds_with_short_episodes(by_steps):
    """The rule gains 0.3 in seeds with 300 episodes, and loses as much in those with 30."""
    rng, shape = np.random.default_rng(0), (100, 40, 300)
    short, chosen = rng.random((*shape[:2], 1)) < 0.5, rng.integers(2, size=shape)
    returns = chosen * np.where(short, 0.3, -0.3) + rng.normal(size=shape)
    step, grid = np.where(short, 1, 10) * np.arange(1, 301), {"study": [*range(100)]}
    result = by_steps({"m": returns}, step, {"m": chosen}, steps=300, grid=grid, planner=True)
    table = result.verdicts().xs("a", level="rule")
    assert missed(table, 0) < 0.08 and abs(table["gain"].mean()) < 0.05
    assert abs(table["mean_return"].mean()) < 0.02
