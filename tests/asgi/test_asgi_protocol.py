"""The middleware around bare ASGI apps, with the test as the server."""

import asyncio
import contextlib
import contextvars

import anyio
import pytest
from support.polling import until

from aiogpu import ArgumentError, DeviceFault, LaunchError, Module, Overloaded, Runtime
from aiogpu.asgi import GpuMiddleware, status_for
from aiogpu.testing import Latch

with_a_clock = pytest.mark.asyncio(loop_factories=["asyncio"])

START = {"type": "http.response.start", "status": 200}
DISCONNECT = {"type": "http.disconnect"}


def chunk(body=b"", more=False, kind="http.request"):
    return {"type": kind, "body": body, "more_body": more}


class Call:
    def __init__(self, app, *messages, **scope):
        self.inbox, self.outbox, self.readers = asyncio.Queue(), asyncio.Queue(), 0
        for message in messages:
            self.inbox.put_nowait(message)
        self.scope = {"type": "http", "path": "/", "state": {}} | scope
        self.task = asyncio.create_task(app(self.scope, self.receive, self.outbox.put))

    async def receive(self):
        assert self.readers == 0
        self.readers += 1
        try:
            message = await self.inbox.get()
            if isinstance(message, Exception):
                raise message
            return message
        finally:
            self.readers -= 1

    async def heard(self, key="type"):
        return (await asyncio.wait_for(self.outbox.get(), 30))[key]

    async def ended(self):
        await asyncio.wait_for(self.task, 10)
        assert self.task.cancelling() == 0

    async def watched(self):
        await until(lambda: self.readers)


def start(app, **options):
    service = GpuMiddleware(app, runtime=lambda: Runtime("cpu"), **options)
    return service, Call(service, {"type": "lifespan.startup"}, type="lifespan")


async def forever(scope, receive, send):
    await asyncio.Event().wait()


async def no_lifespan(scope, receive, send):
    raise ValueError("only HTTP")


async def ignores_lifespan(scope, receive, send):
    pass


async def has_lifespan(scope, receive, send):
    for _ in range(2):
        message = await receive()
        await scope["state"]["gpu"].zeros(4)
        await send({"type": message["type"] + ".complete"})


@pytest.mark.asyncio
@pytest.mark.parametrize("app", [no_lifespan, ignores_lifespan, has_lifespan])
async def test_the_runtime_is_open_for_the_lifespan_and_drains_at_its_end(app):
    service, lifespan = start(app)
    assert await Call(service, path="/health").heard("status") == 503
    assert await lifespan.heard() == "lifespan.startup.complete"
    for path, root in [("/v1/health", "/v1"), ("/health", "/"), ("/health", "/he")]:
        assert await Call(service, path=path, root_path=root).heard("status") == 200
    async with Latch(lifespan.scope["state"]["gpu"]) as latch:
        held = latch.hold()
        lifespan.inbox.put_nowait({"type": "lifespan.shutdown"})
        async with asyncio.timeout(10):
            while await Call(service, path="/health").heard("status") == 200:
                pass
        assert lifespan.outbox.empty()
    assert await lifespan.heard() == "lifespan.shutdown.complete"
    assert held.state == "finished"
    await lifespan.ended()


@pytest.mark.asyncio
@pytest.mark.parametrize("how", ["raises", "reports", "module"])
async def test_a_failed_start_is_reported_once_and_closes_the_runtime(how):
    async def app(scope, receive, send):
        await receive()
        if how == "raises":
            raise KeyError("no_such_name")
        await send({"type": "lifespan.startup.failed", "message": "no_such_name"})

    modules = [Module("__global__ void k() { no_such_name(); }")] if how == "module" else []
    service, lifespan = start(app, modules=modules)
    with pytest.raises(Exception, match="no_such_name"):
        await lifespan.task
    message = lifespan.outbox.get_nowait()
    assert message["type"] == "lifespan.startup.failed"
    assert "no_such_name" in message["message"]
    assert lifespan.outbox.empty()
    assert await Call(service, path="/health").heard("status") == 503


@pytest.mark.asyncio
@pytest.mark.parametrize("reads", [0, 1, 2], ids=["no reads", "reads the body", "listens"])
async def test_a_disconnect_cancels_the_app(reads):
    async def app(scope, receive, send):
        for _ in range(reads):
            await receive()
        await forever(scope, receive, send)

    call = Call(GpuMiddleware(app), chunk())
    await call.watched()
    call.inbox.put_nowait(DISCONNECT)
    await call.ended()
    assert await call.heard("status") == 499


@with_a_clock
async def test_a_slow_upload_arrives_whole_and_is_not_read_ahead(clock):
    parts, go_on = [], asyncio.Event()

    async def app(scope, receive, send):
        parts.append((await receive())["body"])
        await go_on.wait()
        for _ in range(9):
            parts.append((await receive())["body"])

    call = Call(GpuMiddleware(app))
    await clock.advance(1)  # so that it is watched while the app itself is reading
    for n in range(10):
        call.inbox.put_nowait(chunk(bytes([n]), more=n < 9))
    await clock.advance(1)
    assert call.inbox.qsize() == 7
    go_on.set()
    await call.ended()
    assert b"".join(parts) == bytes(range(10))
    await asyncio.sleep(0)
    assert asyncio.all_tasks() == {asyncio.current_task()}


@with_a_clock
async def test_a_response_outlasts_the_timeout_and_background_work_the_client(clock):
    heard = []

    async def app(scope, receive, send):
        await send(START)
        await clock.advance(1)
        await send(chunk(kind="http.response.body"))
        call.inbox.put_nowait(DISCONNECT)
        heard.extend([await receive(), await receive()])

    call = Call(GpuMiddleware(app, timeout=0.01))
    await call.ended()
    assert heard == [DISCONNECT] * 2


@pytest.mark.asyncio
async def test_a_disconnect_ends_a_streamed_response():
    async def app(scope, receive, send):
        await send(START)
        await send(chunk(more=True, kind="http.response.body"))
        await forever(scope, receive, send)

    call = Call(GpuMiddleware(app), DISCONNECT)
    await call.ended()
    assert call.outbox.qsize() == 2


@with_a_clock
async def test_a_response_of_known_length_is_left_to_end(clock):
    async def app(scope, receive, send):
        await send(START | {"headers": [(b"content-length", b"0")]})
        await clock.advance(1)
        await send(chunk(kind="http.response.body"))

    call = Call(GpuMiddleware(app), DISCONNECT)
    await call.ended()
    assert call.outbox.qsize() == 2


@with_a_clock
async def test_an_error_that_was_read_ahead_reaches_the_app(clock):
    async def app(scope, receive, send):
        await clock.advance(1)
        assert call.inbox.empty()
        assert await receive() == chunk(more=True)
        await receive()

    call = Call(GpuMiddleware(app), chunk(more=True), KeyError("too large"))
    with pytest.raises(KeyError, match="too large"):
        await call.ended()


@with_a_clock
async def test_a_shield_around_the_middleware_does_not_stop_it(clock):
    async def outer(*arguments):
        with anyio.CancelScope(shield=True):
            await GpuMiddleware(forever)(*arguments)

    call = Call(outer, DISCONNECT)
    await clock.advance(1)
    assert await call.heard("status") == 499


@with_a_clock
async def test_outer_middleware_sees_each_requests_own_context(clock):
    path, seen, service = contextvars.ContextVar("path"), [], GpuMiddleware(forever)

    async def outer(scope, receive, send):
        def noting_receive():
            seen.append((path.get(), scope["path"]))
            return receive()

        path.set(scope["path"])
        await service(scope, noting_receive, send)

    calls = [Call(outer, DISCONNECT, path=each) for each in ("/a", "/b")]
    await clock.advance(1)
    for call in calls:
        await call.ended()
    assert seen == [("/a", "/a"), ("/b", "/b")]


@with_a_clock
async def test_each_timeout_counts_from_its_own_arrival(clock):
    service, calls = GpuMiddleware(forever, timeout=1000), []
    for seconds, ended in [(0, 0), (600, 0), (600, 2), (600, 3), (1200, 5)]:
        calls.append(Call(service))
        await clock.advance(seconds)
        assert sum(call.task.done() for call in calls) == ended
    assert [await call.heard("status") for call in calls] == [504] * 5


@pytest.mark.asyncio
async def test_a_timeout_that_passes_before_a_request_is_watched():
    call = Call(GpuMiddleware(forever, timeout=0.001))
    await call.ended()
    assert await call.heard("status") == 504


def test_an_app_can_move_to_a_new_loop():
    async def app(scope, receive, send):
        await (send(START) if scope["path"] == "/quick" else forever(scope, receive, send))

    async def status(path):
        return await Call(service, path=path).heard("status")

    service = GpuMiddleware(app, timeout=0.05)
    assert [asyncio.run(status(path)) for path in ["/quick", "/slow"]] == [200, 504]


@pytest.mark.asyncio
@pytest.mark.parametrize("also_timed_out", [False, True])
async def test_the_servers_own_cancel_passes_through(also_timed_out):
    waiting = asyncio.Event()

    async def app(scope, receive, send):
        if also_timed_out:
            with contextlib.suppress(asyncio.CancelledError):
                await forever(scope, receive, send)
        waiting.set()
        await forever(scope, receive, send)

    call = Call(GpuMiddleware(app, timeout=0.001 if also_timed_out else None))
    await waiting.wait()
    call.task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call.task


@pytest.mark.asyncio
async def test_a_timeout_that_follows_the_servers_cancel_does_not_hide_it():
    async def app(scope, receive, send):
        try:
            asyncio.current_task().cancel()
            await forever(scope, receive, send)
        finally:
            await forever(scope, receive, send)

    call = Call(GpuMiddleware(app, timeout=0.01))
    with pytest.raises(asyncio.CancelledError):
        await call.task


@with_a_clock
async def test_a_timeout_is_504_after_a_cancel_that_was_dealt_with(clock):
    async def app(scope, receive, send):
        # Before Python 3.13, a TaskGroup that fails leaves its task like this.
        with contextlib.suppress(asyncio.CancelledError):
            asyncio.current_task().cancel()
            await forever(scope, receive, send)
        helper = asyncio.create_task(forever(scope, receive, send))
        try:
            async with asyncio.timeout(0):
                await forever(scope, receive, send)
        except TimeoutError:
            await forever(scope, receive, send)
        finally:
            helper.cancel()
            await helper

    call = Call(GpuMiddleware(app, timeout=100))
    await clock.advance(100)
    await call.task
    assert await call.heard("status") == 504


@pytest.mark.asyncio
async def test_a_disconnect_does_not_hide_a_cancel_that_has_yet_to_land():
    answer = asyncio.get_running_loop().create_future()

    async def app(scope, receive, send):
        await answer

    call = Call(GpuMiddleware(app))
    await call.watched()
    call.inbox.put_nowait(DISCONNECT)
    answer.set_result(None)
    call.task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call.task


@pytest.mark.asyncio
async def test_errors_become_responses_only_if_known_and_in_time():
    async def app(scope, receive, send):
        if scope["path"] == "/late":
            await send(START)
        raise scope["error"]

    service = GpuMiddleware(app, retry_after=7)
    call = Call(service, error=Overloaded("secret_kernel"))
    assert (b"retry-after", b"7") in await call.heard("headers")
    assert b"secret_kernel" not in await call.heard("body")
    with pytest.raises(LaunchError):
        await Call(service, error=LaunchError()).task
    with pytest.raises(Overloaded):
        await Call(service, error=Overloaded(), path="/late").task


@pytest.mark.asyncio
async def test_websockets_and_a_disabled_health_path_reach_the_app():
    with pytest.raises(ValueError, match="only HTTP"):
        await Call(GpuMiddleware(no_lifespan), type="websocket", path="/health").task
    with pytest.raises(ValueError, match="only HTTP"):
        await Call(GpuMiddleware(no_lifespan, health_path=None), path="/health").task


def test_a_group_has_a_status_only_if_it_hides_no_other_error():
    assert (
        status_for(ExceptionGroup("", [ExceptionGroup("", [DeviceFault()]), Overloaded()])) == 503
    )
    assert status_for(ExceptionGroup("", [TimeoutError()])) == 504
    assert status_for(ExceptionGroup("", [Overloaded(), KeyError()])) is None


@pytest.mark.asyncio
async def test_requests_and_websockets_are_tagged_by_their_scope():
    async def app(scope, receive, send):
        if scope["type"] != "lifespan":
            await asyncio.sleep(0)
            await gpu.zeros(1)

    service, lifespan = start(app, tag=lambda scope: scope["tenant"])
    await lifespan.heard()
    gpu = lifespan.scope["state"]["gpu"]
    calls = [Call(service, tenant=name) for name in ("a", "b", "a", None)]
    for call in (*calls, Call(service, type="websocket", tenant="c")):
        await call.ended()
    assert await Call(service, path="/health").heard("status") == 200
    with pytest.raises(ArgumentError, match="tag: name has type bytes"):
        await Call(service, tenant=b"a").ended()
    assert {name: row.launches for name, row in gpu.stats().tags.items()} == {
        "a": 2,
        "b": 1,
        "c": 1,
    }
    lifespan.inbox.put_nowait({"type": "lifespan.shutdown"})
    await lifespan.ended()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("runtime", Runtime("cpu")),
        ("modules", Module("__global__ void k() {}")),
        ("timeout", 0),
        ("timeout", "5"),
        ("timeout", float("nan")),
        ("retry_after", 0.5),
        ("tag", "tenant"),
    ],
)
def test_bad_options(name, value):
    with pytest.raises(ArgumentError, match=f"GpuMiddleware: {name} is"):
        GpuMiddleware(forever, **{name: value})
