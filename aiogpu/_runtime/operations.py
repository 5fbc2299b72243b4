"""The operations that a runtime and a leased stream both offer."""

import abc
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Literal, ParamSpec, TypeVar, overload

import numpy as np
from numpy.typing import DTypeLike

from aiogpu._engine.admission import Admission, After, Priority
from aiogpu._engine.allocation import produce, supply_scratch
from aiogpu._engine.engine import Engine
from aiogpu._errors import ArgumentError
from aiogpu._launch.launcher import BATCH, Launcher
from aiogpu._loops.asyncio_loop import LaunchFuture
from aiogpu._program.module import Arguments, BoundKernel, Dimensions, GridFunction
from aiogpu._providers.registry import as_kernel, translate
from aiogpu._pump import Mode, Work
from aiogpu._run import run
from aiogpu._work import transfers
from aiogpu._work.arrays import Array
from aiogpu._work.device_array import DeviceArray
from aiogpu._work.rows import check_rows

P = ParamSpec("P")
T = TypeVar("T")


class Operations(abc.ABC):
    """Each method checks its arguments, queues the work and returns at once.

    The work sees what a host array held at the call, unless earlier work is still to write it.
    """

    _engine: Engine
    _launcher: Launcher

    @abc.abstractmethod
    def _admit(self, operation: str, priority: Priority, after: After) -> Admission: ...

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
        after: After = (),
    ) -> LaunchFuture[None]:
        """Run a kernel, with `size` threads or with `grid` and `block`.

        Host arrays are copied to the device, and back unless the parameter is const. A bad
        argument raises here if the kernel is loaded, and through the future if it is not yet.

        A `cooperative` launch has all its blocks resident at once. `cluster` groups the blocks.
        A Triton kernel takes `grid` alone, which may be a function, as in Triton.
        """
        admission = self._admit("launch", priority, after)
        if cooperative is not False or cluster is not None:
            kernel = as_kernel(kernel)._with_attributes(cooperative, cluster)
        launch = BoundKernel(kernel, args, size, grid, block, shared_mem)
        return self._launcher.launch(admission, translate(launch, self._engine.device))

    def launch_batch(
        self,
        launches: Iterable[BoundKernel],
        *,
        ordered: bool = True,
        priority: Priority = "normal",
        after: After = (),
    ) -> LaunchFuture[None]:
        """Run many `kernel.bind(...)` for one future. All are checked before any runs.

        With `ordered=False`, those that do not conflict may run side by side. Cancelling drops
        what has not been handed to the device.
        """
        admission = self._admit(BATCH, priority, after)
        return self._launcher.launch_batch(
            admission, launches, ordered or admission.lease is not None
        )

    @overload
    def upload(
        self, host: Any, out: None = None, *, priority: Priority = "normal", after: After = ()
    ) -> LaunchFuture[DeviceArray]: ...
    @overload
    def upload(
        self, host: Any, out: T, *, priority: Priority = "normal", after: After = ()
    ) -> LaunchFuture[T]: ...
    def upload(
        self, host: Any, out: Any = None, *, priority: Priority = "normal", after: After = ()
    ) -> LaunchFuture[Any]:
        """Copy a host array or bytes into `out` or a new device array, and resolve to that."""
        admission = self._admit("upload", priority, after)
        return self._to_device("upload", admission, self._array("upload: host", host, False), out)

    @overload
    def copy(
        self, device: Any, out: None = None, *, priority: Priority = "normal", after: After = ()
    ) -> LaunchFuture[DeviceArray]: ...
    @overload
    def copy(
        self, device: Any, out: T, *, priority: Priority = "normal", after: After = ()
    ) -> LaunchFuture[T]: ...
    def copy(
        self, device: Any, out: Any = None, *, priority: Priority = "normal", after: After = ()
    ) -> LaunchFuture[Any]:
        """Copy a device array into `out` or a new device array, and resolve to that."""
        admission = self._admit("copy", priority, after)
        return self._to_device(
            "copy", admission, self._array("copy: device", device, True, strided=True), out
        )

    @overload
    def download(
        self, device: Any, out: None = None, *, priority: Priority = "normal", after: After = ()
    ) -> LaunchFuture[np.ndarray[Any, Any]]: ...
    @overload
    def download(
        self, device: Any, out: T, *, priority: Priority = "normal", after: After = ()
    ) -> LaunchFuture[T]: ...
    def download(
        self, device: Any, out: Any = None, *, priority: Priority = "normal", after: After = ()
    ) -> LaunchFuture[Any]:
        """Copy a device array into `out` or a new NumPy array, and resolve to that."""
        admission = self._admit("download", priority, after)
        source = self._array("download: device", device, True, strided=True)
        result = np.empty(source.shape, source.dtype) if out is None else out
        target = self._array("download: out", result, False, writes=True)
        return self._copy("download", admission, source, target, result, fresh=out is None)

    def empty(
        self, shape: Any, dtype: DTypeLike = "float32", *, priority: Priority = "normal"
    ) -> LaunchFuture[DeviceArray]:
        """Allocate a device array. Running out of memory is a `LaunchError`."""

        def note_unwritten(work: Work, new: Array) -> None:
            if new.nbytes:
                allocation = self._engine.device.memory.allocation_of(new.owner)
                weakref.finalize(allocation, work.allocates(new.address, new.nbytes)).atexit = False

        return self._allocate("empty", shape, dtype, priority, note_unwritten)

    def zeros(
        self, shape: Any, dtype: DTypeLike = "float32", *, priority: Priority = "normal"
    ) -> LaunchFuture[DeviceArray]:
        """Allocate a device array of zeros."""
        return self._allocate(
            "zeros", shape, dtype, priority, lambda work, new: transfers.add_fill(work, new, b"\0")
        )

    def fill(
        self, device: Any, value: Any, *, priority: Priority = "normal", after: After = ()
    ) -> LaunchFuture[None]:
        """Set every element of a device array."""
        admission = self._admit("fill", priority, after)
        work, target = Work("fill"), self._array("fill: device", device, True, writes=True)
        transfers.add_fill(work, target, transfers.fill_pattern(target.dtype, value))
        target.record_access(work, Mode.OVERWRITE)
        return self._engine.submit(admission, work, [target.owner], target.external)

    def prefetch(
        self,
        managed: Any,
        to: Literal["device", "host"] = "device",
        *,
        priority: Priority = "normal",
        after: After = (),
    ) -> LaunchFuture[None]:
        """Move an array in managed memory to where it is about to be used."""
        admission = self._admit("prefetch", priority, after)
        if to not in ("device", "host"):
            raise ArgumentError(f'prefetch: to is {to!r}. Use "device" or "host".')
        work, array = Work("prefetch"), self._array("prefetch: managed", managed, True)
        if array.nbytes:
            self._engine.device.check_prefetch(array)
            work.prefetch(array.address, array.nbytes, to == "host")
        # As a write, so that the readers it is meant for wait for it.
        array.record_access(work, Mode.UPDATE)
        return self._engine.submit(admission, work, [array.owner], array.external)

    def run(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> LaunchFuture[T]:
        """Call `fn` on a thread, with a stream current in CuPy and PyTorch.

        Calls share one stream and one thread. Another thread steps in only while a call is
        blocked on the host. A leased stream has its own.

        Resolves to its result once its GPU work is done. Arrays among the arguments count as
        written unless wrapped in `Arg(x, access="read")`. A cancel does not stop a call that has
        begun, but keeps everything it uses alive until it ends.
        """
        return run(self._engine, self._admit("run", "normal", ()), fn, args, kwargs, "run")

    def run_inline(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> LaunchFuture[T]:
        """Like `run`, but on the loop's thread, for a function that only enqueues.

        It spares the wait for the GIL. Whatever blocks inside `fn` blocks the loop.
        """
        return run(self._engine, self._admit("run", "normal", ()), fn, args, kwargs, "loop")

    def wait(self, stream_or_event: Any) -> LaunchFuture[None]:
        """Wait for what is now on a CuPy or PyTorch stream, or for an event."""
        admission = self._admit("wait", "normal", ())
        admission.external = self._engine.external("wait: the argument", stream_or_event)
        return self._engine.submit(admission, Work("wait"), ())

    def _array(
        self,
        where: str,
        value: Any,
        on_device: bool,
        *,
        writes: bool = False,
        strided: bool = False,
    ) -> Array:
        space = self._engine.device
        return transfers.require_array(
            space, value, where, on_device=on_device, writes=writes, strided=strided
        )

    def _allocate(
        self,
        label: str,
        shape: Any,
        dtype: DTypeLike,
        priority: Priority,
        write: Callable[[Work, Array], None],
    ) -> LaunchFuture[Any]:
        admission = self._admit(label, priority, ())
        shape, dtype = transfers.array_shape(label, shape), transfers.device_dtype(label, dtype)
        return produce(self._engine, admission, label, shape, dtype, None, write)

    def _to_device(
        self, label: str, admission: Admission, source: Array, out: Any
    ) -> LaunchFuture[Any]:
        if out is not None:
            target = self._array(f"{label}: out", out, True, writes=True, strided=True)
            return self._copy(label, admission, source, target, out)

        def write(work: Work, target: Array) -> None:
            transfers.add_copy(work, label, source, target, fresh=True)

        check_rows(label, source)
        dtype = transfers.device_dtype(label, source.dtype)
        return produce(self._engine, admission, label, source.shape, dtype, source, write)

    def _copy(
        self,
        label: str,
        admission: Admission,
        source: Array,
        target: Array,
        result: Any,
        *,
        fresh: bool = False,
    ) -> LaunchFuture[Any]:
        work = Work(label)
        transfers.add_copy(work, label, source, target, fresh=fresh)
        keep = [source.owner, target.owner]
        external = source.external + target.external
        scratch = work.scratch_to_allocate
        future = self._engine.submit(admission, work, keep, external, result=result)
        if scratch:
            supply_scratch(self._engine, self._engine.held(future), scratch)
        return future
