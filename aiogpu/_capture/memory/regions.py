"""Ranges of device memory, and the arrays that own them."""

import bisect
import contextlib
import dataclasses
import gc
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from aiogpu._capture.elements import Element
from aiogpu._capture.guard.state import Reached
from aiogpu._devices.device import Device
from aiogpu._devices.graphs import Range
from aiogpu._libraries import Mismatch, library_of
from aiogpu._work.arrays import loaded


@dataclass(frozen=True, slots=True)
class Region:
    address: int
    nbytes: int
    path: str = field(compare=False)
    element: Element = field(compare=False)
    is_parameter: bool = field(compare=False)
    arrays: tuple[Reached, ...] = field(compare=False)

    @property
    def range(self) -> Range:
        return self.address, self.nbytes

    def overlaps(self, others: Iterable["Region"]) -> bool:
        end = self.address + self.nbytes
        return any(r.address < end and self.address < r.address + r.nbytes for r in others)

    def view(self, device: Device) -> Any:
        dtype = self.element.dtype
        return device.arrays.at(self.address, (self.nbytes // dtype.itemsize,), dtype, self.arrays)


def regions_of(device: Device, arrays: Iterable[Reached]) -> list[Region]:
    """In the order of their addresses. Arrays that overlap share one."""
    found: list[Region] = []
    own = (region for each in arrays if (region := _region_of(device, each)))
    for region in sorted(own, key=lambda each: (each.address, -each.nbytes)):
        if found and region.overlaps(found[-1:]):
            last = found.pop()
            nbytes = max(last.nbytes, region.address + region.nbytes - last.address)
            element = last.element
            if nbytes % element.dtype.itemsize:
                element = Element(np.dtype(np.uint8), "uint8", element.library)
            shared = last.arrays + region.arrays
            region = dataclasses.replace(last, nbytes=nbytes, element=element, arrays=shared)
        found.append(region)
    return found


def owners_of(device: Device, addresses: Sequence[int]) -> list[Reached]:
    """The arrays at these addresses. It searches all objects, which takes a tenth of a second."""
    # No subclasses, such as the fake tensors that a compiler leaves.
    kinds = device.target.array_type, loaded("torch", "Tensor"), loaded("torch.nn", "Parameter")
    addresses, found, ids = sorted(addresses), [], set(map(id, kinds))
    for value in [each for each in gc.get_objects() if id(type(each)) in ids]:
        library = library_of(value)
        reached = Reached("an array", value, library.memory_of(value))
        # A view of freed memory may span addresses that have been given out again.
        if library.owns_memory(value) and (region := _region_of(device, reached)):
            index = bisect.bisect_left(addresses, region.address)
            if index < len(addresses) and addresses[index] < region.address + region.nbytes:
                found.append(reached)
    return found


def _region_of(device: Device, reached: Reached) -> Region | None:
    with contextlib.suppress(Mismatch, RuntimeError):  # it is elsewhere, or has no plain memory
        if isinstance(value := reached.array, loaded("torch", "Tensor")):
            # Another thread may give the tensor other memory, but not this view of it.
            reached = reached._replace(memory=(value := value.data))
        array = device.describe(value)
        if array is not None and array.nbytes and array.address:
            is_parameter = isinstance(reached.array, loaded("torch.nn", "Parameter"))
            element = Element.of(array, reached.array)
            return Region(*array.extent, reached.path, element, is_parameter, (reached,))
    return None
