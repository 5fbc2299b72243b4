"""Reading and writing files: size limits, text encodings and atomic replacement."""

import codecs
import os
import stat
from collections.abc import Callable
from pathlib import Path

from aiogpu._errors import CompileError

MAX_SOURCE_BYTES = 32 << 20
MAX_BINARY_BYTES = 1 << 30

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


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
    """Text in any encoding that editors save."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if encoding is None:
        start = data[:512].rstrip(b"\0")
        if start[1::2].count(0) > len(start) // 4:
            encoding = "utf-16-le"
        elif start[::2].count(0) > len(start) // 4:
            encoding = "utf-16-be"
    if encoding is not None:
        return clean_text(data.decode(encoding, errors="replace"))
    try:
        return clean_text(data.decode())
    except UnicodeDecodeError:
        return clean_text(data.removeprefix(codecs.BOM_UTF8).decode("latin-1"))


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
