"""Awaiting small Triton kernels with aiogpu, and with Triton's own call and polling."""

import asyncio
import functools
import os
import tempfile

import cupy
import torch
import triton
import triton.language as tl

import aiogpu
from benchmarks import harness, peers

SIDE, TASKS, EACH = 32, 256, 10
ROUNDS = 5


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


@triton.jit
def add_mean_product(
    a, b, c, m, n, k, a_row, a_column, b_row, b_column, c_row, c_column,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, k, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        left = tl.load(a + rows * a_row + inner[None, :] * a_column)
        right = tl.load(b + inner[:, None] * b_row + columns * b_column)
        total = tl.dot(left, right, total)
    c += rows * c_row + columns * c_column
    tl.store(c, tl.load(c) + total / k)


def workloads(ones):
    """Each is a kernel, its grid, and the arguments with which it adds 1 to all of `total`."""
    tiles = [triton.Config({"ROWS": n, "COLUMNS": n, "DEPTH": 32}) for n in (16, 32)]
    n, shape = SIDE * SIDE, (SIDE,) * 3 + ones.stride() * 3

    def by_blocks(meta):
        return (meta["n"] // meta["BLOCK"],)

    def by_tiles(meta):
        return meta["m"] // meta["ROWS"], meta["n"] // meta["COLUMNS"]

    return {
        "add": (add, by_blocks, lambda total: (ones, total, total, n, n)),
        "tuned_matmul": (
            triton.autotune(tiles, ["m", "n", "k"])(add_mean_product),
            by_tiles,
            lambda total: (ones, ones, total, *shape),
        ),
    }


def ways(gpu, kernel, grid, arguments):
    # The peer stays on the current stream, which spares it a switch, and reuses its events.
    wait, stream = peers.polling(0), cupy.cuda.Stream.null

    def by_hand(total):
        kernel[grid](*arguments(total))
        return wait(stream)

    return {
        "aiogpu": lambda total: gpu.launch(kernel, arguments(total), grid=grid),
        "poll_0": by_hand,
    }


async def compare():
    ones = torch.ones(SIDE, SIDE, device="cuda")
    memory = torch.zeros(TASKS, SIDE, SIDE, device="cuda")
    totals, launches, figures = list(memory), 0, {}

    async def clients(step, count, each):
        nonlocal launches

        async def client(total):
            for _ in range(each):
                await step(total)

        await asyncio.gather(*map(client, totals[:count]))
        launches += count * each

    async def timed(steps, count, each):
        actions = {way: functools.partial(clients, steps[way], count, each) for way in steps}
        return (await harness.in_turns(actions, ROUNDS)).items()

    async with aiogpu.Runtime("cuda") as gpu:
        for name, workload in workloads(ones).items():
            steps = ways(gpu, *workload)
            harness.settle_collector()
            # This compiles and tunes, after which Triton's own call finds the choice made.
            first = functools.partial(clients, steps["aiogpu"], 1, 1)
            figures[f"{name}.first.stall_ms"] = await harness.worst_stall(first) * 1e3
            for way, seconds in await timed(steps, TASKS, EACH):
                figures[f"{name}.tasks.{way}.per_s"] = TASKS * EACH / seconds
            for way, seconds in await timed(steps, 1, 200):
                figures[f"{name}.alone.{way}.mean_us"] = seconds / 200 * 1e6
    assert memory.sum(dtype=torch.float64).item() == launches * SIDE * SIDE
    return figures


def measure():
    with tempfile.TemporaryDirectory() as empty:
        os.environ["TRITON_CACHE_DIR"] = empty
        return asyncio.run(compare())


if __name__ == "__main__":
    harness.main(measure)
