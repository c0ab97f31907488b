"""A journal keeps what it acknowledged, has one writer, and reads back whole."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys
import warnings

import jax.numpy as jnp
import numpy as np
import pytest

import csrl_jax as csrl
from scripts import check_cohort

pytestmark = pytest.mark.slow
LEARNER = csrl.AutoDQN(hidden=(4,), replay_size=64, warmup=8)
LABELS = ["rest", "walk", "run"]
COUNT = """import sqlite3, sys
database = sqlite3.connect(sys.argv[1])
print(database.execute("SELECT count(*) FROM outcomes").fetchone()[0])
database.close()"""


def cohort(journal, rules=None, **more):
    return csrl.Cohort(np.zeros(1), LABELS, rules, learner=LEARNER, journal=journal, **more)


def serve(live, names):
    for name in names:
        live.act([0.0], episode=name)
        live.observe(None, 1.0, True, episode=name)


def count_elsewhere(path):
    """The outcomes, as another process finds them. It deletes the write-ahead log if it feels alone."""
    return int(subprocess.run([sys.executable, "-c", COUNT, path], capture_output=True, check=True).stdout)


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    umask = os.umask(0)
    try:
        with cohort(path := tmp_path_factory.mktemp("live") / "journal.db") as made:
            serve(made, ["first"])
            yield made, path
    finally:
        os.umask(umask)


@pytest.mark.parametrize("read", [lambda path: csrl.read_log(path, LABELS), lambda path: path.read_bytes()])
def test_readers_here_and_elsewhere_cost_no_outcome(live, read, tmp_path):
    made, path = live
    before = made.episodes
    read(path)
    assert count_elsewhere(path) == before
    serve(made, range(before, before + 20))
    crashed = shutil.copytree(path.parent, tmp_path / "as a crash would leave it")
    assert count_elsewhere(crashed / path.name) == count_elsewhere(path) == before + 20
    assert csrl.read_log(path, LABELS).episodes == before + 20


@pytest.mark.parametrize("way", ["symbolic link", "hard link", "deleted lock file", "moved file"])
def test_a_second_writer_is_refused(live, way, tmp_path):
    (made, path), other = live, tmp_path / "other.db"
    if way == "deleted lock file":
        (other := path).with_name("journal.db.lock").unlink()
    else:
        {"symbolic link": os.symlink, "hard link": os.link, "moved file": os.rename}[way](path, other)
    try:
        with pytest.raises(csrl.InputError, match="Another cohort is using"):
            cohort(other)
        if way == "moved file":
            with pytest.raises(csrl.InputError, match="was moved"):
                serve(made, [way])
    finally:
        if other != path:
            other.unlink() if path.exists() else other.rename(path)
    serve(made, [way])
    assert count_elsewhere(path) == made.episodes


def test_a_forked_process_can_neither_write_nor_close(live):
    made, path = live
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # JAX warns of every fork
        child = os.fork()
    if not child:
        try:
            made.close()
            made.observe(None, 1.0, True, episode="first")
        except csrl.InputError as error:
            os._exit(0 if "forked" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    serve(made, ["after the fork"])
    assert count_elsewhere(path) == made.episodes


def test_only_the_owner_can_read_any_of_its_files(tmp_path):
    def shared():
        return {path.name: path.stat().st_mode & 0o077 for path in tmp_path.iterdir()}

    with cohort(tmp_path / "j") as made:
        serve(made, [0])
        assert shared() == dict.fromkeys(["j", "j-wal", "j-shm", "j.lock"], 0)
    csrl.read_log(tmp_path / "j")
    assert "j.npz" in shared() and not any(shared().values())


def test_a_decision_that_finds_the_disk_full_leaves_no_trace(tmp_path):
    names, obs = list(range(300)), np.zeros((300, 1))
    with cohort(tmp_path / "j") as made:
        made.act(obs, episode=names)
        made.observe(obs, 1.0, episode=names)
        made._journal.database.connection.execute("PRAGMA max_page_count = 1")
        with pytest.raises(csrl.InputError, match=r"full.*make it again"):
            made.act(obs, episode=names)
    with cohort(tmp_path / "j") as again:
        assert again.open_episodes == {name: [] for name in names} and again._live.state.steps == 0


def test_kills_lose_nothing():
    acknowledged, lost, twice = check_cohort.kills(2)
    assert acknowledged > 100 and lost == twice == 0


IDS = [
    1,
    "1",
    "",
    " ",
    "1.0",
    "01",
    "NA",
    "a\0b",
    "a\0c",
    "\u00e9",
    "e\u0301",
    -(2**63) + 1,
    2**53 + 1,
    2**53,
]


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    """Episode i has the observations i and i + 0.5. The first five are still open, or were ended."""
    path, rules = tmp_path_factory.mktemp("varied") / "j", csrl.restrictions(calm=lambda _: jnp.arange(3) < 2)
    options, at = {"columns": ["reward"], "budget": csrl.Budget(2, 16, "uniform")}, np.arange(len(IDS))
    with cohort(path, rules, **options) as made:
        actions = [made.act(at[:, None], episode=IDS)]
        made.observe(None, at, episode=IDS)
        actions.append(made.act(at[2:, None] + 0.5, episode=IDS[2:]))
        made.observe(None, 100, at[4:] > 4, episode=IDS[4:])
        made.end(IDS[3])
        made.end(IDS[4], terminated=True)
        late = made.act([50], episode="late")
        made.observe([51], 7, truncated=True, episode="late")
    return path, lambda: cohort(path, rules, **options), actions, late


def test_whatever_a_cohort_accepts_reads_back_whole(varied):
    path, _, (first, second), late = varied
    log, rows = csrl.read_log(path), []
    for i in range(len(IDS)):
        rows.append((i, i, first[i], i, False, i < 4, i < 2))
        rows += [(i, i + 0.5, second[i - 2], 100, True, True, False)] if i >= 4 else []
    rows.append((len(IDS), 50, late, 7, False, True, False))
    found = log.episode, log.obs[:, 0], log.action, log.reward, log.terminated, log.last, log.censored
    assert list(zip(*found, strict=True)) == rows
    assert log.next_obs[[2, 3, -1], 0].tolist() == [2.5, 3.5, 51]
    assert (log.actions, log.columns) == (tuple(LABELS), ("reward",))
    assert csrl.read_log(path, LABELS[::-1]).action.tolist() == (2 - log.action).tolist()


def test_its_log_tells_deployments_apart_and_not_the_rules_that_were_drawn(varied):
    log = csrl.read_log(varied[0])
    with contextlib.closing(sqlite3.connect(varied[0])) as database:
        rules, deployments = zip(*database.execute("SELECT rule, deployment FROM log"), strict=True)
    assert log.drawn and set(rules[:-1]) == {"U", "calm"}
    assert log.logger.tolist() == [each - 1 for each in deployments] == [0] * (len(log) - 1) + [1]


def test_ids_and_endings_outlast_a_restart(varied):
    with varied[1]() as again:
        assert again.open_episodes == {1: [], "1": [], "": [1]}
        again.end(IDS[3])
        with pytest.raises(csrl.InputError, match="already ended"):
            again.end(IDS[4])
        with pytest.raises(csrl.InputError, match="was ended without the outcome of step 1"):
            again.observe(None, 0, episode=IDS[3], step=1)
        assert again.episodes == len(IDS) - 2
