"""Warns of a `size=` that the launch's arrays make unlikely. `SizeCheck` in the pump mirrors it."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from aiogpu._checks import warn_caller
from aiogpu._work.arrays import Array


def warn_of_size(kernel: object, size: Any, threads: int, arrays: Sequence[Array]) -> bool:
    """Whether there was something to warn of. `size` is valid, and asks for `threads`."""
    if not arrays or not threads:
        return False
    axes = tuple(map(operator.index, size)) if isinstance(size, tuple | list) else ()
    longest = max(math.prod(each.shape) for each in arrays)
    if threads > longest:
        problem = f"size is {threads}, but the longest array has {longest} elements."
    elif any(each.shape[: len(axes)] == axes and each.strides is None for each in arrays) and all(
        each.shape[: len(axes)] != axes[::-1] for each in arrays
    ):
        problem = (
            f"size {axes} is in the order of an array's shape, but x comes first in a size and "
            f"usually runs along the last axis. Pass size={axes[::-1]}."
        )
    else:
        return False
    warn_caller(f"{kernel}: {problem} If the size is meant, pass grid= and block= instead.")
    return True
