"""Updates on a calendar, and the page that hands a study over."""

import shutil

import jax
import numpy as np
import pandas as pd
import pytest

import csrl_jax as csrl
from csrl_jax.screening.rows import arrange
from csrl_jax.screening.tree import grow
from scripts.study_checks import worlds

pytestmark = pytest.mark.slow
LEARNER = csrl.AutoDQN(gamma=0.5, hidden=(4,), replay_size=2000)
PROBES = np.random.default_rng(0).normal(size=(200, 4)) * [0, 1, 1, 1]


def cohort(journal, **changes):
    given = {"learner": LEARNER, "budget": csrl.Budget(4, manual=True), "probability_range": (0.1, 0.8)}
    return csrl.Cohort(
        np.zeros(4),
        worlds.ACTIONS,
        worlds.rules(),
        columns=worlds.COLUMNS,
        journal=journal,
        name="<Walks>",
        **given | changes,
    )


def choices(policy):
    return jax.vmap(policy.decide)(PROBES)[0].tolist()


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Twelve days, with deployments on days 0, 4 and 8."""
    journal = tmp_path_factory.mktemp("study") / "journal"
    with cohort(journal) as live:
        worlds.serve(live, worlds.WORLDS["fatigue"], 0, 150, days=12, every=4)
        live.report(journal.parent / "page.html", outcome="steps")
        live.deployed(3, "U").save(journal.parent / "third.npz")
        return journal, live.history()


def test_the_policy_changes_only_at_a_deployment(study):
    journal, history = study
    log = csrl.read_log(journal)
    assert (log.logger == log.step // 4).all() and history["decisions"].tolist() == [0, 600, 1200]
    assert set(log.probability[log.step < 4].round(3)) == {0.2, 0.5, 0.8}  # untrained, or bent by the rule
    sent = np.where(log.action == 1, log.probability, 1 - log.probability)
    assert ((sent[log.step >= 4] > 0.25) & (sent[log.step >= 4] < 0.75)).mean() < 0.3
    assert (pd.Timestamp.now("UTC") - history["time"]).max() < pd.Timedelta(hours=1)


def test_without_its_checkpoint_it_goes_on_by_the_stored_policies_and_can_export_them(study, tmp_path):
    journal, history = study
    with cohort(shutil.copy(journal, tmp_path)) as live:
        pd.testing.assert_frame_equal(live.history(), history)
        third = choices(csrl.load_policy(journal.parent / "third.npz"))
        assert choices(live.policy("U", deployed=True)) == third != choices(live.deployed(1, "U"))
        assert [live.deploy(), live.deploy(), live.deployments] == [4, 4, 4]
        live.act(PROBES[0], episode="late")
        with pytest.raises(csrl.InputError, match="All 4 deployments"):
            live.deploy()
        with pytest.raises(csrl.InputError, match="deployments 1 to 4, and none of number 5"):
            live.deployed(5)
    with pytest.raises(csrl.InputError, match="probability_range"):
        cohort(tmp_path / "journal", probability_range=None)


def test_the_page_speaks_in_the_studys_own_words(study):
    page = (study[0].parent / "page.html").read_text()
    for words in (
        "&lt;Walks&gt;",
        "Send a message exactly when",
        "Never send a message",
        "Deployment 3, on 2",
        "If mood is",
        "0.1 to 0.8",
        "Nothing had been learned yet",
        "where mood is",
        "same action in <b>",
    ):
        assert words in page
    assert "<Walks>" not in page and "nan" not in page.lower()


def test_a_tree_of_a_policy_that_has_fitted_the_noise_is_seldom_called_better():
    verdicts = []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        x, action, reward = rng.normal(size=(400, 8)), rng.integers(2, size=400), rng.normal(size=400)
        log = csrl.read_log(
            pd.DataFrame(x).add_prefix("x").assign(action=action, reward=reward, probability=0.5)
        )
        luck = (2 * action - 1) * reward @ np.sign(x)
        fitted = 1 * (x[:, np.abs(luck).argmax()] * luck[np.abs(luck).argmax()] > 0)
        everywhere = np.ones((400, 2), bool)
        tree = grow(arrange(log, rng), csrl.restrictions(), everywhere, ~everywhere[:, 0], 2, seed, fitted)
        assert tree.agreement > 0.95
        verdicts.append(tree.verdict)
    assert verdicts.count("better") <= 2 and "too little data" not in verdicts


def test_deploy_and_report_say_what_they_need(tmp_path):
    live = cohort(None, budget=None)
    with pytest.raises(csrl.InputError, match=r"Budget\(manual=True\)"):
        live.deploy()
    with pytest.raises(csrl.InputError, match="made from the journal"):
        live.report(tmp_path / "page.html")
