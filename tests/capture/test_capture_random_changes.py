"""Changes a model at random, between calls and during them, and compares with plain calls."""

import queue
import random
import threading
import time

import anyio
import numpy as np
import pytest
from support.capturing import call_until_replayed, rows
from support.polling import until

from aiogpu._capture.guard import settling
from aiogpu._capture.memory.learning import Learner
from aiogpu._fair_lock import FairLock

pytestmark = pytest.mark.anyio


def new_model(torch, device):
    """All its values are small integers, so that every precision gives the same answers."""

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(4, device=device), requires_grad=False)
            self.shift, self.adapter = 0, "a"
            self.adapters = {"a": torch.zeros(4, device=device), "b": torch.ones(4, device=device)}

        def forward(self, x):
            x = (x.to(self.weight.dtype) * self.weight).float() + self.adapters[self.adapter]
            return (-x if self.training else x) + self.shift

    return torch.nn.Sequential(Layer(), Layer(), Layer()).eval()


def random_change(torch, model, device, rng):
    """Each touches every layer, so that a call which saw a part of it matches no state."""
    value = rng.randint(1, 3)
    weights = {name: torch.full_like(each, value) for name, each in model.state_dict().items()}

    def for_layers(change):
        return lambda: [change(each) for each in model]

    return rng.choice(
        [
            *[lambda: model.load_state_dict(weights)] * 3,
            lambda: model.load_state_dict(weights, assign=True),
            lambda: model.train(not model.training),
            lambda: model.to(torch.float16 if value == 1 else torch.float32),
            lambda: model.cpu().to(device),
            for_layers(lambda each: setattr(each, "shift", value)),
            for_layers(lambda each: setattr(each, "adapter", "ab"[value % 2])),
            for_layers(lambda each: setattr(each.weight, "data", each.weight * 0 + value)),
            for_layers(lambda each: each.adapters.update(b=each.adapters["b"] * 0 + value)),
        ]
    )


async def serve_and_change(gpu, torch, rng, rounds):
    model, inputs = new_model(torch, gpu.device), [rows(1), rows(2, 4), rows(1, 12)]
    answers = []

    def note_state():
        given = (torch.tensor(each, device=gpu.device) for each in inputs)
        answers.append([model(each).tolist() for each in given])

    async def client(which):
        for _ in range(3):
            first = len(answers) - 1
            answer = (await predict(inputs[which])).tolist()
            await is_noted.wait()
            assert answer in [each[which] for each in answers[first:]]

    note_state()
    (is_noted := anyio.Event()).set()
    async with await gpu.capture(model, torch.tensor(rows()), max_batch=2) as predict:
        for _ in range(rounds):
            async with anyio.create_task_group() as group:
                for which in range(len(inputs)):
                    group.start_soon(client, which)
                for _ in range(rng.randint(0, 3)):
                    await anyio.sleep(rng.choice([0, 0.0005]))
                    change = random_change(torch, model, gpu.device, rng)
                    if rng.random() < 0.3:
                        is_noted = anyio.Event()
                        await gpu.run(change)
                    else:
                        change()
                    note_state()
                    is_noted.set()
            assert (await call_until_replayed(predict, inputs[0])).tolist() == answers[-1][0]
        return predict.stats()


async def check(gpu, torch, monkeypatch, seeds, rounds):
    monkeypatch.setattr(settling, "_MOST_CHANGES", np.inf)
    stats = [await serve_and_change(gpu, torch, random.Random(seed), rounds) for seed in seeds]
    assert sum(each.changes for each in stats) >= len(stats) / 2
    assert sum(each.repeats for each in stats) > 0


async def test_every_answer_is_that_of_one_state(gpu, torch, monkeypatch):
    await check(gpu, torch, monkeypatch, range(12), rounds=3)


async def test_a_call_that_ran_halfway_through_a_change_is_repeated(gpu, torch):
    model, has_run = new_model(torch, gpu.device), queue.SimpleQueue()

    def function(x):
        result = model(x)
        has_run.put(None)
        return result

    predict = await gpu.capture(function, torch.tensor(rows()), max_batch=2, eager=True)
    with predict._function.in_turn():  # so that the call begins just after the first layer's change
        answer = predict(rows(1, 5))
        await anyio.sleep(0.05)
        model[0].shift = 1
        while not has_run.empty():
            has_run.get()
    has_run.get(timeout=10)
    time.sleep(0.05)
    model[1].shift = model[2].shift = 1
    assert (await answer).tolist() == rows(1, 8).tolist()


async def test_a_model_is_not_moved_in_the_middle_of_a_call(gpu, torch):
    model, dtypes = new_model(torch, gpu.device), queue.SimpleQueue()

    def function(x):
        dtypes.put(model[0].weight.dtype)
        time.sleep(0.02)
        dtypes.put(model[0].weight.dtype)
        return model(x)

    predict = await gpu.capture(function, torch.tensor(rows()), eager=True)
    while not dtypes.empty():
        dtypes.get()
    answer = predict(rows(1, 5))
    await until(lambda: not dtypes.empty())
    model.half()
    assert (dtypes.get(), dtypes.get()) == (torch.float32, torch.float32)
    assert (await answer).tolist() == rows(1, 5).tolist()


def test_a_thread_that_asks_again_at_once_does_not_keep_its_turn():
    lock, turns, has_begun = FairLock(), [], threading.Event()

    def serve():
        for _ in range(20):
            with lock.held(), lock.held():
                has_begun.set()
                turns.append("call")
                time.sleep(0.005)

    (server := threading.Thread(target=serve)).start()
    has_begun.wait()
    for _ in range(3):
        with lock.held():
            turns.append("recording")
    server.join()
    assert "recording" not in turns[15:]


async def test_learning_leaves_no_trace_in_state_that_came_later(gpu):
    peaks = [None]

    def function(x):
        if peaks[0] is not None:
            peaks[0][...] = np.maximum(peaks[0], x.max())
        return x * 2

    captured = await gpu.capture(function, rows(1, 100))
    peaks[0] = await gpu.zeros(1)
    await call_until_replayed(captured, rows(1, 1))
    assert (await gpu.download(peaks[0])).tolist() == [rows(1, 1).max()]


async def test_a_later_write_through_out_is_the_functions_own(gpu, torch):
    counts = [None]

    def function(x):
        if counts[0] is not None:
            torch.add(counts[0], 1, out=counts[0])
        return x * 2

    captured = await gpu.capture(function, torch.tensor(rows()))
    counts[0] = torch.zeros(1, device=gpu.device)
    for _ in range(5):
        await captured(rows())
        await gpu.drain()
    assert counts[0].item() == 5


@pytest.mark.parametrize("then_fails", [False, True])
@pytest.mark.parametrize("loads_in", [{1}, {2}, {3}, {4}, {4, 5}])
async def test_learning_new_weights_undoes_no_load(gpu, torch, monkeypatch, loads_in, then_fails):
    model, loaded, seen = new_model(torch, gpu.device), [1], []
    predict = await gpu.capture(model, torch.tensor(rows()), max_batch=2)

    def load():
        loaded[0] += 1
        model.load_state_dict({k: v * 0 + loaded[0] for k, v in model.state_dict().items()})
        model[2].weight.tolist()

    def call(learner, arguments, original=Learner._call):
        original(learner, arguments)
        seen.append(model[0].weight[0].item() == loaded[0])
        if len(seen) in loads_in:
            (user := threading.Thread(target=load)).start()
            user.join()
            if then_fails:
                raise MemoryError

    monkeypatch.setattr(Learner, "_call", call)
    model.load_state_dict({k: v.clone() for k, v in model.state_dict().items()}, assign=True)
    await predict(rows())
    await until(lambda: predict._cache._job is None)
    assert len(seen) >= min(loads_in)
    assert all(seen)
    assert (await predict(rows())).tolist() == (rows() * loaded[0] ** 3).tolist()


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("device", ["cuda"])
async def test_past_a_thousand_captures_on_a_busy_gpu(gpu, torch, busy, monkeypatch):
    await check(gpu, torch, monkeypatch, range(1001), rounds=1)
