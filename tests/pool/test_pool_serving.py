"""A pool behind FastAPI: `/health` follows it, and the service outlives its workers."""

import asyncio
import contextlib
import os
import signal
import socket

import httpx
import numpy as np
import pytest
import uvicorn
from fastapi import FastAPI, Request
from support.polling import DEADLINE, until

import aiogpu
from aiogpu.asgi import GpuMiddleware
from examples.pool import embed
from pool.calls import alive, endless, module, trap, tripled, warm_up

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.slow,
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
]


@contextlib.asynccontextmanager
async def serving(app):
    """A client of the app under uvicorn, and the app's pool."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="on"))
        task = asyncio.create_task(server.serve([listener]))
        try:
            await until(lambda: server.started or task.done())
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            async with httpx.AsyncClient(base_url=url, timeout=DEADLINE, trust_env=False) as client:
                yield client, server.lifespan.state["gpu"]
        finally:
            server.should_exit = True
            await task


async def test_health_follows_the_pool_and_requests_outlive_its_workers(device, gate, caplog):
    async def setup(gpu):
        gate.note("set up")
        if len(gate.pids("set up")) > 2:
            await gate.hold()
        return await warm_up(gpu)

    app = FastAPI()
    app.add_middleware(
        GpuMiddleware, runtime=lambda: aiogpu.Pool(device, workers=1, setup=setup, grace=0.5)
    )

    @app.get("/triple")
    async def triple(request: Request):
        return (await request.state.gpu.call(tripled, np.ones(1, "f4"))).item()

    @app.get("/break/{how}")
    async def break_it(how: str, request: Request):
        await request.state.gpu.call({"trap": trap, "endless": endless}[how], gate)

    async def status(path):
        return (await client.get(path)).status_code

    async with serving(app) as (client, pool):
        assert [await status(path) for path in ("/health", "/break/trap")] == [200, 503]
        assert [await status(path) for path in ("/health", "/triple")] == [200, 200]

        os.kill(pool.workers()[0].pid, signal.SIGKILL)  # while no spare is ready
        await until(lambda: not pool.healthy)
        waiting = asyncio.create_task(client.get("/triple"))
        assert await status("/health") == 503
        gate.open()
        assert ((await waiting).json(), await status("/health")) == (3.0, 200)

        leaving = asyncio.create_task(client.get("/break/endless"))
        (stuck,) = await gate.reached("spinning")
        leaving.cancel()
        await until(lambda: not alive(stuck))
        assert (await client.get("/triple")).json() == 3.0
    assert not any(map(alive, gate.pids("set up")))


async def test_modules_are_refused_with_a_pool():
    async def receive():
        return {"type": "lifespan.startup"}

    async def send(message):
        sent.append(message["type"])

    sent = []
    app = GpuMiddleware(FastAPI(), runtime=lambda: aiogpu.Pool("cpu"), modules=[module])
    with pytest.raises(aiogpu.ArgumentError, match="Load them in the pool's setup"):
        await app({"type": "lifespan"}, receive, send)
    assert sent == ["lifespan.startup.failed"]


@pytest.mark.torch
async def test_a_captured_model_outlives_a_token_id_out_of_range(device, monkeypatch, caplog):
    pytest.importorskip("torch")

    async def ask(ids):
        return await client.post("/embed", json=ids)

    async def keep_asking(ids, expected):
        while running:
            response = await ask(ids)
            statuses.append(response.status_code)
            if response.status_code == 200:
                np.testing.assert_allclose(response.json(), expected, atol=1e-3)

    monkeypatch.setenv("AIOGPU_DEVICE", "cuda:0" if device == "cuda" else device)
    texts = [list(range(length, 2 * length)) for length in (1, 5, 32, 33, 128)]
    running, statuses = True, []
    async with serving(embed.app) as (client, pool), asyncio.TaskGroup() as group:
        vectors = [(await ask(ids)).json() for ids in texts]
        assert np.ptp(vectors, axis=0).mean() > 0.5
        for ids, vector in zip(texts, vectors, strict=True):
            group.create_task(keep_asking(ids, vector))
        await until(lambda: len(statuses) > 50)
        bad = await ask([1, embed.VOCABULARY, 2])
        served = len(statuses)
        await until(lambda: statuses[served:].count(200) > 50)
        running = False
        assert (await client.get("/health")).status_code == 200
        assert (bad.status_code, pool.workers()[0].restarts) == (422, 0)
    assert set(statuses) == {200}
