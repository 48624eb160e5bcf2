"""A site on a login node, which the driver reaches through one ssh connection."""

from __future__ import annotations

import asyncio
import functools
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from drmaapool.config.options import Options
from drmaapool.errors import Error, SubmitError
from drmaapool.jobs.events import JobJoined, JobLost, JobUnreachable, TimeLimit
from drmaapool.jobs.hosts import HostPolicy
from drmaapool.jobs.job import Job
from drmaapool.jobs.requests import Request
from drmaapool.jobs.scaling import JobLoad, Need, Reason
from drmaapool.needs import Resources
from drmaapool.protocol.messages import ForJob, Frame, Function
from drmaapool.sites.base import DaskSite, Outgoing, SiteOwner
from drmaapool.sites.events import ScaleAnswered, SiteClosed
from drmaapool.sites.pool_cluster import RemotePoolCluster
from drmaapool.sites.ssh_messages import (
    CodeAnswer,
    CodeContent,
    CodeOffer,
    FromJob,
    Scaled,
    SiteFacts,
)
from drmaapool.ssh.cache import CACHED_SIZES, digest_of
from drmaapool.ssh.endpoint import Ended
from drmaapool.ssh.link import Connected, Disconnected, Link
from drmaapool.ssh.mirror import SiteMirror
from drmaapool.status import Status


class _SiteFolder:
    """The private folder at the site, as far as `drmaapool jobs`, ``resize`` and ``stop`` need."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self.requests: deque[Request] = deque()

    def write(self, name: str, content: str) -> None:
        if not self._link.trouble:
            self._link.tell("write", name, content)

    def take_requests(self) -> list[Request]:
        return [self.requests.popleft() for _ in range(len(self.requests))]


class OverSsh(DaskSite):
    """Stands in for the `OwnJobs` that runs at the site. It answers from what that last reported.

    While ssh is broken its jobs count as unreachable: they keep their batches, and get no more.
    """

    shared = False
    _owner: SiteOwner | None = None
    _cluster: RemotePoolCluster | None = None

    def __init__(self, options: Options) -> None:
        super().__init__()
        self._mirror = mirror = SiteMirror(options, "drmaapool.sites.on_login_node:PoolService", {})
        self._link, self.name, self.log = mirror.link, mirror.name, mirror.log
        facts: SiteFacts = mirror.details
        self.needs, self.shape, self.capacity, self.usual_size, self.fills_node = facts[:5]
        self.folder = self._folder = _SiteFolder(self._link)
        self.hosts = HostPolicy()
        self._excluded: set[str] = set()
        self._scaled = Scaled({}, {}, 0)
        self._starts = 0
        # The rest belongs to the link's loop.
        self._joined: dict[str, JobJoined] = {}
        self._limits: dict[str, TimeLimit] = {}
        self._offered: dict[int, Frame] = {}
        self._clock = 0.0
        # Nothing is heard before the pool asks for jobs, unless the site ends.
        self.listener = lambda *event: None
        mirror.start(self._receive)

    def start(self, owner: SiteOwner | None = None) -> None:
        self._owner = owner
        if self._link.ended is not None:
            self._receive(Ended(self._link.ended), [])

    def dask_cluster(self) -> RemotePoolCluster | None:
        if self._cluster is None and self._owner is not None:
            self._cluster = RemotePoolCluster(
                self._mirror, self._mirror.details.access, self._owner
            )
        return self._cluster

    def check_shape(self, shape: Resources) -> None:
        self._link.check_packages()  # More may have been imported since the site started.

    def room(self, job: JobJoined, shape: Resources) -> int:
        return job.workers if job.shape == shape else 0

    def submit_shifts(self, ids: list[int], label: str, shape: Resources, urgent: bool) -> None:
        self._link.tell("order", "submit_shifts", ids, label, shape, urgent)

    def withdraw_shift(self, shift_id: int) -> None:
        self._link.tell("order", "withdraw_shift", shift_id)

    def dismiss(self, job_id: str, reason: str) -> None:
        self._link.end.call_soon(self._forget, job_id)
        self._link.tell("order", "dismiss", job_id, reason)

    def flush(self) -> None:
        super().flush()
        if self._outgoing:
            outgoing, self._outgoing = self._outgoing, []
            self._link.end.call_soon(self._post, outgoing)

    def scale(
        self, needs: Mapping[Resources, Need], ceiling: int, loads: Mapping[str, JobLoad]
    ) -> dict[str, Reason]:
        if self._link.trouble:
            return {}
        self.hosts.readmit(time.monotonic())
        for host in self.hosts.excluded.keys() - self._excluded:
            self._link.tell("exclude", host, self.hosts.excluded[host].why)
        self._excluded = set(self.hosts.excluded)
        self._link.tell("scale", needs, ceiling, loads)
        return self._scaled.leaving

    def errors(self) -> dict[Resources, Error]:
        scaled, errors = self._scaled, {}
        for shape, error in scaled.errors.items() if scaled.starts == self._starts else ():
            refused = isinstance(error, SubmitError) and error.cause in ("refused", "never_runs")
            if refused and (smaller := self.unrounded(shape)):
                self.start_over(shape, smaller)
            else:
                errors[shape] = self._mirror.localized(error)
        return errors

    def start_over(self, shape: Resources, smaller: Resources | None = None) -> None:
        self._starts += 1
        self._link.tell("start_over", shape, smaller)

    def status(self, *, brief: bool = False) -> Status:
        return self._mirror.status(brief=brief)

    def describe(self) -> str:
        return self._mirror.description

    def summary(self) -> str:
        return self.status(brief=True).summary

    def jobs(self) -> list[Job]:
        return self._mirror.jobs()

    def keep_logs(self) -> None:
        self._mirror.keep_logs()

    def quote_log(self, job_id: str) -> str:
        self._mirror.fetch_logs([job_id])
        return self._mirror.log.quote(job_id)

    def locate_log(self, job_id: str) -> str:
        return f"{self._mirror.log.job_log(job_id)} and the other jobs' logs"

    def close(self) -> None:
        try:
            if self._cluster is not None:
                self._cluster.disconnect()
        finally:
            self._mirror.close()

    def _post(self, outgoing: Outgoing) -> None:
        for job_id, message, frames in outgoing:
            if type(message) is Function and len(frames[-1]) in CACHED_SIZES:
                *frames, self._offered[message.id] = frames
                message = CodeOffer(message.id, digest_of(self._offered[message.id]))
            self._link.end.channel.post(ForJob(job_id or "", message), frames)

    def _receive(self, message: Any, frames: list[Frame]) -> None:
        kind = type(message)
        if kind is FromJob:
            self._hear_of_job(message, frames)
        elif kind is Scaled:
            before, self._scaled = self._scaled, message
            is_new = (
                message.errors.keys() != before.errors.keys() or message.starts != before.starts
            )
            if is_new or message.leaving != before.leaving:
                self.listener("", ScaleAnswered(), [], None)
        elif kind is CodeAnswer:
            content = self._offered.pop(message.id)
            if message.needed:
                self._link.end.channel.post(CodeContent(), [content])
        elif kind is Request:
            self._folder.requests.append(message)
        elif kind is Connected:
            self._follow_clock(again=not self._clock)
            for job_id, facts in self._joined.items():
                self.listener(job_id, facts._replace(round_trip=self._link.round_trip), [], None)
            self.listener("", ScaleAnswered(), [], None)
        elif kind is Disconnected:
            for job_id in self._joined:
                self.listener(job_id, JobUnreachable(), [], None)
        elif kind is Ended:
            self.listener("", SiteClosed(message.error), [], None)

    def _hear_of_job(self, wrapped: FromJob, frames: list[Frame]) -> None:
        job_id, event, held = wrapped
        if type(event) is JobJoined:
            event = self._joined[job_id] = event._replace(round_trip=self._link.round_trip)
        elif type(event) is TimeLimit:
            self._limits[job_id] = event
            event = event._replace(deadline=self._link.local_time(event.deadline))
        elif type(event) is JobUnreachable:
            self._joined.pop(job_id, None)
        elif type(event) is JobLost:
            self._forget(job_id)
        elif type(event) is SiteClosed and self._cluster is not None:
            self._cluster._expect_end()
        release = None if held is None else functools.partial(self._link.tell, "release", held)
        self.listener(job_id, event, frames, release)

    def _forget(self, job_id: str) -> None:
        self._joined.pop(job_id, None)
        self._limits.pop(job_id, None)

    def _follow_clock(self, *, again: bool = True) -> None:
        """Tell the jobs' deadlines anew if this machine has slept; with ``again``, each second."""
        before, self._clock = self._clock, self._link.local_time(0)
        if abs(self._clock - before) > 1:
            for job_id, limit in self._limits.items():
                self._hear_of_job(FromJob(job_id, limit, None), [])
        if again:
            asyncio.get_running_loop().call_later(1, self._follow_clock)
