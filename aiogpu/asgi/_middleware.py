"""The middleware, and the statuses that it gives errors."""

import asyncio
import contextlib
import functools
import json
import traceback
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager

from aiogpu import (
    ArgumentError,
    DeviceFault,
    Module,
    Overloaded,
    Pool,
    Runtime,
    RuntimeClosed,
    WorkerLost,
    tag,
)
from aiogpu._checks import check_count, check_seconds
from aiogpu.asgi._lifespan import Lifespan
from aiogpu.asgi._request import CLIENT_LEFT, TIMED_OUT, Request
from aiogpu.asgi._types import App, Receive, Scope, Send

# Listening for a disconnect takes a task and a timeout takes a timer, which cost more than a small
# launch. Requests that end sooner than this get neither.
_SECONDS_UNWATCHED = 0.05
# An exception's own text names kernels and files, so clients get these instead.
_DETAILS = {
    CLIENT_LEFT: "The client closed the connection.",
    503: "The service cannot take this request now.",
    TIMED_OUT: "The request took too long.",
}


def status_for(error: BaseException) -> int | None:
    """504 for a timeout, 503 for a full, faulted or closed runtime or a lost worker, else None.

    A group of exceptions has a status if all of its members have one.
    """
    if isinstance(error, BaseExceptionGroup):
        statuses = [status_for(each) for each in error.exceptions]
        return statuses[0] if all(statuses) else None
    if isinstance(error, TimeoutError):
        return TIMED_OUT
    return 503 if isinstance(error, Overloaded | DeviceFault | RuntimeClosed | WorkerLost) else None


def _route_path(scope: Scope) -> str:
    """The path as Starlette routes it: `root_path` is taken off only as whole segments."""
    path: str = scope["path"]
    rest = path.removeprefix(scope.get("root_path", ""))
    return rest if rest[:1] in ("", "/") else path


async def _call_tagged(
    app: App, name_of: Callable[[Scope], str | None], scope: Scope, receive: Receive, send: Send
) -> None:
    with tag(None if scope["type"] == "lifespan" else name_of(scope)):
        await app(scope, receive, send)


class GpuMiddleware:
    """Keeps a runtime open for an app, and ends the requests that nobody waits for.

    `runtime` is called at startup, in the process that serves, and `modules` are loaded. The
    app's own lifespan runs inside that. A request is cancelled when its client disconnects, or
    when its response has not begun after `timeout` seconds. The cancel comes once, and waits for
    anyio's shields to end. Errors become responses as `status_for` says. `health_path` answers 200
    while the runtime is healthy, and 503 otherwise. `runtime` may make a `Pool` instead.
    `tag` gives each request's or WebSocket's `aiogpu.tag` from its scope.
    """

    def __init__(
        self,
        app: App,
        *,
        runtime: Callable[[], AbstractAsyncContextManager[Runtime | Pool]] = Runtime,
        modules: Iterable[Module] = (),
        timeout: float | None = None,
        retry_after: int = 1,
        health_path: str | None = "/health",
        tag: Callable[[Scope], str | None] | None = None,
    ) -> None:
        if not callable(runtime):
            raise ArgumentError(
                f"GpuMiddleware: runtime is {runtime!r}. Pass a function that makes one, as in "
                "runtime=lambda: Runtime(...), so that each worker opens its own."
            )
        if isinstance(modules, Module):
            raise ArgumentError("GpuMiddleware: modules is one Module. Pass a list of them.")
        check_seconds("GpuMiddleware: timeout", timeout)
        if timeout == 0:  # which some servers take for no limit
            raise ArgumentError("GpuMiddleware: timeout is 0. For no limit, pass None.")
        retry_after = check_count("GpuMiddleware: retry_after", retry_after, least=0)
        if tag is not None and not callable(tag):
            raise ArgumentError(f"GpuMiddleware: tag is {tag!r}. Pass a function of the scope.")
        self._app = app if tag is None else functools.partial(_call_tagged, app, tag)
        self._open, self._modules = runtime, tuple(modules)
        self._timeout, self._retry_after, self._health_path = timeout, retry_after, health_path
        self._gpu: Runtime | Pool | None = None
        self._seconds_unwatched = min(timeout or _SECONDS_UNWATCHED, _SECONDS_UNWATCHED)
        # When each unwatched request arrived, oldest first. One timer serves them all.
        self._unwatched: dict[Request, float] = {}
        self._timer_loop: asyncio.AbstractEventLoop | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            app = self._lifespan if scope["type"] == "lifespan" else self._app
            return await app(scope, receive, send)
        if _route_path(scope) == self._health_path:
            if self._gpu is not None and self._gpu.healthy:
                return await self._respond(send, 200, "The runtime is healthy.")
            return await self._respond(send, 503, "The runtime is faulted or not open.")

        request = Request(scope, receive, send)
        loop = request.task.get_loop()
        self._unwatched[request] = loop.time()
        if self._timer_loop is not loop:
            self._watch_slow_requests()
        status = None
        try:
            await self._app(scope, request.receive, request.send)
        except asyncio.CancelledError as cancel:
            if not request.is_only_our_cancel(cancel):
                raise
            status = request.ended_with
        except Exception as error:
            if (status := status_for(error)) is None or request.response_start is not None:
                raise
        finally:
            self._unwatched.pop(request, None)
            request.close()
            if request.timeout_response is not None:
                await request.timeout_response
        unanswered = request.response_start is None and request.timeout_response is None
        if status is not None and unanswered:
            await self._respond_with_error(status, send)

    def _watch_slow_requests(self) -> None:
        loop = asyncio.get_running_loop()
        self._timer_loop, now = None, loop.time()
        for request, arrived in tuple(self._unwatched.items()):
            if (age := now - arrived) < self._seconds_unwatched:
                self._timer_loop = loop
                loop.call_later(self._seconds_unwatched - age, self._watch_slow_requests)
                return
            del self._unwatched[request]
            seconds_left = None if self._timeout is None else self._timeout - age
            request.watch(seconds_left, functools.partial(self._respond_with_error, TIMED_OUT))

    async def _respond_with_error(self, status: int, send: Send) -> None:
        with contextlib.suppress(OSError):  # how servers say that the client has gone
            await self._respond(send, status, _DETAILS[status])

    async def _respond(self, send: Send, status: int, detail: str) -> None:
        body = json.dumps({"detail": detail}).encode()
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        if status == 503:
            headers.append((b"retry-after", b"%d" % self._retry_after))
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        lifespan = Lifespan(await receive(), receive, send)
        try:
            asyncio.get_running_loop()  # under trio, fail now rather than at each request
            async with self._open() as gpu:
                for module in self._modules:
                    if not isinstance(gpu, Runtime):
                        raise ArgumentError(
                            "GpuMiddleware: a pool takes no modules. Load them in the pool's setup."
                        )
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
