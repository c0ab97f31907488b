import numpy as np
import pandas as pd
import pytest
from PIL import Image

from csrl_jax.runner.sweep import check_request
from csrl_jax.tasks import minatar
from csrl_jax.tasks.task import Preset
from scripts import compare_minatar as script
from scripts.benchmarks import minatar as benchmark

STEPS = np.array([200, 400, 600, 800])


@pytest.mark.parametrize(("level", "steps"), [(1, 100), (3, 300), (5, 650), (9, np.inf)])
def test_the_steps_to_a_level_are_those_of_its_first_crossing(level, steps):
    assert script.steps_to(level, STEPS, np.array([2, 4, 4, 8])) == steps


def test_the_table_sets_each_mean_curve_against_that_with_no_rules():
    slopes = {"none": (1, 2, 3), "good": (4, 4, 4), "bad": (0, 0, 1)}
    curves = {name: np.outer(x, STEPS / 100) for name, x in slopes.items()}
    table = script.table(
        script.Scores(STEPS, curves, dict.fromkeys(slopes, 0), np.array([7.0, 9.0])), level=6
    )
    assert table["halfway"].tolist() == pytest.approx([8, 16, 4 / 3])
    assert table["steps_to_rejax"].tolist() == [300, 150, np.inf]
    ratios = table[["over_none", "over_none_low", "over_none_high"]]
    assert ratios.loc["good"].tolist() == pytest.approx([0.5, 0.25, 0.75])
    assert ratios.loc["bad"].tolist() == pytest.approx([6, 0, np.inf]), "some resamples never score"
    assert table.loc["none", "long"] == 8


@pytest.mark.parametrize("preset", Preset)
def test_every_sweep_is_valid(preset, large_machine):
    for game in minatar.GAMES:
        assert check_request(**minatar.task(game, preset).used()).size >= 6
        assert check_request(**minatar.long_task(game, preset).used()).size >= 2


def test_the_rules_are_compared_at_the_peers_settings():
    assert minatar.task("breakout").arguments["learner"] == benchmark.LEARNER


@pytest.mark.slow
@pytest.mark.scripts
def test_the_script_shows_that_the_rule_helps_and_resumes_to_the_same_table(tmp_path):
    tables = []
    for _ in range(2):
        script.main(Preset.SMOKE, out=tmp_path, only=["breakout"])
        tables.append(pd.read_csv(tmp_path / "minatar-breakout.csv", index_col="rules"))
    pd.testing.assert_frame_equal(*tables)
    assert tables[0].loc["good", "final"] > tables[0].loc["none", "final"]
    assert tables[0].loc["bad", "at_random"] < 1 < tables[0].loc["good", "at_random"]
    assert np.asarray(Image.open(tmp_path / "minatar-breakout.png")).std() > 10
    assert len(pd.read_csv(tmp_path / "minatar-breakout-aggregate" / "scores.csv")) == 6
