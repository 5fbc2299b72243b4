"""Cooperative launches and thread block clusters."""

import pickle

import numpy as np
import pytest
from support.arrays import listed
from support.kernels import ONE_THREAD, affine

import aiogpu
from aiogpu import ArgumentError

pytestmark = pytest.mark.anyio
on_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])

BLOCK = 64
GRID_SOURCE = """
#include <cooperative_groups.h>
namespace cg = cooperative_groups;

__device__ __noinline__ void wait_for_all() { cg::this_grid().sync(); }

// Right only if every thread has read before any writes.
extern "C" __global__ void reverse_and_count(int* x) {
    auto grid = cg::this_grid();
    const int mirrored = x[grid.size() - 1 - grid.thread_rank()];
    wait_for_all();
    x[grid.thread_rank()] = mirrored + 1;
}

extern "C" __global__ void count_threads(int* total) {
    if (cg::this_grid().thread_rank() == 0) *total = cg::this_grid().size();
}
"""
CLUSTER_SOURCE = """
#include <cooperative_groups.h>

// Each block reads the shared memory of the next one in its cluster.
__device__ void read_next(int* out) {
    __shared__ int mine;
    auto cluster = cooperative_groups::this_cluster();
    mine = blockIdx.x;
    cluster.sync();
    const int next = (cluster.block_rank() + 1) % cluster.dim_blocks().x;
    out[blockIdx.x] = *cluster.map_shared_rank(&mine, next);
    cluster.sync();
}

extern "C" __global__ void any_size(int* out) { read_next(out); }
extern "C" __global__ void __cluster_dims__(4) in_fours(int* out) { read_next(out); }
"""
GRIDS, CLUSTERS = aiogpu.Module(GRID_SOURCE), aiogpu.Module(CLUSTER_SOURCE)


async def check_reversals(gpu, kernel, **attributes):
    """With the largest grid, alone, in batches and in a graph, between ordinary launches."""
    shape = {"grid": (await gpu.inspect(kernel)).resident_blocks(BLOCK), "block": BLOCK}
    n = shape["grid"] * BLOCK
    arrays = [await gpu.upload(np.arange(n, dtype="i4")) for _ in range(3)]
    for x in arrays:
        bound = aiogpu.as_kernel(kernel).bind((x,), **shape, **attributes)
        steps = [bound, affine.bind((x, 1, 1, n), size=n)] * 4
        graph = await gpu.record(steps)
        for _ in range(3):
            gpu.launch(kernel, (x,), **shape, **attributes)
            gpu.launch_batch(steps)
            graph.replay()
    for x in arrays:
        np.testing.assert_array_equal(await gpu.download(x), np.arange(n)[::-1] + 3 * 17)
    too_many = {**shape, "grid": shape["grid"] + 1, **attributes}
    with pytest.raises(ArgumentError, match=f"only {shape['grid']} can be resident"):
        await gpu.launch(kernel, (x,), **too_many)
    with pytest.raises(ArgumentError, match=r"item 0: .* resident"):
        await gpu.launch_batch([aiogpu.as_kernel(kernel).bind((x,), **too_many)])


@pytest.mark.parametrize("attributes", [{}, {"cooperative": True}])
async def test_a_kernel_that_synchronizes_its_grid_gets_a_cooperative_launch(gpu, attributes):
    await check_reversals(gpu, GRIDS["reverse_and_count"], **attributes)


@on_gpu
@pytest.mark.parametrize("form", ["ptx", "saved", "cubin", "raw", "raw with the flag"])
async def test_so_does_code_in_other_forms(gpu, form, tmp_path):
    import cupy

    name, arch = "reverse_and_count", "sm_{}{}".format(*gpu.properties.compute_capability)
    if form.startswith("raw"):
        kernel = cupy.RawKernel(GRID_SOURCE, name, enable_cooperative_groups=form != "raw")
    elif form == "saved":
        GRIDS.save(tmp_path / "grids.aiogpu", arch=arch)
        kernel = aiogpu.Module.load(tmp_path / "grids.aiogpu")[name]
    else:
        (image,) = (each for each in GRIDS._compiled(arch).images if each.kind == form)
        kernel = aiogpu.Module(image.data, signatures={name: "int* x"})[name]
    await check_reversals(gpu, kernel)


async def test_other_kernels_of_the_module_are_cooperative_only_when_asked(gpu):
    kernel, total = GRIDS["count_threads"], np.zeros(1, "i4")
    shape = {"grid": (await gpu.inspect(kernel)).resident_blocks(BLOCK) + 1, "block": BLOCK}
    for _ in range(2):
        with pytest.raises(ArgumentError, match="resident"):
            await gpu.launch(kernel, (total,), **shape, cooperative=True)
        await gpu.launch(kernel, (total,), **shape)
        assert total[0] == shape["grid"] * BLOCK
    bound = pickle.loads(pickle.dumps(kernel.bind((total,), **shape, cooperative=True)))
    with pytest.raises(ArgumentError, match="resident"):
        await gpu.launch_batch([bound])


@on_gpu
@pytest.mark.parametrize(
    ("block", "shared"), [(1, 0), (96, 0), (1024, 0), (32, 7000), (64, 40_000)]
)
async def test_the_largest_grid_that_is_allowed_runs(gpu, block, shared):
    import cupy

    info, total = await gpu.inspect(GRIDS["count_threads"]), np.zeros(1, "i4")
    grid = info.resident_blocks(block, shared)
    cupy.cuda.Device().synchronize()  # which gives this thread a context
    assert grid == gpu.properties.multiprocessors * (
        cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(
            info._plan.function.handle, block, shared
        )
    )
    shape = {"grid": grid, "block": block, "shared_mem": shared}
    await gpu.launch(GRIDS["count_threads"], (total,), **shape, cooperative=True)
    assert total[0] == grid * block


@on_gpu
async def test_blocks_of_a_cluster_share_their_memory(gpu):
    import cupy

    if gpu.properties.compute_capability < (9, 0):
        pytest.skip("needs thread block clusters")
    any_size, in_fours = CLUSTERS["any_size"], CLUSTERS["in_fours"]
    raw, out = cupy.RawKernel(CLUSTER_SOURCE, "any_size"), await gpu.zeros(32, "i4")
    cases = [
        (any_size, 2, 2),
        (in_fours, None, 4),
        (any_size, None, 1),
        (raw, (8, 1), 8),
        (any_size, 16, 16),
    ]
    for kernel, cluster, size in cases * 3:
        expected = (np.roll(np.arange(32).reshape(-1, size), -1, 1).ravel() + 1).tolist()
        steps = [
            aiogpu.as_kernel(kernel).bind((out,), grid=32, block=1, cluster=cluster),
            affine.bind((out, 1, 1, 32), size=32),
        ]
        gpu.launch(kernel, (out,), grid=32, block=1, cluster=cluster)
        gpu.launch(affine, (out, 1, 1, 32), size=32)
        assert await listed(gpu, out) == expected
        for again in (lambda: gpu.launch_batch(steps * 4), (await gpu.record(steps)).replay):  # noqa: B023
            gpu.fill(out, 0)
            again()
            assert await listed(gpu, out) == expected
    await gpu.launch(in_fours, (out,), size=5, block=1)
    assert (await listed(gpu, out))[:8] == [1, 2, 3, 0, 5, 6, 7, 4]
    for kernel, shape, message in [
        (in_fours, {"grid": 6}, r"not a whole number of clusters.*\(8, 1, 1\)"),
        (any_size, {"grid": 4, "cluster": (2, 2)}, "not a whole number of clusters"),
        (in_fours, {"grid": 8, "cluster": 2}, r"compiled for \(4, 1, 1\)"),
        (any_size, {"grid": 32, "cluster": 32}, "at most 16"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            await gpu.launch(kernel, (out,), block=1, **shape)


@pytest.mark.parametrize("device", ["cpu"])
async def test_the_cpu_device_has_clusters_of_one_block(gpu):
    total = np.zeros(1, "i4")
    await gpu.launch(GRIDS["count_threads"], (total,), grid=4, block=2, cluster=1)
    assert total[0] == 8
    with pytest.raises(ArgumentError, match="no thread block clusters"):
        await gpu.launch(GRIDS["count_threads"], (total,), grid=4, block=2, cluster=2)


@pytest.mark.parametrize(
    "attributes",
    [{"cooperative": each} for each in (1, None, "yes")]
    + [{"cluster": each} for each in (0, -2, 2.0, True, (), (1, 1, 1, 1), "2")],
)
async def test_a_malformed_attribute_is_refused_at_once(gpu, attributes):
    for call in (gpu.launch, aiogpu.Kernel.bind):
        with pytest.raises(ArgumentError, match=f"affine: {next(iter(attributes))} is"):
            call(affine, (), **ONE_THREAD, **attributes)
