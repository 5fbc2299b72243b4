"""The file that `Module.save` writes. docs/design.md describes the format."""

import hashlib
import json
import os
import re
import struct
from typing import Any, TypeVar, get_args

from aiogpu._errors import CompileError
from aiogpu._program.signature import Field, Kind, Parameter, Signature
from aiogpu._program.source import Entry, Image, ImageKind, Source

Value = TypeVar("Value")
_MAX_LISTED_BYTES = 4096  # the probe lists the fields of no larger struct

MAGIC = b"\x89AIOGPU\n"
VERSION = 1
_HEADER = struct.Struct("<8sIQ")  # magic, version, bytes of manifest
_CHECKSUM_BYTES = 32
_PARAMETER_KEYS = (
    "name", "type_name", "kind", "element_size", "element_alignment", "lanes", "pointer_depth",
    "const", "fields",
)  # fmt: skip
_CLIMB = re.compile(r'include[ \t("<=]+((?:\.\./)+)')


def encode(source: Source) -> bytes:
    root = _root_of(source)
    manifest = {
        "source": source.text,
        "options": source.options,
        "include_dirs": [os.path.relpath(path, root) for path in source.include_dirs],
        "directory": source.directory and os.path.relpath(source.directory, root),
        "headers": {os.path.relpath(path, root): text for path, text in source.headers.items()},
        "declared": source.declared,
        "images": [
            {
                "kind": image.kind,
                "arch": image.arch,
                "size": len(image.data),
                "kernels": {name: encode_entry(entry) for name, entry in image.entries.items()},
            }
            for image in source.images
        ],
    }
    text = json.dumps(manifest).encode()
    parts = [_HEADER.pack(MAGIC, VERSION, len(text)), text, *(i.data for i in source.images)]
    body = b"".join(parts)
    return body + hashlib.sha256(body).digest()


def encode_images(images: tuple[Image, ...]) -> bytes:
    """A file with compiled code alone, for the disk cache and for pickles."""
    return encode(Source("", text="", images=images))


def decode(name: str, data: bytes) -> Source:
    damaged = CompileError(f"{name} is a truncated or damaged saved module. Copy or save it again.")
    if not data or not MAGIC.startswith(data[: len(MAGIC)]):
        raise CompileError(
            f"{name} was not written by Module.save. For CUDA C++, PTX, a cubin or a fatbin, "
            "use Module.from_file."
        )
    if len(data) < _HEADER.size + _CHECKSUM_BYTES:
        raise damaged
    _, version, length = _HEADER.unpack_from(data)
    if version != VERSION:
        raise CompileError(
            f"{name} is a saved module of version {version}, but this aiogpu reads version "
            f"{VERSION}. Upgrade aiogpu, or save the module again with this one."
        )
    body = memoryview(data)[:-_CHECKSUM_BYTES]
    if hashlib.sha256(body).digest() != data[-_CHECKSUM_BYTES:]:
        raise damaged
    end = _HEADER.size + length
    try:
        return _decode_manifest(name, json.loads(bytes(body[_HEADER.size : end])), body[end:])
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        raise damaged from error


def _root_of(source: Source) -> str:
    """What paths are stored relative to, since the builder's disk is no part of a module."""
    places = [*source.include_dirs, *map(os.path.dirname, source.headers)]
    places += [source.directory] if source.directory else []
    if not places:
        return "/"
    # An include such as "../src/a.h" spells out folders above them all.
    texts = (source.text or "", *source.headers.values(), *source.options)
    climb = max((each for text in texts for each in _CLIMB.findall(text)), key=len, default="")
    return os.path.normpath(os.path.join(os.path.commonpath(places), climb))


def encode_entry(entry: Entry) -> dict[str, Any]:
    parameters = entry.signature and [
        {key: getattr(parameter, key) for key in _PARAMETER_KEYS}
        for parameter in entry.signature.parameters
    ]
    return {"symbol": entry.symbol, "parameters": parameters}


def _decode_manifest(name: str, manifest: Any, payload: memoryview) -> Source:
    images = []
    for image in _typed(manifest["images"], list):
        size, kind, arch = _typed(image["size"], int), image["kind"], image["arch"]
        _require(0 < size <= len(payload) and kind in get_args(ImageKind))
        _require(arch is None or bool(re.fullmatch(r"sm_\d{1,3}[af]?", arch)))
        kernels = _typed(image["kernels"], dict).items()
        entries = {kernel: decode_entry(kernel, entry) for kernel, entry in kernels}
        images.append(Image(kind, bytes(payload[:size]), arch, entries))
        payload = payload[size:]
    text = manifest["source"]
    _require(not payload and (text is not None or len(images) == 1))
    headers = _typed(manifest["headers"], dict).items()
    declared = _typed(manifest["declared"], dict).items()
    directory = manifest.get("directory")
    return Source(
        name,
        text=None if text is None else _text(text),
        options=tuple(map(_text, _typed(manifest["options"], list))),
        include_dirs=tuple(map(_rooted, _typed(manifest["include_dirs"], list))),
        directory=None if directory is None else _rooted(directory),
        headers={_rooted(path): _text(header) for path, header in headers},
        bundled=True,
        images=tuple(images),
        declared={kernel: _text(listed) for kernel, listed in declared},
    )


def decode_entry(name: str, entry: Any) -> Entry:
    listed = entry["parameters"]
    parameters = None if listed is None else tuple(map(_decode_parameter, _typed(listed, list)))
    return Entry(
        _text(entry["symbol"]), None if parameters is None else Signature(name, parameters)
    )


def _decode_parameter(fields: Any) -> Parameter:
    parameter = Parameter(
        name=None if fields["name"] is None else _text(fields["name"]),
        type_name=_text(fields["type_name"]),
        kind=fields["kind"],
        element_size=_typed(fields["element_size"], int),
        element_alignment=_typed(fields["element_alignment"], int),
        lanes=_typed(fields["lanes"], int),
        pointer_depth=_typed(fields["pointer_depth"], int),
        const=_typed(fields["const"], bool),
        fields=tuple(map(_decode_field, _typed(fields.get("fields", []), list))),
    )
    ends = (each.offset + each.size * each.length for each in parameter.fields)
    _require(max(ends, default=0) <= min(parameter.element_size, _MAX_LISTED_BYTES))
    _require(parameter.kind in get_args(Kind) and 1 <= parameter.lanes <= 4)
    _require(parameter.element_size >= 0 and parameter.pointer_depth >= 0)
    _require(parameter.size > 0 and parameter.element_alignment > 0)
    return parameter


def _decode_field(listed: Any) -> Field:
    offset, kind, size, length = _typed(listed, list)
    field = Field(_typed(offset, int), kind, _typed(size, int), _typed(length, int))
    _require(kind in get_args(Kind) and offset >= 0 and size > 0 and length > 0)
    return field


def _rooted(path: Any) -> str:
    """Headers are written out for the compiler, so no path may climb out of its directory."""
    _require(not os.path.isabs(_text(path)) and ".." not in path.split("/"))
    return os.path.normpath(f"/{path}")


def _text(value: Any) -> str:
    _require(b"\0" not in _typed(value, str).encode())
    return str(value)


def _typed(value: Any, expected: type[Value]) -> Value:
    if not isinstance(value, expected):
        raise TypeError(f"expected {expected.__name__}, found {type(value).__name__}")
    return value


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("a field is out of range")
