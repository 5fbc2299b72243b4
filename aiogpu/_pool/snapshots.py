"""Sees to it that a call gets what its arrays held when it was made.

Pickling copies small arrays. A larger one is copied here, or else *lent*: it is read as it is sent,
and the worker refuses the call unless what arrived has the fingerprint that was taken at the call.
"""

import weakref
import zlib
from array import array

import numpy as np

from aiogpu._errors import ArgumentError
from aiogpu._pool.pickling import Bytes, Pickled

# Copying this much holds the caller's loop for a millisecond or two.
LARGEST_SNAPSHOT = 8 << 20
BUDGET = 256 << 20

_NOT_LENT = -1
_SAMPLE_BYTES = 32
# Steps of the golden ratio, since even steps could all meet one column of a picture.
_SAMPLE_PLACES = np.sort(np.append(np.arange(1023) * (5**0.5 - 1) / 2 % 1, 1))


class Snapshots:
    """One pool's copies. Any thread may use it."""

    def __init__(self) -> None:
        self._sizes: dict[int, int] = {}

    def take(self, call: Pickled) -> Pickled:
        """The fingerprints go after the pickle, where unpickling does not look."""
        if not call.buffers:
            return call
        buffers = list(call.buffers)
        fingerprints = array("q", [_NOT_LENT] * len(buffers))
        room = BUDGET - sum(self._sizes.values())
        for index, buffer in enumerate(buffers):
            if _is_constant(buffer):
                continue
            if buffer.size > min(room, LARGEST_SNAPSHOT):
                fingerprints[index] = _fingerprint(buffer)
            else:
                copy = buffers[index] = buffer.copy()
                self._sizes[id(copy)] = copy.size
                weakref.finalize(copy, self._sizes.pop, id(copy))
                room -= copy.size
        return Pickled(b"".join((call.data, fingerprints)), buffers, call.tag)


def check_lent_arrays(call: Pickled) -> None:
    """For the worker, with what `take` gave."""
    if not call.buffers:
        return
    fingerprints = memoryview(call.data)[-8 * len(call.buffers) :].cast("q")
    for buffer, expected in zip(call.buffers, fingerprints, strict=True):
        if expected != _NOT_LENT and expected != _fingerprint(buffer):
            raise ArgumentError(
                f"An array of {buffer.size:,} bytes was changed before the pool had sent it, so fn "
                f"was not called. The pool copies arrays of up to {LARGEST_SNAPSHOT >> 20} MiB, "
                f"and {BUDGET >> 20} MiB in all. Pass a copy, or await the call before you refill "
                "the array."
            )


def _fingerprint(buffer: Bytes) -> int:
    starts = (_SAMPLE_PLACES * (buffer.size - _SAMPLE_BYTES)).astype(np.intp)
    windows = np.ndarray(buffer.size - _SAMPLE_BYTES + 1, f"V{_SAMPLE_BYTES}", buffer, strides=(1,))
    return zlib.crc32(windows[starts].tobytes())


def _is_constant(memory: object) -> bool:
    """Only the contents of `bytes` are. A read-only view may have a base that can be written."""
    if isinstance(memory, np.ndarray):
        return not memory.flags.writeable and _is_constant(memory.base)
    if isinstance(memory, memoryview):
        return _is_constant(memory.obj)
    return type(memory) is bytes
