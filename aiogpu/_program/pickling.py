"""A `Source` as built-in types, so that a pickled module names none of our private classes."""

from typing import Any

from aiogpu._program.binary import saved
from aiogpu._program.source import Source

_PLAIN_FIELDS = (
    "name", "text", "as_written", "options", "include_dirs", "directory", "headers",
    "computed_includes", "bundled", "declared",
)  # fmt: skip


def to_state(source: Source) -> dict[str, Any]:
    state = {name: getattr(source, name) for name in _PLAIN_FIELDS}
    return state | {"images": saved.encode_images(source.images)}


def from_state(state: dict[str, Any]) -> Source:
    images = saved.decode(state["name"], state["images"]).images
    return Source(**{name: state[name] for name in _PLAIN_FIELDS}, images=images)
