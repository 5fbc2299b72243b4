"""Walks the tuples, lists and dicts that hold a function's arguments and results."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any

SCALARS: frozenset[type] = frozenset({bool, complex, float, int, str, type(None)})
_ONLY_NONE: frozenset[type] = frozenset({type(None)})


def map_leaves(value: Any, convert: Callable[[Any], Any], *, skip_scalars: bool = True) -> Any:
    """Convert what is inside, except None. A container that does not change is not copied."""
    return _map(value, convert, SCALARS if skip_scalars else _ONLY_NONE, set())


def _map(
    value: Any, convert: Callable[[Any], Any], skipped: frozenset[type], enclosing: set[int]
) -> Any:
    if type(value) in skipped or id(value) in enclosing:
        return value
    if not isinstance(value, tuple | list | dict):
        return convert(value)
    before = list(value.values() if isinstance(value, dict) else value)
    if skipped.issuperset(map(type, before)):
        return value
    enclosing.add(id(value))
    after = [_map(each, convert, skipped, enclosing) for each in before]
    enclosing.remove(id(value))
    if all(new is old for new, old in zip(after, before, strict=True)):
        return value
    return refilled(value, after)


def refilled(container: Any, items: list[Any]) -> Any:
    """A copy with other items. A subclass is kept, whatever its constructor takes."""
    if not isinstance(container, Mapping):
        with contextlib.suppress(TypeError, ValueError):
            changed: Any = type(container)(items)
            if list(map(id, changed)) == list(map(id, items)):
                return changed
    if isinstance(container, tuple):
        changed = tuple.__new__(type(container), items)
        getattr(changed, "__dict__", {}).update(getattr(container, "__dict__", {}))
        return changed
    changed = copy.copy(container)
    keys = container if isinstance(container, Mapping) else range(len(items))
    for key, item in zip(keys, items, strict=True):
        changed[key] = item
    return changed
