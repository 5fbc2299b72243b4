"""Names the tenant that work belongs to."""

import contextlib
from collections.abc import Iterator

from aiogpu._errors import ArgumentError
from aiogpu._pump import Tag, current_tag


@contextlib.contextmanager
def tag(name: str | None) -> Iterator[None]:
    """Work that is submitted in this block, or by tasks started in it, belongs to `name`.

    Within a priority, tags take turns at the streams, and untagged work is one more tag. The name
    shows in statistics and traces. The innermost block wins, and None or "" means no tag.
    """
    if not isinstance(name, str | None):
        raise ArgumentError(f"tag: name has type {type(name).__name__}. Pass a str, or None.")
    token = current_tag.set(Tag(name.encode(errors="backslashreplace").decode()) if name else None)
    try:
        yield
    finally:
        current_tag.reset(token)


def current_name() -> str | None:
    current = current_tag.get()
    return None if current is None else current.name
