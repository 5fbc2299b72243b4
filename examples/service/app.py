"""The FastAPI app. A picture is sent as the request's body:

curl --data-binary @photo.jpg http://127.0.0.1:8000/cartoon --output cartoon.jpg
"""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import prometheus_client
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse

import aiogpu
from aiogpu.asgi import GpuMiddleware
from aiogpu.metrics import Collector

from . import images, pipeline

MAX_UPLOAD_BYTES = 32 << 20
PAGE = Path(__file__).with_name("index.html").read_text(encoding="utf-8")

router = APIRouter()


@router.post("/cartoon")
async def cartoon(request: Request) -> Response:
    """The picture as a cartoon, in the format that it came in."""
    with request.state.admission.one_picture():
        pixels, kind = await asyncio.to_thread(images.decode, await read_upload(request))
        pixels = await pipeline.cartoon(request.state.gpu, pixels)
        file = await asyncio.to_thread(images.encode, pixels, kind)
    return Response(file, media_type=f"image/{kind}")


@router.post("/colour")
async def colour(request: Request) -> dict[str, str]:
    """The picture's mean colour. Requests that arrive together share one launch."""
    with request.state.admission.one_picture():
        thumbnail = await asyncio.to_thread(images.thumbnail, await read_upload(request))
    return {"colour": await request.state.mean_colour(thumbnail)}


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    text = prometheus_client.generate_latest(request.state.registry)
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


@router.get("/", include_in_schema=False)
async def page() -> HTMLResponse:
    return HTMLResponse(PAGE)


async def read_upload(request: Request) -> bytes:
    chunks, size = [], 0
    async for chunk in request.stream():
        chunks.append(chunk)
        size += len(chunk)  # counted, since a chunked upload declares no length
        if size > MAX_UPLOAD_BYTES:
            limit = MAX_UPLOAD_BYTES >> 20
            raise images.BadImage(413, f"The file is over {limit} MiB. Send a smaller one.")
    return b"".join(chunks)


async def refuse(request: Request, error: Exception) -> Response:
    assert isinstance(error, images.BadImage)
    return JSONResponse({"detail": str(error)}, error.status)


class Admission:
    """Bounds the pictures in memory, which `max_pending` cannot: it counts only GPU work."""

    def __init__(self, limit: int) -> None:
        self._free = limit

    @contextlib.contextmanager
    def one_picture(self) -> Iterator[None]:
        if not self._free:
            raise aiogpu.Overloaded("Too many pictures are in progress.")
        self._free -= 1
        try:
            yield
        finally:
            self._free += 1


def create_app(
    runtime: Callable[[], aiogpu.Runtime] = aiogpu.Runtime,
    *,
    timeout: float = 30.0,
    max_pictures: int = 32,
) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
        gpu = await aiogpu.current_runtime()  # the middleware has opened it
        # The first copies allocate buffers. No client should have to wait for that.
        await pipeline.cartoon(gpu, np.zeros((512, 512, 4), np.uint8))
        registry = prometheus_client.CollectorRegistry()
        registry.register(Collector(gpu))
        mean_colours = functools.partial(pipeline.mean_colours, gpu)
        async with aiogpu.Batcher(mean_colours, max_size=16, max_wait=0.002) as batcher:
            yield {
                "admission": Admission(max_pictures),
                "mean_colour": batcher,
                "registry": registry,
            }

    # FastAPI's own documentation pages load scripts from the internet.
    app = FastAPI(title="aiogpu example", lifespan=lifespan, docs_url=None, redoc_url=None)
    app.add_middleware(GpuMiddleware, runtime=runtime, modules=[pipeline.module], timeout=timeout)
    app.add_exception_handler(images.BadImage, refuse)
    app.include_router(router)
    return app


app = create_app()
