"""A transformer's Triton kernels give PyTorch's results, from many tasks on a busy GPU."""

import asyncio
import contextlib

import pytest

import aiogpu

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")

from support import triton_layers as layers  # noqa: E402

pytestmark = [pytest.mark.asyncio, pytest.mark.gpu, pytest.mark.torch]
TASKS = 24


def random(*shape, dtype=torch.float16):
    return torch.randn(*shape, device="cuda", dtype=dtype)


@contextlib.asynccontextmanager
async def busy_gpu():
    async def multiply():
        while True:
            await gpu.run(torch.matmul, square, square)

    square = random(4096, 4096)
    async with aiogpu.Runtime("cuda") as gpu, asyncio.TaskGroup() as tasks:
        others = [tasks.create_task(multiply()) for _ in range(2)]
        yield gpu
        for each in others:
            each.cancel()


async def test_softmax_of_a_layer_norm():
    async def request(index):
        rows, columns = (1, 64, 77)[index % 3], (781, 128)[index % 2]
        x, gain = random(rows, columns + 16)[:, 3 : 3 + columns], random(columns)
        bias = random(columns) if index % 2 else None
        normal, out = torch.empty(2, rows, columns, device="cuda")
        gpu.launch(
            layers.layer_norm, (x, normal, gain, bias, x.stride(0), columns, 1e-5), grid=rows
        )
        block = triton.next_power_of_2(columns)
        args = (out, normal, columns, columns, rows, columns, block, 2)
        await gpu.launch(layers.softmax, args, grid=(min(rows, 16),))
        bias = None if bias is None else bias.float()
        expected = torch.nn.functional.layer_norm(x.float(), [columns], gain.float(), bias)
        torch.testing.assert_close(out, expected.softmax(1))

    async with busy_gpu() as gpu:
        for _ in range(2):
            await asyncio.gather(*map(request, range(TASKS)))


async def test_an_autotuned_product_is_added_once_for_each_launch():
    def grid(meta):
        return triton.cdiv(meta["m"], meta["ROWS"]), triton.cdiv(meta["n"], meta["COLUMNS"])

    async def request(index):
        m, n, k = (512, 512, 512) if index % 2 else (100, 70, 90)
        a, b = random(m, k).round(), random(k, n).round() if index % 2 else random(n, k).round().T
        c, activation = torch.ones(m, n, device="cuda"), "relu" if index % 2 else ""
        args = (a, b, c, m, n, k, *a.stride(), *b.stride(), *c.stride(), activation)
        await asyncio.gather(*(gpu.launch(layers.add_product, args, grid=grid) for _ in range(3)))
        product = a.float() @ b.float()
        assert torch.equal(c, 1 + 3 * (product.relu() if activation else product))

    async with busy_gpu() as gpu:
        for _ in range(2):
            await asyncio.gather(*map(request, range(TASKS)))
    assert len(layers.add_product.cache) == 2


async def test_attention_with_pruned_configs():
    async def request(index):
        heads, length, width = 1 + index % 4, (64, 192)[index % 2], 64
        q, k, v, out = random(4, heads, length, width, dtype=torch.bfloat16)
        args = {"q": q, "k": k, "v": v, "out": out, "scale": width**-0.5, "length": length}
        await gpu.launch(
            layers.attention,
            args | {"WIDTH": width},
            grid=lambda meta: (length // meta["TILE"], heads),
        )
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        torch.testing.assert_close(out, expected, atol=0.03, rtol=0.02)

    async with busy_gpu() as gpu:
        for _ in range(2):
            await asyncio.gather(*map(request, range(TASKS)))
    assert layers.attention.best_config.kwargs["TILE"] in (32, 64)
