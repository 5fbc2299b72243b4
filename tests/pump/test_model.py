"""Random programs give the result of running, in submission order, just the work that ran."""

import asyncio

import numpy as np
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from support.holding import opened
from support.kernels import ONE_THREAD, cold_module, mix

import aiogpu

SIZE, WIDEST = 16, 6

offsets = st.integers(0, SIZE - WIDEST)
operations = st.fixed_dictionaries(
    {
        "kind": st.sampled_from(["mix"] * 4 + ["cold mix", "upload", "download", "copy", "fill"]),
        "source": offsets,
        "target": offsets,
        "count": st.integers(1, WIDEST),
        "priority": st.sampled_from(["normal", "normal", "high", "low"]),
        "after": st.none() | st.integers(1, 4),
        "then": st.sampled_from(["go on", "go on", "cancel", "cancel", "yield", "hold", "release"]),
        "back": st.integers(1, 6),
    }
)


def spans(step):
    source, target, count = step["source"], step["target"], step["count"]
    if step["kind"] == "copy":  # a copy's two sides may not overlap
        source, target = source % 3, SIZE - WIDEST - target % 3
        source, target = (source, target) if step["back"] % 2 else (target, source)
    return slice(source, source + count), slice(target, target + count)


def submit(gpu, memory, cold, step, salt, after):
    source, target = (memory[each] for each in spans(step))
    options = {"priority": step["priority"], "after": after}
    match step["kind"]:
        case "upload":
            return gpu.upload(np.full(step["count"], salt, np.uint32), target, **options)
        case "download":
            return gpu.download(source, **options)
        case "copy":
            return gpu.copy(source, target, **options)
        case "fill":
            return gpu.fill(target, salt, **options)
    kernel = mix if step["kind"] == "mix" else cold
    return gpu.launch(kernel, (source, target, step["count"], salt), **ONE_THREAD, **options)


def apply(model, step, salt, future):
    source, target = spans(step)
    match step["kind"]:
        case "upload" | "fill":
            model[target] = [salt] * step["count"]
        case "download":
            assert future.cancelled() or future.result().tolist() == model[source]
        case "copy":
            model[target] = model[source]
        case _:
            for i, j in zip(range(SIZE)[source], range(SIZE)[target], strict=True):
                model[j] = (model[j] * 31 + model[i] + salt) % 2**32


async def check(device, streams, steps):
    model, futures, needs = list(range(SIZE)), [], []
    cold = cold_module()["mix"]
    async with opened(device, max_streams=streams) as (gpu, latch):
        memory = await gpu.upload(np.array(model, np.uint32))
        for salt, step in enumerate(steps):
            needs.append(futures[-step["after"] :][:1] if step["after"] else [])
            futures.append(submit(gpu, memory, cold, step, salt, needs[-1]))
            match step["then"]:
                case "cancel":
                    futures[-step["back"] :][0].cancel()
                case "yield":
                    await asyncio.wait(futures[-1:], timeout=0.001)
                case "hold":
                    latch.hold(writes=[memory[spans(step)[0]]])
                case "release":
                    latch.release()
        latch.release()
        await gpu.drain()

        downloads = [
            f for f, step in zip(futures, steps, strict=True) if step["kind"] == "download"
        ]
        for salt, (step, future, need) in enumerate(zip(steps, futures, needs, strict=True)):
            need_is_met = all(each.state == "finished" for each in need)
            if future.state == "finished":
                assert need_is_met
                apply(model, step, salt, future)
            elif not future.cancelled():
                assert future.state == "failed"
                # A download that is cancelled on its way finishes without writing its result.
                assert not need_is_met or (need[0] in downloads and need[0].cancelled())
                assert isinstance(future.exception(), aiogpu.DependencyError)
        assert (await gpu.download(memory)).tolist() == model


def test_random_programs_match_the_model(device):
    @seed(1)
    @settings(
        max_examples=100 if device == "cpu" else 40,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.sampled_from([1, 2, 8]), st.lists(operations, min_size=15, max_size=40))
    def run(streams, steps):
        asyncio.run(check(device, streams, steps))

    run()
