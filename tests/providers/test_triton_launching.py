"""Triton kernels through the pump."""

import logging
import threading

import numpy as np
import pytest
from support.arrays import ints, listed, uploaded
from support.holding import hold, keep_queued, opened, slow_compiler, stays_queued
from support.kernels import MODULE, ONE_THREAD, affine, fill_late
from support.polling import DEADLINE, until

import aiogpu
from aiogpu import Arg, ArgumentError, BoundKernel, CompileError, DependencyError
from aiogpu._providers.triton import autotuning

triton = pytest.importorskip("triton")

from support import triton_kernels as kernels  # noqa: E402

pytestmark = [pytest.mark.anyio, pytest.mark.gpu]
N = 1000
_kept = []  # unloading a kernel would wait for some later test's latch


@pytest.fixture
def device():
    return "cuda"


def tuned(*settings, kernel=kernels.accumulate, **options):
    configs = [triton.Config(each) for each in settings or ({"BLOCK": 64}, {"BLOCK": 256})]
    _kept.append(triton.autotune(configs, key=["n"], **options)(kernel))
    return _kept[-1]


async def test_first_and_later_launches_keep_their_turn_and_are_counted(gpu):
    _kept.append(add := kernels.fresh(kernels.add))
    x, out = await gpu.upload(ints(N)), await gpu.zeros(N, "i4")
    for _ in range(2):
        gpu.fill(out, 0)
        for _ in range(3):
            gpu.launch(add, (x, out, out, N), grid=kernels.blocks_for(N))
            gpu.launch(affine, (out, 2, 0, N), size=N)
        assert await listed(gpu, out) == (14 * ints(N)).tolist()
    assert gpu.stats().kernels["add"].launches == 6


async def test_each_specialization_gives_its_own_result(gpu):
    x, bias = await gpu.upload(ints(1024)), await uploaded(gpu, 5)
    cases = [(0, 1, 64), (0, 2, 64), (1, 1, 64), (0, 1, 1), (0, 16, 17), (3, 16, 16)]
    for start, step, n in cases * 2:
        for added in (None, bias):
            out = await gpu.zeros(64, "i4")
            await gpu.launch(kernels.gather, (x[start:], step, out, n, added), grid=1)
            expected = ints(1024)[start::step][:n] + (0 if added is None else 5)
            assert await listed(gpu, out) == [*expected, *[0] * (64 - n)]


async def test_scalars_constants_tuples_and_functions_arrive(gpu):
    out = np.zeros(1, "f8")
    for value in (1, 7, 2**40, 2**63, -3, 0.5, True, np.int16(4)):
        await gpu.launch(kernels.put, (out, value), grid=1)
        assert out[0] == value
    for value in (2.0, -2.0):
        await gpu.launch(kernels.put_constant, {"out": out, "VALUE": value}, grid=(1, 1))
        assert out[0] == value
    await gpu.launch(kernels.annotated, (out, np.ones(1), 1, 16, 2**40, 0.5, True), grid=1)
    assert out[0] == pytest.approx(2**40)
    await gpu.launch(kernels.add_pair, ((np.ones(1), (1, 3)), out), grid=1)
    for amount in (10, 100):
        await gpu.launch(kernels.applied, (out, kernels.adder(amount)), grid=1)
    assert out[0] == 114
    with pytest.raises(ArgumentError, match=r"argument 2 'value' .* outside the range"):
        await gpu.launch(kernels.put, (out, 2**64), grid=1)


@pytest.mark.parametrize("options", [{}, {"num_warps": 8, "num_stages": 2}, {"num_ctas": 2}])
async def test_a_matrix_product_with_much_shared_memory(gpu, options):
    if "num_ctas" in options and gpu.properties.compute_capability < (9, 0):
        pytest.skip("needs thread block clusters")
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 256, 256)).astype("f2")
    args = {"a": await gpu.upload(a), "b": await gpu.upload(b), "n": 256, "TILE": 128, **options}
    for _ in range(3):
        c = await gpu.zeros((256, 256))
        await gpu.launch(kernels.matmul, {"c": c, **args}, grid=(2, 2))
        np.testing.assert_array_equal(await gpu.download(c), a.astype("f4") @ b.astype("f4"))
    with pytest.raises(CompileError, match=r"needs \d+ bytes of shared memory"):
        await gpu.launch(kernels.matmul, {"c": c, **args, "num_stages": 8}, grid=(2, 2))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e5m2", "bool"])
@pytest.mark.torch
async def test_tensors_give_what_tritons_own_call_gives(gpu, dtype):
    torch = pytest.importorskip("torch")
    column = torch.rand(64, 3, device="cuda").round(decimals=1).to(getattr(torch, dtype))[:, 1]
    ours, theirs = torch.zeros(2, 64, device="cuda")
    kernels.gather[(1,)](column, 3, theirs, 64)
    for _ in range(2):
        await gpu.launch(kernels.gather, (column, 3, ours.zero_(), 64), grid=1)
        assert torch.equal(ours, theirs)
        assert ours.any()


async def test_readers_overlap_writers_wait_and_a_cancelled_launch_never_runs(gpu, latch):
    x, y, out = [await uploaded(gpu, 1, 2) for _ in range(3)]
    await gpu.load(MODULE)
    await gpu.launch(kernels.add, (x, y, out, 2), grid=1)
    await hold(latch, reads=[x])
    await gpu.launch(kernels.add, (x, x, y, 2), grid=1)
    writer = gpu.launch(kernels.add, (y, y, x, 2), grid=1)
    await keep_queued(latch, out)
    cancelled = gpu.launch(kernels.add, (y, y, out, 2), grid=1)
    assert await stays_queued(gpu, writer, cancelled)
    cancelled.cancel()
    latch.release()
    assert [await listed(gpu, each) for each in (x, out)] == [[4, 8], [2, 4]]


async def test_batches_graphs_and_leased_streams_take_triton_kernels(gpu):
    x = await uploaded(gpu, 1, 3)
    doublings = [BoundKernel(kernels.add, (x, x, x, 2, 32), grid=1)] * 5
    for _ in range(3):
        await gpu.launch_batch(doublings)
    await (await gpu.record(doublings)).replay()
    async with gpu.stream() as stream:
        await stream.launch(kernels.add, (x, x, x, 2), grid=1)
    assert await listed(gpu, x) == [2**21, 3 * 2**21]
    with pytest.raises(ArgumentError, match="item 0: accumulate has not been tuned"):
        gpu.launch_batch([BoundKernel(tuned(), (x, x, x, 2), grid=1)])


async def test_a_cooperative_grid_is_resident_or_refused(gpu):
    count = gpu.properties.multiprocessors
    args = {"out": await gpu.zeros(count, "i4"), "launch_cooperative_grid": True}
    for _ in range(3):
        await gpu.launch(kernels.meet, {"arrived": np.zeros(1, "i4"), **args}, grid=count)
        assert await listed(gpu, args["out"]) == [count] * count
    with pytest.raises(ArgumentError, match="resident"):
        gpu.launch(kernels.meet, {"arrived": np.zeros(1, "i4"), **args}, grid=100 * count)


async def test_tuning_picks_the_fastest_and_leaves_the_data_alone(gpu):
    kernel = tuned(
        {"BLOCK": 16},  # does not compile
        {"BLOCK": 64, "REPEAT": 20_000},
        {"BLOCK": 128, "REPEAT": 1},
        {"BLOCK": 256, "REPEAT": 10_000},
        reset_to_zero=["out"],
    )
    x, index = await gpu.upload(ints(N)), ints(N)[::-1].copy()
    outs = [await gpu.upload(np.ones(N, "i4")) for _ in range(40)]
    on_host = np.ones(N, "i4")
    for out in [*outs, on_host] * 2:
        last = gpu.launch(kernel, (x, index, out, N), grid=kernels.blocks_for(N))
    await last
    await gpu.launch(kernel, (x, index, on_host, N), grid=kernels.blocks_for(N))
    assert [await listed(gpu, out) for out in outs] == [(1 + 2 * index).tolist()] * 40
    assert on_host.tolist() == (1 + 3 * index).tolist()
    assert [config.kwargs["BLOCK"] for config in kernel.cache.values()] == [128]
    assert gpu.stats().kernels["accumulate"].launches == 83


async def test_tuning_waits_for_its_inputs_and_reads_the_grid_at_once(gpu, latch):
    await gpu.load(MODULE)
    kernel = triton.heuristics({"REPEAT": lambda args: 2})(tuned())
    x, index = await gpu.upload(ints(N)), await gpu.upload(np.full(N, 2**30, "i4"))
    outs = {n: await gpu.zeros(N, "i4") for n in (N, 10)}
    gpu.launch(fill_late, (latch.argument(), index, 7, N), **ONE_THREAD)
    for n, out in outs.items():
        gpu.launch(kernel, (x, index, out, n), grid=lambda meta: -(-n // meta["BLOCK"]))  # noqa: B023
    await latch.entered()
    latch.release()
    for n, out in outs.items():
        assert await listed(gpu, out) == [7] * n + [0] * (N - n)
    assert len(kernel.fn.cache) == 2


async def test_a_cancel_or_a_failure_during_tuning_harms_no_other_launch(gpu, monkeypatch):
    real, threads, go = autotuning.time_launch, [], threading.Event()

    def slow(*args):
        threads.append(threading.current_thread())
        go.wait(DEADLINE)
        return real(*args)

    monkeypatch.setattr(autotuning, "time_launch", slow)
    await gpu.load(MODULE)
    kernel, x, index = tuned(), await gpu.upload(ints(N)), await gpu.upload(ints(N))
    outs = [await gpu.zeros(N, "i4") for _ in range(4)]
    failure = gpu.run(lambda: 1 / 0)
    cancelled, dependent, wrong, innocent = (
        gpu.launch(kernel, (x, indexes, out, N), grid=grid, after=after)
        for out, (indexes, grid, after) in zip(
            outs,
            [(index, 16, ()), (x, 16, failure), (x, (1, 2**20), ()), (x, 16, ())],
            strict=True,
        )
    )
    await until(lambda: threads)
    cancelled.cancel()
    overwrite = gpu.fill(index, 2**30)
    assert await stays_queued(gpu, overwrite)
    go.set()
    await innocent
    for future, error in [
        (failure, ZeroDivisionError),
        (dependent, DependencyError),
        (wrong, ArgumentError),
    ]:
        with pytest.raises(error):
            await future
    assert [await listed(gpu, outs[i]) for i in (0, 3)] == [[0] * N, ints(N).tolist()]
    assert threading.current_thread() not in threads


async def test_compiling_the_configs_takes_no_stream(device):
    async with opened(device, max_streams=1) as (gpu, _):
        x, other = await uploaded(gpu, 0, 1), await uploaded(gpu, 3)
        with slow_compiler(gpu) as (compiles, _):
            first = gpu.launch(tuned(kernel=kernels.fresh(kernels.add)), (x, x, x, 2), grid=1)
            await until(lambda: compiles)
            assert await listed(gpu, other) == [3]
            assert (len(compiles), first.state) == (1, "queued")
        assert await listed(gpu, x) == [0, 2]


async def test_an_error_is_given_when_no_config_compiles(gpu):
    kernel, x = tuned({"BLOCK": 16}, {"BLOCK": 3}), await uploaded(gpu, 0)
    with pytest.raises(CompileError, match="Triton cannot compile accumulate"):
        await gpu.launch(kernel, (x, x, x, 1), grid=1)
    assert not kernel.cache


async def test_pruning_is_honoured_and_an_empty_grid_chooses_nothing(gpu):
    def prune(configs, named, **options):
        return [each for each in configs if each.kwargs["BLOCK"] > named["n"]]

    kernel, x = tuned(prune_configs_by={"early_config_prune": prune}), await gpu.zeros(N, "i4")
    await gpu.launch(kernel, (x, x, x, 0), grid=0)
    await gpu.launch(kernel, (x, x, x, 100), grid=1)
    assert [(key[0], config.kwargs) for key, config in kernel.cache.items()] == [
        (100, {"BLOCK": 256})
    ]


async def test_a_table_of_addresses_must_name_its_arrays(gpu):
    total = await uploaded(gpu, 0)
    table = await gpu.upload(np.array([total.data.ptr]))
    for _ in range(2):  # cold, and then loaded
        with pytest.raises(ArgumentError, match="makes pointers of integers"):
            await gpu.launch(kernels.add_through_table, (table, 1), grid=1)
    await gpu.launch(kernels.add_through_table, (Arg(table, writes=[total]), 1), grid=1)
    assert await listed(gpu, total) == [1]


async def test_a_kernel_that_writes_through_a_table_is_not_tried_out(gpu, caplog):
    kernel, total = tuned(kernel=kernels.add_through_table), await uploaded(gpu, 0)
    table = Arg(await gpu.upload(np.array([total.data.ptr])), writes=[total])
    for _ in range(2):
        await gpu.launch(kernel, (table,), grid=1)
    assert await listed(gpu, total) == [2]
    assert [(each.levelno, "is not tuned" in each.message) for each in caplog.records] == [
        (logging.WARNING, True)
    ]


async def test_clustered_and_cooperative_configs_are_tuned(gpu):
    if gpu.properties.compute_capability < (9, 0):
        pytest.skip("needs thread block clusters")
    configs = [triton.Config({"BLOCK": 512}, num_ctas=count) for count in (1, 2)]
    _kept.append(kernel := triton.autotune(configs, ["n"])(kernels.add))
    x = await gpu.upload(ints(N))
    args = {"x": x, "y": x, "out": x, "n": N, "launch_cooperative_grid": True}
    await gpu.launch(kernel, args, grid=2)
    assert await listed(gpu, x) == (2 * ints(N)).tolist()


@pytest.mark.torch
async def test_a_choice_that_triton_made_is_used(gpu, monkeypatch):
    torch = pytest.importorskip("torch")
    kernel, x = tuned(kernel=kernels.add), torch.ones(N, device="cuda")
    out = torch.empty_like(x)
    kernel[kernels.blocks_for(N)](x, x, out, N)
    monkeypatch.delattr(autotuning, "time_launch")
    await aiogpu.launch(kernel, (x, out, out, N), grid=kernels.blocks_for(N))
    assert out.tolist() == [3] * N
