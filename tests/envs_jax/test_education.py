"""The education environment and its graphs, against plain NumPy."""

import itertools
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.sparse import csgraph
from scipy.special import expit

import envs_jax
from envs_jax import _weights
from envs_jax.education import NUM_SKILLS, SKILL_IDS, Education, mastered, prerequisite_graphs
from envs_jax.education.student import load_student
from scripts.derive_graphs import derive_graphs, influences

KEY = jax.random.key(0)
WEIGHTS = {name: array.astype(np.float64) for name, array in _weights.load("student").items()}
EDGE_COUNTS = [8, 30, 50, 55, 60, 65, 70, 75, 80, 85, 90, 95, 100]


class NumpyStudent:
    def __init__(self):
        self.h = self.c = np.zeros(200)

    def answer_correctly(self, skill_id):
        """Return the predictions for all 124 skills."""
        i, f, g, o = (WEIGHTS["embedding"][skill_id, 1] + self.h @ WEIGHTS["recurrent"]).reshape(4, 200)
        self.c = expit(f) * self.c + expit(i) * np.tanh(g)
        self.h = expit(o) * np.tanh(self.c)
        return expit(WEIGHTS["readout"] @ self.h + WEIGHTS["readout_bias"])


def numpy_episode(actions):
    """Yield each step's action, observation, reward and termination."""
    student, shown, used = NumpyStudent(), np.zeros(51), 0
    for action in actions:
        before = shown[action]
        for _ in range(10):
            shown[action] = student.answer_correctly(SKILL_IDS[action])[SKILL_IDS[action]]
            used += 1
            if shown[action] >= 0.85 or used == 100:
                break
        bits = [int(bit) for bit in reversed(f"{used:07b}")]
        yield action, np.array([*shown, *bits]), float(before < 0.85 <= shown[action]), used == 100
        if used == 100:
            return


@pytest.fixture(scope="module")
def task():
    return envs_jax.make("Education-v0")


@pytest.mark.parametrize(
    "actions",
    [np.random.default_rng(seed).integers(51, size=100) for seed in range(4)]
    + [np.arange(100) % 51, np.full(100, 7)],
)
@pytest.mark.usefixtures("form")
def test_episode_matches_numpy(task, actions):
    env, params = task
    first_obs, state = env.reset(KEY, params)
    np.testing.assert_array_equal(first_obs, np.zeros(58))
    for action, expected_obs, expected_reward, expected_end in numpy_episode(actions):
        obs, state, reward, terminated, truncated, info = env.step(KEY, state, action, params)
        np.testing.assert_allclose(info["final_observation"], expected_obs, atol=1e-4)
        assert (reward, terminated) == (expected_reward, expected_end)
        assert terminated or not truncated
    assert terminated
    np.testing.assert_array_equal(obs, first_obs)


@pytest.mark.usefixtures("form")
def test_batched_steps_match_numpy(task):
    env, params = task
    actions = np.random.default_rng(4).integers(51, size=(8, 6))

    def play(actions):
        def step(state, action):
            obs, state, *_ = env.step_env(KEY, state, action, params)
            return state, obs

        return jax.lax.scan(step, env.reset_env(KEY, params)[1], actions)[1]

    expected = [[obs for _, obs, *_ in numpy_episode(row)] for row in actions]
    np.testing.assert_allclose(jax.jit(jax.vmap(play))(actions), expected, atol=1e-4)


@pytest.mark.usefixtures("form")
def test_attempt_limits_and_rewards():
    # This student always masters action 0 and never any other.
    student = load_student()
    bias = jnp.full(124, -5.0).at[SKILL_IDS[0]].set(5.0)
    env = Education(student._replace(readout=jnp.zeros_like(student.readout), readout_bias=bias))
    _, state = env.reset(KEY)
    step = jax.jit(env.step_env)
    trace = []
    for action in [0, 0] + [1] * 10:
        _, state, reward, terminated, _ = step(KEY, state, action, env.default_params)
        trace.append((int(state.attempts), float(reward), bool(terminated)))
    assert trace == [(1, 1, False), *((n, 0, False) for n in range(2, 93, 10)), (100, 0, True)]


def test_the_spaces_fit(task):
    env, params = task
    obs = jax.jit(env.step_env)(KEY, env.reset(KEY, params)[1], 3, params)[0]
    assert env.observation_space(params).shape == obs.shape == (58,)
    assert env.observation_space(params).contains(obs)
    assert env.action_space(params).n == env.num_actions == NUM_SKILLS == 51


def test_mastered_includes_the_threshold_and_ignores_the_bits():
    obs = jnp.zeros(58).at[jnp.array([2, 3, 50, 51])].set(jnp.array([0.85, 0.8499, 0.99, 1.0]))
    assert np.flatnonzero(mastered(obs)).tolist() == [2, 50]
    assert mastered(jnp.stack([obs, obs])).shape == (2, 51)


def test_influences_match_numpy():
    chances = np.empty((51, 51))
    for action, skill_id in enumerate(SKILL_IDS):
        student = NumpyStudent()
        chances[:, action] = [student.answer_correctly(skill_id) for _ in range(3)][-1][list(SKILL_IDS)]
    np.testing.assert_allclose(influences(load_student()), chances / chances.sum(1)[:, None], rtol=1e-4)


def test_graphs_keep_the_strongest_edges_and_break_cycles_at_the_weakest():
    # Edges i -> j with i < j are strong. The cycle 0 -> 1 -> 2 -> 0 and a self-loop are stronger still.
    influence = np.tril(np.random.default_rng(0).uniform(0.1, 0.5, (51, 51)), k=-1)
    influence[1, 0], influence[2, 1] = 0.9, 0.8
    acyclic = influence.copy()
    influence[0, 2], influence[5, 5] = 0.7, 1.0
    graphs = derive_graphs(influence)
    for count in EDGE_COUNTS:
        distance = csgraph.shortest_path(acyclic >= np.sort(acyclic, axis=None)[-count])
        np.testing.assert_array_equal(graphs[f"c{count}"], np.isfinite(distance) & (distance > 0))


def test_weak_influences_make_no_edges():
    influence = np.full((51, 51), 0.008)
    influence[1:4, 0] = 0.01
    with pytest.raises(ValueError, match=r"need 100 acyclic edges.*found 3"):
        derive_graphs(influence)


def test_shipped_graphs_are_a_strict_chain_of_partial_orders():
    graphs = prerequisite_graphs()
    assert list(graphs) == [f"c{count}" for count in EDGE_COUNTS]
    for graph in graphs.values():
        assert (graph.shape, graph.dtype) == ((51, 51), bool)
        assert not graph.diagonal().any()
        assert (graph @ graph <= graph).all()
    for looser, tighter in itertools.pairwise(graphs.values()):
        assert (looser <= tighter).all()
        assert looser.sum() < tighter.sum()


def test_script_reproduces_the_shipped_graphs(tmp_path):
    script = Path(__file__).parents[2] / "scripts" / "derive_graphs.py"
    runpy.run_path(str(script))["main"](out=tmp_path / "graphs.npz")
    with np.load(tmp_path / "graphs.npz") as derived:
        for name, graph in prerequisite_graphs().items():
            np.testing.assert_array_equal(derived[name], graph)
