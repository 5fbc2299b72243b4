"""Checks a launch's size, grid, block and shared memory, and says which limit is passed."""

import math
import operator
from typing import Any

from aiogpu._errors import ArgumentError
from aiogpu._program.function import Function
from aiogpu._program.function import Triple as Triple
from aiogpu._pump import Plan
from aiogpu._work.plan import Target


def resolve_geometry(
    plan: Plan, target: Target, size: Any, grid: Any, block: Any, shared_mem: Any
) -> tuple[Triple, Triple, int, int]:
    """The grid, the block, the shared bytes, and the threads that `size` asks for (else 0).

    A grid with a zero in it runs nothing.
    """
    function = plan.function
    name = function.signature.name
    if function.compiled_shape is not None:
        block, shared_mem = function.compiled_shape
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
    grid, block = chosen
    if function.cluster is not None:
        grid = _in_whole_clusters(name, grid, function.cluster, may_grow=size is not None)
    if function.cooperative:
        _check_resident(function, math.prod(grid), math.prod(block), shared)
    return grid, block, shared, 0 if size is None else math.prod(size)


def resident_blocks(plan: Plan, target: Target, block: Any, shared_mem: Any) -> int:
    """The function's residency must have been measured."""
    _, block, shared, _ = resolve_geometry(plan, target, None, 0, block, shared_mem)
    count: int = plan.function.residency().blocks(math.prod(block), shared)
    return count


def _in_whole_clusters(name: str, grid: Triple, cluster: Triple, *, may_grow: bool) -> Triple:
    x, y, z = (blocks + -blocks % step for blocks, step in zip(grid, cluster, strict=True))
    if (x, y, z) != grid and not may_grow:
        raise ArgumentError(
            f"{name}: grid {grid} is not a whole number of clusters of {cluster}. "
            f"Round it up to {x, y, z}."
        )
    return x, y, z


def _check_resident(function: Function, blocks: int, threads: int, shared: int) -> None:
    if blocks > (limit := function.residency().blocks(threads, shared)):
        raise ArgumentError(
            f"{function.signature.name}: this cooperative launch has {blocks} blocks of {threads} "
            f"threads, but only {limit} can be resident at once on this device. Launch fewer, and "
            "loop inside the kernel."
        )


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
