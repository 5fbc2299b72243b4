"""Makes a stream current in CuPy and PyTorch for a call. Imported once CUDA has started."""

import collections
import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import cupy

from aiogpu import _pump
from aiogpu._devices.cuda.selection import Selector
from aiogpu._devices.cuda.streams import started_torch
from aiogpu._devices.device import CAPTURE_POLL
from aiogpu._third_party.torch_internals import raw_stream_getter


@dataclass(frozen=True, slots=True)
class _RawStream:
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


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
        # Our streams last as long as the process, and there are few.
        self._in_cupy = functools.cache(self._wrap_for_cupy)
        self._in_torch: dict[int, Any] = {}
        # Each list is a count that any thread can change.
        self._users: dict[int, list[None]] = collections.defaultdict(list)

    def is_capturing(self, stream: int) -> bool:
        # Asking gives up the GIL, so ask only if another call could have begun a capture.
        return bool(self._users[stream] and self._in_cupy(stream).is_capturing())

    @contextlib.contextmanager
    def using(self, stream: int, *, may_block: bool = True, restore: bool = True) -> Iterator[None]:
        with self._selector.selected():
            self._selector.prepare_thread()
            while may_block and self.is_capturing(stream):
                time.sleep(CAPTURE_POLL)
            cupy_before, torch_before = cupy.cuda.get_current_stream(), None
            self._users[stream].append(None)
            try:
                if (torch := started_torch(may_start=may_block)) is not None:
                    torch_before = torch.cuda.current_stream(self._ordinal) if restore else None
                    self._set_in_torch(torch, stream)
                with self._in_cupy(stream), _OrderFrees(stream, self._precede_default_stream):
                    yield
            finally:
                self._users[stream].pop()
                # Leaving a `with` block forgets a stream that was made current by `use()`.
                cupy_before.use()
                if torch_before is not None:
                    torch.cuda.set_stream(torch_before)

    def _set_in_torch(self, torch: Any, stream: int) -> None:
        if stream not in self._in_torch:
            torch.cuda.init()
            self._in_torch[stream] = torch.cuda.ExternalStream(stream, self._ordinal)
        if raw_stream_getter(torch)(self._ordinal) != stream:
            torch.cuda.set_stream(self._in_torch[stream])

    @staticmethod
    def _wrap_for_cupy(stream: int) -> Any:
        return cupy.cuda.Stream.from_external(_RawStream(stream))
