"""One HTTP request: notices a disconnect or a timeout, and cancels the app's task at most once."""

import asyncio
import contextvars
import inspect
from collections.abc import Callable, Coroutine
from typing import Any

from aiogpu._third_party import anyio_internals
from aiogpu.asgi._types import Message, Receive, Scope, Send

CLIENT_LEFT = 499
TIMED_OUT = 504

_OUR_CANCEL = "the request timed out, or its client left"
_DISCONNECT = "http.disconnect"
_BODY_MESSAGES = ("http.response.body", "http.response.pathsend", "http.response.zerocopysend")


class Request:
    """Stands between the server and the app. Until `watch` is called it only relays."""

    ended_with: int | None = None
    response_start: Message | None = None
    # Sends the 504, without waiting for the app's shields and cleanup.
    timeout_response: "asyncio.Task[None] | None" = None

    # After the response, servers report a disconnect, but background work should go on.
    _over = False
    _body_read = False
    _app_heard_disconnect = False
    _readers = 0
    _watched = False
    _cancelled = False
    _earlier_cancels = 0
    _timer: asyncio.TimerHandle | None = None
    _listener: "asyncio.Task[None] | None" = None
    _inbox: "asyncio.Queue[Message | Exception]"

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        task = asyncio.current_task()
        assert task is not None
        self.task = task
        self._outer_scope = anyio_internals.innermost_scope(task)
        # Outer middleware's `receive` and `send` expect this request's context variables.
        self._context = contextvars.copy_context()

    async def receive(self) -> Message:
        self._readers += 1
        try:
            message = await (self._receive() if self._listener is None else self._from_inbox())
            self._body_read = not message.get("more_body", False)
            self._app_heard_disconnect = message["type"] == _DISCONNECT
        finally:
            self._readers -= 1
            if self._watched:
                self._start_listener()
        if self._app_heard_disconnect and self.response_start is None:
            self._end(CLIENT_LEFT)
            await asyncio.sleep(0)  # so that the cancel lands here
        return message

    async def send(self, message: Message) -> None:
        kind = message["type"]
        if kind == "http.response.start":
            self.response_start = message
        elif kind in _BODY_MESSAGES:
            self._over = not message.get("more_body", False)
        if self.timeout_response is None:
            await self._send(message)

    def watch(
        self, seconds_left: float | None, answer: Callable[[Send], Coroutine[Any, Any, None]]
    ) -> None:
        """Listen for a disconnect. If no response has begun in `seconds_left`, call `answer`."""
        if seconds_left is not None:
            self._timer = self.task.get_loop().call_later(seconds_left, self._on_timeout, answer)
        self._watched = True
        self._start_listener()

    def close(self) -> None:
        self._over = True
        for helper in (self._timer, self._listener):
            if helper is not None:
                helper.cancel()
        if self._cancelled:
            self.task.uncancel()

    def is_only_our_cancel(self, cancel: BaseException) -> bool:
        """Any other cancel must reach the server."""
        if not self._cancelled or self.task.cancelling() > self._earlier_cancels + 1:
            return False
        # An earlier one may be over: a TaskGroup that fails can leave the count raised.
        while isinstance(cancel.__context__, asyncio.CancelledError):
            cancel = cancel.__context__
        return self._earlier_cancels == 0 or cancel.args == (_OUR_CANCEL,)

    def _on_timeout(self, answer: Callable[[Send], Coroutine[Any, Any, None]]) -> None:
        if self.response_start is None and self.ended_with is None:
            self._end(TIMED_OUT)
            self.timeout_response = self._start(answer(self._send))

    def _start(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        return self.task.get_loop().create_task(work, context=self._context.copy())

    def _start_listener(self) -> None:
        if self._listener is not None or self._over or self._app_heard_disconnect:
            return
        if self._readers:  # a server takes one reader at a time
            return
        if self._body_read or _may_read_ahead(self._scope):
            # One message, so that an upload which the app does not read is not held in memory.
            self._inbox = asyncio.Queue(1)
            self._listener = self._start(self._listen())

    async def _listen(self) -> None:
        last: Message | Exception
        try:
            while (last := await self._receive())["type"] != _DISCONNECT:
                await self._inbox.put(last)
        except Exception as error:
            last = error
        # A streamed response that listens for the disconnect ends itself, and then runs its
        # background tasks.
        app_listens = self.response_start is not None and self._readers
        if not app_listens and (isinstance(last, OSError) or not isinstance(last, Exception)):
            self._end(CLIENT_LEFT)
        await self._inbox.put(last)

    async def _from_inbox(self) -> Message:
        message = await self._inbox.get()
        if isinstance(message, Exception) or message["type"] == _DISCONNECT:
            self._inbox.put_nowait(message)  # it is the answer from now on
        if isinstance(message, Exception):
            raise message
        return message

    def _end(self, status: int) -> None:
        if self.ended_with is not None or self._over:
            return
        self.ended_with = status
        if self.task.cancelling():  # ours would replace one that has yet to land
            self.task.get_loop().call_soon(self._cancel)
        else:
            self._cancel()

    def _cancel(self) -> None:
        if self._over or _has_known_length(self.response_start):
            return
        if self.response_start is None and _has_def_handler(self._scope):
            anyio_internals.call_after_next_step(self.task, self._cancel)
        elif shielded := anyio_internals.shielded_task(self.task, within=self._outer_scope):
            anyio_internals.call_after_next_step(shielded, self._cancel)
        else:
            self._cancelled, self._earlier_cancels = True, self.task.cancelling()
            self.task.cancel(_OUR_CANCEL)


def _may_read_ahead(scope: Scope) -> bool:
    """Whether reading the body before the app does has no effect that anybody can see."""
    headers = dict(scope.get("headers", ()))
    if b"expect" in headers:  # the first read sends 100 Continue
        return False
    limit = scope.get("starlette.max_body_size")
    if limit is None:
        return True
    # A read past the limit raises, although the route may yet set a higher limit.
    length = headers.get(b"content-length", b"0")
    return b"transfer-encoding" not in headers and length.isdigit() and int(length) <= limit


def _has_def_handler(scope: Scope) -> bool:
    """It cannot be stopped, so a cancel would only lose the commit and the tasks that follow it."""
    handler = scope.get("endpoint")
    if not inspect.isroutine(handler):
        return False
    return not any(map(inspect.iscoroutinefunction, (handler, inspect.unwrap(handler))))


def _has_known_length(start: Message | None) -> bool:
    """Such a response is already computed. It ends by itself, and background tasks follow it."""
    return start is not None and b"content-length" in dict(start.get("headers", ()))
