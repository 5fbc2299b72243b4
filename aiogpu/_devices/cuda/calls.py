"""Makes a stream current in CuPy and PyTorch for a call. Imported once CUDA has started."""

import collections
import contextlib
import time
from collections.abc import Callable, Iterator

import cupy

from aiogpu import _pump
from aiogpu._devices.cuda.selection import Selector
from aiogpu._devices.device import CAPTURE_POLL
from aiogpu._libraries.cupy import CUPY, cupy_stream
from aiogpu._libraries.torch import TORCH


class _OrderFrees(cupy.cuda.MemoryHook):  # type: ignore[misc]
    """Keeps memory that a call frees from being reused before the call's work has read it.

    CuPy hands freed memory out again at once, to the stream that allocated it. That may be the
    default stream, which then has to wait, and with it every operation of ours.
    """

    def __init__(self, stream: int, precede_default_stream: Callable[[int], None]) -> None:
        self.name = f"aiogpu-{stream}"
        self._stream, self._precede_default_stream = stream, precede_default_stream
        self._allocated_here: set[int] = set()

    def malloc_postprocess(self, *, mem_ptr: int, **_: int) -> None:
        self._allocated_here.add(mem_ptr)

    def free_preprocess(self, *, mem_ptr: int, **_: int) -> None:
        if mem_ptr not in self._allocated_here:
            self._precede_default_stream(self._stream)


class CurrentStreams:
    def __init__(self, ordinal: int, selector: Selector, native: _pump.Device) -> None:
        self._ordinal, self._selector = ordinal, selector
        self._precede_default_stream = native.precede_default_stream
        # Each list is a count that any thread can change.
        self._users: dict[int, list[None]] = collections.defaultdict(list)

    def is_capturing(self, stream: int) -> bool:
        # Asking gives up the GIL, so ask only if another call could have begun a capture.
        return bool(self._users[stream] and cupy_stream(stream).is_capturing())

    @contextlib.contextmanager
    def using(self, stream: int, *, may_block: bool = True, restore: bool = True) -> Iterator[None]:
        with self._selector.selected():
            self._selector.prepare_thread()
            while may_block and self.is_capturing(stream):
                time.sleep(CAPTURE_POLL)
            self._users[stream].append(None)
            try:
                with (
                    TORCH.using_stream(stream, self._ordinal, may_block=may_block, restore=restore),
                    CUPY.using_stream(stream, self._ordinal, may_block=may_block, restore=restore),
                    _OrderFrees(stream, self._precede_default_stream),
                ):
                    yield
            finally:
                self._users[stream].pop()
