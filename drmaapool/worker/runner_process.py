"""A runner, as the job's main process sees it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from drmaapool.jobs.spec import import_path
from drmaapool.protocol.messages import Frame, Results
from drmaapool.system import processes
from drmaapool.worker import pipe
from drmaapool.worker.memory import MemoryGauge
from drmaapool.worker.output import RunnerOutput

# It takes on this process's import path first: drmaapool may be found nowhere else.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[6:]; "
    "from drmaapool.worker.runner import main; main(*sys.argv[1:6])"
)
_READ_AHEAD = 64 * 1024


def _memory_file() -> int:
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        with contextlib.suppress(OSError):
            return os.memfd_create("drmaapool-marks")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class RunnerProcess:
    """One runner process and the means to talk to it.

    Args:
        gauge: Takes its process id, and gives what follows its memory.
        own_session: Whether it leads a session, which ends with it. In a job of ours it does not,
            since some batch systems kill only the job's process group.

    Attributes:
        functions: The ids of those that it holds.
        modules: The id of the snapshot from which it imports the user's modules.
        has_shipped: Whether it has been told where to find what `ship` names.
        items_run: How many items it has finished.
    """

    def __init__(
        self,
        environ: Mapping[str, str],
        gauge: Callable[[int], MemoryGauge],
        *,
        own_session: bool = False,
    ) -> None:
        self._socket, theirs = socket.socketpair()
        for end in (self._socket, theirs):
            with contextlib.suppress(OSError):  # Linux cuts it to its limit, and macOS refuses.
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * 1024**2)
        self._socket.setblocking(False)
        requests, self._requests = os.pipe()
        os.set_blocking(self._requests, False)
        marks = _memory_file()
        os.ftruncate(marks, pipe.MARKS_SIZE)
        self.marks = pipe.open_marks(marks)
        self.output = RunnerOutput(self.marks)
        stdout, stderr = self.output.writers
        descriptors = (theirs.detach(), requests, marks)
        passed = (*descriptors, *self.output.readers)
        self.process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *map(str, passed), *import_path()],
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            env=environ,
            pass_fds=passed,
            start_new_session=own_session,
        )
        self._own_session = own_session
        self._tag = processes.tag(self.process.pid)
        for descriptor in (*descriptors, stdout, stderr):
            os.close(descriptor)
        self.functions: set[int] = set()
        self.modules: int | None = None
        self.has_shipped = False
        self.items_run = 0
        self._make_gauge = gauge
        self._gauge: MemoryGauge | None = None
        self._ahead = memoryview(b"")

    def has_exited(self) -> bool:
        return self.process.poll() is not None

    def room(self, items: int, max_items: int | None) -> int:
        """How many of a batch's items it may take. With 0, it must be replaced."""
        # Not sooner: its share of the address space depends on this process's final size.
        self._gauge = self._gauge or self._make_gauge(self.process.pid)
        if self.items_run and self.has_exited():
            return 0
        room = self._gauge.room(items)
        return room if max_items is None else min(room, max_items - self.items_run)

    def count_items(self, items: int, shared_bytes: int) -> None:
        """Note that it has finished a batch of so many, and maps so much of the job's memory."""
        self.items_run += items
        if self._gauge is not None:
            self._gauge.measure(items, shared_bytes)

    async def send(self, message: object, frames: Sequence[Frame]) -> None:
        loop = asyncio.get_running_loop()
        self.output.listen()
        for piece in pipe.encode(message, frames):
            await loop.sock_sendall(self._socket, piece)

    def send_descriptor(self, descriptor: int) -> None:
        socket.send_fds(self._socket, [b"!"], [descriptor])

    async def receive(self) -> tuple[Any, list[int]]:
        """The next message and the sizes of its frames, which the caller must then `read`."""
        (length,) = pipe.LENGTH.unpack(await self.read(pipe.LENGTH.size))
        message, sizes = pickle.loads(await self.read(length))
        return Results(*message) if type(message) is tuple else message, sizes

    async def read(self, size: int) -> Frame:
        loop = asyncio.get_running_loop()
        if not self._ahead and size < _READ_AHEAD:
            self._ahead = memoryview(await loop.sock_recv(self._socket, _READ_AHEAD))
            self.output.catch_up()  # What was printed before a message is passed on before it.
        start, self._ahead = self._ahead[:size], self._ahead[size:]
        if len(start) == size:
            return start
        data = bytearray(size)
        memoryview(data)[: len(start)] = start
        rest = memoryview(data)[len(start) :]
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
        """Kill it and its descendants, and end any wait for its messages."""
        if self.process.poll() is None:
            processes.kill_tree(self.process.pid)
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    async def close(self, grace: float) -> int:
        """Hang up, give it ``grace`` seconds to exit, kill what it left, and return its status."""
        if self._requests >= 0:
            # Not yet `close`, which would leave whoever reads the socket waiting for ever.
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            os.close(self._requests)
            self._requests = -1
        loop = asyncio.get_running_loop()
        deadline = loop.time() + grace
        while self.process.poll() is None:
            if loop.time() >= deadline:
                self.kill()
            await asyncio.sleep(0.005)
        self._socket.close()
        processes.kill_tagged(self._tag)
        if self._own_session:
            self._own_session = False
            with contextlib.suppress(OSError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.output.close()
        return self.process.returncode
