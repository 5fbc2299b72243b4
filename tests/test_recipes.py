"""The recipes that are not whole programs. test_docs.py runs the others."""

import ast
import asyncio
import inspect
import re
from pathlib import Path

import anyio.from_thread
import numpy as np
import pytest
from fastapi import FastAPI, Request
from fastapi.testclient import TestClient

import aiogpu
from aiogpu.asgi import GpuMiddleware

PAGE = (Path(__file__).parents[1] / "docs" / "recipes.md").read_text()

pytestmark = pytest.mark.slow


def test_a_notebooks_runtime_lasts_from_cell_to_cell(device, monkeypatch):
    async def run_cell(cell):
        code = compile(cell, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(running := eval(code, names)):
            await running

    monkeypatch.setenv("AIOGPU_DEVICE", device)
    cells, names = re.findall(r"^```ipython\n(.*?)^```", PAGE, re.M | re.S), {}
    assert len(cells) == 2
    with asyncio.Runner() as runner:
        for cell in cells:
            runner.run(run_cell(cell))  # a task for each, on one loop
        assert names["gpu"].healthy
    assert not names["gpu"].healthy


def test_a_def_handler_reaches_the_runtime(device):
    async def round_trip(gpu, x):
        return await gpu.download(await gpu.upload(x))

    app = FastAPI()
    app.add_middleware(GpuMiddleware, runtime=lambda: aiogpu.Runtime(device))

    @app.get("/")
    def handler(request: Request):
        return anyio.from_thread.run(round_trip, request.state.gpu, np.arange(3)).tolist()

    with TestClient(app) as client:
        assert client.get("/").json() == [0, 1, 2]
