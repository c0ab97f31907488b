"""What could crash, hang, or strand finished work."""

import os
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces

import csrl_jax as csrl
from csrl_jax.base import resources
from csrl_jax.runner import batches
from tests import toys
from tests.stored import cases
from tests.toys import LINEAR_DQN, QUIET, Shop

pytestmark = pytest.mark.slow


class Numbered(Shop):
    def __init__(self, **options):
        super().__init__(**{"shown": lambda t: jnp.int32(0)} | options)

    def observation_space(self, params):
        return spaces.Discrete(1)


class Trap(Shop):
    """Action 0, which an untrained network takes greedily, never ends the episode."""

    def step_env(self, key, state, action, params):
        return jnp.zeros(1), state, jnp.float32(action == 0), action == 1, {}

    def reset_env(self, key, params):
        return jnp.zeros(1), super().reset_env(key, params)[1]


def interrupt_after(calls):
    def callback(*_):
        calls.pop()
        if not calls:
            raise KeyboardInterrupt

    return callback


def test_an_endless_episode_under_a_planner_can_be_interrupted(tmp_path, monkeypatch):
    monkeypatch.setattr("csrl_jax.runner.monitor.Monitor.report", interrupt_after([0, 0]))
    env = Numbered(length=2**31 - 1)
    with pytest.raises(KeyboardInterrupt):
        csrl.sweep(env, learner=csrl.UCRL(1, max_reward=3), episodes=1, out=tmp_path, **QUIET)
    with np.load(tmp_path / "checkpoints" / "0-seed0.npz") as checkpoint:
        assert 0 < checkpoint[".steps"] < 2**28


def test_an_endless_evaluation_can_be_interrupted_keeps_the_training_and_is_given_up(tmp_path, monkeypatch):
    job, reports = (
        {"learner": LINEAR_DQN.replace(warmup=64), "episodes": 3, "evaluate": 2, "out": tmp_path},
        [0] * 9,
    )
    with monkeypatch.context() as patch:
        patch.setattr(batches, "CHUNK_SECONDS", 1e-9)
        patch.setattr("csrl_jax.runner.monitor.Monitor.report", interrupt_after(reports))
        with pytest.raises(KeyboardInterrupt):
            csrl.sweep(Trap(), **job, **QUIET)
    with pytest.warns(csrl.SweepWarning, match="1 learners have no evaluation"):
        run = csrl.sweep(Trap(), **job, **QUIET, callback=pytest.fail)
    assert np.isfinite(run.data["episode_return"]).all()


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    csrl.sweep(Shop(), learner=LINEAR_DQN, episodes=3, out=(out := tmp_path_factory.mktemp("sweep")), **QUIET)
    return out


@pytest.mark.filterwarnings("ignore:.*run.npz is lost")
@pytest.mark.parametrize("lost", [(), ("run-copy.npz",), ("run-copy.npz", "results.nc")], ids=len)
def test_a_damaged_description_strands_no_checkpoint(stored, lost, tmp_path):
    out, played = shutil.copytree(stored, tmp_path / "copy"), []
    (out / "run.npz").write_bytes((out / "run.npz").read_bytes()[:500])
    for name in lost:
        (out / name).unlink()
    with pytest.raises(csrl.InputError, match="empty file named same-sweep" if len(lost) == 2 else "gamma"):
        csrl.sweep(Shop(), learner=LINEAR_DQN.replace(gamma=0.5), episodes=5, out=out, **QUIET)
    if len(lost) == 2:
        (out / "same-sweep").touch()
    csrl.sweep(
        Shop(), learner=LINEAR_DQN, episodes=5, out=out, callback=lambda u: played.extend(u.episode), **QUIET
    )
    assert played == [4, 5]
    assert (out / "run.npz").read_bytes() == (out / "run-copy.npz").read_bytes()


def test_an_environment_with_a_fourier_transform_runs_under_a_planner():
    env = Numbered(shown=lambda t: (jnp.fft.fft(jnp.arange(8.0) * t).real[1] > 1e9).astype(jnp.int32))
    run = csrl.sweep(env, learner=csrl.UCRL(1, max_reward=3), episodes=2, **QUIET)
    assert run.data["episode_return"].values.ravel().tolist() == [6, 6]


def test_an_agent_that_cannot_fit_is_refused():
    with pytest.raises(csrl.InputError, match=r"needs [\d,.]+ GiB of memory"):
        csrl.Agent(np.zeros((100, 100)), 2, learner=csrl.DoubleDQN(replay_size=10**9))


def test_an_agent_goes_on_past_two_to_the_31_steps():
    agent, obs, almost = csrl.Agent(np.ones(1), 2, learner=LINEAR_DQN), np.ones(1), 2**31 - 12
    agent._live.decisions = almost
    agent._live.state = agent._live.state._replace(steps=jnp.int32(almost), next_burst=jnp.int32(almost))
    for _ in range(30):
        agent.act(obs)
        agent.observe(obs, 1.0, True)
    losses = agent.result().data["loss"].values.ravel()
    assert np.isfinite(losses[12:]).all() and len(set(losses[12:])) > 5


@pytest.mark.parametrize("name", cases.SWEEPS)
def test_every_learner_runs_in_64_bit_mode(name):
    with jax.enable_x64(True):
        run = cases.sweep(name, 12, None, None)
        assert np.isfinite(run.data["episode_return"]).all()
        assert cases.decisions(run.policy(), cases.SWEEPS[name][0])


def test_memory_limits_of_enclosing_control_groups_hold(tmp_path, monkeypatch):
    files = {
        "membership": "0::/outer/inner\n",
        "outer/memory.max": "3000000\n",
        "outer/memory.stat": "anon 1000000\nfile 1900000\n",
        "outer/inner/memory.max": "max\n",
        "old-membership": "5:memory:/a\n4:cpu,cpuacct:/a\n",
        "memory/a/memory.limit_in_bytes": "500\n",
        "memory/a/memory.stat": "total_rss 100\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "_GROUPS", tmp_path)
    for membership, free in (("membership", 2_000_000), ("old-membership", 400)):
        monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / membership)
        assert resources.host_bytes() == free


CACHED = """
import runpy, sys, jax, csrl_jax as csrl
from pathlib import Path
toys, kept = runpy.run_path(sys.argv[1]), lambda: set(Path(sys.argv[2]).rglob("*-cache"))
before = jax.config.values
run = csrl.sweep(toys["Shop"](), learner=toys["LINEAR_DQN"], episodes=2, **toys["QUIET"])
csrl.Agent(0.0, 2, learner=toys["LINEAR_DQN"]).act(0.0)
ours = kept()
jax.jit(jax.numpy.cumsum)(jax.numpy.ones(77))
assert ours and kept() == ours and jax.config.values == before
print(run.config["kernel"])
"""


def test_with_no_compiler_one_line_says_so_and_only_our_programs_are_cached(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {"XDG_CACHE_HOME": str(tmp_path), "CXX": str(tmp_path / "missing")}
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    command = [sys.executable, "-c", CACHED, toys.__file__, tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout.strip() == "{'csrl': 'jax'}", done.stderr
    assert len(done.stderr.splitlines()) == 1 and "training will be slower" in done.stderr
