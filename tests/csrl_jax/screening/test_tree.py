import importlib.resources
import itertools
import re
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import csrl_jax as csrl
from csrl_jax.base.columns import Columns
from csrl_jax.screening import search

DOSES = ["placebo", "low <b>", "high"]


def trial(size=3000):
    """The high dose helps up to the age of 60, and after it the low dose helps in the south."""
    rng = np.random.default_rng(0)
    age, weight = rng.integers(20, 90, size), rng.normal(75, 12, size)
    site, dose = rng.choice(["north", "south", "east"], size), rng.integers(3, size=size)
    best = np.where(age <= 60, 2, 1 * (site == "south"))
    columns = {"Age": age, "weight": np.where(rng.random(size) < 0.2, np.nan, weight), "site": site}
    return pd.DataFrame(columns | {"action": np.take(DOSES, dose), "reward": rng.normal(dose == best, 0.3)})


@pytest.fixture(scope="module")
def found():
    log = csrl.read_log(trial(), DOSES)
    named = csrl.by_name(log.columns, DOSES)
    return csrl.screen(log, csrl.restrictions(mild=named(lambda obs: {"high": obs["site"] != "north"})))


def test_it_reads_in_the_logs_own_words_and_its_gain_is_right(found):
    tree = found.tree()
    assert set(tree.sentences()) == {
        "If Age is at most 60, choose high.",
        "If Age is above 60 and site is south, choose low <b>.",
        "If Age is above 60, and site is east or north, choose placebo.",
    }
    assert tree.gain == pytest.approx(2 / 3, abs=0.06) and tree.low < tree.gain < tree.high < tree.low + 0.12
    assert tree.verdict == "better"
    assert str(tree).endswith("on 1,200 episodes that did not choose it.")
    assert found.tree(depth=0).sentences() == ["Always choose high."]
    assert sum(tree.shares) == pytest.approx(1) and max(tree.shares) == pytest.approx(41 / 70, abs=0.02)


@pytest.mark.parametrize(
    ("arguments", "message"), [({"depth": 5}, "at most 4"), ({"restriction": "mil"}, "mild")]
)
def test_bad_arguments(found, arguments, message):
    with pytest.raises(csrl.InputError, match=message):
        found.tree(**arguments)


def test_it_names_no_action_that_it_never_takes(found, tmp_path):
    named = csrl.by_name(found.log.columns, DOSES)
    rules = csrl.restrictions(
        never=named(lambda obs: {"high": False}), hard=named(lambda obs: {"high": obs["Age"] >= 40})
    )
    screened = csrl.screen(found.log, rules)
    assert not any("choose high" in sentence for sentence in screened.tree("never").sentences())
    assert max(screened.tree(depth=1).overruled) == pytest.approx(20 / 41, abs=0.04)


def test_the_report_draws_it(found, tmp_path):
    found.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert sorted(re.findall('"leaf"><b>(.*?)</b>', page)) == ["high", "low &lt;b&gt;", "placebo"]
    assert '"test">Age is at most 60<' in page


@pytest.mark.slow
def test_it_keeps_to_its_rule_and_saves(found, tmp_path):
    found.tree("mild", depth=1).save(tmp_path / "tree.npz")
    policy = csrl.load_policy(tmp_path / "tree.npz")
    young = {"site": "east", "weight": None, "Age": 30}
    assert policy.actions[policy(young)] == "high" and policy(young | {"site": "north"}) != 2


@pytest.mark.slow
def test_a_hard_mask_that_reads_a_missing_value_fails_safe(found):
    heavy = csrl.by_name(found.log.columns, DOSES)(lambda obs: {"high": ~(obs["weight"] < 55)})
    screened = csrl.screen(found.log, csrl.restrictions(hard=heavy))
    people = [{"Age": 30, "site": "east", "weight": weight} for weight in (80, 50, None)]
    for policy in (screened.tree(), screened.policy()):
        assert [policy(person) == 2 for person in people] == [True, False, False]


@pytest.mark.slow
def test_it_is_a_rule(found):
    rules = csrl.restrictions(tree=found.tree())
    summary = csrl.screen(found.log, rules).summary()
    assert summary.loc["tree", ["binds", "obeyed", "gain"]].tolist() == pytest.approx(
        [1, 1 / 3, 2 / 3], abs=0.04
    )
    cohort = csrl.Cohort(np.zeros(3), DOSES, rules.only("tree"), columns=found.log.columns)
    people = trial(40).drop(columns=["action", "reward"])
    best = np.where(people.Age <= 60, 2, 1 * (people.site == "south"))
    np.testing.assert_array_equal(cohort.act(people, episode=range(40)), best)


@pytest.mark.slow
def test_a_tree_is_a_rule_for_a_sweep():
    """Action 0 pays in state 0, and action 1 in the others."""
    from envs_jax import tabular

    state, action = np.random.default_rng(0).integers(3, size=(2, 600)) % [[3], [2]]
    frame = pd.DataFrame(dict(state=state, action=action, reward=1.0 * (action == (state > 0))))
    tree = csrl.screen(csrl.read_log(frame, 2, states=3)).tree()
    env, params = tabular.make(np.full((3, 2, 3), 1 / 3), [[1, 0], [0, 1], [0, 1]], horizon=4)
    rules = csrl.restrictions(tree=tree).only("tree")
    result = csrl.sweep(
        env, rules, env_params=params, learner=csrl.UCRL(3, horizon=4), episodes=5, seeds=1, progress=False
    )
    assert (result.data["episode_return"] == 4).all()


@pytest.mark.slow
def test_the_policy_in_jax_is_lightgbms(found):
    obs = found.log.obs[:500]
    in_jax = np.asarray(jax.jit(jax.vmap(found.actions))(jnp.asarray(obs)))[:, 0]
    np.testing.assert_array_equal(in_jax, found._rankings[0](obs).argmax(1))


@pytest.mark.slow
@pytest.mark.parametrize("people", [5, 600])
def test_a_saved_policy_holds_no_ones_row(people, tmp_path):
    """A column's median, or a threshold, may be someone's value. No two of one person's may be there."""
    rng = np.random.default_rng(0)
    obs, action = rng.normal(50, 10, (people, 4)).astype(np.float32), np.arange(people) % 2
    frame = pd.DataFrame(obs, columns=list("abcd")).assign(action=action, reward=action * (obs[:, 0] - 50))
    csrl.screen(csrl.read_log(frame, 2)).policy("U").save(tmp_path / "policy.npz")
    with np.load(tmp_path / "policy.npz") as stored:
        held = b"".join(stored[name].tobytes() for name in stored)
    assert max(sum(value.tobytes() in held for value in row) for row in obs) < 2


def test_a_real_trial_agrees_with_its_difference_of_means():
    path = importlib.resources.files("causaldata") / "thornton_hiv" / "thornton_hiv.dta"
    plain = pd.read_stata(path).dropna(subset=["any", "got"])
    gain = plain.got[plain["any"] == 1].mean() - plain.got.mean()
    screened = csrl.screen(
        csrl.read_log(path, action="any", reward="got", leave_out=["tinc"], drop_missing=True)
    )
    assert screened.summary().gain["U"] == pytest.approx(gain, abs=0.005)
    tree = screened.tree()
    assert tree.sentences() == ["Always choose any = 1."] and 0 < tree.low < gain < tree.high


@pytest.mark.parametrize("seed", range(4))
def test_the_search_finds_what_brute_force_finds(seed):
    rng = np.random.default_rng(seed)
    obs = rng.integers(4, size=(3000, 3)).astype(np.float32)
    scores = rng.normal(size=(4, 4, 4, 3))[tuple(obs.astype(int).T)]
    splits = [obs[:, j] <= threshold for j, threshold in itertools.product(range(3), range(4))]

    def best(rows, depth):
        if not depth:
            return scores[rows].sum(0).max()
        return max(best(rows & split, depth - 1) + best(rows & ~split, depth - 1) for split in splits)

    tree = search.best_tree(obs, scores, Columns("abc"), 2, states=False)
    most = best(np.ones(3000, bool), 2)
    # A split whose gain could be luck is pruned, so the tree may fall short by that much.
    assert 0.95 * most <= scores[np.arange(3000), search.decide(tree, obs)].sum() <= most + 1e-6


def test_noise_is_seldom_split():
    rng, columns = np.random.default_rng(0), Columns("abcde")
    noise = [(rng.normal(size=(1000, 5)).astype(np.float32), rng.normal(size=(1000, 2))) for _ in range(20)]
    trees = [search.best_tree(obs, scores, columns, 2, states=False) for obs, scores in noise]
    assert np.mean([isinstance(tree, search.Node) for tree in trees]) <= 0.3


def test_many_words_are_grouped_only_where_they_matter():
    rng, columns = np.random.default_rng(0), Columns(["x", "site"], {"site": tuple(map(str, range(60)))})
    obs = np.stack([rng.normal(size=3000), rng.integers(60, size=3000)], 1).astype(np.float32)
    for helped, column in ((obs[:, 0] > 0, 0), (obs[:, 1] % 2 == 0, 1)):
        scores = rng.normal(size=(3000, 2)) + np.outer(helped - 0.5, [0, 0.3 + 0.5 * column])
        tree = search.best_tree(obs, scores, columns, 1, states=False)
        assert tree.split.column == column and np.mean(search.decide(tree, obs) == helped) > 0.85


def test_many_states_and_actions_take_little_memory():
    rng = np.random.default_rng(0)
    states = rng.integers(128, size=5000)
    scores = rng.normal(size=(128, 25))[states]
    tracemalloc.start()
    search.best_tree(states[:, None], scores, Columns(["state"]), 2, states=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6
