"""Refuses a `size=` that contradicts the launch's arrays.

`SizeCheck` in the pump declines at least the launches that are refused here.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from aiogpu._program.function import WARP
from aiogpu._work.arrays import Array


class Operand(NamedTuple):
    """Memory that a launch works on."""

    array: Array | None
    """None if its extent is not known, as behind a raw pointer."""
    is_untyped: bool = False
    is_atomic: bool = False


def size_problem(size: Any, block_threads: int, operands: Sequence[Operand]) -> str:
    """What is wrong with `size`, which is valid and not empty, or "" if it may be right."""
    arrays = [each.array for each in operands if each.array is not None]
    if len(arrays) < len(operands) or all(each.is_atomic for each in operands):
        return ""
    axes = tuple(map(operator.index, size if isinstance(size, tuple | list) else (size,)))
    threads = math.prod(axes)
    longest = max(
        array.nbytes if each.is_untyped else math.prod(array.shape)
        for each, array in zip(operands, arrays, strict=True)
    )
    rows = {count for each in arrays for count in itertools.accumulate(each.shape, operator.mul)}
    # A warp or a block for each row or element is as usual as a thread.
    if threads > longest > 0 and not {threads / WARP, threads / block_threads} & rows:
        return f"size is {threads}, but the longest array has {longest} elements."
    if any(each.shape[: len(axes)] == axes and each.strides is None for each in arrays) and all(
        each.shape[: len(axes)] != axes[::-1] for each in arrays
    ):
        return (
            f"size {axes} is in the order of an array's shape, but x comes first in a size and "
            f"usually runs along the last axis. Pass size={axes[::-1]}."
        )
    return ""
