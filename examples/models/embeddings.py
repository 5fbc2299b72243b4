"""Serves a sentence-transformers model at an OpenAI-compatible /v1/embeddings.

curl http://127.0.0.1:8000/v1/embeddings --json '{"model": "all-MiniLM-L6-v2", "input": "Hello"}'
"""

import asyncio
import contextlib
import gc
import time
from collections.abc import AsyncIterator
from pathlib import PurePath

import prometheus_client
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

import aiogpu
from aiogpu.asgi import GpuMiddleware
from aiogpu.metrics import Collector

from . import command_line, openai_format
from .admission import Admission
from .embedder import Embedder
from .openai_format import Refusal

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DTYPES = ("auto", "float32", "bfloat16", "float16")
BYTES_PER_VALUE = 24  # in the vectors and in the JSON that is made of them


def create_app(name: str = MODEL, dtype: str = "auto", timeout: float = 120) -> FastAPI:
    embedder, admission = Embedder(name, dtype), Admission()
    registry, reader = prometheus_client.CollectorRegistry(), openai_format.QueryReader()
    listing = {"object": "model", "id": name, "created": int(time.time()), "owned_by": "local"}

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        gpu = await aiogpu.current_runtime()  # the middleware has opened it
        await embedder.start(gpu)
        registry.register(Collector({gpu.device: gpu, "embeddings": embedder.captured}))
        gc.freeze()  # or every full collection would walk PyTorch and transformers
        yield

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.add_middleware(GpuMiddleware)
    # The middleware would answer the last two as well, but not in OpenAI's format.
    for kind in (HTTPException, aiogpu.AiogpuError, TimeoutError):
        app.add_exception_handler(kind, openai_format.error_response)

    def check_name(model: str) -> None:
        if model not in (name, PurePath(name).name):
            message = f"The model {model!r} is not served here. Ask for {name!r}."
            raise Refusal(message, "model", 404, "model_not_found")

    @app.post("/v1/embeddings")
    async def embeddings(request: Request) -> Response:
        async with asyncio.timeout(timeout):
            with admission.request() as reserve:
                query = await reader.read(request, reserve)
                check_name(query.model)
                if query.dimensions not in (None, embedder.dimensions):
                    message = f"This model has {embedder.dimensions} dimensions only."
                    raise Refusal(message, "dimensions")
                texts = query.texts
                reserve(len(texts) * embedder.dimensions * BYTES_PER_VALUE)
                return await openai_format.embeddings_response(query, *await embedder(texts))

    @app.get("/v1/models")
    async def models() -> Response:
        return openai_format.json_response({"object": "list", "data": [listing]})

    @app.get("/v1/models/{model:path}")
    async def one_model(model: str) -> Response:
        check_name(model)
        return openai_format.json_response(listing)

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    return app


if __name__ == "__main__":
    command_line.serve(
        create_app,
        MODEL,
        dtype={"choices": DTYPES, "default": "auto", "help": "auto is the model's own precision"},
    )
