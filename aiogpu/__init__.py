"""Await GPU work as you await a socket."""

from aiogpu._batcher import Batcher
from aiogpu._capture.axes import Axis
from aiogpu._capture.captured import Captured
from aiogpu._capture.packing import Packing
from aiogpu._capture.slots import Slot, Slots, SlotsStats
from aiogpu._devices.loader import DeviceProperties
from aiogpu._errors import (
    AiogpuError,
    ArgumentError,
    CaptureError,
    CompileError,
    DependencyError,
    DeviceFault,
    LaunchError,
    Overloaded,
    RuntimeClosed,
    WorkerLost,
)
from aiogpu._launch.graph import Copy, Graph
from aiogpu._loops.asyncio_loop import LaunchFuture
from aiogpu._pipeline import pipeline
from aiogpu._pool.base import WorkerStatus
from aiogpu._pool.local.pool import Pool
from aiogpu._program.arguments import Arg, Pointer
from aiogpu._program.module import BoundKernel, Kernel, Module
from aiogpu._providers.registry import as_kernel
from aiogpu._runtime.default import current_runtime, launch
from aiogpu._runtime.module_methods import KernelInfo
from aiogpu._runtime.runtime import Runtime
from aiogpu._runtime.stream import Stream
from aiogpu._stats import Stats
from aiogpu._tags import tag

__all__ = [
    "AiogpuError",
    "Arg",
    "ArgumentError",
    "Axis",
    "Batcher",
    "BoundKernel",
    "CaptureError",
    "Captured",
    "CompileError",
    "Copy",
    "DependencyError",
    "DeviceFault",
    "DeviceProperties",
    "Graph",
    "Kernel",
    "KernelInfo",
    "LaunchError",
    "LaunchFuture",
    "Module",
    "Overloaded",
    "Packing",
    "Pointer",
    "Pool",
    "Runtime",
    "RuntimeClosed",
    "Slot",
    "Slots",
    "SlotsStats",
    "Stats",
    "Stream",
    "WorkerLost",
    "WorkerStatus",
    "as_kernel",
    "current_runtime",
    "launch",
    "pipeline",
    "tag",
]

# Pickles and tracebacks then use the public names, which outlast any change of layout.
for _name in __all__:
    globals()[_name].__module__ = __name__
