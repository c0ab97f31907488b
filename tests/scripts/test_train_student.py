"""Reading the ASSISTments files, and training and scoring the student."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import typer
from scipy.special import expit
from typer.testing import CliRunner

from envs_jax.education.student import Student, load_student
from scripts.student.assistments import History, read_histories
from scripts.student.training import auc

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
TEST_FILE = ROOT.parent / "shared" / "data" / "assistments" / "builder_test.csv"


def run_script(*arguments):
    app = typer.Typer()
    app.command()(runpy.run_path(str(ROOT / "scripts" / "train_student.py"))["main"])
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def test_reads_histories(tmp_path):
    path = tmp_path / "data.csv"
    path.write_bytes(b"2\r\n0,123,\r\n1,0,\r\n1\n7\n1\n\n")
    histories = [(skills.tolist(), correct.tolist()) for skills, correct in read_histories(path)]
    assert histories == [([0, 123], [1, 0]), ([7], [1])]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no students"),
        (b"two\n1,2,\n1,0,\n", "line 1: the number of attempts.*'two'"),
        (b"2\n1,2,3,\n1,0,\n", "line 2: expected 2 .* found 3"),
        (b"2\n1,124,\n1,0,\n", "line 2: the skill ids .* 0 to 123; found '124'"),
        (b"2\n1,-1,\n1,0,\n", "line 2: the skill ids .* found '-1'"),
        (b"1\n1,\n1,\n1\n1,\n2,\n", "line 6: the answers .* 0 to 1; found '2'"),
        (b"1\n1,\n1,\n1\n1,\n", "line 6: expected the answers, but the file has ended"),
        (b"1\n\xff,\n1,\n", "line 2: the skill ids"),
    ],
)
def test_malformed_file_names_the_line(tmp_path, content, message):
    path = tmp_path / "data.csv"
    path.write_bytes(content)
    with pytest.raises(ValueError, match=rf"data\.csv.*{message}"):
        read_histories(path)


def test_packed_auc_matches_one_history_at_a_time():
    rng = np.random.default_rng(0)
    histories = [History(rng.integers(124, size=n), rng.integers(2, size=n)) for n in [1, 2, 31, 33, 70] * 3]
    embedding, recurrent, readout, bias = (np.asarray(array, np.float64) for array in load_student())
    logits = {0: [], 1: []}
    for skills, correct in histories:
        h = c = np.zeros(200)
        for t in range(1, len(skills)):
            i, f, g, o = (embedding[skills[t - 1], correct[t - 1]] + h @ recurrent).reshape(4, 200)
            c = expit(f) * c + expit(i) * np.tanh(g)
            h = expit(o) * np.tanh(c)
            logits[correct[t]].append(readout[skills[t]] @ h + bias[skills[t]])
    expected = np.greater.outer(logits[1], logits[0]).mean()
    assert auc(load_student(), histories) == pytest.approx(expected, abs=1e-4)


@pytest.mark.skipif(not TEST_FILE.exists(), reason="needs the ASSISTments test file")
def test_shipped_student_reaches_the_target_auc():
    assert auc(load_student(), read_histories(TEST_FILE)) >= 0.84


def test_script_learns_what_only_memory_can_tell(tmp_path):
    # Half of the students are nearly always right and half nearly always wrong, whatever the skill.
    rng = np.random.default_rng(0)
    for name, students in [("train", 1000), ("test", 100)]:
        rows = []
        for chance in rng.choice([0.05, 0.95], students):
            rows += [[64], rng.integers(2, size=64), rng.binomial(1, chance, 64)]
        (tmp_path / f"builder_{name}.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))

    result = run_script(tmp_path, "--out", tmp_path / "student.npz", "--units", 8, "--max-epochs", 5)
    assert result.exit_code == 0, result.output
    with np.load(tmp_path / "student.npz") as file:
        student = Student(*(file[name] for name in Student._fields))
    assert student.recurrent.shape == (8, 32)
    score = auc(student, read_histories(tmp_path / "builder_test.csv"))
    assert score > 0.9
    assert f"Test AUC {score:.4f}" in result.output


def test_script_reports_bad_data_briefly(tmp_path):
    (tmp_path / "builder_train.csv").write_text("2\n1,\n1,0,\n")
    result = run_script(tmp_path, "--out", tmp_path / "student.npz")
    assert result.exit_code == 1
    assert "builder_train.csv, line 2" in result.output
    assert not (tmp_path / "student.npz").exists()
