"""Files that earlier releases wrote open and go on, with the numbers that those gave themselves."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import csrl_jax as csrl
from csrl_jax.base import trees
from tests.stored import cases

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
ARCHIVES = sorted(HERE.glob("release-*.zip"))
FOLDERS = {
    (kind.name, case.name): case
    for archive in ARCHIVES
    for kind in zipfile.Path(archive).iterdir()
    for case in kind.iterdir()
}
SWEEPS, AGENTS = ([name for each, name in FOLDERS if each == kind] for kind in ("sweeps", "agents"))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    for archive in ARCHIVES:
        shutil.unpack_archive(archive, folder)
    return folder


def expected(kind, name):
    return json.loads((FOLDERS[kind, name] / "expected.json").read_text())


def assert_numbers(result, wanted, tolerance=0.0):
    for name, values in wanted.items():
        found, values = result.data[name].values, np.array(values)
        assert found.shape == values.shape, name
        if values.dtype.kind == "f":
            np.testing.assert_allclose(found, values, rtol=tolerance, atol=tolerance / 10, err_msg=name)
        else:
            assert found.tolist() == values.tolist(), name


@pytest.mark.parametrize("name", SWEEPS)
def test_results_open(name, root):
    result = csrl.load(root / "sweeps" / name / "sweep")
    assert_numbers(result, expected("sweeps", name)["stored"])
    assert set(result.config["episodes"].values()) == {cases.STORED}
    assert len(result.to_frame()) == result.data["episode_return"].size
    assert result.data.attrs["format_version"] == 1 and set(result.config["steps"].values()) == {None}
    step = result.data["step"]
    assert step.dtype == np.int64 and step.dims == result.data["length"].dims
    np.testing.assert_array_equal(np.diff(step, prepend=0), result.data["length"])


@pytest.mark.parametrize("name", SWEEPS)
def test_a_policy_acts_as_it_did(name, root):
    policy = csrl.load_policy(root / "sweeps" / name / "policy.npz")
    assert cases.decisions(policy, cases.SWEEPS[name][0]) == expected("sweeps", name)["stored_policy"]


@pytest.mark.parametrize("name", ["dqn-discrete", "auto"])
def test_a_sweep_whose_learner_has_changed_keeps_its_policy_and_goes_on(name, root, tmp_path):
    updates, numbered = [], cases.SWEEPS[name][0]
    out, wanted = (
        shutil.copytree(root / "sweeps" / name / "sweep", tmp_path / "sweep"),
        expected("sweeps", name),
    )
    assert cases.decisions(cases.sweep(name, cases.STORED, out).policy(), numbered) == wanted["stored_policy"]
    run = cases.sweep(name, cases.EXTENDED, out, updates.append)
    assert min(episode for update in updates for episode in update.episode) == cases.STORED + 1
    returns = run.data["episode_return"].values
    assert returns[..., : cases.STORED].tolist() == wanted["stored"]["episode_return"]
    assert returns.shape[-1] == cases.EXTENDED and np.isfinite(run.data["loss"][0, 0, -1, 0])


@pytest.mark.parametrize("name", [name for name in SWEEPS if name not in ("dqn-discrete", "auto")])
def test_a_sweep_goes_on_from_its_checkpoints(name, root, tmp_path):
    out, updates = shutil.copytree(root / "sweeps" / name / "sweep", tmp_path / "sweep"), []
    run, wanted = cases.sweep(name, cases.EXTENDED, out, updates.append), expected("sweeps", name)
    played = {int(episode) for update in updates for episode in update.episode}
    assert played == set(range(cases.STORED + 1, cases.EXTENDED + 1))
    assert_numbers(run, wanted["extended"], 1e-3)
    assert_numbers(csrl.load(out), wanted["extended"], 1e-3)
    assert cases.decisions(run.policy(), cases.SWEEPS[name][0]) == wanted["extended_policy"]


def assert_keeps_its_network(state, path):
    """Each old row also keeps who allowed its action: `stay` allows only the first."""
    now, rows = trees.to_arrays(state), np.asarray(state.store.ring.rows)
    with np.load(path) as stored:
        names = {name[name.index(".learners") :]: name for name in stored if ".learners.states" in name}
        assert len(names) > 20 and all(np.array_equal(stored[old], now[new]) for new, old in names.items())
    action, masks = rows[:48, 4], rows[:48, 8:11]
    assert ((masks >> action[:, None]) & 1 == np.stack([action < 3, action > 0, action == 0], 1)).all()
    assert state.learners.states.posterior.trust == 1


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_goes_on_where_it_was_saved(name, root):
    agent, wanted = cases.agent(name), expected("agents", name)
    if name == "default":
        with pytest.raises(csrl.InputError, match='add method="csrl"'):
            agent.load(root / "agents" / name / "agent.npz")
        agent = cases.agent(name, method="csrl")
    agent.load(root / "agents" / name / "agent.npz")
    assert agent.awaits_outcome == (cases.AGENTS[name][3] % 2 == 1)
    assert_numbers(agent.result(), wanted["stored"])
    history = wanted["stored_actions"]
    if name == "auto":
        assert_keeps_its_network(agent._live.state, root / "agents" / name / "agent.npz")
    cases.converse(name, agent, history, 2 * cases.HORIZON * cases.EXTENDED)
    if name == "auto":  # it now also fits its linear model, on the old rows too
        assert agent._live.state.learners.states.posterior.total > 48 and agent.episodes == cases.EXTENDED
        return
    assert history == wanted["extended_actions"]
    assert_numbers(agent.result(), wanted["extended"], 1e-3)


def assert_episodes(result, wanted, waves):
    """The release listed episodes as they finished, and each wave's first finishes a wave late."""
    finished = [
        n for wave in range(waves) for n in (*range(4 * wave + 1, 4 * wave + 4), 4 * wave - 4) if n >= 0
    ]
    rows = np.argsort(finished)[: 4 * (waves - 1)]
    for name in ("episode_return", "length", "chosen", "probability"):
        np.testing.assert_allclose(result.data[name][0, 0], np.array(wanted[name])[0, 0, rows], rtol=1e-3)


def assert_keeps_what_it_had_learned(cohort, path):
    state, home = cohort._live.state, "['learning']"
    now = trees.to_arrays({"learning": state._replace(store=None)})
    with np.load(path) as stored:
        weights = [name for name in stored if name.startswith((f"{home}.learners.states", f"{home}.copies"))]
        assert len(weights) > 20 and all(np.array_equal(stored[name], now[name]) for name in weights)
        assert np.array_equal(stored[f"{home}.bandit.selector.mean"], state.bandit.selector.mean)
        assert stored["['stepping'].store.total"] == state.store.ring.total


@pytest.mark.parametrize("checkpoint", [True, False])
@pytest.mark.parametrize("name", cases.COHORTS)
def test_a_cohort_goes_on_from_its_journal(name, checkpoint, root, tmp_path):
    path, wanted = (
        shutil.copytree(root / "cohorts" / name, tmp_path / name) / "journal.db",
        expected("cohorts", name),
    )
    if not checkpoint:
        Path(f"{path}.npz").unlink()
    before = csrl.read_log(path)
    assert (before.episodes, len(before), before.actions) == (12, 23, tuple(cases.LABELS))
    taken = np.reshape(wanted["stored_actions"], (3, 2, 4)).swapaxes(1, 2).ravel()
    assert before.action.tolist() == np.delete(taken, 17).tolist()

    with cases.cohort(name, path) as cohort:
        assert not any(file.stat().st_mode & 0o077 for file in path.parent.glob("journal.db*"))
        assert list(map(list, cohort.open_episodes.items())) == wanted["open"]
        assert_episodes(cohort.result(), wanted["stored"], 3)
        for field in ("obs", "next_obs", "action", "reward", "terminated", "censored", "probability"):
            np.testing.assert_array_equal(getattr(csrl.read_log(path), field), getattr(before, field))
        if checkpoint:
            assert_keeps_what_it_had_learned(cohort, root / "cohorts" / name / "journal.db.npz")
        cases.serve(cohort, [3])
        assert cohort.episodes == 15 and csrl.read_log(path).episodes == 16
        result = cohort.result().data
        assert result.sizes["episode"] == 12 and np.isfinite(result["loss"][0, 0, -1, 0])
    with cases.cohort(name, path) as again:
        assert again.result().data.equals(result)


def test_an_old_journal_serves_nothing_under_a_hard_mask_that_may_be_looser(root, tmp_path):
    path = shutil.copytree(root / "cohorts" / "cold", tmp_path / "cold") / "journal.db"
    with cases.cohort("cold", path, hard=None) as cohort, pytest.raises(csrl.InputError, match="restore it"):
        cohort.act(cases.POINTS[1], episode="new")
    cases.cohort("cold", path).close()
    with pytest.raises(csrl.InputError, match="it had a hard mask"):
        cases.cohort("cold", path, hard=None)


@pytest.mark.parametrize("kind", ["sweeps", "agents"])
def test_the_files_hold_a_dropped_rule_trained_learners_and_a_budget_with_more_to_spend(kind):
    stored = expected(kind, "dqn")["stored"]
    assert np.max(stored["dropped_at"]) > 0 and np.nanmax(stored["loss"]) > 0
    budgeted = expected(kind, "rainbow-budget")
    assert 1 < np.max(budgeted["stored"]["deployment"]) < np.max(budgeted["extended"]["deployment"])


def contents(path):
    """A file's bytes, or those of each member of an archive. NumPy pads characters with zeros."""
    if path.suffix != ".npz":
        return [path.read_bytes()]
    with zipfile.ZipFile(path) as archive:
        members = [archive.read(name) for name in archive.namelist()]
    return members + [member.replace(b"\0\0\0", b"") for member in members]


def test_no_file_holds_a_path_of_a_machine(root):
    paths = [path for path in root.rglob("*") if path.is_file()]
    assert {path.suffix for path in paths} == {".db", ".json", ".nc", ".npz"}
    pattern = re.compile(rb"\w\.py\b|site-packages|/(?:home|tmp|usr|work|root|Users)/")
    for path in [*paths, HERE.parent / "csrl_jax" / "policy" / "policy-format-1.npz"]:
        assert not [found for blob in contents(path) for found in pattern.findall(blob)], path
