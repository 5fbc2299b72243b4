"""What runs in each actor's process: one runtime, its warm state, and the calls."""

import asyncio
import contextlib
import inspect
import os
from typing import Any, NamedTuple

import ray

from aiogpu import ArgumentError, DeviceFault, Runtime
from aiogpu._pool.pickling import Failure, Parcel, pack, unpack


class Reply(NamedTuple):
    outcome: Parcel | Failure | None
    """None if the call was not started, which makes it safe to send elsewhere."""
    fault: str | None


class Actor:
    def __init__(self, device: str) -> None:
        self._device = device
        if device == "auto":
            chosen = os.environ.get("AIOGPU_DEVICE", "").strip()
            self._device = chosen if chosen.startswith("cpu") else "cuda"
        if self._device == "cuda":
            self._device = f"cuda:{_reserved_ordinal()}"
        self._state: tuple[object, ...] = ()
        self._calls: dict[int, asyncio.Task[Any]] = {}
        self._fault: str | None = None
        self._faulted, self._closing = asyncio.Event(), asyncio.Event()

    async def open(self, settings: Parcel) -> tuple[str, int, str] | Failure:
        """Open the runtime and run the setup. Returns the node, the process and the device."""
        opened: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._life = asyncio.create_task(self._live(settings, opened))
        await asyncio.wait((opened, self._life), return_when=asyncio.FIRST_COMPLETED)
        if self._life.done() and (failure := self._life.result()) is not None:
            return failure
        return ray.get_runtime_context().get_node_id(), os.getpid(), self._gpu.device

    async def _live(self, settings: Parcel, opened: asyncio.Future[None]) -> Failure | None:
        # One task enters and leaves, as a setup that holds a task group requires.
        try:
            options, setup = _unpack_or_explain("the setup", settings)
            async with contextlib.AsyncExitStack() as stack:
                runtime = Runtime(self._device, on_fault=self._on_fault, **options)
                self._gpu = await stack.enter_async_context(runtime)
                if setup is not None:
                    made = setup(self._gpu)
                    if isinstance(made, contextlib.AbstractAsyncContextManager):
                        made = stack.enter_async_context(made)
                    self._state = (await _awaitable("Pool: setup", made),)
                opened.set_result(None)
                await self._closing.wait()
        except BaseException as error:
            return Failure.of(error)
        return None

    async def call(self, number: int, parcel: Parcel) -> Reply:
        if self._fault is not None or self._closing.is_set():
            return Reply(None, self._fault)
        task = asyncio.current_task()
        assert task is not None
        self._calls[number] = task
        outcome: Parcel | Failure
        try:
            fn, args = _unpack_or_explain("the call", parcel)
            result = await _awaitable("call: fn", fn(self._gpu, *self._state, *args))
            outcome = _pack_result(result)
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            outcome = Failure.of(error)
        finally:
            del self._calls[number]
        if not self._gpu.healthy:
            await asyncio.sleep(0)  # the runtime tells of a fault from the loop's next turn
            if self._fault is None and not self._closing.is_set():
                self._on_fault(DeviceFault("A call closed the actor's runtime. Leave it open."))
        return Reply(outcome, self._fault)

    async def cancel(self, number: int) -> bool:
        """False if the call has ended, or has not arrived yet."""
        task = self._calls.get(number)
        return task is not None and task.cancel()

    async def watch(self) -> str | None:
        """Returns once the device has faulted. Ray fails it if the actor dies."""
        await self._faulted.wait()
        return self._fault

    async def close(self) -> Failure | None:
        """Cancel the calls that are left, then leave the setup and the runtime."""
        for task in self._calls.values():
            if not task.cancelling():  # a second cancel would interrupt its cleaning up
                task.cancel()
        if self._calls:
            await asyncio.wait(self._calls.values())
        self._closing.set()
        return await self._life

    def _on_fault(self, fault: DeviceFault) -> None:
        self._fault = str(fault)
        self._faulted.set()


def _reserved_ordinal() -> int:
    """Ray shows an actor only its own GPU, unless it is told to leave CUDA's variable alone."""
    reserved = str(ray.get_gpu_ids()[0])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return int(reserved) if visible is None else visible.split(",").index(reserved)


def _awaitable(where: str, value: Any) -> Any:
    if not inspect.isawaitable(value):
        raise ArgumentError(
            f"{where} returned {type(value).__name__}, which cannot be awaited. Use `async def`."
        )
    return value


def _unpack_or_explain(what: str, parcel: Parcel) -> Any:
    try:
        return unpack(parcel)
    except Exception as error:
        raise ArgumentError(
            f"The actor cannot unpickle {what}: {error!r}. Install the code on every node, or "
            "send it with Ray's runtime_env."
        ) from error


def _pack_result(result: object) -> Parcel:
    try:
        return pack(result)
    except Exception as error:
        raise ArgumentError(
            f"call: fn ran, but its result cannot be pickled: {error}. Return host values."
        ) from error
