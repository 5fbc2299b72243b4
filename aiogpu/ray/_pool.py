"""`Pool`: the side of a pool that runs on the caller's loop."""

import math
import os
import warnings
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Self, TypeVar

import anyio

from aiogpu import AiogpuError, ArgumentError, Runtime, RuntimeClosed
from aiogpu._loops import threads as _thread
from aiogpu.ray._connection import split_address
from aiogpu._pool.router import Router
from aiogpu._pool.supervisor import ActorStatus

T = TypeVar("T")
Setup = Callable[[Runtime], Awaitable[Any] | AbstractAsyncContextManager[Any]]

_DEVICES = ("auto", "cuda", "cpu", "cpu:reversed")
_MOST = 1_000_000  # well within the 32 bits in which Ray counts calls


class Pool:
    """One Ray actor for each GPU, each with a runtime. Use it as `async with Pool() as pool`.

    It joins Ray at `address`. Without one it uses this process's connection, else `RAY_ADDRESS`,
    else a Ray of its own on loopback. `actors` replaces the count of GPUs, or of nodes on the CPU.
    `setup(gpu)`, an async function or context manager, gives each actor its warm state.
    `start_timeout` limits an actor's start, and a call's wait when no actor is ready.

    Leaving the block waits for all calls. Leaving on an exception or a cancel stops them, and they
    raise `RuntimeClosed`.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        device: str = "auto",
        actors: int | None = None,
        setup: Setup | None = None,
        max_pending: int = 1000,
        start_timeout: float = 120.0,
        runtime_options: Mapping[str, Any] | None = None,
    ) -> None:
        if address not in (None, "auto", "local"):
            split_address(str(address))
        if actors is not None:
            _check_count("Pool: actors", actors, 1)
        _check_count("Pool: max_pending", max_pending, 1)
        if not (isinstance(start_timeout, int | float) and 0 < start_timeout < math.inf):
            raise ArgumentError(f"Pool: start_timeout is {start_timeout!r}. Pass seconds, above 0.")
        if setup is not None and not callable(setup):
            raise ArgumentError(f"Pool: setup is {setup!r}. Pass an async function of the runtime.")
        settings = _checked_options(runtime_options), setup
        self._recipe = address, actors, _checked_device(device), settings
        self._router = Router(max_pending, start_timeout)
        self._entered = False
        self._open_in: int | None = None

    async def __aenter__(self) -> Self:
        if self._entered:
            raise AiogpuError("A pool opens only once. Make a new Pool.")
        self._entered = True
        self._life = _thread.submit(self._router.live(*self._recipe))
        try:
            if (error := (await _thread.wait(self._router.opened)).error) is not None:
                raise error
            if self._router.fell_back:
                warnings.warn(
                    "Ray counts no GPU, so the pool runs kernels on the CPU, which is for "
                    'developing and testing. Pass device="cpu" to choose that with no warning.',
                    RuntimeWarning,
                    stacklevel=2,
                )
        except BaseException:
            # Not awaited, since a cancel would then have to wait until Ray has started.
            _thread.submit(self._router.stop(drain=False))
            raise
        self._open_in = os.getpid()
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        inherited, self._open_in = self._open_in != os.getpid(), None
        if inherited:
            return
        try:
            if error is None:
                await _thread.wait(_thread.submit(self._router.stop(drain=True)))
        finally:
            _thread.submit(self._router.stop(drain=False))
            with anyio.CancelScope(shield=True):
                await _thread.wait(self._life)

    async def call(self, fn: Callable[..., Awaitable[T]], /, *args: Any, retries: int = 0) -> T:
        """Await `fn(gpu, *args)` in the least loaded actor; with a setup, `fn(gpu, state, *args)`.

        Arguments and the result are copies, and an error keeps its class. A cancel returns at
        once, and cancels `fn`. If the actor dies or its device faults, the call is run again up
        to `retries` times: pass that only if running it twice is safe.
        """
        if self._open_in != os.getpid():
            raise RuntimeClosed(
                "call: the pool is not open in this process. Use `async with Pool() as pool`."
            )
        if not callable(fn):
            raise ArgumentError(f"call: fn is {fn!r}. Pass an async function, without calling it.")
        _check_count("call: retries", retries, 0)
        future = _thread.submit(self._router.call(fn, args, retries))
        try:
            outcome = await _thread.wait(future)
        finally:
            future.cancel()
        if outcome.cancelled:
            raise _thread.cancelled_error("The call was cancelled in its actor.")
        if outcome.error is not None:
            raise outcome.error
        result: T = outcome.value
        return result

    @property
    def healthy(self) -> bool:
        """Whether the pool is open and at least one actor is ready."""
        return any(actor.ready for actor in self.actors())

    def actors(self) -> tuple[ActorStatus, ...]:
        """A snapshot of each actor, or nothing unless the pool is open. Any thread may ask."""
        if self._open_in != os.getpid():
            return ()
        return tuple(slot.status() for slot in self._router.slots)


def _check_count(where: str, value: object, least: int) -> None:
    if type(value) is not int or not least <= value <= _MOST:
        raise ArgumentError(f"{where} is {value!r}. Pass an int from {least} to {_MOST}.")


def _checked_device(device: str) -> str:
    where = "Pool: device"
    if device == "auto":
        where, device = "AIOGPU_DEVICE", os.environ.get("AIOGPU_DEVICE", "").strip() or "auto"
    if device not in _DEVICES:
        raise ArgumentError(
            f'{where} is {device!r}. Use "auto", "cuda", "cpu" or "cpu:reversed": Ray chooses '
            "each actor's GPU."
        )
    return device


def _checked_options(given: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        options = dict(given or {})
        Runtime("cpu", on_fault=None, **options)
    except (TypeError, ValueError) as error:
        raise ArgumentError(
            f"Pool: runtime_options is {given!r}. Pass a dict of Runtime's keyword arguments, "
            "other than device and on_fault."
        ) from error
    return options
