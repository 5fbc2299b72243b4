"""A disk cache of compiler output, private to the user and bounded.

It is only ever a short cut: an entry that is damaged, or a directory that cannot be written or
trusted, means compiling again. Entries appear by rename, so processes need no lock.
"""

import contextlib
import hashlib
import os
import re
import stat
from collections.abc import Callable
from pathlib import Path

from aiogpu._program.text.files import write_atomically

MAX_BYTES = 512 << 20
MAX_ENTRIES = 4096
# The directory may be one that the user also keeps other things in.
_OWN_FILE = re.compile(r"\.?[0-9a-f]{64}\.aiogpu-cache(\.\w+)?")


def cache_directory() -> Path:
    if chosen := os.environ.get("AIOGPU_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    base = os.environ.get("XDG_CACHE_HOME", "")
    return Path(base if os.path.isabs(base) else os.path.expanduser("~/.cache"), "aiogpu")


def cached(key: tuple[object, ...], build: Callable[[], bytes]) -> bytes:
    """Return what `build` returned for `key`, whose repr must cover all that the result needs."""
    name = hashlib.sha256(ascii(key).encode()).hexdigest()
    path = cache_directory() / f"{name}.aiogpu-cache"
    content = _read(path)
    if content is None:
        content = build()
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(path, _checksum(path, content) + content, mode=0o600)
            _evict(path.parent)
    return content


def _checksum(path: Path, content: bytes) -> bytes:
    checksum = hashlib.sha256(path.name.encode())
    checksum.update(content)
    return checksum.digest()


def _read(path: Path) -> bytes | None:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            # Entries are code that will run, so take none that someone else could have written.
            if status.st_uid != os.geteuid() or status.st_mode & 0o022:
                return None
            if not stat.S_ISREG(status.st_mode):
                return None
            checksum, content = file.read(32), file.read()
    except OSError:
        return None
    if checksum != _checksum(path, content):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return content


def _evict(directory: Path) -> None:
    """Remove the entries that were used longest ago."""
    entries = []
    for path in directory.iterdir():
        if _OWN_FILE.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):
                status = path.lstat()
                entries.append((status.st_mtime_ns, status.st_size, path))
    total = 0
    for count, (_, size, path) in enumerate(sorted(entries, reverse=True), start=1):
        total += size
        if total > MAX_BYTES or count > MAX_ENTRIES:
            path.unlink(missing_ok=True)
