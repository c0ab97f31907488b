"""Rules that name columns, words and actions."""

from collections import OrderedDict, namedtuple
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import csrl_jax as csrl
from csrl_jax import InputError
from csrl_jax.base.columns import Columns
from csrl_jax.rules.rule import Rule, View

T, F, NAN = True, False, np.nan
DOSES, SITES = ["low", "high"], ["north", "south", "west"]
named = csrl.by_name(["age", "site"], DOSES, categories={"site": SITES})
bare = csrl.by_name(["age", "site"], DOSES)
young = bare(lambda obs: {"high": obs["age"] < 80})
ROW = {"site": 0, "AGE": 90}


def masks(rules, *rows):
    """The last rule's mask and the hard one, at each row."""
    written, hard = jax.jit(jax.vmap(lambda obs: rules.written(View(obs), 2)))(np.float32(rows))
    return written[:, -1].tolist(), hard.tolist()


@pytest.mark.parametrize(
    "obs",
    [
        ROW,
        OrderedDict(ROW),
        pd.Series(ROW),
        namedtuple("Row", ROW)(**ROW),
        pd.DataFrame([ROW]).to_records(index=False)[0],
        xr.DataArray([0, 90], {"column": list(ROW)}),
        [90, 0],
    ],
)
def test_a_rule_called_directly_matches_names(obs):
    assert young(obs).tolist() == [T, F]


def test_a_missing_name_is_refused():
    with pytest.raises(InputError, match="has no 'age'"):
        young(pd.Series({"site": 0, "years": 90}))


def test_whole_numbers_stay_whole():
    rule = csrl.by_name(["state"], 2)(lambda obs: {1: jnp.array([T, F])[obs["state"]]})
    assert [rule(obs).tolist() for obs in (0, {"state": 1}, jnp.int32(1))] == [[T, T], [T, F], [T, F]]


@pytest.mark.parametrize(
    ("test", "wanted"),
    [
        (lambda obs: obs["site"] == "South", [F, T, F, F]),
        (lambda obs: obs["site"] != "south", [T, F, T, T]),
        (lambda obs: obs["site"].isin(["west", "north"]), [T, F, T, F]),
        (lambda obs: obs.missing("site"), [F, F, F, T]),
        (lambda obs: obs["site"] == obs["site"], [T, T, T, F]),
    ],
)
def test_words_are_compared_as_words(test, wanted):
    rule = named(lambda obs: {"high": test(obs)})
    assert [bool(rule({"site": site, "age": 1})[1]) for site in (*SITES, None)] == wanted
    assert [
        mask[1] for mask in masks(csrl.restrictions(r=rule), *([1, x] for x in (0, 1, 2, NAN)))[0]
    ] == wanted


@pytest.mark.parametrize(
    ("test", "message"),
    [
        (lambda obs: obs["site"] == "suoth", "Did you mean 'south'"),
        (lambda obs: obs["site"].isin(["north", "wset"]), "Did you mean 'west'"),
        (lambda obs: obs["site"] < "south", "no order and no arithmetic"),
        (lambda obs: obs["age"] * obs["site"] > 1, "no order and no arithmetic"),
        (lambda obs: obs["site"] == 1, "no order and no arithmetic"),
        (lambda obs: jnp.isnan(obs["site"]), r"obs.missing\('site'\)"),
        (
            lambda obs: (jnp.abs(obs["age"] - 1) > 1) | (obs["age"] != "old"),
            "'age' is not known to hold words",
        ),
        (lambda obs: jnp.isnan(obs["age"]) | (obs["age"] == "old"), "'age' is not known to hold words"),
        (lambda obs: obs["age"].isin(["old"]), "'age' is not known to hold words"),
        (lambda obs: obs.get("aeg", 0) < 80, "Did you mean 'age'"),
    ],
)
def test_a_comparison_that_means_nothing_is_refused(test, message):
    with pytest.raises(InputError, match=message):
        masks(csrl.restrictions(r=named(lambda obs: {"high": test(obs)})), [1, 1])


def test_words_that_were_never_declared_are_refused_whatever_came_before():
    rule = bare(lambda obs: {"high": jax.lax.lt(obs["age"], 80.0) & (obs["site"] != "north")})
    with pytest.raises(InputError, match=r"categories=\{'site'"):
        rule([30.0, 0.0])


def test_a_rule_follows_the_columns_and_words_that_it_is_bound_to():
    def southern_and_young(obs):
        return {"high": (obs["site"] == "south") & (obs["age"] < 80)}

    columns = Columns(["Site", "weight", "age"], {"Site": ["south", "east"]})
    rows = [0, 99, 30], [1, 99, 30], [0, 30, 99]
    plain = named(southern_and_young)
    for rule in (plain, bare(southern_and_young) & young, lambda obs: plain(obs)):
        rules = csrl.restrictions(r=rule, hard=named(lambda obs: {"low": obs["site"] != "west"}))
        assert masks(rules.bound(columns, DOSES), *rows) == ([[T, T], [T, F], [T, F]], [[T, T]] * 3)


@pytest.mark.parametrize(
    ("columns", "labels", "message"),
    [
        (["age", "place"], DOSES, "Rule 'r': It names the column 'site'"),
        (Columns(["age", "site"]), DOSES, "that column holds numbers"),
        (["age", "site"], DOSES[::-1], "must agree, in order"),
    ],
)
def test_columns_or_actions_that_do_not_fit_are_refused(columns, labels, message):
    with pytest.raises(InputError, match=message):
        csrl.restrictions(r=named(lambda obs: {})).bound(columns, labels)


def test_a_rule_is_not_read_by_position_behind_a_copy():
    rules = csrl.restrictions(r=lambda obs: young(obs + 0)).bound(["site", "age"])
    with pytest.raises(InputError, match="called on a copy"):
        masks(rules, [0, 90])


def test_rules_that_disagree_need_an_observation_with_names():
    other = csrl.by_name(["site", "age"], DOSES)(lambda obs: {"low": obs["age"] < 50})
    assert (young & other)(ROW).tolist() == [F, F]
    for ask in (young & other, lambda obs: masks(csrl.restrictions(a=young, hard=other), obs)):
        with pytest.raises(InputError, match="different orders"):
            ask([90, 0])
    backwards = csrl.by_name(["age", "site"], DOSES, categories={"site": SITES[::-1]})(lambda obs: {})
    with pytest.raises(InputError, match="number the words of 'site' differently"):
        (named(lambda obs: {}) & backwards)([90, 0])


def test_what_a_rule_returns_is_matched_to_the_labels():
    backwards = pd.Series({"high": F, "low": T})
    graph = pd.DataFrame({"low": [T, F], "high": [F, F]}, index=["high", "low"])
    for rule in (
        bare(lambda obs: backwards),
        lambda obs: backwards,
        lambda obs: {"high": obs[0] < 0, "low": T},
        csrl.top_actions(lambda obs: {"high": 0.0, "low": obs[0]}),
        csrl.prerequisites(graph, lambda obs: jnp.zeros(2, bool)),
    ):
        assert masks(csrl.restrictions(first=young, r=rule), [1, 0])[0] == [[T, F]]
    with pytest.raises(InputError, match="labels are not known"):
        masks(csrl.restrictions(r=lambda obs: backwards), [1, 0])
    with pytest.raises(InputError, match="has no 'low'"):
        masks(csrl.restrictions(first=young, r=lambda obs: {"high": T}), [1, 0])


@pytest.mark.parametrize(
    ("test", "allowed"),
    [
        (lambda obs: obs["site"] == "north", F),
        (lambda obs: obs["site"] != "north", F),
        (lambda obs: ~(obs["site"] == "north"), F),
        (lambda obs: ~obs["site"].isin(["north", "west"]), F),
        (lambda obs: obs["site"] != obs["site"], F),
        (lambda obs: (obs["site"] != "north") | (obs["age"] < 80), T),
        (lambda obs: (obs["site"] != "north") | obs.missing("site"), T),
    ],
)
def test_a_missing_value_forbids_only_what_it_would_decide(test, allowed):
    rules = csrl.restrictions(hard=bare(lambda obs: {"high": test(obs)}))
    rules = rules.bound(Columns(["age", "site"], {"site": SITES}, ["site"]))
    assert masks(rules, [30, NAN])[1] == [[T, allowed]]


def test_a_nan_that_was_not_declared_and_a_number_that_is_no_word_are_faults():
    def safe(obs):
        return {"high": ~(obs["age"] > 80) & (obs["site"] != "west")}

    rules = csrl.restrictions(hard=named(safe)).bound(Columns(["age", "site"], {"site": SITES}, ["site"]))
    assert masks(rules, [NAN, 0], [30, 7], [NAN, NAN])[1] == [[F, F], [F, F], [T, F]]


def test_anything_with_a_rule_is_a_rule():
    tree = SimpleNamespace(rule=young)
    rules = csrl.restrictions(tree=tree, both=young & tree)
    assert masks(rules, [90, 0])[0] == [[T, F]] and rules.columns == ("age", "site")


def test_a_rule_that_reads_by_position_is_shown_its_own_layout():
    def mask(view):
        return jnp.array([view.obs[0] < 80, view.obs[1] == 2])

    tree = SimpleNamespace(rule=Rule(mask, layouts=named(lambda obs: {}).layouts))
    rules = csrl.restrictions(tree=tree)
    assert masks(rules, [90, 2], [30, 0])[0] == [[F, T], [T, F]]
    other = rules.bound(Columns(["site", "age"], {"site": ["west", "east", "north"]}))
    assert masks(other, [0, 90], [1, 30], [2, 30])[0] == [[F, T], [T, F], [T, F]]
