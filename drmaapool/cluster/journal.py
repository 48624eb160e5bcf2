"""The log folder: each job's output, and ``driver.log``."""

from __future__ import annotations

import contextlib
import logging
import os
import time

from drmaapool.errors import ConfigError
from drmaapool.options import Options
from drmaapool.submit.record import LOG_ROOT

logger = logging.getLogger("drmaapool")


class Journal:
    """Tells the ``drmaapool`` logger and ``driver.log`` the same things.

    Attributes:
        path: The log folder.
        temporary: Whether the folder is to go at the end, unless something fails.
    """

    def __init__(self, options: Options, name: str) -> None:
        self.temporary = options.log_dir is None
        places = [os.getcwd(), options.shared_dir]
        defaults = [os.path.join(place, LOG_ROOT, name) for place in places]
        problem = ""
        for self.path in [options.log_dir] if options.log_dir else defaults:
            try:
                # Twice, because a pool that ends just now may remove the empty parent.
                with contextlib.suppress(FileNotFoundError):
                    os.makedirs(self.path, exist_ok=True)
                os.makedirs(self.path, exist_ok=True)
                self._append("")
                return
            except OSError as error:
                problem = f"Cannot write logs in {self.path}: {error.strerror}."
        raise ConfigError(f"{problem} Set `log_dir` to a folder that you can write.")

    def log(self, level: int, text: str) -> None:
        logger.log(level, "%s", text)
        stamp = time.strftime("%Y-%m-%d %H:%M:%S")
        with contextlib.suppress(OSError):
            self._append(f"{stamp} {logging.getLevelName(level)} {text}\n")

    def info(self, text: str) -> None:
        self.log(logging.INFO, text)

    def warning(self, text: str) -> None:
        self.log(logging.WARNING, text)

    def job_log(self, job_id: str) -> str:
        return os.path.join(self.path, f"{job_id}.log")

    def read(self, job_id: str, limit: int = 1024**2) -> str:
        """The last ``limit`` bytes of a job's log; empty if it has none."""
        try:
            with open(self.job_log(job_id), "rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - limit))
                return file.read().decode(errors="replace")
        except OSError:
            return ""

    def quote(self, job_id: str) -> str:
        """A sentence that names a job's log and quotes its end."""
        path = self.job_log(job_id)
        lines = self.read(job_id, 4000).rstrip().splitlines()[-15:]
        if lines:
            return f"Its log ({path}) ends:" + "".join(f"\n    {line}" for line in lines)
        if os.path.exists(path):
            return f"Its log ({path}) is empty."
        return "It wrote no log. If it started, its node may not see `shared_dir` or `log_dir`."

    def _append(self, text: str) -> None:
        with open(os.path.join(self.path, "driver.log"), "a", errors="backslashreplace") as file:
            file.write(text)
