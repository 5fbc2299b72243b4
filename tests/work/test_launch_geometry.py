"""Size, grid, block and shared memory."""

import math

import numpy as np
import pytest
from support.arrays import ints
from support.kernels import shape

import aiogpu
from aiogpu import Arg, ArgumentError, Pointer

pytestmark = pytest.mark.anyio

MODULE = aiogpu.Module("""
__global__ void reverse(int* x, int n) {
    __shared__ int fixed[4096];
    extern __shared__ int dynamic[];
    for (int i = threadIdx.x; i < 4096; i += blockDim.x) fixed[i] = i;
    for (int i = threadIdx.x; i < n; i += blockDim.x) dynamic[i] = x[i];
    __syncthreads();
    for (int i = threadIdx.x; i < n; i += blockDim.x) x[i] = dynamic[n - 1 - i] + fixed[i % 4096];
}

__global__ void __launch_bounds__(64) narrow(int* x) { atomicMax(x, blockDim.x); }
__global__ void idle(const int* x, const int* y) {}
__global__ void untyped(const void* x) {}
""")
reverse, narrow, idle = MODULE["reverse"], MODULE["narrow"], MODULE["idle"]


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def chosen(gpu, **geometry):
    out = np.zeros(10_000, "i4")
    await gpu.launch(shape, (out,), **geometry)
    return tuple(out[:3].tolist()), tuple(out[3:6].tolist())


async def test_size_is_covered_with_no_block_to_spare_as_inspect_foretells(gpu):
    info = await gpu.inspect(shape)
    for size in [(1,), (33,), (9999,), (1, 700), (100, 90), (3, 5, 7), (1, 1, 300)]:
        grid, block = await chosen(gpu, size=size)
        assert (grid, block) == info.geometry(size)
        assert math.prod(block) <= info.max_threads
        for threads, blocks, width in zip((*size, 1, 1), grid, block, strict=False):
            assert (blocks - 1) * width < threads <= blocks * width


async def test_a_given_grid_or_block_is_kept(gpu):
    assert await chosen(gpu, grid=(2, 3), block=[4, 1, 2]) == ((2, 3, 1), (4, 1, 2))
    assert await chosen(gpu, size=np.int64(100), block=7) == ((15, 1, 1), (7, 1, 1))


async def test_an_empty_launch_runs_nothing_but_is_still_checked(gpu):
    for geometry in ({"size": 0}, {"size": (4, 0)}, {"grid": 0, "block": 32}):
        assert await chosen(gpu, **geometry) == ((0, 0, 0), (0, 0, 0))
        with pytest.raises(ArgumentError, match="float64 array"):
            gpu.launch(shape, (np.zeros(6),), **geometry)


async def test_the_error_states_the_limit(gpu):
    for geometry, reason in [
        ({}, "give either size="),
        ({"grid": 1}, "both grid= and block="),
        ({"size": 1, "grid": 1, "block": 1}, "give either size="),
        ({"size": -1}, "size has -1"),
        ({"size": 2.0}, "size has 2.0"),
        ({"size": True}, "size has True"),
        ({"size": (1, 1, 1, 1)}, "4 axes"),
        ({"size": 1, "block": 0}, "at least one thread"),
        ({"size": 1, "block": (64, 32)}, "2048 threads, but the kernel can have at most 1024"),
        ({"size": 1, "block": (1, 1, 65)}, r"limit of \(1024, 1024, 64\)"),
        ({"grid": (1, 65536), "block": 1}, r"limit of \(2147483647, 65535, 65535\)"),
        ({"size": 2**64 + 1}, "needs a grid over the device's limit"),
        ({"size": 1, "shared_mem": -1}, "shared_mem has -1"),
    ]:
        with pytest.raises(ArgumentError, match=reason):
            await chosen(gpu, **geometry)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
async def test_launch_bounds_limit_the_block(gpu):
    widest = np.zeros(1000, "i4")
    await gpu.launch(narrow, (widest,), size=1000)
    assert 0 < widest[0] <= 64
    with pytest.raises(ArgumentError, match="at most 64"):
        gpu.launch(narrow, (widest,), grid=1, block=65)


async def test_all_shared_memory_beside_the_static_part_can_be_used(gpu):
    info = await gpu.inspect(reverse)
    most = gpu.properties.max_shared_per_block - 4 * 4096
    assert (info.static_shared, info.max_dynamic_shared) == (4 * 4096, most)
    for nbytes in (40 * 1024, most):
        n = nbytes // 4
        x = ints(n)
        await gpu.launch(reverse, (x, n), grid=1, block=32, shared_mem=nbytes)
        np.testing.assert_array_equal(x, ints(n)[::-1] + ints(n) % 4096)
    with pytest.raises(ArgumentError, match=f"16384 static bytes .* at most {most}"):
        gpu.launch(reverse, (x, 1), grid=1, block=32, shared_mem=most + 1)


async def test_a_size_beyond_every_array_is_refused_each_time_with_the_grid_to_pass(gpu):
    await gpu.load(MODULE)
    args = (ints(4), await gpu.upload(ints(8)))
    await gpu.launch(idle, args, size=8)
    for size in (9, 9, (3, 3)):
        with pytest.raises(ArgumentError, match=r"is 9, but the longest array has 8") as caught:
            gpu.launch(idle, args, size=size)
        grid, block = (await gpu.inspect(idle)).geometry(size)
        assert f"grid={grid}, block={block}" in str(caught.value)
        await gpu.launch(idle, args, grid=grid, block=block)


async def test_ordinary_launches_with_more_threads_than_elements_are_taken(gpu):
    await gpu.load(MODULE)
    rows, flat = await gpu.zeros((5, 3), "i4"), await gpu.zeros(15, "i4")
    for kernel, args, geometry in [
        (idle, (rows, None), {"size": 5 * 32}),
        (idle, (flat, flat[:5]), {"size": (32, 5)}),
        (idle, (rows, None), {"size": 5 * 128, "block": 128}),
        (idle, (flat, flat), {"size": (5, 3)}),
        (idle, (flat, Pointer(0)), {"size": 1000}),
        (idle, (Arg(flat[:1], reads=[rows]), None), {"size": 1000}),
        (idle, (Arg(flat[:1], access="atomic"), None), {"size": 1000}),
        (MODULE["untyped"], (flat,), {"size": 60}),
    ]:
        await gpu.launch(kernel, args, **geometry)
    assert gpu.stats().kernels["idle"].launches == 7


async def test_a_size_in_the_order_of_a_shape_is_refused(gpu):
    await gpu.load(MODULE)
    image, square = await gpu.zeros((40, 600), "i4"), await gpu.zeros((160, 160), "i4")
    await gpu.launch(idle, (image, image), size=(600, 40))
    await gpu.launch(idle, (square, square), size=square.shape)
    await gpu.launch(idle, (image, image.reshape(600, 40)), size=image.shape)  # as in a transpose
    with pytest.raises(ArgumentError, match=r"Pass size=\(600, 40\)"):
        gpu.launch(idle, (image, image), size=image.shape)
