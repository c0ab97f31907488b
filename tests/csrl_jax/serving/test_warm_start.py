"""Starting from a log is no worse than the practice that made the log."""

import contextlib
import sqlite3

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import csrl_jax as csrl
from scripts import check_cohort
from scripts.screening_studies import problems

pytestmark = pytest.mark.slow
SMALL = csrl.AutoDQN(hidden=(16,), replay_size=2000, learning_rate=0.01)
CARE = ["wait", "treat"]


def decisions(journal):
    with contextlib.closing(sqlite3.connect(journal)) as database:
        return pd.read_sql_query("SELECT * FROM decisions", database)


def test_it_begins_at_the_policies_that_are_shown_to_help_and_stays_above_practice():
    problem, rng = problems.ward(), np.random.default_rng(0)
    worst = jnp.asarray(problem.rewards[:, :, 0].argmin(1))
    rules = csrl.restrictions(gentle=problem.rules.rules[1], poor=lambda state: jnp.arange(3) == worst[state])
    screening = csrl.screen(csrl.read_log(problem.frame(3000, rng), 3), rules)
    assert screening.summary()["verdict"].tolist() == ["better", "better", "worse"]
    cohort = csrl.Cohort.warm_start(screening, learner=SMALL)
    for name in ("U", "gentle"):
        ours, screened = (problem.value(np.vectorize(x.policy(name))) for x in (cohort, screening))
        assert ours > screened - 0.02, (name, ours, screened)
    check_cohort.serve(cohort, problem, 600, 30, rng)
    result = cohort.result()
    returns = result.curves().values
    assert returns.mean() - 2 * returns.std() / 600**0.5 > problem.practice
    assert cohort.active == ["U", "gentle"] and 2 not in result.data["chosen"]
    assert "'poor' does worse than current practice" in result.config["warnings"][0]
    assert "poor" in str(result.verdicts())


def test_with_nothing_to_recommend_it_goes_on_with_current_practice(tmp_path):
    problem, rng = problems.ward(effect=0), np.random.default_rng(0)
    screening = csrl.screen(csrl.read_log(problem.frame(1500, rng), 3), problem.rules)
    assert screening.recommended is None
    with csrl.Cohort.warm_start(screening, learner=SMALL, journal=tmp_path / "j") as cohort:
        cohort.act(np.arange(12_000) % 12, episode=range(12_000))
    made = decisions(tmp_path / "j")
    assert 0.005 < (made["rule"] != "U").mean() < 0.1
    made = made[made["rule"] == "U"]
    usual = pd.crosstab(screening.log.obs, screening.log.action, normalize=0).to_numpy()
    taken = pd.crosstab(made["x0"], made["action"], normalize=0).to_numpy()
    assert (np.abs(taken - usual).max(1) < 0.05).sum() >= 5  # in the other states, luck passes for evidence
    np.testing.assert_allclose(made["probability"], taken[made["x0"], made["action"]], atol=0.05)


def test_it_errs_no_more_often_than_a_practice_whose_model_is_blurred():
    """Practice treats by the sign of a sum, and errs once in ten. The outcomes show nothing."""
    rng = np.random.default_rng(0)
    past, new = rng.normal(size=(2, 1000, 5))
    action = 1 * ((past[:, :2].sum(1) > 0) ^ (rng.random(1000) < 0.1))
    table = pd.DataFrame(past, columns=list("abcde")).assign(action=action, reward=rng.normal(size=1000))
    screening = csrl.screen(csrl.read_log(table))
    assert screening.recommended is None
    actions = csrl.Cohort.warm_start(screening, learner=SMALL).act(new, episode=range(1000))
    assert np.mean(actions == (new[:, :2].sum(1) > 0)) > 0.9


def protocol(size):
    """Only the sick are treated. They fare badly, and would fare far worse if they were not."""
    rng = np.random.default_rng(0)
    sick = rng.random(size) < 0.04
    table = {"fever": rng.normal(37 + 3 * sick, 0.2), "age": rng.normal(50, 10, size)}
    return pd.DataFrame(table | {"action": np.take(CARE, 1 * sick), "reward": rng.normal(-30 * sick)})


def test_an_agent_keeps_to_a_protocol_whose_alternatives_the_log_does_not_show(tmp_path):
    def make():
        return csrl.Agent(np.zeros(2), CARE, method="auto", learner=SMALL, columns=["age", "fever"])

    agent, log = make(), csrl.read_log(protocol(2000), CARE, features=["fever", "age"])
    assert agent.learn_from(log).recommended is None
    people = protocol(500)
    chosen = jax.vmap(agent.policy().decide)(people[["age", "fever"]].to_numpy())[0]
    assert np.take(CARE, chosen).tolist() == people["action"].tolist()

    agent.save(tmp_path / "agent.npz")
    with pytest.raises(csrl.InputError, match="call `learn_from` with that log first"):
        make().load(tmp_path / "agent.npz")
    treated = []
    for age in range(30, 70):
        treated.append(agent.act({"fever": 40, "age": age}))
        agent.observe([0, 0], -30 if treated[-1] else -100, True)
    assert sum(treated) >= 38
    agent.load(tmp_path / "agent.npz")
    with pytest.raises(csrl.InputError, match="one log, before its first step"):
        agent.learn_from(log)


@pytest.fixture(scope="module")
def clinic():
    """Treatment helps in the north, and where the score is missing. It is unsafe above a pressure of 150."""
    rng, size = np.random.default_rng(0), 2000
    site, gap = rng.choice(["south", "north", "west"], size), rng.random(size) < 0.3
    pressure = np.where(rng.random(size) < 0.1, np.nan, rng.normal(125, 15, size))
    treated = (rng.random(size) < 0.5) & (pressure <= 150)
    table = {"site": site, "score": np.where(gap, np.nan, rng.normal(size=size)), "pressure": pressure}
    table |= {"action": np.take(CARE, 1 * treated), "probability": np.where(pressure <= 150, 0.5, 1)}
    reward = rng.normal(treated * np.where(gap | (site == "north"), 1, -1), 0.3)
    log = csrl.read_log(pd.DataFrame(table | {"reward": reward}), CARE)
    safe = csrl.by_name(["pressure"], CARE)(lambda obs: {"treat": ~(obs["pressure"] > 150)})
    return csrl.screen(log, csrl.restrictions(hard=safe))


def test_words_and_missing_values_from_the_log_to_the_journal_and_the_saved_policy(clinic, tmp_path):
    people = pd.DataFrame(
        [
            (120, 0.1, "north"),
            (120, 0.1, "south"),
            (120, None, "west"),
            (160, 0, "north"),
            (None, 0, "north"),
        ],
        columns=["pressure", "score", "site"],
    )
    best, many = [1, 0, 1, 0, 0], pd.concat([people] * 200, ignore_index=True)
    with csrl.Cohort.warm_start(clinic, learner=SMALL, journal=tmp_path / "j") as cohort:
        actions = cohort.act(many, episode=many.index).reshape(-1, 5)
        assert (actions == best).mean(0).min() > 0.95 and not actions[:, 3:].any()
        cohort.observe(None, (actions * [1, -1, 1, 1, 1]).ravel(), True, episode=many.index)
        for person, message in (({"site": "east"}, "east"), ({"site": None}, "not finite")):
            with pytest.raises(csrl.InputError, match=message):
                cohort.act({"pressure": 120, "score": 0} | person, episode="new")
        cohort.policy().save(tmp_path / "policy.npz")
    assert list(map(csrl.load_policy(tmp_path / "policy.npz"), people.to_dict("records"))) == best
    log = csrl.read_log(tmp_path / "j")
    assert log.columns == clinic.log.columns
    np.testing.assert_array_equal(log.obs, log.columns.read(many))
    with csrl.Cohort.warm_start(clinic, learner=SMALL, journal=tmp_path / "j") as cohort:
        assert cohort.episodes == 1000 and cohort.act(people.iloc[4], episode="new") == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learner": csrl.DoubleDQN()}, "DoubleDQN cannot start safely"),
        ({"learner": csrl.AutoDQN(epsilon_decay=0.5)}, "epsilon_decay would have no effect"),
        ({"learner": SMALL, "gamma": 0.5}, "`gamma` is the discount"),
        ({"columns": ["a"]}, "option of a warm start"),
    ],
)
def test_an_option_that_it_cannot_honour_is_refused(clinic, options, message):
    with pytest.raises(csrl.InputError, match=message):
        csrl.Cohort.warm_start(clinic, **options)


@pytest.mark.parametrize(
    ("actions", "options", "message"),
    [
        (CARE, {"method": "csrl", "learner": csrl.DoubleDQN(hidden=(), replay_size=256)}, "only the method"),
        (CARE, {"shape_reward": jnp.sign}, "remove `shape_reward`"),
        (CARE[::-1], {}, "The log's actions are wait, treat"),
        (CARE, {"columns": ["site", "score", "pulse"]}, "has no 'pulse'"),
        (CARE, {"columns": ["site", "score", "pressure"]}, "the hard mask"),
    ],
)
def test_an_agent_refuses_a_screening_that_it_cannot_use_safely(clinic, actions, options, message):
    agent = csrl.Agent(np.zeros(3), actions, **{"method": "auto", "learner": SMALL} | options)
    with pytest.raises(csrl.InputError, match=message):
        agent.learn_from(clinic)
