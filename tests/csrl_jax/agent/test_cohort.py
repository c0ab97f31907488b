"""A cohort, seen through its calls and its journal."""

import shutil
import sqlite3
from collections import Counter

import gymnasium
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import csrl_jax as csrl
from scripts import check_cohort
from scripts.screening_studies import problems

pytestmark = pytest.mark.slow
LEARNER = csrl.AutoDQN(
    gamma=0.5, hidden=(16,), replay_size=4000, warmup=8, epsilon_floor=0.2, learning_rate=0.01
)
RULES = csrl.restrictions(early=lambda obs: jnp.arange(3) < 2, last=lambda obs: jnp.arange(3) == 2)
LABELS = ["rest", "=read", "it's a quiz"]


def cohort(journal=None, rules=RULES, **changes):
    given = {"learner": LEARNER, "journal": journal, "columns": ["level", 'say "x"']}
    return csrl.Cohort(np.zeros(2), LABELS, rules, **given | changes)


def term(agent, names, rng=None):
    """Two steps for everyone, which pay for action 0 and then 1. With `rng`, outcomes come jumbled."""
    outcomes = []
    for step in range(2):
        actions = agent.act([[step, 0.5]] * len(names), episode=names, step=step)
        outcomes += [(name, step, float(action == step)) for name, action in zip(names, actions, strict=True)]
    if rng is None:
        for step, half in enumerate((outcomes[: len(names)], outcomes[len(names) :])):
            agent.observe(None, [reward for *_, reward in half], step == 1, episode=names, step=step)
    for i in () if rng is None else rng.permutation(2 * len(outcomes)) % len(outcomes):
        name, step, reward = outcomes[i]
        agent.observe(None, reward, step == 1, episode=name, step=step)
    return outcomes


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    path, outcomes = tmp_path_factory.mktemp("cohort") / "journal.db", []
    with cohort(path, budget=csrl.Budget(5, 1500, "uniform")) as agent:
        outcomes += term(agent, [f"pupil {i}" for i in range(20)], np.random.default_rng(0))
        for first in range(0, 1500, 100):
            outcomes += term(agent, list(range(first, first + 100)))
        action = agent.act([0, 0.5], episode="open", mask=[0, 1, 0])
        return path, outcomes, agent.result(), agent.policy(), action


def test_it_learns_judges_and_keeps_to_its_budget(served):
    _, outcomes, result, policy, _ = served
    assert [policy([step, 0.5]) for step in range(2)] == [0, 1]
    assert result.verdicts()["verdict"].iloc[2] == "harmful"
    assert result.data["episode_return"].sum() == sum(reward for *_, reward in outcomes)
    assert result.data.sizes["episode"] == 1520 and np.unique(result.data["deployment"]).tolist() == [
        1,
        2,
        3,
        4,
        5,
    ]


def test_the_journal_reads_back_as_a_log_whose_probabilities_are_the_frequencies(served):
    log = csrl.read_log(served[0], LABELS)
    assert (log.episodes, len(log), log.columns) == (1520, 3040, ("level", 'say "x"'))
    assert log.reward.sum() == sum(reward for *_, reward in served[1])
    frame = pd.read_sql_query("SELECT * FROM log", sqlite3.connect(served[0]))
    # Where probabilities are true, the mean of 1 / p over the decisions is the number of possible actions.
    for rule, possible in (("U", 3), ("early", 2), ("last", 1)):
        inverse = 1 / frame.loc[frame["rule"] == rule, "probability"]
        assert inverse.mean() == pytest.approx(possible, abs=3.5 * inverse.sem() + 1e-6)
    settled = frame.query("rule == 'early' and deployment == 5 and step == 0")
    frequency = settled["action"].map(settled["action"].value_counts(normalize=True))
    assert len(settled) > 100 and np.abs(frequency - settled["probability"]).max() < 0.08


@pytest.mark.parametrize("checkpoint", [True, False])
def test_a_restart_goes_on_with_or_without_its_checkpoint(served, tmp_path, checkpoint):
    shutil.copy(served[0], path := tmp_path / "copy.db")
    if checkpoint:
        shutil.copy(f"{served[0]}.npz", f"{path}.npz")
    with cohort(path, budget=csrl.Budget(5, 1500, "uniform")) as agent:
        xr.testing.assert_equal(agent.result().data, served[2].data)
        assert agent.open_episodes == {"open": [0]}
        assert agent.act([0, 0.5], episode="open") == served[-1] == 1
        name, step, reward = served[1][0]
        agent.observe(None, reward, episode=name, step=step)
        agent.observe([1, 0.5], 0.0, truncated=True, episode="open", mask=[1, 1, 0])
        assert agent.episodes == 1521
        with pytest.raises(csrl.InputError, match="Another cohort is using"):
            cohort(path)
    assert csrl.read_log(path, LABELS).censored.sum() == 0


def test_another_cohorts_journal_and_other_files_are_refused(served, tmp_path):
    other = csrl.restrictions(early=lambda obs: jnp.arange(3) < 1, last=RULES.rules[2])
    with pytest.raises(csrl.InputError, match="rule 'early' allows other actions"):
        cohort(served[0], other, budget=csrl.Budget(5, 1500, "uniform"))
    with pytest.raises(csrl.InputError, match="another cohort's"):
        cohort(served[0])
    (path := tmp_path / "notes.txt").write_text("my notes " * 200)
    with pytest.raises(csrl.InputError, match="not a database"):
        cohort(path)
    assert path.read_text() == "my notes " * 200


def test_a_mistake_is_named_and_changes_nothing():
    agent = cohort()
    term(agent, ["done"])
    first = agent.act([0, 0], episode="a")
    mistakes = {
        "'c': The observation is not finite": lambda: agent.act([[0, 0], [np.nan, 0]], episode=["b", "c"]),
        "allows no action": lambda: agent.act([0, 0], episode="b", mask=[0, 0, 0]),
        "only once": lambda: agent.act([[0, 0]] * 2, episode=["b", "b"]),
        "text or a whole number": lambda: agent.act([0, 0], episode=1.5),
        "has shape": lambda: agent.act([0, 0], episode=["b", "c", "d"]),
        "pass step=1": lambda: agent.act([1, 0], episode="a"),
        "next step cannot be 3": lambda: agent.act([1, 0], episode="a", step=3),
        "this mask forbids": lambda: agent.act([0, 0], episode="a", mask=np.arange(3) != first),
        "not a character": lambda: agent.act([0, 0], episode="\ud800"),
        "whole return is not known": lambda: agent.end(["done", "a"], terminated=True),
        "no episode 'c'": lambda: agent.end(["a", "c"]),
        "has ended": lambda: agent.act([1, 0], episode="done"),
        "no episode 'b'": lambda: agent.observe(None, [0, 0], episode=["a", "b"]),
        "reward is not finite": lambda: agent.observe(None, np.inf, episode="a"),
        "needs its last observation": lambda: agent.observe(None, 0, truncated=True, episode="a"),
        "another outcome": lambda: agent.observe(None, 7, True, episode="done"),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(csrl.InputError, match=message):
            mistake()
        assert agent.open_episodes == {"a": [0]} and agent.episodes == 1


def test_vector_environments_of_every_autoreset_mode():
    space = gymnasium.make("CartPole-v1").observation_space
    agent = csrl.Cohort(space, 2, learner=LEARNER, budget=csrl.Budget(1, 100))
    for mode in gymnasium.vector.AutoresetMode:
        returns = []

        def make(returns=returns):
            env = gymnasium.wrappers.RecordEpisodeStatistics(
                gymnasium.make("CartPole-v1", max_episode_steps=15)
            )
            returns.append(env.return_queue)
            return env

        agent.play(gymnasium.vector.SyncVectorEnv([make] * 3, autoreset_mode=mode), 20, seed=0)
        ours, theirs = (
            agent.result().data["episode_return"].values[0, 0, -20:],
            [x for each in returns for x in each],
        )
        assert not agent.open_episodes and 15 in ours and min(ours) < 15
        assert not Counter(ours.tolist()) - Counter(theirs)
    assert agent.episodes == 60


def test_a_planner_serves_a_cohort():
    problem = problems.ward()
    learner = csrl.UCRL(12, gamma=0.9, reward_width=0.1, move_width=0.01)
    agent = csrl.Cohort(gymnasium.spaces.Discrete(12), 3, problem.rules, learner=learner)
    check_cohort.serve(agent, problem, 1500, 30, np.random.default_rng(0))
    policy = agent.policy()
    assert problem.value(lambda states: np.array(list(map(policy, states)))) > problem.practice + 0.5


def test_a_warm_start_begins_at_the_screened_policies_and_stays_above_practice():
    problem, rng = problems.ward(), np.random.default_rng(0)
    screening = csrl.screen(csrl.read_log(problem.frame(1500, rng), 3), problem.rules)
    agent = csrl.Cohort.warm_start(screening)
    for name in ("U", "gentle"):
        assert list(map(agent.policy(name), range(12))) == list(map(screening.policy(name), range(12)))
    check_cohort.serve(agent, problem, 600, 30, rng)
    returns = agent.result().curves().values
    assert returns.mean() - 2 * returns.std() / 600**0.5 > problem.practice


def test_kills_lose_nothing():
    acknowledged, lost, twice = check_cohort.kills(2)
    assert acknowledged > 50 and lost == twice == 0
