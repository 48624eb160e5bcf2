"""The values that pass between the driver and its helper process."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

HELPER_MODULE = "drmaapool.submit.helper"
"""It appears on the helper's command line, which is how other processes recognise a helper."""

Via = Literal["drmaa", "commands"]
RouteName = Literal["drmaa", "commands", "spawn"]


class Plan(NamedTuple):
    """How a request would be submitted.

    Attributes:
        route: The route that it would take.
        text: The command or the native specification, shell-quoted, for display.
        note: Why it would not go through DRMAA, or ``""``.
    """

    route: RouteName
    text: str
    note: str = ""


class Library(NamedTuple):
    """One libdrmaa that was tried.

    Attributes:
        path: Its file.
        usable: Whether it is the one in use.
        verdict: The batch system that it reports, or why it is unusable.
    """

    path: str
    usable: bool
    verdict: str


class Timeouts(NamedTuple):
    """How long the helper waits, in seconds.

    Attributes:
        command: For one of the batch system's commands.
        library: For one call into libdrmaa. Slurm's takes 18 s to report an outage.
        answer: In ``close``, for a batch system that has not answered yet.
        departure: In ``close``, for cancelled jobs to leave the queue.
        linger: After ``close``, for a batch system that is down to come back.
    """

    command: float = 60
    library: float = 40
    answer: float = 10
    departure: float = 30
    linger: float = 3600


@dataclass
class HelperSetup:
    """All that a helper needs to start, or to take over from one that was killed.

    The driver keeps its copy up to date.

    Attributes:
        backend: The pickled backend.
        held: The live jobs that the driver knows of and has not cancelled.
        unwanted: Those that it has cancelled.
    """

    backend: bytes
    backend_name: str
    via: Via | None
    environ: dict[str, str]
    folder: str
    timeouts: Timeouts
    driver_pid: int
    driver_started: float
    discard: list[str]
    held: set[str] = field(default_factory=set)
    unwanted: set[str] = field(default_factory=set)
    closing: bool = False
