"""The objects that a function plainly names, which is all that can be known before it runs."""

import functools
from collections.abc import Iterable
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from aiogpu._work.containers import SCALARS

# `run` pays for this at each call, and a longer container is data rather than settings.
_MOST_ITEMS = 64
_DEPTH = 3


class Holder:
    """One of aiogpu's own objects, through which a user's function reaches arrays."""

    _held: dict[str, Any]


def named_by(function: object) -> list[Any]:
    """Its closure, defaults and globals, and what their attributes and items hold."""
    found: list[object] = []
    seen: set[int] = set()
    left: list[tuple[Any, tuple[str, ...], int]] = [(function, (), _DEPTH)]
    for value, names, depth in left:
        if id(value) in seen:
            continue
        seen.add(id(value))
        kind = type(value)
        parts: Iterable[object] = ()
        if kind is FunctionType:
            names = _names_in(value.__code__)
            parts = _variables_of(value, names)
        elif kind is MethodType or kind is BuiltinMethodType:
            method = getattr(value, "__func__", None)
            names = _names_in(method.__code__) if type(method) is FunctionType else ()
            parts = value.__self__, method
        elif kind is functools.partial:
            parts = value.func, *value.args, *value.keywords.values()
        else:
            if kind is not ModuleType:
                found.append(value)
            if depth:
                parts, depth = _contents_of(value, names), depth - 1
        for each in parts:
            if type(each) not in SCALARS:
                left.append((each, names, depth))
    return found


def _variables_of(function: FunctionType, names: tuple[str, ...]) -> list[object]:
    scope, found = function.__globals__, list(function.__defaults__ or ())
    if function.__kwdefaults__:
        found += function.__kwdefaults__.values()
    for cell in function.__closure__ or ():
        try:  # noqa: SIM105, since `suppress` would double the time
            found.append(cell.cell_contents)
        except ValueError:  # it is empty
            pass
    for name in names:
        # Another module's function is a library's, which knows nothing of the caller's arrays.
        if type(each := scope.get(name)) is not FunctionType or each.__globals__ is scope:
            found.append(each)
    return found


def _contents_of(value: Any, names: tuple[str, ...]) -> Iterable[object]:
    kind = type(value)
    if issubclass(kind, Holder):
        return tuple(value._held.values())
    if kind in (tuple, list, dict):
        return () if len(value) > _MOST_ITEMS else tuple(value.values() if kind is dict else value)
    if not names or not kind.__dictoffset__:
        return ()
    try:
        scope = object.__getattribute__(value, "__dict__")  # which runs none of the object's code
    except AttributeError:
        return ()
    return [each for name in names if type(each := scope.get(name)) is not FunctionType]


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[str, ...]:
    nested = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return tuple(set(code.co_names).union(*nested))
