"""Breaks what a `Watch` reports into changes of single names and entries."""

import enum
import itertools
from collections.abc import Iterator
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from aiogpu._capture.guard.state import Kind, Place, Subject
from aiogpu._pump import ABSENT
from aiogpu._work.arrays import loaded

_BY_VALUE = (bool, bytes, complex, float, int, str, range, slice, np.generic, np.dtype, enum.Enum)


class Change(NamedTuple):
    subject: Subject
    place: Place
    old: Any
    new: Any
    key: object = None
    """In a dict."""


def changes_of(subject: Subject, old: Any, new: Any) -> Iterator[Change]:
    """Also gives a value that was replaced by an equal one."""
    place = subject.place
    if subject.kind is Kind.NAMES:
        for key, before, after in zip(subject.keys, old, new, strict=True):
            if before is not after:
                yield Change(subject, place.attribute(key), before, after)
    elif subject.kind is Kind.DICT:
        old, new = _as_dict(old), _as_dict(new)
        for key in old | new:
            before, after = old.get(key, ABSENT), new.get(key, ABSENT)
            if before is not after:
                yield Change(subject, place.item(key), before, after, key)
        if old.keys() == new.keys() and list(old) != list(new):
            yield Change(subject, place, tuple(old), tuple(new))
    elif subject.kind is Kind.ITEMS:
        for index, (before, after) in enumerate(itertools.zip_longest(old, new, fillvalue=ABSENT)):
            if before is not after:
                yield Change(subject, place.item(index), before, after)
    else:
        yield Change(subject, place, old, new)


def _as_dict(contents: set[object] | list[object]) -> dict[object, object]:
    if isinstance(contents, set):
        return dict.fromkeys(contents)
    return dict(zip(contents[::2], contents[1::2], strict=True))


def are_equal(old: Any, new: Any, depth: int = 4) -> bool:
    """Whether a function could tell them apart only by identity."""
    kind = type(old)
    if old is new or kind is not type(new) or not depth:
        return old is new
    if issubclass(kind, dict):
        old, new = list(old.items()), list(new.items())
    if issubclass(kind, tuple | list | dict):
        return len(old) == len(new) and all(
            are_equal(a, b, depth - 1) for a, b in zip(old, new, strict=True)
        )
    if issubclass(kind, (*_BY_VALUE, loaded("torch", "device"))):
        return repr(old) == repr(new) and (old == new or old != old)  # -0.0 and NaN
    return kind in (MethodType, frozenset, set) and bool(old == new)


def is_setting(value: object) -> bool:
    """Whether it is a plain value, which leads to no further state."""
    return value is None or value is ABSENT or issubclass(type(value), _BY_VALUE)


def is_mutable(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(is_mutable, value))
    return isinstance(value, list | dict | set)
