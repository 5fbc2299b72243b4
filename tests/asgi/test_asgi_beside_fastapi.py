"""One FastAPI app under uvicorn, with and without the middleware. The same must happen."""

import asyncio
import contextlib
import logging
import socket
import threading

import anyio
import pytest
import pytest_asyncio
import uvicorn
import websockets
from fastapi import BackgroundTasks, Depends, FastAPI, Request, WebSocket, WebSocketDisconnect
from fastapi.responses import StreamingResponse
from starlette.background import BackgroundTask
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from support.holding import hold
from support.kernels import MODULE, ONE_THREAD, nothing
from support.polling import DEADLINE, until

import aiogpu
from aiogpu.asgi import GpuMiddleware
from aiogpu.testing import Latch

pytestmark = [pytest.mark.asyncio(loop_factories=["asyncio"]), pytest.mark.slow]

TIMEOUT = 1000
# Middleware, from the inside out. "http" is `@app.middleware("http")`, which adds tasks.
STACKS = ["none", "http", "gpu", "http+gpu", "gpu+http"]
only_with_the_middleware = pytest.mark.parametrize("service", STACKS[2:], indirect=True)


class Service:
    """The app, a client for it, and a log of what the handlers did."""

    def __init__(self, stack, clock):
        self.clock, self.log, self.futures, self._writers = clock, [], [], []
        self.go, self.threads_go = asyncio.Event(), threading.Event()
        self.app = FastAPI(max_body_size=1000)
        add_routes(self.app, self)
        mounted = FastAPI()
        add_routes(mounted, self)
        self.app.mount("/mounted", mounted)
        self.app.mount("/roomy", RequestBodyLimitMiddleware(mounted, max_body_size=5000))
        self.app.add_middleware(self._pause_before_routing)
        for layer in stack.split("+"):
            if layer == "http":
                self.app.middleware("http")(lambda request, call_next: call_next(request))
            elif layer == "gpu":
                self.app.add_middleware(
                    GpuMiddleware,
                    runtime=lambda: aiogpu.Runtime("cpu", max_streams=1),
                    modules=[MODULE],
                    timeout=TIMEOUT,
                )

    def _pause_before_routing(self, app):
        async def middleware(scope, receive, send):
            if scope.get("query_string") == b"pause":
                await self.pause()
            await app(scope, receive, send)

        return middleware

    @contextlib.asynccontextmanager
    async def serving(self):
        self.server = uvicorn.Server(uvicorn.Config(self.app, log_config=None, lifespan="on"))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
            task = asyncio.create_task(self.server.serve([listener]))
            await until(lambda: self.server.started)
            try:
                yield self
            finally:
                await self.leave()
                self.proceed()
                self.server.should_exit = True
                while not task.done():
                    await self.clock.advance(0.1)

    async def pause(self):
        self.log.append("paused")
        await self.go.wait()

    def proceed(self):
        self.go.set()
        self.threads_go.set()

    async def send(self, line, *headers, body=b""):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        self._writers.append(writer)
        self.write(
            "\r\n".join([f"{line} HTTP/1.1", "host: test", *headers, "", ""]).encode() + body
        )
        return reader

    def write(self, data):
        self._writers[-1].write(data)

    async def logged(self, event, count=1):
        """Wait for the event, and until the middleware has begun to watch the request."""
        await until(lambda: self.log.count(event) >= count)
        await self.clock.advance(1)

    async def leave(self):
        while self._writers:
            self._writers.pop().close()
        await until(lambda: not self.server.server_state.connections)
        await self.clock.settle()

    async def finished(self):
        """The log, once every handler has ended."""
        await until(lambda: not self.server.server_state.tasks)
        return self.log


def add_routes(app, service):
    log, paused = service.log, [Depends(service.pause)]

    @app.post("/size")
    @app.post("/size-later", dependencies=paused)
    async def size(request: Request):
        log.append("reading")
        return len(await request.body())

    @app.post("/refuse", dependencies=paused, status_code=401)
    async def refuse():
        pass

    def session():
        try:
            yield
        finally:
            log.append("session closed")

    @app.get("/blocking", dependencies=[Depends(session)])
    def blocking():
        log.append("blocked")
        service.threads_go.wait(DEADLINE)
        log.append("session used")

    @app.get("/shielded")
    async def shielded():
        with anyio.CancelScope(shield=True):
            await service.pause()
            await asyncio.sleep(0)
            log.append("written")

    @app.get("/shielded-in-gather")
    async def gathers():
        await asyncio.gather(shielded(), asyncio.sleep(0))

    def transaction():
        yield
        log.append("committed")

    @app.get("/validated", dependencies=[Depends(transaction)])
    def validated(tasks: BackgroundTasks) -> dict:
        blocking()
        tasks.add_task(log.append, "background ended")
        return {}

    @app.get("/cleanup")
    async def cleanup():
        try:
            await service.pause()
        finally:
            for _ in range(3):
                await asyncio.sleep(0)
            log.append("cleaned up")

    @app.get("/background")
    async def background(tasks: BackgroundTasks):
        tasks.add_task(service.pause)
        tasks.add_task(log.append, "background ended")

    @app.get("/stream")
    async def stream():
        async def chunks():
            try:
                yield "first"
                await service.pause()
                yield "second"
            finally:
                log.append("stream ended")

        async def afterwards():
            await asyncio.sleep(0)
            log.append("background ended")

        return StreamingResponse(chunks(), background=BackgroundTask(afterwards))

    @app.websocket("/echo")
    async def echo(connection: WebSocket):
        await connection.accept()
        try:
            while True:
                await connection.send_text(await connection.receive_text())
        except WebSocketDisconnect as disconnect:
            await asyncio.sleep(0)
            log.append(disconnect.code)

    async def launch():
        service.futures.append(aiogpu.launch(nothing, **ONE_THREAD))
        log.append("launched")
        await service.futures[-1]

    @app.post("/launch")
    async def launches(request: Request, read: bool = False):
        if read:
            await request.body()
        await launch()

    @app.post("/launch-after-shield")
    async def launches_after_a_shield():
        await shielded()
        await launch()

    @app.post("/launch-in-stream")
    async def launches_in_a_stream():
        async def chunks():
            yield "first"
            await launch()

        return StreamingResponse(chunks())


@pytest_asyncio.fixture(params=STACKS)
async def service(request, clock):
    errors = []
    handler = logging.Handler(logging.ERROR)
    handler.emit = lambda record: errors.append(handler.format(record))
    logging.getLogger("uvicorn").addHandler(handler)
    async with Service(request.param, clock).serving() as service:
        yield service
    logging.getLogger("uvicorn").removeHandler(handler)
    assert errors == []


@pytest.fixture(params=["", "/mounted"], ids=["top", "mounted"])
def root(request):
    return request.param


async def status(reader):
    head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), DEADLINE)
    return int(head.split()[1])


@pytest.mark.parametrize(("size", "expected"), [(1000, 200), (1001, 413)])
async def test_a_body_that_is_read_late(service, root, size, expected):
    line = f"POST {root}/size-later"
    reader = await service.send(line, f"content-length: {size}", body=bytes(size))
    await service.logged("paused")
    service.proceed()
    assert await status(reader) == expected
    await service.finished()


async def test_a_slow_chunked_body_that_passes_the_limit(service, root):
    reader = await service.send(f"POST {root}/size", "transfer-encoding: chunked")
    for _ in range(3):
        await service.logged("reading")
        service.write(b"190\r\n" + bytes(0x190) + b"\r\n")
    assert await status(reader) == 413
    await service.finished()


async def test_a_route_may_raise_the_limit(service):
    reader = await service.send("POST /roomy/size?pause", "content-length: 2000", body=bytes(2000))
    await service.logged("paused")
    service.proceed()
    assert (await status(reader), await reader.readexactly(4)) == (200, b"2000")


@pytest.mark.parametrize(("route", "expected"), [("refuse", 401), ("size-later", 100)])
async def test_only_the_app_asks_for_a_body(service, route, expected):
    reader = await service.send(f"POST /{route}", "expect: 100-continue", "content-length: 5")
    await service.logged("paused")
    service.proceed()
    assert await status(reader) == expected
    if expected == 100:
        service.write(b"hello")
        assert await status(reader) == 200


async def test_a_dependency_outlives_a_def_handler_whose_client_left(service, root):
    await service.send(f"GET {root}/blocking")
    await service.logged("blocked")
    await service.leave()
    for _ in range(3):  # a cleanup that had wrongly begun on a thread is over after these
        await anyio.to_thread.run_sync(int)
    service.proceed()
    assert await service.finished() == ["blocked", "session used", "session closed"]


async def test_def_handlers_keep_their_threads_when_clients_leave(service):
    threads = anyio.to_thread.current_default_thread_limiter()
    for _ in range(3):
        await service.send("GET /blocking")
    await service.logged("blocked", 3)
    await service.leave()
    assert threads.borrowed_tokens == 3


@pytest.mark.parametrize("service", ["none", "gpu"], indirect=True)
async def test_a_def_handler_commits_although_the_client_left(service, root):
    await service.send(f"GET {root}/validated")
    await service.logged("blocked")
    await service.leave()
    service.proceed()
    assert {"committed", "background ended"} < set(await service.finished())


@pytest.mark.parametrize(
    ("service", "route"),
    [(stack, "shielded") for stack in STACKS]
    + [(stack, "shielded-in-gather") for stack in ("none", "gpu", "gpu+http")],
    indirect=["service"],
)
async def test_a_shielded_write_ends_although_the_client_left(service, root, route):
    await service.send(f"GET {root}/{route}")
    await service.logged("paused")
    await service.leave()
    service.proceed()
    assert await service.finished() == ["paused", "written"]


# Not "http+gpu": there the handler is in an anyio task group, which cancels at every await.
@pytest.mark.parametrize("service", ["none", "gpu", "gpu+http"], indirect=True)
async def test_a_finally_block_can_await_after_the_client_left(service, root):
    await service.send(f"GET {root}/cleanup")
    await service.logged("paused")
    await service.leave()
    service.proceed()
    assert await service.finished() == ["paused", "cleaned up"]


async def test_background_tasks_outlast_the_client_and_the_timeout(service, root):
    assert await status(await service.send(f"GET {root}/background")) == 200
    await service.logged("paused")
    await service.leave()
    await service.clock.advance(2 * TIMEOUT)
    service.proceed()
    assert await service.finished() == ["paused", "background ended"]


async def test_a_stream_arrives_piece_by_piece_and_outlasts_the_timeout(service, root):
    reader = await service.send(f"GET {root}/stream")
    await reader.readuntil(b"first\r\n")
    await service.clock.advance(2 * TIMEOUT)
    service.proceed()
    assert await reader.readuntil(b"0\r\n\r\n") == b"6\r\nsecond\r\n0\r\n\r\n"
    assert await service.finished() == ["paused", "stream ended", "background ended"]


@pytest.mark.parametrize("seconds", [0, 1])
async def test_a_stream_whose_client_left_ends_and_runs_its_background_task(service, root, seconds):
    await (await service.send(f"GET {root}/stream")).readuntil(b"first")
    await service.clock.advance(seconds)
    await service.leave()
    assert await service.finished() == ["paused", "stream ended", "background ended"]


async def test_a_websocket_outlasts_the_timeout_and_hears_its_close(service, root):
    url = f"ws://127.0.0.1:{service.port}{root}/echo"
    service.server.config.ws_ping_interval = None
    async with websockets.connect(url, ping_interval=None, proxy=None) as connection:
        await service.clock.advance(2 * TIMEOUT)
        await connection.send("hello")
        assert await connection.recv() == "hello"
        await connection.close(4000)
    assert await service.finished() == [4000]


@only_with_the_middleware
@pytest.mark.parametrize(
    ("route", "headers"),
    [
        ("launch", []),
        ("launch", ["content-length: 5"]),
        ("launch?read=1", ["content-length: 5", "expect: 100-continue"]),
        ("launch-in-stream", []),
    ],
)
async def test_the_work_of_a_client_that_left_never_runs(service, root, route, headers):
    async with Latch(await aiogpu.current_runtime()) as latch:
        await hold(latch)
        await service.send(f"POST {root}/{route}", *headers, body=b"hello" if headers else b"")
        await service.logged("launched")
        await service.leave()
        await service.finished()
        await service.futures[0].settled()
        assert service.futures[0].state == "dropped"


@only_with_the_middleware
async def test_the_cancel_comes_as_soon_as_a_shield_ends(service):
    async with Latch(await aiogpu.current_runtime()) as latch:
        await hold(latch)
        await service.send("POST /launch-after-shield")
        await service.logged("paused")
        await service.leave()
        service.proceed()
        assert await service.finished() == ["paused", "written", "launched"]
        assert service.futures[0].cancelled()


@only_with_the_middleware
async def test_a_def_handler_gets_its_504_on_time_and_ends_in_peace(service):
    reader = await service.send("GET /blocking")
    await service.logged("blocked")
    await service.clock.advance(TIMEOUT)
    assert (await status(reader), service.log) == (504, ["blocked"])
    service.proceed()
    assert await service.finished() == ["blocked", "session used", "session closed"]
