"""Refuses a `size=` that contradicts the launch's arrays.

`SizeCheck` in the pump declines at least the launches that are refused here.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from aiogpu._program.function import WARP
from aiogpu._work.arrays import Array


@dataclass(slots=True)
class Operand:
    """Memory that a launch works on."""

    array: Array | None
    """None if its extent is not known, as behind a raw pointer."""
    is_untyped: bool = False
    is_atomic: bool = False


def size_problem(size: Any, block_threads: int, operands: Sequence[Operand]) -> str:
    """What is wrong with `size`, which is valid and not empty, or "" if it may be right."""
    arrays, longest, is_all_atomic = [], 0, True
    for each in operands:
        if (array := each.array) is None:
            return ""
        arrays.append(array)
        longest = max(longest, array.nbytes if each.is_untyped else math.prod(array.shape))
        is_all_atomic &= each.is_atomic
    if is_all_atomic:
        return ""
    axes = tuple(map(operator.index, size if isinstance(size, tuple | list) else (size,)))
    threads = math.prod(axes)
    if threads > longest > 0 and not _is_a_group_for_each_row(threads, block_threads, arrays):
        return f"size is {threads}, but the longest array has {longest} elements."
    if (
        len(axes) > 1
        and any(each.shape[: len(axes)] == axes and each.strides is None for each in arrays)
        and all(each.shape[: len(axes)] != axes[::-1] for each in arrays)
    ):
        return (
            f"size {axes} is in the order of an array's shape, but x comes first in a size and "
            f"usually runs along the last axis. Pass size={axes[::-1]}."
        )
    return ""


def _is_a_group_for_each_row(threads: int, block_threads: int, arrays: Sequence[Array]) -> bool:
    """A warp or a block for each row or element is as usual as a thread."""
    rows = {count for each in arrays for count in itertools.accumulate(each.shape, operator.mul)}
    return threads / WARP in rows or threads / block_threads in rows
