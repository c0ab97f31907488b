import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import csrl_jax as csrl
from csrl_jax import exact
from csrl_jax.cli.app import app
from envs_jax import tabular
from scripts.screening_studies import cases, problems

LABELS = ["rest", "<b>walk</b>", "run"]
named = csrl.by_name(["state"], LABELS)


@named
def gentle(obs):
    """No running <script>alert(1)</script> in state 0.

    This paragraph is left out.
    """
    return {"run": obs["State"] > 0}


def choices(size=3000):
    """One decision: action a pays a, and practice takes the three with probabilities 0.3, 0.5 and 0.2."""
    rng = np.random.default_rng(0)
    action = rng.choice(3, size, p=[0.3, 0.5, 0.2])
    columns = {"episode": np.arange(size), "step": 0, "state": 2 * rng.integers(2, size=size)}
    return pd.DataFrame(columns | {"action": np.take(LABELS, action), "reward": rng.normal(action, 0.1)})


@pytest.fixture(scope="module")
def found():
    return csrl.screen(csrl.read_log(choices(), LABELS), csrl.restrictions(gentle=gentle))


@pytest.mark.slow
def test_one_decision_worked_by_hand(found):
    summary = found.summary()
    assert found.practice == pytest.approx(choices().reward.mean())
    np.testing.assert_allclose(found.values, [2, 1.5], atol=0.03)
    np.testing.assert_allclose(
        summary[["binds", "obeyed", "gain"]], [[0, 1, 1.1], [0.5, 0.9, 0.6]], atol=0.04
    )
    np.testing.assert_allclose(found.errors, [0.1 / 600**0.5, (0.25 + 0.035) ** 0.5 / 3000**0.5], rtol=0.15)
    assert list(summary.verdict) == ["better", "better"] and found.recommended == "U"


@pytest.mark.slow
def test_actions_and_the_saved_policy(found, tmp_path):
    states = jnp.array([0, 2, 1, 99])  # the last two are unseen, and get the most usual action
    assert jax.jit(jax.vmap(found.actions))(states).tolist() == [[2, 1], [2, 2], [1, 1], [1, 1]]
    found.policy("gentle").save(tmp_path / "policy.npz")
    policy = csrl.load_policy(tmp_path / "policy.npz")
    assert [policy(0), policy(2), policy(2, mask=[1, 0, 0])] == [1, 2, 0]


@pytest.mark.slow
def test_the_hard_mask_holds_even_for_a_rule_that_allows_nothing_else():
    rules = csrl.restrictions(only_run=lambda _: jnp.arange(3) == 2, hard=lambda _: jnp.arange(3) < 2)
    screened = csrl.screen(csrl.read_log(choices(), LABELS), rules)
    assert screened.actions(0).tolist() == [1, 1]
    np.testing.assert_allclose(screened.values, 1, atol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("problem", [problems.ward(), problems.Dosing()], ids=["states", "measurements"])
def test_the_reward_scale_and_the_row_order_change_nothing(problem):
    frame = problem.frame(300, np.random.default_rng(0))
    scaled = frame.assign(reward=frame.reward * 2.0**-40).iloc[::-1]
    first, second = (csrl.screen(csrl.read_log(each, 3)) for each in (frame, scaled))
    assert np.isfinite(first.values).all()
    np.testing.assert_allclose(first.values, second.values * 2.0**40, rtol=1e-9)
    assert csrl.screen(first.log, seed=1).values != first.values


@pytest.mark.slow
def test_a_reward_at_the_time_limit_alone():
    """Three steps in one state. Only the last action pays, so a policy that always takes it gains a half."""
    action = np.random.default_rng(0).integers(2, size=3000)
    episode, step = np.divmod(np.arange(3000), 3)
    frame = pd.DataFrame(dict(episode=episode, step=step, s=0, action=action, reward=action * (step == 2)))
    assert csrl.screen(csrl.read_log(frame, 2)).values == pytest.approx([1], abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("states", [None, False])
def test_logged_probabilities_undo_hidden_confounding(states):
    """The sick are treated more often and do worse. Treating everyone would give 0.2 - 0.5."""
    rng = np.random.default_rng(0)
    sick = rng.random(4000) < 0.5
    treated = rng.random(4000) < np.where(sick, 0.8, 0.2)
    columns = dict(episode=np.arange(4000), step=0, s=0, action=1 * treated, reward=0.2 * treated - sick)
    frame = pd.DataFrame(columns).assign(probability=np.where(sick == treated, 0.8, 0.2))
    told, blind = (
        csrl.screen(csrl.read_log(frame, 2, probability=name, states=states)).summary().gain["U"]
        for name in ("probability", None)
    )
    assert told == pytest.approx(0.1, abs=0.03)
    assert blind == pytest.approx(0.2, abs=0.03)  # for treating no one, which in truth loses 0.1


@pytest.mark.slow
def test_an_outcome_that_never_varies_shows_no_gain():
    frame = problems.Dosing().frame(200, np.random.default_rng(0)).assign(reward=1)
    row = csrl.screen(csrl.read_log(frame, 3)).summary().loc["U"]
    assert row["verdict"] == "too little data"


@pytest.mark.slow
def test_a_rule_never_followed_among_measurements():
    frame = problems.Dosing().frame(600, np.random.default_rng(0))
    frame.loc[(frame.frailty > 0.7) & (frame.action == 2), "action"] = 1
    rules = csrl.restrictions(never=lambda obs: (jnp.arange(3) == 2) | (obs[1] <= 0.7))
    screened = csrl.screen(csrl.read_log(frame, 3, probability=None), rules)
    assert screened.summary().verdict["never"] == "too little data"
    assert np.isnan([screened.values[1], screened.errors[1]]).all() and screened.recommended != "never"
    assert screened.values[0] > screened.practice


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 19])
@pytest.mark.parametrize("states", [None, False])
def test_a_tiny_log_has_too_little_data_and_still_a_policy(size, states, tmp_path):
    screened = csrl.screen(csrl.read_log(choices(size).assign(action="run"), LABELS, states=states))
    assert list(screened.summary().verdict) == ["too little data"]
    assert screened.recommended is None and screened.policy("U")(screened.log.obs[0]) == 2
    assert screened.tree().verdict == "too little data" and "Always choose run." in str(screened.tree())
    screened.report(tmp_path / "report.html")
    assert "too little data to show" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_report_opens_with_its_conclusion_and_keeps_text_as_text(found, tmp_path):
    found.report(tmp_path / "report.html", outcome="<i>distance</i>")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    before, after = re.search(r"average &lt;i&gt;distance&lt;/i&gt; from (\S+) to (\S+)\.<", page).groups()
    assert (float(before), float(after)) == pytest.approx((found.practice, found.values[0]), abs=1e-3)
    assert page.index("estimated to raise") < page.index("No running &lt;script") < page.index("Diagnostics")
    assert not re.search("<script|<i>|<b>walk|left out", page)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (named(lambda obs: {"ran": True}), "Did you mean 'run'"),
        (named(lambda obs: {"run": obs["stat"] > 0}), "Did you mean 'state'"),
        (named(lambda obs: {"run": obs["state"]}), "true or false"),
        (named(lambda obs: [True] * 3), "must return a dict"),
        (gentle & csrl.by_name(["state"], LABELS[::-1])(lambda obs: {}), "must agree, in order"),
        (csrl.from_state(lambda state: state), "only observations"),
    ],
)
def test_a_bad_rule(found, rule, message):
    with pytest.raises(csrl.InputError, match=message):
        csrl.screen(found.log, csrl.restrictions(bad=rule))


def test_limits_are_checked_first(found, monkeypatch):
    with pytest.raises(csrl.InputError, match="read_log"):
        csrl.screen(choices())
    with pytest.raises(csrl.InputError, match="10,000 steps"):
        csrl.screen(dataclasses.replace(found.log, step=found.log.step + 10_000))
    monkeypatch.setattr("csrl_jax.base.resources.host_bytes", lambda: 100)
    with pytest.raises(csrl.InputError, match="is free"):
        csrl.screen(found.log)


@pytest.mark.slow
def test_a_named_rule_is_an_ordinary_one():
    _, params = tabular.make(np.ones((1, 3, 1)), [[0, 1, 2]], horizon=1)
    assert exact.optimal_values(params, csrl.restrictions(gentle=gentle)) == {"U": 2, "gentle": 1}
    assert "(2) No running" in (csrl.top_actions(jnp.asarray) | gentle).description


@pytest.mark.slow
def test_the_command(found, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    choices().to_csv("log.csv", sep=";", decimal=",")
    (tmp_path / "mine.py").write_text(
        "import csrl_jax as csrl, jax.numpy as jnp\n"
        "rules = csrl.restrictions(gentle=lambda state: (jnp.arange(3) < 2) | (state > 0))"
    )
    command = ["screen", "log.csv", "--rules", "mine.py:rules", "--actions", ", ".join(LABELS)]
    assert "Recommended: U" in CliRunner().invoke(app, [*command, "--csv", "out.csv"]).stdout
    np.testing.assert_allclose(pd.read_csv("out.csv").value, found.values)
    assert (tmp_path / "screening.html").exists()
    assert CliRunner().invoke(app, [*command, "--csv", "log.csv"]).exit_code == 2


@pytest.mark.slow
def test_practice_that_depends_on_two_columns_together_is_found():
    frame = cases.crossed().frame(2000, np.random.default_rng(0))
    screened = csrl.screen(csrl.read_log(frame, probability=None))
    corners = jnp.zeros((4, 10)).at[:, :2].set(jnp.array([[1, 1], [-1, -1], [1, -1], [-1, 1]]))
    chances = jax.jit(jax.vmap(screened.chances))(corners)[:, 1]
    np.testing.assert_allclose(chances, [0.8, 0.8, 0.2, 0.2], atol=0.1)


@pytest.mark.slow
def test_a_constant_in_the_rewards_changes_no_interval():
    frame = cases.Messages(days=5).frame(200, np.random.default_rng(0))
    plain, shifted = (
        csrl.screen(csrl.read_log(frame.assign(reward=frame.reward + shift), 2)).summary()
        for shift in (0, 5000)
    )
    np.testing.assert_allclose(shifted[["low", "high"]], plain[["low", "high"]], atol=0.02)
    assert shifted.value["U"] - plain.value["U"] == pytest.approx(25_000, abs=0.02)


@pytest.mark.slow
def test_practice_is_kept_unless_something_is_shown_to_beat_it(tmp_path):
    """Practice nearly always runs, which is best, and the hard mask forbids it."""
    frame = (
        choices()
        .pipe(lambda rows: pd.concat([rows[rows.action == "run"], rows[:200]]))
        .drop(columns="episode")
    )
    screened = csrl.screen(csrl.read_log(frame, LABELS), csrl.restrictions(hard=lambda _: jnp.arange(3) < 2))
    assert list(screened.summary().verdict) == ["worse"] and screened.recommended is None
    assert "keep current practice" in str(screened)
    with pytest.raises(csrl.InputError, match="No policy is shown to beat"):
        screened.policy()
    assert screened.policy("U")(0) == 1
    screened.report(tmp_path / "report.html")
    assert "Keep current practice" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_outcome_of_practice_makes_up_for_drop_out():
    """Each of four steps pays 1, and after a reward above that, half leave."""
    rng, (episode, step) = np.random.default_rng(0), np.divmod(np.arange(8000), 4)
    frame = pd.DataFrame(dict(episode=episode, step=step, state=0, action=rng.integers(2, size=8000)))
    frame["reward"] = rng.normal(1, 1, 8000)
    frame["truncated"] = (frame.reward > 1) & (rng.random(8000) < 0.5) & (step < 3)
    frame = frame[frame.truncated.groupby(episode).cumsum() == frame.truncated]
    assert csrl.screen(csrl.read_log(frame, 2)).practice == pytest.approx(4, abs=0.2)
