"""How often each interval misses a known truth."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

from csrl_jax import InputError
from csrl_jax.results import plots, statistics
from scripts import check_verdicts
from scripts.verdict_studies.cases import HARMFUL, NO_EFFECT
from scripts.verdict_studies.simulation import SELECTORS
from scripts.verdict_studies.studies import deal, measure


def rates(case, selectors=SELECTORS, parallel=1):
    """All at one length, so that each selector is compiled once."""
    return list(
        measure(case._replace(episodes=500), selectors, studies=500, runs=500, seed=0, parallel=parallel)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "skewed",
        "improving, skewed, unequal",
        "rule 3 times as noisy",
        "improving, little noise",
        "improving, 0/1, drops",
        "gain varies by seed",
    ],
)
def test_a_rule_that_changes_nothing_is_seldom_judged(name):
    found = rates(NO_EFFECT[name])
    assert [each for each in found if each.helpful + each.harmful > 0.07] == []
    assert all(each.answered > 0.99 for each in found if each.seeds > 1 or each.selector == "UCB")


@pytest.mark.parametrize(
    "name", ["improving, little noise", "improving, 0/1, drops", "improving behind a good rule"]
)
def test_it_is_as_seldom_judged_when_200_episodes_start_together(name):
    selectors = {each: SELECTORS[each] for each in ("UCB", "Randomised", "Randomised, planners")}
    assert [
        each for each in rates(NO_EFFECT[name], selectors, 200) if each.helpful + each.harmful > 0.07
    ] == []


@pytest.mark.parametrize(
    "name", ["half a deviation worse", "worst return", "worst return, U learns late, drops"]
)
def test_a_harmful_rule_is_found_and_its_gain_is_in_the_interval(name):
    assert [each for each in rates(HARMFUL[name]) if each.harmful < 0.9 or each.missed > 0.07] == []


def test_studies_share_runs_only_once_all_are_dealt():
    studies = deal(23, 9, 5, np.random.default_rng(0))
    assert studies.shape == (9, 5) and len(set(studies[:4].flat)) == len(set(studies[4:8].flat)) == 20


def test_the_script_prints_its_table_and_fails_on_a_missed_target(capsys, monkeypatch):
    arguments = {"studies": 100, "runs": 500, "case": ["improving, drops"], "selector": ["UCB"]}
    check_verdicts.main(**arguments)
    assert "| improving, drops | 500 | 1 / 5 / 50 | " in capsys.readouterr().out
    monkeypatch.setitem(
        check_verdicts.CASES, "improving, drops", HARMFUL["worst return"]._replace(episodes=500)
    )
    with pytest.raises(SystemExit, match="miss their targets"):
        check_verdicts.main(**arguments)
    with pytest.raises(InputError, match="Did you mean 'skewed'"):
        check_verdicts.main(case=["skewd"])


def missed(intervals, truth):
    _, low, high = np.transpose(intervals)
    return np.mean((truth < low) | (high < truth))


@pytest.mark.parametrize("seeds", [3, 4, 5, 20])
@pytest.mark.parametrize("statistic", statistics.STATISTICS)
def test_summary_intervals(statistic, seeds):
    """Normal scores around zero, and skewed ones, for which no interval from a few seeds is exact."""
    rng, trim = np.random.default_rng(0), statistics.STATISTICS[statistic]
    centre = stats.expon.expect(lb=stats.expon.ppf(trim), ub=stats.expon.isf(trim), conditional=True)
    normal, skewed = (
        missed([statistics.trimmed_interval(scores, trim) for scores in draw(size=(3000, seeds))], truth)
        for draw, truth in ((rng.normal, 0), (rng.exponential, centre))
    )
    print(f"{normal=} {skewed=}")
    assert 0.02 < normal < 0.08 and skewed < 0.15


@pytest.mark.parametrize("seeds", [3, 4, 5, 20])
@pytest.mark.parametrize(("shift", "spread"), [(0, 1), (0, 3), (2, 1)])
def test_probability_of_improvement_intervals(shift, spread, seeds):
    draws = np.random.default_rng(0).normal(size=(1000, 2, seeds))
    found = [statistics.probability_of_improvement(shift + spread * a, b) for a, b in draws]
    rate = missed(found, stats.norm.cdf(shift / np.hypot(spread, 1)))
    print(f"{rate=}")
    assert rate < 0.075
    assert np.mean([high - low for _, low, high in found]) < 1.6 / np.sqrt(seeds)


@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize("slope", [0, 0.1])
def test_the_bands_of_curves(slope, seeds):
    """With a window of 5, points 10 episodes apart are independent, and lag the truth by 2 episodes."""
    axes = Figure().add_subplot()
    curves = slope * np.arange(1, 6001) + np.random.default_rng(0).normal(size=(seeds, 6000))
    plots.draw_curves(axes, {"m": curves}, window=5)
    episode, edge = axes.collections[0].get_paths()[0].vertices.T
    bands = [edge[episode == each] - slope * (each - 2) for each in np.unique(episode)[1:]]
    rate = missed([(0, band.min(), band.max()) for band in bands], 0)
    print(f"{rate=}")
    assert 0.025 < rate < 0.075


def test_the_randomised_selector_seldom_drops_a_rule_that_changes_nothing_and_drops_a_bad_one():
    selector = {"Randomised": SELECTORS["Randomised"]}
    for name in ("0/1", "rule 3 times as noisy", "improving"):
        assert rates(NO_EFFECT[name]._replace(seeds=(1,)), selector)[0].dropped < 0.05
    assert rates(HARMFUL["worst return, 0/1"], selector)[0].dropped > 0.5
