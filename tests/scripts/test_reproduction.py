"""The reproduction commands at the smoke preset, as a user runs them."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import csrl_jax as csrl
from csrl_jax.loop.methods import Method, complete, make_runs
from csrl_jax.tasks import lander
from csrl_jax.tasks.task import Preset
from scripts import reproduce_fig3 as figure3

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def python(*arguments, env=os.environ, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=env, **options)


def panels_in(path):
    width, height = Image.open(path).size
    return round(width / 528) * round(height / 418)


@pytest.fixture(scope="module")
def figure2(tmp_path_factory):
    """Figure 2 on a built wheel, away from the checkout."""
    home = tmp_path_factory.mktemp("wheel")
    python("-m", "hatchling", "build", "-t", "wheel", "-d", home, cwd=ROOT, check=True)
    with zipfile.ZipFile(next(home.glob("*.whl"))) as wheel:
        wheel.extractall(home / "site")
    shutil.copytree(ROOT / "scripts", home / "scripts")
    program = (
        "import csrl_jax, runpy; print(csrl_jax.__file__); "
        "runpy.run_path('scripts/reproduce_fig2.py', run_name='__main__')"
    )
    env = os.environ | {"PYTHONPATH": str(home / "site")}
    done = python("-c", program, "--preset", "smoke", cwd=home, env=env)
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
    assert done.stdout.startswith(str(home / "site"))
    return home / "results" / "smoke"


def test_figure_2_has_every_panel_method_and_table_row(figure2):
    assert panels_in(figure2 / "figure2.png") == 6
    tables = (figure2 / "tables.md").read_text()
    for task in ("education", "lander", "hiv", "recommender"):
        result = csrl.load(figure2 / task)
        assert np.isfinite(result.curves()).all()
        for method in ("csrl", "ssbas", "unconstrained"):
            assert f"| {task} | {method} |" in tables
    returns = csrl.load(figure2 / "education").curves().mean(["seed", "episode"])
    assert returns.sel(method_name="oracle") > returns.sel(method_name="unconstrained") + 2


def test_only_runs_one_part_and_reuses_its_run(figure2):
    before = csrl.load(figure2 / "hiv").data
    done = python(ROOT / "scripts/reproduce_fig2.py", "--preset", "smoke", "--only", "HIV", "--out", figure2)
    assert "education" not in done.stdout + done.stderr
    assert panels_in(figure2 / "figure2-hiv.png") == 1
    assert csrl.load(figure2 / "hiv").data.equals(before)


@pytest.mark.scripts
def test_figure_3_draws_its_panels(figure2):
    parts = ("recommender", "recommender-variants", "education")
    only = [word for part in parts for word in ("--only", part)]
    done = python(ROOT / "scripts/reproduce_fig3.py", "--preset", "smoke", "--out", figure2, *only)
    assert done.returncode == 0, done.stderr
    assert panels_in(figure2 / f"figure3-{'-'.join(parts)}.png") == 9


@pytest.mark.parametrize("preset", Preset)
@pytest.mark.parametrize("make", [*figure3.TASKS.values(), lander.task], ids=[*figure3.TASKS, "lander"])
def test_every_preset_is_valid_and_gives_its_methods_different_settings(make, preset):
    given = make(preset).arguments
    defaults = Method(
        None, True, given["learner"], csrl.UCB(), given.get("elimination", csrl.Elimination()), 1
    )
    runs = make_runs(complete(given["methods"], defaults), {}, [0], given["rules"], given["return_range"])
    assert len({repr((run.restrictions.names, run.settings[1:4])) for run in runs}) == len(runs)


def test_a_mistake_gets_a_short_message(tmp_path):
    done = python(ROOT / "scripts/reproduce_fig2.py", "--presett", "smoke", cwd=tmp_path)
    assert done.returncode == 2
    assert "--preset" in done.stderr
    assert len(done.stderr.splitlines()) < 6
    assert not list(tmp_path.iterdir())
