"""A runner's output, as the job's main process reads it.

All of it goes on to this process's own output, which is the job's log. Its lines go to the driver
too, and the end of each call's output is kept in case the call fails.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import operator
import os
import re
from collections.abc import Callable

from drmaapool.protocol.allowance import Allowance
from drmaapool.protocol.messages import Batch, Failure, Line, Printed
from drmaapool.system.files import identify_streams
from drmaapool.system.terminal import without_controls
from drmaapool.worker import pipe

# A longer line, or a longer warning or logged error, is cut.
_LONGEST_LINE = 20_000
_TAIL_BYTES = 4000
_TAIL_LINES = 30
# Lines wait for others for this many seconds, to share a message.
_SEND_AFTER = 0.05
# After a read of fewer bytes comes a pause of so many seconds, or each line would cost a wake-up.
_SMALL_READ = 16 * 1024
_PAUSE = 0.002
_MOST_NOTICES = 10_000
# Shared by all runners, or the driver would take a new runner's call for its predecessor's.
_call_numbers = itertools.count()

# What a progress bar has drawn over.
_OVERWRITTEN = re.compile(rb"^.*\r(?=[^\r\n])", re.MULTILINE)
# After a crash's stack, `faulthandler` lists these. With SciPy they would fill the whole tail.
_EXTENSION_MODULES = re.compile(rb"\nExtension modules: .*")


def _visible(data: bytes) -> bytes:
    return _OVERWRITTEN.sub(b"", data) if b"\r" in data else data


def _as_text(data: bytes) -> str:
    return without_controls(_visible(data).decode(errors="replace"))


def _last_lines(data: bytes) -> str:
    return "".join(_as_text(data).splitlines(keepends=True)[-_TAIL_LINES:])


class _Stream:
    """Standard output or standard error.

    Attributes:
        number: Its descriptor in any process.
        marker: The number of the last marker that was read from it.
        unfinished: The start of a line.
        shared: Whether this process writes it to the same place as the driver.
    """

    def __init__(self, number: int) -> None:
        self.number = number
        self.reader, self.writer = os.pipe()
        self.marker = 0
        self.unfinished = b""
        self.shared = False
        self.for_log = bytearray()


class RunnerOutput:
    """The two pipes of one runner. Give it `writers` and `readers`, and close the writers."""

    def __init__(self, marks: memoryview) -> None:
        self._marks = marks
        self._streams = _Stream(1), _Stream(2)
        self.readers = [stream.reader for stream in self._streams]
        self.writers = [stream.writer for stream in self._streams]
        self._loop: asyncio.AbstractEventLoop | None = None
        # What has been read, by the marker before it. A marker itself has no stream.
        self._pieces: list[tuple[int, _Stream | None, bytes, int]] = []
        self._batch: Batch | None = None
        self._post: Callable[[Printed], None] | None = None
        self._call = next(_call_numbers)
        self._tail = b""
        self._tails: dict[int, bytes] = {}
        self._notice_key, self._notice = 0, b""
        self._notices_sent: set[int] = set()
        self._lines: list[Line] = []
        self._cut = False
        self._timer: asyncio.TimerHandle | None = None

    def listen(self) -> None:
        """Read from now on, on the running loop."""
        if self._loop is None:
            self._loop = asyncio.get_running_loop()
            for reader in self.readers:
                self._watch(reader)

    def begin(self, batch: Batch, post: Callable[[Printed], None]) -> None:
        """Until `end`, what is written belongs to this batch."""
        if self._batch is None or self._batch.series != batch.series:
            # Apart, so that a flood of prints hides no warning.
            self._for_lines = Allowance(batch.output_bytes)
            self._for_notices = Allowance(batch.output_bytes)
            self._notices_sent.clear()
            if batch.driver_streams:
                for stream, own in zip(self._streams, identify_streams(), strict=True):
                    stream.shared = own in batch.driver_streams
        self._batch, self._post = batch, post

    def end(self) -> None:
        self._post = None
        self._tails.clear()

    def catch_up(self) -> None:
        """Pass on all that has been written so far."""
        self._read()
        self._send()

    def add_to(self, failures: dict[int, Failure]) -> None:
        """Give each failure, by its position in the batch, the end of its call's output."""
        for position, failure in failures.items() if self._tails else ():
            tail = self._tails.get(position) or self._tails.get(pipe.EVERY_POSITION, b"")
            failures[position] = failure._replace(output=_last_lines(tail))

    def tail(self) -> str:
        """The end of the latest call's output."""
        return _last_lines(self._tail)

    def close(self) -> None:
        """The runner has ended. Pass on its last words."""
        if not self.readers:
            return
        self._read(last=True)
        self._end_lines()
        self._send()
        while self.readers:
            reader = self.readers.pop()
            if self._loop is not None:
                self._loop.remove_reader(reader)
            os.close(reader)

    def _watch(self, reader: int) -> None:
        if self._loop is not None and reader in self.readers:
            self._loop.add_reader(reader, self._on_readable, reader)

    def _on_readable(self, reader: int) -> None:
        assert self._loop is not None
        if (size := self._read()) < _SMALL_READ:
            self._loop.remove_reader(reader)
            if size or not pipe.has_hung_up(reader) or pipe.unread_bytes(reader):
                self._loop.call_later(_PAUSE, self._watch, reader)
        if (self._lines or self._cut) and self._timer is None:
            self._timer = self._loop.call_later(_SEND_AFTER, self._send)

    def _read(self, *, last: bool = False) -> int:
        """Take in what the pipes hold, and return its size."""
        sizes = list(map(pipe.unread_bytes, self.readers))
        if not (any(sizes) or last):
            return 0
        # -1 tells the runner that a read is under way, so the count of bytes read is out of date.
        before, self._marks[pipe.OUTPUT_READ] = self._marks[pipe.OUTPUT_READ], -1
        # All that is there, so that no marker is cut in two.
        chunks = [os.read(*each) for each in zip(self.readers, sizes, strict=True)]
        self._marks[pipe.OUTPUT_READ] = before + sum(map(len, chunks))
        for stream, chunk in zip(self._streams, chunks, strict=True):
            self._split(stream, chunk)
        # What follows a marker waits until the other pipe has been read up to that marker too.
        ready = (max if last else min)(stream.marker for stream in self._streams)
        pieces = sorted(self._pieces, key=operator.itemgetter(0))
        self._pieces = [piece for piece in pieces if piece[0] > ready]
        for _, source, data, value in pieces[: len(pieces) - len(self._pieces)]:
            if source is None:
                self._take_marker(data, value)
            else:
                self._take_output(source, data)
        for stream in self._streams:
            _write_log(stream)
        return sum(sizes)

    def _split(self, stream: _Stream, chunk: bytes) -> None:
        parts = pipe.MARKER_PATTERN.split(chunk)
        for at in range(0, len(parts), 4):
            if at:
                number, kind, value = parts[at - 3 : at]
                if int(number) > max(each.marker for each in self._streams):
                    self._pieces.append((int(number), None, kind, int(value)))
                stream.marker = max(stream.marker, int(number))
            if parts[at]:
                self._pieces.append((stream.marker, stream, parts[at], 0))

    def _take_marker(self, kind: bytes, value: int) -> None:
        if kind == pipe.NOTICE:
            self._end_notice()
            self._notice_key = value
        elif kind != pipe.STREAM_CHANGED:
            self._end_lines()
            if value != pipe.NO_POSITION:
                self._tails.setdefault(value, self._tail)
            self._call, self._tail = next(_call_numbers), b""

    def _take_output(self, stream: _Stream, data: bytes) -> None:
        tail = _EXTENSION_MODULES.sub(b"\nExtension modules: ...", self._tail + data)
        self._tail = tail[-_TAIL_BYTES:]
        wanted = self._post and self._batch and (self._batch.show_output or self._notice_key)
        if not (wanted and stream.shared):  # Or it would be shown twice.
            _write_log(self._streams[2 - stream.number])
            stream.for_log += data
        if not wanted:
            return
        if self._notice_key:
            self._notice = (self._notice + data)[: _LONGEST_LINE + 1]
            return
        *lines, rest = (stream.unfinished + data).split(b"\n")
        stream.unfinished = _visible(rest)[: _LONGEST_LINE + 1]
        for line in lines:
            if not self._add_line(stream.number, line, 0):
                break

    def _end_lines(self) -> None:
        self._end_notice()
        for stream in self._streams:
            line, stream.unfinished = stream.unfinished, b""
            if line:
                self._add_line(stream.number, line, 0)

    def _end_notice(self) -> None:
        key, text, self._notice = self._notice_key, self._notice, b""
        if not (text and self._batch) or key in self._notices_sent:
            return
        added = self._add_line(2, text.removesuffix(b"\n"), key)
        # Where prints are shown, repeats are counted.
        if added and not self._batch.show_output and len(self._notices_sent) < _MOST_NOTICES:
            self._notices_sent.add(key)

    def _add_line(self, stream: int, line: bytes, key: int) -> bool:
        """Queue a line for the driver. Return false if there has been too much."""
        if len(line) > _LONGEST_LINE and len(line := _visible(line)) > _LONGEST_LINE:
            line, self._cut = line[:_LONGEST_LINE] + b" ...", True
        if not (self._for_notices if key else self._for_lines).admits(line):
            self._cut = True
            return False
        self._lines.append((self._call, stream, _as_text(line), key))
        return True

    def _send(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._lines or self._cut:
            if self._post and self._batch:
                logged = not any(stream.shared for stream in self._streams)
                self._post(Printed(self._batch.id, self._lines, self._cut, logged))
            self._lines, self._cut = [], False


def _write_log(stream: _Stream) -> None:
    if stream.for_log:
        with contextlib.suppress(OSError):  # The log's disk may be full.
            while stream.for_log:
                del stream.for_log[: os.write(stream.number, stream.for_log)]
        stream.for_log.clear()
