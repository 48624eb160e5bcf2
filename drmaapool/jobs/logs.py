"""The driver's log, and the folder that holds it and each job's output."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import threading
import time

from drmaapool.config.options import Options
from drmaapool.errors import ConfigError
from drmaapool.submit.record import LOG_ROOT
from drmaapool.system.files import read_tail
from drmaapool.system.terminal import above_bars, without_controls
from drmaapool.system.threads import SerialThread

logger = logging.getLogger("drmaapool")

SITE_LOGS = "site-"
"""With a site's name, the folder in a pool's logs that holds those of that site."""

# Writes that fail within this many seconds of each other get one warning.
_SAME_TROUBLE = 600.0
# How many bytes of the log wait in memory while it cannot be written.
_MOST_UNWRITTEN = 1024**2


class Log:
    """Writes to the ``drmaapool`` logger from a thread of its own, so that no caller waits.

    Attributes:
        thread: That thread. It also serves others who must not wait for a file.
        path: The log folder; empty if there is none.
        prefix: What each message begins with.
    """

    path = prefix = ""

    def __init__(self) -> None:
        self.thread = SerialThread("log")

    def log(self, level: int, text: str) -> None:
        self.thread.run(functools.partial(self._write, level, self.prefix + text))

    def info(self, text: str) -> None:
        self.log(logging.INFO, text)

    def warning(self, text: str) -> None:
        self.log(logging.WARNING, text)

    def close(self) -> None:
        """Write what has been logged, unless the file system hangs."""
        self.thread.close()
        self.thread.join(10)

    def _write(self, level: int, text: str) -> None:
        if logger.isEnabledFor(level):
            with above_bars():
                logger.log(level, "%s", text)


class LogFolder(Log):
    """A log that is also written to ``driver.log``, beside the jobs' logs.

    Attributes:
        temporary: Whether the folder is to go at the end, unless something fails.
    """

    def __init__(self, options: Options, name: str) -> None:
        self.temporary = options.log_dir is None
        places = [os.getcwd(), options.shared_dir]
        defaults = [os.path.join(place, LOG_ROOT, name) for place in places]
        self._unwritten = bytearray()
        self._failed_at = float("-inf")
        self._cause = ""
        self._was_removed = False
        problem = ""
        for self.path in [options.log_dir] if options.log_dir else defaults:
            try:
                # Twice, because a pool that ends just now may remove the empty parent.
                with contextlib.suppress(OSError):
                    self._append()
                self._append()
                super().__init__()
                return
            except OSError as error:
                problem = f"Cannot write logs in {self.path}: {error.strerror}."
        raise ConfigError(f"{problem} Set `log_dir` to a folder that you can write.")

    def repair(self) -> None:
        """Make the folder again if it was removed, and write what could not be written."""
        done = threading.Event()
        self.thread.run(self._flush)
        self.thread.run(done.set)
        done.wait(1)  # A log that hangs must not hold up the jobs.

    def close(self) -> None:
        self.thread.run(self._flush)
        super().close()

    def write_failed(self, folder: str, cause: str) -> None:
        """Warn that one of the pool's files could not be written, unless that is known."""
        before, self._failed_at = self._failed_at, time.monotonic()
        if self._failed_at - before > _SAME_TROUBLE:
            self.warning(
                f"Cannot write in {folder}: {cause}. Running work goes on, and the write is "
                "tried again."
            )

    def _write(self, level: int, text: str) -> None:
        super()._write(level, text)
        line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {logging.getLevelName(level)} {text}\n"
        if len(self._unwritten) < _MOST_UNWRITTEN:
            self._unwritten += line.encode(errors="backslashreplace")
        self._flush()

    def _flush(self) -> None:
        try:
            removed = not os.path.isdir(self.path)
            self._was_removed |= removed
            if removed or self._unwritten:
                self._append()
            self._cause = ""
        except OSError as error:
            self._cause = error.strerror or str(error)
            self.write_failed(self.path, self._cause)

    def job_log(self, job_id: str) -> str:
        return os.path.join(self.path, f"{job_id}.log")

    def quote(self, job_id: str) -> str:
        """A sentence that names a job's log and quotes its end."""
        path = self.job_log(job_id)
        lines = read_log(path, 4000).rstrip().splitlines()[-15:]
        if lines:
            return f"Its log ({path}) ends:" + "".join(
                f"\n    {without_controls(line)}" for line in lines
            )
        if self._cause:
            return f"It wrote no log. Nothing can be written in {self.path}: {self._cause}."
        if os.path.exists(path):
            return f"Its log ({path}) is empty."
        if self._was_removed or not os.path.isdir(self.path):
            return f"It has no log, since {self.path} was removed."
        return "It wrote no log. If it started, its node may not see `shared_dir` or `log_dir`."

    def _append(self) -> None:
        os.makedirs(self.path, exist_ok=True)
        with open(os.path.join(self.path, "driver.log"), "ab", buffering=0) as file:
            while self._unwritten:
                del self._unwritten[: file.write(bytes(self._unwritten))]


def read_log(path: str, limit: int = 1024**2) -> str:
    """The last ``limit`` bytes of a log; empty if there is none."""
    try:
        with open(path, "rb") as file:
            return read_tail(file, limit)
    except OSError:
        return ""
