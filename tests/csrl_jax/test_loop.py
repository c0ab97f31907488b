"""The jitted loop and the runner, on a small problem that plain NumPy can follow step by step."""

import re
import shutil
import signal
import subprocess
import sys
import warnings

import filelock
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.wrappers.purerl import GymnaxWrapper, StickyActionWrapper

import csrl_jax as csrl
from csrl_jax.learners.protocol import Choice, Report
from csrl_jax.masks import masked_argmax
from csrl_jax.problem import Problem
from csrl_jax.replay import Replay
from csrl_jax.runner import batches
from csrl_jax.runner.methods import make_settings
from csrl_jax.runner.program import Program

S, A, LIMIT, GAMMA, RANGE = 7, 4, 6, 0.5, (-2.0, 10.0)
_rng = np.random.default_rng(3)
NEXT = _rng.integers(S, size=(S, A))
REWARD = _rng.integers(-2, 9, size=(S, A)) / 4
Q0 = _rng.permutation(S * A).reshape(S, A) / 8
WIDE = (_rng.random((S, A)) < 0.6) | np.eye(A, dtype=bool)[np.arange(S) % A]
MASKS = {
    "wide": WIDE,
    "narrow": WIDE & (np.arange(A) >= np.arange(S)[:, None] % A),
    "single": np.eye(A, dtype=bool)[np.arange(S) % A],
    "other": np.arange(A) % 2 != np.arange(S)[:, None] % 2,
}
RULES = csrl.restrictions(
    {name: lambda s, table=table: jnp.asarray(table)[s] for name, table in MASKS.items()}
    | {"single": csrl.top_actions(lambda s: jnp.asarray(MASKS["single"], float)[s])}
)


@struct.dataclass
class Place(environment.EnvState):
    at: int


class Maze(environment.Environment):
    """Deterministic. It ends in its last state, or is truncated."""

    default_params = environment.EnvParams(LIMIT)

    def reset_env(self, key, params):
        return jnp.int32(0), Place(0, 0)

    def step_env(self, key, state, action, params):
        at = jnp.asarray(NEXT)[state.at, action]
        return at, Place(state.time + 1, at), jnp.asarray(REWARD)[state.at, action], at == S - 1, {}

    def action_space(self, params):
        return spaces.Discrete(A)


@struct.dataclass
class Probe:
    """A learner with no randomness: its values move toward the rewards with each update it gets.

    Its loss turns NaN, which stops the seed, if it is ever given a forbidden action to train on.
    """

    rate: float = 0.125
    train_every = 5

    def check(self):
        pass

    def memory(self, shapes):
        return Watched(shapes, 40, (1, 8), 4, GAMMA)

    def init(self, key, shapes, unrestricted):
        return jnp.asarray(Q0, jnp.float32)

    def greedy(self, q, obs, allowed):
        return masked_argmax(q[obs], allowed)

    def act(self, key, q, obs, allowed):
        action = self.greedy(q, obs, allowed)
        return Choice(action, q[obs, action], GAMMA * q[obs, action])

    def update(self, key, q, all_allowed):
        return q + self.rate * (REWARD - q), Report(jnp.where(all_allowed, 1.0, jnp.nan), q.mean())


class Watched(Replay):
    def lesson(self, key, store, k):
        batch = super().lesson(key, store, k)
        return jax.vmap(self.shapes.allowed)(batch.obs[0])[jnp.arange(8), k, batch.action[0]].all()


def plain_loop(first_choices, episodes, c, threshold, patience):
    """Algorithm 1 of Mu et al. (2022). Only the random order of first uses is given."""
    masks = np.stack([np.ones((S, A), bool), *MASKS.values()])
    size, single = len(masks), masks.sum(-1).max(-1) == 1
    looser = [[(a >= b).all() and (a > b).any() for b in masks] for a in masks]
    q, returns, deltas = np.stack([Q0] * size), [[] for _ in masks], [[] for _ in masks]
    active, replay, log, dropped_at = set(range(size)), [], [], [0] * size
    for h in range(1, episodes + 1):
        if h <= size:
            k = first_choices[h - 1]
        else:
            k = max(
                sorted(active), key=lambda j: np.mean(returns[j]) + c * np.sqrt(np.log(h) / len(returns[j]))
            )
        s, total, error = 0, 0.0, 0.0
        for t in range(LIMIT):
            for j in active:
                enough = sum(masks[j][pair] for pair in replay[-40:]) >= 4
                if len(replay) % 5 == 0 and enough and not single[j]:
                    q[j] += 0.125 * (REWARD - q[j])
            a = np.where(masks[k, s], q[k, s], -np.inf).argmax()
            error += (GAMMA * q[k, s, a] if t else 0) + REWARD[s, a] - q[k, s, a]
            replay.append((s, a))
            s, total = NEXT[s, a], total + REWARD[s, a]
            if s == S - 1:
                break
        else:
            error += GAMMA * q[k, s][masks[k, s]].max()
        returns[k].append((np.clip(total, *RANGE) - RANGE[0]) / (RANGE[1] - RANGE[0]))
        deltas[k].append(0.0 if single[k] else error / (RANGE[1] - RANGE[0]))
        if (
            len(deltas[k]) >= patience
            and max(deltas[k][-patience:]) <= threshold
            and any(looser[j][k] for j in active)
            and any(returns[j] and np.mean(returns[j]) > np.mean(returns[k]) + 1e-9 for j in active)
        ):
            active.remove(k)
            dropped_at[k] = h
        log.append((k, total, deltas[k][-1]))
    return *map(np.array, zip(*log, strict=True)), dropped_at


def quiet_sweep(rules=RULES, **arguments):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*outside return_range")
        defaults = {"methods": ["csrl"], "return_range": RANGE, "progress": False}
        return csrl.sweep(Maze(), rules, **(defaults | arguments))


GRID = {"selector.c": [0.3, 1.1], "elimination.threshold": [-0.05, 0.3, 9.0]}


@pytest.mark.parametrize("batch", [None, 5])
def test_the_loop_agrees_with_plain_numpy_alone_and_under_vmap(batch):
    elimination = csrl.Elimination(patience=4)
    result = quiet_sweep(
        learner=Probe(), elimination=elimination, grid=GRID, episodes=80, seeds=3, batch=batch
    )
    assert (result.data["failure"] == "").all(), "a learner trained on a forbidden action"
    patterns = set()
    for i, j, seed in np.ndindex(2, 3, 3):
        run = result.data.isel({"method_name": 0, "selector.c": i, "elimination.threshold": j, "seed": seed})
        first = run["chosen"].values[:5]
        assert sorted(first) == [0, 1, 2, 3, 4]
        chosen, returns, deltas, dropped_at = plain_loop(
            first, 80, GRID["selector.c"][i], GRID["elimination.threshold"][j], 4
        )
        np.testing.assert_array_equal(run["chosen"], chosen)
        np.testing.assert_array_equal(run["dropped_at"], dropped_at)
        np.testing.assert_allclose(run["episode_return"], returns)
        np.testing.assert_allclose(run["delta"], deltas, atol=1e-5)
        patterns.add(tuple(dropped_at))
    assert {np.count_nonzero(pattern) for pattern in patterns} >= {0, 1, 3}, "the grid should vary the drops"


def test_maximal_restrictions_are_never_dropped_and_ssbas_drops_none():
    without_u = ("wide", "narrow", "single", "other")
    methods = {"eager": csrl.Method(without_u), "ssbas": csrl.Method(without_u, eliminate=False)}
    eager = csrl.Elimination(threshold=1e9, patience=1)
    result = quiet_sweep(learner=Probe(), elimination=eager, methods=methods, episodes=40, seeds=12)
    dropped = result.data["dropped_at"] > 0
    assert not dropped.sel(restriction=["wide", "other"]).any()
    assert dropped[0].any("restriction").all()
    assert not dropped[1].any()


DQN = csrl.DoubleDQN(
    hidden=(8,), batch_size=4, replay_size=50, warmup=8, train_every=7, updates=2, epsilon_decay=0.99
)
JOB = {"learner": DQN, "episodes": 60, "seeds": 2, "elimination": csrl.Elimination(patience=5)}


def assert_same_numbers(a, b):
    xr.testing.assert_equal(a.data, b.data)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return quiet_sweep(**JOB, out=out), out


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
        steps, rows = int(checkpoint[".steps"]), checkpoint[".store.rows"]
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
import os, runpy, signal, sys
from csrl_jax.runner import batches
test = runpy.run_path(sys.argv[1])
batches.CHUNK_SECONDS = batches.CHECKPOINT_SECONDS = 0
def die(update):
    if update.episode[-1] > 25:
        os.kill(os.getpid(), signal.SIGKILL)
test["quiet_sweep"](**test["JOB"], out=sys.argv[2], callback=die)
"""


def test_a_killed_run_resumes_to_the_same_numbers(finished, tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, __file__, tmp_path]).returncode == -signal.SIGKILL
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
            "`rules`",
        ),
        ({"seeds": 1}, r"seeds \[1\], which this run leaves out"),
        ({"episodes": 30}, "extended but not shortened"),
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
    assert result.curves().isel({"learner.learning_rate": 1}).isnull().all()


def test_another_wrapper_is_another_configuration(finished):
    with pytest.raises(csrl.InputError, match="'Maze' there and 'StickyActionWrapper' here"):
        csrl.sweep(StickyActionWrapper(Maze(), 0.1), RULES, out=finished[1], **JOB)


def test_a_wrapper_that_forgets_the_final_observation_is_refused():
    class Shifted(GymnaxWrapper):
        def step(self, *arguments):
            obs, *rest = self._env.step(*arguments)
            return obs + 1, *rest

    with pytest.raises(csrl.InputError, match="final_observation"):
        csrl.sweep(Shifted(Maze()), **JOB)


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
        ({"episodes": 0}, "episodes must be"),
        ({"seeds": [1, 1]}, "different numbers"),
        ({"return_range": (1, 0)}, "low < high"),
        ({"seeds": 10**6, "episodes": 10**6}, "GiB of memory"),
        ({"learner": DQN.replace(replay_size=2**31 - 2, hidden=(10**6, 10**6))}, "GiB of memory"),
        ({"rules": csrl.restrictions(short=lambda s: jnp.ones(3, bool))}, r"'short' returned bool\[3\]"),
    ],
)
def test_bad_input_is_refused_before_training(change, message):
    with pytest.raises(csrl.InputError, match=message):
        quiet_sweep(**JOB | change)


def program_for(learner, batch):
    method = csrl.Method(learner=learner, selector=csrl.UCB(), elimination=csrl.Elimination())
    return Program(Problem(Maze(), Maze.default_params), RULES, make_settings(method, 0, RANGE), batch)


def test_lanes_that_are_out_of_step_fall_into_step_and_then_share_every_update():
    program = program_for(DQN.replace(train_every=8), 4)
    lanes = [program.start(program.example)._replace(steps=jnp.int32(steps)) for steps in (0, 3, 5, 6)]
    settings, goals = program.join([program.example] * 4), program.join([np.int32(1000)] * 4)
    states, _ = program.advance(settings, program.join(lanes), goals, 30)
    assert len(set((states.steps % 8).tolist())) == 1 and states.steps.min() > 30


DEEP = [DQN.replace(replay_size=7776), csrl.Rainbow(hidden=(8,), atoms=5, replay_size=7776, n_step=2)]


@pytest.mark.parametrize("learner", DEEP, ids=["dqn", "rainbow"])
def test_no_step_copies_the_replay_or_the_stack_of_learners(learner):
    compiled = program_for(learner, None).compile()[1].as_text()
    loops = compiled[: compiled.index("\nENTRY")]
    assert "7777" in loops
    assert "f32[5,1,8]" in loops
    assert not re.findall(r"= \w+\[(?:[\d,]*7777[\d,]*|5,1,8)\]\S* copy\(", loops)


@pytest.mark.parametrize("learner", DEEP, ids=["dqn", "rainbow"])
def test_the_vectorised_step_lowers_for_cuda_and_tpu_with_no_host_callback(learner):
    function, specs = program_for(learner, 4).chunk()
    module = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(*specs).mlir_module()
    assert "stablehlo.while" in module
    assert not re.search(
        "callback|infeed|outfeed|stablehlo.send|stablehlo.recv", re.sub(r"loc\(.*", "", module)
    )
