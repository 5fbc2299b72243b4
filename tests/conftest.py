"""Runs each test that takes `gpu` or `device` on both devices, and each async one on every loop.

Mark a test `anyio` for asyncio, uvloop and trio, or `asyncio` for the first two. Anything that
reaches a loop's exception handler, or that aiogpu logs as a warning, fails the test unless the
test takes `caplog`.
"""

import asyncio
import logging
import os

import pytest
import uvloop

import aiogpu
from aiogpu._devices.cuda.discovery import gpu_present
from aiogpu.testing import Latch

os.environ.pop("AIOGPU_DEVICE", None)


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail if there is no GPU")
    parser.addoption("--quick", action="store_true", help="no slow tests, GPU, uvloop or trio")


def pytest_configure(config):
    if config.getoption("--require-gpu") and not gpu_present():
        raise pytest.UsageError("--require-gpu: this machine has no NVIDIA GPU")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        config.hook.pytest_deselected(items=[item for item in items if not is_quick(item)])
        items[:] = filter(is_quick, items)
    if not gpu_present():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


def is_quick(item):
    if item.get_closest_marker("slow") or item.get_closest_marker("gpu"):
        return False
    return not (hasattr(item, "callspec") and {"uvloop", "trio"} & {*item.callspec.id.split("-")})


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


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
async def gpu(device):
    """An open runtime, for `anyio` tests. An `asyncio` test opens its own on `device`."""
    async with aiogpu.Runtime(device, close_timeout=30) as runtime:
        yield runtime


@pytest.fixture
async def latch(gpu):
    async with Latch(gpu) as latch:
        yield latch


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
