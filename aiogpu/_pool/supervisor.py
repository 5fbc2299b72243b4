"""One place in a pool, kept filled with a working actor. Runs on the Ray thread."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, TaskCancelledError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from aiogpu import AiogpuError, DeviceFault, RuntimeClosed
from aiogpu._pool.worker import Actor, Reply
from aiogpu.ray._connection import check_connected
from aiogpu._pool.pickling import Failure, Parcel

# How long the calls on a faulted actor have to report their own outcomes.
_FAULT_GRACE = 2.0
# Pauses between failed starts, so that a broken setup does not spawn processes flat out.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
# Pauses between tries to cancel a call whose arguments are still on their way.
_FIRST_CANCEL_PAUSE, _LONGEST_CANCEL_PAUSE = 0.002, 0.1

_numbers = itertools.count()
_log = logging.getLogger("aiogpu")


class ActorLost(AiogpuError):
    """An actor died with the call, which may have run, or there was no actor to take it."""


@dataclass(frozen=True, slots=True)
class ActorStatus:
    """While an actor is not `ready`, its node, process and device are its predecessor's."""

    ready: bool
    calls: int
    restarts: int
    node: str
    pid: int
    device: str


class Recipe(NamedTuple):
    device: str
    settings: Parcel
    max_calls: int
    start_timeout: float


@dataclass(slots=True)
class Running:
    """An actor that has opened, and the calls that were sent to it."""

    handle: Any
    node: str
    pid: int
    device: str
    restarts: int
    replies: set[asyncio.Future[Any]] = field(default_factory=set)
    end: AiogpuError | None = None
    """Why it takes no more calls."""
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    _cancels: set[asyncio.Task[None]] = field(default_factory=set)

    def __str__(self) -> str:
        return f"actor {self.pid} ({self.device}) of node {self.node[:8]}"

    def retire(self, reason: AiogpuError) -> None:
        if self.end is None:
            self.end = reason
            self.ended.set()

    def notice(self, reply: asyncio.Future[Any]) -> None:
        """Learn from a reply to `call` or `watch`, even one that nobody waits for."""
        self.replies.discard(reply)
        if (error := reply.exception()) is None:
            result = reply.result()
            if fault := result.fault if isinstance(result, Reply) else result:
                self.retire(DeviceFault(fault))
        elif isinstance(error, ray.exceptions.RayActorError | ray.exceptions.OutOfMemoryError):
            self.retire(ActorLost(f"Lost {self}: {error}"))

    async def call(self, parcel: Parcel) -> Reply | None:
        """The reply, or None if the call was cancelled in the actor."""
        check_connected()
        number = next(_numbers)
        self.replies.add(reply := _future(self.handle.call.remote(number, parcel)))
        reply.add_done_callback(self.notice)
        try:
            await asyncio.wait((reply,))
        except asyncio.CancelledError:
            self._cancels.add(task := asyncio.create_task(self._cancel(number, reply)))
            task.add_done_callback(self._cancels.discard)
            raise
        try:
            result: Reply = reply.result()
        except RayError as error:
            if isinstance(self.end, DeviceFault | RuntimeClosed):
                raise type(self.end)(f"call: {self.end}") from None
            if isinstance(error, TaskCancelledError):
                return None
            raise ActorLost(
                f"call: no reply came from {self}, so the call may or may not have run. If it is "
                "safe to run twice, pass retries."
            ) from error
        return result

    async def _cancel(self, number: int, reply: asyncio.Future[Any]) -> None:
        # Not `ray.cancel`, which delays or loses a cancel that overtakes its call.
        pause = _FIRST_CANCEL_PAUSE
        with contextlib.suppress(RayError):
            while not reply.done() and ray.is_initialized():
                if await _future(self.handle.cancel.remote(number)):
                    return
                await asyncio.wait((reply,), timeout=pause)
                pause = min(2 * pause, _LONGEST_CANCEL_PAUSE)


class Slot:
    actor: Running

    def __init__(self, recipe: Recipe, node: str, on_ready: Callable[[], None]) -> None:
        self._recipe, self._node, self._on_ready = recipe, node, on_ready
        self._handle: Any = None
        self.started = False
        self.trouble: Exception | None = None

    def status(self) -> ActorStatus:
        actor = self.actor  # read once, since the Ray thread may replace it meanwhile
        return ActorStatus(
            actor.end is None,
            len(actor.replies),
            actor.restarts,
            actor.node,
            actor.pid,
            actor.device,
        )

    async def start(self) -> None:
        recipe = self._recipe
        gpus = 0 if recipe.device.startswith("cpu") else 1
        check_connected()
        place = "SPREAD" if gpus else NodeAffinitySchedulingStrategy(self._node, soft=True)
        # Ray's own restarts stay off: they would hide the death, and skip `open`.
        options = {
            "num_cpus": 0,
            "num_gpus": gpus,
            "memory": 1 << 20,  # Ray places an actor that reserves nothing at random
            "max_restarts": 0,
            "max_concurrency": 2 * recipe.max_calls + 2,  # their cancels, `watch` and `close`
            "scheduling_strategy": place,
        }
        handle: Any = ray.remote(Actor).options(**options).remote(recipe.device)
        self._handle = handle
        opening = _future(handle.open.remote(recipe.settings))
        await asyncio.wait((opening,), timeout=recipe.start_timeout)
        if not opening.done():
            raise ActorLost(
                f"Pool: an actor did not start within {recipe.start_timeout:g} s. "
                + (
                    "Check with `ray status` that a GPU is free for it, or raise"
                    if gpus
                    else "Raise"
                )
                + " start_timeout if the setup is slow."
            )
        if (error := opening.exception()) is not None:
            raise ActorLost(f"Pool: an actor died while it started: {error}") from error
        if isinstance(opened := opening.result(), Failure):
            raise opened.error("an actor that was starting")
        check_connected()
        node, pid, device = opened
        restarts = self.actor.restarts + 1 if self.started else 0
        self.actor, self.started = Running(handle, node, pid, device, restarts), True
        _future(handle.watch.remote()).add_done_callback(self.actor.notice)

    async def keep_filled(self) -> None:
        while True:
            await self.actor.ended.wait()
            self.trouble = self.actor.end
            _log.warning("Replacing %s: %s", self.actor, self.trouble)
            if self.actor.replies:
                await asyncio.wait(self.actor.replies, timeout=_FAULT_GRACE)
            await self._replace()
            self._on_ready()

    async def _replace(self) -> None:
        pause = _FIRST_PAUSE
        self.kill()  # first, since it holds the GPU that its successor needs
        while True:
            try:
                return await self.start()
            except Exception as error:
                self.trouble = error
                _log.warning("A new actor failed to start. Next try in %g s: %r", pause, error)
            self.kill()
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def close(self, timeout: float) -> None:
        """Give a working actor the time to leave its setup and its runtime."""
        actor = self.actor
        if actor.end is not None or not ray.is_initialized():
            return
        actor.retire(RuntimeClosed("the pool closed before the call ended."))
        closing = _future(actor.handle.close.remote())
        await asyncio.wait((closing,), timeout=timeout)
        if not closing.done():
            _log.warning("Killing %s, which did not close within %g s.", actor, timeout)
        elif closing.exception() is None and (failure := closing.result()) is not None:
            _log.error("Closing %s failed:\n%s", actor, failure.traceback)

    def kill(self) -> None:
        handle, self._handle = self._handle, None
        if handle is not None and ray.is_initialized():
            with contextlib.suppress(RayError):  # Ray also ends an actor whose handle is dropped
                ray.kill(handle)


def _future(reference: Any) -> asyncio.Future[Any]:
    future = asyncio.wrap_future(reference.future())
    future.add_done_callback(lambda done: done.cancelled() or done.exception())  # never logged
    return future
