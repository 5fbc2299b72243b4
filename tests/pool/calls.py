"""What the tests send to workers, and the files through which both sides keep in step."""

import asyncio
import contextlib
import os
import subprocess
import time
from pathlib import Path

import numpy as np
from support.polling import DEADLINE, until

import aiogpu
from aiogpu.testing import Latch

SOURCE = """
__device__ int launches;
extern "C" __global__ void scale(float* x, float factor, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] *= factor;
}
extern "C" __global__ void count(int* out) { *out = ++launches; }
extern "C" __global__ void trap() { __trap(); }
extern "C" __global__ void write_to(long long address) { *(volatile int*)address = 1; }
"""
module = aiogpu.Module(SOURCE)


def is_idle(pool):
    return all(each.ready and not each.calls for each in pool.workers())


def alive(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


class Gate:
    """A latch between processes."""

    def __init__(self, directory, name="gate"):
        self.directory = directory / name
        self.directory.mkdir()

    def note(self, event):
        with (self.directory / event).open("a") as file:
            print(os.getpid(), file=file)

    def pids(self, event="entered"):
        path = self.directory / event
        return [int(pid) for pid in path.read_text().split()] if path.exists() else []

    async def reached(self, event="entered", count=1):
        await until(lambda: len(self.pids(event)) >= count)
        return self.pids(event)

    def open(self):
        self.note("open")

    async def hold(self):
        self.note("entered")
        try:
            await self.reached("open")
        except asyncio.CancelledError:
            self.note("cancelled")
            raise


async def warm_up(gpu):
    await gpu.load(module)
    latch = await Latch(gpu).__aenter__()  # never released, so a hold lasts until its deadline
    return {"made in": os.getpid(), "calls": 0, "factor": 3.0, "latch": latch}


async def start_children(gpu):
    """A fork, and a grandchild that ignores SIGTERM. Both outlast the tests' patience."""
    if not (fork := os.fork()):
        time.sleep(2 * DEADLINE)
        os._exit(0)
    script = f"trap '' TERM; sleep {2 * DEADLINE} >/dev/null & echo $!"
    return [fork, int(subprocess.check_output(script, shell=True))]


async def tripled(gpu, state, x):
    await gpu.launch(module["scale"], (x, state["factor"], x.size), size=x.size)
    return x


async def visit(gpu, state):
    state["calls"] += 1
    return os.getpid(), state["made in"], state["calls"]


async def held(gpu, state, gate, value=1.0):
    await gate.hold()
    return float((await tripled(gpu, state, np.full(1, value, "f4")))[0])


async def trap(gpu, state, gate):
    gate.note("trapped")
    await gpu.launch(module["trap"], grid=1, block=1)


async def endless(gpu, state, gate):
    """A kernel that takes no cancel token."""
    future = state["latch"].hold()
    await state["latch"].entered()
    gate.note("spinning")
    await future


async def throw(gpu, state, kind, *args):
    raise kind(*args)


class QuotaError(Exception):
    """Plain pickling cannot rebuild this."""

    def __init__(self, user, limit):
        super().__init__(f"{user} is over {limit}")
        self.limit = limit
