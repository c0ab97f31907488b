import csv
import html
import re

import numpy as np
import pytest

from csrl_jax import InputError, load

RULES = ("U", "<script>x</script>", r"$\nosuch$", "_hidden", "=1+1", "+a", "-b", "@c", "x\r=y")
METHOD, NAME = "=<i>[bold]$^$", "_$^^$</title>"


@pytest.fixture(scope="module")
def result(synthetic, tmp_path_factory):
    """Awkward names, a grid, two lengths and failed seeds, after a trip through its file."""
    returns = np.random.default_rng(0).normal(size=(2, 3, 18))
    result = synthetic(
        {METHOD: returns, "_plain": returns[..., :6]},
        {METHOD: np.arange(18) % 9},
        rules=RULES,
        grid={"learner.hidden": ["(8, 8)", "(4,)"]},
        name=NAME,
        warnings=["Rule '<u>' forbids nothing."],
    )
    data = result.data
    data["failure"][0, 1] = data["failure"][1, 1] = data["failure"][0, 0, 2] = "diverged"
    data["dropped_at"][0, 0, 0, 1] = 11
    data["loss"][..., :3, :] = np.nan
    directory = tmp_path_factory.mktemp("run")
    result.save(directory)
    return load(directory)


def shown(text):
    return text.get_text().replace("\u200b", "").replace(r"\$", "$")


def test_frame_has_a_row_per_episode_played(result):
    frame = result.to_frame()
    assert len(frame) == 2 * 3 * (18 + 6)
    row = frame[frame["dropped"]].squeeze()
    assert row[["method", "learner.hidden", "seed", "episode", "rule"]].tolist() == [
        METHOD,
        "(8, 8)",
        0,
        11,
        RULES[1],
    ]
    assert row["episode_return"] == result.data["episode_return"][0, 0, 0, 10]
    assert (row["loss"], row["q"], row["failed"]) == (2, 20, False)
    assert frame["failed"].sum() == 3 * 18 + 3 * 6 + 18


def test_csv_keeps_names_as_text_and_numbers_as_numbers(result, tmp_path):
    result.to_csv(tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["rule"] for row in rows[:9]] == [*RULES[:4], "'=1+1", "'+a", "'-b", "'@c", "x\r=y"]
    assert rows[0]["method"] == "'" + METHOD
    values = [float(row["episode_return"]) for row in rows]
    assert min(values) < 0 and values == pytest.approx(result.to_frame()["episode_return"].tolist())


def test_names_print_as_they_are(result):
    assert all(name in str(result.verdicts()) for name in (METHOD, *RULES[:-1]))


def test_plot_draws_each_method_to_its_own_end(result, tmp_path):
    figure = result.plot(tmp_path / "plot.png", window=1)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    drawn, failed = figure.axes
    assert [shown(text) for text in drawn.get_legend().texts] == [METHOD, "_plain"]
    assert [line.get_xdata()[-1] for line in drawn.lines] == [18, 6]
    np.testing.assert_allclose(
        drawn.lines[0].get_ydata(), result.data["episode_return"][0, 0, :2].mean("seed"), 1e-5
    )
    assert not failed.lines and shown(failed.texts[0]) == "Every seed failed"


def test_plot_rules(result):
    figure = result.plot_rules(point={"learner.hidden": [8, 8]})
    assert [shown(text) for text in figure.legends[0].texts] == list(RULES)
    assert figure.axes[0].patches[0].get_data().values.tolist() == [1, *[0] * 8] * 2
    assert figure.axes[1].lines[1].get_xydata().tolist() == [[0, 0], [11, 0.5], [18, 0.5]]


def test_plot_learners_keeps_untrained_episodes_blank(result):
    loss, q = result.plot_learners().axes
    np.testing.assert_equal(loss.lines[2].get_ydata(), [np.nan] * 3 + [3] * 15)
    np.testing.assert_equal(q.lines[2].get_ydata(), [30] * 18)


@pytest.mark.filterwarnings("ignore:Glyph 13")
def test_report(result, tmp_path):
    result.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert not {"script", "i", "u", "link"} & set(re.findall(r"<(\w+)", page))
    assert page.count("</title>") == 1
    assert set(re.findall(r'(?:src|href)="(.{14})', page)) == {"data:image/png"}
    text = html.unescape(re.sub(r"<[^>]*>", "", page))
    assert all(name in text for name in (NAME, METHOD, *RULES[:-1], "Rule '<u>' forbids nothing."))
    assert f"{RULES[1]} was dropped in 1 of 2 seeds" in text and "Every seed failed" in text
    assert not re.search(r"\bnan\b", text)


def test_a_planner_has_a_report_but_no_learner_curves(synthetic, tmp_path):
    result = synthetic({"m": np.ones((1, 4))}, planner=True)
    result.report(tmp_path / "report.html", statistic="iqm")
    page = (tmp_path / "report.html").read_text()
    assert "Interquartile mean" in page and "Loss and Q" not in page
    assert "loss" not in result.to_frame() and result.verdicts().empty and result.drops().empty
    with pytest.raises(InputError, match="planner"):
        result.plot_learners()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: r.plot("curves.pgn"), "Unknown image format"),
        (lambda r: r.plot(window=0), "window must be"),
        (lambda r: r.plot_rules(point={"learner.hidden": [5]}), r"The grid has: learner.hidden = \(8, 8\)"),
        (lambda r: r.plot_rules(point={"learner.hidden": [4]}), "Every seed"),
    ],
)
def test_bad_input(result, call, message):
    with pytest.raises(InputError, match=message):
        call(result)
