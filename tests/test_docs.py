"""The manual's programs run, and its links lead somewhere."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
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


KERNELS = aiogpu.Module("""
__global__ void add(float* x, float by, int n) { if (threadIdx.x < n) x[threadIdx.x] += by; }
__global__ void square(float* x, int n) { if (threadIdx.x < n) x[threadIdx.x] *= x[threadIdx.x]; }
__global__ void negate(float* x, int n) { if (threadIdx.x < n) x[threadIdx.x] *= -1; }
__global__ void histogram(const unsigned char* data, int n, int* bins) {
    if (threadIdx.x < n) atomicAdd(&bins[data[threadIdx.x]], 1);
}""")


def the_block(kind, text):
    blocks = [
        code
        for page in PAGES
        for code in re.findall(rf"^```{kind}\n(.*?)^```", page.read_text(), re.M | re.S)
    ]
    (block,) = [code for code in blocks if text in code]
    return block


@pytest.mark.slow
@pytest.mark.asyncio
@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        ("256 everywhere", "(result == 256).all()"),
        ("await future.settled()", "future.state in ('finished', 'dropped')"),
        ("aiogpu.tag(tenant)", "gpu.stats().tags['tenant'].launches == 1"),
        ('access="atomic"', "counts[ord('s')] == 5"),
        ("resident_blocks(256)", "(x == 4).all()"),
        ("for amount in amounts", "(x == 5).all()"),
        ("gpu.record(", "result.tolist() == [1, 16, 81]"),
        ("aiogpu.pipeline(chunks", "(result == -2).all()"),
    ],
)
async def test_a_fragment_runs(text, outcome, monkeypatch):
    """A fragment leaves out its imports, its kernels and its runtime."""
    monkeypatch.setenv("AIOGPU_DEVICE", "cpu")
    first_program = the_block("python", "void square(const").partition("async def main")[0]
    x = np.full(4, 2, "f4")
    names = {name: KERNELS[name] for name in KERNELS}
    names |= {"kernel": KERNELS["square"], "args": (x, 4), "x": x, "n": 4}
    names |= {"tenant": "tenant", "amounts": [1, 2], "chunks": [x]}
    exec(first_program, names)
    async with aiogpu.Runtime("cpu") as gpu:
        names |= {"gpu": gpu, "bins": await gpu.zeros(256, "i4")}
        fragment = compile(the_block("py", text), text, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        await eval(fragment, names)
        assert eval(outcome, names)


def without_blocks(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    text = without_blocks(page)
    headings = re.findall(r"^#+ (.*)", text.lower(), re.M)
    slugs = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
    return {"", *slugs, *re.findall(r'<a id="(.*?)">', text)}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    def is_broken(path, anchor):
        target = page.parent / path if path else page
        return anchor not in anchors(target) if target.suffix == ".md" else not target.exists()

    prose = re.sub(r"`[^`\n]*`", "", without_blocks(page))
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose)
    assert [link for link in links if is_broken(*link)] == []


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
