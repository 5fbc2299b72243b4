"""What aiogpu asks of an array library. An `ordinal` is the number of a GPU, or `CPU`."""

import abc
import contextlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from aiogpu._work.arrays import Array, External
from aiogpu._work.values import Mismatch

CPU = -1
ON_A_GPU = 'is on a GPU, but this runtime is on "cpu". Use a CUDA runtime.'


class Unrecordable(Exception):
    """A graph cannot repeat what the function did. The text is the cause and a remedy."""


class MemoryPool(Protocol):
    """Memory that a library hands out only within `receiving`, and keeps until `release`."""

    def receiving(self) -> AbstractContextManager[None]:
        """Takes the calling thread's allocations."""

    def segments(self) -> list[tuple[int, int]]:
        """The address and the size of each."""

    def release(self) -> None: ...


class ArrayLibrary(abc.ABC):
    """Each has one instance. The defaults suit a library that has no state on a device."""

    # These never block.

    @abc.abstractmethod
    def owns(self, kind: type) -> bool: ...

    @abc.abstractmethod
    def describe(self, value: Any, ordinal: int) -> Array | None:
        """None if `value` is no array. Raises `Mismatch` if that device cannot use it."""

    def is_on_device(self, value: Any) -> bool:
        return False

    def wrap(self, array: Any, dtype_name: str) -> Any:
        """One of the device's own arrays, as a function that takes this library's should get it.

        `array` holds integers of the same size if NumPy lacks the named dtype.
        """
        return array

    def memory_of(self, value: Any) -> object | None:
        """What keeps the device memory that `value` has now."""
        return None

    def owns_memory(self, value: Any) -> bool:
        """Whether this library allocated the memory, which so lives as long as `value`."""
        return True

    def mark_written(self, value: Any) -> None:  # noqa: B027
        """For a function that has written `value` through another library."""

    def reduce(self, value: Any) -> tuple[Any, ...] | None:
        """For `pickle`, if there is a better way than the array's own."""
        return None

    def external(self, value: object, ordinal: int) -> External | None:
        """None unless `value` is one of this library's streams or events."""
        return None

    def using_stream(
        self, stream: int, ordinal: int, *, may_block: bool, restore: bool
    ) -> AbstractContextManager[object]:
        """See `Device.using_stream`."""
        return contextlib.nullcontext()

    def reporting_host_reads(self, report: Callable[[str], None]) -> AbstractContextManager[object]:
        """On the CPU device, reports each method that a GPU would have to wait for, by name."""
        return contextlib.nullcontext()

    # These may block.

    def packed(self, value: Any) -> Any | None:
        """A function's result in C order, ready for the current stream. None for a host array."""
        return None

    def wait_for(self, result: object) -> None:  # noqa: B027
        """Until this library's own streams have made a function's result, of whatever type."""

    def random_state(self, ordinal: int) -> bytes | None:
        """That of the default generator, or None if there is none yet."""
        return None

    def set_random_state(self, state: bytes, ordinal: int) -> None:
        """Only for what `random_state` gave."""
        raise NotImplementedError

    def new_pool(self, ordinal: int) -> MemoryPool | None:
        """None if the library has not started on a GPU."""
        return None

    def make_workspaces(self, ordinal: int) -> None:  # noqa: B027
        """Allocate now what the library keeps for good for the current stream."""

    def recording(self, ordinal: int) -> AbstractContextManager[object]:
        """Around the recording of a graph by this thread."""
        return contextlib.nullcontext()

    def empty_cache(self, ordinal: int) -> None:  # noqa: B027
        """Give the driver back the free memory that is not in the device's own pool."""


def imported(name: str) -> Any:
    """A module, unless it is not imported, or another thread is still importing it."""
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


def check_gpu(found: int, ordinal: int) -> None:
    if ordinal == CPU:
        raise Mismatch(ON_A_GPU)
    if found != ordinal:
        raise Mismatch(
            f"is on cuda:{found}, but this runtime is on cuda:{ordinal}. "
            "Copy it over, or use that device's runtime."
        )
