"""What agents and cohorts make of their arguments: defaults, names, and the caller's thread."""

from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import csrl_jax as csrl
from tests.toys import LINEAR_DQN as LEARNER

pytestmark = pytest.mark.slow
TWO = csrl.restrictions(first=lambda obs: jnp.arange(2) == 0)
COLUMNS, LABELS = ["age", "weight"], ["low", "high"]
BY_AGE = csrl.restrictions(hard=lambda obs: jnp.array([obs[0] >= 80, obs[0] < 80]))
OLD_AND_LIGHT = OrderedDict(weight=50.0, age=90.0)


@pytest.mark.parametrize("kind", [csrl.Agent, csrl.Cohort])
def test_a_bare_call_runs_auto(kind):
    made, episode = kind(np.zeros(1), 2, TWO), {"episode": 0} if kind is csrl.Cohort else {}
    made.act([0], **episode)
    made.observe([0], 1.0, True, **episode)
    assert made.result().config["method_names"] == ["auto"]
    assert isinstance(made.policy().learner, csrl.AutoDQN)


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        (csrl.Agent, {"method": "auto", "elimination": csrl.Elimination()}, "`elimination` would have no"),
        (csrl.Agent, {"method": "ssbas", "elimination": csrl.Elimination()}, "`elimination` would have no"),
        (csrl.Agent, {"return_range": (0, 1)}, "`return_range` would have no"),
        (csrl.Agent, {"method": "unconstrained"}, "`rules` would have no"),
        (csrl.Agent, {"example_state": 0}, "`example_state` would have no"),
        (csrl.Agent, {"gamma": 0.5, "learner": LEARNER}, "`gamma` is the discount of"),
        (csrl.Cohort, {"gamma": 0.5, "learner": LEARNER}, "`gamma` is the discount of"),
        (csrl.Cohort, {"budget": csrl.Budget(1, 9, "uniform")}, "`budget.schedule` would have no"),
    ],
)
def test_an_argument_with_no_effect_is_refused(kind, arguments, message):
    with pytest.raises(csrl.InputError, match=message):
        kind(np.zeros(1), 2, TWO, **arguments)


def test_another_thread_runs_on_the_device_that_it_was_made_for():
    traced_on, cpu = [], jax.devices("cpu")[0]

    def rule(obs):
        traced_on.append(jax.default_device.value)
        return jnp.arange(2) == 0

    with jax.default_device(cpu):
        cohort = csrl.Cohort(np.zeros(1), 2, csrl.restrictions(hard=rule), learner=LEARNER)
        agent = csrl.Agent(np.zeros(1), 2, csrl.restrictions(hard=rule), method="auto", learner=LEARNER)
    traced_on.clear()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(cohort.act, [0], episode=0).result() == pool.submit(agent.act, [0]).result() == 0
    assert set(traced_on) == {cpu}


@pytest.fixture(scope="module")
def cohort():
    return csrl.Cohort(np.zeros(2), LABELS, BY_AGE, learner=LEARNER, columns=COLUMNS)


@pytest.fixture(scope="module")
def agent():
    return csrl.Agent(np.zeros(2), LABELS, BY_AGE, method="auto", learner=LEARNER, columns=COLUMNS)


@pytest.mark.parametrize("form", [OrderedDict, dict, pd.Series])
def test_one_observation_is_matched_by_name(agent, cohort, form):
    assert agent.act(form(OLD_AND_LIGHT)) == cohort.act(form(OLD_AND_LIGHT), episode=form.__name__) == 0
    for call in (lambda obs: agent.observe(obs, 0), lambda obs: cohort.act(obs, episode="new")):
        with pytest.raises(csrl.InputError, match="has no 'age'"):
            call(form({"weight": 50.0, "years": 90.0}))
    agent.observe(form(OLD_AND_LIGHT), 0, True)
    assert agent.policy()(form(OLD_AND_LIGHT)) == 0 and agent.policy().actions == tuple(LABELS)


def test_a_table_is_matched_by_its_columns_and_by_its_ids(cohort):
    table = pd.DataFrame({"weight": [50, 95, 60], "note": "x", "age": [90, 40, 85]}, ["ann", "bob", "cy"])
    assert cohort.act(table, episode=["bob", "cy", "ann"]).tolist() == [1, 0, 0]
    assert cohort.act(table.to_dict("records"), episode=[1, 2, 3]).tolist() == [0, 1, 0]
    assert cohort.act(table.to_dict("list"), episode=[4, 5, 6]).tolist() == [0, 1, 0]
    with pytest.raises(csrl.InputError, match="has no 'age'"):
        cohort.act(table.drop(columns="age"), episode=table.index)
    with pytest.raises(csrl.InputError, match="no entry for the episode 'dee'"):
        cohort.act(table, episode=["ann", "bob", "dee"])
    with pytest.raises(csrl.InputError, match="allows no action"):
        cohort.act(OLD_AND_LIGHT, episode=7, mask=pd.Series({"high": True, "low": False}))

    cohort.observe(None, pd.Series({"cy": 3, "ann": 1, "bob": 2}), True, episode=table.index)
    for name, reward in (("ann", 1), ("bob", 2), ("cy", 3)):
        cohort.observe(None, reward, True, episode=name)  # another outcome would be refused
    assert not {"ann", "bob", "cy"} & set(cohort.open_episodes)


def test_names_are_refused_where_there_are_none_to_match():
    cohort = csrl.Cohort(np.zeros(2), 2, BY_AGE, learner=LEARNER)
    for obs, episode in ((pd.Series(OLD_AND_LIGHT), 0), (pd.DataFrame([OLD_AND_LIGHT]), [0])):
        with pytest.raises(csrl.InputError, match="has names, and none are known"):
            cohort.act(obs, episode=episode)


def test_a_dict_space_is_matched_by_its_keys():
    space = gymnasium.spaces.Dict([(name, gymnasium.spaces.Box(0, 200, ())) for name in COLUMNS[::-1]])
    rules = csrl.restrictions(hard=lambda obs: jnp.array([obs["age"] >= 80, obs["age"] < 80]))
    cohort, rows = csrl.Cohort(space, 2, rules, learner=LEARNER), [OLD_AND_LIGHT, {"age": 40, "weight": 95}]
    assert [cohort.act(pd.Series(row), episode=i) for i, row in enumerate(rows)] == [0, 1]
    assert cohort.act(pd.DataFrame(rows), episode=["a", "b"]).tolist() == [0, 1]
