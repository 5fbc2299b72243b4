"""Every use of Ray's private names. Ray has no public setting for any of these.

If a release renames one, this fails before Ray starts. `pyproject.toml` caps Ray's version at the
newest that these were checked against.
"""

import contextlib
import functools
import importlib
import os
from collections.abc import Iterator
from typing import Any

import ray

from aiogpu._errors import AiogpuError

# The first is how Ray keeps to loopback on laptops. Without it, Ray swaps even an explicit
# 127.0.0.1 for the machine's outward address, which it finds by routing towards a public server.
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}

# For `ray.init`, which would hold the GIL until it had started an idle worker for each core.
NO_IDLE_WORKERS: dict[str, Any] = {
    "_system_config": {"enable_worker_prestart": False, "prestart_worker_first_driver": False}
}


def without_crash_reporter() -> contextlib.AbstractContextManager[None]:
    """Ray's crash reporter takes SIGTERM too, and aborts a server 3 s into its draining."""
    return _replaced("ray._private.ray_constants", "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True)


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """Ray nodes that start within this listen on loopback and contact nothing else."""
    before = {name: os.environ.get(name) for name in _LOOPBACK_ONLY}
    os.environ.update(_LOOPBACK_ONLY)
    try:
        # With the dashboard and usage reports both off, the API server's one remaining act is to
        # ask cloud metadata servers where it is.
        with (
            _replaced("ray._private.ray_constants", "ENABLE_RAY_CLUSTER", False),
            _replaced("ray._private.node", "Node.start_api_server", lambda *_, **__: None),
        ):
            yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _replaced(module: str, path: str, value: object) -> Iterator[None]:
    *parents, name = path.split(".")
    try:
        owner = functools.reduce(getattr, parents, importlib.import_module(module))
        original = getattr(owner, name)
    except (ImportError, AttributeError) as error:
        raise AiogpuError(
            f"Pool: Ray {ray.__version__} has no {module}.{path}, which aiogpu needs in order to "
            'connect safely. Install the version that "aiogpu[ray]" asks for, or call ray.init '
            "yourself."
        ) from error
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
