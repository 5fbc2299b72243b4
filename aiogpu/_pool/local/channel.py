"""Messages between a pool and one child process, over a socket pair and shared memory.

A small message goes through the socket. A large one is cut into chunks, which go through a ring
of shared memory, one ring each way. The receiver copies each chunk out and then frees it, so a
message of any size needs the same few chunks, the two sides copy at the same time, and neither
loop is held for more than a ringful. Small messages pass large ones, and tags take turns by chunk.

The memory is a memfd. It has no name, so Linux frees it when both processes have let go.
"""

import asyncio
import collections
import enum
import mmap
import os
import socket
import struct
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from aiogpu._pool.fair_queue import FairQueue
from aiogpu._pool.pickling import Pickled

# A ringful takes about half a millisecond to copy, and stays in the processor's cache.
_CHUNK_BYTES, _CHUNKS = 512 << 10, 4
_RING_BYTES = _CHUNK_BYTES * _CHUNKS
_MOST_INLINE_BYTES = 64 << 10
_HEADER = struct.Struct("=BBQI")  # the frame, the message's kind and number, the body's length

EMPTY = Pickled(b"", [])


class Kind(enum.IntEnum):
    SETTINGS = enum.auto()
    OPEN = enum.auto()
    CALL = enum.auto()
    RESUME = enum.auto()
    CANCEL = enum.auto()
    CLOSE = enum.auto()
    # From the child:
    OPENED = enum.auto()
    RESULT = enum.auto()
    ITEM = enum.auto()
    NO_RESULT = enum.auto()
    ENDED = enum.auto()
    CLOSED = enum.auto()


class _Frame(enum.IntEnum):
    WHOLE = enum.auto()
    BEGIN = enum.auto()  # its body has the sizes of a large message's parts
    CHUNK = enum.auto()
    FREE = enum.auto()
    ABANDON = enum.auto()


@dataclass(slots=True)
class _Large:
    kind: int
    content: Pickled
    chunks_left: collections.deque[memoryview] | None = None
    """None until it has begun."""


def new_memory() -> int:
    descriptor = os.memfd_create("aiogpu-pool")
    os.ftruncate(descriptor, 2 * _RING_BYTES)
    return descriptor


class Channel:
    def __init__(
        self,
        connection: socket.socket,
        memory: int,
        *,
        in_child: bool,
        on_message: Callable[[int, int, Pickled], None],
        on_hang_up: Callable[[], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._socket, self._on_message, self._on_hang_up = connection, on_message, on_hang_up
        shared = memoryview(mmap.mmap(memory, 2 * _RING_BYTES))
        rings = [_chunks([shared[:_RING_BYTES]]), _chunks([shared[_RING_BYTES:]])]
        self._ring_out, self._ring_in = reversed(rings) if in_child else rings
        self._free_chunks = _CHUNKS
        self._to_send = FairQueue[_Large]()
        self._receiving: dict[int, _Large] = {}
        self._unwritten, self._unparsed = bytearray(), bytearray()
        self._read_buffer = memoryview(bytearray(2 * _MOST_INLINE_BYTES))
        self.writable = True
        """False once the other side is known to be gone."""
        connection.setblocking(False)
        self._loop.add_reader(connection.fileno(), self.read)

    def send(self, kind: Kind, number: int = 0, content: Pickled = EMPTY) -> None:
        if not content.buffers and len(content.data) <= _MOST_INLINE_BYTES:
            self._write(_Frame.WHOLE, kind, number, bytes(content.data))
        elif self.writable:
            self._to_send.add(content.tag, number, _Large(kind, content))
            self._send_chunks()

    def withdraw(self, number: int) -> bool:
        """Whether a message with this number was still on its way. It then never arrives."""
        if was_unsent := self._to_send.remove(number):
            self._write(_Frame.ABANDON, number=number)
        return was_unsent

    def _send_chunks(self) -> None:
        while self._free_chunks and self._to_send:
            number, message = self._to_send.next_in_turn()
            if message.chunks_left is None:
                parts = _parts(message.content)
                message.chunks_left = _chunks(parts)
                sizes = array("Q", map(len, parts))
                self._write(_Frame.BEGIN, message.kind, number, sizes.tobytes())
            chunk = message.chunks_left.popleft()
            self._ring_out[0][: len(chunk)] = chunk
            self._ring_out.rotate(-1)
            self._free_chunks -= 1
            self._write(_Frame.CHUNK, number=number)
            if not message.chunks_left:
                self._to_send.remove(number)

    def _write(self, frame: _Frame, kind: int = 0, number: int = 0, body: bytes = b"") -> None:
        if self.writable:
            waiting = bool(self._unwritten)
            self._unwritten += _HEADER.pack(frame, kind, number, len(body)) + body
            if not waiting and not self._flush():
                self._loop.add_writer(self._socket.fileno(), self._on_writable)

    def _on_writable(self) -> None:
        if self._flush():
            self._loop.remove_writer(self._socket.fileno())

    def _flush(self) -> bool:
        try:
            del self._unwritten[: self._socket.send(self._unwritten, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:  # `read` reports this, after what the other side last said
            self.writable = False
            self._unwritten.clear()
        return not self._unwritten

    def read(self) -> bool:
        """Handle what has arrived. Returns whether there was anything."""
        try:
            count = self._socket.recv_into(self._read_buffer)
        except BlockingIOError:
            return False
        except OSError:
            count = 0
        if not count:
            self.close()
            self._on_hang_up()
            return False
        data = self._unparsed
        data += self._read_buffer[:count]
        while len(data) >= _HEADER.size:
            frame, kind, number, length = _HEADER.unpack_from(data)
            if len(data) < (end := _HEADER.size + length):
                break
            body = bytes(data[_HEADER.size : end])
            del data[:end]
            self._on_frame(frame, kind, number, body)
        return True

    def _on_frame(self, frame: int, kind: int, number: int, body: bytes) -> None:
        if frame == _Frame.WHOLE:
            self._on_message(kind, number, Pickled(body, []))
        elif frame == _Frame.BEGIN:
            data, *buffers = (np.empty(size, np.uint8) for size in array("Q", body))
            content = Pickled(data.data, buffers)
            self._receiving[number] = _Large(kind, content, _chunks(_parts(content)))
        elif frame == _Frame.CHUNK:
            self._receive_chunk(number)
        elif frame == _Frame.FREE:
            self._free_chunks += 1
            self._send_chunks()
        else:
            self._receiving.pop(number, None)

    def _receive_chunk(self, number: int) -> None:
        message = self._receiving[number]
        assert message.chunks_left is not None
        chunk = message.chunks_left.popleft()
        chunk[:] = self._ring_in[0][: len(chunk)]
        self._ring_in.rotate(-1)
        self._write(_Frame.FREE)
        if not message.chunks_left:
            del self._receiving[number]
            self._on_message(message.kind, number, message.content)

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()
        self.writable = False
        self._receiving.clear()
        # Dropping the last view of the shared memory unmaps it.
        for each in (self._ring_in, self._ring_out, self._to_send, self._unwritten, self._unparsed):
            each.clear()


def _parts(content: Pickled) -> list[memoryview]:
    return [memoryview(content.data), *(each.data for each in content.buffers)]


def _chunks(parts: Iterable[memoryview]) -> collections.deque[memoryview]:
    return collections.deque(
        part[start : start + _CHUNK_BYTES]
        for part in parts
        for start in range(0, len(part), _CHUNK_BYTES)
    )
