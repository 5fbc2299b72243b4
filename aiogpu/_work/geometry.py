"""Checks a launch's size, grid, block and shared memory, and says which limit is passed."""

import math
import operator
from typing import Any

from aiogpu._errors import ArgumentError
from aiogpu._pump import Plan
from aiogpu._work.plan import Target

Triple = tuple[int, int, int]


def resolve_geometry(
    plan: Plan, target: Target, size: Any, grid: Any, block: Any, shared_mem: Any
) -> tuple[Triple, Triple, int, int]:
    """The grid, the block, the shared bytes, and the threads that `size` asks for (else 0).

    A grid with a zero in it runs nothing.
    """
    function = plan.function
    name = function.signature.name
    if (size is None) == (grid is None) or (grid is not None and block is None):
        raise ArgumentError(
            f"{name}: give either size= (the number of threads, with block= if you like), "
            "or both grid= and block=."
        )
    size, grid, block = (
        None if value is None else _triple(name, label, value)
        for label, value in (("size", size), ("grid", grid), ("block", block))
    )
    shared = _count(name, "shared_mem", shared_mem)
    if shared > function.max_dynamic_shared:
        raise ArgumentError(
            f"{name}: shared_mem is {shared} bytes, but beside its {function.static_shared} static "
            f"bytes the kernel can have at most {function.max_dynamic_shared}. Use smaller tiles."
        )
    if block is not None:
        if 0 in block:
            raise ArgumentError(f"{name}: block is {block}. Give each axis at least one thread.")
        if math.prod(block) > function.max_threads:
            raise ArgumentError(
                f"{name}: block {block} has {math.prod(block)} threads, but the kernel can have "
                f"at most {function.max_threads}. Use a smaller block."
            )
        if any(map(operator.gt, block, target.max_block)):
            raise ArgumentError(
                f"{name}: block {block} is over the device's limit of {target.max_block}. "
                "Put the long axis first."
            )
    if 0 in (size or grid):
        return (0, 0, 0), block or (1, 1, 1), shared, 0
    chosen = plan.geometry(size, grid, block, shared)
    if chosen is None:
        asked = f"grid {grid} is" if size is None else f"size {size} needs a grid"
        raise ArgumentError(
            f"{name}: {asked} over the device's limit of {target.max_grid}. "
            "Put the long axis first, or loop inside the kernel."
        )
    return *chosen, shared, 0 if size is None else math.prod(size)


def _triple(name: str, label: str, value: Any) -> Triple:
    axes = value if isinstance(value, tuple | list) else (value,)
    if not 1 <= len(axes) <= 3:
        raise ArgumentError(f"{name}: {label} has {len(axes)} axes. Give one, two or three.")
    x, y, z, *_ = *(_count(name, label, each) for each in axes), 1, 1
    return x, y, z


def _count(name: str, label: str, value: Any) -> int:
    try:
        count = -1 if isinstance(value, bool) else operator.index(value)
    except TypeError:
        count = -1
    if count < 0:
        raise ArgumentError(f"{name}: {label} has {value!r}. Use whole numbers from 0 up.")
    return count
