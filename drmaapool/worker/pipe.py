"""The socket and the shared memory between a job's main process and one runner."""

from __future__ import annotations

import mmap
import pickle
import struct
from collections.abc import Sequence

from drmaapool.worker.messages import Frame

LENGTH = struct.Struct("Q")

# The two numbers in shared memory, which can be read and set while a call holds the GIL.
POSITION, STOP = 0, 1
MARKS_SIZE = 16

# What POSITION holds when no item is running.
WAITING, LOADING, SENDING = -1, -2, -3


def open_marks(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, MARKS_SIZE)).cast("q")


def encode(message: object, frames: Sequence[Frame]) -> list[Frame]:
    """The pieces to write: a length, the message with its frames' sizes, and the frames."""
    head = pickle.dumps((message, [len(frame) for frame in frames]))
    return [LENGTH.pack(len(head)) + head, *frames]
