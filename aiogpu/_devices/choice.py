"""Turns a device's name into a device, without starting it."""

import functools
import os
import re

from aiogpu._checks import warn_caller
from aiogpu._devices.cpu.device import CpuDevice
from aiogpu._devices.cuda.device import cuda_device
from aiogpu._devices.cuda.discovery import auto_means_gpu
from aiogpu._devices.device import Device
from aiogpu._errors import ArgumentError

_NAME = re.compile(r"auto|cpu(:reversed)?|cuda(:\d{1,4})?", re.ASCII)


def check_name(name: object, where: str = "Runtime: device") -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ArgumentError(
            f'{where} is {name!r}. Use "auto", "cuda", "cuda:N", "cpu" or "cpu:reversed".'
        )
    return name


def choose_device(name: str) -> Device:
    if name == "auto":
        name = check_name(os.environ.get("AIOGPU_DEVICE", "").strip() or "auto", "AIOGPU_DEVICE")
    if name == "auto":
        name = "cuda" if auto_means_gpu() else _fall_back()
    if name.startswith("cpu"):
        return CpuDevice(reversed_threads=name == "cpu:reversed")
    return cuda_device(int(name.partition(":")[2] or 0))


@functools.cache  # so it warns once, but a warning that is an error stays one
def _fall_back() -> str:
    warn_caller(
        "No NVIDIA GPU was found, so aiogpu runs kernels on the CPU, which is for developing "
        "and testing. Set AIOGPU_DEVICE=cpu to choose that without this warning."
    )
    return "cpu"
