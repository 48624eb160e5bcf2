"""What the driver's and the site's ends of the connection do alike."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import socket
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from tornado.iostream import IOStream

from drmaapool.protocol.calling import Ping
from drmaapool.protocol.channel import Channel
from drmaapool.protocol.messages import Frame
from drmaapool.ssh.tunnels import TunnelMessage, Tunnels

if TYPE_CHECKING:
    from distributed.comm import Comm

T = TypeVar("T")

PING_SECONDS = 1.0
# A connection on which no byte has arrived for so many pings is taken to be broken.
_SILENT_PINGS = 20


class Request(NamedTuple):
    """Call a method of the site's service. One with a number is answered, and has a pickle."""

    method: str
    arguments: Any
    number: int | None = None


class Answer(NamedTuple):
    """What a `Request` returned or raised."""

    number: int
    value: Any
    error: BaseException | None = None


class Ended(NamedTuple):
    """The site is gone for good."""

    error: BaseException


class _Connection(IOStream):
    """A socket as a channel takes it. It notes bytes, since a packet may take minutes."""

    heard = False

    @property
    def stream(self) -> IOStream:
        return self

    def abort(self) -> None:
        self.close()

    def read_from_fd(self, buffer: bytearray | memoryview) -> int | None:
        count = super().read_from_fd(buffer)
        self.heard |= bool(count)
        return count


class Endpoint:
    """A channel over one connection after another, and the tunnels in it. Make it on its loop.

    Attributes:
        connected: Whether it has a connection that was not yet found broken.
    """

    def __init__(self, receiver: Callable[[Any, list[Frame]], None]) -> None:
        self.channel = Channel(self._receive)
        self.tunnels = Tunnels(self.channel)
        self._loop = asyncio.get_running_loop()
        self._receiver = receiver
        self._connection: _Connection | None = None

    @property
    def connected(self) -> bool:
        return self._connection is not None

    def call_soon(self, function: Callable[..., object], *arguments: object) -> None:
        """Run a function on the loop, unless that has ended. Any thread may call this."""
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(function, *arguments)

    def post_soon(self, message: object, frames: Sequence[Frame] = ()) -> None:
        """Queue a message from any thread."""
        self.call_soon(self.channel.post, message, frames)

    async def run(self, connected: socket.socket, peer_received: int) -> None:
        """Use a connection until it breaks or falls silent, and close it."""
        connection = self._connection = _Connection(connected)
        watcher = asyncio.ensure_future(self._ping(connection))
        try:
            await self.channel.run(cast("Comm", connection), peer_received)
        finally:
            watcher.cancel()
            connection.close()
            if self._connection is connection:
                self._connection = None

    async def _ping(self, connection: _Connection) -> None:
        # This counts its own turns, not the clock: a process that was stopped has not listened.
        silent = 0
        while silent < _SILENT_PINGS:
            self.channel.post(Ping())
            await asyncio.sleep(PING_SECONDS)
            silent, connection.heard = 0 if connection.heard else silent + 1, False
        connection.close()

    def _receive(self, message: object, frames: list[Frame], release: object) -> None:
        if type(message) is TunnelMessage:
            self.tunnels.receive(message, frames)
        elif type(message) is not Ping:
            self._receiver(message, frames)


async def in_own_thread(function: Callable[[], T]) -> T:
    """For a call that may never return. `asyncio.to_thread` has few threads, and joins them."""
    result: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(function())
            except Exception as error:
                result.set_exception(error)

    threading.Thread(target=run, name="drmaapool-ssh", daemon=True).start()
    return await asyncio.wrap_future(result)
