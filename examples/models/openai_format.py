"""The requests, responses and errors of OpenAI's /v1/embeddings."""

import base64
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import orjson
import pydantic
from fastapi import Request, Response
from starlette.exceptions import HTTPException

MAX_BODY_BYTES = 8 << 20
MAX_TEXTS = 2048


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
                raise Refusal(f"input[{index}] is not a string. Send text, not token ids.", "input")
            if not text:
                raise Refusal(f"input[{index}] is an empty string.", "input")
        return texts


async def read_query(request: Request) -> Query:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise Refusal(f"The body is over {MAX_BODY_BYTES >> 20} MiB. Split it.", status=413)
    try:
        return Query.model_validate_json(body)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        param = str(problem["loc"][0]) if problem["loc"] else None
        raise Refusal(f"{param or 'The body'}: {problem['msg']}.", param) from None


def embeddings_response(query: Query, vectors: Sequence[np.ndarray], tokens: int) -> Response:
    as_base64 = query.encoding_format == "base64"
    data = [
        {
            "object": "embedding",
            "index": index,
            "embedding": base64.b64encode(vector.tobytes()).decode() if as_base64 else vector,
        }
        for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_response({"object": "list", "model": query.model, "data": data, "usage": usage})


async def error_response(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    details = {"message": error.detail, "type": "invalid_request_error"}
    details |= {key: getattr(error, key, None) for key in ("param", "code")}
    return json_response({"error": details}, status_code=error.status_code, headers=error.headers)


def json_response(value: object, **options: Any) -> Response:
    body = orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(body, media_type="application/json", **options)
