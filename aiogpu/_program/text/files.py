"""Reading and writing files: size limits, text encodings and atomic replacement."""

import math
import os
import stat
from collections.abc import Callable
from pathlib import Path

import charset_normalizer

from aiogpu._errors import CompileError

MAX_SOURCE_BYTES = 32 << 20
MAX_BINARY_BYTES = 1 << 30

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be", "latin_1", "cp1252"]


def check_size(name: str, size: int, limit: int) -> None:
    if size > limit:
        what = "a source" if limit == MAX_SOURCE_BYTES else "a binary"
        raise CompileError(
            f"{name} has {size:,} bytes, over the {limit >> 20:,} MiB limit for {what}. "
            "Split it, or pass large tables as arrays."
        )


def read_file(path: str, limit_for: Callable[[bytes], int]) -> bytes:
    """A file's content. One over the limit that its first bytes call for is refused unread."""
    try:
        with open(path, "rb") as file:
            start = file.read(1 << 16)
            limit = limit_for(start)
            size = os.fstat(file.fileno()).st_size
            check_size(path, size, limit)
            data = start + file.read(-1 if size else limit)  # a pipe or a device has no size
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise CompileError(f"Cannot read {path}: {reason}. Check the path.") from error
    check_size(path, len(data), limit)
    return data


def decode_text(data: bytes) -> str:
    """With no threshold, since code looks like noise beside prose. Latin-1 then always fits."""
    matches = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf)
    return clean_text(str(matches[0]))


def clean_text(text: str) -> str:
    """Plain newlines, and no byte order mark, end-of-file padding or lone surrogate."""
    text = text.lstrip("\ufeff").rstrip("\0\x1a").replace("\r\r\n", "\n")
    return text.replace("\r\n", "\n").replace("\r", "\n").encode(errors="replace").decode()


def write_output(path: Path, content: bytes) -> None:
    """Replace the file that a user's path leads to. A pipe or a device is written into instead."""
    try:
        replaceable = stat.S_ISREG(path.stat().st_mode) and path.resolve().exists()
    except FileNotFoundError:
        replaceable = True
    if replaceable:
        write_atomically(path.resolve(), content)
    else:
        path.write_bytes(content)


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Readers see the old file or the whole new one, and a failure leaves the old one."""
    scratch = path.with_name(f".{path.name[:100]}.{os.urandom(6).hex()}")
    descriptor = os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        os.replace(scratch, path)
    except BaseException:
        scratch.unlink(missing_ok=True)
        raise
