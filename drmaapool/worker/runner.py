"""The process that runs the user's code. It imports no dask."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import pickle
import resource
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from drmaapool.worker import pipe, processes
from drmaapool.worker.functions import Functions
from drmaapool.worker.messages import Batch, Failure, Frame, Results, Returned, Run, Usage
from drmaapool.worker.packing import pack, pack_failure

# Results of slower calls are packed one by one, so one that cannot be read spoils no other.
_SLOW_CALL = 0.01


class Runner:
    """Takes batches from the job's main process, one at a time."""

    def __init__(self, connection: socket.socket, marks: memoryview) -> None:
        self._connection = connection
        self._marks = marks
        self._functions = Functions()
        self._pid = os.getpid()
        self._sending = threading.Lock()
        self._batch: Batch | None = None
        self._began = 0.0
        self._results: list[Any] = []
        self._failures: dict[int, Failure] = {}
        self._sent = 0

    def serve(self) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                self._run(*self._receive())

    def deliver_on_request(self, requests: int) -> None:
        """Send what is finished whenever asked, so that it doesn't wait behind a slow call."""
        while os.read(requests, 1):
            with self._sending:
                if self._batch is not None and len(self._results) > self._sent:
                    self._deliver(self._batch, None)

    def _run(self, run: Run, frames: list[Frame]) -> None:
        batch = run.batch
        for blob in run.forget:
            self._functions.forget(blob)
        for blob, count in run.blobs:
            self._functions.add(blob, frames[:count])
            del frames[:count]
        cpu = _cpu_seconds()
        function = self._load(batch)
        try:
            items = self._functions.unpack(frames)[: run.limit]
        except BaseException as error:
            self._send(Returned(batch.id, pack_failure(error)), [])
            return
        frames.clear()
        with self._sending:
            self._batch, self._began, self._sent = batch, time.perf_counter(), 0
        if isinstance(function, Failure):
            self._failures.update(dict.fromkeys(range(len(items)), function))
            self._results.extend([None] * len(items))
        else:
            self._call(function, items)
        if os.getpid() != self._pid:
            os._exit(0)  # The function forked, and its child returned.
        self._marks[pipe.POSITION] = pipe.SENDING
        del items
        seconds = time.perf_counter() - self._began
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        with self._sending:
            usage = Usage(seconds, _cpu_seconds() - cpu, _peak_memory(), bool(run.blobs))
            self._deliver(batch, usage)
            self._batch, self._results, self._failures = None, [], {}

    def _load(self, batch: Batch) -> Callable[[Any], Any] | Failure:
        try:
            self._functions.initialize(batch.initializer)
        except BaseException as error:
            return pack_failure(error, in_initializer=True)
        get, blobs = self._functions.get, batch.functions
        if batch.style == "call":
            return lambda call: get(blobs[call[0]])(*call[1], **call[2])
        try:
            function = get(blobs[0])
        except BaseException as error:
            return pack_failure(error)
        if batch.style == "star":
            return lambda item: function(*item)
        return function

    def _call(self, function: Callable[[Any], Any], items: Sequence[Any]) -> None:
        marks, results = self._marks, self._results
        append = results.append
        # This loop is the cost of an item, hence the literal indices: POSITION, then STOP.
        # The position is set before the flag is read. The other side does the reverse.
        for marks[0], item in enumerate(items):
            if marks[1] and results:
                break
            try:
                append(function(item))
            except BaseException as error:
                self._failures[len(results)] = pack_failure(error)
                append(None)

    def _deliver(self, batch: Batch, usage: Usage | None) -> None:
        start = self._sent
        values = self._results[start:]
        self._sent += len(values)
        failures = {
            position - start: failure
            for position, failure in self._failures.copy().items()
            if start <= position < self._sent
        }
        frames: list[Frame] = []
        parts: list[tuple[int, int]] = []
        if not batch.singly and time.perf_counter() - self._began < _SLOW_CALL * self._sent:
            with contextlib.suppress(BaseException):
                frames = pack(values)
                parts = [(len(values), len(frames))]
        if not parts:
            for position, value in enumerate(values):
                try:
                    packed = pack([value])
                except BaseException as error:
                    failure = pack_failure(error)
                    text = f"{failure.traceback}The call returned, but its result cannot be sent.\n"
                    failures[position] = failure._replace(traceback=text)
                    packed = pack([None])
                frames += packed
                parts.append((1, len(packed)))
        self._send(Results(batch.id, parts, failures, usage), frames)

    def _send(self, message: object, frames: Sequence[Frame]) -> None:
        for piece in pipe.encode(message, frames):
            self._connection.sendall(piece)

    def _receive(self) -> tuple[Run, list[Frame]]:
        (length,) = pipe.LENGTH.unpack(self._read(pipe.LENGTH.size))
        self._marks[pipe.POSITION] = pipe.LOADING
        run, sizes = pickle.loads(self._read(length))
        return run, [self._read(size) for size in sizes]

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            count = self._connection.recv_into(rest)
            if not count:
                raise EOFError
            rest = rest[count:]
        return data


def _cpu_seconds() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def _peak_memory() -> int:
    children = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    if sys.platform == "darwin":
        return max(children, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    # Linux's ru_maxrss carries over the peak of the process that started this one.
    with contextlib.suppress(OSError), open("/proc/self/status", "rb") as status:
        for line in status:
            if line.startswith(b"VmHWM:"):
                return max(children, int(line.split()[1])) * 1024
    return children * 1024


def main(spec_path: str, connection: str, requests: str, marks: str) -> None:
    """Serve until the job's main process hangs up. The arguments are inherited descriptors."""
    processes.die_with_parent()
    processes.adopt_orphans()
    faulthandler.enable()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    del sys.argv[1:]
    for descriptor in (connection, requests, marks):
        os.set_inheritable(int(descriptor), False)
    link = socket.socket(fileno=int(connection))
    os.register_at_fork(after_in_child=link.close)
    runner = Runner(link, pipe.open_marks(int(marks)))
    threading.Thread(target=runner.deliver_on_request, args=(int(requests),), daemon=True).start()
    runner.serve()
