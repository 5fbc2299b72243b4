"""Records the arguments of a call of `run`, and stands copies in for its host arrays."""

import contextlib
import functools
import inspect
from typing import Any

import numpy as np

from aiogpu._program.arguments import Pointer
from aiogpu._pump import LARGEST_SNAPSHOT, Mode, Sharing, Work
from aiogpu._work.arrays import BUFFERS, Array, HostMismatch, Space
from aiogpu._work.binding import Uses
from aiogpu._work.containers import map_leaves


class CallArguments:
    """The caller may refill a buffer while the function runs, so the function gets a copy.

    The pump fills that copy when the call begins, and hands back what the function wrote to it.
    """

    def __init__(self, space: Space, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.uses = Uses(space)
        self.originals: dict[int, Any] = {}
        """By the id of each value that the function gets."""
        self._on_host: dict[int, tuple[Array, bool]] = {}
        self.args, self.kwargs = map_leaves((args, kwargs), self._record)

    def add_to(self, work: Work) -> None:
        self.uses.flush(work)
        if not self._on_host:
            return
        # Not those in containers, whose copies would lose what the function does to them.
        values = {id(each): each for each in (*self.args, *self.kwargs.values())}
        shared, copies = self._overlapping(), {}
        for key, (array, writes) in self._on_host.items():
            if key in shared or not _is_worth_copying(values.get(key), array):
                array.record_use(work, writes=writes, sharing=Sharing.LENT)
                continue
            copies[key] = copy = np.empty(array.shape, array.dtype)
            copy.flags.writeable = not array.read_only
            array.record_use(work, writes=writes, copy=copy.ctypes.data)
            self.originals[id(copy)] = values[key]
        self.args = tuple(copies.get(id(each), each) for each in self.args)
        self.kwargs = {name: copies.get(id(each), each) for name, each in self.kwargs.items()}

    def _record(self, argument: Any, mode: Mode | None = Mode.UPDATE) -> Any:
        value, mode = self.uses.unwrap(argument, mode)
        if value is not argument:
            return map_leaves(value, functools.partial(self._record, mode=mode))
        self.originals[id(value)] = value
        if not _is_shared_memory(value):
            return value
        with contextlib.suppress(HostMismatch):  # no other operation would take it
            array = None if isinstance(value, Pointer) else self.uses.space.describe(value)
            if array is None or mode is None or array.on_device:
                self.uses.add_any(value, mode)
                return value
            _, written = self._on_host.get(id(value), (array, False))
            writes = written or (mode is not Mode.READ and not array.read_only)
            self.uses.add(array, Mode.UPDATE if writes else Mode.READ)
            self._on_host[id(value)] = array, writes
        return value

    def _overlapping(self) -> set[int]:
        found: set[int] = set()
        reach, furthest = 0, 0
        for (begin, nbytes), key in sorted((a.extent, k) for k, (a, _) in self._on_host.items()):
            if begin < reach:
                found |= {key, furthest}
            reach, furthest = max((reach, furthest), (begin + nbytes, key))
        return found


def _is_worth_copying(value: object, array: Array) -> bool:
    if type(value) is not np.ndarray or array.immutable or array.pinned:
        return False
    return array.dtype.isnative and array.nbytes <= LARGEST_SNAPSHOT


def _is_shared_memory(value: object) -> bool:
    # Only looks: a property may compute, as a picture's `__array_interface__` decodes it.
    if isinstance(value, (np.ndarray, Pointer, *BUFFERS)) or hasattr(type(value), "__dlpack__"):
        return True
    return inspect.getattr_static(value, "__cuda_array_interface__", None) is not None
