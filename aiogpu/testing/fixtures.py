"""A pytest plugin. Enable it with `pytest_plugins = ["aiogpu.testing.fixtures"]`.

A runtime must open on the loop of the test that uses it. anyio's plugin and pytest-asyncio each
run only fixtures that were declared their way, and the latter has a loop for each scope. So each
public fixture has a hidden twin for every case, and picks the one that suits the test.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

import pytest

from aiogpu import Runtime
from aiogpu.testing import Latch

try:
    import pytest_asyncio
except ImportError:
    _LOOP_SCOPES: tuple[Any, ...] = ()
else:
    _LOOP_SCOPES = ("function", "class", "module", "package", "session")

__all__ = ["cpu_runtime", "latch", "reversed_runtime"]

_Opener = Callable[[pytest.FixtureRequest], AbstractAsyncContextManager[object]]
# So that a kernel which never ends does not hang the suite.
_CLOSE_TIMEOUT = 10.0


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "aiogpu(**options): Runtime options for aiogpu's fixtures")


@pytest.fixture
def cpu_runtime(request: pytest.FixtureRequest) -> Any:
    """An open runtime on the CPU device. `@pytest.mark.aiogpu(...)` sets its options."""
    return _twin(request, "cpu_runtime")


@pytest.fixture
def reversed_runtime(request: pytest.FixtureRequest) -> Any:
    """Like `cpu_runtime`, but a block's threads run last to first, to expose a missing barrier."""
    return _twin(request, "reversed_runtime")


@pytest.fixture
def latch(request: pytest.FixtureRequest, cpu_runtime: Runtime) -> Any:
    """A `Latch` on `cpu_runtime`, released when the test ends."""
    return _twin(request, "latch")


def _twin(request: pytest.FixtureRequest, name: str) -> Any:
    if "anyio_backend" in request.fixturenames:
        return request.getfixturevalue(f"_aiogpu_{name}_anyio")
    marker = request.node.get_closest_marker("asyncio")
    if marker is None or not _LOOP_SCOPES:
        pytest.fail(
            f"{name} needs an async test. Mark it with pytest.mark.anyio, or install "
            "pytest-asyncio and mark it with pytest.mark.asyncio.",
            pytrace=False,
        )
    scope = marker.kwargs.get("loop_scope") or request.config.getini(
        "asyncio_default_test_loop_scope"
    )
    return request.getfixturevalue(f"_aiogpu_{name}_{scope}")


def _declare_twins(name: str, opener: _Opener) -> None:
    def new_twin() -> Any:  # a function each, since pytest-asyncio marks the one it is given
        async def twin(request: pytest.FixtureRequest) -> AsyncIterator[object]:
            async with opener(request) as value:
                yield value

        return twin

    globals()[f"_aiogpu_{name}_anyio"] = pytest.fixture(new_twin())
    for scope in _LOOP_SCOPES:
        globals()[f"_aiogpu_{name}_{scope}"] = pytest_asyncio.fixture(new_twin(), loop_scope=scope)


def _runtime(device: str, request: pytest.FixtureRequest) -> Runtime:
    options: dict[str, Any] = {"close_timeout": _CLOSE_TIMEOUT}
    for marker in reversed(list(request.node.iter_markers("aiogpu"))):  # the closest wins
        if marker.args or "device" in marker.kwargs:
            pytest.fail(
                "pytest.mark.aiogpu takes Runtime's keyword options, such as max_pending=4. The "
                "fixture chooses the device.",
                pytrace=False,
            )
        options.update(marker.kwargs)
    return Runtime(device, **options)


_declare_twins("cpu_runtime", lambda request: _runtime("cpu", request))
_declare_twins("reversed_runtime", lambda request: _runtime("cpu:reversed", request))
_declare_twins("latch", lambda request: Latch(request.getfixturevalue("cpu_runtime")))
