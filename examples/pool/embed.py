"""A captured PyTorch model behind FastAPI, in a pool that outlives its GPU faults.

    uvicorn examples.pool.embed:app
    curl localhost:8000/embed --json '[101, 2023, 102]'

If a worker faults or dies, its requests get a 503, and a spare answers the next one.
"""

from typing import Annotated

import numpy as np
from fastapi import Body, FastAPI, HTTPException, Request
from pydantic import Field

import aiogpu
from aiogpu.asgi import GpuMiddleware

VOCABULARY, WIDTH, LENGTHS = 30_000, 256, (32, 128)
TokenId = Annotated[int, Field(ge=0, lt=2**63)]


async def setup(gpu):
    """Runs in each worker and each spare, so the server's own process imports no PyTorch."""
    import torch

    device = "cpu" if gpu.device.startswith("cpu") else "cuda"
    torch.manual_seed(0)  # stands for loading weights: every worker needs the same ones
    table = torch.nn.Embedding(VOCABULARY, WIDTH, device=device)
    layer = torch.nn.TransformerEncoderLayer(WIDTH, 4, batch_first=True, device=device).eval()

    @torch.inference_mode()
    def encode(ids, mask):
        return layer(table(ids), src_key_padding_mask=~mask)[:, 0]

    ids = torch.randint(VOCABULARY, (2, 20), device=device)
    return await gpu.capture(encode, ids, ids >= 0, max_batch=16, lengths=LENGTHS)


async def embed(gpu, encode, ids):
    return await encode(ids, np.ones_like(ids, bool))


app = FastAPI()
app.add_middleware(GpuMiddleware, runtime=lambda: aiogpu.Pool(setup=setup, grace=2), timeout=30)


@app.post("/embed")
async def route(
    ids: Annotated[list[TokenId], Body(min_length=1, max_length=LENGTHS[-1])], request: Request
) -> list[float]:
    try:
        # No retries, or a request that causes a fault would take down the spare too.
        (vector,) = await request.state.gpu.call(embed, np.array([ids], "int64"))
    except aiogpu.ArgumentError:
        raise HTTPException(422, f"Token ids must be below {VOCABULARY}.") from None
    return vector.tolist()
