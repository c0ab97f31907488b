import csv
import html
import re
import resource
import subprocess
import sys

import numpy as np
import pytest
from matplotlib.figure import Figure

import csrl_jax
from csrl_jax import InputError, load
from csrl_jax.results import plots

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
        failed={(0, 1): 0, (1, 1): 0, (0, 0, 2): 12},
        name=NAME,
        warnings=["Rule '<u>' forbids nothing."],
    )
    data = result.data
    data["dropped_at"][0, 0, 0, 1] = 11
    data["loss"][..., :3, :] = np.nan
    directory = tmp_path_factory.mktemp("run")
    result.save(directory)
    return load(directory)


def shown(text):
    return text.get_text().replace("\u200b", "").replace(r"\$", "$")


def test_frame_has_a_row_per_episode_played(result):
    frame = result.to_frame()
    assert len(frame) == 3 * (18 + 6) - 6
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
    assert frame["failed"].sum() == 12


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
    assert [shown(text) for text in drawn.get_legend().texts] == [f"{METHOD} (1 of 3 seeds failed)", "_plain"]
    assert [line.get_xdata()[-1] for line in drawn.lines] == [18, 6]
    returns = result.data["episode_return"]
    np.testing.assert_allclose(
        drawn.lines[0].get_ydata(), returns[0, 0].fillna(returns.min()).mean("seed"), 1e-5
    )
    np.testing.assert_allclose(failed.lines[1].get_ydata(), returns.min(), 1e-5)


def test_plot_rules(result):
    figure = result.plot_rules(point={"learner.hidden": [8, 8]})
    assert [shown(text) for text in figure.legends[0].texts] == list(RULES)
    assert figure.axes[0].patches[0].get_data().values.tolist() == [1, *[0] * 8] * 2
    assert figure.axes[1].lines[1].get_xydata().tolist() == [[0, 0], [11, 1 / 3], [18, 1 / 3]]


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
    assert f"{RULES[1]} was dropped in 1 of 3 seeds" in text and "(3 of 3 seeds failed)" in text
    assert not re.search(r"\bnan\b", text)


def test_a_planner_has_a_report_but_no_learner_curves(synthetic, tmp_path):
    result = synthetic({"m": np.ones((1, 4))}, planner=True)
    result.report(tmp_path / "report.html", statistic="iqm")
    page = (tmp_path / "report.html").read_text()
    assert "Interquartile mean" in page and "Loss and Q" not in page
    assert "loss" not in result.to_frame() and result.verdicts().empty and result.drops().empty
    with pytest.raises(InputError, match="planner"):
        result.plot_learners()


WRITERS = {
    "results.nc": lambda result, folder: result.save(folder),
    "a.html": lambda result, folder: result.report(f"{folder}/a.html"),
    "a.png": lambda result, folder: result.plot(f"{folder}/a.png"),
    "a.csv": lambda result, folder: result.to_csv(f"{folder}/a.csv"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_write_that_runs_out_of_room_keeps_the_earlier_file(synthetic, tmp_path, name):
    result, limits = (
        synthetic({"m": np.ones((2, 200))}, planner=True),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    (tmp_path / name).write_text("earlier")
    with pytest.raises(InputError, match=f"Could not write .*{name}: File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
        try:
            WRITERS[name](result, tmp_path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "earlier"}


def test_a_tilde_is_the_home_directory(synthetic, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    result = synthetic({"m": np.ones((1, 4))}, planner=True)
    for write in WRITERS.values():
        write(result, "~/run")
    assert {path.name for path in (tmp_path / "home/run").iterdir()} == set(WRITERS)
    assert load("~/run").data.equals(result.data) and load("~/run/results.nc").methods == ["m"]


def test_opening_results_needs_no_plots_or_statistics():
    """The package's own `__init__` is left out, because gymnax imports Matplotlib and SciPy."""
    code = (
        "import sys, types; package = sys.modules['csrl_jax'] = types.ModuleType('csrl_jax');"
        "package.__path__ = sys.argv[1:]; import csrl_jax.results.result; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code, *csrl_jax.__path__], text=True).split()
    assert "xarray" in loaded and not {"matplotlib", "scipy.stats", "scipy.optimize", "jinja2"} & set(loaded)


def assert_legends_are_clear(figure):
    figure.draw_without_rendering()
    legends = [*figure.legends, *filter(None, (axes.get_legend() for axes in figure.axes))]
    boxes = [legend.get_window_extent() for legend in legends]
    taken = [part.get_window_extent() for axes in figure.axes for part in (axes, axes.xaxis.label)]
    assert boxes
    for box in boxes:
        assert box.count_overlaps(taken) == 0 and box.count_overlaps(boxes) == 1
        assert figure.bbox.padded(1).count_contains(box.corners()) == 4


def test_seven_legend_entries_cover_nothing_and_leave_room_for_the_curves():
    figure = Figure((2 * 4.8, 3.8), layout="constrained")
    curves = {f"unconstrained-tuned {i}": np.full((2, 50), float(i)) for i in range(7)}
    for axes in figure.subplots(1, 2):
        plots.draw_curves(axes, curves, window=1)
    assert_legends_are_clear(figure)
    assert figure.axes[0].get_position().height > 0.6


@pytest.mark.filterwarnings("ignore:Glyph 13")
@pytest.mark.parametrize("chart", ["plot", "plot_rules", "plot_learners"])
def test_no_legend_of_the_report_covers_a_curve(result, chart):
    assert_legends_are_clear(getattr(result, chart)())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: r.plot("curves.pgn"), "Unknown image format"),
        (lambda r: r.plot(window=0), "window must be"),
        (lambda r: r.plot_rules(point={"learner.hidden": [5]}), r"The grid has: learner.hidden = \(8, 8\)"),
    ],
)
def test_bad_input(result, call, message):
    with pytest.raises(InputError, match=message):
        call(result)
