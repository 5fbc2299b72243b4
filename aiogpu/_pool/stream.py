"""The caller's end of an async generator that runs in a worker."""

from collections.abc import Awaitable, Callable
from typing import Generic, Self, TypeVar

from aiogpu._errors import AiogpuError
from aiogpu._pool.router import Outcome

T = TypeVar("T", covariant=True)


class PoolStream(Generic[T]):
    """An async iterator. It is no generator, since dropping one cannot clean up under trio."""

    def __init__(
        self,
        next_item: Callable[[], Awaitable[Outcome]],
        close: Callable[[], Awaitable[object]],
        cancel: Callable[[], None],
    ) -> None:
        self._next_item, self._close, self._cancel = next_item, close, cancel
        self._is_busy = self._has_begun = self._has_ended = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        self._check_not_busy()
        if not self._has_ended:
            self._is_busy = self._has_begun = self._has_ended = True
            try:
                outcome = await self._next_item()
            except BaseException:
                self._cancel()
                raise
            finally:
                self._is_busy = False
            if outcome.is_item:
                self._has_ended = False
                item: T = outcome.value
                return item
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """Close the generator, and wait until it has cleaned up. A cancel leaves it to do so."""
        self._check_not_busy()
        if self._leave():
            await self._close()

    def __del__(self) -> None:
        self._leave()

    def _leave(self) -> bool:
        is_open, self._has_ended = self._has_begun and not self._has_ended, True
        if is_open:
            self._cancel()
        return is_open

    def _check_not_busy(self) -> None:
        if self._is_busy:
            raise AiogpuError("stream: another task is waiting for its next item. Use one reader.")
