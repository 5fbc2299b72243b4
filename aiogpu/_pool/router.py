"""A pool's life and its choice of actor. Runs on the Ray thread, so it needs no locks."""

import asyncio
import concurrent.futures
import contextlib
from typing import Any, NamedTuple

import ray

from aiogpu import AiogpuError, ArgumentError, DeviceFault, Overloaded, RuntimeClosed
from aiogpu.ray._connection import connected
from aiogpu._pool.pickling import Failure, Parcel, pack, unpack
from aiogpu._pool.supervisor import ActorLost, Recipe, Running, Slot

# How long actors may take to close, once no call is awaited any more.
CLOSE_TIMEOUT = 10.0


class Outcome(NamedTuple):
    """Errors travel as values, since futures replace some of them between threads."""

    value: Any = None
    error: Exception | None = None
    cancelled: bool = False


class Router:
    def __init__(self, max_pending: int, start_timeout: float) -> None:
        self._max_pending, self._start_timeout = max_pending, start_timeout
        self.slots: list[Slot] = []
        self.fell_back = False
        self.opened: concurrent.futures.Future[Outcome] = concurrent.futures.Future()
        self._calls: set[asyncio.Task[Any]] = set()
        self._waiting = self._turn = 0
        self._changed, self._stopping = asyncio.Event(), asyncio.Event()

    async def live(
        self, address: str | None, count: int | None, device: str, settings: Any
    ) -> None:
        """Open, and serve until `stop`. A failure to open is told once all is cleaned up."""
        try:
            parcel = _pack_or_explain("Pool: setup", settings)
            with connected(address):
                device, nodes = self._choose(device, count)
                recipe = Recipe(device, parcel, self._max_pending, self._start_timeout)
                slots = [Slot(recipe, node, self._announce) for node in nodes]
                try:
                    await self._serve(slots)
                finally:
                    for slot in slots:
                        slot.kill()
                    # The calls must hear of those deaths before Ray shuts down.
                    if self._calls:
                        await asyncio.wait(self._calls, timeout=CLOSE_TIMEOUT)
        except Exception as error:
            if self.opened.done():
                raise
            self.opened.set_result(Outcome(error=error))

    def _choose(self, device: str, count: int | None) -> tuple[str, list[str]]:
        """The device, and for each actor the node that it prefers if it needs no GPU."""
        nodes = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        gpus = sum(int(node["Resources"].get("GPU", 0)) for node in nodes)
        if device == "auto" and not gpus:
            device, self.fell_back = "cpu", True
        if device.startswith("cpu"):
            count = count or len(nodes)
        elif not (count or gpus):
            raise AiogpuError(
                "Pool: Ray counts no GPU in the cluster. Check `ray status`, pass actors=N to wait "
                'for an autoscaler, or use device="cpu".'
            )
        return device, [nodes[index % len(nodes)]["NodeID"] for index in range(count or gpus)]

    async def _serve(self, slots: list[Slot]) -> None:
        stopping = asyncio.create_task(self._stopping.wait())
        tasks = [asyncio.create_task(slot.start()) for slot in slots]
        try:
            starting = asyncio.gather(*tasks)
            starting.add_done_callback(lambda done: done.cancelled() or done.exception())
            either: list[asyncio.Future[Any]] = [starting, stopping]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if stopping.done():
                return
            starting.result()
            self.slots = slots
            tasks = [asyncio.create_task(slot.keep_filled()) for slot in slots]
            self.opened.set_result(Outcome())
            await stopping
        finally:
            for task in (*tasks, stopping):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await asyncio.gather(*(slot.close(CLOSE_TIMEOUT) for slot in slots if slot.started))

    async def stop(self, drain: bool) -> None:
        while drain and self._calls:
            await asyncio.wait(self._calls)
        self._stopping.set()
        self._announce()

    async def call(self, fn: Any, args: tuple[Any, ...], retries: int) -> Outcome:
        # A cancelled call counts until its actor has ended it.
        pending = self._waiting + sum(len(slot.actor.replies) for slot in self.slots)
        task = asyncio.current_task()
        assert task is not None
        self._calls.add(task)
        try:
            if pending >= self._max_pending:
                raise Overloaded(
                    f"call: {pending} calls are pending. Try again later, or raise max_pending."
                )
            return await self._deliver(_pack_or_explain("call: fn", (fn, args)), retries)
        except Exception as error:
            return Outcome(error=error)
        finally:
            self._calls.discard(task)

    async def _deliver(self, parcel: Parcel, retries: int) -> Outcome:
        # If a whole node has died, its other actors may still look ready.
        suspect_nodes: set[str] = set()
        while True:
            actor = await self._least_loaded(suspect_nodes)
            try:
                reply = await actor.call(parcel)
            except (ActorLost, DeviceFault):
                if not retries:
                    raise
                retries -= 1
                suspect_nodes.add(actor.node)
                continue
            if reply is None:
                return Outcome(cancelled=True)
            if isinstance(reply.outcome, Parcel):
                return Outcome(_unpack_result(reply.outcome))
            if isinstance(reply.outcome, Failure):
                # The fault decides, not the error's class: CuPy and task groups raise their own.
                if reply.fault is None or not retries:
                    return Outcome(error=reply.outcome.error(str(actor)))
                retries -= 1

    async def _least_loaded(self, suspect_nodes: set[str]) -> Running:
        deadline = asyncio.get_running_loop().time() + self._start_timeout
        while not self._stopping.is_set():
            # Starting the scan one further each time shares out the ties.
            self._turn = turn = (self._turn + 1) % len(self.slots)
            actors = [slot.actor for slot in self.slots[turn:] + self.slots[:turn]]
            if ready := [actor for actor in actors if actor.end is None]:
                return min(ready, key=lambda each: (each.node in suspect_nodes, len(each.replies)))
            self._waiting += 1
            try:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(deadline):
                        await self._changed.wait()
                    continue
            finally:
                self._waiting -= 1
            trouble = self.slots[0].trouble
            raise ActorLost(
                f"call: no actor was ready within {self._start_timeout:g} s. The last "
                f"trouble was: {trouble!r}"
            ) from trouble
        raise RuntimeClosed("call: the pool closed before an actor took the call.")

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


def _pack_or_explain(where: str, value: object) -> Parcel:
    try:
        return pack(value)
    except Exception as error:
        raise ArgumentError(
            f"{where}, or a value that goes with it, cannot be pickled: {error}. Make such "
            "objects in the actor, with setup."
        ) from error


def _unpack_result(parcel: Parcel) -> Any:
    try:
        return unpack(parcel)
    except Exception as error:
        raise ArgumentError(
            f"call: fn ran, but its result cannot be unpickled here: {error!r}. Return values "
            "whose classes the caller can import."
        ) from error
