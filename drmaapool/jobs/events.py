"""What a site tells a pool about its jobs. Each event comes with the job's id."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from drmaapool.jobs.job import Ending
from drmaapool.needs import Resources


class JobJoined(NamedTuple):
    """The job can take work: for the first time, or again after `JobUnreachable`.

    On a dask cluster of the user's, each dask worker counts as a job.

    Attributes:
        workers: How many calls it has room for.
        shape: What each of them asked for; ``None`` for a dask worker, which takes any shape.
        memory: The memory limit that it found: one worker's, or a dask worker's whole.
        resources: A dask worker's resources.
        round_trip: The seconds that ssh adds between a batch's end and the next one's arrival.
        site: With the option ``sites``, its site's name.
        machine: With that option, its site's ``capacity``.
    """

    host: str
    workers: int
    shape: Resources | None
    memory: int | None
    resources: Mapping[str, float] = {}
    round_trip: float = 0.0
    site: str = ""
    machine: tuple[int, int] | None = None


class TimeLimit(NamedTuple):
    """The job's walltime, if it has one, and until when it can be counted on.

    Attributes:
        confirmed: Whether the batch system has confirmed it. A site may set its own.
    """

    walltime: float | None
    deadline: float
    confirmed: bool


class JobUnreachable(NamedTuple):
    """The job's connection broke. Its batches may still be running."""


class JobLost(NamedTuple):
    """The job has ended, and was not told to. The event may come twice."""

    ended_by: Ending | None
    reason: str


JobEvent = JobJoined | TimeLimit | JobUnreachable | JobLost
