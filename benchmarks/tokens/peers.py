"""Other ways to generate tokens for many callers. Each has a `generate` like the chat server's."""

import asyncio
import bisect
import collections
import copy
import itertools

import numpy as np
import torch
import transformers
from cupy.cuda import runtime

from benchmarks.models.by_hand import record
from examples.models import decoder


def sizes_up_to(most):
    """Those for which aiogpu records graphs."""
    powers = [1 << shift for shift in range(most.bit_length())]
    return sorted({most, *(n for n in (*powers, *(3 * p // 2 for p in powers[4:])) if n < most)})


class ByHand:
    """The same steps, a graph for each batch size, and polling. It checks and cancels nothing."""

    def __init__(self, model, callers, context):
        first = decoder.first_state(model, context)
        first = {name: torch.as_tensor(each, device="cuda") for name, each in first.items()}
        self._table = {
            n: each.expand(callers + 1, *each.shape).clone() for n, each in first.items()
        }
        steps, self._spare = decoder.Steps(model, self._table, greedy=True), callers
        shape = decoder.PROMPT_ROWS, decoder.PROMPT_LENGTHS[-1]
        slots, fresh, tokens = (torch.zeros(callers, dtype=int).pin_memory() for _ in range(3))
        ids, mask = (torch.ones(shape, dtype=int).pin_memory() for _ in range(2))

        def step(rows, length):
            slot = slots[:rows].cuda(non_blocking=True)
            self._table["length"][self._spare :].zero_()
            if length:
                self._table["length"][slot] *= 1 - fresh[:rows].cuda(non_blocking=True)
                prompt = (each[:rows].cuda(non_blocking=True)[:, :length] for each in (ids, mask))
                token = steps.read(slot, *prompt)
            else:
                token = steps.advance(slot)
            tokens[:rows].copy_(token, non_blocking=True)

        slots.fill_(self._spare)
        mask[:, 1:] = 0
        self._stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        torch.cuda.synchronize()
        most = dict.fromkeys(decoder.PROMPT_LENGTHS, min(callers, decoder.PROMPT_ROWS)) | {
            0: callers
        }
        self._sizes = {length: sizes_up_to(rows) for length, rows in most.items()}
        self._graphs = {
            (length, rows): record(lambda key=(rows, length): step(*key), self._stream, pool)
            for length, sizes in self._sizes.items()
            for rows in reversed(sizes)
        }
        self._host = [each.numpy() for each in (slots, fresh, tokens, ids, mask)]
        self._free, self._waiting = asyncio.Queue(), {each: collections.deque() for each in most}
        for slot in range(callers):
            self._free.put_nowait(slot)
        self._server = None

    async def generate(self, prompt, count):
        slot, longest = await self._free.get(), decoder.PROMPT_LENGTHS[-1]
        for start in range(0, len(prompt), longest):
            token = await self._step(slot, prompt[start : start + longest], start == 0)
        yield token
        for _ in range(count - 1):
            yield await self._step(slot, (), False)
        self._free.put_nowait(slot)

    def _step(self, slot, ids, is_fresh):
        length = min(each for each in self._waiting if each >= len(ids))
        future = asyncio.get_running_loop().create_future()
        self._waiting[length].append((slot, ids, is_fresh, future))
        if self._server is None or self._server.done():
            self._server = asyncio.create_task(self._serve())
        return future

    async def _serve(self):
        while any(self._waiting.values()):
            for length, waiting in self._waiting.items():
                if waiting:
                    count = min(len(waiting), self._sizes[length][-1])
                    await self._run(length, [waiting.popleft() for _ in range(count)])
                    await asyncio.sleep(0)  # for the callers to come back

    async def _run(self, length, batch):
        slots, fresh, tokens, ids, mask = self._host
        rows = self._sizes[length][bisect.bisect_left(self._sizes[length], len(batch))]
        slots[:rows] = self._spare
        slots[: len(batch)] = [each[0] for each in batch]
        for row, (_, part, is_fresh, _) in enumerate(batch if length else ()):
            ids[row, : len(part)], mask[row], fresh[row] = (
                part,
                np.arange(mask.shape[1]) < len(part),
                is_fresh,
            )
        stream = self._stream.cuda_stream
        runtime.graphLaunch(self._graphs[length, rows].raw_cuda_graph_exec(), stream)
        while runtime.streamQuery(stream):
            await asyncio.sleep(0)
        for (*_, future), token in zip(batch, tokens.tolist(), strict=False):
            future.set_result(token)


class ContinuousBatching:
    """That of transformers, with its graphs on."""

    def __init__(self, model, callers, context):
        model = copy.deepcopy(model)
        model.set_attn_implementation("sdpa")
        settings = transformers.ContinuousBatchingConfig(
            block_size=128,
            num_blocks=2 * callers * -(-context // 128),
            max_batch_tokens=2048,
            use_cuda_graph=True,
        )
        greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
        self._manager, self._ids = (
            model.init_continuous_batching(greedy, settings),
            itertools.count(),
        )
        self._manager.start()

    async def generate(self, prompt, count):
        name, updates, seen = str(next(self._ids)), asyncio.Queue(), 0
        self._manager.register_result_handler(name, updates.put_nowait)
        self._manager.add_request(prompt, name, count, streaming=True, eos_token_id=-1)
        while seen < count:
            update = await updates.get()
            assert update.error is None, update.error
            for token in update.generated_tokens[seen:count]:
                seen += 1
                yield token

    def close(self):
        self._manager.stop()
