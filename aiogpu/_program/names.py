"""Kernel names: their one spelling, whether they can exist, and which ones a compiler takes."""

import difflib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from aiogpu._errors import ArgumentError, CompileError
from aiogpu._program.compiling.probe import blamed
from aiogpu._program.source import Source

Built = TypeVar("Built")

# A name is written into the source, so it may hold nothing that could end the expression.
_NAME = re.compile(r"(?!\d)[\w$]+(?:::[\w$]+)*(?P<arguments><[\w :,<>*&+\-.()\[\]]*>)?")
_CLOSING = {")": "(", "]": "[", ">": "<"}


class UnknownKernel(ArgumentError, KeyError):
    """The module has no kernel of that name."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would show the message in quotes


def canonical(name: str) -> str:
    """One spelling for `scale<float,4>` and `scale < float, 4 >`."""
    tight = re.sub(r" ?([^\w$ ]) ?", r"\1", " ".join(name.split()))
    return tight.removeprefix("::").replace(",", ", ")


def is_instance(name: str) -> bool:
    return "<" in name


def resolve(source: Source, name: object) -> str:
    """The canonical form of `name`. Raises `UnknownKernel` if it is certainly not in `source`."""
    if not isinstance(name, str):
        raise UnknownKernel(f"A kernel's name is a str, not {name!r}. {_hint(source, '')}")
    for image in source.images:
        for listed, entry in image.entries.items():
            if name in (listed, entry.symbol):
                return listed
    name = canonical(name)
    if name in source.kernel_names or (_is_well_formed(name) and _may_exist(source, name)):
        return name
    raise unknown_kernel(source, name)


def is_declared(source: Source, name: str) -> bool:
    """Whether the source visibly has this kernel, or the template that it is an instance of."""
    declaration = source.outline.kernels.get(name.partition("<")[0])
    return name in source.kernel_names or (
        declaration is not None and declaration.template == is_instance(name)
    )


def unknown_kernel(source: Source, name: str, known: Iterable[str] = ()) -> UnknownKernel:
    declaration = source.outline.kernels.get(name)
    if declaration is not None and declaration.template:
        return UnknownKernel(
            f"{name!r} in {source.name} is a template. Name an instance, such as '{name}<float>'."
        )
    return UnknownKernel(f"{source.name} has no kernel {name!r}. {_hint(source, name, known)}")


def closest(name: str, known: Sequence[str], noun: str) -> str:
    """A sentence that offers the nearest of `known`."""
    if not known:
        return f"It has no {noun}."
    stem = name.partition("<")[0].rpartition("::")[2]
    near = [other for other in known if other.partition("<")[0].rpartition("::")[2] == stem]
    near = list(dict.fromkeys(near + difflib.get_close_matches(name, known)))
    if near:
        return f"Did you mean {' or '.join(map(repr, near[:3]))}?"
    more = f" and {len(known) - 10} more" if len(known) > 10 else ""
    return f"Its {noun} are {', '.join(map(repr, known[:10]))}{more}."


def build_with_valid_names(names: Sequence[str], build: Callable[[Sequence[str]], Built]) -> Built:
    """Call `build` with as many of `names` as compile, so that one bad name spoils no others.

    A name can be bad because it is mistyped, switched off by an `#if`, or a template instance
    that does not compile. A fault in the source itself raises.
    """
    while True:
        try:
            return build(names)
        except CompileError as error:
            bad = blamed(error.log, names)
            if not bad and not any(map(is_instance, names)):
                raise
        if not bad:
            # An error inside a template's body does not point at the name that asked for it.
            build([name for name in names if not is_instance(name)])
            bad = [name for name in names if is_instance(name) and not _builds(name, build)]
        if not bad:
            return build(names)
        names = [name for name in names if name not in bad]


def _builds(name: str, build: Callable[[Sequence[str]], object]) -> bool:
    try:
        build([name])
    except CompileError:
        return False
    return True


def _hint(source: Source, name: str, known: Iterable[str] = ()) -> str:
    templates = [f"{key}<...>" for key, kernel in source.outline.kernels.items() if kernel.template]
    return closest(name, list(dict.fromkeys([*source.kernel_names, *known, *templates])), "kernels")


def _is_well_formed(name: str) -> bool:
    match = _NAME.fullmatch(name)
    if match is None:
        return False
    opened: list[str] = []
    for index, character in enumerate(match["arguments"] or ""):
        if index and not opened:
            return False
        if character in "<>" and opened[-1:] == ["("]:
            continue  # a comparison or a shift
        if character in "([<":
            opened.append(character)
        elif character in _CLOSING and opened.pop() != _CLOSING[character]:
            return False
    return not opened


def _may_exist(source: Source, name: str) -> bool:
    if source.text is None:
        return not source.kernel_names
    if is_declared(source, name):
        return True
    outline, base = source.outline, name.partition("<")[0]
    if base in outline.kernels:
        return False
    stem = base.rpartition("::")[2]
    if outline.has_aliases and any(key.rpartition("::")[2] == stem for key in outline.kernels):
        return True
    texts = (source.text, *source.headers.values(), *source.options)
    word = re.compile(rf"##|(?<!\w){re.escape(stem)}(?!\w)")
    return source.computed_includes or (not outline.complete and any(map(word.search, texts)))
