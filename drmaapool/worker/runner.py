"""The process that runs the user's code. It imports no dask."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import gc
import heapq
import os
import pickle
import resource
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from drmaapool.protocol.functions import Functions
from drmaapool.protocol.messages import (
    SLOWEST_KEPT,
    AddValue,
    Batch,
    DropValues,
    Failure,
    Frame,
    Overdue,
    Returned,
    RunBatch,
    Usage,
    UseModules,
    UseShipped,
)
from drmaapool.protocol.packing import ResultPacker, pack_failure
from drmaapool.protocol.shared_values import StoredValue
from drmaapool.system import processes
from drmaapool.worker import pipe
from drmaapool.worker.output_markers import OutputMarkers
from drmaapool.worker.shared_memory import SharedFile
from drmaapool.worker.walltime import read_deadline_from

# Results of slower calls are pickled one by one, so one that cannot be read spoils no other.
# Only such calls can be among a map's slowest items.
SLOW_CALL = 0.01
# Calls quicker than this do not each note their position, which would take as long as they do.
_INSTANT_CALL = 1e-6
# Only pickling shows how large results are, so it is done after this many calls at the latest.
_MOST_UNPICKLED = 128
# Instant calls cannot make large results, so that is done less often while they last.
_MOST_INSTANT = 16 * _MOST_UNPICKLED
# Pickled results are sent once they come to this many bytes.
_SEND_BYTES = 2 * 1024**2


class Runner:
    """Takes batches from the job's main process, one at a time."""

    _batch: Batch

    def __init__(self, connection: socket.socket, marks: memoryview, readers: list[int]) -> None:
        self._connection = connection
        self._reader = connection.makefile("rb", 64 * 1024)
        self._marks = marks
        read_deadline_from(marks)
        self._functions = Functions()
        self._values: dict[int, StoredValue] = {}
        self._cannot_ship: Failure | None = None
        self._pid = os.getpid()
        self._sending = threading.Lock()
        self._results: list[Any] = []
        self._unmarked: tuple[int, list[Any]] | None = None
        self._output = OutputMarkers(readers, marks, self._end_unmarked)
        self._failures: dict[int, Failure] = {}
        self._slow: list[tuple[float, int]] = []
        self._was_cut = False
        self._packer = ResultPacker()
        self._packed = self._sent = self._sent_bytes = 0
        self._packed_at = 0.0

    def serve(self) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                message, frames = self._receive()
                if isinstance(message, RunBatch):
                    self._run(message, frames)
                elif isinstance(message, UseModules):
                    self._send(self._functions.use_modules(frames), [])
                elif isinstance(message, UseShipped):
                    self._use_shipped(message)
                elif isinstance(message, AddValue):
                    self._add_value(message, frames)
                else:
                    self._drop_values(message)

    def deliver_on_request(self, requests: int) -> None:
        """Send what is finished whenever asked, so that it doesn't wait behind a slow call."""
        while os.read(requests, 1):
            with self._sending:
                self._cut_unmarked()
                self._pack()
                if self._packed > self._sent:
                    self._deliver(None)

    def _add_value(self, message: AddValue, frames: list[Frame]) -> None:
        if message.in_file:
            # The descriptor is sent only after this answer, or `_reader` could read past it.
            self._send(True, [])
            _, descriptors, _, _ = socket.recv_fds(self._connection, 1, 1)
            block: Callable[[], Any] = SharedFile(descriptors).map
        else:
            block = functools.partial(bytearray().join, frames[1:])
        self._values[message.id] = StoredValue(frames[0], block)
        frames.clear()

    def _drop_values(self, message: DropValues) -> None:
        for function_id in message.functions:
            self._functions.forget(function_id)
        self._functions.drop_unused_globals()
        if sum(self._values.pop(key).unload() for key in message.values):
            gc.collect()  # A function and its globals refer to each other.
        self._marks[pipe.PHASE] = pipe.WAITING

    def _run(self, run: RunBatch, frames: list[Frame]) -> None:
        batch = run.batch
        for function_id in run.forget:
            self._functions.forget(function_id)
        for function_id, count in run.new:
            self._functions.add(function_id, frames[:count])
            del frames[:count]
        function = self._load(batch)
        try:
            items = self._functions.unpack(frames)
        except BaseException as error:
            self._output.end_call()
            self._send(Returned(batch.id, pack_failure(error)), [])
            return
        frames.clear()
        failed = isinstance(function, Failure)
        self._output.end_call(pipe.EVERY_POSITION if failed else pipe.NO_POSITION)
        with self._sending:
            self._batch, self._packed, self._sent, self._sent_bytes = batch, 0, 0, 0
            self._packer, self._slow, self._was_cut = ResultPacker(), [], False
            began = self._packed_at = time.perf_counter()
        cpu = cpu_seconds()
        if isinstance(function, Failure):
            self._failures.update(dict.fromkeys(range(run.limit), function))
            self._results.extend([None] * run.limit)
        else:
            if batch.style != "call":  # The items may have brought the function's classes anew.
                self._functions.get(batch.functions[0])
            self._call_all(function, items, run.limit)
        del items
        cpu = cpu_seconds() - cpu  # Inside the span of `seconds`, or their ratio would be false.
        seconds = time.perf_counter() - began
        with self._sending:
            self._pack()
            slowest = tuple(heapq.nlargest(SLOWEST_KEPT, self._slow)) if self._slow else ()
            self._deliver(Usage(seconds, cpu, peak_memory(), slowest))

    def _use_shipped(self, message: UseShipped) -> None:
        from drmaapool.sources.ship.unpack import Placement

        try:
            Placement(*message.placement).enter()
        except OSError as error:
            self._cannot_ship = pack_failure(error)

    def _load(self, batch: Batch) -> Callable[[Any], Any] | Failure:
        if self._cannot_ship:
            return self._cannot_ship
        try:
            self._functions.initialize(batch.initializer)
        except BaseException as error:
            return pack_failure(error, in_initializer=True)
        get, ids = self._functions.get, batch.functions
        if batch.style == "call":
            return lambda call: get(ids[call[0]])(*call[1], **call[2])
        try:
            function = get(ids[0])
        except BaseException as error:
            return pack_failure(error)
        if batch.style == "star":
            return lambda item: function(*item)
        return function

    def _call_all(self, function: Callable[[Any], Any], items: Sequence[Any], limit: int) -> None:
        """Call the function on a few items at a time, and pickle the results in between."""
        marks, packer, batch = self._marks, self._packer, self._batch
        chunksize = batch.chunksize or limit
        may_skip_marks = not batch.singly and batch.timeout is None
        start, step, seconds = 0, 1, SLOW_CALL
        while True:
            stop = min(limit, start + step, self._sent + chunksize)
            if seconds < _INSTANT_CALL and stop - start == _MOST_UNPICKLED and may_skip_marks:
                stop = min(limit, start + _MOST_INSTANT, self._sent + chunksize)
                stop = self._call_unmarked(function, items, start, stop)
            else:
                self._call(function, items[start:stop], start)
            if os.getpid() != self._pid:
                os._exit(0)  # The function forked, and its child returned.
            self._output.end_call()
            marks[pipe.PHASE] = pipe.SENDING
            if stop == limit or marks[pipe.STOP]:
                return
            with self._sending:
                seconds = self._pack()
                size = self._sent_bytes + packer.size
                if size >= batch.most_bytes:
                    return
                if stop - self._sent >= chunksize:
                    self._deliver(None)
            if seconds >= SLOW_CALL or size * step > stop * _SEND_BYTES:
                step = 1
            elif step < _MOST_UNPICKLED:
                step *= 2
            start = stop

    def _call(self, function: Callable[[Any], Any], items: Sequence[Any], start: int) -> None:
        marks, results, output, clock = self._marks, self._results, self._output, time.perf_counter
        singly, ended = self._batch.singly, clock()
        marks[pipe.POSITION], marks[pipe.PHASE] = start, pipe.CALLING
        # The indices are POSITION and STOP, as literals for speed.
        # The position is set before the flag is read. The other side does the reverse.
        for marks[0], item in enumerate(items, start):
            if marks[1] and marks[0]:
                break
            try:
                results.append(function(item))
            except BaseException as error:
                self._failures[marks[0]] = pack_failure(error)
                output.end_call(marks[0])
                results.append(None)
            began, ended = ended, clock()
            if ended - began > output.quick or singly:
                output.end_call(marks[0])
                if ended - began >= SLOW_CALL:
                    self._slow.append((ended - began, marks[0]))

    def _call_unmarked(
        self, function: Callable[[Any], Any], items: Sequence[Any], start: int, stop: int
    ) -> int:
        """As `_call`, but note one position for many items. After a crash they run with marks.

        Return where it has stopped, which is early if the calls are no longer instant.
        """
        marks, results, clock = self._marks, self._results, time.perf_counter
        marks[pipe.PHASE] = pipe.CALLING_MANY
        while start < stop:
            some = items[start : min(stop, start + _MOST_UNPICKLED)]
            some = some if type(some) is list else list(some)
            self._unmarked, start = (start, some), start + len(some)
            marks[pipe.POSITION], began = start - 1, clock()
            if marks[pipe.STOP]:
                break
            for item in some:
                try:
                    results.append(function(item))
                except BaseException as error:
                    with self._sending:
                        position = self._packed + len(results)
                        self._failures[position] = pack_failure(error)
                        self._output.end_call(position)
                        results.append(None)
            if self._was_cut and (seconds := clock() - began) >= SLOW_CALL:
                # These calls are not timed singly, but the last is the one that held up the batch.
                with self._sending:
                    self._slow.append((seconds, self._packed + len(results) - 1))
            if not some:
                with self._sending:
                    start = self._packed + len(results)
                self._output.end_call(start - 1)
                break
            if clock() - began > _MOST_UNPICKLED * _INSTANT_CALL:
                break
        self._unmarked = None
        return start

    def _end_unmarked(self) -> None:
        """The running call prints, so `_call_unmarked` must not start the next."""
        if unmarked := self._unmarked:
            unmarked[1].clear()

    def _cut_unmarked(self) -> None:
        """Hand back the items that wait behind a slow one in `_call_unmarked`."""
        if (unmarked := self._unmarked) and self._marks[pipe.STOP]:
            start, items = unmarked
            del items[self._packed + len(self._results) + 1 - start :]
            self._was_cut = True
            # Counted again, since the other thread may have gone on in between.
            keep = self._packed + len(self._results) + 1
            self._send(Overdue(self._batch.id, keep, 0.0, exact=True), [])

    def _pack(self) -> float:
        """Pickle the results that have come since the last time. Return the seconds each took."""
        packer, values = self._packer, self._results[:]
        if not values:
            return _INSTANT_CALL
        del self._results[: len(values)]
        seconds = (time.perf_counter() - self._packed_at) / len(values)
        if seconds < SLOW_CALL and not self._batch.singly and packer.add(values) is None:
            self._count_packed(len(values))
        else:
            for value in values:
                if (error := packer.add([value])) is not None:
                    failure = pack_failure(error)
                    text = f"{failure.traceback}The call returned, but its result cannot be sent.\n"
                    self._failures[self._packed] = failure._replace(traceback=text)
                    packer.add([None])
                self._count_packed(1)
        self._packed_at = time.perf_counter()
        return seconds

    def _count_packed(self, count: int) -> None:
        self._packed += count
        if self._packer.size >= _SEND_BYTES:
            self._deliver(None)

    def _deliver(self, usage: Usage | None) -> None:
        failed = [position for position in list(self._failures) if position < self._packed]
        failures = {position: self._failures.pop(position) for position in failed}
        self._sent, self._sent_bytes = self._packed, self._sent_bytes + self._packer.size
        parts, frames = self._packer.take()
        # The fields of `Results`, whose class would take longer to pickle than a small chunk.
        self._send((self._batch.id, parts, failures, usage), frames)

    def _send(self, message: object, frames: Sequence[Frame]) -> None:
        for piece in pipe.encode(message, frames):
            self._connection.sendall(piece)

    def _receive(
        self,
    ) -> tuple[RunBatch | UseModules | UseShipped | AddValue | DropValues, list[Frame]]:
        (length,) = pipe.LENGTH.unpack(self._read(pipe.LENGTH.size))
        self._marks[pipe.PHASE] = pipe.LOADING
        run, sizes = pickle.loads(self._read(length))
        return run, [self._read(size) for size in sizes]

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        if self._reader.readinto(data) != size:
            raise EOFError
        return data


def cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)  # `os.times` counts in steps of 10 ms.
    return time.process_time() + children.ru_utime + children.ru_stime


def peak_memory() -> int:
    children = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    if sys.platform == "darwin":
        return max(children, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    # Linux's ru_maxrss carries over the peak of the process that started this one.
    with contextlib.suppress(OSError), open("/proc/self/status", "rb") as status:
        for line in status:
            if line.startswith(b"VmHWM:"):
                return max(children, int(line.split()[1])) * 1024
    return children * 1024


def _close(link: socket.socket) -> None:
    """Unlike `socket.close`, do so although a reader is open on it."""
    if link.fileno() >= 0:
        os.close(link.detach())


def main(connection: str, requests: str, marks: str, *readers: str) -> None:
    """Serve until the job's main process hangs up. The arguments are inherited descriptors."""
    processes.die_with_parent()
    if sys.version_info >= (3, 14):
        faulthandler.enable(c_stack=False)  # It would push Python's stack out of the error.
    else:
        faulthandler.enable()
    del sys.argv[1:]
    for descriptor in (connection, requests, marks, *readers):
        os.set_inheritable(int(descriptor), False)
    link = socket.socket(fileno=int(connection))
    os.register_at_fork(after_in_child=functools.partial(_close, link))
    runner = Runner(link, pipe.open_marks(int(marks)), list(map(int, readers)))
    threading.Thread(target=runner.deliver_on_request, args=(int(requests),), daemon=True).start()
    runner.serve()
