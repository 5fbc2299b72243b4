"""Every version of the handlers, in one uvicorn process, at /VERSION/ROUTE.

The app is bare ASGI, because a framework's own cost would hide the difference on the light route.
All versions share the middleware, and decode and encode on threads with the example's code.
"""

import asyncio
import socket
import sys

import numpy as np
import uvicorn

import aiogpu
from aiogpu.asgi import GpuMiddleware
from benchmarks import harness
from benchmarks.service.workload import AFFINE, VALUES
from examples.service import images, pipeline

module = aiogpu.Module(AFFINE)


class WithAiogpu:
    def __init__(self, gpu):
        self.gpu, self.affine = gpu, module["affine"]

    async def light(self, body):
        x, y = np.frombuffer(body, np.float32), np.empty(VALUES, np.float32)
        await self.gpu.launch(self.affine, (x, y), grid=1, block=VALUES)
        return y.tobytes()

    async def image(self, body):
        pixels, kind = await asyncio.to_thread(images.decode, body)
        pixels = await pipeline.cartoon(self.gpu, pixels)
        return await asyncio.to_thread(images.encode, pixels, kind)


async def without_gpu(body):
    """What the server and the load generators can do at most."""
    return (np.frombuffer(body, np.float32) * 2 + 1).tobytes()


handlers = {"/no_gpu/light": without_gpu}


async def start_up(scope, receive, send):
    await receive()
    gpu = scope["state"]["gpu"]
    versions = {"aiogpu": WithAiogpu(gpu)}
    if gpu.device != "cpu":
        from benchmarks.service import by_hand

        versions |= by_hand.versions()
    for name, version in versions.items():
        handlers.update({f"/{name}/light": version.light, f"/{name}/image": version.image})
    harness.settle_collector()
    await send({"type": "lifespan.startup.complete"})


async def app(scope, receive, send):
    if scope["type"] == "lifespan":
        return await start_up(scope, receive, send)
    if scope["path"] == "/routes":
        reply = " ".join(handlers).encode()
    else:
        message = await receive()
        chunks = [message["body"]]
        while message["more_body"]:
            message = await receive()
            chunks.append(message["body"])
        reply = await handlers[scope["path"]](b"".join(chunks))
    headers = [(b"content-length", b"%d" % len(reply))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": reply})


if __name__ == "__main__":
    config = uvicorn.Config(
        GpuMiddleware(app, modules=[module, pipeline.module], timeout=30),
        loop="uvloop",
        http="httptools",
        lifespan="on",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
    )
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
