"""Gives the host arrays of a launch or a batch their addresses in device scratch memory.

Arrays that overlap on the host overlap in the same way there, so an in-place launch stays one.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from aiogpu._errors import ArgumentError
from aiogpu._pump import Direction, Work
from aiogpu._work.aliasing import suspects
from aiogpu._work.arrays import Array, gaps
from aiogpu._work.values import Mismatch

# Telling whether two strided views overlap can take exponential time.
_OVERLAP_EFFORT: Any = 10_000


@dataclass(slots=True, eq=False)
class Staged:
    array: Array
    writes: bool
    alignment: int
    start: int = 0
    """Bytes from the array's address to the one that the kernel gets."""
    address: int = 0
    where: str = ""
    """How to name the argument in an error."""


@dataclass(slots=True)
class _Region:
    array: Array
    members: list[Staged] = field(default_factory=list)


def with_layout(array: Array, writes: bool, alignment: int) -> Staged:
    """For a kernel that follows the strides: all from the lowest element to the highest."""
    if array.strides is None:
        return Staged(array, writes, alignment)
    (begin, nbytes), itemsize = array.extent, array.dtype.itemsize
    start = array.address - begin
    if start % alignment or any(step % itemsize for step in array.strides):
        raise Mismatch("is a host view whose strides misalign its elements. Pass a copy.")
    axes = sorted(zip(map(abs, array.strides), array.shape, strict=True), reverse=True)
    steps, counts = zip(*axes, strict=True)
    if writes and gaps(counts, steps, itemsize) is not None:
        raise Mismatch(
            "is a host view with gaps, which cannot keep its layout if it is written. Upload the "
            "whole array and pass a view of that, or pass a contiguous copy."
        )
    span = replace(array, address=begin, shape=(nbytes // itemsize,), strides=None)
    return Staged(span, writes, alignment, start)


def stage(work: Work, arguments: list[Staged]) -> None:
    """Add the transfers, and fill in each argument's `address`."""
    regions = _regions([each for each in arguments if each.array.nbytes])
    for region in regions:
        whole = region.array
        widest = max(region.members, key=lambda member: member.alignment)
        padding = (whole.address - widest.array.address) % widest.alignment
        device = work.reserve_scratch(padding + whole.nbytes) + padding
        whole.record_transfer(work, Direction.TO_DEVICE, device)
        for member in region.members:
            member.address = device + member.array.address - whole.address
            if member.address % member.alignment:
                raise ArgumentError(
                    f"{member.where} overlaps another argument at an offset that is not a "
                    f"multiple of {member.alignment} bytes. Pass a copy."
                )
        for part in _written_parts(region):
            address = device + part.array.address - whole.address
            part.array.record_transfer(work, Direction.TO_HOST, address)


def _written_parts(region: _Region) -> list[_Region]:
    """So that every byte comes back once, and none that is only read."""
    writers = [each for each in region.members if each.writes]
    if region.array.is_plain:
        return _joined(writers)
    return [region] if writers else []


def _joined(plain: list[Staged]) -> list[_Region]:
    regions: list[_Region] = []
    for member in sorted(plain, key=lambda each: each.array.address):
        begin, end = member.array.address, member.array.address + member.array.nbytes
        last = regions[-1].array if regions else None
        if last is None or begin >= last.address + last.nbytes:
            regions.append(_Region(member.array))
        elif end > last.address + last.nbytes:
            regions[-1].array = replace(last, shape=(end - last.address,), dtype=np.dtype("u1"))
        regions[-1].members.append(member)
    return regions


def _regions(arguments: list[Staged]) -> list[_Region]:
    regions = _joined([each for each in arguments if each.array.is_plain])
    views: dict[object, _Region] = {}
    for member in arguments:
        if not (array := member.array).is_plain:
            key = (array.address, array.shape, array.strides, array.dtype)
            views.setdefault(key, _Region(array)).members.append(member)
    if views:
        _refuse_aliases([member for region in regions for member in region.members], views.values())
    return [*regions, *views.values()]


def _refuse_aliases(plain: list[Staged], views: Iterable[_Region]) -> None:
    """A view is packed on the device, so it cannot overlap another argument there."""
    members = plain + [max(view.members, key=lambda each: each.writes) for view in views]
    for pair in suspects([(each.array, each.writes) for each in members]):
        other, view = (members[position] for position in sorted(pair))
        if not view.array.is_plain and _may_overlap(view.array, other.array):
            raise ArgumentError(
                f"{view.where} is a strided or byte-swapped host array that shares "
                "memory with another argument, and one of them is written. Pass a copy."
            )


def _may_overlap(one: Array, other: Array) -> bool:
    try:
        return np.shares_memory(one.owner, other.owner, max_work=_OVERLAP_EFFORT)
    except np.exceptions.TooHardError:
        return True
