"""Sweeps that are limited by environment steps."""

import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from gymnax.wrappers.purerl import LogWrapper

import csrl_jax as csrl
from csrl_jax.runner import plan
from tests.toys import JOB, LINEAR_DQN, QUIET, Shop, quiet_sweep

BY_STEPS = JOB | {"episodes": None, "steps": 200}


def steps_in(checkpoint):
    with np.load(checkpoint) as arrays:
        return int(arrays[".steps"])


@pytest.mark.parametrize("batch", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_a_run_is_the_start_of_a_longer_one_and_can_be_extended_from_within_an_episode(batch, tmp_path):
    whole = quiet_sweep(**JOB, batch=batch).data.squeeze("method_name")
    ends = whole["length"].cumsum("episode")
    exact = int(ends[0, 30])  # seed 0 ends an episode with its very last step
    for steps in (exact, exact + 1, exact + 45):
        data = quiet_sweep(**BY_STEPS | {"steps": steps}, batch=batch, out=tmp_path).data.squeeze(
            "method_name"
        )
        assert [steps_in(path) for path in tmp_path.glob("checkpoints/*")] == [steps, steps]
        counted = (ends <= steps).isel(episode=slice((ends <= steps).sum("episode").max().item()))
        xr.testing.assert_equal(data["step"], ends * counted)
        for name in ("episode_return", "loss"):
            xr.testing.assert_equal(data[name], whole[name].where(counted))
        assert (data["failure"] == "").all()
    with pytest.raises(csrl.InputError, match=f"holds {steps} steps of 'csrl'"):
        quiet_sweep(**BY_STEPS | {"steps": steps - 1}, out=tmp_path)


def test_a_run_ends_at_its_first_limit_and_each_method_may_have_its_own(capsys):
    methods = {"a": csrl.Method(), "b": csrl.Method(episodes=2), "c": csrl.Method(steps=29)}
    job = {"learner": LINEAR_DQN, "methods": methods, "episodes": 5, "steps": 13}
    result = csrl.sweep(Shop(), **job, **QUIET, estimate=True)
    assert result.data["step"].values[:, 0].tolist() == [[3, 6, 9, 12, 0], [3, 6, 0, 0, 0], [3, 6, 9, 12, 15]]
    assert "about 0:0" in capsys.readouterr().err


def test_a_run_that_ends_no_episode_says_so_and_still_has_a_policy_and_whole_evaluations(tmp_path):
    rules = csrl.restrictions(first=lambda obs: jnp.arange(2) == 0)
    job = {"learner": LINEAR_DQN, "methods": ["csrl"], "steps": 7, "evaluate": 2, "out": tmp_path}
    with pytest.warns(csrl.SweepWarning, match="1 of 1 runs counted no episode at all"):
        result = csrl.sweep(LogWrapper(Shop(length=9)), rules, **job, **QUIET)
    np.testing.assert_equal(result.summary()["mean"].values, [np.nan, np.nan, 18])
    assert result.verdicts()["verdict"].tolist() == ["baseline", "unclear"] and result.to_frame().empty
    assert not result.active().size and result.curves().isnull().all()
    result.report(tmp_path / "report.html")
    assert result.data.sizes["episode"] == 0 and csrl.load(tmp_path).data["evaluation"].min() == 18
    assert result.policy()(jnp.ones(1)) in (0, 1)


def test_a_learner_is_never_given_more_episodes_than_it_can_store():
    env = Shop()
    job = {"learner": csrl.LSVI(3, lambda obs, action: obs, capacity=10), "steps": 30}
    with pytest.raises(csrl.InputError, match=r"capacity is 10.*Limit `episodes` too"):
        csrl.sweep(env, env_params=env.default_params.replace(max_steps_in_episode=3), **job, **QUIET)


def test_results_that_outgrow_the_memory_stop_the_sweep_and_lose_nothing(tmp_path, monkeypatch):
    job = {"learner": LINEAR_DQN, "steps": 9000, "out": tmp_path}
    with monkeypatch.context() as patch:
        patch.setattr(plan, "host_bytes", lambda: 2**17)
        with pytest.raises(csrl.InputError, match=r"has played [\d,]+ episodes.*checkpoints are kept"):
            csrl.sweep(Shop(), **job, **QUIET)
    assert steps_in(tmp_path / "checkpoints" / "0-seed0.npz") > 0
    assert csrl.sweep(Shop(), **job, **QUIET).data.sizes["episode"] == 3000
