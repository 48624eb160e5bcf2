"""Messages in both directions, each delivered once and in order, though connections break.

A channel sends numbered packets over a dask connection, and keeps each until the other end has
acknowledged it. On a new connection both ends say how many they have had, and the rest are sent
again. Large frames go in pieces, so what is kept stays small and other messages pass in between.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import pickle
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from distributed.comm import Comm

from drmaapool.protocol.budget import ByteBudget
from drmaapool.protocol.messages import Frame
from drmaapool.protocol.packing import LARGE_FRAME, SMALL_MESSAGE, size_of
from drmaapool.protocol.wire import Wire, wire_for

Receiver = Callable[[Any, list[Frame], Callable[[], None] | None], None]
"""Takes a message, its frames, and what to call, if anything, once they are dealt with."""

_PIECE = 8 * 1024**2
# No more is sent while this many bytes wait for their acknowledgement.
_WINDOW = 2 * _PIECE
# After this many packets or bytes, an acknowledgement does not wait for a message to travel with.
_ACKNOWLEDGE_PACKETS = 64
_ACKNOWLEDGE_BYTES = 1024**2


class _Head(NamedTuple):
    """Announces a message whose frames follow in pieces; with ``asks``, after a `_Grant`."""

    number: int
    message: Any
    sizes: list[int]
    asks: bool


class _Grant(NamedTuple):
    number: int


class _Piece(NamedTuple):
    """The next piece of a message, in the frames. With no frame, the message is withdrawn."""

    number: int


class _Packet(NamedTuple):
    records: bytes
    buffers: list[memoryview]
    size: int


class _Arrival:
    """A message whose frames are still coming."""

    def __init__(self, head: _Head) -> None:
        self.message, self._sizes = head.message, head.sizes
        self.frames: list[Frame] = []
        self.release: Callable[[], None] | None = None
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
    """One end of a channel. Use it on one event loop.

    Args:
        budget: Bounds the large messages that have arrived, or are arriving, on all the channels
            that share it.

    Attributes:
        received: How many packets have arrived.
    """

    def __init__(self, receiver: Receiver, budget: ByteBudget | None = None) -> None:
        self.received = 0
        self._receiver = receiver
        self._budget = budget
        self._comm: Comm | None = None
        self._writer: asyncio.Future[None] | None = None
        self._numbers = itertools.count()
        self._waiting: deque[tuple[object, list[Any], int]] = deque()
        self._unacknowledged: deque[_Packet] = deque()
        self._acknowledged = 0
        self._waiting_bytes = self._unacknowledged_bytes = 0
        self._owed_packets = self._owed_bytes = 0
        self._to_write = asyncio.Event()
        self._progress = asyncio.Event()
        self._reading_piece = asyncio.Lock()
        self._grants: dict[int, asyncio.Future[None]] = {}
        self._arrivals: dict[int, _Arrival] = {}

    def post(self, message: object, frames: Sequence[Frame] = ()) -> None:
        """Queue a message. None of its frames may be empty."""
        if size_of(frames) < SMALL_MESSAGE:
            self._queue(message, frames)
            return
        number = next(self._numbers)
        self._queue(_Head(number, message, [len(frame) for frame in frames], asks=False))
        for piece in _pieces(frames):
            self._queue(_Piece(number), [piece])

    async def send(self, message: object, frames: Sequence[Frame]) -> None:
        """As `post`, but wait until there is room for the message at both ends."""
        if size_of(frames) < SMALL_MESSAGE:
            await self.wait_for_room()
            self._queue(message, frames)
            return
        pieces = iter(_pieces(frames))

        async def read(size: int) -> Frame:
            return next(pieces)

        await self.stream(message, [len(frame) for frame in frames], read)

    async def stream(
        self, message: object, sizes: list[int], read: Callable[[int], Awaitable[Frame]]
    ) -> None:
        """Send a message whose frames are read piece by piece, as there is room for them."""
        number = next(self._numbers)
        granted = self._grants[number] = asyncio.get_running_loop().create_future()
        self._queue(_Head(number, message, sizes, asks=True))
        try:
            await granted
            for size in sizes:
                for start in range(0, size, _PIECE):
                    async with self._reading_piece:
                        await self.wait_for_room()
                        self._queue(_Piece(number), [await read(min(_PIECE, size - start))])
        except BaseException:
            self._queue(_Piece(number))
            raise
        finally:
            del self._grants[number]

    async def flush(self) -> None:
        """Wait until all that was queued has been written, or the connection has broken."""
        while self._waiting and self._comm is not None:
            self._progress.clear()
            await self._progress.wait()

    async def run(self, comm: Comm, peer_received: int) -> bool:
        """Use this connection until it breaks. Return false if it was hung up at this end."""
        self.hang_up()
        self._comm, wire = comm, wire_for(comm)
        self._take_acknowledgement(peer_received)
        self._writer = asyncio.ensure_future(self._write(comm, wire))
        try:
            with contextlib.suppress(OSError):
                while self._comm is comm:
                    self._take_packet(comm, *await wire.read())
            return self._comm is comm
        finally:
            if self._comm is comm:
                self.hang_up()

    def hang_up(self) -> None:
        """Break the connection. Nothing more is taken from it, so `received` stays as it is."""
        if self._comm is not None and self._writer is not None:
            self._writer.cancel()
            self._comm.abort()
            self._comm = None
            self._progress.set()

    def discard_waiting(self) -> None:
        """Drop the messages that are not yet on their way, for a last one to follow at once."""
        self._waiting.clear()
        self._waiting_bytes = 0
        self._progress.set()

    def close(self) -> None:
        """Hang up for good, and give back the budget of the messages that will never be whole."""
        self.hang_up()
        while self._arrivals:
            self._drop(next(iter(self._arrivals)))

    def _queue(self, message: object, frames: Sequence[Frame] = ()) -> None:
        size = size_of(frames)
        kept = [memoryview(f) if len(f) >= LARGE_FRAME else bytes(f) for f in frames]
        self._waiting.append((message, kept, size))
        self._waiting_bytes += size
        self._to_write.set()

    async def wait_for_room(self) -> None:
        """Wait until the other end has caught up, or nearly."""
        while self._waiting_bytes + self._unacknowledged_bytes >= _WINDOW:
            self._progress.clear()
            await self._progress.wait()

    async def _write(self, comm: Comm, wire: Wire) -> None:
        try:
            for packet in list(self._unacknowledged):
                await self._write_packet(wire, packet)
            while True:
                self._to_write.clear()
                if self._waiting and self._unacknowledged_bytes < _WINDOW:
                    await self._write_packet(wire, self._next_packet())
                    self._progress.set()
                elif self._owes_acknowledgement():
                    await self._write_packet(wire, _Packet(b"", [], 0))
                else:
                    await self._to_write.wait()
        except OSError:
            comm.abort()

    def _next_packet(self) -> _Packet:
        records, size = [], 0
        buffers: list[memoryview] = []
        while self._waiting and size < _PIECE:
            message, frames, more = self._waiting.popleft()
            # pickle leaves these out of the packet, uncopied. None may be kept, nor a view of one:
            # Python before 3.13 crashes if it collects that in a cycle with its memoryview.
            for at, frame in enumerate(frames):
                if type(frame) is memoryview:
                    buffers.append(frame)
                    frames[at] = pickle.PickleBuffer(frame)
            records.append((message, frames))
            size += more
        packet = _Packet(pickle.dumps(records, 5, buffer_callback=lambda _: False), buffers, size)
        self._unacknowledged.append(packet)
        self._waiting_bytes -= size
        self._unacknowledged_bytes += size
        return packet

    async def _write_packet(self, wire: Wire, packet: _Packet) -> None:
        self._owed_packets = self._owed_bytes = 0
        await wire.write(self.received, packet.records, packet.buffers)

    def _owes_acknowledgement(self) -> bool:
        return self._owed_packets >= _ACKNOWLEDGE_PACKETS or self._owed_bytes >= _ACKNOWLEDGE_BYTES

    def _take_acknowledgement(self, count: int) -> None:
        while self._acknowledged < count:
            self._unacknowledged_bytes -= self._unacknowledged.popleft().size
            self._acknowledged += 1
        self._progress.set()
        if self._waiting:
            self._to_write.set()

    def _take_packet(
        self, comm: Comm, acknowledged: int, records: bytes, buffers: list[Frame]
    ) -> None:
        if self._comm is not comm:
            return
        self._take_acknowledgement(acknowledged)
        if not records:
            return
        self.received += 1
        self._owed_packets += 1
        self._owed_bytes += len(records) + size_of(buffers)
        if self._owes_acknowledgement():
            self._to_write.set()
        for message, frames in pickle.loads(records, buffers=buffers):
            kind = type(message)
            if kind is _Head:
                self._take_head(message)
            elif kind is _Piece:
                self._take_piece(message.number, frames)
            elif kind is _Grant:
                if (granted := self._grants.get(message.number)) and not granted.done():
                    granted.set_result(None)
            else:
                self._receiver(message, frames, None)

    def _take_head(self, head: _Head) -> None:
        arrival = self._arrivals[head.number] = _Arrival(head)
        grant = functools.partial(self._queue, _Grant(head.number))
        if head.asks and self._budget is not None:
            arrival.release = self._budget.request(sum(head.sizes), grant)
        elif head.asks:
            grant()

    def _take_piece(self, number: int, frames: list[Frame]) -> None:
        if not frames:
            self._drop(number)
            return
        arrival = self._arrivals[number]
        arrival.add(frames[0])
        if arrival.complete:
            del self._arrivals[number]
            self._receiver(arrival.message, arrival.frames, arrival.release)

    def _drop(self, number: int) -> None:
        if release := self._arrivals.pop(number).release:
            release()


def _pieces(frames: Sequence[Frame]) -> list[memoryview]:
    views = [memoryview(frame) for frame in frames]
    return [view[at : at + _PIECE] for view in views for at in range(0, len(view), _PIECE)]
