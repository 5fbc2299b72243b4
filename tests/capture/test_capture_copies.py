"""Without `copies=`, replicas are recorded in the background once the load needs them."""

import logging

import anyio
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.capturing import affine, rows
from support.polling import DEADLINE, until
from support.tasks import results_of

from aiogpu._capture import cache
from aiogpu._devices.cpu.recorder import CpuArrays

pytestmark = pytest.mark.anyio

MOST = 4


@pytest.fixture(autouse=True)
def cpu_adds_copies_as_a_gpu_does(monkeypatch):
    monkeypatch.setattr(CpuArrays, "useful_replicas", MOST)


async def crowd(captured, wanted=affine, widths=(4,)):
    """More batches at once than it takes to ask for a copy, and then a call that could."""
    for count in (200, 1):
        given = [rows(start=n, width=widths[n % len(widths)]) for n in range(count)]
        for x, result in zip(given, await results_of(list(map(captured, given))), strict=True):
            assert_array_equal(result, wanted(x))


async def crowd_until(condition, *args, **options):
    with anyio.fail_after(DEADLINE):
        while not condition():
            await crowd(*args, **options)


async def assert_gets_no_copy(captured, wanted=affine):
    before = captured.stats().copies
    for _ in range(5):
        await crowd(captured, wanted)
        await anyio.sleep(0.02)
    assert captured.stats().copies == before


async def test_copies_are_added_under_load_up_to_a_limit_and_freed_with_the_rest(gpu):
    captured = await gpu.capture(affine, rows(), max_batch=2, lengths=(4, 8))
    first = captured.stats()
    assert (first.copies, first.graphs) == (1, 4)
    await crowd_until(lambda: captured.stats().copies == MOST, captured, widths=(3, 8))
    await assert_gets_no_copy(captured)
    last = captured.stats()
    assert (last.graphs, last.pinned_bytes) == (MOST * 4, MOST * first.pinned_bytes)
    assert last.eager_batches == 0
    await captured.aclose()
    assert (captured.stats().copies, captured.stats().device_bytes) == (0, 0)


async def test_calls_that_never_wait_add_no_copy(gpu):
    captured = await gpu.capture(affine, rows(), max_batch=2)
    for _ in range(200):
        await captured(rows())
    assert captured.stats().copies == 1


async def test_shapes_with_unequal_numbers_of_copies_are_served_together(gpu):
    captured = await gpu.capture(affine, rows())
    await crowd_until(lambda: captured.stats().copies == MOST, captured)
    await crowd_until(lambda: captured.stats().graphs == 2 * MOST, captured, widths=(4, 5))
    await crowd(captured, widths=(4, 5))


@pytest.mark.parametrize("options", [{"copies": 1}, {"copies": 2}, {"check": False}])
async def test_a_given_number_stays_and_an_unchecked_function_has_one(gpu, options):
    captured = await gpu.capture(affine, rows(), **options)
    assert captured.stats().copies == options.get("copies", 1)
    await assert_gets_no_copy(captured)


@pytest.mark.parametrize("options", [{}, {"max_batch": 2}], ids=["state", "scratch"])
async def test_a_function_that_writes_an_array_of_its_own_has_one(gpu, options):
    own = await gpu.zeros((2, 4))

    def through_own(x):
        own[...] = x
        return affine(own[: len(x)])

    await assert_gets_no_copy(await gpu.capture(through_own, rows(), **options))


async def test_copies_stay_within_their_share_of_the_memory(gpu, monkeypatch):
    captured = await gpu.capture(affine, rows())
    one = captured.stats().device_bytes + captured.stats().pinned_bytes
    monkeypatch.setattr(cache.Cache, "_most_bytes", 2.5 * one)
    await crowd_until(lambda: captured.stats().copies == 2, captured)
    await assert_gets_no_copy(captured)


async def test_a_copy_that_cannot_be_recorded_harms_no_call(gpu, monkeypatch, caplog):
    captured = await gpu.capture(affine, rows())
    monkeypatch.setattr(type(captured._function.arrays), "spare_bytes", lambda _: 0)
    with caplog.at_level(logging.INFO, "aiogpu"):
        await crowd_until(lambda: "gets no further copy" in caplog.text, captured)
    await assert_gets_no_copy(captured)
    assert (captured.stats().copies, captured.stats().eager_batches) == (1, 0)


async def test_a_change_outdates_every_copy(gpu):
    settings = {"gain": 2}
    captured = await gpu.capture(lambda x: x * settings["gain"], rows())
    await crowd_until(lambda: captured.stats().copies > 1, captured, lambda x: x * 2)
    settings["gain"] = 3
    assert_array_equal(await captured(rows()), np.float32(3) * rows())
    await until(lambda: captured.stats().changes == 1)
    await crowd_until(lambda: captured.stats().copies > 1, captured, lambda x: x * 3)


@pytest.mark.parametrize("blank", [0, -1])
async def test_a_workspace_that_each_call_clears_again_is_not_shared(gpu, blank):
    workspace = await gpu.upload(np.full((4, 4), blank, "f4"))

    def through_the_workspace(x):
        part = workspace[: len(x)]
        part += x
        result = affine(part - blank)
        part[...] = blank
        return result

    captured = await gpu.capture(through_the_workspace, rows(), max_batch=4)
    await assert_gets_no_copy(captured)
    assert max(captured.stats().batch_sizes) > 1
    assert (await gpu.download(workspace) == blank).all()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
async def test_a_raw_kernel_may_write_a_global_and_so_gets_no_copy(gpu, cp):
    module = cp.RawModule(
        code="""__device__ float kept[4];
        extern "C" __global__ void keep(const float* x) { kept[threadIdx.x] = x[threadIdx.x]; }
        extern "C" __global__ void recall(float* y) { y[threadIdx.x] = kept[threadIdx.x]; }"""
    )
    keep, recall = map(module.get_function, ("keep", "recall"))

    def through_a_global(x):
        keep((1,), (4,), (x,))
        recall((1,), (4,), (y := cp.empty_like(x),))
        return affine(y)

    await assert_gets_no_copy(await gpu.capture(through_a_global, rows()))
