"""Asking each site for its part of the jobs, and leaving out those that cannot give any."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping

from drmaapool.errors import Error
from drmaapool.jobs.hosts import HostPolicy
from drmaapool.jobs.logs import Log
from drmaapool.jobs.scaling import JobLoad, Need, Reason
from drmaapool.needs import Resources
from drmaapool.sites.base import DaskSite
from drmaapool.sites.several.allotment import Offer, UsableJob, allot
from drmaapool.sites.several.member import Member
from drmaapool.sites.several.status import no_site_left

# A site that refused a shape is asked again by work that comes so many seconds later. Not during
# a map, or sites that fail slowly might never all be known to have failed.
_ASK_AGAIN_AFTER = 300.0
# A job that goes for one of these reasons leaves its part of the ceiling to any site.
_OF_NO_USE = (Reason.BAD_HOST, Reason.REPLACED, Reason.OUT_OF_TIME)


class SiteScaler:
    """Runs in the dispatcher's thread.

    Args:
        hosts: The pool's policy, which compares the hosts of all sites.
    """

    def __init__(self, members: Mapping[str, Member], hosts: HostPolicy, log: Log) -> None:
        self._members = members
        self._hosts = hosts
        self._log = log
        self._waiting: set[Resources] = set()

    def scale(
        self, needs: Mapping[Resources, Need], ceiling: int, loads: Mapping[str, JobLoad]
    ) -> dict[str, Reason]:
        now = time.monotonic()
        self._hosts.readmit(now)
        self._waiting = {shape for shape, need in needs.items() if need.waiting}
        sites = {}
        for member in self._members.values():
            member.thread.check_deadline()
            if site := member.thread.open:
                sites[member] = site
                self._exclude_hosts(member, site, now)
                self._update_refusals(member, site, now)
        offers = {member.name: self._offer(member, needs) for member in sites}
        jobs = {
            job_id: job
            for member, site in sites.items()
            for job_id, job in self._usable(member, site, offers[member.name], loads)
        }
        # In the order of `loads`, in which the jobs connected.
        allotments = allot(needs, ceiling, offers, (jobs[each] for each in loads if each in jobs))
        leaving: dict[str, Reason] = {}
        for member, site in sites.items():
            ids = {member.qualified(job_id): job_id for job_id in member.jobs}
            own_loads = {own: loads[job_id] for job_id, own in ids.items() if job_id in loads}
            member.leaving = site.scale(*allotments[member.name], own_loads)
            leaving |= {member.qualified(job_id): why for job_id, why in member.leaving.items()}
        return leaving

    def errors(self) -> dict[Resources, Error]:
        """The shapes for which items wait, and which no site will run."""
        errors, members = {}, self._members.values()
        for shape in self._waiting:
            reasons = {member: why for member in members if (why := member.obstacle(shape))}
            if len(reasons) == len(members):
                errors[shape] = no_site_left(reasons)
        return errors

    def start_over(self, shape: Resources) -> None:
        self._waiting.discard(shape)
        for member in self._members.values():
            if own := member.own_shape(shape):
                member.refusals.pop(own, None)

    def _update_refusals(self, member: Member, site: DaskSite, now: float) -> None:
        wanted = set(map(member.own_shape, self._waiting))
        for own, (_, since) in list(member.refusals.items()):
            if own not in wanted and now - since > _ASK_AGAIN_AFTER:
                del member.refusals[own]
        for own, error in site.errors().items():
            member.refusals[own] = error, now
            site.start_over(own)

    def _offer(self, member: Member, needs: Mapping[Resources, Need]) -> Offer:
        shapes, problems = {}, []
        for shape in needs:
            own = member.own_shape(shape)
            if (why := member.obstacle(shape)) and why is not member.thread.error:
                if shape in self._waiting or own in member.refusals:
                    problems.append(str(why))
                    if member.note_left_out(shape, str(why)):
                        self._log.warning(f"{member.name} is left out: {why}")
            elif own is not None:
                shapes[shape] = own, member.most_workers(own)
        member.problems = tuple(dict.fromkeys(problems))
        return Offer(member.most_workers(), shapes)

    def _usable(
        self, member: Member, site: DaskSite, offer: Offer, loads: Mapping[str, JobLoad]
    ) -> Iterator[tuple[str, UsableJob]]:
        for own_id, job in member.jobs.items():
            load = loads.get(job_id := member.qualified(own_id))
            if job is None or load is None or member.leaving.get(own_id) in _OF_NO_USE:
                continue
            # A dask worker that runs nothing of this pool's may be busy with other people's tasks.
            if job.host not in member.excluded and (load.busy or not site.shared):
                room = {shape: site.room(job, own) for shape, (own, _) in offer.shapes.items()}
                shapes = [shape for shape in room if room[shape]]
                workers = max(room.values()) if shapes else job.workers
                yield job_id, UsableJob(member.name, workers, shapes, load)

    def _exclude_hosts(self, member: Member, site: DaskSite, now: float) -> None:
        prefix = member.qualified("")
        excluded = {
            host.removeprefix(prefix): exclusion.why
            for host, exclusion in self._hosts.excluded.items()
            if host.startswith(prefix)
        }
        for host in excluded.keys() - member.excluded:
            site.hosts.exclude(host, excluded[host], now)
        member.excluded = set(excluded)
