"""What every site on a login node does for its driver: it reports its status and its logs."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
import os
import threading
import time
from collections.abc import Collection
from typing import Any

from drmaapool.config.options import Options, options_at_site
from drmaapool.jobs.manager import JobManager
from drmaapool.jobs.origin import ORIGIN_FILE, describe_origin
from drmaapool.protocol.messages import Frame
from drmaapool.ssh import cache
from drmaapool.ssh.endpoint import Endpoint
from drmaapool.ssh.messages import Greeting, JobOutput, KeepLogs, Logged, Setup, StatusChanged
from drmaapool.status import Status

# The least seconds between two looks at the status, and at the jobs' logs.
_STATUS_EVERY, _LOGS_EVERY = 0.25, 2.0
# And each waits for so many times as long as the last look took.
_STATUS_REST, _LOGS_REST = 20, 100
# How many bytes of logs are sent at each look, unless the driver asks for them.
_LOG_BYTES = 256 * 1024
# Of what a log has beyond that, the driver gets the last so many bytes.
_MOST_LOG_BYTES = 16 * 1024**2


class _LogForwarder(logging.Handler):
    def __init__(self, end: Endpoint) -> None:
        super().__init__()
        self._end = end

    def emit(self, record: logging.LogRecord) -> None:
        self._end.post_soon(Logged(record.levelno, self.format(record)))


class SiteService:
    """The base of a site's services. A subclass sets `manager` and `cluster`, and calls `greet`.

    The driver may call any public method: in order on the loop or, if it waits for the answer, in
    a thread.

    Attributes:
        options: The driver's, on top of the site's own configuration.
        greeting: What the driver is told first.
    """

    manager: JobManager
    cluster: Any
    greeting: Greeting

    def __init__(self, end: Endpoint, setup: Setup, *, for_pool: bool) -> None:
        logger = logging.getLogger("drmaapool")
        logger.addHandler(_LogForwarder(end))
        logger.setLevel(logging.INFO)
        self.end = end
        self.options: Options = options_at_site(setup.options, setup.unparsed, for_pool=for_pool)
        self._script, self._role = setup.script, "pool" if for_pool else "cluster"
        self._jobs_sent: dict[str, object] = {}
        self._status_sent: object = None
        self._status_due = self._prune_due = 0.0
        self._log_positions: dict[str, int] = {}
        self._sending_logs = threading.Lock()

    def greet(self, details: object) -> None:
        manager = self.manager
        manager.on_trouble = lambda: self.end.post_soon(KeepLogs())
        manager.folder.write(
            ORIGIN_FILE, describe_origin(self._role, manager.logs.path, self._script)
        )
        status = dataclasses.replace(self.status(), jobs=())
        self.greeting = Greeting(manager.name, manager.logs.path, status, details)

    def status(self) -> Status:
        raise NotImplementedError

    def call_cluster(self, name: str, arguments: Any, keywords: Any) -> Any:
        """Call a method of the dask cluster object, or read an attribute of it."""
        try:
            found = getattr(self.cluster, name)
            return found(*arguments, **keywords) if callable(found) else found
        finally:
            self.end.call_soon(self.send_status)

    def receive(self, message: Any, frames: list[Frame]) -> None:
        """Take a message of the driver's that is not a call."""
        raise NotImplementedError

    def driver_is_away(self) -> None:
        """The connection has broken."""

    def close(self) -> None:
        """End all jobs, and remove all files. Called in a thread."""
        raise NotImplementedError

    async def run(self) -> None:
        """Work until cancelled."""
        await asyncio.gather(self._follow_status(), self._follow_logs())

    def send_status(self) -> None:
        """Send what has changed, on the loop. With thousands of jobs, calls are taken together."""
        if time.monotonic() < self._status_due:
            return
        began, status = time.thread_time(), self.status()
        # A job's times differ a little at each reading.
        states = {
            j.id: (j.state, j.reason, j.host, j.workers, j.ended is None) for j in status.jobs
        }
        jobs = [job for job in status.jobs if states[job.id] != self._jobs_sent.get(job.id)]
        compared = dataclasses.replace(status, jobs=(), errors=()), list(map(str, status.errors))
        if jobs or compared != self._status_sent:
            self._jobs_sent, self._status_sent = dict(states), compared
            self.end.channel.post(StatusChanged(dataclasses.replace(status, jobs=()), jobs))
        took = time.thread_time() - began
        self._status_due = time.monotonic() + (_STATUS_REST * took if took > 0.005 else 0)

    def send_logs(self, jobs: Collection[str] | None, budget: int | None = None) -> None:
        """Send what is new in the logs of these jobs, or of all; at most ``budget`` bytes."""
        logs = self.manager.logs
        with self._sending_logs:
            if jobs is None:
                jobs = [job.id for job in self.manager.jobs() if job.state != "pending"]
            for job in jobs:
                with contextlib.suppress(OSError):
                    data = self._read_on(job, logs.job_log(job), budget)
                    if data:
                        self.end.post_soon(JobOutput(job), [data])
                    if budget is not None and (budget := budget - len(data)) <= 0:
                        return

    def _read_on(self, job: str, path: str, most: int | None) -> bytes:
        position, size = self._log_positions.get(job, 0), os.stat(path).st_size
        if size <= position:
            return b""
        skipped = 0 if most else max(0, size - position - _MOST_LOG_BYTES)
        with open(path, "rb") as file:
            file.seek(position + skipped)
            data = file.read(most or _MOST_LOG_BYTES)
            self._log_positions[job] = file.tell()
        note = f"\n[drmaapool: {skipped:,} bytes of this log were not copied from the site]\n"
        return note.encode() + data if skipped else data

    def _prune_daily(self) -> None:
        if time.monotonic() >= self._prune_due:
            self._prune_due = time.monotonic() + 86400
            cache.prune()

    async def _follow_status(self) -> None:
        while True:
            if self.end.connected:
                self.send_status()
            await asyncio.sleep(_STATUS_EVERY)

    async def _follow_logs(self) -> None:
        while True:
            await self.end.channel.wait_for_room()
            await asyncio.to_thread(self._prune_daily)
            began = time.monotonic()
            if self.end.connected:
                await asyncio.to_thread(self.send_logs, None, _LOG_BYTES)
            await asyncio.sleep(max(_LOGS_EVERY, min(60, _LOGS_REST * (time.monotonic() - began))))
