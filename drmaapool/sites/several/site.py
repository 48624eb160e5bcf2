"""One site that passes what the dispatcher asks on to several, and what they say back."""

from __future__ import annotations

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from drmaapool.cluster.status import status_of_options
from drmaapool.config.options import Options
from drmaapool.config.site_options import options_of_sites
from drmaapool.errors import ConfigError, Error
from drmaapool.jobs.events import JobJoined, JobLost, JobUnreachable
from drmaapool.jobs.folder import new_name
from drmaapool.jobs.hosts import HostPolicy
from drmaapool.jobs.job import Job
from drmaapool.jobs.scaling import JobLoad, Need, Reason
from drmaapool.needs import Resources
from drmaapool.protocol.functions import PackedFunction
from drmaapool.protocol.messages import Frame
from drmaapool.sites.base import DaskSite
from drmaapool.sites.events import ScaleAnswered, ShiftOver, SiteClosed
from drmaapool.sites.own_jobs import DEFAULT_SIZE
from drmaapool.sites.several.files import PoolFiles
from drmaapool.sites.several.member import Member
from drmaapool.sites.several.opening import SiteThread, import_sites, wait_for_sites
from drmaapool.sites.several.scaling import SiteScaler
from drmaapool.sites.several.status import combined_status, named_job, no_site_left
from drmaapool.sites.shape_at_sites import ShapeAtSites
from drmaapool.sites.shapes import ShapeFinder
from drmaapool.status import Status

_NEWS = (JobJoined, JobUnreachable, JobLost, ShiftOver, SiteClosed)


class SeveralSites(DaskSite):
    """Job ids and host names begin with their site's name and a colon.

    The sites speak from their own threads. What changes a `Member` waits in a list, which the
    dispatcher's thread works off before it reads one.

    Args:
        open_site: Opens one site.
    """

    shared = False
    capacity = None

    def __init__(self, options: Options, open_site: Callable[[Options], DaskSite]) -> None:
        super().__init__()
        sites = options_of_sites(options)
        import_sites()
        self.name, self.needs, self.hosts = new_name(), options.needs, HostPolicy()
        self.placement = self
        self.shares_files = all(site.ssh is None for site in sites.values())
        if self.shares_files and all(site.cluster is None for site in sites.values()):
            self.workdir = os.getcwd()
        self.listener = lambda *event: None
        self._options, self._open_site = options, open_site
        self._walltimes = {name: site.walltime for name, site in sites.items()}
        self._changes: deque[Callable[[], object]] = deque()
        # Keeps a site's last news from overtaking the news of its end.
        self._hearing = threading.RLock()
        self._closing = threading.Lock()
        self._placed: dict[int, tuple[Member, Resources]] = {}
        self._members: dict[str, Member] = {}
        self._files = self.folder = files = PoolFiles(options, sites, self.name)
        self.log = files.log
        self._scaler = SiteScaler(self._members, self.hosts, self.log)
        try:
            for name, site in sites.items():
                self._add_member(name, files.with_own_logs(name, site))
            self.shape = self._find_shape(None, None, True)
            self._open_all()
        except BaseException:
            self.close()
            raise

    # Opening and closing.

    def _add_member(self, name: str, options: Options) -> None:
        open_site = functools.partial(self._open, name, options)
        on_change = functools.partial(self._site_changed, name)
        self._members[name] = Member(SiteThread(name, options, open_site, on_change, self.log))

    def _open(self, name: str, options: Options) -> DaskSite:
        member, site = self._members[name], self._open_site(options)
        site.listener, site.unrounded = functools.partial(self._hear, member), member.unrounded
        self._files.add_site(name, options, site)
        return site

    def _open_all(self) -> None:
        members = self._members.values()
        for member in members:
            member.thread.begin()
        wait_for_sites([member.thread for member in members])
        errors = {member: member.thread.error for member in members if member.thread.error}
        if len(errors) == len(members):
            raise no_site_left(errors)
        self.usual_size = 0
        for member in members:
            site = member.thread.open
            usual = (site.threads if site.shared else site.usual_size) if site else 0
            if member not in errors:
                self.usual_size += member.options.processes or usual or DEFAULT_SIZE
            if member.thread.opening:
                self.log.warning(f"{member.name} has yet to answer. It joins when it does.")

    def _site_changed(self, name: str) -> None:
        member = self._members[name]
        with self._hearing:
            change = self._lose if member.thread.error else self._admit
            self._changes.append(functools.partial(change, member))
        self.listener("", ScaleAnswered(), [], None)

    def _lose(self, member: Member) -> None:
        """The site is down, so its items go back in line."""
        reason = str(member.thread.error)
        member.problems = (reason,)
        self._files.remove_site(member.name)
        # At the interpreter's exit, a site that opened late is closed before its pool.
        if member.note_left_out(None, reason) and threading.main_thread().is_alive():
            self._files.keep_logs()
            self.log.warning(f"{member.name} is left out: {reason}")
        for job_id in list(member.jobs):
            member.remove_job(job_id)
            lost = JobLost("site", "was lost with its site")
            self.listener(member.qualified(job_id), lost, [], None)
        for shift in list(member.shifts):
            self._forget_shift(shift)
            self.listener("", ShiftOver(shift), [], None)

    def close(self) -> None:
        with self._closing:
            for member in self._members.values():
                member.thread.end()
            try:
                for member in self._members.values():
                    member.thread.join()
            finally:
                self._files.close()

    # What the sites say.

    def _hear(self, member: Member, job_id: str, event: Any, *rest: Any) -> None:
        """A site's `Listener`."""
        if member.early is None and not isinstance(event, _NEWS):
            self.listener(member.qualified(job_id), event, *rest)
        elif isinstance(event, SiteClosed | ShiftOver) and event.error:
            member.thread.fail(event.error)
        else:
            with self._hearing:
                if member.early is not None:
                    member.early.append((job_id, event, *rest))
                elif member.thread.error is None:
                    self._pass_to_pool(member, job_id, event, *rest)

    def _admit(self, member: Member) -> None:
        with self._hearing:
            for said in member.early or ():
                self._pass_to_pool(member, *said)
            member.early = None

    def _pass_to_pool(self, member: Member, job_id: str, event: Any, *rest: Any) -> None:
        if isinstance(event, _NEWS):
            self._changes.append(functools.partial(self._note, member, job_id, event))
        self.listener(member.qualified(job_id), self._for_pool(member, event), *rest)
        if isinstance(event, _NEWS) and not isinstance(event, ShiftOver):
            self.listener("", ScaleAnswered(), [], None)

    def _for_pool(self, member: Member, event: Any) -> Any:
        if isinstance(event, JobJoined):
            machine = member.thread.site.capacity if member.thread.site else None
            host = member.qualified(event.host)
            return event._replace(host=host, site=member.name, machine=machine)
        return event

    def _note(self, member: Member, job_id: str, event: Any) -> None:
        if isinstance(event, ShiftOver):
            self._forget_shift(event.shift)
        elif isinstance(event, JobJoined):
            member.set_job(job_id, event)
        elif isinstance(event, JobLost):
            member.remove_job(job_id)
        elif job_id in member.jobs:
            member.set_job(job_id, None)

    def _catch_up(self) -> None:
        while self._changes:
            self._changes.popleft()()

    # Shapes.

    def shape_finder(self, options: Options) -> ShapeFinder:
        return self._find_shape

    def _find_shape(
        self, declared: Resources | None, asked: Resources | None, exact: bool
    ) -> Resources:
        shapes, unfit = {}, dict[str, Error]()
        for name, member in self._members.items():
            needs, walltime = member.options.needs, member.options.walltime
            try:
                shape = member.shapes.for_call(needs, walltime, declared, asked, exact)
                # Its answer may have changed since its jobs joined, as after an import.
                if site := member.thread.open:
                    site.check_shape(shape)
                shapes[name] = shape
            except ConfigError as error:
                unfit[name] = error.with_traceback(None)
        if not shapes:
            raise no_site_left({self._members[name]: error for name, error in unfit.items()})
        return ShapeAtSites(shapes, unfit, self._walltimes)

    # Shifts and messages.

    def room(self, job: JobJoined, shape: Resources) -> int:
        member = self._members[job.site]
        own = member.own_shape(shape)
        return member.room(job, own) if own else 0

    def free(self, shape: Resources, without: int | None = None) -> int:
        self._catch_up()
        return sum(member.free(shape, without) for member in self._members.values())

    def waits_its_turn(self, shift: int) -> bool:
        member, shape = self._placed.get(shift, (None, None))
        if member is None or shape is None or member.options.cluster is None:
            return False
        return not any(other.free(shape) for other in self._members.values() if other is not member)

    def submit_shifts(self, ids: list[int], label: str, shape: Resources, urgent: bool) -> None:
        # A shared cluster comes last: its workers may be busy with other people's tasks.
        for member in sorted(self._members.values(), key=lambda m: m.options.cluster is not None):
            site, own, count = member.thread.open, member.own_shape(shape), member.free(shape)
            if site and own and count and ids:
                given, ids = ids[:count], ids[count:]
                for shift in given:
                    member.add_shift(shift, own)
                    self._placed[shift] = member, shape
                site.submit_shifts(given, label, own, urgent)
        for shift in ids:  # Their site has just gone down.
            self.listener("", ShiftOver(shift), [], None)

    def withdraw_shift(self, shift_id: int) -> None:
        if (member := self._forget_shift(shift_id)) and (site := member.thread.open):
            site.withdraw_shift(shift_id)

    def _forget_shift(self, shift: int) -> Member | None:
        member, _ = self._placed.pop(shift, (None, None))
        if member is not None:
            member.remove_shift(shift)
        return member

    def send(
        self,
        job_id: str,
        message: object,
        frames: Sequence[Frame] = (),
        functions: Sequence[PackedFunction] = (),
    ) -> None:
        member, own_id = self._split(job_id)
        if site := member.thread.open:
            site.send(own_id, message, frames, functions)

    def flush(self) -> None:
        self._catch_up()
        for member in self._members.values():
            if site := member.thread.open:
                site.flush()

    def _split(self, job_id: str) -> tuple[Member, str]:
        name, _, own_id = job_id.partition(":")
        return self._members[name], own_id

    # Jobs.

    def scale(
        self, needs: Mapping[Resources, Need], ceiling: int, loads: Mapping[str, JobLoad]
    ) -> dict[str, Reason]:
        self._catch_up()
        leaving = self._scaler.scale(needs, ceiling, loads)
        if self._scaler.errors():
            self.listener("", ScaleAnswered(), [], None)
        return leaving

    def dismiss(self, job_id: str, reason: str) -> None:
        self._catch_up()
        member, own_id = self._split(job_id)
        member.remove_job(own_id)
        if site := member.thread.open:
            site.dismiss(own_id, reason)

    def errors(self) -> dict[Resources, Error]:
        self._catch_up()
        return self._scaler.errors()

    def start_over(self, shape: Resources) -> None:
        self._changes.append(functools.partial(self._scaler.start_over, shape))

    # What the user sees.

    def status(self, *, brief: bool = False) -> Status:
        empty = status_of_options(self._options, self.describe())
        return combined_status(empty, self._members.values(), brief=brief)

    def describe(self) -> str:
        return ", ".join(self._members)

    def summary(self) -> str:
        return self.status(brief=True).summary

    def jobs(self) -> list[Job]:
        sites = {member: member.thread.site for member in self._members.values()}
        return [named_job(m, job) for m, site in sites.items() if site for job in site.jobs()]

    def keep_logs(self) -> None:
        self._files.keep_logs()
        for member in self._members.values():
            if site := member.thread.open:
                site.keep_logs()

    def quote_log(self, job_id: str) -> str:
        member, own_id = self._split(job_id)
        return member.thread.site.quote_log(own_id) if member.thread.site else ""

    def locate_log(self, job_id: str) -> str:
        member, own_id = self._split(job_id)
        return member.thread.site.locate_log(own_id) if member.thread.site else ""
