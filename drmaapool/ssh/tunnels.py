"""TCP connections inside the channel, for dask's client and the dashboard.

They outlast a break of ssh, as the channel does, and need no port forwarding from its server.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
from collections.abc import Awaitable
from typing import NamedTuple

from drmaapool.jobs.addresses import LOOPBACK
from drmaapool.protocol.channel import Channel
from drmaapool.protocol.messages import Frame

_CHUNK = 128 * 1024

Address = tuple[str, int]
_Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class TunnelMessage(NamedTuple):
    """The frame is data, and no frame is the end. With ``target``, first connect to that."""

    number: int
    target: Address | None = None


class Tunnels:
    """One end of all tunnels. Use it on the channel's loop."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._numbers = itertools.count()
        self._arrived: dict[int, asyncio.Queue[list[Frame]]] = {}
        self._tasks: set[asyncio.Future[None]] = set()
        self._servers: list[asyncio.Server] = []

    async def listen(self, target: Address, port: int = 0) -> int:
        """Lead a port on this host's loopback to an address of the other end's. Return the port."""
        server = await asyncio.start_server(functools.partial(self._accept, target), LOOPBACK, port)
        self._servers.append(server)
        return int(server.sockets[0].getsockname()[1])

    def receive(self, message: TunnelMessage, frames: list[Frame]) -> None:
        if message.target:
            self._start(TunnelMessage(message.number), asyncio.open_connection(*message.target))
        if arrived := self._arrived.get(message.number):
            arrived.put_nowait(frames)

    def close(self) -> None:
        for server in self._servers:
            server.close()
        for task in self._tasks:
            task.cancel()

    def _accept(
        self, target: Address, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        # The target goes with the first data. If it refused sooner, a TLS client could find its
        # connection closed before the handshake, which dask does not survive.
        self._start(TunnelMessage(next(self._numbers), target), asyncio.sleep(0, (reader, writer)))

    def _start(self, first: TunnelMessage, connecting: Awaitable[_Streams]) -> None:
        self._arrived[first.number] = asyncio.Queue()
        self._tasks.add(task := asyncio.ensure_future(self._serve(first, connecting)))
        task.add_done_callback(self._tasks.discard)

    async def _serve(self, first: TunnelMessage, connecting: Awaitable[_Streams]) -> None:
        number = first.number
        try:
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                reader, writer = await connecting
                stack.callback(writer.close)
                stack.callback(asyncio.ensure_future(self._send(first, reader)).cancel)
                while frames := await self._arrived[number].get():
                    writer.write(frames[0])
                    await writer.drain()
        finally:
            del self._arrived[number]
            self._channel.post(TunnelMessage(number))

    async def _send(self, message: TunnelMessage, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(OSError):
            while data := await reader.read(_CHUNK):
                self._channel.post(message, [data])
                message = TunnelMessage(message.number)
                await self._channel.wait_for_room()
        self._arrived[message.number].put_nowait([])
