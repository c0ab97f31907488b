"""No person's row can be read from a policy's file, or from a report."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces
from jax.extend.mlir import deserialize_portable_artifact
from jax.interpreters import mlir

import csrl_jax as csrl
from csrl_jax.policy.greedy import Policy
from csrl_jax.rules.rule import View

ANN, BOB = np.float32([[61.3, 83.7, 177.9], [35.1, 58.3, 161.7]])


def constants(policy, folder):
    """Each array of floats in the policy's file."""
    policy.save(folder / "policy.npz")
    with np.load(folder / "policy.npz") as file, mlir.make_ir_context():
        text = str(deserialize_portable_artifact(file["stablehlo"].tobytes()))
    found = []
    for body, shape in re.findall(r"dense<([^>]+)> : tensor<((?:\d+x)+)f32>", text):
        if body.startswith('"0x'):
            values = np.frombuffer(bytes.fromhex(body[3:-1]), np.float32)
        else:
            values = np.float32(re.findall(r"0x\w+|[^][, ]+", re.sub(r"0x\w+", "nan", body)))
        found.append(np.resize(values, [int(size) for size in shape.split("x")[:-1]]))
    return found


def holds(arrays, values):
    return any(np.isclose(x.reshape(-1, 1), values, rtol=1e-4).any(0).all() for x in arrays)


class Wasteful:
    """It works out distances to its rows, and then has no use for them."""

    def at_step(self, state, step):
        return state

    def greedy(self, state, obs, allowed):
        first = jax.jit(lambda x: (jnp.argmax(x * state["weights"]), x - state["rows"][0]))(obs)[0]
        return (first, obs - state["rows"][1])[0]


def test_a_constant_that_no_choice_needs_is_left_out(tmp_path):
    state = {"weights": np.float32([1.1, 2.2, 3.3]), "rows": [ANN, jnp.asarray(BOB)]}
    policy = Policy(Wasteful(), state, csrl.restrictions(), 3, None, View(jax.eval_shape(lambda: ANN)))
    stored = constants(policy, tmp_path)
    assert holds(stored, state["weights"]) and not holds(stored, ANN) and not holds(stored, BOB)


def play(agent, obs, steps, reward=lambda action: action):
    for step in range(steps):
        agent.observe(obs, reward(agent.act(obs)), terminated=step == steps - 1)


@pytest.mark.slow
def test_the_running_means_of_one_or_two_people_are_not_exported(tmp_path):
    learner = csrl.AutoDQN(hidden=(8,), warmup=8, train_every=1, updates=1, replay_size=256)
    agent = csrl.Agent(ANN, 2, learner=learner)
    for person, mean in ((ANN, ANN), (BOB, (ANN + BOB) / 2)):
        play(agent, person, 30, lambda action, person=person: action == (person is ANN))
        policy = agent.policy()
        np.testing.assert_allclose(policy.learner_state.head.inputs.mean, mean, rtol=0.02)
        for part in policy.learner_state[:2]:
            assert not holds(constants(policy, tmp_path), part.inputs.mean)
    others = np.random.default_rng(0).normal(mean, 20, (200, 3)).astype(np.float32)
    own = jax.vmap(lambda obs: learner.greedy(policy.learner_state, obs, jnp.ones(2, bool)))(others)
    assert 0 < own.mean() < 1 and jax.vmap(policy.decide)(others)[0].tolist() == own.tolist()


@pytest.mark.slow
def test_a_linear_policy_leaves_out_what_few_people_had(tmp_path):
    learner = csrl.LSVI(1, lambda obs, action: obs, capacity=16, max_reward=9.0)
    agent, rng = csrl.Agent(ANN, 2, learner=learner), np.random.default_rng(0)
    rows = np.float32([[0.6, 0.8, 1], *(np.append(rng.normal(size=2), 0) for _ in range(8))])
    for row in rows:
        play(agent, row, 1, lambda action, row=row: row.sum())
    agent.act(rows[0])
    stored = constants(agent.policy(), tmp_path)
    (root,), (weights,) = ([x[0] for x in stored if x.shape == shape] for shape in ((1, 3, 3), (1, 3)))
    common = rows * [1, 1, 0]
    gram = np.eye(3) + common.T @ common
    np.testing.assert_allclose(root, np.linalg.inv(np.linalg.cholesky(gram)), atol=1e-4)
    np.testing.assert_allclose(weights, np.linalg.solve(gram, common.T @ rows.sum(1)), atol=1e-4)


@pytest.mark.slow
def test_a_table_holds_only_the_order_of_the_actions(tmp_path):
    agent = csrl.Agent(spaces.Discrete(2), 3, learner=csrl.LSVI(1, states=2, beta=0.1))
    play(agent, 0, 1, lambda action: 0.37)
    agent.act(0)
    tables = [x for x in constants(agent.policy(), tmp_path) if x.shape == (1, 2, 3)]
    assert [table.tolist() for table in tables] == [[[[3, 1, 1], [1, 1, 1]]]]


@pytest.mark.slow
def test_a_report_names_a_mistaken_rule_without_the_row_that_showed_it(tmp_path):
    agent = csrl.Agent(ANN, 2, csrl.restrictions(adults=lambda obs: jnp.full(2, obs[0] > 18)))
    (finding,) = agent.check_rules([ANN])
    play(agent, BOB, 1)
    result = agent.result()
    assert "177.9" in str(finding) and result.config["warnings"] == [finding.message]
    earlier = result.data.assign_attrs(config=json.dumps(result.config | {"warnings": [str(finding)]}))
    csrl.Result(earlier).report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "adults" in page and "177.9" not in page
