"""Adds to a signature what only the source's text shows about how its parameters are used."""

import re
from collections.abc import Sequence
from dataclasses import replace

from aiogpu._program.scan import Outline
from aiogpu._program.signature import Members, Parameter, Signature

_ASSIGNMENT = re.compile(r"(?:\. \w+ )*= (?!=)")
_MAX_NESTING = 8


def with_usage(signature: Signature, outline: Outline) -> Signature:
    declaration = outline.kernels.get(signature.name.partition("<")[0])
    body = () if declaration is None else declaration.body

    def described(parameter: Parameter) -> Parameter:
        if parameter.kind == "struct":
            words = re.findall(r"\w+", parameter.type_name.partition("<")[0])
            members, has_pointer = _members(outline, words[-1] if words else "")
            has_pointer |= any(each.kind == "void" for each in parameter.fields)
            parameter = replace(parameter, members=members, holds_pointers=has_pointer)
        elif parameter.lanes > 1:
            axes = "xyzw"[: parameter.lanes]
            parameter = replace(parameter, members=tuple((axis, ()) for axis in axes))
        if parameter.pointer_depth > 1:
            return replace(parameter, holds_pointers=True)
        name = parameter.name
        if name and parameter.pointer_depth and not {name, "#"} & outline.macro_words:
            places = [index for index, token in enumerate(body) if token == name]
            if places and all(_is_store(body, each) for each in places):
                return replace(parameter, only_stored=True)
        return parameter

    return Signature(signature.name, tuple(map(described, signature.parameters)))


def _members(outline: Outline, struct: str, depth: int = 0) -> tuple[Members, bool]:
    """The struct's members, and whether there is a pointer among them at any depth."""
    members, has_pointer = [], False
    for member in outline.structs.get(struct, ()) if depth < _MAX_NESTING else ():
        inner = ((), True) if member.is_pointer else _members(outline, member.type, depth + 1)
        members.append((member.name, inner[0]))
        has_pointer |= inner[1]
    return tuple(members), has_pointer


def _is_store(body: Sequence[str], at: int) -> bool:
    """Whether the pointer at `at` is in `p[...] =`, `*p =` or `*(p + ...) =`, or sets a member."""
    before, after = tuple(body[max(at - 2, 0) : at]), tuple(body[at + 1 : at + 2])
    if before[-1:] == ("*",):
        return after == ("=",) and body[at + 2 : at + 3] != ("=",)
    if after == ("[",):
        end = _end_of_group(body, at + 1)
    elif before == ("*", "(") and after == ("+",):
        end = _end_of_group(body, at - 1)
    else:
        return False
    return _ASSIGNMENT.match(" ".join(body[end : end + 2 * _MAX_NESTING])) is not None


def _end_of_group(tokens: Sequence[str], opening: int) -> int:
    depth = 0
    for index in range(opening, len(tokens)):
        depth += (tokens[index] in "([") - (tokens[index] in ")]")
        if not depth:
            return index + 1
    return len(tokens)
