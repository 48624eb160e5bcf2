"""A runner's side of its output: markers in the stream, which say whose output it is.

Standard output and standard error are pipes that the job's main process reads. A marker goes into
both, with a number that puts what the two carry in order. Quiet calls cause no marker.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import logging
import os
import select
import sys
import time
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from drmaapool.worker import pipe

# After a quicker call than this, a look at the pipes would add noticeably to its time.
_QUICK_CALL = 2e-5
# Once a call has printed, even quick ones get a look, until so many in a row were quiet.
_QUIET_LOOKS = 256
_LINE_BUFFERED = 1  # _IOLBF


class OutputMarkers:
    """Hooks into this process's streams, logging and warnings, and marks what they write.

    Args:
        readers: The pipes' reading ends, which are only looked at.
        on_write: Called when Python code first writes in a call.

    Attributes:
        quick: A call that took no more seconds than this needs no `end_call`.
    """

    def __init__(
        self, readers: Sequence[int], marks: memoryview, on_write: Callable[[], None]
    ) -> None:
        self.quick = _QUICK_CALL
        self._readers = readers
        self._marks = marks
        self._on_write = on_write
        # Copies, since a call may point 1 and 2 elsewhere.
        self._writers = [os.dup(1), os.dup(2)]
        self._poller = select.poll()
        for reader in readers:
            self._poller.register(reader, select.POLLIN)
        self._numbers = itertools.count(1)
        # The bytes in the pipes so far that are markers, or belong to calls that have ended.
        self._known_bytes = 0
        self._streams = sys.stdout, sys.stderr
        self._last_stream: object = None
        self._written = False
        self._quiet_looks = 0
        _buffer_by_line()
        for stream in self._streams:
            self._hook_stream(stream)
        self._hook_notices()
        os.register_at_fork(after_in_child=self._writers.clear)

    def end_call(self, position: int = pipe.NO_POSITION) -> None:
        """What was written so far belongs to the item at this position, and to no later one."""
        self._flush()
        self._written = False
        self._quiet_looks += 1
        if self._quiet_looks > _QUIET_LOOKS:
            self.quick = _QUICK_CALL
        if not self._poller.poll(0) and self._marks[pipe.OUTPUT_READ] == self._known_bytes:
            return
        if (total := self._total_bytes()) != self._known_bytes:
            self._known_bytes, self._quiet_looks, self.quick = total, 0, -1.0
            self._mark(pipe.CALL_ENDED, position)

    def _total_bytes(self) -> int:
        while self._writers:
            read = self._marks[pipe.OUTPUT_READ]
            unread = sum(map(pipe.unread_bytes, self._readers))
            if read >= 0 and read == self._marks[pipe.OUTPUT_READ]:
                return read + unread
            time.sleep(1e-5)  # The other end is in the middle of a read.
        return self._known_bytes

    def _flush(self) -> None:
        for stream in (*self._streams, sys.stdout, sys.stderr):
            try:  # noqa: SIM105  (`suppress` takes longer than the flush)
                stream.flush()
            except Exception:
                pass

    def _mark(self, kind: bytes, value: int = 0) -> None:
        marker = pipe.MARKER % (next(self._numbers), kind, value)
        for writer in self._writers:
            written = os.write(writer, marker)
            self._known_bytes += written

    def _hook_stream(self, stream: Any) -> None:
        plain_write = stream.write

        def write(text: str) -> Any:
            if not self._written:
                self._written, self.quick = True, -1.0
                self._on_write()
            if self._last_stream is not stream:
                self._last_stream = stream
                self._mark(pipe.STREAM_CHANGED)
            return plain_write(text)

        stream.write = write

    def _hook_notices(self) -> None:
        """Not a handler of ours, which would make the user's own `basicConfig` do nothing."""
        plain_handle, plain_show = logging.Handler.handle, warnings.showwarning

        def handle(handler: Any, record: logging.LogRecord) -> Any:
            if record.levelno < logging.WARNING or isinstance(handler, logging.FileHandler):
                return plain_handle(handler, record)
            text = ""
            with contextlib.suppress(Exception):  # `emit` reports a faulty message.
                text = record.getMessage()
            # Not the formatted line, which may hold the time.
            identity = record.name, text, record.exc_info and record.exc_info[:2]
            with handler.lock or contextlib.nullcontext(), self._notice(*identity):
                return plain_handle(handler, record)

        def show(message: Any, category: type[Warning], *place: Any, **keywords: Any) -> None:
            with self._notice(str(message), category, *place[:2]):
                plain_show(message, category, *place, **keywords)

        logging.Handler.handle = handle  # type: ignore[method-assign, assignment]
        warnings.showwarning = show

    @contextlib.contextmanager
    def _notice(self, *identity: object) -> Iterator[None]:
        key = 1
        with contextlib.suppress(Exception):
            key += zlib.crc32(ascii(identity).encode())
        self._mark(pipe.NOTICE, key)
        try:
            yield
        finally:
            self._mark(pipe.NOTICE, 0)


def _buffer_by_line() -> None:
    """On a pipe, Python and C would hold back their output, and lose it in a crash."""
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    if not sys.stdout.write_through:  # type: ignore[union-attr]
        libc = ctypes.CDLL(None)
        stdout = ctypes.c_void_p.in_dll(libc, "__stdoutp" if sys.platform == "darwin" else "stdout")
        libc.setvbuf(stdout, None, _LINE_BUFFERED, ctypes.c_size_t(0))
