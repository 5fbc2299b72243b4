"""Serves a sentence-transformers model at an OpenAI-compatible /v1/embeddings.

curl http://127.0.0.1:8000/v1/embeddings --json '{"model": "all-MiniLM-L6-v2", "input": "Hello"}'
"""

import asyncio
import contextlib
import gc
from collections.abc import AsyncIterator

import prometheus_client
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response

import aiogpu
from aiogpu.metrics import Collector

from . import command_line, openai_format
from .admission import Admission
from .embedder import Embedder
from .openai_format import Refusal

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BYTES_PER_VALUE = 24  # in the vectors and in the JSON that is made of them


def create_app(name: str = MODEL, dtype: str = "auto", timeout: float = 120) -> Starlette:
    embedder, admission = Embedder(name, dtype), Admission()
    registry, reader = prometheus_client.CollectorRegistry(), openai_format.QueryReader()

    @contextlib.asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        gpu = await aiogpu.current_runtime()  # the middleware has opened it
        async with embedder.running(gpu):
            registry.register(Collector({gpu.device: gpu, "embeddings": embedder.captured}))
            gc.freeze()  # or every full collection would walk PyTorch and transformers
            yield

    app = openai_format.new_app(name, lifespan, registry)

    async def embeddings(request: Request) -> Response:
        async with asyncio.timeout(timeout):
            with admission.request() as reserve:
                query = await reader.read(request, reserve)
                openai_format.check_name(query.model, name)
                if query.dimensions not in (None, embedder.dimensions):
                    message = f"This model has {embedder.dimensions} dimensions only."
                    raise Refusal(message, "dimensions")
                texts = query.texts
                reserve(len(texts) * embedder.dimensions * BYTES_PER_VALUE)
                return await openai_format.embeddings_response(query, *await embedder(texts))

    app.add_route("/v1/embeddings", embeddings, ["POST"])
    return app


if __name__ == "__main__":
    command_line.serve(create_app, MODEL, dtype=command_line.DTYPE)
