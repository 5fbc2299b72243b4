"""Finds the device memory that a function reaches by itself, such as a model's weights.

A graph holds only addresses. If the user drops or replaces such an array, the graph must go on
reading the old one, rather than whatever is put in its place.
"""

import builtins
import collections
import gc
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from aiogpu._libraries import library_of

# A model is a few thousand objects, but a bound method may lead to the whole application.
_MOST_OBJECTS = 200_000
_LEAD_NOWHERE = (bytes, float, int, str, type, CodeType, FrameType, ModuleType)


def reachable_memory(function: object) -> list[object]:
    found: list[object] = []
    seen, left = {id(function): function}, collections.deque([function])
    while left and len(seen) < _MOST_OBJECTS:
        value: Any = left.popleft()
        if (memory := library_of(value).memory_of(value)) is not None:
            found.append(memory)
        else:
            for each in _referents(value):
                if id(each) not in seen and not issubclass(type(each), _LEAD_NOWHERE):
                    seen[id(each)] = each
                    left.append(each)
    return found


def _referents(value: object) -> list[object]:
    referents = gc.get_referents(value)
    if type(value) is not FunctionType:
        return referents
    names, scope = _names_in(value.__code__), value.__globals__
    own = [each for each in referents if each is not scope and each is not vars(builtins)]
    return own + [scope[name] for name in names if name in scope]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
