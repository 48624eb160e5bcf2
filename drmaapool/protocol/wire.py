"""A channel's packets on a dask connection.

Over TCP and TLS they are written straight to the connection's stream, since dask's own framing
and serialisation take longer than all else that a batch costs the driver.
"""

from __future__ import annotations

import contextlib
import socket
import struct
import sys
from collections.abc import Sequence
from typing import Any

from distributed.comm import Comm
from distributed.protocol import to_serialize
from distributed.protocol.utils import host_array

from drmaapool.protocol.messages import Frame

_HEADER = struct.Struct("!QII")  # acknowledged packets, size of the records, number of buffers


class Wire:
    """Any kind of dask connection. Its methods raise `OSError` once that is broken."""

    def __init__(self, comm: Comm) -> None:
        comm.allow_offload, comm.deserialize = False, True
        self._comm = comm

    async def write(self, acknowledged: int, records: bytes, buffers: Sequence[memoryview]) -> None:
        # A list, since an in-process connection does not unwrap what is in a tuple.
        await self._comm.write([acknowledged, records, *map(to_serialize, buffers)])

    async def read(self) -> tuple[int, bytes, list[Frame]]:
        acknowledged, records, *buffers = await self._comm.read()
        return acknowledged, records, buffers


class _StreamWire(Wire):
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    async def write(self, acknowledged: int, records: bytes, buffers: Sequence[memoryview]) -> None:
        head = _HEADER.pack(acknowledged, len(records), len(buffers)) + records
        if not buffers:
            self._stream.write(head)
            return
        # TLS writes 16 kB at a time, and each write would wake the other end.
        self._cork(True)
        self._stream.write(head + struct.pack(f"!{len(buffers)}Q", *map(len, buffers)))
        for buffer in buffers:
            written = self._stream.write(buffer)
        await written
        self._cork(False)

    async def read(self) -> tuple[int, bytes, list[Frame]]:
        stream = self._stream
        acknowledged, size, count = _HEADER.unpack(await stream.read_bytes(_HEADER.size))
        records = await stream.read_bytes(size) if size else b""
        sizes = struct.unpack(f"!{count}Q", await stream.read_bytes(8 * count)) if count else ()
        buffers: list[Frame] = [host_array(size) for size in sizes]
        for buffer in buffers:
            await stream.read_into(buffer)
        return acknowledged, records, buffers

    def _cork(self, corked: bool) -> None:
        if sys.platform == "linux":
            # The socket may have closed, or not be TCP.
            with contextlib.suppress(AttributeError, OSError):
                self._stream.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, corked)


def wire_for(comm: Comm) -> Wire:
    stream = getattr(comm, "stream", None)
    return Wire(comm) if stream is None else _StreamWire(stream)
