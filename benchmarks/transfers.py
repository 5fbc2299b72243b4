"""Copies between host and device: many small requests, and one large array."""

import asyncio

import cupy
import cupyx
import numpy as np

import aiogpu
from benchmarks import harness, kernels, peers

TASKS, REQUESTS, SMALL = 256, 20, 1024
LARGE = 256 * 2**20


async def small_requests(gpu):
    streams, poll = peers.make_streams(), peers.polling(0)
    raw, count = kernels.cupy_kernel("increment"), np.int32(SMALL)
    pageable = [np.zeros(SMALL, "f4") for _ in range(TASKS)]
    pinned = list(cupyx.zeros_pinned((TASKS, SMALL), "f4"))
    on_device = list(cupy.zeros((TASKS, SMALL), "f4"))
    cupy.cuda.Device().synchronize()

    async def with_aiogpu(index):
        host = pageable[index]
        for _ in range(REQUESTS):
            await gpu.launch(kernels.increment, (host, SMALL), size=SMALL)

    async def with_polling(index):
        stream, device = streams[index % peers.STREAMS], on_device[index]
        host, memory = pinned[index].ctypes.data, device.data
        for _ in range(REQUESTS):
            memory.copy_from_host_async(host, 4 * SMALL, stream)
            raw((SMALL // 256,), (256,), (device, count), stream=stream)
            memory.copy_to_host_async(host, 4 * SMALL, stream)
            await poll(stream)

    rounds = 5
    times = await harness.in_turns(
        {
            "poll_0": lambda: asyncio.gather(*map(with_polling, range(TASKS))),
            "aiogpu": lambda: asyncio.gather(*map(with_aiogpu, range(TASKS))),
        },
        rounds,
    )
    assert all((host == 2 * rounds * REQUESTS).all() for host in pageable + pinned)
    return {f"small.{name}.per_s": TASKS * REQUESTS / each for name, each in times.items()}


async def large_copies(gpu):
    host = np.random.default_rng(0).integers(0, 256, LARGE, np.uint8)
    pinned = await gpu.empty_pinned(LARGE, np.uint8)
    pinned[:] = host
    device, stream = await gpu.upload(host), cupy.cuda.Stream(non_blocking=True)

    async def cupy_upload():
        cupy.asarray(host)
        cupy.cuda.Stream.null.synchronize()

    async def cupy_download():
        device.get()

    async def bare(copy):
        copy(pinned.ctypes.data, LARGE, stream)
        stream.synchronize()

    times = await harness.in_turns(
        {
            "upload.cupy": cupy_upload,
            "upload.aiogpu": lambda: gpu.upload(host),
            "download.cupy": cupy_download,
            "download.aiogpu": lambda: gpu.download(device),
            "pinned_upload.cupy": lambda: bare(device.data.copy_from_host_async),
            "pinned_upload.aiogpu": lambda: gpu.upload(pinned, out=device),
            "pinned_download.cupy": lambda: bare(device.data.copy_to_host_async),
            "pinned_download.aiogpu": lambda: gpu.download(device, out=pinned),
        },
        rounds=3,
        repeats=3,
    )
    assert np.array_equal(await gpu.download(device), host)
    return {f"{name}.gb_per_s": LARGE / each / 1e9 for name, each in times.items()}


async def compare():
    async with aiogpu.Runtime("cuda") as gpu:
        await gpu.load(kernels.module)
        harness.settle_collector()
        return await small_requests(gpu) | await large_copies(gpu)


def measure():
    return asyncio.run(compare())


if __name__ == "__main__":
    harness.main(measure)
