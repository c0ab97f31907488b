import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import csrl_jax as csrl
from csrl_jax.cli.app import app

pytestmark = pytest.mark.slow


@pytest.fixture
def screen(tmp_path, monkeypatch):
    """Run the command on a Stata file, in which the drug adds `effect` from the age of 50 and else harms."""
    monkeypatch.chdir(tmp_path)

    def run(effect, *options):
        rng = np.random.default_rng(0)
        age, drug = rng.choice([30.0, 70.0], 600), rng.random(600) < 0.5
        score = effect * drug * np.sign(age - 50) + rng.normal(size=600)
        frame = pd.DataFrame({"age": age, "arm": np.where(drug, "drug", "placebo"), "score": score})
        frame.to_stata("trial.dta", write_index=False)
        return CliRunner().invoke(
            app, ["screen", "trial.dta", "--action", "arm", "--reward", "score", *options]
        )

    return run


def test_it_prints_the_tree_and_saves_the_policy(screen):
    result = screen(2, "--probability", "drug=0.5", "--policy", "policy.npz")
    log = csrl.read_log("trial.dta", action="arm", reward="score", probability=0.5)
    assert result.exit_code == 0 and str(csrl.screen(log).tree()) in result.stdout
    policy = csrl.load_policy("policy.npz")
    assert [log.actions[policy({"age": age})] for age in (30, 70)] == ["placebo", "drug"]


def test_no_policy_is_saved_when_none_beats_current_practice(screen, tmp_path):
    result = screen(0, "--probability", "0.5", "--policy", "policy.npz")
    assert result.exit_code == 0 and "No policy was written to policy.npz" in result.stdout
    assert (tmp_path / "screening.html").exists() and not (tmp_path / "policy.npz").exists()


def test_advice_is_given_in_the_commands_own_options(screen):
    result = screen(0, "--probability", "0.25")
    assert result.exit_code == 2 and "--probability placebo=0.25" in " ".join(result.output.split())
