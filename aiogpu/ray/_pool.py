"""`Pool`: one Ray actor for each GPU of a cluster."""

import contextlib
import importlib.util
import os
from collections.abc import AsyncIterator, Mapping
from typing import Any

import ray

from aiogpu import AiogpuError, ArgumentError
from aiogpu._checks import check_count
from aiogpu._pool.base import BasePool, Setup
from aiogpu._pool.pickling import Pickled
from aiogpu._pool.transport import Listener, Placement, Process
from aiogpu.ray._actor import PACKER, ActorProcess
from aiogpu.ray._connection import connected, split_address

_DEVICES = ("auto", "cuda", "cpu", "cpu:reversed")


class Pool(BasePool):
    """One Ray actor for each GPU, each with a runtime. Use it as `async with Pool() as pool`.

    It joins Ray at `address`. Without one it uses this process's connection, else `RAY_ADDRESS`,
    else a Ray of its own on loopback. `workers` replaces the count of GPUs, or of nodes on the CPU.
    It has no spares, and is otherwise like `aiogpu.Pool`.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        device: str = "auto",
        workers: int | None = None,
        setup: Setup | None = None,
        grace: float | None = None,
        max_pending: int = 1000,
        start_timeout: float | None = 120.0,
        runtime_options: Mapping[str, Any] | None = None,
    ) -> None:
        if address not in (None, "auto", "local"):
            split_address(str(address))
        if workers is not None:
            workers = check_count("Pool: workers", workers)
        transport = _RayTransport(address, _checked_device(device), workers, max_pending)
        super().__init__(transport, setup, grace, max_pending, start_timeout, runtime_options)


class _RayTransport:
    packer, blocks = PACKER, True

    def __init__(self, address: str | None, device: str, count: int | None, max_calls: int) -> None:
        self._address, self._device, self._count = address, device, count
        self._max_calls = max_calls
        self.warning: str | None = None

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[list[Placement]]:
        with connected(self._address):
            yield self._placements()

    def _placements(self) -> list[Placement]:
        """An actor that needs no GPU prefers its placement's node. Ray places the others."""
        device, count = self._device, self._count
        nodes = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        gpus = sum(int(node["Resources"].get("GPU", 0)) for node in nodes)
        # Whoever installed CuPy expects a GPU.
        if device == "auto" and not gpus and importlib.util.find_spec("cupy") is None:
            device = "cpu"
            self.warning = (
                "Ray counts no GPU, so the pool runs kernels on the CPU, which is for developing "
                'and testing. Pass device="cpu" to choose that with no warning.'
            )
        if device.startswith("cpu"):
            count = count or len(nodes)
        elif not (count or gpus):
            raise AiogpuError(
                "Pool: Ray counts no GPU in the cluster. Check `ray status`, pass workers=N to "
                'wait for an autoscaler, or use device="cpu" or AIOGPU_DEVICE=cpu.'
            )
        return [
            Placement(device, node=nodes[index % len(nodes)]["NodeID"])
            for index in range(count or gpus)
        ]

    def start(self, placement: Placement, settings: Pickled, listener: Listener) -> Process:
        return ActorProcess(placement, settings, self._max_calls, listener)

    def slow_start_advice(self, placement: Placement) -> str:
        if placement.device.startswith("cpu"):
            return "Raise start_timeout if the setup is slow."
        return (
            "Check with `ray status` that a GPU is free for it, or raise start_timeout if the "
            "setup is slow."
        )


def _checked_device(device: str) -> str:
    where = "Pool: device"
    if device == "auto":
        where, device = "AIOGPU_DEVICE", os.environ.get("AIOGPU_DEVICE", "").strip() or "auto"
    if device not in _DEVICES:
        raise ArgumentError(
            f"{where} is {device!r}. Use one of {', '.join(map(repr, _DEVICES))}: Ray chooses "
            "each actor's GPU."
        )
    return device
