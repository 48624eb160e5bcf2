"""Writing a pool's record, in a thread of its own so that no map waits for the disk."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from drmaapool.jobs.logs import logger
from drmaapool.jobs.spec import RUN_VARIABLE
from drmaapool.pool.record import runs
from drmaapool.pool.record.failures import clip
from drmaapool.pool.record.lines import Line, summary_lines
from drmaapool.pool.report import Report, Run
from drmaapool.system.files import write_atomically

# Every failure is kept up to so many, or so many bytes.
_MOST_FAILURES = 100_000
_MOST_BYTES = 48 * 1024**2
# From then on only the first few of each group are, up to so many bytes in all.
_FIRST_OF_GROUP = 3
_MOST_BYTES_IN_ALL = 64 * 1024**2

# All in seconds.
_PAUSE = 1.0
_PAUSE_AFTER_FAILURES = 0.05
_CLOSE_WAIT = 5.0
# The pause after writing the summary is at least this multiple of the CPU time that it took.
_REST = 200
_COMMAND_LENGTH = 500


def new_run(name: str, backend: str, logs: str) -> Run:
    """A run that this process starts now."""
    folder = ""
    with contextlib.suppress(OSError):
        folder = os.getcwd()
    script, *arguments = map(str, sys.argv or [""])
    if os.path.basename(script) == "__main__.py":
        script = os.path.dirname(script)
    return Run(
        name=name,
        path=os.path.join(runs.records_folder(), name),
        command=clip(shlex.join([os.path.basename(script), *arguments]), _COMMAND_LENGTH),
        folder=folder,
        logs=logs,
        host=socket.gethostname(),
        backend=backend,
        aliases=tuple(os.environ.get(RUN_VARIABLE, "").split()),
        started=time.time(),
    )


class RecordWriter:
    """Replaces the summary as the report changes, and adds each failure to a file of their own.

    Args:
        report: Gives the pool's report.
        state: Gives a value that changes with the report and costs less; ``None`` before any work.
    """

    def __init__(self, run: Run, report: Callable[[], Report], state: Callable[[], object]) -> None:
        self._run = run
        self._report = report
        self._state = state
        self._process = runs.this_process()
        self._count = self._bytes = 0
        self._unwritten: deque[bytes] = deque()
        # The size of the file of failures, up to the end of its last whole line.
        self._size = 0
        self._written_state: object = None
        self._written_at = self._rest_until = 0.0
        self._pruned = self._warned = self._closing = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="drmaapool-record", daemon=True)
        self._thread.start()

    def has_room(self, in_group: int) -> bool:
        """Whether a failure is kept that is the ``in_group``-th with its error."""
        if in_group <= _FIRST_OF_GROUP:
            return self._bytes < _MOST_BYTES_IN_ALL
        return self._count < _MOST_FAILURES and self._bytes < _MOST_BYTES

    def add_failure(self, line: Line) -> None:
        self._unwritten.append(encoded := _encode(line))
        self._count += 1
        self._bytes += len(encoded)
        if not self._wake.is_set():
            self._wake.set()

    def close(self) -> None:
        """Write the last report, unless the file system hangs."""
        self._closing = True
        self._wake.set()
        self._thread.join(_CLOSE_WAIT)

    def _serve(self) -> None:
        closing = False
        while not closing:
            for_failures = self._wake.wait(_PAUSE)
            self._wake.clear()
            closing = self._closing
            if (state := self._state()) is None:
                continue
            if not self._pruned:
                self._pruned = True
                runs.prune(os.path.dirname(self._run.path))
            # The summary first: it is small, and tells more if there is room for only one.
            with self._warning_once():
                self._write_summary(state, closing)
            with self._warning_once():
                self._write_failures()
            if for_failures and not self._closing:
                time.sleep(_PAUSE_AFTER_FAILURES)  # So that many are written together.

    @contextlib.contextmanager
    def _warning_once(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._warned:
                self._warned = True
                logger.warning(
                    "Cannot write the record of this run in %s: %s. Work goes on, and the write "
                    "is tried again. Make room there, or set XDG_STATE_HOME to another folder.",
                    *(self._run.path, error.strerror or error),
                )

    def _write_summary(self, state: object, closing: bool) -> None:
        now, began = time.monotonic(), time.thread_time()
        changed = state != self._written_state and now >= self._rest_until
        if not (closing or changed or now - self._written_at >= runs.HEARTBEAT_SECONDS):
            return
        self._make_folder()
        try:
            report = self._report()
            lines = [self._head(report.run or self._run), *summary_lines(report)]
            path = os.path.join(self._run.path, runs.SUMMARY_FILE)
            write_atomically(path, b"".join(map(_encode, lines)))
        finally:
            self._written_at = now
            self._rest_until = now + max(_PAUSE, _REST * (time.thread_time() - began))
        self._written_state = state

    def _write_failures(self) -> None:
        if not (count := len(self._unwritten)):
            return
        self._make_folder()
        path = os.path.join(self._run.path, runs.FAILURES_FILE)
        with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            if file.tell() > self._size:
                file.truncate(self._size)  # What a write that failed has left.
            if not file.seek(0, os.SEEK_END):
                file.write(_encode(self._head(self._run)))
            file.writelines(list(self._unwritten)[:count])
            size = file.tell()
        self._size = size
        for _ in range(count):
            self._unwritten.popleft()

    def _make_folder(self) -> None:
        os.makedirs(os.path.dirname(self._run.path), 0o700, exist_ok=True)
        os.makedirs(self._run.path, 0o700, exist_ok=True)

    def _head(self, run: Run) -> Line:
        fields = vars(run) | {"updated": run.updated or time.time(), "process": self._process}
        return {"kind": "run", "format": runs.FORMAT, **fields}


def _encode(line: Line) -> bytes:
    return f"{json.dumps(line)}\n".encode()
