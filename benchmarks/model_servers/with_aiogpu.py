"""A captured function behind `GpuMiddleware`, in one worker of Granian."""

import sys

import granian
import orjson

from aiogpu.asgi import GpuMiddleware
from benchmarks import harness
from benchmarks.model_servers.protocol import to_arrays, to_json


async def start_up(state):
    import torch

    from benchmarks.models import workloads

    examples = map(torch.from_numpy, to_arrays(range(1, workloads.TOKENS + 1)))
    embed = workloads.minilm()
    state["embed"] = await state["gpu"].capture(embed, *examples, max_batch=workloads.MAX_BATCH)
    harness.settle_collector()


async def embed(scope, receive, send):
    message = await receive()
    if scope["type"] == "lifespan":
        return await start_up(scope["state"])
    body = message["body"]
    while message["more_body"]:
        message = await receive()
        body += message["body"]
    vectors = await scope["state"]["embed"](*to_arrays(orjson.loads(body)))
    headers = [(b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": to_json(vectors[0])})


app = GpuMiddleware(embed, timeout=30)

if __name__ == "__main__":
    granian.Granian(
        "benchmarks.model_servers.with_aiogpu:app",
        address="127.0.0.1",
        port=int(sys.argv[1]),
        interface="asgi",
        loop="uvloop",
        http="1",
        websockets=False,
        runtime_threads=2,
        log_level="error",
    ).serve()
