"""Calls the CPU device's entry points directly, with no pump in between."""

import ctypes
import functools
from pathlib import Path

import numpy as np

from aiogpu._devices.cpu.loader import CpuLoader
from aiogpu._program.source import Source

KERNELS = Path(__file__).parent / "cpu_kernels"


class Launch(ctypes.Structure):
    _fields_ = (
        ("parameters", ctypes.POINTER(ctypes.c_void_p)),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("dynamic_shared", ctypes.c_uint),
        ("reversed", ctypes.c_int),
        ("stop", ctypes.c_void_p),
        ("fault", ctypes.c_char * 512),
    )


class Fault(Exception):
    pass


def load(text, *names, **fields):
    return CpuLoader().load(Source(fields.pop("name", "<source>"), text, **fields), names)


@functools.cache
def load_file(name, *instances):
    """The kernels of a file in cpu_kernels/, with the template instances named."""
    source = Source(name, (KERNELS / name).read_text())
    plain = [kernel for kernel, found in source.outline.kernels.items() if not found.template]
    return CpuLoader().load(source, [*plain, *instances]).functions


def run(function, *args, **options):
    """Arrays are passed by address, ints as `int`, and NumPy scalars as they are."""
    values = [np.array(_value(arg)) for arg in args]
    call(function, (ctypes.c_void_p * len(values))(*(v.ctypes.data for v in values)), **options)


def call(function, parameters, *, grid=1, block=1, shared=0, reverse=False, stop=None):
    stop = np.zeros(1, "i4") if stop is None else stop
    launch = Launch(
        parameters,
        _triple(grid),
        _triple(block),
        shared,
        reverse,
        stop.ctypes.data,
    )
    if ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(Launch))(function.handle)(launch):
        raise Fault(launch.fault.decode())


def _value(arg):
    if isinstance(arg, np.ndarray):
        return np.uintp(arg.ctypes.data)
    return np.int32(arg) if isinstance(arg, int) else arg


def _triple(shape):
    return (*shape, 1, 1)[:3] if isinstance(shape, tuple) else (shape, 1, 1)
