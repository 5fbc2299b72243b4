"""A pool's worker as a Ray actor: what runs in its process, and the pool's link to it."""

import asyncio
import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import ray
from ray.cloudpickle import CloudPickler
from ray.exceptions import OutOfMemoryError, RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from aiogpu import DeviceFault, WorkerLost
from aiogpu._pool.fair_queue import FairQueue
from aiogpu._pool.pickling import Failure, Packer, Pickled
from aiogpu._pool.transport import Identity, Listener, Placement, Reply, Unfinished
from aiogpu._pool.worker import Send, Worker
from aiogpu.ray._connection import check_connected

# Ray's own pickler, which knows its references and the serializers that users have registered.
PACKER = Packer(CloudPickler, device_arrays=True)

# Pauses between tries to cancel a call whose arguments are still on their way.
_FIRST_CANCEL_PAUSE, _LONGEST_CANCEL_PAUSE = 0.002, 0.1

_End = DeviceFault | WorkerLost | None


class Actor:
    def __init__(self, device: str) -> None:
        self._worker = Worker(own_device(device), PACKER, self._on_end)
        self._end: _End = None
        self._ended = asyncio.Event()

    async def open(self, settings: Pickled) -> Identity | Failure:
        self._worker.load(settings)
        if isinstance(opened := await self._worker.open(), Failure):
            return opened
        return Identity(os.getpid(), opened, ray.get_runtime_context().get_node_id())

    async def call(self, number: int, call: Pickled) -> tuple[_End, Reply]:
        return await self._reply(functools.partial(self._worker.start_call, number, call))

    async def resume(self, number: int, cancel: bool) -> tuple[_End, Reply]:
        if cancel:
            self._worker.cancel(number)
        return await self._reply(functools.partial(self._worker.resume, number))

    async def _reply(self, ask: Callable[[Send], None]) -> tuple[_End, Reply]:
        """Ray may deliver replies in any order, so each says whether the worker has ended."""
        future: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        ask(future.set_result)
        reply = await future
        return self._end, reply

    async def cancel(self, number: int) -> bool:
        return self._worker.cancel(number)

    async def watch(self) -> tuple[_End, None]:
        """Returns once the worker has ended. Ray fails it if the actor dies."""
        await self._ended.wait()
        return self._end, None

    async def close(self) -> Failure | None:
        return await self._worker.close()

    def _on_end(self, reason: DeviceFault | WorkerLost) -> None:
        self._end = reason
        self._ended.set()


def own_device(device: str) -> str:
    if device == "auto":
        chosen = os.environ.get("AIOGPU_DEVICE", "").strip()
        device = chosen if chosen.startswith("cpu") else "cuda"
    if device != "cuda":
        return device
    # Ray shows an actor only its own GPU, unless it is told to leave CUDA's variable alone.
    reserved = str(ray.get_gpu_ids()[0])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return f"cuda:{int(reserved) if visible is None else visible.split(',').index(reserved)}"


class ActorProcess:
    def __init__(
        self, placement: Placement, settings: Pickled, max_calls: int, listener: Listener
    ) -> None:
        self._settings, self._listener = settings, listener
        self._unsent = FairQueue[Pickled]()
        self._sender: asyncio.Task[None] | None = None
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._cancels: set[asyncio.Task[None]] = set()
        gpus = 0 if placement.device.startswith("cpu") else 1
        check_connected()
        where = "SPREAD" if gpus else NodeAffinitySchedulingStrategy(placement.node, soft=True)
        # Ray's own restarts stay off: they would hide the death, and skip `open`.
        options = {
            "num_cpus": 0,
            "num_gpus": gpus,
            "memory": 1 << 20,  # Ray places an actor that reserves nothing at random
            "max_restarts": 0,
            "max_concurrency": 2 * max_calls + 4,  # their cancels, a broadcast, `watch`, `close`
            "scheduling_strategy": where,
        }
        self._actor: Any = ray.remote(Actor).options(**options).remote(placement.device)

    async def open(self) -> Identity | Failure:
        try:
            opened: Identity | Failure = await _result(self._ask("open", self._settings))
        except RayError as error:
            raise WorkerLost(f"Pool: a worker died while it started: {error}") from error
        self._ask("watch").add_done_callback(lambda done: self._on_reply(None, done))
        return opened

    def call(self, number: int, call: Pickled) -> None:
        if not call.buffers:
            return self._expect_reply("call", number, call)
        self._unsent.add(call.tag, number, call)
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send_large_calls())

    async def _send_large_calls(self) -> None:
        """One in each turn of the loop, since Ray copies the arrays before it returns."""
        while self._unsent:
            number, call = self._unsent.next_in_turn()
            self._unsent.remove(number)
            try:
                self._expect_reply("call", number, call)
            except Exception as error:
                self._listener.on_reply(number, WorkerLost(f"Ray did not take the call: {error}"))
            await asyncio.sleep(0)

    def resume(self, number: int, cancel: bool) -> None:
        if not cancel or self._is_reachable():
            self._expect_reply("resume", number, cancel)

    def _expect_reply(self, method: str, number: int, argument: object) -> None:
        reply = self._replies[number] = self._ask(method, number, argument)
        reply.add_done_callback(lambda done: self._on_reply(number, done))

    def _on_reply(self, number: int | None, done: asyncio.Future[Any]) -> None:
        if (error := done.exception()) is None:
            end, reply = done.result()
        else:
            died = isinstance(error, RayActorError | OutOfMemoryError)
            end = WorkerLost(str(error).rstrip(".")) if died else None
            reply = WorkerLost(f"No reply came from the worker: {error}.")
        if end is not None:
            self._listener.on_end(end)
        if number is not None:
            del self._replies[number]
            self._listener.on_reply(number, reply)

    def cancel(self, number: int) -> None:
        if self._unsent.remove(number):
            return self._listener.on_reply(number, Unfinished.CANCELLED)
        task = asyncio.create_task(self._cancel(number, self._replies[number]))
        self._cancels.add(task)
        task.add_done_callback(self._cancels.discard)

    async def _cancel(self, number: int, reply: asyncio.Future[Any]) -> None:
        # Not `ray.cancel`, which delays or loses a cancel that overtakes its call.
        pause = _FIRST_CANCEL_PAUSE
        with contextlib.suppress(RayError):
            while not reply.done() and self._is_reachable():
                if await _result(self._ask("cancel", number)):
                    return
                await asyncio.wait((reply,), timeout=pause)
                pause = min(2 * pause, _LONGEST_CANCEL_PAUSE)

    async def close(self) -> Failure | None:
        failure: Failure | None = None
        with contextlib.suppress(RayError):
            if self._is_reachable():
                failure = await _result(self._ask("close"))
        return failure

    def kill(self) -> None:
        self._unsent.clear()
        if self._is_reachable():
            with contextlib.suppress(RayError):  # Ray also ends an actor whose handle is dropped
                ray.kill(self._actor)
        self._actor = None

    async def exited(self) -> None:
        """Ray itself holds a successor back until the GPU is free."""

    def _is_reachable(self) -> bool:
        return self._actor is not None and ray.is_initialized()

    def _ask(self, method: str, *args: object) -> asyncio.Future[Any]:
        check_connected()
        remote: Callable[..., Any] = getattr(self._actor, method).remote
        future = asyncio.wrap_future(remote(*args).future())
        future.add_done_callback(lambda done: done.cancelled() or done.exception())  # never logged
        return future


async def _result(future: asyncio.Future[Any]) -> Any:
    await asyncio.wait((future,))  # so that a cancel leaves Ray's future alone
    return future.result()
