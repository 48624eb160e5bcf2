"""The engine's view of connected jobs, their workers, and the batches on them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from drmaapool.cluster.job import Entry
from drmaapool.needs import Resources
from drmaapool.pool.spans import Span
from drmaapool.pool.work import Work


class Post:
    """A connected job.

    Attributes:
        blobs: The functions that it has been sent.
        draining: Whether it is to take no more work.
        too_short: Whether it has just had to refuse work for lack of walltime.
    """

    def __init__(self, entry: Entry, now: float) -> None:
        self.entry = entry
        self.id = entry.id
        self.shape: Resources = entry.shape
        self.host = entry.host or ""
        self.seats = [Seat(self, index) for index in range(entry.workers)]
        self.blobs: set[int] = set()
        self.joined = self.idle_since = now
        self.draining = False
        self.too_short = False

    @property
    def flights(self) -> list[Flight]:
        return [flight for seat in self.seats for flight in seat.flights]

    @property
    def busy(self) -> bool:
        return any(seat.flights for seat in self.seats)


@dataclass(eq=False)
class Seat:
    """One worker. The first of its ``flights`` runs; a second may wait at hand."""

    post: Post
    index: int
    flights: list[Flight] = field(default_factory=list)
    used: bool = False

    def fresh(self, now: float) -> bool:
        """Whether it has as much walltime left as any worker will ever have."""
        return not self.used and now - self.post.joined < max(3, (self.post.entry.limit or 0) / 20)


@dataclass(eq=False)
class Flight:
    """A batch on its way through a worker.

    Attributes:
        span: Its items, less those that were handed back.
        size: How many were sent.
        settled: How many of them, from the start, have their outcome.
        began: When it became its worker's running batch.
        overdue: Whether it has passed its budget, so that only its last item can be running.
        on_fresh_seat: Whether it had the whole of a job's walltime.
    """

    id: int
    work: Work
    span: Span
    seat: Seat
    began: float
    on_fresh_seat: bool
    settled: int = 0
    overdue: bool = False
    aborted: bool = False
    blobs: list[int] = field(default_factory=list)
    task: Any = None
    size: int = field(init=False)

    def __post_init__(self) -> None:
        self.size = len(self.span)

    @property
    def shape(self) -> Resources:
        return self.seat.post.shape

    @property
    def rest(self) -> Span:
        return self.span.part(self.settled)
