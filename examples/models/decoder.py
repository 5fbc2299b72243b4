"""Generates tokens with a stock transformers decoder, whose key-value cache is kept in slots."""

import asyncio
import collections
from collections.abc import AsyncIterator, Callable
from typing import Any

import numpy as np
import torch
import transformers

import aiogpu

from . import noise

# A longer prompt takes several steps, and other callers' tokens come between them.
PROMPT_LENGTHS = (32, 128)
PROMPT_ROWS = 16


def attend(module: Any, query: Any, key: Any, value: Any, _: Any, *, slots: Any, **options: Any):
    """Takes the place of the model's attention. It is told the slots through its keywords."""
    table, slot, cells, visible = slots
    rows, heads, length, width = query.shape
    remembered = []
    for name, new in (("keys", key), ("values", value)):
        layer = table[name][:, module.layer_idx]
        layer[slot[:, None], :, cells] = new.transpose(1, 2) * (cells > 0)[..., None, None]
        remembered.append(layer[slot])
    # Heads that share their keys become further queries, so that the keys need no copies.
    groups = heads // key.shape[1]
    attended = torch.nn.functional.scaled_dot_product_attention(
        query.reshape(rows, -1, groups * length, width),
        *remembered,
        visible.repeat(1, groups, 1)[:, None],
        scale=options.get("scaling"),
    )
    return attended.reshape(query.shape).transpose(1, 2).contiguous(), None


transformers.AttentionInterface.register("slots", attend)


class Steps:
    """Two functions over a table with a row for each caller, as `first_state` lays it out."""

    def __init__(self, model: Any, table: Any, *, greedy: bool = False) -> None:
        model.set_attn_implementation("slots")
        self._model, self._table, self._greedy = model, table, greedy

    @torch.no_grad()
    def read(self, slot: torch.Tensor, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """Adds the tokens to the slots' caches, and chooses those that come next."""
        table, added = self._table, mask.sum(1)
        length = table["length"][slot]
        # Position p is kept in cell p + 1. Padding goes to cell 0, which nothing attends to.
        cells = (length[:, None] + mask.cumsum(1)) * mask
        every = torch.arange(table["keys"].shape[3], device=slot.device)
        visible = (every > 0) & (every <= cells.clamp(min=1)[..., None])
        hidden = self._model.base_model(
            ids, position_ids=cells - mask, use_cache=False, slots=(table, slot, cells, visible)
        )[0]
        last = hidden[torch.arange(len(slot), device=slot.device), added - 1]
        logits = self._model.get_output_embeddings()(last)
        table["length"][slot] = length = length + added
        settings = (table[name][slot] for name in ("temperature", "top_p", "seed"))
        token = logits.argmax(1) if self._greedy else noise.sample(logits, *settings, length)
        table["token"][slot] = token
        return token

    def advance(self, slot: torch.Tensor) -> torch.Tensor:
        """The last token is in the slot, so a caller can queue this before it has that token."""
        ids = self._table["token"][slot][:, None]
        return self.read(slot, ids, torch.ones_like(ids))


def first_state(model: Any, context: int) -> dict[str, Any]:
    """With room for `context` tokens, of which the last is never read."""
    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    cache = torch.zeros(config.num_hidden_layers, heads, context, width, dtype=model.dtype)
    numbers = {
        "length": 0,
        "token": 0,
        "seed": 0,
        "temperature": np.float32(0),
        "top_p": np.float32(1),
    }
    return {"keys": cache, "values": cache, **numbers}


class Decoder:
    async def start(
        self,
        gpu: aiogpu.Runtime,
        model: Any,
        callers: int,
        context: int,
        progress: Callable[[int, int], object] | None = None,
        greedy: bool = False,
    ) -> "Decoder":
        self.slots = await gpu.slots(callers, **first_state(model, context))
        steps = Steps(model.to(gpu.device), self.slots, greedy=greedy)
        ids = torch.tensor([[5, 9, 7, 8]])
        options = {"eager": gpu.device == "cpu", "progress": progress}  # graphs save a CPU nothing
        self.read = await gpu.capture(
            steps.read,
            *(self.slots, ids, torch.ones_like(ids)),
            max_batch=min(callers, PROMPT_ROWS),
            lengths=PROMPT_LENGTHS,
            name="read",
            **options,
        )
        self.advance = await gpu.capture(
            steps.advance, self.slots, max_batch=callers, name="advance", **options
        )
        return self

    async def generate(
        self, prompt: list[int], count: int, **settings: float
    ) -> AsyncIterator[int]:
        """Close it to free its slot. `settings` are temperature, top_p and seed."""
        steps: collections.deque[asyncio.Future[np.ndarray]] = collections.deque()
        async with self.slots.open(**settings) as slot:
            try:
                for start in range(0, len(prompt), PROMPT_LENGTHS[-1]):
                    ids = np.array([prompt[start : start + PROMPT_LENGTHS[-1]]])
                    steps.append(self.read(slot, ids, np.ones_like(ids)))
                while len(steps) > 1:
                    await steps.popleft()
                for left in reversed(range(count)):
                    if left:  # now, so that the GPU never waits for this task
                        steps.append(self.advance(slot))
                    yield (await steps.popleft()).item()
            finally:
                for step in steps:
                    step.cancel()
