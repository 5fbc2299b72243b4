"""Gets exact kernel signatures from the compiler, be it NVRTC or the host's.

Compile `translation_unit(source, names)`. It defines the type `signature_type(i)` for `names[i]`.
Give that type's mangled name (`typeid(...).name()`), or that of `report_expression(i)` under
NVRTC, to `decode`. CUDA's vector and half types must be global structs under their usual names.
"""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from aiogpu._errors import CompileError
from aiogpu._program.binary.mangling import demangle, split_types
from aiogpu._program.signature import Field, Kind, Parameter, Signature
from aiogpu._program.source import Source, line_marker

OPTIONS_FILE = "<options>"

_KINDS: tuple[Kind, ...] = (
    "struct", "void", "bool", "int", "uint", "float", "bfloat16", "complex", "token", "int",
)  # fmt: skip
_PLAIN_CHAR = 9
_CODES = re.compile(r"12aiogpu_codesIJ((?:Ly\d{1,20}E)*)EE")
_RUNS = re.compile(r"(?<=11aiogpu_runsIJ)(?:Ly\d{1,20}E)*")
_ELEMENTS = re.compile(r"aiogpu_codes<[^>]*>, (.*)>")
_INLINE_NAMESPACE = re.compile(r"(?<=::)(?:THRUST_\w+_NS|_V_\d\w+|__\d+)::")


@functools.cache
def prelude() -> str:
    """What precedes every source. Appended instead, it would meet the user's macros."""
    here = Path(__file__).parent
    return "".join(
        line_marker(f"<aiogpu {name}>") + (here / name).read_text(encoding="utf-8")
        for name in ("cancel_token.cuh", "probe.cuh", "fields.cuh")
    )


def epilogue(names: Sequence[str]) -> str:
    """What follows the source. Each name has a file name of its own, for `blamed` to find."""
    return "\n\n" + "".join(
        f"{line_marker(f'<kernel {index}>')}using {signature_type(index)} = "
        f"decltype(aiogpu_probe::aiogpu_describe(&{name}));\n"
        for index, name in enumerate(names)
    )


def translation_unit(source: Source, names: Sequence[str], directives: str = "") -> str:
    """The text to compile. `directives` stand for options, and go just before the user's part."""
    options = line_marker(OPTIONS_FILE) + directives if directives else ""
    return prelude() + options + line_marker(source.name) + (source.text or "") + epilogue(names)


def signature_type(index: int) -> str:
    return f"aiogpu_signature_{index}"


def report_expression(index: int) -> str:
    return f"&aiogpu_probe::aiogpu_report<{signature_type(index)}>"


def blamed(log: str, names: Sequence[str]) -> list[str]:
    """The names that a failed compile's log complains of."""
    return [name for index, name in enumerate(names) if f"<kernel {index}>" in log]


def decode(source: Source, name: str, mangled: str) -> Signature:
    """The signature of the kernel `name`, from its probe's mangled name."""
    match = _CODES.search(mangled)
    codes = [int(code) for code in re.findall(r"\d+", match[1])] if match else []
    if match is None or any(code & 15 >= len(_KINDS) for code in codes):
        raise CompileError(
            f"Cannot read the signature of {name!r} from {mangled!r}. Use NVRTC, GCC or Clang."
        )
    elements = _element_names(_RUNS.sub("", mangled, count=1), len(codes))
    names = source.outline.parameter_names(name, len(codes))
    return Signature(name, tuple(map(_parameter, names, codes, elements, _runs(mangled))))


def _runs(mangled: str) -> Iterator[list[int]]:
    """The runs of members of each parameter in turn."""
    match = _RUNS.search(mangled)
    runs = map(int, re.findall(r"\d+", match[0] if match else ""))
    while True:
        yield list(itertools.takewhile(bool, runs))


def _fields(runs: list[int], size: int, alignment: int) -> tuple[Field, ...]:
    """Lay the members out as C does. If that is not the struct's size, they are not known.

    That happens with bit fields, with `alignas` on a member, and when the list is cut short.
    """
    for packed in (False, True):
        fields, end = [], 0
        for run in runs:
            kind, length, member_size = _KINDS[run & 15], run >> 23, run >> 10 & 0x1FFF
            if not length or not member_size:
                return ()
            offset = end if packed else _round_up(end, 1 << (run >> 7 & 7))
            end = offset + length * member_size
            number_size = member_size if kind == "struct" else 1 << (run >> 4 & 7)
            fields.append(Field(offset, kind, number_size, length * member_size // number_size))
        if size == (end if packed else _round_up(end, alignment)):
            return tuple(fields)
    return ()


def _round_up(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


def _element_names(mangled: str, count: int) -> Sequence[str | None]:
    match = _ELEMENTS.search(demangle(mangled.lstrip("*")) or "")
    if match is not None:
        listed = match[1].rstrip().removesuffix(">") if mangled.startswith("_Z") else match[1]
        names = split_types(_INLINE_NAMESPACE.sub("", listed))
        if len(names) == count:
            return names
    return [None] * count  # the demangler gives up on very long names


def _parameter(name: str | None, code: int, element: str | None, runs: list[int]) -> Parameter:
    kind = _KINDS[code & 15]
    lanes, depth, size = (code >> 4 & 3) + 1, code >> 6 & 15, code >> 28
    read_only, const_element = bool(code >> 10 & 1), bool(code >> 11 & 1)
    if element is None:
        element = "char" if code & 15 == _PLAIN_CHAR else _generic_name(kind, size, lanes)
    stars = "*" * depth if depth < 2 or not read_only else "*" * (depth - 1) + " const*"
    alignment = code >> 12 & 0xFFFF or 1
    return Parameter(
        name=name,
        type_name=("const " if const_element else "") + element + stars,
        kind=kind,
        element_size=size,
        element_alignment=alignment,
        lanes=lanes,
        pointer_depth=depth,
        const=read_only,
        fields=_fields(runs, size, alignment),
    )


def _generic_name(kind: Kind, size: int, lanes: int) -> str:
    scalar = f"{kind}{8 * size // lanes}" if kind in ("int", "uint", "float", "complex") else kind
    return scalar if lanes == 1 else f"{scalar}x{lanes}"
