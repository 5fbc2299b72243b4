"""One child process, as its parent sees it."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping

from aiogpu._errors import WorkerLost
from aiogpu._loops.loop import resolve
from aiogpu._pool.local import child
from aiogpu._pool.local.channel import Channel, Kind, new_memory
from aiogpu._pool.pickling import Failure, Pickled, unpack
from aiogpu._pool.transport import Identity, Item, Listener, Placement, Unfinished

# A dying process closes its socket before its exit status is known. Calls wait this long for it.
_STATUS_TIMEOUT, _STATUS_TIMEOUT_WHILE_OPENING = 0.025, 5.0


def command(function: str, *args: int | str) -> list[str]:
    """Runs a function of `child` in a new interpreter, which imports from where this one does."""
    path = [each for each in sys.path if isinstance(each, str)]
    program = (
        "import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
        f"from {child.__name__} import {function}; {function}(*{args!r})"
    )
    return [sys.executable, "-u", "-c", program, *path]


class LocalProcess:
    def __init__(
        self,
        placement: Placement,
        device: str,
        environment: Mapping[str, str],
        settings: Pickled,
        listener: Listener,
    ) -> None:
        """`device` is what the child, in its `environment`, calls the placement's device."""
        self._placement, self._listener = placement, listener
        self._loop = asyncio.get_running_loop()
        self._opened: asyncio.Future[str | Failure] = self._loop.create_future()
        self._closed: asyncio.Future[Failure | None] = self._loop.create_future()
        self._exited = asyncio.Event()
        self._never_sent: list[int] = []
        self._lock = threading.Lock()
        self._popen: subprocess.Popen[bytes] | None = None
        self._killed = False
        with contextlib.ExitStack() as childs_ends, contextlib.ExitStack() as on_error:
            ours, theirs = socket.socketpair()
            on_error.enter_context(ours), childs_ends.enter_context(theirs)
            childs_ends.callback(os.close, memory := new_memory())
            self._channel = Channel(
                ours, memory, in_child=False, on_message=self._handle, on_hang_up=self._on_hang_up
            )
            on_error.callback(self._channel.close)
            descriptors = theirs.fileno(), memory
            args = command("serve", os.getpid(), *descriptors, device), environment, descriptors
            self._childs_ends = childs_ends.pop_all()
            threading.Thread(target=self._run, args=args, name="aiogpu-pool", daemon=True).start()
            on_error.pop_all()
        self._channel.send(Kind.SETTINGS, content=settings)

    def _run(self, args: list[str], environment: dict[str, str], passed: tuple[int, int]) -> None:
        """Linux kills the child when the thread that started it ends, so this one waits for it."""
        try:
            with self._childs_ends:
                # Its own session keeps Ctrl-C from the child, which the parent then closes.
                popen = subprocess.Popen(
                    args,
                    env=environment,
                    pass_fds=passed,
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,
                )
        except OSError as error:
            how = f"it could not be started ({error})"
        else:
            with self._lock:
                self._popen = popen
                if self._killed:
                    popen.kill()
            how = _describe_exit(popen.wait())
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._on_exit, how)
        # In a container whose first process is this one, the child's orphans are ours to reap.
        with contextlib.suppress(ChildProcessError):
            while self._popen is not None:
                os.waitpid(-self._popen.pid, 0)

    async def open(self) -> Identity | Failure:
        self._channel.send(Kind.OPEN)
        if isinstance(opened := await self._opened, Failure):
            return opened
        assert self._popen is not None
        device = self._placement.device
        return Identity(self._popen.pid, device if device.startswith("cuda") else opened)

    def call(self, number: int, call: Pickled) -> None:
        self._channel.send(Kind.CALL, number, call)
        if not self._channel.writable:
            self._never_sent.append(number)

    def cancel(self, number: int) -> None:
        if self._channel.withdraw(number):
            self._listener.on_reply(number, Unfinished.CANCELLED)
        else:
            self._channel.send(Kind.CANCEL, number)

    def resume(self, number: int, cancel: bool) -> None:
        if cancel:
            self._channel.send(Kind.CANCEL, number)
        self._channel.send(Kind.RESUME, number)

    async def close(self) -> Failure | None:
        self._channel.send(Kind.CLOSE)
        failure = await self._closed
        self._channel.close()
        await self.exited()  # by itself, so that its exit handlers run
        return failure

    def kill(self) -> None:
        self._channel.close()
        with self._lock:
            self._killed = True
            if self._popen is not None:
                self._popen.kill()

    async def exited(self) -> None:
        await self._exited.wait()

    def _handle(self, kind: int, number: int, content: Pickled) -> None:
        if kind == Kind.RESULT:
            self._listener.on_reply(number, content)
        elif kind == Kind.ITEM:
            self._listener.on_reply(number, Item(content))
        elif kind == Kind.NO_RESULT:
            self._listener.on_reply(number, unpack(content))
        elif kind == Kind.ENDED:
            self._listener.on_end(unpack(content))
        else:
            resolve(self._opened if kind == Kind.OPENED else self._closed, unpack(content))

    def _on_hang_up(self) -> None:
        timeout = _STATUS_TIMEOUT if self._opened.done() else _STATUS_TIMEOUT_WHILE_OPENING
        if not self._exited.is_set():
            self._loop.call_later(timeout, self._report_loss, "it died")

    def _on_exit(self, how: str) -> None:
        """A hang-up alone would not do, since the child's own children may hold the socket."""
        self._exited.set()
        while self._channel.read():
            pass
        self._report_loss(how)

    def _report_loss(self, how: str) -> None:
        while self._never_sent:
            self._listener.on_reply(self._never_sent.pop(0), Unfinished.NOT_STARTED)
        self._listener.on_end(WorkerLost(how))
        resolve(self._closed, None)


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"it exited with status {status}"
    return f"it was ended by signal {-status} ({signal.strsignal(-status)})"
