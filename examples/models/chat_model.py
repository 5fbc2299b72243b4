"""Turns a conversation into the pieces of its reply. It runs in the server, or in a worker."""

import asyncio
import contextlib
import dataclasses
import gc
from collections.abc import AsyncIterator

import jinja2
import torch
import transformers
from tokenizers.decoders import DecodeStream

import aiogpu

from .command_line import progress_bar
from .decoder import Decoder

# No token of a real tokenizer averages more, so a longer text need not be tokenized to be refused.
CHARACTERS_PER_TOKEN = 32


@dataclasses.dataclass
class Ask:
    messages: list[dict[str, str]]
    max_tokens: int | None
    stop: list[str]
    settings: dict[str, float]


@dataclasses.dataclass
class End:
    reason: str
    prompt_tokens: int
    completion_tokens: int


class BadPrompt(ValueError):
    """Its arguments are a message and OpenAI's code."""


class ChatModel:
    def __init__(self, name: str, callers: int, context: int, dtype: str) -> None:
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
        self._callers, self._context, config = callers, context, self._model.config
        if self._tokenizer.chat_template is None:
            raise ValueError("it has no chat template. Choose a model that is tuned for chat.")
        limits = (
            getattr(config, key, None) for key in ("max_position_embeddings", "sliding_window")
        )
        if context > (most := min(filter(None, limits), default=context)):
            raise ValueError(f"it attends to {most} tokens at most. Lower --context.")
        ends = self._model.generation_config.eos_token_id
        self._ends = {self._tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}

    async def start(self, gpu: aiogpu.Runtime) -> "ChatModel":
        model = (self._model.float() if gpu.device == "cpu" else self._model).to(gpu.device)
        prompt = self._tokenize([{"role": "user", "content": "Hello"}])
        with torch.no_grad():
            wanted = (
                model(torch.tensor([prompt], device=gpu.device)).logits[0, -1].float().softmax(0)
            )
        with progress_bar() as progress:
            self.decoder = await Decoder().start(gpu, model, self._callers, self._context, progress)
        (token,) = [each async for each in self.decoder.generate(prompt, 1)]
        if wanted[token] < wanted.max() / 2:
            raise ValueError("This model's attention does more than decoder.py's does.")
        gc.freeze()  # or every full collection would walk PyTorch and transformers
        return self

    async def reply(self, ask: Ask) -> AsyncIterator[str | End]:
        """The first piece is empty if the prompt is accepted, and the last is an `End`."""
        prompt = await asyncio.to_thread(self._tokenize, ask.messages)
        room = self._context - len(prompt)
        if room < (ask.max_tokens or 1):
            raise self._too_long(
                f"the messages have {len(prompt)}, and max_tokens is {ask.max_tokens}"
            )
        decoder, backend = DecodeStream(skip_special_tokens=True), self._tokenizer.backend_tokenizer
        held, count, reason = "", 0, "length"
        tokens = self.decoder.generate(prompt, ask.max_tokens or room, **ask.settings)
        async with contextlib.aclosing(tokens):
            async for token in tokens:
                if (count := count + 1) == 1:
                    yield ""
                held += decoder.step(backend, token) or ""  # nothing for half a character
                stops = [held.index(each) for each in ask.stop if each in held]
                if stops or token in self._ends:
                    held, reason = held[: min(stops, default=None)], "stop"
                    break
                # What may be the beginning of a stop sequence is held back.
                places = range(len(held))
                safe = next(
                    (i for i in places if any(s.startswith(held[i:]) for s in ask.stop)), len(held)
                )
                if safe:
                    yield held[:safe]
                    held = held[safe:]
        if held:
            yield held
        yield End(reason, len(prompt), count)

    def _tokenize(self, messages: list[dict[str, str]]) -> list[int]:
        if (
            sum(len(each["content"]) + 1 for each in messages)
            > CHARACTERS_PER_TOKEN * self._context
        ):
            raise self._too_long("the messages have more")
        try:
            return self._tokenizer.apply_chat_template(messages, add_generation_prompt=True)[
                "input_ids"
            ]
        except jinja2.TemplateError as error:
            raise BadPrompt(f"The model does not take these messages: {error}", None) from None

    def _too_long(self, how: str) -> BadPrompt:
        message = f"This server has room for {self._context} tokens, but {how}."
        return BadPrompt(message, "context_length_exceeded")
