"""What a display shows: a status, with its recent maps and the logs of failed jobs."""

from __future__ import annotations

import time
from dataclasses import dataclass

from drmaapool.display import StatusSource
from drmaapool.jobs.job import Job
from drmaapool.jobs.logs import read_log
from drmaapool.status import MapStatus, Status

_LOGS = 3
_LOG_BYTES = 8000
_LOG_LINES = 40
# A shared file system may show a job's last lines this many seconds after they were written.
_LOG_SETTLES = 90.0
# Jobs often fail in a row. Only one that fails this many seconds later starts a new list of logs.
_LIST_STAYS = 60.0
_PAST_MAPS = 3


@dataclass(frozen=True)
class View:
    """A pool or cluster at one moment.

    Attributes:
        kind: The title.
        maps: Recent and current maps.
        logs: The first of the jobs that failed of late, each with the end of its log.
    """

    kind: str
    is_pool: bool
    status: Status
    maps: list[MapStatus]
    logs: list[tuple[Job, str]]


class ViewBuilder:
    """Makes views of one pool or cluster, and keeps its list of logs steady between them."""

    def __init__(self, source: StatusSource) -> None:
        self.source = source
        self._failed: set[str] = set()
        self._listed: list[Job] = []
        self._logs: dict[str, str] = {}

    def look(self) -> View:
        source, status = self.source, self.source.status()
        past = [each for each in status.maps if not each.active][-_PAST_MAPS:]
        maps = [*past, *(each for each in status.maps if each.active)]
        return View(source.kind, source.is_pool, status, maps, self._failed_logs(status))

    def _failed_logs(self, status: Status) -> list[tuple[Job, str]]:
        new = [job for job in status.jobs if job.state == "failed" and job.id not in self._failed]
        for job in sorted(new, key=lambda job: job.ended or 0):
            self._failed.add(job.id)
            if self._listed and (job.ended or 0) - (self._listed[0].ended or 0) > _LIST_STAYS:
                self._listed = []
            self._listed = [*self._listed, job][:_LOGS]
        logs = [(job, self._log(job)) for job in self._listed]
        self._logs = {job.id: text for job, text in logs}
        return logs

    def _log(self, job: Job) -> str:
        if job.id in self._logs and time.time() - (job.ended or 0) > _LOG_SETTLES:
            return self._logs[job.id]
        return "\n".join(read_log(job.log, _LOG_BYTES).rstrip().splitlines()[-_LOG_LINES:])
