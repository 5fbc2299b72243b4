"""Times a launch for an autotuner, on copies of the arrays that it writes."""

import contextlib
import ctypes
import functools
import statistics
import threading
from collections.abc import Callable
from typing import Any

from aiogpu._devices.cuda import driver
from aiogpu._devices.cuda.loader import CudaLoader
from aiogpu._devices.device import Device
from aiogpu._errors import LaunchError
from aiogpu._program.arguments import Arg, Pointer
from aiogpu._program.function import Function
from aiogpu._program.module import BoundKernel
from aiogpu._program.signature import Parameter
from aiogpu._pump import Work
from aiogpu._work.binding import Uses, bind_launches
from aiogpu._work.geometry import resolve_geometry
from aiogpu._work.plan import make_plan
from aiogpu._work.values import pack_value

# Runs are repeated until they add up to this, within these counts.
_ENOUGH_MILLISECONDS, _FEWEST_RUNS, _MOST_RUNS = 25.0, 3, 15
_ALIGNMENT = 256  # of an allocation. A copy starts as far past it as its original does.

_one_at_a_time = threading.Lock()


class CannotTime(Exception):
    """The launch is right, but running it for a trial is not safe. The text says why."""


class EmptyGrid(Exception):
    """The launch runs nothing, so its time would say nothing."""


def time_launch(launch: BoundKernel, function: Function, device: Device, stream: int) -> float:
    """The median of several runs, in milliseconds. Blocks."""
    plan = make_plan(launch.kernel, launch.kernel.module._source, function, device.target)
    # Only for its checks: what would be refused must not run here either.
    bind_launches(Work(launch.kernel.name), Uses(device), device.target, [("", launch, plan)])
    grid, block, shared, _ = resolve_geometry(plan, device.target, *launch[2:])
    if 0 in grid:
        raise EmptyGrid
    loader = device.library.loader
    assert isinstance(loader, CudaLoader)
    try:
        with _one_at_a_time, driver.current(loader.context), contextlib.ExitStack() as cleanup:
            trial = _Trial(device, stream, cleanup)
            values = list(map(trial.pack, function.signature.parameters, launch.args))
            trial.build(plan.function, (*grid, *block, shared), values)
            times: list[float] = []
            while len(times) < (_MOST_RUNS if sum(times) < _ENOUGH_MILLISECONDS else _FEWEST_RUNS):
                times.append(trial.run())
            return statistics.median(times)
    except driver.DriverError as error:
        if error.name == "CUDA_ERROR_OUT_OF_MEMORY":
            raise CannotTime("there is no room for a copy of the arrays that it writes.") from None
        raise LaunchError(f"{launch.kernel.name} failed while it was tuned ({error}).") from None


class _Trial:
    """A graph of the kernel between two events.

    Were they launched one by one, the time that this thread waits for the GIL would be counted.
    """

    def __init__(self, device: Device, stream: int, cleanup: contextlib.ExitStack) -> None:
        self._device, self._stream, self._cleanup = device, stream, cleanup
        self._before_each_run: list[Callable[[], object]] = []

    def pack(self, parameter: Parameter, argument: Any) -> bytes:
        wrapper = argument if isinstance(argument, Arg) else Arg(argument)
        if wrapper.writes:
            raise CannotTime("what it reaches through writes= cannot be copied.")
        if not parameter.pointer_depth:
            return pack_value(parameter, wrapper.value)
        return self._address(wrapper.value, parameter.const).to_bytes(8, "little")

    def build(self, function: Function, geometry: tuple[int, ...], values: list[bytes]) -> None:
        api = driver.api()
        buffers = [ctypes.create_string_buffer(value) for value in values]
        pointers = (ctypes.c_void_p * len(buffers))(*map(ctypes.addressof, buffers))
        node = api.CUDA_KERNEL_NODE_PARAMS()
        node.func, node.kernelParams = function.handle, ctypes.addressof(pointers)
        node.gridDimX, node.gridDimY, node.gridDimZ = geometry[:3]
        node.blockDimX, node.blockDimY, node.blockDimZ, node.sharedMemBytes = geometry[3:]

        self._events = [self._make("cuEventCreate", "cuEventDestroy", 0) for _ in range(2)]
        graph = self._make("cuGraphCreate", "cuGraphDestroy", 0)
        start = driver.call("cuGraphAddEventRecordNode", graph, None, 0, self._events[0])
        kernel = driver.call("cuGraphAddKernelNode", graph, [start], 1, node)
        driver.call("cuGraphAddEventRecordNode", graph, [kernel], 1, self._events[1])
        _set_attributes(kernel, function)
        self._executable = self._make("cuGraphInstantiate", "cuGraphExecDestroy", graph, 0)

        # As in Triton's own benchmark, every run finds the cache cold.
        size = 2 * driver.device_attribute(self._device.target.ordinal, "L2_CACHE_SIZE")
        clear = ("cuMemsetD8Async", self._allocate(size), 0, size, self._stream)
        self._before_each_run.append(functools.partial(driver.call, *clear))

    def run(self) -> float:
        for step in self._before_each_run:
            step()
        driver.call("cuGraphLaunch", self._executable, self._stream)
        driver.call("cuStreamSynchronize", self._stream)
        return float(driver.call("cuEventElapsedTime", *self._events))

    def _address(self, value: Any, read_only: bool) -> int:
        if isinstance(value, Pointer):
            if not read_only:
                raise CannotTime("the memory behind a Pointer cannot be copied.")
            return value.address
        array = None if value is None else self._device.describe(value)
        if array is None or not array.nbytes:
            return 0
        if read_only and array.on_device:
            return array.address
        start, nbytes = array.extent
        copy = self._allocate(nbytes + _ALIGNMENT) + start % _ALIGNMENT
        restore = ("cuMemcpyAsync", copy, start, nbytes, self._stream)
        self._before_each_run.append(functools.partial(driver.call, *restore))
        return copy + array.address - start

    def _allocate(self, nbytes: int) -> int:
        """In stream order, because an ordinary free waits for every running kernel."""
        memory = driver.call("cuMemAllocAsync", nbytes, self._stream)
        self._cleanup.callback(driver.api().cuMemFreeAsync, memory, self._stream)
        return int(memory)

    def _make(self, create: str, destroy: str, *arguments: object) -> Any:
        made = driver.call(create, *arguments)
        self._cleanup.callback(getattr(driver.api(), destroy), made)
        return made


def _set_attributes(node: Any, function: Function) -> None:
    names, value = driver.api().CUkernelNodeAttrID, driver.api().CUkernelNodeAttrValue()
    set_attribute = functools.partial(driver.call, "cuGraphKernelNodeSetAttribute", node)
    if function.cooperative:
        value.cooperative = 1
        set_attribute(names.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, value)
    if function.cluster is not None:
        value.clusterDim.x, value.clusterDim.y, value.clusterDim.z = function.cluster
        set_attribute(names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, value)
