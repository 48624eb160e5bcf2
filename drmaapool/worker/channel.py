"""The connection that a job opens to the driver, beside dask's own.

Functions, large inputs and results travel here, so the driver never dials a node.
"""

from __future__ import annotations

import itertools
import pickle
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from distributed.comm import Comm, CommClosedError
from distributed.protocol import to_serialize
from tornado.iostream import StreamClosedError

from drmaapool.worker.messages import Frame
from drmaapool.worker.packing import LARGE_FRAME

# A large message goes in parcels. A job then never holds a second copy of a large result, and
# small messages pass in between.
_PARCEL = 8 * 1024**2


class _Arrival:
    """A message whose frames are still coming."""

    def __init__(self, head: bytes) -> None:
        self.message, self._sizes = pickle.loads(head)
        self.frames: list[Frame] = []
        self._partial: bytearray | None = None
        self._filled = 0

    @property
    def complete(self) -> bool:
        return len(self.frames) == len(self._sizes)

    def add(self, piece: Frame) -> None:
        size = self._sizes[len(self.frames)]
        if len(piece) == size:
            self.frames.append(piece)
            return
        if self._partial is None:
            self._partial, self._filled = bytearray(size), 0
        memoryview(self._partial)[self._filled : self._filled + len(piece)] = piece
        self._filled += len(piece)
        if self._filled == size:
            self.frames.append(self._partial)
            self._partial = None


class Channel:
    """Messages with frames of any size, in both directions, over one dask connection.

    Attributes:
        heard: When anything last arrived, on the monotonic clock.
    """

    def __init__(self, comm: Comm) -> None:
        comm.allow_offload, comm.deserialize = False, True
        self.comm = comm
        self.heard = time.monotonic()
        self._ids = itertools.count()
        self._arrivals: dict[int, _Arrival] = {}

    async def send(self, message: object, frames: Sequence[Frame] = ()) -> None:
        """Send a message. A closed channel is for `receive` to report."""
        pieces = (
            memoryview(frame)[start : start + _PARCEL]
            for frame in frames
            for start in range(0, len(frame), _PARCEL)
        )

        async def read(size: int) -> Frame:
            return next(pieces)

        await self.relay(message, [len(frame) for frame in frames], read)

    async def relay(
        self, message: object, sizes: list[int], read: Callable[[int], Awaitable[Frame]]
    ) -> None:
        """Send a message whose frames, none of them empty, are read piece by piece."""
        number = next(self._ids)
        head: bytes | None = pickle.dumps((message, sizes))
        pieces: list[object] = []
        weight = 0
        for size in sizes:
            for start in range(0, size, _PARCEL):
                if weight >= _PARCEL:
                    await self._write(number, head, pieces, drain=True)
                    head, pieces, weight = None, [], 0
                try:
                    piece = await read(min(_PARCEL, size - start))
                except (EOFError, OSError):
                    await self._write(number, None, None, drain=False)
                    raise
                weight += len(piece)
                large = len(piece) >= LARGE_FRAME
                pieces.append(to_serialize(memoryview(piece)) if large else bytes(piece))
        await self._write(number, head, pieces, drain=weight >= _PARCEL)

    async def _write(self, number: int, head: bytes | None, pieces: object, drain: bool) -> None:
        try:
            await self.comm.write((number, head, pieces))
            stream = getattr(self.comm, "stream", None)
            if drain and stream is not None:
                await stream.write(b"")
        except (CommClosedError, StreamClosedError):
            pass

    async def receive(self) -> tuple[Any, list[Frame]]:
        """The next whole message and its frames. Raises `CommClosedError` at the end."""
        while True:
            number, head, pieces = await self.comm.read()
            self.heard = time.monotonic()
            if pieces is None:
                self._arrivals.pop(number, None)
                continue
            arrival = self._arrivals.pop(number) if head is None else _Arrival(head)
            for piece in pieces:
                arrival.add(piece)
            if arrival.complete:
                return arrival.message, arrival.frames
            self._arrivals[number] = arrival
