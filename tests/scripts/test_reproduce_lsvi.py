import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import csrl_jax as csrl
from csrl_jax.tasks import lsvi
from scripts import reproduce_lsvi
from scripts.flags import run_script

pytestmark = pytest.mark.slow


def run(*arguments):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(sys, "argv", ["reproduce_lsvi.py", *map(str, arguments)])
        run_script(reproduce_lsvi.main)
    return stop.value.code


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    path = tmp_path_factory.mktemp("lsvi")
    assert run("--preset", "smoke", "--out", path) == 0
    return path


def test_the_table_has_every_setting_with_its_switches_and_exact_regret(out):
    table = pd.read_csv(out / "lsvi.csv", index_col="setting")
    assert table["switches"][:6].tolist() == [100, 10, 20, 30, 40, 50]
    assert len(table) == 11 and (np.diff(table["switches"][6:]) < 0).all()
    data = csrl.load(out / "lsvi-batch").data
    regret = reproduce_lsvi.optimal_value() - data["policy_value"].mean(["seed", "episode"])
    np.testing.assert_allclose(table["regret"][1:6], regret, atol=1e-3)
    assert data["policy_value"].max() <= reproduce_lsvi.optimal_value() + 1e-5
    assert abs((data["policy_value"] - data["episode_return"]).mean()) < 0.4


def test_the_figure_has_both_regret_plots_and_the_trade_off_and_names_its_preset(out):
    parts = {
        part: reproduce_lsvi.runs_of(csrl.load(out / f"lsvi-{part}"), reproduce_lsvi.optimal_value())
        for part in ("every", "batch", "rare")
    }
    drawn = reproduce_lsvi.draw(parts.pop("every"), parts, "smoke")
    assert "smoke preset" in drawn.get_suptitle()
    assert [len(axes.lines) for axes in drawn.axes] == [6, 6, 3]
    with Image.open(out / "lsvi.png") as image:
        assert np.asarray(image).std() > 10


def test_an_unknown_part_is_refused(tmp_path, capsys):
    assert run("--only", "bacth", "--out", tmp_path) == 2
    assert "Did you mean 'batch'?" in capsys.readouterr().err


@pytest.mark.parametrize("preset", ["quick", "paper"])
def test_quick_and_paper_are_full_size(preset):
    arguments = lsvi.task(preset).arguments
    assert (len(arguments["methods"]), arguments["seeds"], arguments["episodes"]) == (11, 50, 2500)
