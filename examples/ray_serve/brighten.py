"""A Ray Serve deployment with one runtime in each replica, and one GPU for each.

From this directory: serve run brighten:app
Then: curl --data-binary @pixels.raw "127.0.0.1:8000/?gain=1.5" --output brighter.raw
"""

import asyncio
import math

import numpy as np
from ray import serve
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

import aiogpu

MAX_BYTES = 16 << 20
SOURCE = """
__global__ void brighten(const unsigned char* in, unsigned char* out, float gain, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = fminf(in[i] * gain, 255.0f);
}"""


@serve.deployment(
    ray_actor_options={"num_gpus": 1, "num_cpus": 0},
    max_ongoing_requests=64,  # Serve's default would leave most of the runtime's streams idle
    max_queued_requests=1024,
    health_check_period_s=1,
)
class Brighten:
    async def __init__(self, source: str = SOURCE, timeout: float = 5.0):
        self.timeout = timeout
        self.module = aiogpu.Module(source)
        self.gpu = aiogpu.Runtime(close_timeout=timeout)
        await self.gpu.__aenter__()
        await self.gpu.load(self.module)

    async def __call__(self, request: Request) -> Response:
        try:
            gain = float(request.query_params.get("gain", "1"))
        except ValueError:
            gain = math.nan
        if not 0 <= gain <= 255:
            return PlainTextResponse("gain must be a number from 0 to 255.", 400)
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BYTES:
                return PlainTextResponse(f"The body is over {MAX_BYTES} bytes.", 413)
        if not body:
            return PlainTextResponse("Send the pixels as the body, a byte each.", 400)

        pixels = np.frombuffer(body, np.uint8)
        out = np.empty_like(pixels)
        try:
            # Serve also cancels this task when the client disconnects.
            async with asyncio.timeout(self.timeout):
                await self.gpu.launch(
                    self.module["brighten"], (pixels, out, gain, out.size), size=out.size
                )
        except TimeoutError:
            return PlainTextResponse("The GPU took too long.", 504)
        except (aiogpu.Overloaded, aiogpu.DeviceFault):
            return PlainTextResponse("Try again shortly.", 503, {"Retry-After": "1"})
        return Response(out.tobytes(), media_type="application/octet-stream")

    async def check_health(self) -> None:
        # Serve replaces a replica that fails this, and only a new process can use the GPU again.
        if not self.gpu.healthy:
            raise RuntimeError("The device has faulted.")

    async def __del__(self) -> None:  # Serve awaits this when it stops the replica
        await self.gpu.aclose()


app = Brighten.bind()
