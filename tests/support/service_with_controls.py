"""The example service on one stream, with routes that hold, overload and fault its runtime."""

import asyncio
import contextlib
import os
import signal

from fastapi import Request

from aiogpu import Runtime
from aiogpu.testing import Latch, inject_fault, overloaded
from examples.service.app import create_app

IMPORTED_BY = os.getpid()


def on_fault(error):
    if os.environ.get("EXIT_ON_FAULT"):
        signal.raise_signal(signal.SIGTERM)


app = create_app(
    lambda: Runtime(max_streams=1, max_pending=64, on_fault=on_fault),
    timeout=float(os.environ.get("TIMEOUT", 30)),
    max_pictures=2,
)
held = contextlib.AsyncExitStack()


@app.post("/hold")
async def hold(request: Request):
    latch = await held.enter_async_context(Latch(request.state.gpu))
    latch.hold()
    await latch.entered()
    # For when the server no longer listens.
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, latch.release)


@app.post("/overload")
async def overload(request: Request):
    await held.enter_async_context(overloaded(request.state.gpu))


@app.post("/release")
async def release(request: Request):
    await held.aclose()
    await request.state.gpu.drain()


@app.post("/fault")
async def fault(request: Request):
    await inject_fault(request.state.gpu)


@app.get("/process")
async def process():
    return {"importer": IMPORTED_BY, "server": os.getpid()}
