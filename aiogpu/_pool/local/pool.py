"""`Pool`: supervised worker processes on this machine."""

import asyncio
import contextlib
import os
import subprocess
from collections.abc import AsyncIterator, Mapping
from typing import Any

from aiogpu._checks import check_count
from aiogpu._devices.choice import check_name
from aiogpu._devices.cuda.discovery import auto_means_gpu
from aiogpu._errors import ArgumentError
from aiogpu._pool.base import BasePool, Setup
from aiogpu._pool.local.child import PACKER
from aiogpu._pool.local.process import LocalProcess, command
from aiogpu._pool.pickling import Pickled
from aiogpu._pool.transport import Listener, Placement, Process

_MOST_PROCESSES = 256  # more is a mistake, and would exhaust the machine


class Pool(BasePool):
    """Worker processes, each with a runtime. Use it as `async with Pool() as pool`.

    There is one worker for each GPU, unless `workers` says otherwise. `setup(gpu)`, an async
    function or context manager, gives each its warm state. Each device also has `spares`, which
    have run `setup`, and take over when a worker faults or dies.

    With `grace`, a worker is killed if a cancelled call, or its work on the device, has not ended
    after that many seconds. `start_timeout` limits a worker's start, and a call's wait when no
    worker is ready.

    Leaving the block waits for all calls. Leaving on an exception or a cancel stops them, and they
    raise `RuntimeClosed`.
    """

    def __init__(
        self,
        device: str = "auto",
        *,
        workers: int | None = None,
        setup: Setup | None = None,
        spares: int = 1,
        grace: float | None = None,
        max_pending: int = 1000,
        start_timeout: float | None = 120.0,
        runtime_options: Mapping[str, Any] | None = None,
    ) -> None:
        if workers is not None:
            workers = check_count("Pool: workers", workers, 1, _MOST_PROCESSES)
        spares = check_count("Pool: spares", spares, 0, _MOST_PROCESSES)
        transport = _LocalTransport(check_name(device, "Pool: device"), workers, spares)
        super().__init__(transport, setup, grace, max_pending, start_timeout, runtime_options)


class _LocalTransport:
    packer, blocks = PACKER, False

    def __init__(self, device: str, workers: int | None, spares: int) -> None:
        self._device, self._workers, self._spares = device, workers, spares
        self.warning: str | None = None

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[list[Placement]]:
        self._environment = dict(os.environ)  # so that every successor starts as the first did
        devices = await self._devices()
        workers = self._workers or len(devices)
        yield [
            Placement(device, len(range(index, workers, len(devices))), self._spares)
            for index, device in enumerate(devices[:workers])
        ]

    async def _devices(self) -> list[str]:
        name = self._device
        if name == "auto":
            chosen = os.environ.get("AIOGPU_DEVICE", "").strip()
            name = check_name(chosen or "auto", "AIOGPU_DEVICE")
        if name == "auto" and not auto_means_gpu():
            self.warning = (
                "No NVIDIA GPU was found, so the pool runs kernels on the CPU, which is for "
                'developing and testing. Pass device="cpu" to choose that with no warning.'
            )
            return ["cpu"]
        if name not in ("auto", "cuda"):
            return [name]
        count = 1 if self._workers == 1 else await asyncio.to_thread(_count_gpus)
        return [f"cuda:{ordinal}" for ordinal in range(count)]

    def start(self, placement: Placement, settings: Pickled, listener: Listener) -> Process:
        device, environment = placement.device, self._environment
        if device.startswith("cuda"):
            # A worker sees only its own GPU, so that `model.cuda()` in a setup means that one.
            visible = _visible_name(int(device.removeprefix("cuda:")), environment)
            device, environment = "cuda:0", environment | {"CUDA_VISIBLE_DEVICES": visible}
        return LocalProcess(placement, device, environment, settings, listener)

    def slow_start_advice(self, placement: Placement) -> str:
        return "Raise start_timeout if the setup is slow."


def _count_gpus() -> int:
    """Asks another process, since this one must not start CUDA."""
    with contextlib.suppress(subprocess.TimeoutExpired, IndexError, ValueError):
        done = subprocess.run(command("print_gpu_count"), capture_output=True, timeout=60)
        return max(int(done.stdout.split()[-1]), 1)
    return 1  # whose worker will say what is wrong


def _visible_name(ordinal: int, environment: Mapping[str, str]) -> str:
    if (visible := environment.get("CUDA_VISIBLE_DEVICES")) is None:
        return str(ordinal)
    if ordinal >= len(names := visible.split(",")):
        raise ArgumentError(
            f"Pool: there is no device cuda:{ordinal}, since CUDA_VISIBLE_DEVICES is {visible!r}."
        )
    return names[ordinal]
