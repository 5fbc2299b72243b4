"""What mypy makes of a user's program. An unused `type: ignore` is an error, so each one checks."""

import subprocess
import sys
from pathlib import Path

import pytest

import aiogpu

PROGRAM = """
from typing import Any, assert_type

import numpy as np

import aiogpu


def total(x: np.ndarray[Any, Any]) -> float:
    return float(x.sum())


async def main(gpu: aiogpu.Runtime, host: np.ndarray[Any, Any], buffer: bytearray) -> None:
    x = await gpu.upload(host)
    assert_type(x.shape, tuple[int, ...])
    assert_type((2 * -x[1:] + 1).nbytes, int)
    text: str = x  # type: ignore[assignment]
    text = await gpu.zeros(4)  # type: ignore[assignment]
    text = await gpu.copy(x)  # type: ignore[assignment]
    assert_type(await gpu.download(x), np.ndarray[Any, Any])
    assert_type(await gpu.download(x, out=buffer), bytearray)
    assert_type((await gpu.upload(host, out=x)).ndim, int)

    assert_type(await gpu.run(total, aiogpu.Arg(x, access="read")), float)
    total(aiogpu.Arg(x))
    aiogpu.Arg(x, access="readonly")  # type: ignore[arg-type]
"""


@pytest.mark.slow
def test_results_have_types_and_an_arg_stands_for_an_array(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    options = ["--strict", "--follow-imports=silent", f"--cache-dir={tmp_path}"]
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *options, tmp_path / "program.py"],
        cwd=Path(aiogpu.__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
