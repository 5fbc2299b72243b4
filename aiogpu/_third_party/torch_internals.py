"""What we use of PyTorch beyond its documented API. Importing this does not import PyTorch."""

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from aiogpu._errors import AiogpuError


def _private(torch: Any, name: str) -> Any:
    try:
        return getattr(torch._C, name)
    except AttributeError as error:
        raise AiogpuError(
            f"aiogpu needs torch._C.{name}, which PyTorch {torch.__version__} lacks. Install a "
            "PyTorch from 2.11 to 2.13."
        ) from error


def raw_stream_getter(torch: Any) -> Callable[[int], int]:
    """Gives the handle of a GPU's current stream. `current_stream()` takes longer than a launch."""
    getter: Callable[[int], int] = _private(torch, "_cuda_getCurrentRawStream")
    return getter


def version_incrementer() -> Callable[[Iterable[Any]], None]:
    """For the pump, which has no time for the public `increment_version` around it."""
    torch = sys.modules["torch"]
    incrementer: Callable[[Iterable[Any]], None] = _private(torch, "_increment_version")
    return incrementer


class PrivatePool:
    """Memory that PyTorch hands out only within `receiving`, and never frees until `release`.

    Dropping the public `MemPool` aborts the process if any thread is capturing at that moment.
    """

    def __init__(self, ordinal: int) -> None:
        self._torch, self._ordinal = sys.modules["torch"], ordinal
        self._begin = _private(self._torch, "_cuda_beginAllocateCurrentThreadToPool")
        self._end = _private(self._torch, "_cuda_endAllocateToPool")
        self._release = _private(self._torch, "_cuda_releasePool")
        self._id = self._torch.cuda.graph_pool_handle()
        self._uses = 0

    @contextlib.contextmanager
    def receiving(self) -> Iterator[None]:
        """Takes the calling thread's allocations."""
        self._begin(self._ordinal, self._id)
        self._uses += 1
        try:
            yield
        finally:
            self._end(self._ordinal, self._id)

    def segments(self) -> list[tuple[int, int]]:
        """The address and the size of each."""
        # PyTorch drops a reference to each of these that it does not own (pytorch/pytorch#196366).
        # Asking for every pool's segments instead would hold the GIL for as long as that takes.
        for borrowed in (*self._id, False):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(borrowed))
        found = self._torch.cuda.memory_snapshot(self._id, include_traces=False)
        return [(each["address"], each["total_size"]) for each in found]

    def release(self) -> None:
        while self._uses:
            self._uses -= 1
            self._release(self._ordinal, self._id)
