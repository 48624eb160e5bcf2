"""The driver's copy of a site's status and logs."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from drmaapool.config.options import Options
from drmaapool.errors import Error
from drmaapool.jobs.job import FINAL_STATES, Job
from drmaapool.jobs.logs import LogFolder
from drmaapool.jobs.origin import describe_script
from drmaapool.protocol.messages import Frame
from drmaapool.ssh.link import Link
from drmaapool.ssh.messages import Greeting, JobOutput, KeepLogs, Logged, Setup, StatusChanged
from drmaapool.status import Status
from drmaapool.submit.record import remove_logs

E = TypeVar("E", bound=BaseException)

# For how many seconds the driver waits for logs: to quote one, and for all at the end.
_QUOTE_SECONDS, _LAST_LOGS_SECONDS = 10.0, 120.0


class SiteMirror:
    """Starts a site over ssh, and keeps what it reports. Any thread may read that.

    Args:
        service: The class that the site runs, as ``"module:name"``.
        arguments: For that class.

    Attributes:
        details: That class's part of the greeting.
        log: The log folder on this machine, to which the jobs' logs are copied.
    """

    def __init__(self, options: Options, service: str, arguments: Mapping[str, Any]) -> None:
        setup = Setup(options.for_site(), options.at_site, describe_script(), arguments)
        self.link = Link(options, service, setup)
        greeting: Greeting = self.link.greeting
        self.name, self.details = greeting.name, greeting.details
        self.description = f"{greeting.status.backend} at {options.ssh}"
        self._status, self._site_logs = greeting.status, greeting.logs
        self._jobs: dict[str, Job] = {}
        self._pid = os.getpid()
        try:
            self.log = LogFolder(options, self.name)
        except BaseException:
            self.link.close()
            raise
        self._keep = not self.log.temporary

    def start(self, receiver: Callable[[Any, list[Frame]], None]) -> None:
        """Pass all other messages to ``receiver``, on the link's loop."""
        self._receiver = receiver
        self.link.start(self._receive, self.log, "" if self._keep else self.log.path)

    def status(self, *, brief: bool = False) -> Status:
        status, trouble = self._status, self.link.trouble
        status = dataclasses.replace(
            status,
            backend=self.description,
            jobs=() if brief else tuple(self.jobs()),
            errors=() if brief else tuple(map(self.localized, status.errors)),
        )
        if self.link.ended is not None:
            return dataclasses.replace(status, state="closed", workers=0, waiting=(), problems=())
        if not trouble:
            return status
        sentence = f"{trouble[0].upper()}{trouble[1:]}."
        return dataclasses.replace(
            status,
            summary=trouble,
            waiting=(sentence, *status.waiting),
            problems=(sentence, *status.problems),
        )

    def jobs(self) -> list[Job]:
        jobs = list(self._jobs.copy().values())
        if self.link.ended is None:
            return jobs
        ended = {"state": "unknown", "reason": "its site has ended"}
        return [j if j.state in FINAL_STATES else dataclasses.replace(j, **ended) for j in jobs]  # type: ignore[arg-type]

    def localized(self, error: E) -> E:
        """The error, naming this machine's copy of any log."""
        error = copy.copy(error)
        error.args = tuple(self._with_own_paths(a) if type(a) is str else a for a in error.args)
        return error

    def keep_logs(self) -> None:
        if not self._keep:
            self._keep = True
            self.link.keep_logs()

    def fetch_logs(self, jobs: Iterable[str] | None, timeout: float = _QUOTE_SECONDS) -> None:
        """Wait until the logs of these jobs, or of all, have arrived; not while ssh is broken."""
        with contextlib.suppress(Error):
            if not self.link.trouble:
                self.link.ask("send_logs", jobs and list(jobs), timeout=timeout, until_break=True)

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        try:
            if self._keep:
                self.link.stop_uploads()
                self.fetch_logs(None, _LAST_LOGS_SECONDS)
        finally:
            self.link.close()
            self.log.close()
            if not self._keep:
                remove_logs(self.log.path)

    def _with_own_paths(self, text: str) -> str:
        return text.replace(self._site_logs, self.log.path)

    def _receive(self, message: Any, frames: list[Frame]) -> None:
        kind = type(message)
        if kind is StatusChanged:
            for job in message.jobs:
                self._jobs[job.id] = dataclasses.replace(job, log=self.log.job_log(job.id))
            self._status = message.status
        elif kind is Logged:
            self.log.log(message.level, self._with_own_paths(message.text))
        elif kind is JobOutput:
            self._append(message.job, frames[0])
        elif kind is KeepLogs:
            self.keep_logs()
        else:
            self._receiver(message, frames)

    def _append(self, job_id: str, data: Frame) -> None:
        # Not in the log's own thread, which may be waiting for this very text, to quote it.
        try:
            with open(self.log.job_log(job_id), "ab") as file:
                file.write(data)
        except OSError as error:
            self.log.write_failed(self.log.path, error.strerror or str(error))
