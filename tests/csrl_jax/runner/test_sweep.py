"""Storing, resuming and refusing sweeps."""

import shutil
import signal
import subprocess
import sys

import filelock
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from gymnax.wrappers.purerl import GymnaxWrapper, StickyActionWrapper

import csrl_jax as csrl
from csrl_jax.runner import batches
from tests.toys import DQN, JOB, MASKS, NEXT, RULES, A, Maze, Probe, S, quiet_sweep


def assert_same_numbers(a, b):
    xr.testing.assert_equal(a.data, b.data)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return quiet_sweep(**JOB, out=out), out


@pytest.mark.slow
def test_seeds_differ_and_stored_results_are_whole(finished):
    result, out = finished
    weights = [result.policy(seed=seed).learner_state.params["Dense_0"]["kernel"] for seed in (0, 1)]
    assert not np.allclose(*weights)
    assert (result.data["episode_return"].diff("seed") != 0).mean() > 0.5
    assert_same_numbers(csrl.load(out), result)
    assert csrl.load(out).config["methods"]["csrl"]["learner"]["hidden"] == [8]


def test_dqn_takes_no_forbidden_action_and_stores_true_next_states(finished):
    result, out = finished
    with np.load(out / "checkpoints" / "0-seed0.npz") as checkpoint:
        steps, rows = int(checkpoint[".steps"]), checkpoint[".store.ring.rows"]
    s, after, a = rows[np.arange(steps - 50, steps) % 51, :3].T.astype(int)
    actor = np.repeat(result.data["chosen"][0, 0].values, result.data["length"][0, 0].values)[-50:]
    assert np.stack([np.ones((S, A), bool), *MASKS.values()])[actor, s, a].all()
    assert len(set(actor)) > 1
    np.testing.assert_array_equal(after, NEXT[s, a])


def test_interrupting_and_extending_change_no_number(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "CHUNK_SECONDS", 1e-9)

    def interrupt(update):
        if update.episode[-1] > 20:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        quiet_sweep(**JOB | {"seeds": [1], "episodes": 45}, out=tmp_path, callback=interrupt)
    monkeypatch.undo()
    firsts = {}
    resumed = quiet_sweep(**JOB, out=tmp_path, callback=lambda u: firsts.setdefault(u.seed, u.episode[0]))
    assert firsts[0] == 1
    assert firsts[1] > 20
    assert_same_numbers(resumed, finished[0])


KILLED = """
import os, signal, sys
from csrl_jax.runner import batches
from tests.toys import JOB, quiet_sweep
batches.CHUNK_SECONDS = batches.CHECKPOINT_SECONDS = 0
def die(update):
    if update.episode[-1] > 25:
        os.kill(os.getpid(), signal.SIGKILL)
quiet_sweep(**JOB, out=sys.argv[1], callback=die)
"""


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_numbers(finished, tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path]).returncode == -signal.SIGKILL
    assert list(tmp_path.glob("checkpoints/*.npz"))
    assert_same_numbers(quiet_sweep(**JOB, out=tmp_path), finished[0])


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*.n*")}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"learner": DQN.replace(gamma=0.5)}, "learner.gamma is 0.99 there and 0.5 here"),
        (
            {"rules": csrl.restrictions({n: lambda s, t=t: jnp.asarray(t)[6 - s] for n, t in MASKS.items()})},
            "rule 'wide' allows other actions",
        ),
        ({"seeds": 1}, r"seeds \[1\], which this run leaves out"),
        ({"episodes": 30}, "extended but not shortened"),
        ({"episodes": None, "steps": 70}, r"holds \d+ steps of 'csrl'. A run can be extended but not"),
        ({"parallel": 2}, "methods.csrl.parallel is 1 there and 2 here"),
    ],
)
def test_another_configuration_is_refused_and_loses_nothing(finished, change, message):
    before = contents(finished[1])
    with pytest.raises(csrl.InputError, match=message):
        quiet_sweep(**JOB | change, out=finished[1])
    assert contents(finished[1]) == before


def test_a_second_run_in_the_same_directory_is_refused(tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(csrl.InputError, match="Another run is using"):
        quiet_sweep(**JOB, out=tmp_path)


def test_a_truncated_checkpoint_is_named_and_can_be_rerun(finished, tmp_path):
    out = shutil.copytree(finished[1], tmp_path / "copy")
    broken = out / "checkpoints" / "0-seed1.npz"
    broken.write_bytes(broken.read_bytes()[:2000])
    before = contents(out)
    with pytest.raises(csrl.InputError, match=r"0-seed1.npz is truncated.*Delete that file"):
        quiet_sweep(**JOB, out=out)
    assert contents(out) == before
    broken.unlink()
    assert_same_numbers(quiet_sweep(**JOB, out=out), finished[0])


def test_a_diverged_seed_is_reported_and_spoils_no_other(finished):
    with pytest.warns(csrl.SweepWarning, match="2 of 4 runs failed.*diverged"):
        result = quiet_sweep(**JOB, grid={"learner.learning_rate": [1e-3, 1e30]})
    healthy = result.data.isel({"learner.learning_rate": 0}, drop=True)
    xr.testing.assert_equal(healthy, finished[0].data)
    assert (
        result.curves().isel({"learner.learning_rate": 1, "episode": -1})
        == result.data["episode_return"].min()
    ).all()


def test_another_wrapper_is_another_configuration(finished):
    with pytest.raises(csrl.InputError, match="'Maze' there and 'StickyActionWrapper' here"):
        csrl.sweep(StickyActionWrapper(Maze(), 0.1), RULES, out=finished[1], **JOB)


def test_a_wrapper_that_forgets_the_final_observation_is_refused():
    class Shifted(GymnaxWrapper):
        def step(self, *arguments):
            obs, *rest = self._env.step(*arguments)
            return obs + 1, *rest

    with pytest.raises(csrl.InputError, match="final_observation"):
        csrl.sweep(Shifted(Maze()), RULES, **JOB)


def test_a_non_finite_return_is_named():
    with pytest.raises(csrl.InputError, match="stopped in episode 1: the return was not finite"):
        quiet_sweep(None, learner=Probe(), episodes=3, seeds=1, shape_reward=lambda r: r / 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"methods": ["crsl"]}, "Did you mean 'csrl'"),
        ({"grid": {"selector.cc": [1]}}, "Did you mean 'selector.c'"),
        ({"elimination": False}, "use the method 'ssbas'"),
        ({"learner": "rainbow"}, "must be an instance"),
        ({"learner": csrl.UCB()}, "UCB must subclass csrl_jax.learners.Learner"),
        ({"episodes": 0}, "episodes must be"),
        ({"episodes": None}, "`episodes`, `steps` or both"),
        ({"steps": 2**31}, r"steps must be a whole number from 1 to 2\*\*31 - 1"),
        ({"parallel": 0}, "parallel must be a whole number"),
        ({"parallel": 61}, r"episodes must be at least parallel \(61\), not 60"),
        ({"parallel": 8, "steps": 7}, r"steps must be at least parallel \(8\), not 7"),
        ({"seeds": 10**4, "episodes": None, "steps": 2**30}, "GiB of memory"),
        ({"seeds": [1, 1]}, "different numbers"),
        ({"return_range": (1, 0)}, "low < high"),
        ({"seeds": 10**6, "episodes": 10**6}, "GiB of memory"),
        ({"learner": DQN.replace(replay_size=2**29, hidden=(10**6, 10**6))}, "GiB of memory"),
        ({"rules": csrl.restrictions(short=lambda s: jnp.ones(3, bool))}, r"'short' returned bool\[3\]"),
    ],
)
def test_bad_input_is_refused_before_training(change, message):
    with pytest.raises(csrl.InputError, match=message):
        quiet_sweep(**JOB | change)
