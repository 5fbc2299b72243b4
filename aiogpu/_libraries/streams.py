"""Finds the streams that are current in CuPy and PyTorch. Imports neither, and starts neither."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from aiogpu._libraries.library import imported
from aiogpu._third_party import torch_internals
from aiogpu._work.arrays import External, ExternalEntry

LEGACY_STREAM = 1


def stream_entry(handle: int, owner: object) -> ExternalEntry:
    # Handles 0 and 1 both name the default stream, and those up to 2 have no owner.
    return 0 if handle == LEGACY_STREAM else handle, False, owner if handle > 2 else None


@functools.cache
def current_streams(ordinal: int) -> Callable[[], External]:
    """A function that gives the calling thread's streams on one GPU, CuPy's first.

    Every launch calls it, so it looks each library up only until it has found it.
    """
    cupy_current: Any = None
    last: tuple[object, External] = None, ()
    torch_started: Any = None
    torch_current: Any = None

    def current() -> External:
        nonlocal cupy_current, last, torch_started, torch_current
        if cupy_current is None and (cupy := imported("cupy")) is not None:
            # Without a working driver CuPy has no streams, and opening the device will say why.
            with contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError):
                cupy.cuda.get_current_stream(0)
                cupy_current = cupy.cuda.get_current_stream
        known, streams = last
        if cupy_current is not None and (stream := cupy_current(ordinal)) is not known:
            streams = (stream_entry(stream.ptr, stream),)
            if streams[0][2] is None:  # any other stream would be kept from being destroyed
                last = stream, streams

        if torch_current is None:
            if torch_started is None:
                if "torch" not in sys.modules or (torch := imported("torch")) is None:
                    return streams
                torch_started = torch.cuda.is_initialized
            if not torch_started():
                return streams
            torch_current = torch_internals.raw_stream_getter(sys.modules["torch"])
        handle = torch_current(ordinal)
        if streams and handle == streams[0][0]:
            return streams
        return (*streams, stream_entry(handle, None))  # PyTorch never destroys one

    return current
