"""A captured function in a bare ASGI app, behind `GpuMiddleware` and uvicorn."""

import sys

import orjson
import uvicorn

from aiogpu.asgi import GpuMiddleware
from benchmarks.model_servers.protocol import capture_model, to_arrays, to_json


async def app(scope, receive, send):
    state, message = scope["state"], await receive()
    if scope["type"] == "lifespan":
        state["embed"] = await capture_model(state["gpu"])
        return
    body = message["body"]
    while message["more_body"]:
        message = await receive()
        body += message["body"]
    reply = to_json((await state["embed"](*to_arrays(orjson.loads(body))))[0])
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(reply))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": reply})


if __name__ == "__main__":
    uvicorn.run(
        GpuMiddleware(app, timeout=30),
        host="127.0.0.1",
        port=int(sys.argv[1]),
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
    )
