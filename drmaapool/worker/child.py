"""A runner, as the job's main process sees it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from drmaapool.worker import pipe, processes
from drmaapool.worker.messages import Frame
from drmaapool.worker.spec import START_FILE


def _memory_file() -> int:
    if hasattr(os, "memfd_create"):
        with contextlib.suppress(OSError):
            return os.memfd_create("drmaapool-marks")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Child:
    """One runner process and the means to talk to it.

    Attributes:
        functions: The blobs that it holds.
        items_run: How many items it has finished.
    """

    def __init__(self, spec_path: str, environ: Mapping[str, str]) -> None:
        self._socket, theirs = socket.socketpair()
        for end in (self._socket, theirs):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * 1024**2)
        self._socket.setblocking(False)
        requests, self._requests = os.pipe()
        os.set_blocking(self._requests, False)
        marks = _memory_file()
        os.ftruncate(marks, pipe.MARKS_SIZE)
        self.marks = pipe.open_marks(marks)
        descriptors = (theirs.detach(), requests, marks)
        start = os.path.join(os.path.dirname(spec_path), START_FILE)
        self.process = subprocess.Popen(
            [sys.executable, start, spec_path, "drmaapool.worker.runner", *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            env=environ,
            pass_fds=descriptors,
        )
        for descriptor in descriptors:
            os.close(descriptor)
        self.functions: set[int] = set()
        self.items_run = 0

    async def send(self, message: object, frames: Sequence[Frame]) -> None:
        loop = asyncio.get_running_loop()
        for piece in pipe.encode(message, frames):
            await loop.sock_sendall(self._socket, piece)

    async def receive(self) -> tuple[Any, list[int]]:
        """The next message and the sizes of its frames, which the caller must then `read`."""
        (length,) = pipe.LENGTH.unpack(await self.read(pipe.LENGTH.size))
        message, sizes = pickle.loads(await self.read(length))
        return message, sizes

    async def read(self, size: int) -> bytearray:
        loop = asyncio.get_running_loop()
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            count = await loop.sock_recv_into(self._socket, rest)
            if not count:
                raise EOFError
            rest = rest[count:]
        return data

    def request_results(self) -> None:
        with contextlib.suppress(OSError):
            os.write(self._requests, b"!")

    def kill(self) -> None:
        """Kill it and all that it started, and end any wait for its messages."""
        if self.process.poll() is None:
            processes.kill_tree(self.process.pid)
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    async def close(self, grace: float) -> int:
        """Hang up, give it ``grace`` seconds to exit, and return its exit status."""
        self._socket.close()
        os.close(self._requests)
        self._requests = -1
        loop = asyncio.get_running_loop()
        deadline = loop.time() + grace
        while self.process.poll() is None:
            if loop.time() >= deadline:
                self.kill()
            await asyncio.sleep(0.005)
        return self.process.returncode
