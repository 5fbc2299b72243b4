"""The runtime's methods for modules: loading, reloading, inspecting, and their globals."""

import functools
import time
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from aiogpu._devices.library import Global
from aiogpu._devices.loader import DeviceProperties
from aiogpu._engine.engine import Engine
from aiogpu._errors import ArgumentError
from aiogpu._launch.loading import PlanRequest
from aiogpu._program.module import Dimensions, Module
from aiogpu._program.signature import Signature
from aiogpu._providers.registry import as_kernel, as_module
from aiogpu._pump import IssueMode, Mode, Plan, Work
from aiogpu._runtime import watching
from aiogpu._work.arrays import Array
from aiogpu._work.elements import check_array
from aiogpu._work.geometry import Triple, resident_blocks, resolve_geometry
from aiogpu._work.plan import Target
from aiogpu._work.transfers import add_copy, device_dtype, require_array
from aiogpu._work.values import Mismatch


@dataclass(frozen=True, slots=True)
class KernelInfo:
    """A loaded kernel's signature and what it needs of the device. Sizes are in bytes."""

    signature: Signature
    registers: int
    static_shared: int
    max_dynamic_shared: int
    local_bytes: int
    max_threads: int
    occupancy: float
    """The share of a multiprocessor's threads that the block chosen by `size=` can fill."""
    _plan: Plan = field(repr=False, compare=False)
    _target: Target = field(repr=False, compare=False)

    def geometry(self, size: Dimensions) -> tuple[Triple, Triple]:
        """The grid and the block that `size=` would choose."""
        return resolve_geometry(self._plan, self._target, size, None, None, 0)[:2]

    def resident_blocks(self, block: Dimensions, shared_mem: int = 0) -> int:
        """How many such blocks the device holds at once, which is the largest cooperative grid."""
        return resident_blocks(self._plan, self._target, block, shared_mem)


class ModuleMethods:
    """A cancel of any of these returns at once, and leaves the compile to finish for others."""

    _engine: Engine

    @property
    def properties(self) -> DeviceProperties:
        """The device's name and limits."""
        return self._engine.device.library.loader.properties

    async def load(self, module: Any) -> None:
        """Compile and load a module, so that no launch has to wait for that."""
        self._engine.check_usable("load")
        module, device, asked_at = as_module(module), self._engine.device, time.monotonic()
        await self._engine.loaders.call(
            lambda: PlanRequest(device.library.load(module, asked_at)).load(device), module
        )

    async def unload(self, module: Any = None) -> None:
        """Forget a module, or all modules, on this device. Work in flight ends first."""
        self._engine.check_usable("unload")
        chosen = None if module is None else as_module(module)
        await self._engine.loaders.call(lambda: self._engine.device.library.unload(chosen), chosen)

    async def reload(self, module: Module, source: str | bytes | None = None) -> None:
        """Replace a module's code with `source`, or with what its file now holds.

        Work already submitted ends on the old code. After a `CompileError` that still serves.
        Globals keep the values that they were given.
        """
        self._engine.check_usable("reload")
        engine, module = self._engine, as_module(module)
        prepare = functools.partial(engine.device.library.prepare_reload, module, source)
        while True:
            reload = await engine.loaders.call(prepare, module)
            warm = [
                each for each in (*module._kernels.values(),) if engine.device.key in each._plans
            ]
            # No launch comes between the swap and the copy, since both are in one turn of the loop.
            admission = engine.admit("reload", "normal", (), None) if reload.copies else None
            if reload.swap():
                break
        if admission is not None:
            work = Work("reload")
            for copy in reload.copies:
                work.copy(*copy)
            work.order_on(module, Mode.OVERWRITE)
            work.issue_mode = IssueMode.WHOLE
            engine.submit(admission, work, [module, reload.old, reload.fresh])
        await PlanRequest(warm).wait(engine)

    async def watch(self, module: Module) -> None:
        """Reload a module whenever its file or a header changes, until cancelled.

        A broken edit is logged. Needs the watchfiles package.
        """
        self._engine.check_usable("watch")
        await watching.watch(self._engine, self.reload, as_module(module))

    async def inspect(self, kernel: Any) -> KernelInfo:
        """Load a kernel and describe it."""
        self._engine.check_usable("inspect")
        kernel = as_kernel(kernel)
        plan = (await PlanRequest([kernel]).wait(self._engine))[kernel]
        function = plan.function
        await self._engine.loaders.call(function.residency)
        return KernelInfo(
            function.signature,
            function.registers,
            function.static_shared,
            function.max_dynamic_shared,
            function.local_bytes,
            function.max_threads,
            function.occupancy,
            plan,
            self._engine.device.target,
        )

    async def read_global(self, module: Any, name: str, dtype: DTypeLike) -> np.ndarray[Any, Any]:
        """A `__device__` or `__constant__` variable as a flat array, after earlier launches."""
        element = device_dtype("read_global", dtype)
        module, found = await self._symbol("read_global", module, name)
        nbytes = found.nbytes
        if nbytes % element.itemsize:
            raise ArgumentError(
                f"read_global: {name} has {nbytes} bytes, which is not a whole number of "
                f"{element}. Pass its own type."
            )
        result = np.empty(nbytes // element.itemsize, element)
        host = require_array(self._engine.device, result, "read_global", on_device=False)
        variable = _as_array(f"read_global: the result for {name}", found, host)
        await self._copy_global("read_global", module, variable, host)
        return result

    async def write_global(self, module: Any, name: str, value: Any) -> None:
        """Set a `__device__` or `__constant__` variable, after earlier launches.

        `value` is a NumPy scalar or array, or bytes, of just the variable's type and size.
        """
        if isinstance(value, np.generic):
            value = np.asarray(value)
        elif isinstance(value, int | float | complex):
            raise ArgumentError(
                f"write_global: a Python number does not show that it has the type of {name}. Pass "
                "a NumPy scalar, such as np.int32(...) or np.float32(...)."
            )
        host = require_array(self._engine.device, value, "write_global: value", on_device=False)
        copy = host.owner.copy()  # the caller may refill its array while the module loads
        host = replace(host, owner=copy, address=copy.ctypes.data, strides=None)
        module, found = await self._symbol("write_global", module, name)
        if host.nbytes != found.nbytes:
            raise ArgumentError(
                f"write_global: {name} has {found.nbytes} bytes, but the {host.dtype} value has "
                f"{host.nbytes}. Convert it to the variable's type and length."
            )
        variable = _as_array(f"write_global: the value for {name}", found, host)
        found.written.add(name)
        await self._copy_global("write_global", module, host, variable)

    async def _symbol(self, where: str, module: Any, name: str) -> tuple[Module, Global]:
        self._engine.check_usable(where)
        chosen, library = as_module(module), self._engine.device.library
        while True:
            found = await self._engine.loaders.call(lambda: library.symbol(chosen, name), chosen)
            if found.source is chosen._source:  # or else a reload has come in between
                return chosen, found

    async def _copy_global(self, label: str, module: Module, source: Array, target: Array) -> None:
        admission, work = self._engine.admit(label, "normal", (), None), Work(label)
        add_copy(work, label, source, target)
        # Every launch reads this byte, which stands for all of its module's globals.
        work.order_on(module, Mode.OVERWRITE)
        await self._engine.submit(admission, work, [module, source.owner, target.owner])


def _as_array(where: str, variable: Global, like: Array) -> Array:
    """The variable as an array like the host's, whose type must fit. Bytes fit any type."""
    if variable.pointer is not None and like.dtype != np.uint8:
        try:
            check_array(variable.pointer, like)
        except Mismatch as mismatch:
            raise ArgumentError(f"{where} {mismatch}") from None
    return Array(variable.owner, variable.address, like.shape, None, like.native_dtype, True)
