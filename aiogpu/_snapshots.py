"""Keeps an item of a batcher or a pipeline as it was given, although its giver may refill it.

What the giver can still reach is copied. The receiver may mean to change the item in place, so its
changes are written back later. An array that is too large to copy, or is on a device, is *lent*.
"""

import array
import copy
import dataclasses
import mmap
import sys
from collections import deque
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from aiogpu._errors import ArgumentError
from aiogpu._work.arrays import loaded
from aiogpu._work.containers import SCALARS, map_leaves

MOST_COPIED = 8 << 20  # the copying holds the loop up for a few milliseconds at this size
IMMUTABLE = SCALARS | {bytes}
_SAMPLES = 1024
# What sys.getrefcount says of an object that has one holder: the call itself has a reference too.
_ONE_HOLDER = 2


class Copy:
    """An array or a container, with the copy that stands in for it."""

    def __init__(self, original: Any, stand_in: Any, earlier: "dict[int, Copy]") -> None:
        self.original, self.stand_in = original, stand_in
        self.is_array = (parts := _parts(stand_in)) is None
        self._inner = (
            {i: earlier[i] for i in map(id, parts.values()) if i in earlier} if parts else {}
        )
        self._parts = parts, _parts(original)  # also keeps the ids in the states unique
        self._given = _state(stand_in)
        self._before = self._given if self.is_array else _state(original)

    def undo_changes(self) -> None:
        if self._has_changed():
            if self.is_array:
                host = _on_host(self.stand_in)
                host[...] = np.frombuffer(self._given, host.dtype).reshape(host.shape)
            else:
                _set_parts(self.stand_in, self._parts[0])

    def write_back(self, owner: str, recent: deque[int]) -> None:
        """Unless the giver has refilled the original. `recent` remembers the latest writes."""
        if not self._has_changed():
            return
        state, found = _state(self.stand_in), _state(self.original)
        if found == self._before:
            if (parts := _parts(self.stand_in)) is not None:
                for name, each in parts.items():
                    parts[name] = (
                        self._inner[id(each)].original if id(each) in self._inner else each
                    )
                _set_parts(self.original, parts)
            elif isinstance(self.original, bytearray | array.array):
                self.original[:] = self.stand_in
            else:
                _on_host(self.original)[...] = _on_host(self.stand_in)
            recent.append(hash((self._key(), _state(self.original))))
        # A buffer that is refilled with the same values gets the same changes twice.
        elif hash((self._key(), found)) in recent and not (self.is_array and found == state):
            raise ArgumentError(
                f"{owner}: several items hold the same {type(self.original).__name__}, and each "
                "changed its own copy of it. Keep what they share out of the items, for example "
                "in a closure."
            )

    def _has_changed(self) -> bool:
        if self.is_array and (host := _on_host(self.stand_in)).flags.c_contiguous:
            # Unlike ==, this compares bytes with any buffer, so nothing more is copied.
            return host.nbytes != len(self._given) or not self._given.startswith(host)
        return bool(_state(self.stand_in) != self._given)

    def _key(self) -> int:
        """Equal for two copies of one object, if it did not change between them."""
        return hash((id(self.original), self._before, *map(Copy._key, self._inner.values())))


class Snapshot:
    """`value` is `box[0]` with stand-ins. The box lets us count who else holds the item.

    `inputs` are what `members` gave for the giver's own argument, which is already ours.
    """

    def __init__(self, box: list[Any], inputs: Collection[Any] = ()) -> None:
        self._copies: dict[int, Copy] = {}
        self.lent: list[Any] = []
        self._inputs = {id(x) for each in inputs for x in (each, _base(each)) if x is not None}
        self._taken: dict[int, Any] = {}
        self.value = self._take(box, 0, shared=False)
        self.copies = list(self._copies.values())

    def is_in_use_by(self, value: Any) -> bool:
        """Whether `value` may lead to a stand-in or to a lent array."""
        ours = [*self.lent, *(each.stand_in for each in self.copies)]
        return any(_may_lead_to(member, each) for member in members(value) for each in ours)

    def _take(self, holder: Any, key: Any, shared: bool) -> Any:
        shared = shared or sys.getrefcount(_part(holder, key)) > _ONE_HOLDER
        value = _part(holder, key)
        if id(value) not in self._taken:
            self._taken[id(value)] = value  # which is what a cycle gets
            is_input = id(value) in self._inputs
            if _is_container(value):
                self._taken[id(value)] = self._take_container(value, shared and not is_input)
            elif _is_array(value) and not is_input and id(_base(value)) not in self._inputs:
                self._taken[id(value)] = self._take_array(value, shared)
        return self._taken[id(value)]

    def _take_container(self, container: Any, shared: bool) -> Any:
        keys = [key for key, each in _parts(container).items() if type(each) not in IMMUTABLE]
        taken = {key: self._take(container, key, shared) for key in keys}
        changed = any(each is not _part(container, key) for key, each in taken.items())
        # An object may be known by its identity, so it is copied only for the sake of a part.
        if not changed and not (shared and isinstance(container, list | dict)):
            return container
        parts = _parts(container) | taken
        if isinstance(container, tuple):
            return getattr(container, "_make", tuple)(parts.values())
        stand_in = copy.copy(container) if shared else container
        _set_parts(stand_in, parts)
        return self._record(container, stand_in) if shared else container

    def _take_array(self, value: Any, shared: bool) -> Any:
        if _never_changes(value) or not (shared or _shares_memory(value)):
            return value
        if (stand_in := _copied(value)) is not value:
            return self._record(value, stand_in)
        self.lent.append(value)
        return value

    def _record(self, original: Any, stand_in: Any) -> Any:
        self._copies[id(stand_in)] = Copy(original, stand_in, self._copies)
        return stand_in


def with_copied_arrays(value: Any) -> Any:
    """For a value that is handed on for good, so that nothing is written back."""
    return map_leaves(value, _copied)


def fingerprint(arrays: Iterable[Any]) -> list[bytes]:
    """Values from all over each host array, which a refill is all but sure to change."""
    hosts = [host for host in map(_on_host, arrays) if host is not None]
    return [host.flat[:: host.size // _SAMPLES | 1].tobytes() for host in hosts]


def members(value: Any) -> list[Any]:
    """The value and all that its containers hold, without what is plainly immutable."""
    found, waiting = {}, [value]
    while waiting:
        if type(each := waiting.pop()) not in IMMUTABLE and id(each) not in found:
            found[id(each)] = each
            waiting += (_parts(each) or {}).values()
    return list(found.values())


def _is_container(value: Any) -> bool:
    if isinstance(value, tuple):
        return type(value) is tuple or hasattr(value, "_make")
    return isinstance(value, (list, dict)) or (
        hasattr(value, "__dataclass_fields__") and not isinstance(value, type)
    )


def _parts(value: Any) -> Any:
    """A new dict of a container's parts, or None for anything else."""
    if type(value) is np.ndarray or not _is_container(value):
        return None
    if isinstance(value, dict | list | tuple):
        return dict(value.items() if isinstance(value, dict) else enumerate(value))
    return {field.name: _part(value, field.name) for field in dataclasses.fields(value)}


def _part(container: Any, key: Any) -> Any:
    if isinstance(container, (dict, list, tuple)):
        return container[key]
    return getattr(container, key, None)


def _set_parts(container: Any, parts: Any) -> None:
    if isinstance(container, list):
        container[:] = parts.values()
    elif isinstance(container, dict):
        for key in container.keys() - parts.keys():
            del container[key]
        for key, each in parts.items():
            container[key] = each
    else:
        for name, each in parts.items():
            object.__setattr__(container, name, each)  # a frozen dataclass too


def _state(value: Any) -> Any:
    """Is equal for as long as an array's values, or a container's own parts, stay the same."""
    if (parts := _parts(value)) is None:
        return _on_host(value).tobytes()
    return (*parts, *map(id, parts.values()))


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "__dlpack__") or _on_host(value) is not None


def _on_host(value: Any) -> Any:
    """A NumPy view of a host array, or None."""
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if isinstance(value, bytearray | memoryview | array.array):
        return np.asarray(memoryview(value))
    if isinstance(value, loaded("torch", "Tensor")):
        try:
            return value.numpy()
        except (TypeError, RuntimeError):  # on a device, with a gradient, or of bfloat16
            pass
    return None


def _copied(value: Any) -> Any:
    """The value itself, unless it is a host array that is small enough."""
    if (host := _on_host(value)) is None or host.nbytes > MOST_COPIED:
        return value
    if isinstance(value, memoryview):
        return memoryview(host.copy())
    if isinstance(value, np.ndarray):
        copied = value.copy("K")
        copied.flags.writeable = value.flags.writeable
        return copied
    return copy.copy(value) if isinstance(value, bytearray | array.array) else value.clone()


def _base(value: Any) -> Any:
    """The object whose memory a view shows, or None."""
    if isinstance(value, np.ndarray):
        return value.base
    if isinstance(value, memoryview):
        return value.obj
    return getattr(value, "base", getattr(value, "_base", None)) if _is_array(value) else None


def _never_changes(value: Any) -> bool:
    while (base := _base(value)) is not None:
        value = base
    return isinstance(value, (bytes, mmap.mmap)) and memoryview(value).readonly


def _shares_memory(value: Any) -> bool:
    """Whether others may reach the memory of an array that they do not hold itself."""
    if isinstance(value, np.ndarray):
        if not (
            value.flags.owndata or (type(value.base) is np.ndarray and value.base.flags.owndata)
        ):
            return True
    elif _on_host(value) is not None:  # a memoryview or a tensor does not tell
        return not isinstance(value, bytearray | array.array)
    return _base(value) is not None and sys.getrefcount(_base(value)) > _ONE_HOLDER


def _may_lead_to(member: Any, ours: Any) -> bool:
    if member is ours or _is_container(member) or isinstance(member, np.number | np.bool_):
        return member is ours
    if not _is_array(member):
        return True  # we cannot see inside it
    if not _is_array(ours):
        return False
    first, second = _on_host(member), _on_host(ours)
    if first is None or second is None:
        return first is second
    return bool(np.may_share_memory(first, second))
