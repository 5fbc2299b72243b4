"""The tuples, lists, mappings and dataclasses that hold a function's arguments and results."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from aiogpu._work.containers import refilled
from aiogpu._work.values import Mismatch

Path = tuple[Any, ...]


@dataclasses.dataclass(frozen=True, slots=True)
class Tree:
    """A container without its leaves. None stands for a leaf, here and for a whole tree."""

    kind: type
    keys: tuple[Any, ...] | None
    """None for a sequence."""
    children: tuple["Tree | None", ...]
    build: Callable[[list[Any]], Any]

    @property
    def leaf_count(self) -> int:
        return sum(1 if each is None else each.leaf_count for each in self.children)


def flatten(value: Any, leaves: list[tuple[Path, Any]], path: Path = ()) -> Tree | None:
    """Adds each leaf to `leaves`."""
    if (items := _items(value)) is None:
        leaves.append((path, value))
        return None
    children = tuple(flatten(each, leaves, (*path, key)) for key, each in items.items())
    keys = None if isinstance(value, tuple | list) else tuple(items)
    return Tree(type(value), keys, children, _builder(value, items))


def unflatten(tree: Tree | None, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    return tree.build([next(leaves) if c is None else unflatten(c, leaves) for c in tree.children])


def leaves_like(
    tree: Tree | None, value: Any, name: Callable[[Path], str], path: Path
) -> list[Any]:
    """The leaves of a value that must have this structure, in the tree's order."""
    if tree is None:
        return [value]
    items, keys = _items(value), tree.keys or range(len(tree.children))
    if items is None or isinstance(value, tuple | list) != (tree.keys is None):
        found, wanted = type(value).__name__, tree.kind.__name__
        raise Mismatch(f"{name(path)} has type {found}, but its example had type {wanted}.")
    problems = [f"{name((*path, key))} is missing" for key in keys if key not in items]
    problems += [f"there is no {name((*path, key))}" for key in items if key not in keys]
    if problems:
        raise Mismatch(f"{', and '.join(problems)}. Pass the same arguments as the examples.")
    pairs = zip(keys, tree.children, strict=True)
    return [
        leaf for key, child in pairs for leaf in leaves_like(child, items[key], name, (*path, key))
    ]


def _items(value: Any) -> Mapping[Any, Any] | None:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else None


def _builder(value: Any, items: Mapping[Any, Any]) -> Callable[[list[Any]], Any]:
    """It must not keep the leaves, which may be a capture's own memory."""
    kind, keys = type(value), tuple(items)
    if kind in (tuple, list):
        return kind
    if dataclasses.is_dataclass(value):
        entries: list[str] = (
            [key for key in value if key in keys] if isinstance(value, dict) else []
        )
        return functools.partial(_new_dataclass, kind, keys, entries)
    if isinstance(value, Mapping) and (kind is dict or not hasattr(kind, "__setitem__")):
        return lambda leaves: dict(zip(keys, leaves, strict=True))
    return functools.partial(refilled, refilled(value, [None] * len(keys)))


def _new_dataclass(kind: Any, names: Path, entries: list[str], leaves: list[Any]) -> Any:
    """Without its constructor, which has run already. transformers' outputs are dicts as well."""
    made = kind.__new__(kind)
    for name, leaf in zip(names, leaves, strict=True):
        object.__setattr__(made, name, leaf)
    base: Any = collections.OrderedDict if isinstance(made, collections.OrderedDict) else dict
    for name in entries:
        base.__setitem__(made, name, getattr(made, name))
    return made
