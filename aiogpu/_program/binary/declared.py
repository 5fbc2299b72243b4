"""Signatures for kernels that come without source: declared by the user, or sizes alone."""

import re
from collections.abc import Sequence
from dataclasses import replace

from aiogpu._errors import ArgumentError
from aiogpu._program.scan import split_list, strip_comments, tokenize
from aiogpu._program.signature import Kind, Parameter, Signature

_Layout = tuple[Kind, int, int, int]  # kind, size, alignment, lanes
_IGNORED = {"volatile", "restrict", "__restrict", "__restrict__", "__grid_constant__"}
_INTEGER_WORDS = {"signed", "unsigned", "char", "short", "int", "long"}
_LIBRARY_PREFIX = re.compile(r"^(?:(?:cuda|std|thrust|_\w+|THRUST\w+)::)+")


def _known_types() -> dict[str, _Layout]:
    scalars: list[tuple[Kind, int, str]] = [
        ("bool", 1, "bool"),
        ("float", 2, "half __half"),
        ("float", 4, "float"),
        ("float", 8, "double"),
        ("bfloat16", 2, "nv_bfloat16 __nv_bfloat16"),
        ("complex", 8, "complex<float>"),
        ("complex", 16, "complex<double>"),
        ("int", 8, "ptrdiff_t intptr_t ssize_t"),
        ("uint", 8, "size_t uintptr_t cudaTextureObject_t cudaSurfaceObject_t"),
    ]
    stems: list[tuple[Kind, int, str]] = [("float", 4, "float"), ("float", 8, "double")]
    for size, stem in ((1, "char"), (2, "short"), (4, "int"), (8, "long"), (8, "longlong")):
        scalars += [("int", size, f"int{8 * size}_t"), ("uint", size, f"uint{8 * size}_t")]
        stems += [("int", size, stem), ("uint", size, f"u{stem}")]
    types = {name: (kind, size, size, 1) for kind, size, names in scalars for name in names.split()}
    for kind, size, stem in stems:
        for lanes in (1, 2, 3, 4):
            alignment = size if lanes == 3 else min(size * lanes, 16)
            types[f"{stem}{lanes}"] = (kind, size * lanes, alignment, lanes)
    types["half2"] = types["__half2"] = ("float", 4, 4, 2)
    types["nv_bfloat162"] = types["__nv_bfloat162"] = ("bfloat16", 4, 4, 2)
    types["cuComplex"] = types["cuFloatComplex"] = types["float2"]
    types["cuDoubleComplex"] = types["double2"]
    types["dim3"] = types["uint3"]
    types["void"] = ("void", 0, 1, 1)
    types["aiogpu::cancel_token"] = ("token", 32, 8, 1)
    return types


_TYPES = _known_types()


def opaque(size: int, alignment: int = 0) -> Parameter:
    return Parameter(None, f"<{size} bytes>", "opaque", size, alignment or min(size & -size, 8))


def advice(signature: Signature) -> str:
    """The error for a kernel with opaque parameters, with a declaration that has their sizes."""
    guesses = {1: "char", 2: "short", 4: "int", 8: "float*"}
    listed = ", ".join(
        f"{guesses.get(each.size, 'struct Value') if each.kind == 'opaque' else each.type_name} "
        f"arg{index}"
        for index, each in enumerate(signature.parameters, start=1)
    )
    return (
        f"{signature}: the compiled code does not show these parameters' types, so the arguments "
        "cannot be checked. Correct the types in this declaration, and launch what it returns: "
        f'aiogpu.as_kernel(kernel, signature="{listed}")'
    )


def parse(name: str, text: str) -> Signature:
    """Read a C parameter list. A struct by value has size 0 until `fit` gives it the real one."""
    tokens = tokenize(strip_comments(text))
    if tokens[:1] == ["("] and tokens[-1] == ")":
        tokens = tokens[1:-1]
    parameters = []
    for index, piece in enumerate([] if tokens == ["void"] else split_list(tokens), start=1):
        parameter = _parse_parameter([token for token in piece if token not in _IGNORED])
        if parameter is None:
            raise ArgumentError(
                f"Cannot read parameter {index}, {' '.join(piece)!r}, of the signature declared "
                f"for {name!r}. Use C's and CUDA's own types, or 'struct Name' for any other."
            )
        parameters.append(parameter)
    names = [parameter.name for parameter in parameters if parameter.name]
    if len(set(names)) != len(names):
        raise ArgumentError(f"The signature declared for {name!r} repeats a name. Rename one.")
    return Signature(name, tuple(parameters))


def fit(declared: Signature, real: Signature) -> Signature:
    """Check a declared signature against what the compiled code shows."""
    problem = f"The declared signature {declared} does not match the compiled kernel:"
    if len(declared.parameters) != len(real.parameters):
        raise ArgumentError(
            f"{problem} it has {len(declared.parameters)} parameters, but the kernel takes "
            f"{len(real.parameters)}. Correct the declaration."
        )
    fitted = []
    pairs = zip(declared.parameters, real.parameters, strict=True)
    for index, (stated, actual) in enumerate(pairs, start=1):
        if stated.kind == "struct" and not stated.pointer_depth:
            stated = replace(stated, element_size=actual.size, element_alignment=actual.alignment)
        if stated.size != actual.size or (_is_float(actual) and not _is_float(stated)):
            takes = f"a {actual.type_name}" if _is_float(actual) else f"{actual.size} bytes"
            raise ArgumentError(
                f"{problem} parameter {index} '{stated}' has {stated.size} bytes, but the kernel "
                f"takes {takes} there. Correct the declaration."
            )
        fitted.append(stated)
    return Signature(declared.name, tuple(fitted))


def _is_float(parameter: Parameter) -> bool:
    return parameter.kind == "float" and not parameter.pointer_depth and parameter.lanes == 1


def _parse_parameter(tokens: list[str]) -> Parameter | None:
    if tokens[-2:] == ["[", "]"] and len(tokens) > 3:
        tokens = [*tokens[:-3], "*", tokens[-3]]
    unnamed = _parse_type(tokens)
    if unnamed is not None or not tokens or not tokens[-1].isidentifier():
        return unnamed
    if tokens[-1] in ("double", "float", "__int128"):
        return None  # `long double` is not a long named "double"
    named = _parse_type(tokens[:-1])
    return None if named is None else replace(named, name=tokens[-1])


def _parse_type(tokens: list[str]) -> Parameter | None:
    # Level 0 is the element, and each later level holds the qualifiers of a pointer.
    levels = [level.split() for level in " ".join(tokens).split("*")]
    if len(levels) > 9 or any(word != "const" for level in levels[1:] for word in level):
        return None
    depth = len(levels) - 1
    words = [word for word in levels[0] if word != "const"]
    layout = _layout(words)
    if layout is None or (layout[0] == "void" and not depth):
        return None
    kind, size, alignment, lanes = layout
    element = re.sub(r" ?(::|<|>) ?", r"\1", " ".join(words[kind == "struct" :]))
    return Parameter(
        name=None,
        type_name=("const " if depth and "const" in levels[0] else "") + element + "*" * depth,
        kind=kind,
        element_size=size,
        element_alignment=alignment,
        lanes=lanes,
        pointer_depth=depth,
        const=depth > 0 and "const" in levels[depth - 1],
    )


def _layout(words: Sequence[str]) -> _Layout | None:
    if words and _INTEGER_WORDS.issuperset(words):
        size = 1 if "char" in words else 2 if "short" in words else 8 if "long" in words else 4
        return ("uint" if "unsigned" in words else "int", size, size, 1)
    spelled = re.sub(r" ?(::|<|>) ?", r"\1", " ".join(words))
    if re.fullmatch(r"struct \w+(::\w+)*", spelled):
        return ("struct", 0, 1, 1)
    return _TYPES.get(_LIBRARY_PREFIX.sub("", spelled))
