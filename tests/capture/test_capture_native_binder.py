"""Native code submits a call whose shapes have been seen, and must decide as Python would."""

import gc
import pickle
import weakref

import anyio
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.capturing import affine, call_until_replayed, closed_gate, rows
from support.polling import until

import aiogpu
from aiogpu import ArgumentError

pytestmark = pytest.mark.anyio


async def used_once(gpu, fn, *examples, **options):
    captured = await gpu.capture(fn, *examples, **options)
    await captured(*examples)
    return captured


@pytest.mark.parametrize("options", [{}, {"priority": "high"}], ids=str)
async def test_a_usual_call_skips_the_full_checks(gpu, monkeypatch, options):
    captured = await used_once(gpu, affine, rows(), max_batch=4)
    monkeypatch.delattr(aiogpu.Captured, "_submit")
    # An unpickled array has a dtype of its own, which is equal but not the same.
    for x in (rows(1, 5), pickle.loads(pickle.dumps(rows(1, 7))), rows(3)[2:]):
        assert_array_equal(await captured(x, **options), affine(x), strict=True)


async def test_so_do_views_device_arrays_keywords_and_other_lengths(gpu, monkeypatch):
    def scaled(inputs, *, by, power):
        return {"y": inputs["x"][0] ** power * by[:, None]}

    def arguments(x, by=2):
        return [{"x": [x]}], {"power": 2, "by": np.float32(by)}

    args, kwargs = arguments(rows())
    captured = await gpu.capture(scaled, *args, kwargs=kwargs, max_batch=4, lengths=(8,))
    on_device = await gpu.upload(rows(2, width=3))
    for _ in range(2):  # the first adds the route, and the second finds memory for results
        await captured({"x": [on_device]}, **kwargs)
    await until(lambda: not gpu._engine.allocators.is_busy)
    monkeypatch.delattr(aiogpu.Captured, "_submit")
    for x in (rows(6, width=7)[::2, ::-1], rows(4).T, on_device):
        args, kwargs = arguments(x, by=3)
        found = (await captured(*args, **kwargs, priority="low"))["y"]
        assert found.tolist() == (3 * x**2).tolist()


@pytest.mark.parametrize("dtype", ["i4", "u4", "S4", [("field", "f4")]], ids=str)
async def test_another_dtype_of_the_same_size_is_refused(gpu, dtype):
    captured = await used_once(gpu, affine, rows())
    with pytest.raises(ArgumentError, match="argument 1"):
        await captured(rows().view(dtype))


async def test_the_same_axes_shared_out_differently_are_refused(gpu):
    def ones(*shape):
        return np.ones(shape, "f4")

    captured = await used_once(gpu, lambda x, y: x + y, ones(2, 1), ones(2))
    for arguments in [(ones(2), ones(1, 2)), (ones(2, 1, 1, 2),), (ones(2, 1), ones(2), ones())]:
        with pytest.raises(ArgumentError):
            await captured(*arguments)


async def test_a_result_may_be_empty_or_absent(gpu):
    for fn, shapes in [(lambda x: (x[:, :0], x + 1), [(1, 0), (1, 4)]), (lambda x: (), [])]:
        captured = await used_once(gpu, fn, rows())
        assert [each.shape for each in await captured(rows())] == shapes


async def test_a_call_reads_what_an_earlier_download_wrote(gpu, latch):
    captured = await used_once(gpu, affine, x := rows())
    source = await gpu.upload(rows(1, 9))
    gpu.download(source, out=x, after=await closed_gate(gpu, latch))
    call = captured(x)
    latch.release()
    assert_array_equal(await call, affine(rows(1, 9)))


async def test_a_pending_call_keeps_its_argument_and_its_function(gpu, latch):
    captured = await used_once(gpu, affine, x := rows())
    gpu.download(await gpu.upload(rows(1, 9)), out=x, after=await closed_gate(gpu, latch))
    call, kept = captured(view := x[:]), [weakref.ref(captured), weakref.ref(view)]
    del captured, view
    gc.collect()
    assert [each() is None for each in kept] == [False, False]
    latch.release()
    assert_array_equal(await call, affine(rows(1, 9)))
    await until(lambda: gc.collect() >= 0 and all(each() is None for each in kept))


@pytest.mark.slow
async def test_a_shape_in_steady_use_keeps_its_graphs(gpu):
    captured, steady = await gpu.capture(affine, rows()), rows(width=3)
    await call_until_replayed(captured, steady)
    for width in range(5, 25):
        await call_until_replayed(captured, rows(width=width))
        captured.stats(reset=True)
        await captured(steady)
        assert captured.stats().eager_batches == 0


async def test_a_function_that_its_results_lead_back_to_is_collected(gpu):
    class Key:
        pass

    keys = [Key()]
    keys[0].captured = await used_once(gpu, lambda x: dict.fromkeys(keys, -x), rows())
    key = weakref.ref(keys.pop())
    await until(lambda: gc.collect() >= 0 and key() is None)


async def test_another_thread_is_refused(gpu):
    captured = await used_once(gpu, affine, rows())
    with pytest.raises(aiogpu.AiogpuError, match="loop"):
        await anyio.to_thread.run_sync(captured, rows())


async def test_an_error_in_a_results_container_fails_that_call_alone(gpu):
    class Fragile(list):
        broken = False

        def __init__(self, items):
            if self.broken:
                raise KeyError("broken")
            super().__init__(items)

    captured = await used_once(gpu, lambda x: Fragile([affine(x)]), rows())
    Fragile.broken = True
    with pytest.raises(KeyError, match="broken"):
        await captured(rows())
    Fragile.broken = False
    assert_array_equal((await captured(rows()))[0], affine(rows()))
