"""Turns text, bytes or a file into a `Source`."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from aiogpu._errors import ArgumentError, CompileError
from aiogpu._program.binary import declared, images, saved
from aiogpu._program.names import resolve
from aiogpu._program.source import Image, Source
from aiogpu._program.text.files import (
    MAX_BINARY_BYTES,
    MAX_SOURCE_BYTES,
    check_size,
    clean_text,
    decode_text,
    read_file,
)
from aiogpu._program.text.headers import with_headers

StrPath = str | os.PathLike[str]

_INCLUDE_DIR_OPTION = re.compile(r"(?:-I=?|--include-path=?)\s*(.*)", re.DOTALL)
_VALUE_FOLLOWS = {"-D": "-D", "-U": "-U", "-I": "-I", "-arch": "-arch=", "-include": "-include="}
_COMPILED_SUFFIXES = {".ptx": "PTX", ".cubin": "a cubin", ".fatbin": "a fatbin"}


def settings(
    name: str,
    options: Iterable[str],
    include_dirs: Iterable[StrPath] = (),
    signatures: Mapping[str, str] | None = None,
) -> Source:
    """A `Source` that has all but its content."""
    directories = _strings("include_dirs", include_dirs)
    plain = []
    remaining = iter(_strings("options", options))
    for option in remaining:
        if option in _VALUE_FOLLOWS:
            option = _VALUE_FOLLOWS[option] + next(remaining, "")
        if match := _INCLUDE_DIR_OPTION.fullmatch(option):
            directories.append(match[1])
        else:
            plain.append(option)
    signatures = {} if signatures is None else signatures
    if not isinstance(signatures, Mapping) or not all(
        isinstance(item, str) for pair in signatures.items() for item in pair
    ):
        raise ArgumentError(
            f"signatures is {signatures!r}. Pass a dict such as {{'scale': 'float* x, int n'}}."
        )
    return Source(
        name,
        options=tuple(plain),
        include_dirs=tuple(os.path.abspath(directory) for directory in directories),
        declared=dict(signatures),
    )


def read_path(base: Source, path: str) -> Source:
    source = read_content(base, read_file(path, _limit_for), os.path.dirname(path))
    expected = _COMPILED_SUFFIXES.get(os.path.splitext(path)[1].lower())
    if expected and not source.images and not source.bundled:
        raise CompileError(
            f"{path} does not start as {expected} does. Build it again, or rename it to .cu if "
            "it is CUDA C++."
        )
    return source


def read_content(base: Source, content: object, directory: str) -> Source:
    """Add `content` to the settings `base`. Quoted includes are first sought in `directory`."""
    if isinstance(content, bytes | bytearray | memoryview):
        check_size(base.name, len(content), _limit_for(bytes(content[: 1 << 16])))
        data = bytes(content)
        if data.startswith(saved.MAGIC):
            return _from_saved(base, data)
        if data.startswith(images.ELF_MAGIC):
            return _from_image(base, images.read_cubin(base.name, data))
        if data.startswith(images.FATBIN_MAGIC):
            return _from_image(base, images.read_fatbin(base.name, data))
        text = decode_text(data)
    elif isinstance(content, str):
        compiled = images.is_ptx(clean_text(content[: 1 << 16]))
        check_size(base.name, len(content), MAX_BINARY_BYTES if compiled else MAX_SOURCE_BYTES)
        text = clean_text(content)
    else:
        remedy = "Use Module.from_file." if isinstance(content, os.PathLike) else "Pass the code."
        raise ArgumentError(f"A module's source is str or bytes, not {content!r}. {remedy}")
    if "\0" in text:
        raise CompileError(
            f"{base.name} is not CUDA C++, PTX, a cubin, a fatbin or a saved module: it holds "
            "NUL bytes. Check that it is the right file."
        )
    if text and not re.search("[\x01-\x7f]", text):
        raise CompileError(f"{base.name} does not read as code. Save it as UTF-8.")
    if images.is_ptx(text):
        return _from_image(base, images.read_ptx(text))
    if re.fullmatch(r"[^\n;{}#*]+\.(cuh?|ptx|cubin|fatbin|aiogpu)", text) and "//" not in text:
        raise ArgumentError(f"{text!r} is a file's name, not its code. Use Module.from_file.")
    if base.declared:
        raise ArgumentError(
            f"{base.name} is CUDA C++, whose signatures come from the compiler. "
            "Leave out signatures=, which is for PTX, cubins and fatbins."
        )
    source = replace(base, text=text, images=())
    return source if source.bundled else with_headers(source, directory)


def _limit_for(start: bytes) -> int:
    binary = start.startswith((saved.MAGIC, images.ELF_MAGIC, images.FATBIN_MAGIC))
    return MAX_BINARY_BYTES if binary or images.is_ptx(decode_text(start)) else MAX_SOURCE_BYTES


def _strings(parameter: str, values: Iterable[StrPath]) -> list[str]:
    if isinstance(values, Iterable) and not isinstance(values, str | bytes):
        items = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in values]
        if all(isinstance(item, str) and not re.search("[\0\n]", item) for item in items):
            return items
    raise ArgumentError(f"{parameter} is {values!r}. Pass a list of one-line strings.")


def _from_saved(base: Source, data: bytes) -> Source:
    if not base.bundled and (base.options or base.include_dirs or base.declared):
        raise ArgumentError(
            f"{base.name} is a saved module, which keeps the options and signatures that it was "
            "saved with. Pass none."
        )
    return saved.decode(base.name, data)


def _from_image(base: Source, image: Image) -> Source:
    if base.options:
        raise ArgumentError(f"{base.name} is already compiled, so it takes no options. Pass none.")
    source = Source(base.name, images=(image,))
    signatures = {resolve(source, name): text for name, text in base.declared.items()}
    for name, text in signatures.items():
        stated, entry = declared.parse(name, text), image.entries.get(name)
        if entry is not None and entry.signature is not None:
            declared.fit(stated, entry.signature)
    return replace(source, declared=signatures)
