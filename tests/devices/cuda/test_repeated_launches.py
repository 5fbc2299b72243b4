"""On a GPU, a stream replays the same graphs for kernel after kernel. None may leave a trace."""

import asyncio
import gc
import itertools
import random
import threading

import numpy as np
import pytest
from support.kernels import lasting
from support.process_scenarios import run_scenario

import aiogpu
from aiogpu._devices.unloader import unload_when_dropped
from aiogpu.testing import Latch

pytestmark = [pytest.mark.anyio, pytest.mark.gpu]

SOURCE = """
__constant__ int constant = SEED;
__device__ int global = 2 * SEED;
struct Wide { int values[1000]; };

__device__ void add(int* total, int value) { atomicAdd(total, value); }

__global__ void threads(int* total) { add(total, 1); }
__global__ void variables(int* total) { add(total, constant + global); }
__global__ void wide(int* total, Wide last) { add(total, last.values[999]); }
__global__ void __launch_bounds__(64) shared(int* total, int n) {
    extern __shared__ int dynamic[];
    __shared__ int fixed[2048];
    for (int i = threadIdx.x; i < n; i += blockDim.x) dynamic[i] = fixed[i % 2048] = 1;
    __syncthreads();
    add(total, n * dynamic[n - 1] + fixed[0]);
}
__global__ void local(int* total, int index) {
    volatile int scratch[2000];
    for (int i = 0; i < 2000; i += 100) scratch[i] = i;
    add(total, scratch[100 * index]);
}
__global__ void checks(int* total, int n) {
    assert(n > 0);
    add(total, n);
}
__global__ void prints(int* total, int n) {
    if (n < 0) printf("never\\n");
    add(total, n);
}
__global__ void allocates(int* total, int n) {
    volatile int* cell = (int*)malloc(sizeof(int));
    *cell = n;
    add(total, *cell);
    free((void*)cell);
}
__global__ void slowly(int* ones) {
    __nanosleep(20000);
    ones[blockIdx.x * blockDim.x + threadIdx.x] = 1;
}
#if __CUDA_ARCH__ >= 900
__device__ int cluster_size() {
    int blocks;
    asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
    return blocks;
}
__global__ void __cluster_dims__(2, 1, 1) paired(int* total) { add(total, cluster_size()); }
__global__ void unpaired(int* total) { add(total, cluster_size()); }
#endif
"""
MODULES = {seed: lasting(aiogpu.Module(SOURCE, options=(f"-DSEED={seed}",))) for seed in (3, 5)}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def gpu():
    async with aiogpu.Runtime("cuda", max_streams=2) as runtime:
        yield runtime


def has_clusters(gpu):
    return gpu.properties.compute_capability >= (9, 0)


def random_launch(gpu, choose):
    """A kernel, its arguments after the first, its geometry and what each thread adds."""
    seed, n = choose(list(MODULES)), choose(range(1, 20))
    words = choose([64, gpu.properties.max_shared_per_block // 4 - 2048])
    cases = [
        ("threads", (), {"block": choose([1, 1024, (4, 2, 3)])}, 1),
        ("variables", (), {}, 3 * seed),
        ("wide", (np.full(1000, n, "i4").tobytes(),), {}, n),
        ("shared", (words,), {"shared_mem": 4 * words}, words + 1),
        ("local", (n,), {}, 100 * n),
        (choose(["checks", "prints", "allocates"]), (n,), {}, n),
    ]
    if has_clusters(gpu):
        cases += [("paired", (), {"grid": 2 * n}, 2), ("unpaired", (), {}, 1)]
    name, args, geometry, each = choose(cases)
    return (
        MODULES[seed][name],
        args,
        {"grid": choose([1, n, (n, 2, 3)]), "block": 8} | geometry,
        each,
    )


@pytest.mark.parametrize("arrival", ["one by one", "as a chain", "as a backlog"])
async def test_unlike_kernels_take_turns_on_a_stream(gpu, arrival):
    choose, totals, expected = random.Random(0).choice, await gpu.zeros(2000, "i4"), []
    for module in MODULES.values():
        await gpu.load(module)
    submitted = threading.Event()
    gate = [] if arrival == "one by one" else gpu.run(submitted.wait, 30)
    for index in range(totals.size):
        kernel, args, geometry, each = random_launch(gpu, choose)
        writes = [totals] if arrival == "as a chain" else []
        total = aiogpu.Arg(totals[index : index + 1], writes=writes)
        gpu.launch(kernel, (total, *args), **geometry, after=gate)
        expected.append(each * np.prod(geometry["grid"]) * np.prod(geometry["block"]))
    submitted.set()
    np.testing.assert_array_equal(await gpu.download(totals), expected)


async def test_each_result_of_a_backlog_is_there_when_its_future_is_done(gpu):
    outputs, submitted = await gpu.empty_pinned((5000, 256), "i4"), threading.Event()
    outputs[:] = 0
    await gpu.load(MODULES[3])
    gate = gpu.run(submitted.wait, 30)
    futures = [
        gpu.launch(MODULES[3]["slowly"], (aiogpu.Pointer(row.ctypes.data),), size=256, after=gate)
        for row in outputs
    ]
    submitted.set()
    for future, row in zip(futures, outputs, strict=True):
        await future
        assert row.all()


CROWDING = lasting(
    aiogpu.Module(
        Latch.SOURCE
        + """
__global__ void fill(aiogpu_latch* latch) { latch->wait(); }
__global__ void brief(volatile int* ended) {
    for (long long start = aiogpu_latch::nanoseconds(), now = start; now - start < 100000;) {
        now = aiogpu_latch::nanoseconds();
    }
    *ended = 1;
}"""
    )
)


async def test_launches_that_have_ended_are_reported_while_another_kernel_fills_the_gpu():
    def brief(index):
        cell = aiogpu.Pointer(ended[index:].ctypes.data)
        return gpu.launch(CROWDING["brief"], (cell,), grid=1, block=1)

    async with aiogpu.Runtime("cuda") as gpu:
        await gpu.load(CROWDING)
        ended, blocks = await gpu.empty_pinned(96, "i4"), 4 * gpu.properties.multiprocessors
        for _ in range(20):
            await brief(0)
            ended[:] = 0
            async with Latch(gpu, deadline=5) as latch:
                fill = CROWDING["fill"], (latch.argument(),)
                futures = [brief(index) for index in range(48)]
                gpu.launch(*fill, grid=blocks, block=1024)
                futures += [brief(index) for index in range(48, 96)]
                await latch.entered()
                await asyncio.gather(*itertools.compress(futures, ended))
            await gpu.drain()


@pytest.mark.parametrize("count", [1, 8])
async def test_a_kernel_that_has_run_can_still_be_refused(gpu, count):
    if not has_clusters(gpu):
        pytest.skip("needs thread block clusters")
    paired, total = MODULES[3]["paired"], await gpu.zeros(1, "i4")
    for _ in range(3):
        await gpu.launch_batch([paired.bind((total,), grid=2, block=1)] * count)
    with pytest.raises(aiogpu.ArgumentError, match="whole number of clusters"):
        await gpu.launch_batch([paired.bind((total,), grid=3, block=1)] * count)
    assert (await gpu.download(total)).tolist() == [3 * count * 2 * 2]


async def test_a_stream_outlives_the_code_that_it_ran_last(gpu):
    total = await gpu.zeros(1, "i4")
    for value in range(1, 21):
        module = aiogpu.Module(f"__global__ void add(int* total) {{ *total += {value}; }}")
        for _ in range(3):
            await gpu.launch(module["add"], (total,), grid=1, block=1)
        await gpu.unload(module)
        gc.collect()
        unloaded = threading.Event()
        unload_when_dropped(threading.Event(), unloaded.set)  # takes its turn after the module
        assert unloaded.wait(30)
    assert (await gpu.download(total)).tolist() == [3 * sum(range(1, 21))]


@pytest.mark.parametrize("variable", ["AIOGPU_PLAIN_LAUNCHES", "CUDA_DISABLE_PTX_JIT"])
def test_a_backlog_runs_and_faults_without_the_graphs(variable, monkeypatch):
    monkeypatch.setenv(variable, "1")
    assert run_scenario("fault_in_a_backlog", "cuda", "illegal").stdout.endswith("done\n")
