"""What a pool and its site on a login node say to each other, besides what every site does."""

from __future__ import annotations

from typing import NamedTuple

from drmaapool.cluster.remote import SchedulerAccess
from drmaapool.errors import Error
from drmaapool.jobs.scaling import Reason
from drmaapool.needs import Resources


class SiteFacts(NamedTuple):
    """The attributes of the site's `OwnJobs`, and how to reach its scheduler."""

    needs: Resources
    shape: Resources
    capacity: tuple[int, int] | None
    usual_size: int
    fills_node: bool
    access: SchedulerAccess


class FromJob(NamedTuple):
    """A job's message, or news of it.

    Attributes:
        held: If it counts toward the site's bound on results, the number by which to release it.
    """

    job: str
    message: object
    held: int | None


class Scaled(NamedTuple):
    """The answer to ``scale``. ``starts`` is how often the site had been told to start over."""

    leaving: dict[str, Reason]
    errors: dict[Resources, Error]
    starts: int


class CodeOffer(NamedTuple):
    """A `Function` without its last frame, which the site may have in its cache."""

    id: int
    digest: str


class CodeAnswer(NamedTuple):
    """Whether the site needs the frame. If it does, the driver sends `CodeContent`."""

    id: int
    needed: bool


class CodeContent(NamedTuple):
    """The frame that a `CodeOffer` left out."""
