"""`Runtime`: one device, served from one event loop."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import DTypeLike

from aiogpu._capture.axes import Axis
from aiogpu._capture.captured import Captured, capture
from aiogpu._capture.slots import Slots, new_slots
from aiogpu._checks import check_seconds
from aiogpu._devices.choice import check_name, choose_device
from aiogpu._engine.admission import NOTHING, Admission, After, Priority
from aiogpu._engine.engine import Engine, State
from aiogpu._engine.lifecycle import Lifecycle
from aiogpu._engine.options import Options
from aiogpu._engine.outcomes import out_of_memory
from aiogpu._errors import AiogpuError, ArgumentError, DeviceFault, RuntimeClosed
from aiogpu._launch import graph
from aiogpu._launch.launcher import Launcher
from aiogpu._loops import running_loop
from aiogpu._loops.asyncio_loop import LaunchFuture
from aiogpu._program.module import Arguments, BoundKernel, Dimensions, GridFunction, Kernel
from aiogpu._providers.registry import as_kernel, translate
from aiogpu._pump import Frontend, Work, launch_method
from aiogpu._runtime import process, registry
from aiogpu._runtime.module_methods import ModuleMethods
from aiogpu._runtime.operations import Operations
from aiogpu._runtime.stream import Stream
from aiogpu._stats import PendingOperation, Stats
from aiogpu._work import transfers
from aiogpu._work.arrays import Array

process.install_hooks()


class _NotOpen:
    """Stands where the engine will be."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise RuntimeClosed("The runtime is not open yet. Use `async with Runtime() as gpu`.")


class Runtime(Operations, ModuleMethods):
    """Runs work on one device. Use it as `async with Runtime() as gpu`, from one event loop.

    Leaving the block waits for all work. Leaving on an exception or a cancel drops what is queued
    and waits a few seconds for what is running. `close_timeout` replaces both limits; work that
    outlasts it fails with `RuntimeClosed`, and its memory is leaked rather than freed.

    Work that is on the device for `watchdog` seconds is logged. `timing` measures device time
    with events, `trace` is how many operations `trace()` remembers, and `nvtx` marks operations
    for NVIDIA's profilers. `spans`, True or an OpenTelemetry `TracerProvider`, makes a span for
    each operation.

    `wait="spin"` reports results soonest, and keeps two cores busy while work is on the device.
    """

    def __init__(
        self,
        device: str = "auto",
        *,
        max_streams: int = 32,
        max_pending: int = 100_000,
        memory_limit: int | None = None,
        watchdog: float | None = 30.0,
        close_timeout: float | None = None,
        on_fault: Callable[[DeviceFault], object] | None = None,
        timing: bool = False,
        trace: int = 0,
        nvtx: bool = False,
        spans: object = False,
        wait: Literal["auto", "spin"] = "auto",
    ) -> None:
        self._device_name = check_name(device)
        self._options = Options(
            max_streams=max_streams,
            max_pending=max_pending,
            memory_limit=memory_limit,
            watchdog=watchdog,
            close_timeout=close_timeout,
            on_fault=on_fault,
            timing=timing,
            trace=trace,
            nvtx=nvtx,
            spans=spans,
            wait=wait,
        )
        self._lifecycle: Lifecycle | None = None
        self._frontend: Frontend | None = None
        if not TYPE_CHECKING:
            self._engine = self._launcher = _NotOpen()

    def _begin_opening(self) -> registry.Entry:
        """From here on launches are taken, although the device opens on another thread."""
        if self._lifecycle is not None:
            raise AiogpuError("A runtime opens only once. Make a new Runtime.")
        engine = Engine(running_loop(), choose_device(self._device_name), self._options)
        self._engine, self._launcher = engine, Launcher(engine)
        self._frontend = engine.frontend
        self._lifecycle = Lifecycle(engine)
        self._entry = registry.add(self._lifecycle)
        return self._entry

    async def _wait_until_open(self) -> None:
        if self._engine.state is State.OPENING:
            await self._entry.lifecycle.wait_until_open()

    async def __aenter__(self) -> Self:
        entry = self._begin_opening()
        try:
            await entry.lifecycle.wait_until_open()
        except BaseException:
            entry.lifecycle.stop()
            registry.leave(entry)
            raise
        self._enclosing = registry.enter(entry, self)
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        assert self._lifecycle is not None
        timeout = self._options.close_timeout if error is None else self._lifecycle.abort_timeout
        try:
            await self._lifecycle.close(timeout, drop=error is not None)
        finally:
            registry.leave(self._entry, self._enclosing)

    async def aclose(self, timeout: float | None = None) -> None:
        """Refuse new work, wait up to `timeout` (or `close_timeout`) for the rest, and close."""
        check_seconds("aclose: timeout", timeout)
        if self._lifecycle is not None:
            limit = self._options.close_timeout if timeout is None else timeout
            await self._lifecycle.close(limit, drop=False)

    def _admit(self, operation: str, priority: Priority, after: After) -> Admission:
        return self._engine.admit(operation, priority, after, None)

    def launch(
        self,
        kernel: Any,
        args: Arguments = (),
        *,
        size: Dimensions = None,
        grid: Dimensions | GridFunction = None,
        block: Dimensions = None,
        shared_mem: int = 0,
        cooperative: bool = False,
        cluster: Dimensions = None,
        priority: Priority = "normal",
        after: After = NOTHING,
    ) -> LaunchFuture[None]:
        if cooperative is not False or cluster is not None:
            kernel = as_kernel(kernel)._with_attributes(cooperative, cluster)
        given = tuple.__new__(BoundKernel, (kernel, args, size, grid, block, shared_mem))
        launch = translate(given, self._engine.device)
        if after is NOTHING and self._frontend and isinstance(launch, BoundKernel):
            future: LaunchFuture[None] | None = self._frontend.launch(*launch, priority)
            if future is not None:
                return future
        return self._launcher.launch(self._admit("launch", priority, after), launch)

    launch.__doc__ = Operations.launch.__doc__
    if not TYPE_CHECKING:
        launch = functools.update_wrapper(launch_method(launch, Kernel), launch)

    def stream(self, *, priority: Priority = "normal") -> Stream:
        """Lease one of the pool's streams: `async with gpu.stream() as stream`."""
        self._engine.check_usable("stream")
        assert self._lifecycle is not None
        return Stream(self, self._lifecycle, priority)

    def make_wait(self, stream: Any, future: LaunchFuture[Any]) -> LaunchFuture[None]:
        """Make a CuPy or PyTorch stream wait for `future`, even if that is still queued.

        Await the result before enqueuing on `stream`. It resolves as soon as the work is on the
        device, which need not mean finished, and raises `DependencyError` if it never will be.
        """
        admission, work = self._admit("make_wait", "normal", (future,)), Work("make_wait")
        found = self._engine.external("make_wait: stream", stream)
        if not found or found[0][1] or not admission.needs:
            raise ArgumentError("make_wait: pass a stream, and then a LaunchFuture.")
        admission.external = ()
        work.signal(found[0][0])
        return self._engine.submit(admission, work, [stream])

    async def record(
        self,
        steps: Iterable[BoundKernel | graph.Copy],
        *,
        inputs: Sequence[Any] = (),
        outputs: Sequence[Any] = (),
    ) -> graph.Graph:
        """Check a sequence of launches and copies once, for `Graph.replay`. Nothing runs yet.

        `inputs` and `outputs` are the device arrays that each replay fills and reads back.
        """
        return await graph.record(self._engine, steps, inputs, outputs)

    async def capture(
        self,
        fn: Callable[..., Any],
        /,
        *examples: Any,
        kwargs: Mapping[str, Any] | None = None,
        max_batch: int | None = None,
        lengths: Sequence[int] | Axis | None = None,
        axes: Mapping[Any, Mapping[int, Axis] | Any] | None = None,
        copies: int | None = None,
        reads: Sequence[Any] = (),
        writes: Sequence[Any] = (),
        check: bool = True,
        eager: bool = False,
        name: str | None = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> Captured:
        """Turn a PyTorch, CuPy or Triton function into CUDA graphs that run without Python.

        The examples, and the keyword examples in `kwargs`, fix the arguments' dtypes and ranks, and
        whether `fn` gets tensors. With `max_batch`, axis 0 is independent rows, and concurrent
        calls are joined. `axes` names axes that are padded with zeros, and `lengths` is short for
        axis 1 of every argument. Up to `copies` replays may overlap, and by default copies are
        added as the load needs them. `reads` and `writes` are device arrays that `fn` reaches by
        itself. `progress` gets (graphs done, graphs in all).

        Raises `CaptureError` if `fn` cannot be captured or, with `check`, if replays, batches or
        padding would change its results. `eager` joins calls in the same way, but calls `fn`.
        """
        return await capture(
            self._engine,
            fn,
            examples,
            kwargs,
            max_batch=max_batch,
            lengths=lengths,
            axes=axes,
            copies=copies,
            reads=reads,
            writes=writes,
            check=check,
            eager=eager,
            name=name,
            progress=progress,
        )

    async def slots(self, count: int, /, **first_state: Any) -> Slots:
        """State for `count` callers at once, for functions that take a slot.

        Each keyword becomes a device array in its value's library, with a new axis 0 for the slots.
        """

        def write(source: Array, out: Any) -> LaunchFuture[Any]:
            return self._to_device("slots", self._admit("slots", "normal", ()), source, out)

        return await new_slots(self, self._engine, write, count, first_state)

    async def empty_pinned(self, shape: Any, dtype: DTypeLike = "float32") -> np.ndarray[Any, Any]:
        """A NumPy array in pinned memory, which the device reads and writes without staging.

        So a large one is lent to an operation, and changing it before that ends is an error.
        """
        engine = self._engine
        engine.check_usable("empty_pinned")
        axes = transfers.array_shape("empty_pinned", shape)
        element = transfers.device_dtype("empty_pinned", dtype)
        try:
            return await engine.allocators.call(
                lambda: engine.device.memory.allocate_pinned(axes, element)
            )
        except MemoryError as error:
            nbytes = math.prod(axes) * element.itemsize
            raise out_of_memory("empty_pinned", nbytes, error) from error

    async def trim(self) -> None:
        """Give cached memory back to the driver, which makes launches wait for running kernels."""
        self._engine.check_usable("trim")
        self._engine.frontend.free_snapshots()
        await self._engine.allocators.call(self._engine.device.memory.trim)

    async def drain(self) -> None:
        """Wait until all work submitted so far has settled, cancelled work too. Raises for none."""
        self._engine.check_thread("drain")
        if self._engine.state is State.STOPPED:
            raise RuntimeClosed("drain: the runtime is closed. Open a new one.")
        await self._engine.waiters.drain()

    async def wait_for_room(self) -> None:
        """Wait, in turn, until one more operation fits. Submit it before the next `await`."""
        engine = self._engine
        await engine.waiters.room(lambda: engine.check_usable("wait_for_room"))

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda:N"."""
        return self._engine.device.key

    @property
    def healthy(self) -> bool:
        """Whether the runtime is open and its device has not faulted, under whatever library."""
        with contextlib.suppress(RuntimeClosed):
            return self._engine.is_healthy
        return False

    def stats(self, *, reset: bool = False) -> Stats:
        """Counters since opening, or since the last call with `reset`. Any thread may ask."""
        return self._engine.stats(reset)

    def pending(self) -> tuple[PendingOperation, ...]:
        """The operations that have not settled, oldest first. Any thread may ask."""
        return self._engine.pending()

    def trace(self) -> dict[str, Any]:
        """The latest operations as a timeline. Save it with `json.dump` and open it in Perfetto."""
        if not self._options.trace:
            raise AiogpuError("trace: nothing is recorded. Open the runtime with trace=10_000.")
        return self._engine.trace()

    def __repr__(self) -> str:
        name = self._device_name if self._lifecycle is None else self.device
        return f"<aiogpu.Runtime {name}, {'open' if self.healthy else 'not usable'}>"
