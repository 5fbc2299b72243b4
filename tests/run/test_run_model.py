"""Random stateful functions, launches and cancels from many tasks, against a serial model."""

import random
import time
import types

import anyio
import numpy as np
import pytest
from support.arrays import library_of
from support.busy import pause
from support.tasks import in_tasks

from aiogpu import Arg, Module

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

N, PRIME, SHARED, CLIENTS, STEPS = 256, 1009, 3, 8, 15
MIX = Module(f"""
extern "C" __global__ void mix(const long long* x, long long* y, int salt) {{
    y[threadIdx.x] = (y[threadIdx.x] * 31 + x[threadIdx.x] + salt) % {PRIME};
}}""")["mix"]


def mixed(x, y, salt):
    """No two of these commute, so any wrong order shows."""
    return (y * 31 + x + salt) % PRIME


class Program:
    """Keeps a log of what it submits. Each client's state is an array that aiogpu cannot see."""

    def __init__(self, gpu, xp, seed):
        self.gpu, self.xp, self.seed, self.log = gpu, xp, seed, []
        self.own = library_of(gpu)

    def view(self, array):
        return array if self.xp is self.own else self.xp.from_dlpack(array)

    def lag(self, salt):
        if self.gpu.device != "cpu":
            pause(salt % 3 * 2)

    def absorb(self, state, x, salt):
        """Replaces the state, by way of an FFT and its plan."""
        self.lag(salt)
        spectrum = self.xp.fft.fft(self.xp.asarray(state.x, dtype=self.xp.float64))
        state.x = self.xp.asarray(self.xp.fft.ifft(spectrum).real.round(), dtype=self.xp.int64)
        state.x = mixed(self.view(x), state.x, salt)

    def emit(self, state, y, salt):
        self.lag(salt)
        self.view(y)[...] = mixed(state.x, self.view(y), salt)

    def stall(self, state, y, salt):
        """Blocks on the host, so that other calls go to other threads."""
        self.emit(state, y, salt)
        state.x.tolist()
        time.sleep(salt % 5 / 1000)

    async def moved(self, x, origin):
        """The same values, in memory that belongs to another stream."""
        if origin == "upload":
            return self.view(await self.gpu.upload(np.array(x.tolist())))
        return x + 0 if origin == "default stream" else await self.gpu.run(lambda x: x + 0, x)

    async def client(self, index):
        gpu, choose = self.gpu, random.Random(f"{self.seed} {index}")
        name = f"state {index}"
        state = types.SimpleNamespace(x=self.view(await gpu.upload(np.arange(N) + index)))
        for _ in range(STEPS):
            (one, other), salt = choose.sample(range(SHARED), 2), choose.randrange(PRIME)
            x, y = self.shared[one], self.shared[other]
            action = choose.choice(["launch", "absorb", "absorb", "emit", "stall", "move"])
            if action == "move":
                origin = choose.choice(["upload", "default stream", "run"])
                state.x = await self.moved(state.x, origin)
                continue
            if action == "launch":
                future, source, target = gpu.launch(MIX, (x, y, salt), grid=1, block=N), one, other
            elif action == "absorb":
                future = gpu.run(self.absorb, state, Arg(x, access="read"), salt)
                source, target = one, name
            else:
                future, source, target = gpu.run(getattr(self, action), state, y, salt), name, other
            self.log.append((future, source, target, salt))
            if choose.random() < 0.25:
                await anyio.sleep(choose.choice([0, 0.0002, 0.002]))
                future.cancel()
            if action != "launch":
                await future.settled()
        return name, state.x

    async def run(self):
        self.shared = [await self.gpu.upload(np.arange(N) * i) for i in range(SHARED)]
        states = await in_tasks(self.client, CLIENTS)
        await self.gpu.drain()
        return {name: x.tolist() for name, x in [*enumerate(self.shared), *states]}

    def run_serially(self):
        values = {i: np.arange(N) * i for i in range(SHARED)}
        values |= {f"state {i}": np.arange(N) + i for i in range(CLIENTS)}
        for future, source, target, salt in self.log:
            if future.state == "finished":
                values[target] = mixed(values[source], values[target], salt)
        return {name: x.tolist() for name, x in values.items()}


async def check(gpu, xp, seed):
    program = Program(gpu, xp, seed)
    found = await program.run()
    for future, *_ in program.log:
        assert future.cancelled() or future.exception() is None
    assert {future.state for future, *_ in program.log} == {"finished", "dropped"}
    wanted = program.run_serially()
    assert [name for name in wanted if found[name] != wanted[name]] == []


@pytest.mark.parametrize("seed", range(4))
async def test_the_devices_own_library_agrees_with_the_model(gpu, busy, seed):
    await check(gpu, library_of(gpu), seed)


@pytest.mark.parametrize("seed", range(4))
async def test_pytorch_agrees_with_the_model(gpu, busy, torch, seed):
    await check(gpu, torch, seed)
