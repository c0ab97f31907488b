"""The tables of selectors and budgets, on made-up results, and both scripts at the smoke preset."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from csrl_jax.runner.sweep import check_request
from csrl_jax.tasks import recommender
from csrl_jax.tasks.task import Preset
from scripts import compare_auto as suite
from scripts import compare_selectors as selectors
from scripts import deployment_budget as budget
from scripts.reproduction import bad_rules, budgets
from scripts.reproduction import selectors as selector_tasks
from scripts.reproduction.budgets import Setting
from scripts.reproduction.selectors import BASELINE, PAPER


def jump(at, to):
    return np.tile(np.where(np.arange(100) >= at, to, 0.0), (3, 1))


def test_regret_is_from_the_best_window_and_episodes_are_to_the_baselines_level():
    curves = {BASELINE: jump(40, 10), PAPER: jump(20, 20), "late": jump(60, 9.5), "never": jump(0, 8)}
    table = selectors.table(selectors.Comparison({"own": curves}, window=1)).loc["own"]
    assert table["regret"].tolist() == pytest.approx([14, 4, 16.2, 12])
    assert table.loc["never", ["over_paper", "over_baseline"]].tolist() == pytest.approx([3, 12 / 14])
    assert table["episodes_over_baseline"].tolist() == [1, 0.5, 1.5, np.inf]
    exact = selectors.table(selectors.Comparison({"own": curves}, window=1, optimum=30))
    assert exact.loc[("own", PAPER), "regret"] == 14


def test_the_gain_that_is_kept_is_blank_where_there_was_none():
    means = {"CSRL": (10, 8), "no rules": (6, 5), PAPER: (5, 5.5)}
    returns = {
        setting: np.full(2, float(mean))
        for method, pair in means.items()
        for setting, mean in zip((Setting(method), Setting(method, "uniform", 20)), pair, strict=True)
    }
    table = budget.table(returns)
    assert table.loc["CSRL, uniform 20", ["gain", "kept", "kept_strictly"]].tolist() == [3, 0.75, 0.5]
    assert np.isnan(table.loc[f"{PAPER}, uniform 20", "kept"])


@pytest.mark.parametrize("preset", Preset)
def test_every_sweep_is_valid(preset, large_machine):
    tasks = [budgets.sweep(name, preset) for name in budgets.TASKS]
    tasks += [task for name in selector_tasks.TASKS for task in selector_tasks.sweeps(name, preset).values()]
    for task in tasks:
        assert check_request(**task.used()).size >= 2
    assert len({task.name for task in tasks}) == 5 + 4 * 3


def test_the_recommenders_bad_rules_are_bad():
    values = recommender.optimal_values()
    assert max(values[name] for name in bad_rules.recommender().names[1:]) < 0.9 * values["U"]


@pytest.mark.slow
@pytest.mark.scripts
def test_the_selectors_script_compares_every_selector(tmp_path):
    selectors.main(Preset.SMOKE, out=tmp_path, only=["recommender"])
    table = pd.read_csv(tmp_path / "selectors-recommender.csv", index_col=["rules", "method"])
    assert len(table) == 2 * 7 and (table["regret"] > 0).all()
    regret = table["regret"].unstack("rules")
    assert regret.loc["SlidingWindowUCB"].equals(regret.loc["UCB, tuned"]), "the run is within one window"
    assert regret.drop("SlidingWindowUCB").stack().nunique() == 11, "only the baseline is in both sets"
    assert np.asarray(Image.open(tmp_path / "selectors-recommender.png")).std() > 10


@pytest.mark.slow
@pytest.mark.scripts
def test_the_budget_script_shows_that_deployments_and_good_rules_both_pay(tmp_path):
    budget.main(Preset.SMOKE, out=tmp_path, only=["linear-mdp"])
    returns = pd.read_csv(tmp_path / "budget-linear-mdp.csv", index_col="setting")["return"]
    assert returns["CSRL, uniform 20"] > max(returns["CSRL, uniform 2"], returns["no rules, uniform 20"])
    assert np.asarray(Image.open(tmp_path / "budget-linear-mdp.png")).std() > 10


@pytest.mark.slow
@pytest.mark.scripts
def test_the_suite_sets_each_kind_of_rules_against_its_own_yardstick(tmp_path):
    suite.main(Preset.SMOKE, out=tmp_path, only=["acrobot"])
    table = pd.read_csv(tmp_path / "suite-acrobot.csv", index_col="rules")
    assert table["against"].iloc[1:].tolist() == [*["tuned baseline"] * 3, "none"]
    assert table.loc["bad", "ratio"] == pytest.approx(
        table["regret"]["bad"] / table["regret"]["none"], rel=1e-3
    )
    assert table["regret"]["good"] < table["regret"]["bad"]
