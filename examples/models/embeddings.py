"""Serves a sentence-transformers model at an OpenAI-compatible /v1/embeddings.

curl http://127.0.0.1:8000/v1/embeddings --json '{"model": "all-MiniLM-L6-v2", "input": "Hello"}'
"""

import asyncio
import contextlib
import gc
import time
from collections.abc import AsyncIterator
from pathlib import PurePath

import numpy as np
import prometheus_client
import tokenizers
import torch
from fastapi import FastAPI, Request, Response
from sentence_transformers import SentenceTransformer
from starlette.exceptions import HTTPException

import aiogpu
from aiogpu.asgi import GpuMiddleware
from aiogpu.metrics import Collector

from . import command_line, openai_format
from .openai_format import Refusal

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_BATCH = 64
LENGTHS = (16, 32, 64, 128, 256, 512)
# Tokenizing this much takes about as long as a visit to a thread.
MOST_CHARACTERS_ON_THE_LOOP = 1000


class Embedder:
    def __init__(self, name: str) -> None:
        self._model = model = SentenceTransformer(name, device="cpu").eval()
        if model.default_prompt_name:
            raise ValueError("it puts a prompt before each text, which this server does not.")
        self._tokenizer = tokenizers.Tokenizer.from_str(model.tokenizer.backend_tokenizer.to_str())
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(model.max_seq_length)

    async def start(self, gpu: aiogpu.Runtime) -> None:
        model, longest = self._model, self._model.max_seq_length
        if gpu.device != "cpu":
            model.to(gpu.device, torch.float16)

        @torch.inference_mode()
        def embed(ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
            return model({"input_ids": ids, "attention_mask": mask})["sentence_embedding"].float()

        (ids,) = self._tokenize(["An example, which fixes the types of the arguments."])
        self.captured = await gpu.capture(
            embed,
            torch.tensor(ids),
            torch.tensor(np.ones_like(ids)),
            max_batch=MAX_BATCH,
            lengths=[*(each for each in LENGTHS if each < longest), longest],
            eager=gpu.device == "cpu",  # where graphs save nothing
        )
        self.dimensions = (await self.captured(ids, np.ones_like(ids))).shape[1]

    async def __call__(self, texts: list[str]) -> tuple[list[np.ndarray], int]:
        """The vectors, and the number of tokens."""
        if sum(map(len, texts)) > MOST_CHARACTERS_ON_THE_LOOP:
            rows = await asyncio.to_thread(self._tokenize, texts)
        else:
            rows = self._tokenize(texts)
        # A call for each text, so that each joins a batch of its own length.
        results = await asyncio.gather(*(self.captured(ids, np.ones_like(ids)) for ids in rows))
        return [vector for (vector,) in results], sum(ids.size for ids in rows)

    def _tokenize(self, texts: list[str]) -> list[np.ndarray]:
        return [np.array([each.ids]) for each in self._tokenizer.encode_batch_fast(texts)]


def create_app(name: str = MODEL) -> FastAPI:
    embedder, registry = Embedder(name), prometheus_client.CollectorRegistry()
    listing = {"object": "model", "id": name, "created": int(time.time()), "owned_by": "local"}

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        gpu = await aiogpu.current_runtime()  # the middleware has opened it
        await embedder.start(gpu)
        registry.register(Collector({gpu.device: gpu, "embeddings": embedder.captured}))
        gc.freeze()  # or every full collection would walk PyTorch and transformers
        yield

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.add_middleware(GpuMiddleware, timeout=120)
    app.add_exception_handler(HTTPException, openai_format.error_response)

    @app.post("/v1/embeddings")
    async def embeddings(request: Request) -> Response:
        query = await openai_format.read_query(request)
        if query.model not in (name, PurePath(name).name):
            message = f"The model {query.model!r} is not served here. Ask for {name!r}."
            raise Refusal(message, "model", 404, "model_not_found")
        if query.dimensions not in (None, embedder.dimensions):
            raise Refusal(f"This model has {embedder.dimensions} dimensions only.", "dimensions")
        return openai_format.embeddings_response(query, *await embedder(query.texts))

    @app.get("/v1/models")
    async def models() -> Response:
        return openai_format.json_response({"object": "list", "data": [listing]})

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    return app


if __name__ == "__main__":
    command_line.serve(create_app, MODEL)
