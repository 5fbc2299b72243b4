"""Runs each example at the top of examples/ as a user would, and checks what it prints."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
EXAMPLES = sorted(path.stem for path in (ROOT / "examples").glob("*.py"))


def check_saxpy(out, err):
    assert out.startswith("[4. 4. 4. ... 4. 4. 4.] on ")


def check_gather(out, err):
    longest = "77031 takes the most steps, 350"
    assert out.splitlines() == [f"gathered: {longest}", f"batched: {longest}"]


def check_streaming(out, err):
    assert out == f"{sum(side**2 for side in range(64))} bright pixels in 64 frames\n"
    assert "64/64" in err


def check_training(out, err):
    losses = [float(each) for each in re.findall(r"loss (\S+)", out)]
    assert len(losses) == 5
    assert losses[-1] < losses[1] < losses[0]
    assert losses[-1] < losses[0] / 50


CHECKS = {
    "gather": check_gather,
    "saxpy": check_saxpy,
    "streaming": check_streaming,
    "training": check_training,
}


def test_every_example_has_a_check():
    assert sorted(CHECKS) == EXAMPLES


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, device):
    done = subprocess.run(
        [sys.executable, "-W", "error", ROOT / "examples" / f"{name}.py"],
        env={**os.environ, "AIOGPU_DEVICE": device},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    CHECKS[name](done.stdout, done.stderr)
