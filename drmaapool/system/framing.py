"""Messages over a stream socket. A frame is an 8-byte length followed by that many bytes."""

from __future__ import annotations

import contextlib
import pickle
import select
import socket
import struct
import threading
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import asyncio

_LENGTH = struct.Struct("!Q")


def frame(payload: bytes) -> bytes:
    """The bytes to send for one payload."""
    return _LENGTH.pack(len(payload)) + payload


def read_exactly(connection: socket.socket, size: int) -> bytearray:
    """Read ``size`` bytes from a blocking socket. Raises `EOFError` if it closes first."""
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        count = connection.recv_into(rest)
        if not count:
            raise EOFError
        rest = rest[count:]
    return data


def read_frame(connection: socket.socket) -> bytearray:
    """The next payload from a blocking socket. Raises `EOFError` if it closes first."""
    (size,) = _LENGTH.unpack(read_exactly(connection, _LENGTH.size))
    return read_exactly(connection, size)


async def read_frame_async(reader: asyncio.StreamReader) -> bytes:
    """As `read_frame`, from an asyncio stream."""
    (size,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
    return await reader.readexactly(size)


def wait_readable(descriptor: int, timeout: float | None) -> bool:
    """True once a read would not block. Unlike `select.select`, it takes descriptors over 1023."""
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(None if timeout is None else timeout * 1000))


class MessageSocket:
    """Pickled messages over a socket with a trusted peer. Any thread may send; one receives."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._socket.setblocking(True)  # The user may have set a default timeout.
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        """Send a message. If the peer has died, `receive` reports that, and this does not."""
        data = frame(pickle.dumps(message))
        with self._sending, contextlib.suppress(OSError):
            self._socket.sendall(data, getattr(socket, "MSG_NOSIGNAL", 0))

    def receive(self, timeout: float | None = None) -> Any:
        """The next message. Raises `EOFError` or `TimeoutError`."""
        if timeout is not None and not wait_readable(self._socket.fileno(), timeout):
            raise TimeoutError
        try:
            payload = read_frame(self._socket)
        except OSError:
            raise EOFError from None
        return pickle.loads(payload)

    def stop_receiving(self) -> None:
        """Make `receive` end after what has arrived, even if a fork holds the other end open."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        with self._sending:
            self._socket.close()
