"""The example service under real servers, over sockets."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from aiohttp import test_utils
from support.pictures import expected_cartoon, handmade_png, opened, saved, scene
from support.polling import block_until
from support.service_process import answer, serving

from aiogpu.testing import inject_fault
from examples.service import with_aiohttp

pytestmark = pytest.mark.slow

PIXELS = scene(alpha=True)
PNG = saved(PIXELS)
CONTROLLED = ("uvicorn", "support.service_with_controls:app", "--host", "127.0.0.1", "--port", "0")
GUNICORN = (
    "gunicorn",
    "support.service_with_controls:app",
    "--bind",
    "127.0.0.1:0",
    "--no-control-socket",
)
GUNICORN += ("--worker-class", "uvicorn_worker.UvicornWorker")


def assert_serves(server, pixels=PIXELS):
    response = server.client.post("/cartoon", content=saved(pixels))
    assert (response.status_code, response.headers["content-type"]) == (200, "image/png")
    np.testing.assert_array_equal(opened(response.content), expected_cartoon(pixels))


def begin_held_request(server):
    connection = server.begin_post("/cartoon", PNG)
    block_until(lambda: server.metric("queued_operations") > 0)
    return connection


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def service(request):
    with serving("examples.service", "--port", "0", device=request.param) as server:
        yield server


@pytest.fixture(scope="module", params=[("httptools", "uvloop"), ("h11", "asyncio")], ids="-".join)
def controlled(request):
    http, loop = request.param
    with serving(*CONTROLLED, "--http", http, "--loop", loop) as server:
        yield server


@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (300, 1), (45, 70), (301, 403)])
def test_a_png_comes_back_as_its_cartoon(service, shape):
    assert_serves(service, scene(*shape, alpha=shape[1] > 1))


def test_a_jpeg_comes_back_as_a_jpeg(service):
    jpeg = saved(scene(200, 300)[..., :3], "jpeg")
    response = service.client.post("/cartoon", content=jpeg)
    assert response.headers["content-type"] == "image/jpeg"
    assert abs(opened(response.content).astype(int) - expected_cartoon(opened(jpeg))).mean() < 5


def test_requests_at_once_each_get_their_own_answer(service):
    def colour(level):
        pixels = np.full((40, 64, 4), (level, 255 - level, 7, 255), "u1")
        pixels[:, 32:] = (255, 255, 255, 0)
        return service.client.post("/colour", content=saved(pixels)).json()["colour"]

    levels = range(0, 256, 8)
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(colour, levels)) == [f"#{n:02x}{255 - n:02x}07" for n in levels]
        list(pool.map(lambda n: assert_serves(service, scene(20 + n, 90)), range(16)))


@pytest.mark.parametrize("path", ["/cartoon", "/colour"])
def test_bad_uploads_are_the_clients_mistake(service, path):
    uploads = [
        (b"", 400, "empty"),
        (b"hello", 415, "not a PNG or JPEG"),
        (PNG[:-500], 400, "cut short"),
        (handmade_png(60_000, 60_000, 1, 0, b""), 413, "60000 by 60000"),
        (iter([bytes(1 << 20)] * 32 + [b"x"]), 413, "over 32 MiB"),
    ]
    for content, status, words in uploads:
        response = service.client.post(path, content=content)
        assert response.status_code == status
        assert words in response.json()["detail"]
    assert_serves(service)


def test_metrics_count_the_work(service):
    before = service.metric("launches_total", kernel="blur")
    assert_serves(service)
    assert before > 0  # the warm-up
    assert service.metric("launches_total", kernel="blur") == before + 2
    assert service.metric("healthy") == 1


def test_a_disconnect_cancels_queued_work(controlled):
    inked = controlled.metric("launches_total", kernel="ink")
    cancelled = controlled.metric("cancellations_total")
    controlled.client.post("/hold")
    connection = begin_held_request(controlled)
    assert controlled.client.get("/health").status_code == 200
    connection.close()
    block_until(lambda: controlled.metric("cancellations_total") == cancelled + 1, seconds=10)
    controlled.client.post("/release")
    assert controlled.metric("launches_total", kernel="ink") == inked
    assert_serves(controlled)


def test_unfinished_uploads_hold_places_until_their_clients_leave(controlled):
    def status():
        return controlled.client.post("/colour", content=PNG).status_code

    with (
        controlled.begin_post("/cartoon", PNG[:100], len(PNG)),
        controlled.begin_post("/colour", PNG[:100], len(PNG)),
    ):
        block_until(lambda: status() == 503, seconds=10)
    block_until(lambda: status() == 200, seconds=10)
    assert "Traceback" not in controlled.log


def test_overload_is_503_with_retry_after(controlled):
    controlled.client.post("/overload")
    for path in ["/cartoon", "/colour"]:
        response = controlled.client.post(path, content=PNG)
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert controlled.client.get("/health").status_code == 200
    controlled.client.post("/release")
    assert_serves(controlled)


def test_a_timeout_is_504():
    with serving(*CONTROLLED, TIMEOUT="2") as server:
        block_until(lambda: server.client.post("/hold").status_code == 200)  # it may compile first
        assert server.client.post("/cartoon", content=PNG).status_code == 504
        block_until(lambda: server.metric("cancellations_total") == 1)
        server.client.post("/release")
        assert_serves(server)


def test_a_fault_fails_requests_and_health():
    with serving(*CONTROLLED) as server:
        server.client.post("/hold")
        connection = begin_held_request(server)
        server.client.post("/fault")
        assert answer(connection)[0] == 503
        for path in ["/cartoon", "/colour"]:
            assert server.client.post(path, content=PNG).status_code == 503
        assert server.client.get("/health").status_code == 503
        assert server.metric("healthy") == 0


def test_sigterm_lets_open_requests_end():
    with serving(*CONTROLLED) as server:
        server.client.post("/hold")
        connection = begin_held_request(server)
        server.process.terminate()
        server.wait_for_log("Waiting for connections to close")
        server.process.send_signal(signal.SIGUSR2)
        status, body = answer(connection)
        assert status == 200
        np.testing.assert_array_equal(opened(body), expected_cartoon(PIXELS))
        server.process.wait(30)
        assert "Application shutdown complete" in server.log


@pytest.mark.parametrize(
    ("device", "preload"),
    [("cpu", False), ("cpu", True), pytest.param("cuda", True, marks=pytest.mark.gpu)],
)
def test_forked_gunicorn_workers_each_serve(device, preload):
    with serving(*GUNICORN, "--workers", "2", *["--preload"] * preload, device=device) as server:
        server.wait_for_log("Application startup complete", count=2)
        master = psutil.Process(server.process.pid)
        workers = master.children()
        for worker, other in [workers, workers[::-1]]:
            other.suspend()  # so that this worker must take the connections
            block_until(lambda other=other: other.status() == psutil.STATUS_STOPPED)
            importer = master.pid if preload else worker.pid
            assert server.client.get("/process").json() == {
                "importer": importer,
                "server": worker.pid,
            }
            assert_serves(server)
            other.resume()
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert server.log.count("Application shutdown complete") == 2


def test_gunicorn_replaces_a_worker_that_exits_on_a_fault():
    with serving(*GUNICORN, "--preload", EXIT_ON_FAULT="1") as server:
        server.client.post("/fault")
        server.wait_for_log("Application startup complete", count=2)
        assert_serves(server)


@pytest.mark.asyncio
async def test_the_aiohttp_example_after_a_fault(monkeypatch, caplog):
    monkeypatch.setenv("AIOGPU_DEVICE", "cpu")
    app = with_aiohttp.create_app()
    async with test_utils.TestClient(test_utils.TestServer(app, host="127.0.0.1")) as client:
        await inject_fault(app[with_aiohttp.GPU])
        response = await client.post("/cartoon", data=PNG)
        assert (response.status, response.headers["Retry-After"]) == (503, "1")
        assert (await client.get("/health")).status == 503


def test_the_aiohttp_example():
    with serving("examples.service.with_aiohttp", "0") as server:
        assert_serves(server)
        assert server.client.get("/health").status_code == 200
        assert server.client.post("/cartoon", content=b"hello").status_code == 415
        server.process.terminate()
        assert server.process.wait(30) == 0
