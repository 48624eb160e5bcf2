"""The sites' statuses and errors as those of one pool, with each site's name on its part."""

from __future__ import annotations

import copy
import dataclasses
import textwrap
from collections.abc import Collection, Mapping
from typing import Literal, TypeVar

from drmaapool.errors import Error, SubmitError, WorkerStartError
from drmaapool.jobs.job import Job
from drmaapool.sites.several.member import Member
from drmaapool.status import SiteStatus, Status

E = TypeVar("E", bound=Error)


def combined_status(status: Status, members: Collection[Member], *, brief: bool) -> Status:
    """Add each site's part to the status of a pool that has no jobs."""
    for member in members:
        site = member.thread.site
        own = site.status(brief=brief) if site else None
        row = _site_status(member, own)
        problems = list(member.problems) if row.state != "closed" else []
        if row.state == "opening":
            problems.append("It has yet to answer.")
        waiting = list(problems)
        if own and row.state == "open":
            problems += own.problems
            waiting += own.waiting
        jobs, errors = (own.jobs, own.errors) if own else ((), ())
        status = dataclasses.replace(
            status,
            sites=(*status.sites, row),
            workers=status.workers + row.workers,
            jobs=(*status.jobs, *(named_job(member, job) for job in jobs)),
            waiting=(*status.waiting, *(f"{member.name}: {text}" for text in waiting)),
            problems=(*status.problems, *(f"{member.name}: {text}" for text in problems)),
            errors=(*status.errors, *(_named_error(member, error) for error in errors)),
        )
    summary = "; ".join(f"{row.name}: {row.summary.removeprefix('jobs: ')}" for row in status.sites)
    return dataclasses.replace(status, summary=summary)


def named_job(member: Member, job: Job) -> Job:
    host = job.host and member.qualified(job.host)
    return dataclasses.replace(job, id=member.qualified(job.id), host=host, site=member.name)


def no_site_left(errors: Mapping[Member, Error]) -> Error:
    """One error with each site's reason. It has their class, if they have the same."""
    (member, first), *_ = errors.items()
    kinds = (kind for kind in type(first).__mro__ if issubclass(kind, Error))
    common = next(kind for kind in kinds if all(isinstance(e, kind) for e in errors.values()))
    error = _named_error(member, first) if common is type(first) else common()
    reasons = (f"{m.name}: {textwrap.indent(str(e), '  ').lstrip()}" for m, e in errors.items())
    error.args = ("No site is left to run this.\n" + textwrap.indent("\n".join(reasons), "  "),)
    return error


def _site_status(member: Member, own: Status | None) -> SiteStatus:
    thread = member.thread
    state: Literal["opening", "open", "down", "closed"]
    state = "open" if thread.open else "opening" if thread.opening else "closed"
    state = "down" if thread.error else state
    summary = own.summary if own and state != "down" else state
    if state == "open" and member.problems and not any(member.jobs.copy().values()):
        summary = "left out"
    reasons = member.left_out.copy() | ({None: str(thread.error)} if thread.error else {})
    return SiteStatus(
        name=member.name,
        state=state,
        backend=own.backend if own else "",
        workers=own.workers if own and state == "open" else 0,
        summary=summary,
        left_out=tuple(reasons.values()),
    )


def _named_error(member: Member, error: E) -> E:
    error = copy.copy(error)
    error.args = (f"{member.name}: {error}",)
    if isinstance(error, SubmitError | WorkerStartError) and error.job:
        error.job = member.qualified(error.job)
    if isinstance(error, WorkerStartError) and error.host:
        error.host = member.qualified(error.host)
    return error
