"""Large messages that wait to be sent."""

from collections import OrderedDict
from typing import Generic, TypeVar

T = TypeVar("T")


class FairQueue(Generic[T]):
    """Tags take turns, and each tag's messages keep their order."""

    def __init__(self) -> None:
        self._by_tag: OrderedDict[str | None, OrderedDict[int, T]] = OrderedDict()
        self._tags: dict[int, str | None] = {}

    def __bool__(self) -> bool:
        return bool(self._tags)

    def add(self, tag: str | None, number: int, message: T) -> None:
        self._tags[number] = tag
        self._by_tag.setdefault(tag, OrderedDict())[number] = message

    def next_in_turn(self) -> tuple[int, T]:
        """The message stays in the queue, so that it can be sent in parts."""
        tag, messages = next(iter(self._by_tag.items()))
        self._by_tag.move_to_end(tag)
        return next(iter(messages.items()))

    def remove(self, number: int) -> bool:
        if number not in self._tags:
            return False
        tag = self._tags.pop(number)
        del self._by_tag[tag][number]
        if not self._by_tag[tag]:
            del self._by_tag[tag]
        return True

    def clear(self) -> None:
        self._by_tag.clear()
        self._tags.clear()
