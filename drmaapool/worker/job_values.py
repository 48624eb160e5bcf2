"""The values of ``put`` in a job: one copy, in memory that all its runners map.

The memory is a file with no name, and a runner is passed its descriptor. So it needs no path that
a container may lack, and the kernel frees it when the last process has gone, however that ends.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import weakref
from typing import ClassVar

from drmaapool.protocol.messages import Frame
from drmaapool.protocol.packing import size_of
from drmaapool.system.files import unnamed_file, write_all

# Each runner gets its own copy of a smaller value.
_LEAST_BYTES = 256 * 1024
# It also does once a job has this many files, each of which takes a runner two descriptors.
_MOST_FILES = 256


class JobValue:
    """A value in the job's main process. Await `ready` before using it.

    Attributes:
        frames: Its header and, unless that is in a file, the pieces of its block.
        descriptor: That of the file.
    """

    _with_file: ClassVar[weakref.WeakSet[JobValue]] = weakref.WeakSet()

    def __init__(self, frames: list[Frame]) -> None:
        self.frames = frames
        self.size = size_of(frames[1:])
        self.descriptor: int | None = None
        self.ready = asyncio.ensure_future(self._move_to_file())

    async def _move_to_file(self) -> None:
        if self.size < _LEAST_BYTES or len(self._with_file) >= _MOST_FILES:
            return
        self._with_file.add(self)
        frames, moved = self.frames, 0
        # A limit on open files or on their size costs memory, and fails no call.
        with contextlib.suppress(OSError), unnamed_file() as file:
            write = functools.partial(os.write, file.fileno())
            try:
                file.truncate(self.size)
                while len(frames) > 1:
                    write_all(write, memoryview(frames[1]))
                    moved += len(frames.pop(1))
                    await asyncio.sleep(0)
                self.descriptor = os.dup(file.fileno())
            except OSError:
                file.seek(0)
                frames[1:1] = [file.read(moved)] if moved else []
            else:
                weakref.finalize(self, os.close, self.descriptor)
