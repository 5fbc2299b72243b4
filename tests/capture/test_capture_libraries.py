"""What libraries do inside a function that a graph cannot simply record."""

import functools
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.tasks import results_of

from aiogpu import ArgumentError, CaptureError
from aiogpu._libraries import frames

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.gpu,
    pytest.mark.parametrize(("device", "anyio_backend"), [("cuda", "asyncio")], ids=["cuda"]),
]


def noise(*shape, seed=0, dtype="f4"):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def assigned(x):
    y = x.clone()
    y[:, [0, 2]] = 1.5
    return y


UPLOADS = {
    "a number": lambda torch, x: x.where(x > 0, torch.tensor(0.5, device=x.device)),
    "a list": lambda torch, x: x - torch.as_tensor([1, 2, 3, 4], dtype=x.dtype, device=x.device),
    "a strided tensor": lambda torch, x: x + torch.arange(8)[::2].to(x.device, torch.bfloat16),
    "pinned memory": lambda torch, x: x * torch.arange(4.0).pin_memory().cuda(non_blocking=True),
    "an index list": lambda torch, x: x[:, [3, -1, 0]],
    "an assignment": lambda torch, x: assigned(x),
    "changed afterwards": lambda torch, x: x + torch.tensor([1.0], device=x.device).add_(1),
}


@pytest.mark.parametrize("name", UPLOADS)
async def test_pytorchs_uploads_become_constants(gpu, torch, name):
    function = functools.partial(UPLOADS[name], torch)
    captured = await gpu.capture(lambda x: function(x), torch.randn(1, 4), max_batch=4)
    torch.cuda.empty_cache()
    await gpu.trim()
    for x in (noise(3, 4), noise(1, 4, seed=1)):
        assert_allclose(await captured(x), function(torch.tensor(x).cuda()).cpu())
    assert not captured.stats().eager_batches


async def test_cupys_uploads_become_constants(gpu, cp):
    def function(x, xp=cp):
        offsets = xp.array([1, 2, 3, 4], "f4")
        offsets += xp.asarray(noise(4, 4).T)[0]
        return x + offsets * xp.asarray(2, dtype="f4")

    captured = await gpu.capture(function, noise(1, 4), max_batch=4)
    for x in (noise(3, 4), noise(1, 4, seed=1)):
        assert_allclose(await captured(x), function(x, np), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("library", ["cp", "torch"])
async def test_an_upload_that_changes_is_refused(gpu, request, library):
    xp, steps = request.getfixturevalue(library), itertools.count()
    where = {"device": "cuda"} if library == "torch" else {}
    with pytest.raises(CaptureError, match=rf"differ from one call.*{__file__}"):
        await gpu.capture(
            lambda x: x + xp.asarray([next(steps)], **where), xp.asarray(noise(4)), check=False
        )


async def test_a_librarys_read_is_verified_at_every_replay(gpu, torch, monkeypatch):
    monkeypatch.setattr(frames, "_LIBRARY_FOLDERS", (*frames._LIBRARY_FOLDERS, __file__))

    def library(x):
        torch._check_tensor_all_with(ArgumentError, x < 100, lambda: "too large")
        sizes = torch.arange(3, device=x.device).tolist()
        return (x[x > 0].sum() + sum(sizes)) * (2 if (x < 10).all() else 3)

    captured = await gpu.capture(library, torch.tensor([1.0, 2.0, -1.0]))
    assert await captured(np.array([-5, 3, 4], "f4")) == 20
    assert not captured.stats().eager_batches
    assert await captured(np.array([1, 1, 1], "f4")) == 12
    assert await captured(np.array([10, 1, 0], "f4")) == 42
    with pytest.raises(ArgumentError, match="too large"):
        await captured(np.array([100, 1, 0], "f4"))


async def test_a_refusal_names_the_librarys_line_and_the_users(gpu, torch):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(num_hidden_layers=1, hidden_size=24, vocab_size=10)
    model = transformers.BertModel(config).cuda().train()
    with pytest.raises(CaptureError, match=rf"(?s)random.*modeling_bert.py.*{__file__}"):
        await gpu.capture(lambda ids: model(ids)[0], torch.tensor([[1, 2]]), check=False)


PRODUCTS = {
    "matrices": lambda xp, a, b: a @ b,
    "transposed": lambda xp, a, b: a.dot(xp.asfortranarray(b)),
    "a vector": lambda xp, a, b: a @ b[:, 0],
    "a stack": lambda xp, a, b: a.reshape(-1, 2, 4, 512) @ a.reshape(-1, 2, 512, 4),
    "broadcast": lambda xp, a, b: a.reshape(-1, 2, 1, 2048) @ b.reshape(2, 2048, 16),
    "einsum": lambda xp, a, b: xp.einsum("ik,kj->ij", a, b),
}


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "c8"])
@pytest.mark.parametrize("name", PRODUCTS)
async def test_cupys_products_are_captured(gpu, cp, name, dtype):
    """A long inner axis makes cuBLAS use its workspace, which copies must not share."""
    b, product = await gpu.upload(host := noise(4096, 16, dtype=dtype)), PRODUCTS[name]
    xs = [noise(1 + seed % 2, 4096, seed=seed, dtype=dtype) for seed in range(24)]
    captured = await gpu.capture(lambda a: product(cp, a, b), xs[0], max_batch=2, copies=2)
    for x, found in zip(xs, await results_of(map(captured, xs)), strict=True):
        assert_allclose(
            found,
            product(np, x, host.astype("c16" if dtype == "c8" else "f8")),
            atol=0.5 if dtype == "f2" else 1e-2,
        )
    assert not captured.stats().eager_batches


TRANSFORMS = {
    "rfft": lambda torch, x: torch.fft.rfft(x).abs(),
    "there and back": lambda torch, x: torch.fft.irfft(torch.fft.rfft(x, norm="ortho"), 1009),
    "two axes": lambda torch, x: torch.fft.ifft2(torch.fft.fft2(x[:, :1000].view(-1, 8, 125))).real,
    "stft": lambda torch, x: torch.stft(x, 64, window=x.new_ones(64), return_complex=True).imag,
}


@pytest.mark.parametrize("name", TRANSFORMS)
async def test_transforms_outlive_pytorchs_plans(gpu, torch, name):
    function, x = functools.partial(TRANSFORMS[name], torch), noise(3, 1009)
    captured = await gpu.capture(lambda x: function(x), torch.randn(1, 1009), max_batch=4)
    torch.backends.cuda.cufft_plan_cache.clear()
    for rows in range(1, 20):
        torch.fft.rfft(torch.ones(rows, 320, device="cuda"))
    assert_allclose(await captured(x), function(torch.tensor(x)), atol=1e-3)
    assert not captured.stats().eager_batches


async def test_a_workspace_for_each_stream_is_no_temporary(gpu, torch):
    weight = torch.randn(256, 256, device="cuda")
    workspace = functools.cache(lambda _: torch.zeros(4, 256, device="cuda"))

    def project(x):
        if len(x) > 4:
            return x.tanh() @ weight + 0
        sums = workspace(torch.cuda.current_stream().cuda_stream)[: len(x)]
        sums += x.tanh() @ weight
        result = sums.clone()
        sums.zero_()
        return result

    captured = await gpu.capture(project, torch.randn(1, 256), max_batch=16)
    for rows in (1, 16, 1, 8, 2):
        x = noise(rows, 256)
        assert_allclose(await captured(x), np.tanh(x) @ weight.cpu().numpy(), atol=0.1)


async def test_another_thread_gets_no_cast_that_was_only_recorded(gpu, torch):
    layer, x, beside = torch.nn.Linear(64, 64).cuda(), torch.randn(1, 64, device="cuda"), []
    autocast = functools.partial(torch.autocast, "cuda", torch.bfloat16)

    def elsewhere():
        with autocast():
            return layer(x).detach().float().cpu()

    @autocast()
    def function(x):
        y = layer(x).float()
        if torch.cuda.is_current_stream_capturing():
            beside.append(thread.submit(elsewhere).result(10))
        return y

    with ThreadPoolExecutor(1) as thread:
        wanted = thread.submit(elsewhere).result()
        captured = await gpu.capture(function, x, max_batch=2)
    assert_allclose(await captured(x.cpu()), wanted, atol=0.05)
    assert beside
    assert all(each.equal(wanted) for each in beside)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
async def test_reduce_overhead_is_named(gpu, torch):
    compiled = torch.compile(lambda x: x.sin() + 1, mode="reduce-overhead")
    with pytest.raises(CaptureError, match="reduce-overhead"):
        await gpu.capture(lambda x: compiled(x), torch.randn(1, 4), max_batch=2)


_ANOTHER_PYTORCH = """
import asyncio, sys, numpy as np, aiogpu

async def main():
    async with aiogpu.Runtime("cuda") as gpu:
        x = np.eye(2, dtype="f4") * 2
        square = await gpu.capture(lambda x: x @ x, x)
        assert (await square(x))[0, 0] == 4 and "torch" not in sys.modules
        import torch

        torch.__version__ = type(torch.__version__)(sys.argv[1])
        torch.ones(1, device="cuda")
        assert (await (await gpu.capture(lambda x: x + 1, x))(x))[0, 0] == 3
        try:
            await gpu.capture(torch.neg, torch.ones(1))
        except aiogpu.CaptureError as error:
            print(error)

asyncio.run(main())
"""


@pytest.mark.slow
@pytest.mark.parametrize(("version", "backend"), [("2.4", "native"), ("2.11", "cudaMallocAsync")])
async def test_cupy_needs_no_pytorch_and_minds_none(gpu, torch, version, backend):
    done = subprocess.run(
        [sys.executable, "-c", _ANOTHER_PYTORCH, version],
        env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": f"backend:{backend}"},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert f"this is {version} with backend:{backend}" in done.stdout, done.stderr


async def test_the_allocator_of_a_later_pytorch_is_told(gpu, torch, monkeypatch):
    """Memory that the recording's stream used is freed during the recording."""
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.13"))
    spares = [torch.ones(4, device="cuda") for _ in range(50)]

    def function(x):
        spares.pop().record_stream(torch.cuda.current_stream())
        return x + 1

    captured = await gpu.capture(function, torch.ones(4))
    assert (await captured(np.ones(4, "f4"))).tolist() == [2] * 4
    assert torch.rand(1 << 20, device="cuda").max() < 1
