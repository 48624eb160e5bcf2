"""The socket, shared memory and output pipes between a job's main process and one runner."""

from __future__ import annotations

import fcntl
import mmap
import pickle
import re
import select
import struct
import sys
import termios
from collections.abc import Sequence

from drmaapool.protocol.messages import Frame
from drmaapool.protocol.packing import LARGE_FRAME

LENGTH = struct.Struct("Q")

# The numbers in shared memory, which can be read and set while a call holds the GIL: the position
# of the batch's latest item, a flag that says to start no more, the runner's phase, how many
# bytes of its output have been read, and the job's deadline in milliseconds of the monotonic clock.
POSITION, STOP, PHASE, OUTPUT_READ, DEADLINE = range(5)
MARKS_SIZE = 40
NO_DEADLINE, DEADLINE_UNKNOWN = 0, -1

# In CALLING_MANY the position is that of the last of several items, any of which may be running.
WAITING, LOADING, CALLING, CALLING_MANY, SENDING = range(5)

# A marker in a runner's output has a number, a kind and a value.
MARKER = b"\0drmaapool %d %b %d\0"
MARKER_PATTERN = re.compile(rb"\0drmaapool (\d{1,18}) ([a-z]) (-?\d{1,18})\0")
# The value of CALL_ENDED is a position in the batch. A notice is a warning or a logged error: the
# value of NOTICE is the same for equal ones, and 0 at the end of each.
CALL_ENDED, NOTICE, STREAM_CHANGED = b"e", b"n", b"s"
EVERY_POSITION, NO_POSITION = -1, -2


def unread_bytes(reader: int) -> int:
    return int.from_bytes(fcntl.ioctl(reader, termios.FIONREAD, bytes(4)), sys.byteorder)


def has_hung_up(reader: int) -> bool:
    """True if a pipe has no writer left."""
    poller = select.poll()
    poller.register(reader, select.POLLIN)
    return any(events & select.POLLHUP for _, events in poller.poll(0))


def open_marks(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, MARKS_SIZE)).cast("q")


def encode(message: object, frames: Sequence[Frame]) -> list[Frame]:
    """The pieces to write: a length, the message with its frames' sizes, and the frames."""
    sizes = [len(frame) for frame in frames]
    head = pickle.dumps((message, sizes))
    pieces: list[Frame] = [LENGTH.pack(len(head)) + head, *frames]
    return [b"".join(pieces)] if sum(sizes) < LARGE_FRAME else pieces
