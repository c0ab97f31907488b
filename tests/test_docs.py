import re
from pathlib import Path

import pytest

from scripts import write_api_reference

ROOT = Path(__file__).parents[1]


def test_the_api_reference_is_current():
    assert write_api_reference.PATH.read_text(encoding="utf-8") == write_api_reference.reference()


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_ci_runs_the_readmes_test_command():
    (command,) = [
        line for line in (ROOT / "README.md").read_text().splitlines() if ".venv/bin/pytest" in line
    ]
    assert command.strip() in (ROOT / ".ci" / "run").read_text()
