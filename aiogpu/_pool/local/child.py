"""The main program of a worker's process."""

import asyncio
import contextlib
import ctypes
import functools
import gc
import os
import signal
import socket

import cloudpickle

from aiogpu._devices.cuda.discovery import start_driver
from aiogpu._errors import AiogpuError
from aiogpu._pool.local.channel import Channel, Kind
from aiogpu._pool.pickling import Packer, Pickled
from aiogpu._pool.transport import Item, Reply, Unfinished
from aiogpu._pool.worker import Worker

# Unpickling a device array would start CUDA in the parent.
PACKER = Packer(cloudpickle.Pickler, device_arrays=False)

_PR_SET_PDEATHSIG = 1


def serve(parent: int, connection: int, memory: int, device: str) -> None:
    # Linux does the killing, since this process may be stuck in the driver or hold the GIL.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() == parent:  # or it died before that
        os.set_inheritable(connection, False)
        asyncio.run(_Server(device).run(socket.socket(fileno=connection), memory))


def print_gpu_count() -> None:
    with contextlib.suppress(AiogpuError):  # a worker will meet it too, and report it
        print(start_driver())


class _Server:
    """Turns messages into calls of the worker's methods."""

    def __init__(self, device: str) -> None:
        self._worker = Worker(device, PACKER, lambda reason: self._send(Kind.ENDED, reason))
        self._loaded, self._done = asyncio.Event(), asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    async def run(self, connection: socket.socket, memory: int) -> None:
        self._channel = Channel(
            connection, memory, in_child=True, on_message=self._handle, on_hang_up=self._on_hang_up
        )
        os.close(memory)
        self._closed = False
        await self._done.wait()

    def _handle(self, kind: int, number: int, content: Pickled) -> None:
        if kind == Kind.CALL:
            self._worker.start_call(number, content, functools.partial(self._reply, number))
        elif kind == Kind.RESUME:
            self._worker.resume(number, functools.partial(self._reply, number))
        elif kind == Kind.CANCEL:
            if not self._worker.cancel(number) and self._channel.withdraw(number):
                self._reply(number, Unfinished.CANCELLED)
        elif kind == Kind.SETTINGS:
            self._worker.load(content)
            self._loaded.set()
        else:
            job = self._open() if kind == Kind.OPEN else self._close()
            self._tasks.append(asyncio.create_task(job))

    async def _open(self) -> None:
        await self._loaded.wait()  # large settings come after a small message
        opened = await self._worker.open()
        # With PyTorch imported, each full collection would hold every call up for 0.3 s.
        gc.collect()
        gc.freeze()
        self._send(Kind.OPENED, opened)

    async def _close(self) -> None:
        failure = await self._worker.close()
        self._closed = True
        self._send(Kind.CLOSED, failure)

    def _on_hang_up(self) -> None:
        if not self._closed:
            os._exit(1)
        self._done.set()

    def _reply(self, number: int, reply: Reply) -> None:
        if isinstance(reply, Pickled):
            self._channel.send(Kind.RESULT, number, reply)
        elif isinstance(reply, Item):
            self._channel.send(Kind.ITEM, number, reply.pickled)
        else:
            self._channel.send(Kind.NO_RESULT, number, PACKER.pack(reply))

    def _send(self, kind: Kind, value: object) -> None:
        self._channel.send(kind, content=PACKER.pack(value))
