"""A temporary directory that a forked child leaves alone."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def temporary_directory() -> Iterator[Path]:
    """A child would remove a `tempfile.TemporaryDirectory` as it exits, in mid-compile."""
    directory, creator = tempfile.mkdtemp(prefix="aiogpu-"), os.getpid()
    try:
        yield Path(directory)
    finally:
        if os.getpid() == creator:
            shutil.rmtree(directory, ignore_errors=True)
