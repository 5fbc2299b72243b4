"""This process's connection to Ray, which its pools share. Everything here blocks."""

import contextlib
import os
import socket
from collections.abc import Iterator

import ray

from aiogpu import AiogpuError, ArgumentError
from aiogpu._third_party.ray_internals import NO_IDLE_WORKERS, loopback_only, without_crash_reporter

_LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
_REACH_TIMEOUT = 10.0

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
        with without_crash_reporter():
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
                    **NO_IDLE_WORKERS,
                )
            return
        if host is not None:
            # Ray itself would retry for many minutes.
            socket.create_connection((host, port), _REACH_TIMEOUT).close()
        with loopback_only() if host in _LOOPBACK_HOSTS else contextlib.nullcontext():
            ray.init(address)
    except AiogpuError:
        raise
    except Exception as error:
        ray.shutdown(wait_for_processes=True)
        if address == "local":
            raise AiogpuError(f"Pool: a local Ray did not start: {error}") from error
        raise AiogpuError(
            f"Pool: cannot join Ray at {address}: {error}. Check the address, and that this "
            "machine is one of the cluster's nodes."
        ) from error
