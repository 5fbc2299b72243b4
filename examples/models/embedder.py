"""Turns texts into vectors, so that a short request never waits long for a bulk one."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tokenizers
import torch
from sentence_transformers import SentenceTransformer

import aiogpu

from . import encoders
from .command_line import progress_bar
from .openai_format import Refusal

# Tokenizing this much takes about as long as a visit to a thread.
MOST_CHARACTERS_ON_THE_LOOP = 1000
# A request with more than either is a bulk request.
MOST_SHORT_TEXTS, MOST_SHORT_CHARACTERS = 8, 16_000
# How much of a text is read for each token that the model takes. The first is enough for prose.
CHARACTERS_PER_TOKEN = (8, 64, 1024)
# A cut changes the tokens of the word that it splits, so none that is kept may be this near it.
CUT_MARGIN = 256


class Embedder:
    def __init__(self, name: str, dtype: str = "auto") -> None:
        # "auto" is the precision that the model was saved in. In a lower one it may overflow.
        model = SentenceTransformer(name, device="cpu").eval()
        self._model = model if dtype == "auto" else model.to(getattr(torch, dtype))
        if model.default_prompt_name:
            raise ValueError("it puts a prompt before each text, which this server does not.")
        self._longest = model.max_seq_length
        self._tokenizer = tokenizers.Tokenizer.from_str(model.tokenizer.backend_tokenizer.to_str())
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(self._longest)
        self._bulk_threads = ThreadPoolExecutor(2)
        # Tokenizing would take a third of the loop's time, so short requests share a thread.
        self._tokenized = aiogpu.Batcher(self._tokenize_together, max_size=256, max_wait=0)

    @contextlib.asynccontextmanager
    async def running(self, gpu: aiogpu.Runtime) -> AsyncIterator[None]:
        await self._start(gpu)
        async with self._tokenized:
            yield

    async def _start(self, gpu: aiogpu.Runtime) -> None:
        model, on_cpu = self._model.to(gpu.device), gpu.device == "cpu"
        (example,) = self._tokenize(["An example, which fixes the types of the arguments."])
        ids = torch.tensor(example, device=gpu.device)
        vector = encoders.embed_padded(model, ids, torch.ones_like(ids))
        self.dimensions = self._finite(vector.cpu().numpy()).shape[1]
        with progress_bar() as progress:
            packed = await encoders.capture_packed(gpu, model, example, progress)
            self.captured = packed or await encoders.capture_padded(gpu, model, example, progress)
        self.packs = packed is not None
        # All the bulk work that a short request can find ahead of it: some tens of milliseconds.
        self._bulk_turns = asyncio.Semaphore(1 if on_cpu else 2)
        self._tokens_per_turn = 256 if on_cpu else 16_384

    async def __call__(self, texts: list[str]) -> tuple[np.ndarray, int]:
        """The vectors, and the number of tokens."""
        characters = sum(map(len, texts))
        if len(texts) > MOST_SHORT_TEXTS or characters > MOST_SHORT_CHARACTERS:
            return await self._embed_in_turns(texts)
        return await self._embed(await _all(list(map(self._tokenized, texts))))

    async def _tokenize_together(self, texts: list[str]) -> list[np.ndarray]:
        if sum(map(len, texts)) > MOST_CHARACTERS_ON_THE_LOOP:
            return await asyncio.to_thread(self._tokenize, texts)
        return self._tokenize(texts)

    async def _embed(self, rows: list[np.ndarray]) -> tuple[np.ndarray, int]:
        # A call for each text, since the rows of one call have one length.
        calls = ((ids,) if self.packs else (ids, np.ones_like(ids)) for ids in rows)
        results = await _all([self.captured(*each) for each in calls])
        return self._finite(np.concatenate(results)), sum(ids.size for ids in rows)

    async def _embed_in_turns(self, texts: list[str]) -> tuple[np.ndarray, int]:
        def tokenize(part: list[str]) -> asyncio.Future[list[np.ndarray]]:
            loop = asyncio.get_running_loop()
            return loop.run_in_executor(self._bulk_threads, self._tokenize, part)

        async def embed(rows: list[np.ndarray]) -> tuple[np.ndarray, int]:
            async with self._bulk_turns:
                return await self._embed(rows)

        order = np.argsort([-len(text) for text in texts])  # so that a turn's texts share a batch
        parts = self._turns([texts[index] for index in order])
        async with aiogpu.pipeline(parts, tokenize, embed, max_in_flight=3) as results:
            vectors, tokens = zip(*[each async for each in results], strict=True)
        return np.concatenate(vectors)[np.argsort(order)], sum(tokens)

    def _turns(self, longest_first: list[str]) -> Iterator[list[str]]:
        start = 0
        while start < len(longest_first):
            tokens = min(len(longest_first[start]) // 3 + 2, self._longest)  # roughly
            count = min(max(self._tokens_per_turn // tokens, 1), encoders.MAX_BATCH)
            yield longest_first[start : start + count]
            start += count

    def _tokenize(self, texts: list[str], attempt: int = 0) -> list[np.ndarray]:
        """Reads only the start of a text, since a tokenizer truncates after it has done it all."""
        cut = CHARACTERS_PER_TOKEN[attempt] * self._longest + CUT_MARGIN
        rows, found = [], self._tokenizer.encode_batch([text[:cut] for text in texts])
        for text, tokens in zip(texts, found, strict=True):
            if len(text) <= cut or (
                len(tokens) == self._longest
                and max(end for _, end in tokens.offsets) <= cut - CUT_MARGIN
            ):
                rows.append(np.array([tokens.ids]))
            elif attempt + 1 < len(CHARACTERS_PER_TOKEN):
                rows += self._tokenize([text], attempt + 1)
            else:
                raise Refusal(
                    f"A text has fewer than {self._longest} tokens in its first {cut} characters. "
                    "Cut it, or remove its long runs of spaces or of encoded data.",
                    "input",
                )
        return rows

    def _finite(self, vectors: np.ndarray) -> np.ndarray:
        if not np.isfinite(vectors).all():
            raise Refusal(
                f"The model gave values that are not finite in {self._model.dtype}. If it "
                "overflows, start the server with --dtype float32.",
                status=500,
            )
        return vectors


async def _all(pending: list[Awaitable[np.ndarray]]) -> list[np.ndarray]:
    """Most requests have one text, for which `gather` is a needless cost."""
    return [await pending[0]] if len(pending) == 1 else await asyncio.gather(*pending)
