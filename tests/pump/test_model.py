"""Random programs give the result of running, in submission order, just the work that ran.

Work fails if it would read what failed work left, and no other work does.
"""

import asyncio
import collections
import contextlib
import random
from dataclasses import dataclass

import numpy as np
import pytest
from support.holding import opened
from support.kernels import ONE_THREAD, cold_module, mix
from support.polling import DEADLINE

import aiogpu
from aiogpu._pump import Cause
from aiogpu.testing import Latch

SIZE, LATCHES, GARBAGE = 64, 3, 666
# More pieces than the scheduler orders exactly under one wide access.
CROWD = 24

KINDS = ["mix"] * 4 + ["cold mix", "upload", "download", "copy", "fill", "run", "fail"]
THEN = ["go on", "go on", "cancel", "cancel", "yield", "hold", "hold", "release", "lease"]
CHOICES = {
    "kind": KINDS,
    "source": range(SIZE),
    "target": range(SIZE),
    "count": [1, 3, 8, 8, SIZE // 2, SIZE],
    "repeats": [1] * 9 + [CROWD],
    "priority": ["normal", "normal", "high", "low"],
    "tag": [None, "a", "b"],
    "leased": [False, True],
    "after": [None] * 6 + [1, 2, 3, 4],
    "then": THEN,
    "back": range(1, 7),
}


@dataclass
class Operation:
    kind: str
    source: range
    target: range
    salt: int
    needs: list
    unheard: set  # salts of the work that had not been reported yet
    called: bool = False
    future: object = None

    @property
    def reads(self):
        if self.kind in ("upload", "fill"):
            return set()
        return {*self.source} if self.kind in ("download", "copy") else {*self.source, *self.target}

    @property
    def writes(self):
        return () if self.kind == "download" else self.target

    def function(self, _source, target):
        self.called = True
        target.fill(self.salt if self.kind == "run" else GARBAGE)
        if self.kind == "fail":
            raise KeyError(self.salt)

    def submit(self, on, memory, cold, **options):
        source, target = (memory[each.start : each.stop] for each in (self.source, self.target))
        options["after"] = self.needs
        match self.kind:
            case "upload":
                return on.upload(np.full(len(self.target), self.salt, np.uint32), target, **options)
            case "download":
                return on.download(source, **options)
            case "copy":
                return on.copy(source, target, **options)
            case "fill":
                return on.fill(target, self.salt, **options)
            case "run" | "fail":
                return on.run(self.function, aiogpu.Arg(source, access="read"), target)
        args = (source, target, len(self.target), self.salt)
        return on.launch(mix if self.kind == "mix" else cold, args, **ONE_THREAD, **options)

    def apply(self, model):
        match self.kind:
            case "download":
                expected = [model[i] for i in self.source]
                assert self.future.cancelled() or self.future.result().tolist() == expected
            case "copy":
                for i, j in zip(self.source, self.target, strict=True):
                    model[j] = model[i]
            case "mix" | "cold mix":
                for i, j in zip(self.source, self.target, strict=True):
                    model[j] = (model[j] * 31 + model[i] + self.salt) % 2**32
            case "upload" | "fill" | "run" | "fail":
                for j in self.target:
                    model[j] = GARBAGE if self.kind == "fail" else self.salt


def spans(step, repeat):
    count = step["count"] if step["repeats"] == 1 else 1
    room = SIZE
    if step["kind"] == "copy":  # its two sides may not overlap
        room, count = SIZE // 2, min(count, SIZE // 2)
    starts = [(step[side] + repeat) % (room - count + 1) for side in ("source", "target")]
    starts[step["back"] % 2] += SIZE - room
    return (range(start, start + count) for start in starts)


class Leases:
    """Keeps one lease at a time, and never waits for one."""

    def __init__(self, gpu, keep):
        self.stream, self._gpu, self._keep = None, gpu, keep
        self._leave, self._tasks = asyncio.Event(), []

    def renew(self, priority):
        self._leave.set()
        self.stream, self._leave = None, asyncio.Event()
        self._tasks.append(asyncio.create_task(self._lease(priority, self._leave)))

    async def _lease(self, priority, leave):
        async with self._gpu.stream(priority=priority) as stream:
            if self._keep and not leave.is_set():
                self.stream = stream
                await leave.wait()

    async def close(self):
        self._leave.set()
        await asyncio.gather(*self._tasks)


async def play(gpu, latches, leases, memory, program):
    cold, operations = cold_module()["mix"], []

    def add(kind, source, target, needs):
        unheard = {each.salt for each in operations if not each.future._ticket.reaped}
        operations.append(Operation(kind, source, target, len(operations), needs, unheard))
        return operations[-1]

    for step in program:
        for repeat in range(step["repeats"]):
            takes_after = step["after"] and step["kind"] not in ("run", "fail")
            needs = (
                [each.future for each in operations[-step["after"] :][:1]] if takes_after else []
            )
            new = add(step["kind"], *spans(step, repeat), needs)
            stream = leases.stream if step["leased"] else None
            with aiogpu.tag(step["tag"]):
                priority = "normal" if stream else step["priority"]
                new.future = new.submit(stream or gpu, memory, cold, priority=priority)
        match step["then"]:
            case "cancel":
                operations[-step["back"] :][0].future.cancel()
            case "yield":
                await asyncio.wait([new.future], timeout=0.001)
            case "hold":
                held = add("hold", new.source, new.source, [])
                held.future = latches[0].hold(writes=[memory[new.source.start : new.source.stop]])
            case "release":
                latches[0].release()
                latches.rotate()
            case "lease":
                leases.renew(step["priority"])
                await asyncio.sleep(0.001)
    return operations


def judge(operations, seen):
    """Returns what the memory should hold."""
    model = list(range(SIZE))
    # By cell, the failures that must fail a reader that has not heard of them, and those that may:
    # earlier ones, and a launch that failed before its kernel said which arrays it only reads.
    must, may = ([set() for _ in range(SIZE)] for _ in range(2))
    for each in operations:
        future, cause = each.future, each.future._ticket.cause
        needs_are_met = all(need.state == "finished" for need in each.needs)
        if future.state == "finished" or each.called:
            assert needs_are_met
            assert not any(must[i] & each.unheard for i in each.reads)
            each.apply(model)
        if future.state == "finished":
            assert each.kind != "fail"
            for j in each.writes:
                must[j].clear(), may[j].clear()
        elif future.state == "dropped":
            assert future.cancelled()
        elif cause is Cause.CLIENT:
            assert (each.kind, each.called) == ("fail", True)
        else:
            # A download that is cancelled on its way finishes without writing its result.
            cut_short = any(need._ticket.incomplete for need in each.needs)
            spoiled = any(may[i] & each.unheard for i in each.reads)
            assert not needs_are_met or cut_short or spoiled
            assert future.cancelled() or isinstance(future.exception(), aiogpu.DependencyError)
            seen["spoiled"] += needs_are_met and not cut_short
        if future.state == "failed" and cause is not Cause.DEPENDENCY_DROPPED:
            assert future.cancelled() or future.exception()
            for j in each.writes:
                must[j] = {each.salt}
                may[j].add(each.salt)
            for i in each.source if each.kind == "cold mix" else ():
                must[i].clear(), may[i].add(each.salt)
        seen[future.state] += 1
    return model


async def check(device, streams, program, seen):
    async with (
        opened(device, max_streams=streams) as (gpu, _),
        contextlib.AsyncExitStack() as stack,
    ):
        memory = await gpu.empty(SIZE, np.uint32)
        await gpu.run(lambda x: x.fill(1), memory)  # CuPy loads its kernel, which a hold would stop
        await gpu.upload(np.arange(SIZE, dtype=np.uint32), memory)
        latches = [await stack.enter_async_context(Latch(gpu)) for _ in range(LATCHES)]
        # The holder of the only stream may not wait for other work.
        leases = Leases(gpu, keep=streams > 1)
        operations = await play(gpu, collections.deque(latches), leases, memory, program)
        seen["leased"] += leases.stream is not None
        for latch in latches:
            latch.release()
        async with asyncio.timeout(DEADLINE):
            await leases.close()
            await gpu.drain()
        expected = judge(operations, seen)
        assert (await gpu.download(memory)).tolist() == expected


@pytest.mark.slow
def test_random_programs_match_the_model(device):
    seen = collections.Counter()
    for seed in range(12 if device == "cuda" else 100):
        rng = random.Random(seed)
        program = [{key: rng.choice(each) for key, each in CHOICES.items()} for _ in range(30)]
        try:
            asyncio.run(check(device, rng.choice([1, 2, 8]), program, seen))
        except BaseException as error:
            error.add_note(f"The seed was {seed}.")
            raise
    assert all(seen[each] for each in ("finished", "dropped", "failed", "spoiled", "leased"))
