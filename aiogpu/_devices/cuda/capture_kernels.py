"""Launches the kernels of capture_kernels.cu. Imported once CUDA has started."""

import functools
from pathlib import Path
from typing import Any

import cupy
import numpy as np

_BLOCK, _MOST_BLOCKS = 256, 1024


def launch(name: str, threads: int, *arguments: int, rows: int = 1, stream: Any = None) -> None:
    grid = min(-(-threads // _BLOCK), _MOST_BLOCKS), rows
    load(name)(grid, (_BLOCK,), tuple(map(np.int64, arguments)), stream=stream)


@functools.cache
def load(name: str) -> Any:
    kernel = cupy.RawKernel(Path(__file__).with_suffix(".cu").read_text(), name)
    kernel.compile()
    return kernel
