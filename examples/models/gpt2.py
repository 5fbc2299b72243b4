"""Streams a small GPT-2's likeliest tokens, and stops when the client leaves.

curl --no-buffer http://127.0.0.1:8000/generate --json '{"prompt": "Once upon a time"}'

Each step computes the whole text again. With no cache to keep, the clients' steps share batches.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from typing import Annotated

import numpy as np
import torch
import transformers
from fastapi import Body, FastAPI, HTTPException
from fastapi.responses import StreamingResponse
from tokenizers.decoders import DecodeStream

import aiogpu
from aiogpu.asgi import GpuMiddleware

from . import command_line

MODEL = "distilbert/distilgpt2"
LENGTHS = (16, 32, 64, 128, 256)

log = logging.getLogger("uvicorn")


def create_app(name: str = MODEL) -> FastAPI:
    model = transformers.GPT2LMHeadModel.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name).backend_tokenizer

    @torch.inference_mode()
    def next_logits(ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        hidden = model.transformer(ids, attention_mask=mask, use_cache=False).last_hidden_state
        return model.lm_head(hidden[torch.arange(len(ids), device=ids.device), mask.sum(1) - 1])

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        gpu = await aiogpu.current_runtime()  # the middleware has opened it
        model.to(gpu.device)
        ids = torch.tensor([tokenizer.encode("Once upon a time").ids])
        examples = ids, torch.ones_like(ids)
        app.state.step = await gpu.capture(
            next_logits, *examples, max_batch=8, lengths=LENGTHS, eager=gpu.device == "cpu"
        )
        yield

    async def continuation(ids: list[int], count: int) -> AsyncIterator[str]:
        decoder, start = DecodeStream(skip_special_tokens=True), len(ids)
        try:
            while len(ids) < start + count:
                row = np.array([ids])
                # A disconnect cancels this await, and with it the step.
                ids.append(int((await app.state.step(row, np.ones_like(row))).argmax()))
                if ids[-1] == model.config.eos_token_id:
                    break
                yield decoder.step(tokenizer, ids[-1]) or ""  # nothing for half a character
        finally:
            log.info("Generated %d of %d tokens", len(ids) - start, count)

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.add_middleware(GpuMiddleware)

    @app.post("/generate")
    async def generate(
        prompt: Annotated[str, Body(min_length=1, max_length=10_000)],
        max_tokens: Annotated[int, Body(ge=1)] = 64,
    ) -> StreamingResponse:
        ids = (await asyncio.to_thread(tokenizer.encode, prompt)).ids
        if len(ids) + max_tokens > LENGTHS[-1]:
            total = f"The prompt's {len(ids)} tokens and max_tokens"
            raise HTTPException(422, f"{total} must add up to at most {LENGTHS[-1]}.")
        return StreamingResponse(continuation(ids, max_tokens), media_type="text/plain")

    return app


if __name__ == "__main__":
    command_line.serve(create_app, MODEL)
