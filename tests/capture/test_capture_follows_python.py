"""After a change to what the function depends on, a call gives what a plain call would.

On the CPU device a replay calls the function, so these also check that graphs were made again.
"""

import gc
import logging
import threading
import types
import weakref

import numpy as np
import pytest
from support.capturing import (
    UnseenEvent,
    call_until_replayed,
    closed_gate,
    open_gate,
    replays,
    rows,
)
from support.holding import stays_queued
from support.polling import DEADLINE, until

import aiogpu
from aiogpu._capture.guard import settling

pytestmark = pytest.mark.anyio
ONES = np.ones((1, 4), "f4")


def chain(torch, gpu, layers=3):
    """Multiplies by its gain in each layer, so that a mix of two gains shows."""
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(layers)))
    model.to(gpu.device).requires_grad_(False).load_state_dict(gains(torch, model, 1))
    return model


def gains(torch, model, gain):
    return {name: gain * torch.eye(4).to(each) for name, each in model.state_dict().items()}


async def test_a_setting_reaches_the_next_call_and_is_recorded_again(gpu):
    settings = types.SimpleNamespace(scale=2.0, requests=0)
    scaled = await gpu.capture(lambda x: x * settings.scale, rows(), max_batch=2)
    for _ in range(3):
        settings.requests += 1
        assert await replays(scaled, ONES)
    settings.scale = 3.0
    assert (await scaled(ONES) == 3).all()
    assert scaled.stats().eager_batches > 0
    assert (scaled.stats().changes, scaled.stats().last_change) == (1, "settings.scale")
    assert (await call_until_replayed(scaled, ONES) == 3).all()


async def test_a_replaced_index_may_change_the_shape_of_the_result(gpu):
    store = {"index": await gpu.upload(rows(2))}
    search = await gpu.capture(lambda x: (x[:, None] * store["index"]).sum(2), rows(), max_batch=2)
    store["index"] = await gpu.upload(rows(5))
    assert (await search(ONES)).tolist() == [rows(5).sum(1).tolist()]
    assert (await call_until_replayed(search, ONES)).shape == (1, 5)


@pytest.mark.parametrize(
    "change",
    [
        "m.load_state_dict(new, assign=True)",
        "m[0].weight.data = new['0.weight']",
        "m.half().load_state_dict(new)",
        "m.cpu().double().float().to(device).load_state_dict(new)",
        "m[0].register_forward_hook(lambda module, args, y: 2 * y)",
    ],
)
async def test_new_weights_are_followed(gpu, torch, change):
    model = chain(torch, gpu, 1)
    predict = await gpu.capture(lambda x: model(x.to(model[0].weight.dtype)), torch.tensor(rows()))
    assert await replays(predict, ONES)
    exec(change, {"m": model, "new": gains(torch, model, 2), "device": gpu.device})
    assert (await predict(ONES) == 2).all()
    assert predict.stats().changes == 1
    assert (await call_until_replayed(predict, ONES) == 2).all()


async def test_a_model_in_training_mode_is_called_until_it_is_back(gpu, torch):
    model = torch.nn.Dropout(0.5).eval()
    predict = await gpu.capture(model, torch.rand(1, 256))
    ones = np.ones((1, 256), "f4")
    model.train()
    await until(lambda: predict(ones).cancel() and predict.stats().eager_reason)
    assert "random" in predict.stats().eager_reason
    assert set((await predict(ones)).flat) == {0, 2}
    model.eval()
    assert (await call_until_replayed(predict, ones) == 1).all()
    assert predict.stats().eager_reason is None


async def test_state_that_never_settles_is_named_once(gpu, caplog, monkeypatch):
    monkeypatch.setattr(settling, "_STILL_SECONDS", 1000)
    settings = types.SimpleNamespace(scale=0.0)
    scaled = await gpu.capture(lambda x: x * settings.scale, rows())
    for settings.scale in map(float, range(1, 20)):
        assert (await scaled(ONES) == settings.scale).all()
    assert scaled.stats().graphs == 0
    assert scaled.stats().eager_reason == "settings.scale keeps changing"
    warnings = [each.message for each in caplog.records if each.levelno >= logging.WARNING]
    assert len(warnings) == 1
    assert "settings.scale keeps changing" in warnings[0]


async def test_a_counter_is_accepted_and_a_growing_cache_is_refused(gpu):
    state = types.SimpleNamespace(calls=0, keys=await gpu.upload(rows()))

    def counts(x):
        state.calls += 1
        return x + 1

    def grows(x):
        state.keys = np.concatenate([state.keys, x])
        return x + 1

    counting = await gpu.capture(counts, rows())
    assert await replays(counting, ONES)
    assert await replays(counting, ONES)
    with pytest.raises(aiogpu.CaptureError, match=r"new array in state\.keys"):
        await gpu.capture(grows, rows(), check=False)


async def test_a_call_that_was_pending_during_a_load_is_repeated_with_its_own_values(
    gpu, torch, latch
):
    model, buffer = chain(torch, gpu), rows(2)
    predict = await gpu.capture(model, torch.tensor(rows()), max_batch=4)
    gate = await closed_gate(gpu, latch)
    with aiogpu.tag("tenant"):
        pending = predict(buffer[:, ::-1], after=gate)
    buffer[...] = 0
    model.load_state_dict(gains(torch, model, 2))
    await open_gate(gpu, latch)
    assert (await pending).tolist() == (8 * rows(2)[:, ::-1]).tolist()
    assert pending.state == "finished"
    assert (predict.stats().repeats, predict.stats().changes) == (1, 0)


async def test_a_call_that_cannot_be_repeated_raises(gpu, torch, latch):
    model, total = chain(torch, gpu), await gpu.zeros((1, 4))
    sums, example = torch.from_dlpack(total), torch.tensor(rows())
    predict = await gpu.capture(model, example)
    accumulate = await gpu.capture(lambda x: sums.add_(model(x)), example, writes=[total])
    on_device, gate = await gpu.upload(ONES), await closed_gate(gpu, latch)
    pending = predict(on_device, after=gate), accumulate(ONES, after=gate)
    intact = predict(await gpu.upload(ONES), after=gate)
    gpu.fill(on_device, 1)
    model.load_state_dict(gains(torch, model, 2))
    await open_gate(gpu, latch)
    assert (await intact == 8).all()
    for future, reason in zip(pending, ["overwritten its arguments", "writes state"], strict=True):
        with pytest.raises(aiogpu.AiogpuError, match=rf"\.weight changed while.*{reason}"):
            await future
    assert (await predict(on_device) == 8).all()
    assert (await accumulate(ONES) == 16).all()


async def test_a_plain_call_that_overlaps_a_change_is_repeated(gpu):
    settings = types.SimpleNamespace(scale=1.0)
    halfway, go_on = threading.Event(), threading.Event()

    def twice(x):
        x = x * settings.scale
        if x.shape[1] == 7:
            halfway.set()
            go_on.wait(60)
        return x * settings.scale

    scaled = await gpu.capture(twice, rows())
    pending = scaled(np.ones((1, 7), "f4"))
    await until(halfway.is_set)
    settings.scale = 2.0
    go_on.set()
    assert (await pending == 4).all()


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("how", ["method", "lambda", "argument"])
async def test_a_run_that_names_the_model_takes_its_turn(gpu, torch, latch, how, assign):
    model = chain(torch, gpu)
    predict = await gpu.capture(model, torch.tensor(rows()))
    new, on_device = gains(torch, model, 2), await gpu.upload(ONES)
    load = {
        "method": (model.load_state_dict, new, True, assign),
        "lambda": (lambda: model.load_state_dict(new, assign=assign),),
        "argument": (torch.nn.Module.load_state_dict, model, new, True, assign),
    }[how]
    before = predict(on_device, after=await closed_gate(gpu, latch))
    loading, after = gpu.run(*load), predict(on_device)
    assert await stays_queued(gpu, loading, after)
    latch.release()
    assert (await before == 1).all()
    assert (await after == 8).all()
    assert predict.stats().eager_batches == assign


async def test_a_run_that_fails_fails_no_call(gpu, torch):
    model = chain(torch, gpu)
    predict = await gpu.capture(model, torch.tensor(rows()))
    loading, after = gpu.run(model.load_state_dict, {}), predict(ONES)
    assert (await after == 1).all()
    with pytest.raises(RuntimeError, match="Missing key"):
        await loading


async def test_an_object_that_keeps_the_capture_of_its_own_method_is_collected(gpu):
    class Model:
        def forward(self, x):
            return x + self.weights

    model = Model()
    model.weights = await gpu.zeros(4)
    model.predict = await gpu.capture(model.forward, rows())
    await model.predict(ONES)
    alive = weakref.ref(model)
    del model
    await until(lambda: gc.collect() >= 0 and alive() is None)


async def test_a_load_into_weights_that_were_just_rebound_mixes_no_answer(gpu, torch, monkeypatch):
    def halting(x):
        x = model[0](x)
        began.set()
        assert finish.wait(DEADLINE)
        return model[1](x)

    began, finish = UnseenEvent(), UnseenEvent()
    finish.set()
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(2)))
    model.to(gpu.device).requires_grad_(False)

    def weights(gain):
        return {name: gain * torch.eye(4, device=gpu.device) for name in model.state_dict()}

    predict = await gpu.capture(halting, torch.tensor(rows()))
    monkeypatch.setattr(predict._cache, "record_again", lambda: None)  # the request comes first
    model.load_state_dict(weights(1), assign=True)
    began.clear()
    finish.clear()
    answer = predict(ONES)
    await until(began.is_set)
    model.load_state_dict(weights(3))
    finish.set()
    assert (await answer == 9).all()
