"""What a site tells its driver besides its jobs' messages, and what it is set up with."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from drmaapool.jobs.job import Job
from drmaapool.status import Status


class Setup(NamedTuple):
    """What a site is started with.

    Attributes:
        options: Those that the user set, parsed.
        unparsed: The options that name the site's own paths and addresses.
        script: What the command line shows as the driver's script.
        arguments: Further ones for the site's service.
    """

    options: Mapping[str, Any]
    unparsed: Mapping[str, Any]
    script: str
    arguments: Mapping[str, Any]


class Greeting(NamedTuple):
    """What a site says first.

    Attributes:
        name: The pool's or cluster's name.
        logs: The site's log folder.
        details: What only one kind of service has to say.
    """

    name: str
    logs: str
    status: Status
    details: Any


class StatusChanged(NamedTuple):
    """The site's status. Its ``jobs`` are only those that have changed."""

    status: Status
    jobs: list[Job]


class Logged(NamedTuple):
    """A line for the driver's log."""

    level: int
    text: str


class JobOutput(NamedTuple):
    """The next bytes of a job's log, in the frame."""

    job: str


class KeepLogs(NamedTuple):
    """Something has failed at the site, so the logs should outlast the pool."""
