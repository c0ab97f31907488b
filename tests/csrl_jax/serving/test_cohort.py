"""A cohort, seen through its calls and its journal."""

import shutil
import sqlite3
from concurrent import futures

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
    chance = frame.query("rule == 'early' and deployment > 2")["probability"]  # of one of two actions
    rarer = np.minimum(chance, 1 - chance)
    assert len(chance) > 200 and abs((chance < 0.5).sum() - rarer.sum()) < 3 * (rarer @ (1 - rarer)) ** 0.5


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


def test_results_are_in_starting_order_and_wait_for_an_episode_that_is_open_until_it_is_ended():
    agent = cohort()
    for number, name in enumerate(["long", "gone", "short", "silent"], 1):
        agent.act([0, 0], episode=name)
        if name != "silent":
            agent.observe([1, 0], number, name == "short", episode=name)
    with pytest.raises(csrl.InputError, match="episode 'long' is open"):
        agent.result()
    agent.act([1, 0], episode="long")
    agent.observe(None, 10, True, episode="long")
    assert agent.result().curves().values.ravel().tolist() == [11]
    assert "1 later episodes are left out" in agent.result().config["warnings"][0]

    agent.end(["gone", "silent", "short"])
    agent.end("gone")
    data = agent.result().data
    assert data["episode_return"].values.ravel().tolist() == [11, 2, 3]
    assert data["length"].values.ravel().tolist() == [2, 1, 1] and not agent.open_episodes
    with pytest.raises(csrl.InputError, match="has ended"):
        agent.act([1, 0], episode="gone")

    class Slow:
        """A reward that is read while `observe` is under way, and lets other threads ask meanwhile."""

        def __array__(self, *_, **__):
            asked.extend([pool.submit(agent.result), pool.submit(agent.policy)])
            assert not futures.wait(asked, timeout=0.5).done
            return np.array(5.0)

    agent.policy()
    agent.act([0, 0], episode="last")
    with futures.ThreadPoolExecutor(2) as pool:
        asked = []
        agent.observe(None, Slow(), True, episode="last")
    assert asked[0].result().curves().values.ravel().tolist() == [11, 2, 3, 5]


@pytest.mark.parametrize(("terminated", "best"), [(False, 0), (True, 2)])
def test_an_episode_that_is_ended_keeps_its_future_unless_it_terminated(terminated, best):
    """Each action pays its number. Only 0 goes on, to a state that pays 10, but is always ended first."""
    agent = cohort(rules=None)
    for first in range(0, 1920, 32):
        names, rich = first + np.arange(32), np.arange(32) % 2 == 0
        actions = agent.act(np.c_[rich, np.zeros(32)], episode=names)
        agent.observe([[1, 0]] * 32, np.where(rich, 10, actions), rich | (actions > 0), episode=names)
        agent.end(names, terminated=terminated)
    assert agent.policy()([0, 0]) == best


def test_a_planner_serves_a_cohort():
    problem = problems.ward()
    learner = csrl.UCRL(12, gamma=0.9, reward_width=0.1, move_width=0.01)
    agent = csrl.Cohort(gymnasium.spaces.Discrete(12), 3, problem.rules, learner=learner)
    check_cohort.serve(agent, problem, 1500, 30, np.random.default_rng(0))
    policy = agent.policy()
    assert problem.value(lambda states: np.array(list(map(policy, states)))) > problem.practice + 0.5
