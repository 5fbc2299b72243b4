"""The requests, responses and errors of OpenAI's API."""

import asyncio
import base64
import time
from collections.abc import Callable
from pathlib import PurePath
from typing import Any, Literal

import numpy as np
import orjson
import prometheus_client
import pydantic
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

import aiogpu
from aiogpu.asgi import GpuMiddleware, status_for

MAX_BODY_BYTES = 8 << 20
MAX_TEXTS = 2048
# Reading or writing more JSON than this at once would hold other requests up.
LARGE_BODY_BYTES, VECTORS_AT_ONCE = 256 << 10, 64
# An exception's own text names kernels and files, so clients get these instead.
MESSAGES = {503: "The server cannot take this request now.", 504: "The request took too long."}


class Refusal(HTTPException):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(status, message)
        self.param, self.code = param, code


class Query(pydantic.BaseModel, strict=True):
    model: str
    input: Any
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None

    @property
    def texts(self) -> list[str]:
        texts = self.input if isinstance(self.input, list) else [self.input]
        if not 0 < len(texts) <= MAX_TEXTS:
            raise Refusal(f"input has {len(texts)} items. Send from 1 to {MAX_TEXTS}.", "input")
        for index, text in enumerate(texts):
            if not isinstance(text, str):
                # Clients make token ids with OpenAI's tokenizer, so here they would be other words.
                raise Refusal(
                    f"input[{index}] is not a string. Send text, not token ids. With LangChain's "
                    "OpenAIEmbeddings, set check_embedding_ctx_length=False.",
                    "input",
                )
            if not text:
                raise Refusal(f"input[{index}] is an empty string.", "input")
        return texts


class QueryReader:
    def __init__(self, kind: type[pydantic.BaseModel] = Query) -> None:
        self._kind, self._parsing = kind, asyncio.Lock()

    async def read(self, request: Request, reserve: Callable[[int], None]) -> Any:
        """Reserves the body's bytes before it reads them, if the client says how many."""
        body, reserved = bytearray(), 0

        def make_room(size: int) -> None:
            nonlocal reserved
            if size > MAX_BODY_BYTES:
                raise Refusal(f"The body is over {MAX_BODY_BYTES >> 20} MiB. Split it.", status=413)
            if size > reserved:
                reserve(size - reserved)
                reserved = size

        make_room(int(request.headers.get("content-length", 0)))
        async for chunk in request.stream():
            make_room(len(body) + len(chunk))
            body += chunk
        if len(body) <= LARGE_BODY_BYTES:
            return parse_query(self._kind, body)
        async with self._parsing:  # with a pause between large bodies, which often end together
            await asyncio.sleep(0.01)
            return parse_query(self._kind, body)


def parse_query(kind: type[pydantic.BaseModel], body: bytearray) -> Any:
    try:
        return kind.model_validate_json(body)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        param = str(problem["loc"][0]) if problem["loc"] else None
        raise Refusal(f"{param or 'The body'}: {problem['msg']}.", param) from None


def new_app(name: str, lifespan: Any, registry: Any, **middleware_options: Any) -> Starlette:
    """One that lists the model, has /health and /metrics, and gives errors OpenAI's format."""
    app = Starlette(lifespan=lifespan)
    app.add_middleware(GpuMiddleware, **middleware_options)
    # The middleware would answer the last two as well, but not in that format.
    for kind in (HTTPException, aiogpu.AiogpuError, TimeoutError):
        app.add_exception_handler(kind, error_response)
    listing = {"object": "model", "id": name, "created": int(time.time()), "owned_by": "local"}

    async def models(_: Request) -> Response:
        return json_response({"object": "list", "data": [listing]})

    async def one_model(request: Request) -> Response:
        check_name(request.path_params["model"], name)
        return json_response(listing)

    async def metrics(_: Request) -> Response:
        text = prometheus_client.generate_latest(registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    app.add_route("/v1/models", models)
    app.add_route("/v1/models/{model:path}", one_model)
    app.add_route("/metrics", metrics)
    return app


def check_name(asked: str, served: str) -> None:
    if asked != served and asked != PurePath(served).name:
        message = f"The model {asked!r} is not served here. Ask for {served!r}."
        raise Refusal(message, "model", 404, "model_not_found")


async def embeddings_response(query: Query, vectors: np.ndarray, tokens: int) -> Response:
    data = []
    for index, vector in enumerate(vectors):
        if index and index % VECTORS_AT_ONCE == 0:
            await asyncio.sleep(0)
        if query.encoding_format == "base64":
            embedding: object = base64.b64encode(vector.tobytes()).decode()
        else:
            embedding = orjson.Fragment(orjson.dumps(vector, option=orjson.OPT_SERIALIZE_NUMPY))
        data.append({"object": "embedding", "index": index, "embedding": embedding})
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_response({"object": "list", "model": query.model, "data": data, "usage": usage})


async def error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
    elif status := status_for(error):
        message, headers = MESSAGES[status], {"retry-after": "1"} if status == 503 else None
    else:
        raise error
    kind = "invalid_request_error" if status < 500 else "server_error"
    details = {"message": message, "type": kind}
    details |= {key: getattr(error, key, None) for key in ("param", "code")}
    return json_response({"error": details}, status_code=status, headers=headers)


def json_response(value: object, **options: Any) -> Response:
    return Response(orjson.dumps(value), media_type="application/json", **options)
