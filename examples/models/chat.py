"""Serves a transformers decoder at an OpenAI-compatible /v1/chat/completions.

curl http://127.0.0.1:8000/v1/chat/completions --json \\
    '{"model": "SmolLM2-135M-Instruct", "messages": [{"role": "user", "content": "Hello"}]}'
"""

import contextlib
import functools
import random
import time
import uuid
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

import orjson
import prometheus_client
import pydantic
from fastapi.responses import StreamingResponse
from pydantic import Field
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response

import aiogpu
from aiogpu.metrics import Collector

from . import command_line, openai_format
from .admission import Admission
from .chat_model import Ask, BadPrompt, ChatModel, End
from .openai_format import Refusal

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Stop = Annotated[str, Field(min_length=1, max_length=256)]


class TextPart(pydantic.BaseModel, strict=True):
    type: Literal["text"]
    text: str


class Message(pydantic.BaseModel, strict=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]

    def for_template(self) -> dict[str, str]:
        text = (
            self.content if isinstance(self.content, str) else "".join(p.text for p in self.content)
        )
        return {"role": self.role.replace("developer", "system"), "content": text}


class Query(pydantic.BaseModel, strict=True):
    model: str
    messages: Annotated[list[Message], Field(min_length=1)]
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    max_tokens: pydantic.PositiveInt | None = None
    max_completion_tokens: pydantic.PositiveInt | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=4)] | None = None
    stream: bool | None = None
    stream_options: dict[str, bool] | None = None
    # To ignore other values of these would give another reply than the client asked for.
    n: Literal[1] | None = None
    frequency_penalty: Annotated[float, Field(ge=0, le=0)] | None = None
    presence_penalty: Annotated[float, Field(ge=0, le=0)] | None = None
    logprobs: Literal[False] | None = None
    logit_bias: Annotated[dict[str, float], Field(max_length=0)] | None = None
    tools: Annotated[list[Any], Field(max_length=0)] | None = None
    response_format: dict[Literal["type"], Literal["text"]] | None = None

    def ask(self) -> Ask:
        given = self.model_dump(include={"temperature", "top_p", "seed"}, exclude_none=True)
        return Ask(
            [each.for_template() for each in self.messages],
            self.max_completion_tokens or self.max_tokens,
            [self.stop] if isinstance(self.stop, str) else self.stop or [],
            {"temperature": 1.0, "seed": random.getrandbits(63)} | given,
        )


async def setup(options: tuple[Any, ...], gpu: aiogpu.Runtime) -> ChatModel:
    return await ChatModel(*options).start(gpu)


async def reply_in_worker(_: aiogpu.Runtime, model: ChatModel, ask: Ask) -> AsyncIterator[Any]:
    async with contextlib.aclosing(model.reply(ask)) as pieces:
        async for piece in pieces:
            yield piece


def create_app(
    name: str = MODEL, callers: int = 64, context: int = 1024, dtype: str = "auto", workers: int = 0
) -> Starlette:
    options = name, callers, context, dtype
    model = None if workers else ChatModel(*options)
    admission, reader = Admission(), openai_format.QueryReader(Query)
    registry = prometheus_client.CollectorRegistry()

    @contextlib.asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        if model is not None:
            decoder = (await model.start(gpu := await aiogpu.current_runtime())).decoder
            parts = {"read": decoder.read, "advance": decoder.advance, "chat": decoder.slots}
            registry.register(Collector({gpu.device: gpu, **parts}))
        yield

    in_worker = functools.partial(setup, options)
    pool = functools.partial(aiogpu.Pool, workers=workers, setup=in_worker, start_timeout=600)
    app = openai_format.new_app(name, lifespan, registry, **({"runtime": pool} if workers else {}))

    async def completions(request: Request) -> Response:
        with admission.request() as reserve:
            query = await reader.read(request, reserve)
            openai_format.check_name(query.model, name)
            ask = query.ask()
            pieces = model.reply(ask) if model else request.state.gpu.stream(reply_in_worker, ask)
            try:
                await anext(pieces)  # so that an error can still have its own status
            except BadPrompt as error:
                raise Refusal(error.args[0], "messages", code=error.args[1]) from None
        head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": query.model,
        }
        if query.stream:
            with_usage = bool((query.stream_options or {}).get("include_usage"))
            return StreamingResponse(
                events(head, pieces, with_usage), media_type="text/event-stream"
            )
        async with contextlib.aclosing(pieces):
            *texts, end = [each async for each in pieces]
        message = {"role": "assistant", "content": "".join(texts)}
        choice = {"index": 0, "message": message, "finish_reason": end.reason}
        body = {"object": "chat.completion", "choices": [choice], "usage": usage(end)}
        return openai_format.json_response(head | body)

    app.add_route("/v1/chat/completions", completions, ["POST"])
    return app


async def events(head: dict[str, Any], pieces: Any, with_usage: bool) -> AsyncIterator[bytes]:
    def event(**fields: Any) -> bytes:
        return b"data: %b\n\n" % orjson.dumps(head | {"object": "chat.completion.chunk"} | fields)

    def delta(reason: str | None = None, **changes: str) -> bytes:
        return event(choices=[{"index": 0, "delta": changes, "finish_reason": reason}])

    async with contextlib.aclosing(pieces):  # a disconnect frees the slot
        yield delta(role="assistant", content="")
        try:
            async for piece in pieces:
                yield delta(piece.reason) if isinstance(piece, End) else delta(content=piece)
        except aiogpu.AiogpuError:
            yield event(error={"message": openai_format.MESSAGES[503], "type": "server_error"})
            return
    yield (event(choices=[], usage=usage(piece)) if with_usage else b"") + b"data: [DONE]\n\n"


def usage(end: End) -> dict[str, int]:
    counts = {"prompt_tokens": end.prompt_tokens, "completion_tokens": end.completion_tokens}
    return counts | {"total_tokens": sum(counts.values())}


if __name__ == "__main__":
    command_line.serve(
        create_app,
        MODEL,
        callers={"type": int, "default": 64, "help": "how many replies are generated at once"},
        context={"type": int, "default": 1024, "help": "the most tokens in a prompt and its reply"},
        dtype=command_line.DTYPE,
        workers={"type": int, "default": 0, "help": "run the model in a pool of so many processes"},
    )
