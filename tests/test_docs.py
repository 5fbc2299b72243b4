"""The manual's programs run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import aiogpu
from benchmarks import report

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROGRAMS = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
    )
}


def uses_torch(code):
    return bool(re.search(r"^import .*\btorch\b", code, re.M))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.torch] * uses_torch(c)) for n, c in PROGRAMS.items()],
)
def test_a_program_runs(name, tmp_path):
    if uses_torch(code := PROGRAMS[name]):
        pytest.importorskip("torch")
    script = tmp_path / "test_program.py"
    script.write_text(code)
    is_test = re.search(r"^(async )?def test_", code, re.M)
    command = (
        ["-m", "pytest", "-p", "aiogpu.testing.fixtures", script]
        if is_test
        else ["-W", "error", script]
    )
    done = subprocess.run(
        [sys.executable, *command],
        cwd=tmp_path,
        env=os.environ | {"AIOGPU_DEVICE": "cpu"},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs" / "api.md").read_text()
    classes = (
        aiogpu.Runtime,
        aiogpu.Stream,
        aiogpu.Module,
        aiogpu.Kernel,
        aiogpu.Graph,
        aiogpu.Captured,
    )
    members = [name for each in classes for name in dir(each) if not name.startswith("_")]
    names = [*aiogpu.__all__, *members]
    assert [name for name in names if not re.search(rf"(`|`await |\.){name}\b", reference)] == []


@pytest.mark.parametrize("page", report.PAGES, ids=lambda page: page.name)
def test_published_figures_are_the_recorded_ones(page):
    assert "<!-- machine -->" in page.read_text()
    assert page.read_text() == report.rewritten(page)
