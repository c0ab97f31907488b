"""Policies that know their columns and actions."""

from collections import OrderedDict, namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from gymnax.environments import environment, spaces

import csrl_jax as csrl
from csrl_jax import InputError
from csrl_jax.base.columns import Columns
from csrl_jax.base.masks import masked_argmax
from csrl_jax.policy.greedy import Policy
from csrl_jax.rules.rule import Rule, View

DOSES, NONE = ("none", "low", "high"), -(2**31)
COLUMNS = Columns(["age", "weight", "sex"], {"sex": ["female", "male"]}, ["sex", "weight"])
OLD = {"sex": "male", "weight": 60, "age": 90}
SMALL = csrl.DoubleDQN(hidden=(), replay_size=256)


def safe(obs):
    return {"high": (obs["age"] < 80) & (obs["sex"] != "female")}


class Highest:
    """Takes the highest dose that is allowed."""

    def at_step(self, state, step):
        return state

    def greedy(self, state, obs, allowed):
        return masked_argmax(jnp.arange(3.0), allowed)


def highest(rules=None, example=None, scale=None, **named):
    example = example or View(jax.ShapeDtypeStruct((3,), jnp.float32))
    return Policy(Highest(), (), rules or csrl.restrictions(), 3, scale, example, **named)


def both(policy, folder):
    policy.save(folder / "policy.npz")
    return policy, csrl.load_policy(folder / "policy.npz")


@pytest.fixture(scope="module")
def policies(tmp_path_factory):
    rules = csrl.restrictions(hard=csrl.by_name(["sex", "age"], DOSES)(safe))
    return both(highest(rules, columns=COLUMNS, labels=DOSES), tmp_path_factory.mktemp("names"))


@pytest.fixture(params=["live", "loaded", "live decide", "loaded decide"])
def act(request, policies):
    policy = policies["loaded" in request.param]
    return (lambda *a, **k: int(policy.decide(*a, **k)[0])) if "decide" in request.param else policy


@pytest.mark.parametrize(
    "form",
    [
        dict,
        OrderedDict,
        pd.Series,
        xr.Dataset,
        lambda row: namedtuple("Row", row)(**row),
        lambda row: pd.DataFrame([row]).to_records(index=False)[0],
        lambda row: {name.upper(): value for name, value in row.items()},
        lambda row: [row[name] for name in COLUMNS],
    ],
)
def test_an_observation_is_read_by_its_names(act, form):
    rows = OLD, OLD | {"age": 60, "weight": 90}, OLD | {"age": 60, "sex": "Female"}
    assert [act(form(row)) for row in rows] == [1, 2, 1]


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA])
def test_a_missing_value_forbids_only_what_depends_on_it(act, missing):
    assert [act(OLD | {"age": 60, name: missing}) for name in ("weight", "sex")] == [2, 1]


def test_a_mask_is_read_by_its_labels(act):
    mask = {"high": False, "low": False, "none": True}
    assert [act(OLD, mask=form(mask)) for form in (dict, pd.Series)] == [0, 0]
    with pytest.raises(InputError, match="has no 'none'"):
        act(OLD, mask={"high": False, "low": True})


def test_what_does_not_fit_is_refused(policies):
    for policy in policies:
        assert (policy.columns, policy.actions) == (COLUMNS, DOSES)
        for call in (policy, policy.decide):
            with pytest.raises(InputError, match="has no 'weight'"):
                call({"age": 60, "sex": "male"})
            with pytest.raises(InputError, match="Did you mean 'male'"):
                call(OLD | {"sex": "mael"})
        for change, message in [
            ({"age": None}, "'age' is missing"),
            ({"sex": 2}, "not the index"),
            ({"weight": np.inf}, "not finite"),
        ]:
            with pytest.raises(InputError, match=message):
                policy(OLD | change)
            assert [x.item() for x in policy.decide(OLD | change)] == [NONE, False]


def test_decide_matches_names_under_jit_and_vmap(policies):
    rows = OrderedDict(sex=np.array([1, 1, 1, 5]), weight=np.float32([60, 90, np.nan, 1]))
    rows["age"] = np.array([90, 60, 60, 60])
    masks = OrderedDict(high=np.array([1, 1, 0, 1]), none=np.ones(4), low=np.ones(4, bool))
    for policy in policies:
        actions, ok = jax.jit(jax.vmap(lambda obs, mask, p=policy: p.decide(obs, mask=mask)))(rows, masks)
        assert actions.tolist() == [1, 2, 1, NONE] and ok.tolist() == [True, True, True, False]


def test_a_policy_that_knows_no_names_refuses_them(tmp_path):
    row = {"b": 1.0, "a": 2.0, "c": 3.0}
    for policy in both(highest(), tmp_path):
        assert policy.columns is None and policy.actions == (0, 1, 2)
        for call in (policy, policy.decide):
            for named in (row, pd.Series(row), namedtuple("Row", row)(**row)):
                with pytest.raises(InputError, match="order cannot be checked"):
                    call(named)
            with pytest.raises(InputError, match="`mask` has no 0"):
                call([1, 2, 3], mask=pd.Series(True, DOSES))
        assert policy(pd.Series([1, 2, 3]), mask={2: False, 1: True, 0: True}) == 1


def test_a_numbered_state_has_its_name(tmp_path):
    rules = csrl.restrictions(hard=lambda state: jnp.arange(3) <= state)
    example = View(jax.ShapeDtypeStruct((), jnp.int32))
    for policy in both(highest(rules, example, columns=Columns(["state"])), tmp_path):
        assert [policy(1), policy({"state": 0}), policy(pd.Series({"id": 7, "State": 1}))] == [1, 0, 1]
        assert jax.jit(policy.decide)({"state": 1.5})[0] == NONE
        with pytest.raises(InputError, match="has no 'state'"):
            policy({"stage": 1})


def test_a_state_outside_a_planners_table_is_refused():
    agent = csrl.Agent(spaces.Discrete(3), 2, learner=csrl.UCRL(num_states=3))
    agent.act(0)
    policy = agent.policy()
    assert [bool(policy.decide(state)[1]) for state in (-1, 2, 3)] == [False, True, False]


def test_only_what_the_scaling_fills_in_may_be_missing():
    named = csrl.by_name(COLUMNS, DOSES)
    rules = csrl.restrictions(hard=named(safe))
    assert highest(rules).columns.optional == set()
    filled = highest(rules, scale=lambda obs: obs.at[1].set(jnp.nan_to_num(obs[1])))
    assert filled.columns.optional == {"weight"} and filled(OLD | {"weight": None}) == 1


class Clinic(environment.Environment):
    """One decision, whose observation is a dict in which `weight` comes first."""

    default_params = environment.EnvParams(1)

    def action_space(self, params):
        return spaces.Discrete(3)

    def reset_env(self, key, params):
        return OrderedDict(weight=60.0, sex=1, age=90.0), environment.EnvState(0)

    def step_env(self, key, state, action, params):
        return self.reset_env(key, params)[0], environment.EnvState(1), action * 1.0, True, {}


@pytest.mark.slow
def test_a_sweep_on_dicts_obeys_names_and_hands_them_to_its_policy(tmp_path):
    rules = csrl.restrictions(hard=csrl.by_name(COLUMNS, DOSES)(safe))
    result = csrl.sweep(Clinic(), rules, learner=SMALL, episodes=20, seeds=1)
    assert result.data["episode_return"].max() == 1
    for policy in both(result.policy(), tmp_path):
        assert (policy.columns, policy.actions) == (("age", "weight", "sex"), DOSES)
        assert policy(pd.Series(OLD | {"age": 60}), mask=[0, 0, 1]) == 2
        with pytest.raises(InputError, match="allows no action"):
            policy(OLD, mask=[0, 0, 1])


def test_state_and_info_with_names_are_not_read_by_position(tmp_path):
    rules = csrl.restrictions(
        hard=csrl.from_info(lambda info: info["legal"])
        & csrl.from_state(lambda s: jnp.arange(3) != s["out"]),
        named=csrl.by_name(["x"], DOSES)(lambda obs: {}),
    )
    agent = csrl.Agent([0.0], 3, rules, example_state=pd.Series({"day": 0, "out": 0}), learner=SMALL)
    seen = {
        "state": pd.Series({"out": 1, "day": 0}),
        "info": {"legal": pd.Series([0, 1, 1], DOSES[::-1]) == 1},
    }
    assert agent.act([0.0], **seen) == 0
    agent.observe([0.0], 0.0, **seen)
    assert [policy([0.0], **seen) for policy in both(agent.policy(), tmp_path)] == [0, 0]


def test_a_policy_can_be_a_rule_for_other_columns(policies):
    def mask(view):
        return jnp.arange(3) == policies[0].decide(view.obs)[0]

    rules = csrl.restrictions(hard=Rule(mask, layouts=frozenset({(COLUMNS, DOSES)})))
    other = highest(rules, columns=Columns(["sex", "age", "weight"], {"sex": ["male", "female"]}, ["weight"]))
    assert [other(row) for row in (["male", 60, 90], ["female", 60, 90], ["male", 90, 60])] == [2, 1, 1]
