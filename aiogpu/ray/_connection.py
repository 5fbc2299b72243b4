"""This process's connection to Ray, which its pools share. Everything here blocks."""

import contextlib
import os
import socket
from collections.abc import Iterator
from unittest import mock

import ray
from ray._private import node, ray_constants

from aiogpu import AiogpuError, ArgumentError

_LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
_REACH_TIMEOUT = 10.0

# The first is how Ray keeps to loopback on laptops. Without it, Ray swaps even an explicit
# 127.0.0.1 for the machine's outward address, which it finds by routing towards a public server.
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}

_users = 0
_opened: str | None = None
"""The address that was given to `ray.init`, if that call was ours."""


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise ArgumentError(
            f'Pool: the address is {address!r}. Use "HOST:PORT", "auto" or "local". '
            'Ray Client ("ray://") is not supported.'
        )
    return host.strip("[]"), int(port)


def check_connected() -> None:
    """Most of Ray's functions would otherwise start a new Ray, open to the network."""
    if not ray.is_initialized():
        raise AiogpuError("Ray was shut down under an open Pool. Close the pool first.")


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Connect if need be. The last user ends the connection, unless the program made it."""
    global _users, _opened
    if not ray.is_initialized():
        address = address or os.environ.get("RAY_ADDRESS") or "local"
        # Ray's crash reporter takes SIGTERM too, and aborts a server 3 s into its draining.
        with mock.patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True):
            _connect(address)
        _opened = address
    elif address not in (None, "auto", _opened, current := ray.get_runtime_context().gcs_address):
        raise ArgumentError(
            f"Pool: the address is {address!r}, but this process is already connected to Ray at "
            f"{current}. Leave the address out to use that one."
        )
    _users += 1
    try:
        yield
    finally:
        _users -= 1
        if not _users and _opened is not None:
            _opened = None
            ray.shutdown(wait_for_processes=True)


def _connect(address: str) -> None:
    host, port = (None, 0) if address in ("local", "auto") else split_address(address)
    try:
        if address == "local":
            with loopback_only():
                ray.init(
                    "local",
                    include_dashboard=False,
                    resources={"TPU": 0},  # detecting them can ask a cloud metadata server
                    # Ray would hold the GIL until it had started an idle worker for each core.
                    _system_config={
                        "enable_worker_prestart": False,
                        "prestart_worker_first_driver": False,
                    },
                )
            return
        if host is not None:
            # Ray itself would retry for many minutes.
            socket.create_connection((host, port), _REACH_TIMEOUT).close()
        with loopback_only() if host in _LOOPBACK_HOSTS else contextlib.nullcontext():
            ray.init(address)
    except Exception as error:
        ray.shutdown(wait_for_processes=True)
        if address == "local":
            raise AiogpuError(f"Pool: a local Ray did not start: {error}") from error
        raise AiogpuError(
            f"Pool: cannot join Ray at {address}: {error}. Check the address, and that this "
            "machine is one of the cluster's nodes."
        ) from error


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """Ray nodes that start within this listen on loopback and contact nothing else.

    Ray has no setting for either patch. If a release renames one, this fails before Ray starts.
    """
    before = {name: os.environ.get(name) for name in _LOOPBACK_ONLY}
    os.environ.update(_LOOPBACK_ONLY)
    try:
        # With the dashboard and usage reports both off, the API server's one remaining act is to
        # ask cloud metadata servers where it is.
        with (
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            mock.patch.object(node.Node, "start_api_server"),
        ):
            yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
