"""Runs each test that takes `gpu` or `device` on both devices.

"pooled" is the CPU device with a GPU's rules for memory, and runs on asyncio alone.

An async test runs on asyncio. With the mark `every_loop`, an `anyio` test also runs on uvloop and
trio, and an `asyncio` test on uvloop. A test gets that mark by itself if its name or its file's
says that it is about waiting, cancelling or closing.

Anything that reaches a loop's exception handler, or that aiogpu logs as a warning, fails the test
unless the test takes `caplog`.
"""

import asyncio
import logging
import os
import re
import sys

import numpy as np
import pytest
import uvloop
from support.busy import kept_busy
from support.kernels import MODULE

import aiogpu
from aiogpu._devices.cuda.discovery import gpu_present
from aiogpu.testing import Latch

os.environ.pop("AIOGPU_DEVICE", None)

ABOUT_THE_LOOP = re.compile(
    r"/(asgi|loops|pool|service)/|test_(batcher|leased_streams|overload|pipeline|run_threads)"
    r"|awaits|cancel|close|closing|context|drain|task|timeout|wakes|watch"
)


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail if there is no GPU")
    parser.addoption("--quick", action="store_true", help="no slow tests, GPU, uvloop or trio")


def pytest_configure(config):
    if config.getoption("--require-gpu") and not gpu_present():
        raise pytest.UsageError("--require-gpu: this machine has no NVIDIA GPU")


def pytest_ignore_collect(collection_path, config):
    """Importing PyTorch and its like would take most of the quick run's minute."""
    if config.getoption("--quick") and collection_path.match("test_*.py"):
        whole_file = r"^(\w+ = )?pytest\.importorskip|^pytestmark = .*\bslow\b"
        return bool(re.search(whole_file, collection_path.read_text(), re.MULTILINE)) or None


@pytest.hookimpl(tryfirst=True)  # so that -m sees the marks
def pytest_collection_modifyitems(config, items):
    for item in items:
        if ABOUT_THE_LOOP.search(item.nodeid.partition("[")[0]):
            item.add_marker(pytest.mark.every_loop)
        if "torch" in item.fixturenames:
            item.add_marker(pytest.mark.torch)
        if {"cp", "cupy"} & {*item.fixturenames, *vars(item.module)}:
            item.add_marker(pytest.mark.cupy)
    items[:] = filter(needs_its_loop, items)
    if config.getoption("--quick"):
        config.hook.pytest_deselected(items=[item for item in items if not is_quick(item)])
        items[:] = filter(is_quick, items)
    if not gpu_present():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


def pytest_collection_finish():
    """Without a GPU, the first thread to compile in PyTorch 2.11 owns a guard that all others use.

    They crash once that thread has ended, so this has the main thread be the first.
    """
    if (torch := sys.modules.get("torch")) and torch.version.cuda and not gpu_present():
        torch._C._ensureCUDADeviceGuardSet()


def needs_its_loop(item):
    if not on_another_loop(item):
        return True
    return item.get_closest_marker("every_loop") and "pooled" not in ids(item)


def is_quick(item):
    if any(map(item.get_closest_marker, ["slow", "gpu", "torch", "cupy"])):
        return False
    return not on_another_loop(item) and "pooled" not in ids(item)


def on_another_loop(item):
    return bool({"uvloop", "trio"} & ids(item))


def ids(item):
    return {*item.callspec.id.split("-")} if hasattr(item, "callspec") else set()


def pytest_asyncio_loop_factories():
    return {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}


@pytest.fixture(
    params=[
        pytest.param("asyncio", id="asyncio"),
        pytest.param(("asyncio", {"use_uvloop": True}), id="uvloop"),
        pytest.param("trio", id="trio"),
    ]
)
def anyio_backend(request):
    return request.param


@pytest.fixture(params=["cpu", "pooled", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param != "pooled":
        return request.param
    from support.pooled_cpu import pool_the_cpu_device

    pool_the_cpu_device(monkeypatch)
    return "cpu"


@pytest.fixture
async def gpu(device):
    """An open runtime, for `anyio` tests. An `asyncio` test opens its own on `device`."""
    async with aiogpu.Runtime(device, close_timeout=30) as runtime:
        yield runtime


@pytest.fixture
async def latch(gpu):
    if gpu.device != "cpu":  # where a load would wait for the latch
        await gpu.load(MODULE)
    async with Latch(gpu) as latch:
        yield latch


@pytest.fixture
async def busy(gpu):
    async with kept_busy(gpu):
        yield


@pytest.fixture
def cp():
    """Taking it marks a test `cupy`."""
    return pytest.importorskip("cupy")


@pytest.fixture
def numba_cuda(monkeypatch):
    # numba-cuda still names this, which NumPy has removed.
    monkeypatch.setattr(np, "row_stack", np.vstack, raising=False)
    return pytest.importorskip("numba.cuda")


@pytest.fixture
def torch(device):
    """Taking it marks a test `torch`."""
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch for CUDA")
    return torch


@pytest.fixture(autouse=True)
def nothing_is_logged(request):
    records = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = records.append
    loggers = [logging.getLogger(name) for name in ("aiogpu", "asyncio")]
    for logger in loggers:
        logger.addHandler(handler)
    yield
    for logger in loggers:
        logger.removeHandler(handler)
    if "caplog" not in request.fixturenames:
        assert [record.getMessage() for record in records] == []
