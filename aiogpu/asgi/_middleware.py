"""Serving from any ASGI framework on asyncio: lifespan, cancel on disconnect, errors and health."""

import asyncio
import contextlib
import json
import time
import traceback
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from contextlib import AbstractAsyncContextManager
from typing import Any

from aiogpu import ArgumentError, DeviceFault, Module, Overloaded, Runtime, RuntimeClosed

__all__ = ["GpuMiddleware", "status_for"]

_Message = MutableMapping[str, Any]
_Receive = Callable[[], Awaitable[_Message]]
_Send = Callable[[_Message], Awaitable[None]]
_App = Callable[[_Message, _Receive, _Send], Awaitable[None]]

# Listening for a disconnect takes a task and a timeout takes a timer, which cost more than a small
# launch. Requests that end sooner than this get neither.
_SECONDS_UNWATCHED = 0.05
_CLIENT_LEFT = 499
_OUR_CANCEL = "the request timed out, or its client left"
# An exception's own text names kernels and files, so clients get these instead.
_DETAILS = {
    _CLIENT_LEFT: "The client closed the connection.",
    503: "The service cannot take this request now.",
    504: "The request took too long.",
}


def status_for(error: BaseException) -> int | None:
    """504 for a timeout, 503 for a runtime that is full, faulted or closed, and otherwise None.

    A group of exceptions has a status if all of its members have one.
    """
    if isinstance(error, BaseExceptionGroup):
        statuses = [status_for(each) for each in error.exceptions]
        return statuses[0] if all(statuses) else None
    if isinstance(error, TimeoutError):
        return 504
    return 503 if isinstance(error, Overloaded | DeviceFault | RuntimeClosed) else None


class GpuMiddleware:
    """Keeps a runtime open for an app, and ends the requests that nobody waits for.

    `runtime` is called at startup, in the process that serves, and `modules` are loaded. The
    app's own lifespan runs inside that. A request is cancelled when its client disconnects, or
    when its response has not begun after `timeout` seconds. Errors become responses as
    `status_for` says. `health_path` answers 200 while the runtime is healthy, and 503 otherwise.
    """

    def __init__(
        self,
        app: _App,
        *,
        runtime: Callable[[], AbstractAsyncContextManager[Runtime]] = Runtime,
        modules: Iterable[Module] = (),
        timeout: float | None = None,
        retry_after: int = 1,
        health_path: str | None = "/health",
    ) -> None:
        if not callable(runtime):
            raise ArgumentError(
                f"GpuMiddleware: runtime is {runtime!r}. Pass a function that makes one, as in "
                "runtime=lambda: Runtime(...), so that each worker opens its own."
            )
        if isinstance(modules, Module):
            raise ArgumentError("GpuMiddleware: modules is one Module. Pass a list of them.")
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise ArgumentError(f"GpuMiddleware: timeout is {timeout!r}. Pass seconds, or None.")
        if type(retry_after) is not int or retry_after < 0:
            raise ArgumentError(f"GpuMiddleware: retry_after is {retry_after!r}. Pass an int >= 0.")
        self._app, self._open, self._modules = app, runtime, tuple(modules)
        self._timeout, self._retry_after, self._health_path = timeout, retry_after, health_path
        self._gpu: Runtime | None = None
        self._patience = min(timeout or _SECONDS_UNWATCHED, _SECONDS_UNWATCHED)
        # When each unwatched request arrived, oldest first. One timer serves them all.
        self._unwatched: dict[_Request, float] = {}
        self._timer_loop: asyncio.AbstractEventLoop | None = None

    async def __call__(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        if scope["type"] != "http":
            app = self._lifespan if scope["type"] == "lifespan" else self._app
            return await app(scope, receive, send)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if path == self._health_path:
            if self._gpu is not None and self._gpu.healthy:
                return await self._respond(send, 200, "The runtime is healthy.")
            return await self._respond(send, 503, "The runtime is faulted or not open.")

        request = _Request(receive, send)
        self._unwatched[request] = time.monotonic()
        if self._timer_loop is not request.task.get_loop():
            self._watch_slow_requests()
        try:
            return await self._app(scope, request.receive, request.send)
        except asyncio.CancelledError as cancel:
            if (status := request.ended_with) is None or request.cancelled_by_server(cancel):
                raise
        except Exception as error:
            if (status := status_for(error)) is None or request.responding:
                raise
        finally:
            self._unwatched.pop(request, None)
            request.close()
        if not request.responding:
            with contextlib.suppress(OSError):  # how servers say that the client has gone
                await self._respond(send, status, _DETAILS[status])

    def _watch_slow_requests(self) -> None:
        self._timer_loop, now = None, time.monotonic()
        for request, arrived in tuple(self._unwatched.items()):
            if (age := now - arrived) < self._patience:
                self._timer_loop = loop = asyncio.get_running_loop()
                loop.call_later(self._patience - age, self._watch_slow_requests)
                return
            del self._unwatched[request]
            request.watch(None if self._timeout is None else self._timeout - age)

    async def _respond(self, send: _Send, status: int, detail: str) -> None:
        body = json.dumps({"detail": detail}).encode()
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        if status == 503:
            headers.append((b"retry-after", b"%d" % self._retry_after))
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _lifespan(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        lifespan = _Lifespan(await receive(), receive, send)
        try:
            asyncio.get_running_loop()  # under trio, fail now rather than at each request
            async with self._open() as gpu:
                for module in self._modules:
                    await gpu.load(module)
                self._gpu = gpu
                if "state" in scope:
                    scope["state"]["gpu"] = gpu
                await lifespan.run(self._app, scope)
        except Exception:
            await send({"type": f"{lifespan.phase}.failed", "message": traceback.format_exc()})
            raise
        # Only now, since the server may exit as soon as it hears this.
        await send({"type": "lifespan.shutdown.complete"})


class _Lifespan:
    """Runs an app's own lifespan, if it has one, and keeps its last word from the server."""

    def __init__(self, startup: _Message, receive: _Receive, send: _Send) -> None:
        self.phase = "lifespan.startup"
        self._unread, self._receive, self._send = [startup], receive, send
        self._told_to_stop = False
        self._failure: str | None = None

    async def run(self, app: _App, scope: _Message) -> None:
        try:
            await app(scope, self.receive, self.send)
        except Exception:
            if not self._unread:  # an app that has no lifespan says so by raising at once
                raise
        if self._failure is not None:
            raise RuntimeError(f"The app's lifespan failed: {self._failure}")
        if self.phase == "lifespan.startup":
            await self.send({"type": "lifespan.startup.complete"})
        if not self._told_to_stop:
            await self._receive()

    async def receive(self) -> _Message:
        if self._unread:
            return self._unread.pop()
        message = await self._receive()
        self._told_to_stop = True
        return message

    async def send(self, message: _Message) -> None:
        if message["type"] == "lifespan.startup.complete":
            self.phase = "lifespan.shutdown"
            await self._send(message)
        elif message["type"].endswith(".failed"):
            self._failure = message.get("message", "")


class _Request:
    """Stands between the server and the app, and cancels the app's task at most once."""

    ended_with: int | None = None
    responding = False
    # After the response, servers report a disconnect, but background work should go on.
    _over = False
    _reading = False
    _earlier_cancels = 0
    _wants_watcher = False
    _timer: asyncio.TimerHandle | None = None
    _watcher: "asyncio.Task[None] | None" = None
    _inbox: "asyncio.Queue[_Message]"

    def __init__(self, receive: _Receive, send: _Send) -> None:
        self._receive, self._send = receive, send
        task = asyncio.current_task()
        assert task is not None
        self.task = task

    async def receive(self) -> _Message:
        if self._watcher is not None:
            message = await self._inbox.get()
            if message["type"] == "http.disconnect":
                self._inbox.put_nowait(message)  # it is the answer from now on
            return message
        self._reading = True
        try:
            message = await self._receive()
        finally:
            self._reading = False
            if self._wants_watcher:
                self._start_watcher()
        if message["type"] == "http.disconnect":
            self._end(_CLIENT_LEFT)
            await asyncio.sleep(0)  # so that the cancel lands here
        return message

    def send(self, message: _Message) -> Awaitable[None]:
        kind = message["type"]
        if kind == "http.response.start":
            self.responding = True
        elif kind.startswith("http.response.") and self.responding:
            self._over = not message.get("more_body", False)
        return self._send(message)

    def close(self) -> None:
        self._over = True
        if self._timer is not None:
            self._timer.cancel()
        if self._watcher is not None:
            self._watcher.cancel()
        if self.ended_with is not None:
            self.task.uncancel()

    def cancelled_by_server(self, cancel: BaseException) -> bool:
        """Whether there is a cancel besides ours, which must reach the server."""
        if self.task.cancelling() > self._earlier_cancels + 1:
            return True
        # An earlier one may be over: a TaskGroup that fails can leave the count raised.
        while isinstance(cancel.__context__, asyncio.CancelledError):
            cancel = cancel.__context__
        return self._earlier_cancels > 0 and cancel.args != (_OUR_CANCEL,)

    def watch(self, seconds_left: float | None) -> None:
        if seconds_left is not None:
            self._timer = self.task.get_loop().call_later(seconds_left, self._on_timeout)
        self._wants_watcher = True
        if not self._reading:  # a server takes one reader at a time
            self._start_watcher()

    def _on_timeout(self) -> None:
        if not self.responding:
            self._end(504)

    def _start_watcher(self) -> None:
        if not self._over:
            # One message, so that an upload which the app does not read is not held in memory.
            self._inbox = asyncio.Queue(1)
            self._watcher = asyncio.create_task(self._listen())

    async def _listen(self) -> None:
        with contextlib.suppress(OSError):
            while (message := await self._receive())["type"] != "http.disconnect":
                await self._inbox.put(message)
        self._end(_CLIENT_LEFT)
        await self._inbox.put({"type": "http.disconnect"})

    def _end(self, status: int) -> None:
        if self.task.cancelling():  # ours would replace one that has yet to land
            self.task.get_loop().call_soon(self._cancel, status)
        else:
            self._cancel(status)

    def _cancel(self, status: int) -> None:
        if self.ended_with is None and not self._over:
            self.ended_with = status
            self._earlier_cancels = self.task.cancelling()
            self.task.cancel(_OUR_CANCEL)
