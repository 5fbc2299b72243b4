"""Reads the architecture and the kernels out of PTX, cubins and fatbins."""

import contextlib
import json
import re
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from aiogpu._errors import ArgumentError, CompileError
from aiogpu._program.binary import declared, saved
from aiogpu._program.binary.mangling import demangle, kernel_name
from aiogpu._program.names import canonical
from aiogpu._program.scan import strip_comments
from aiogpu._program.signature import Parameter, Signature
from aiogpu._program.source import Entry, Image

ELF_MAGIC = b"\x7fELF"
FATBIN_MAGIC = b"\x50\xed\x55\xba"
DAMAGED = (struct.error, LookupError, ValueError, OverflowError)
"""What `parse_cubin` may raise."""

_PTX_START = re.compile(r"(?:\s+|//[^\n]*|/\*.*?\*/)*+\.(?:version|target)\b", re.DOTALL)
_PTX_TARGET = re.compile(r"\.target\s[^\n]*?(sm_\d{2,3}[af]?)\b")
_PTX_ENTRY = re.compile(r"\.entry\s+([\w$%]+)\s*(?:\(([^(){}]*)\)|(\())?", re.ASCII)
_PTX_PARAMETER = re.compile(
    r"\s*\.param\s*(?:\.align\s+(?P<alignment>\d{1,4})\s*)?\.(?P<type>[busf](?:8|16|32|64|128))\b"
    r"[^\[\]]*(?:\[\s*(?P<length>[1-9]\d{0,5})\s*\]\s*)?"
)
_PTX_FLOATS = {"f32": "float", "f64": "double"}

_SIGNATURE_MARK = "// aiogpu signature: "
_SIGNATURE_COMMENT = re.compile(rf"^{_SIGNATURE_MARK}(.*)", re.MULTILINE)

_EM_CUDA = 190
_SHT_PROGBITS, _SHT_SYMTAB = 1, 2
_STT_FUNC, _STT_SECTION, _STO_CUDA_ENTRY = 2, 3, 0x10
_SIZED_RECORD, _PARAMETER_RECORD, _LARGE_PARAMETER_RECORD = 4, 0x17, 0x45

Parameters = Sequence[Parameter] | None


class Cubin(NamedTuple):
    arch: int
    sections: dict[str, memoryview]
    kernels: list[str]
    variables: list[str]
    """The symbols in global memory, which leaves out the `__constant__` ones."""


def is_ptx(text: str) -> bool:
    return _PTX_START.match(text) is not None


def read_ptx(text: str) -> Image:
    """Lenient, so that it is the driver's log that explains bad PTX."""
    code = strip_comments(text)
    target = _PTX_TARGET.search(code)
    kernels = {
        symbol: None if unclosed else _ptx_parameters(listed)
        for symbol, listed, unclosed in _PTX_ENTRY.findall(code)
    }
    for comment in _SIGNATURE_COMMENT.findall(text):
        # The PTX may have been edited since, and then the comment no longer applies.
        with contextlib.suppress(ArgumentError, LookupError, TypeError, ValueError):
            entry = saved.decode_entry("", json.loads(comment))
            real = kernels[entry.symbol]
            if entry.signature is not None and real is not None:
                kernels[entry.symbol] = declared.fit(
                    entry.signature, Signature("", tuple(real))
                ).parameters
    # The assembler refuses other characters, even in comments.
    data = text.encode("ascii", errors="replace")
    return Image("ptx", data, target[1] if target else None, name_entries(kernels))


def ptx_with_signatures(image: Image) -> str:
    """The text, with comments from which `read_ptx` learns the parameters' types."""
    return image.data.decode(errors="replace") + "".join(
        f"\n{_SIGNATURE_MARK}{json.dumps(saved.encode_entry(entry))}\n"
        for entry in image.entries.values()
    )


def read_cubin(name: str, data: bytes) -> Image:
    try:
        if struct.unpack_from("<18xH", data)[0] != _EM_CUDA:
            raise CompileError(
                f"{name} is a host program or library, not a cubin. Build it with `nvcc -cubin`."
            )
        cubin = parse_cubin(data)
        records = {symbol: cubin.sections.get(f".nv.info.{symbol}") for symbol in cubin.kernels}
        kernels = {symbol: _cubin_parameters(each) for symbol, each in records.items()}
    except DAMAGED as error:
        raise CompileError(
            f"{name} is a truncated or damaged cubin. Copy or build it again."
        ) from error
    return Image("cubin", data, f"sm_{cubin.arch}", name_entries(kernels))


def read_fatbin(name: str, data: bytes) -> Image:
    """Its parts may be compressed, so only the driver can list the kernels."""
    if len(data) < 16 or sum(struct.unpack_from("<6xHQ", data)) > len(data):
        raise CompileError(f"{name} is a truncated fatbin. Copy or build it again.")
    return Image("fatbin", data)


def name_entries(kernels: Mapping[str, Parameters]) -> dict[str, Entry]:
    """Key the kernels by their C++ names. Overloads keep their symbols, to stay apart."""
    names = {symbol: canonical(kernel_name(symbol)) for symbol in kernels}
    uses = Counter(names.values())
    entries = {}
    for symbol, parameters in kernels.items():
        name = names[symbol] if uses[names[symbol]] == 1 else symbol
        signature = None if parameters is None else signature_of(name, symbol, parameters)
        entries[name] = Entry(symbol, signature)
    return entries


def signature_of(name: str, symbol: str, parameters: Sequence[Parameter]) -> Signature:
    """What the compiled code shows, with real types where a C++ symbol spells them all."""
    signature = Signature(name, tuple(parameters))
    if symbol.startswith("_Z") and not any(each.name for each in parameters):
        listed = re.search(r"\([^()]*\)$", demangle(symbol) or "")
        with contextlib.suppress(ArgumentError):
            return declared.fit(declared.parse(name, listed[0]), signature) if listed else signature
    return signature


def _ptx_parameters(listed: str) -> Parameters:
    parameters = []
    for piece in listed.split(",") if listed.strip() else ():
        match = _PTX_PARAMETER.fullmatch(piece)
        if match is None:
            return None
        size = int(match["type"][1:]) // 8
        if match["type"] in _PTX_FLOATS and not match["length"]:
            parameters.append(Parameter(None, _PTX_FLOATS[match["type"]], "float", size, size))
        else:
            alignment = int(match["alignment"] or size)
            parameters.append(declared.opaque(size * int(match["length"] or 1), alignment))
    return parameters


def parse_cubin(data: bytes) -> Cubin:
    abi, flags = struct.unpack_from("<8xB39xI", data)
    segments_at, table_at, segment_size, segments, count, names_index = struct.unpack_from(
        "<32xQQ6xHH2xHH", data
    )
    headers = [struct.unpack_from("<II16xQQI20x", data, table_at + 64 * i) for i in range(count)]
    ends = [at + size for _, kind, at, size, _ in headers if kind == _SHT_PROGBITS]
    # CuPy's NVRTC binding drops a cubin's last byte, and the driver does not mind.
    if max([segments_at + segments * segment_size - 1, *ends]) > len(data):
        raise ValueError("a section ends past the end of the file")

    def text(table: int, offset: int) -> str:
        start = headers[table][2] + offset
        return data[start : data.index(0, start)].decode()

    names = [text(names_index, header[0]) for header in headers]
    contents = [memoryview(data)[at : at + size] for _, _, at, size, _ in headers]
    in_global_memory = {i for i, name in enumerate(names) if name.startswith(".nv.global")}
    kernels, variables = [], []
    for (_, kind, _, _, strings), content in zip(headers, contents, strict=True):
        if kind == _SHT_SYMTAB:
            for name, info, other, section in struct.iter_unpack("<IBBH16x", content):
                if info & 15 == _STT_FUNC and other & _STO_CUDA_ENTRY:
                    kernels.append(text(strings, name))
                elif info & 15 != _STT_SECTION and section in in_global_memory:
                    variables.append(text(strings, name))
    arch = (flags >> 8 if abi >= 8 else flags) & 0xFF
    return Cubin(arch, dict(zip(names, contents, strict=True)), kernels, variables)


def _cubin_parameters(records: memoryview | None) -> Parameters:
    if records is None:
        return None
    sizes = {}
    position = 0
    while position < len(records):
        form, attribute, length = struct.unpack_from("<BBH", records, position)
        position += 4
        if form == _SIZED_RECORD:
            if attribute in (_PARAMETER_RECORD, _LARGE_PARAMETER_RECORD):
                index, packed = struct.unpack_from("<4xH2xI", records, position)
                sizes[index] = packed >> 18 if attribute == _PARAMETER_RECORD else packed & 0xFFFF
            position += length
    if sorted(sizes) != list(range(len(sizes))) or 0 in sizes.values():
        return None
    return [declared.opaque(sizes[index]) for index in range(len(sizes))]
