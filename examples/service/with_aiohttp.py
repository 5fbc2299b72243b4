"""The cartoon route on aiohttp: `python -m examples.service.with_aiohttp [PORT]`."""

import asyncio
import sys
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.typedefs import Handler

import aiogpu
from aiogpu.asgi import status_for

from . import images, pipeline

GPU = web.AppKey("gpu", aiogpu.Runtime)


async def open_runtime(app: web.Application) -> AsyncIterator[None]:
    async with aiogpu.Runtime() as app[GPU]:
        await app[GPU].load(pipeline.module)
        yield


@web.middleware
async def answer_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        async with asyncio.timeout(30):
            return await handler(request)
    except images.BadImage as error:
        return web.Response(status=error.status, text=str(error))
    except Exception as error:
        if (status := status_for(error)) is None:
            raise
        return web.Response(status=status, headers={"Retry-After": "1"} if status == 503 else {})


async def cartoon(request: web.Request) -> web.Response:
    pixels, kind = await asyncio.to_thread(images.decode, await request.read())
    pixels = await pipeline.cartoon(request.app[GPU], pixels)
    file = await asyncio.to_thread(images.encode, pixels, kind)
    return web.Response(body=file, content_type=f"image/{kind}")


async def health(request: web.Request) -> web.Response:
    return web.Response(status=200 if request.app[GPU].healthy else 503)


def create_app() -> web.Application:
    app = web.Application(middlewares=[answer_errors], client_max_size=32 << 20)
    app.cleanup_ctx.append(open_runtime)
    app.add_routes([web.post("/cartoon", cartoon), web.get("/health", health)])
    return app


if __name__ == "__main__":
    port = int(sys.argv[1]) if len(sys.argv) > 1 else 8000
    # Without handler_cancellation, a request's GPU work would go on after its client has left.
    web.run_app(create_app(), host="127.0.0.1", port=port, handler_cancellation=True)
