import re
import runpy
from pathlib import Path
from unittest import mock

import pytest

import csrl_jax
from scripts import write_api_reference

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def test_the_api_reference_is_current():
    assert write_api_reference.PATH.read_text(encoding="utf-8") == write_api_reference.reference()


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    return re.findall(r"(?<!-->\n)^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]+)#?([^)\s]*)", page.read_text(encoding="utf-8")
    ):
        assert (page.parent / target).exists(), target
        headings = (
            re.findall(r"^#+ (.*)", (page.parent / target).read_text("utf-8"), re.M) if anchor else [""]
        )
        assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], target


def test_the_guide_shows_the_example_learner_as_it_is():
    assert (ROOT / "examples" / "q_learning.py").read_text() in blocks(ROOT / "docs/guides/extending.md")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::csrl_jax.SweepWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=name_of)
def test_the_code_runs(page, tmp_path, monkeypatch):
    """A guide may go on from the tutorial's first block. Sweeps are cut short, and rehearsals skipped."""
    sweep, most = csrl_jax.sweep, 2 if page.name == "learners.md" else 30  # Breakout's episodes are long

    def short(*arguments, seeds=2, **named):
        limits = {"episodes": max(most, named.get("parallel", 1)), "steps": 2000}
        named |= {unit: min(named[unit], limit) for unit, limit in limits.items() if unit in named}
        return sweep(*arguments, seeds=min(seeds, 2), progress=False, **named)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(csrl_jax, "sweep", short)
    monkeypatch.setattr(csrl_jax, "rehearse", mock.create_autospec(csrl_jax.rehearse))
    goes_on = "from the [tutorial]" in page.read_text(encoding="utf-8")
    first = blocks(ROOT / "docs/tutorial/simulator.md")[:goes_on]
    (script := tmp_path / "page.py").write_text("\n\n".join([*first, *blocks(page)]), encoding="utf-8")
    runpy.run_path(str(script))


def test_ci_runs_the_readmes_test_command():
    (command,) = [
        line for line in (ROOT / "README.md").read_text().splitlines() if ".venv/bin/pytest" in line
    ]
    assert command.strip() in (ROOT / ".ci" / "run").read_text()
