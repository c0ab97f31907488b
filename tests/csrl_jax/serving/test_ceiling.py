"""Agents and cohorts whose rewards pass their learner's bound, and whose work would not fit in memory."""

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest

import csrl_jax as csrl
from csrl_jax.serving.ceiling import Ceiling

ONE_STATE, PAYS = gymnasium.spaces.Discrete(1), np.array([2.0, 5.0])


def play(agent, episodes):
    for _ in range(episodes):
        agent.observe(0, PAYS[agent.act(0)], True)


@pytest.mark.slow
def test_an_agents_planner_finds_the_action_that_pays_more_and_keeps_its_bound_when_loaded(tmp_path):
    agent = csrl.Agent(ONE_STATE, 2, learner=csrl.UCRL(1, horizon=1))
    agent.save(tmp_path / "new.npz")
    with pytest.warns(csrl.SweepWarning, match="max_reward was raised from 1 to 4"):
        play(agent, 30)
    agent.save(tmp_path / "raised.npz")
    returns = []
    for name, episodes in (("raised", 50), ("new", 80)):
        agent.load(tmp_path / f"{name}.npz")
        with pytest.warns(csrl.SweepWarning, match="max_reward was raised"):
            play(agent, episodes)
        returns.append(agent.result().data["episode_return"].values.ravel().tolist())
    assert agent.policy()(0, step=0) == 1
    assert returns[0] == returns[1] and returns[0][:20] == [2] * 20


@pytest.mark.slow
def test_a_cohorts_planner_does_so_across_a_restart(tmp_path):
    for ids, warning in ((range(30), "from 1 to 4"), (range(30, 120), "from 4 to 10")):
        cohort = csrl.Cohort(ONE_STATE, 2, learner=csrl.LSVI(1, states=1), journal=tmp_path / "journal.db")
        with cohort, pytest.warns(csrl.SweepWarning) as told:
            for name in ids:
                cohort.observe(None, PAYS[cohort.act(0, episode=name)], True, episode=name)
        assert len(told) == 1 and warning in str(told[0].message)
    assert cohort.policy()(0, step=0) == 1


def after(learner, episodes):
    ceiling = Ceiling()
    for rewards in episodes:
        if isinstance(learner, csrl.Rainbow):
            ceiling.add_returns(learner, np.sum([rewards], axis=1), np.array([len(rewards)]))
        else:
            zeros = np.zeros(len(rewards), int)
            ceiling.add_moves(learner, zeros, range(len(rewards)), zeros, rewards.tolist())
    return ceiling.raised(learner)


def test_rewards_that_pass_the_bound_only_by_luck_change_nothing():
    rng, learner = np.random.default_rng(0), csrl.UCRL(1)
    for rewards in (1 + 3 * rng.normal(size=5000), *((rng.random(5000) < 1 / x) * x for x in (1.05, 2, 100))):
        assert after(learner, [rewards]) is learner


def test_rainbows_atoms_come_to_cover_returns_that_they_would_clip():
    learner = csrl.Rainbow()
    assert after(learner, [np.ones(500)] * 5) is learner
    low, high = after(learner, [np.full(50, -5)] * 5).value_range
    assert low < -5 * (1 - 0.99**50) / 0.01 and high < 1000


def test_an_agents_memory_counts_the_work_of_its_updates(monkeypatch):
    """Its state is small, but a table of features for each action and stored step takes 4 MiB."""
    learner = csrl.LSVI(2, lambda obs, action: jnp.cos(obs + action * jnp.arange(32.0)), capacity=64)
    monkeypatch.setattr("csrl_jax.base.resources.host_bytes", lambda: 2**21)
    with pytest.raises(csrl.InputError, match="This agent needs"):
        csrl.Agent(0.0, 512, learner=learner)
