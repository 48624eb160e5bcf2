"""The dispatcher's view of connected jobs, their workers, and the shifts and batches on them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from drmaapool.dispatch.spans import Span
from drmaapool.dispatch.work import Work
from drmaapool.jobs.events import JobJoined, TimeLimit
from drmaapool.needs import Resources
from drmaapool.protocol.functions import PackedFunction
from drmaapool.sites.capacity import Capacity
from drmaapool.sites.shape_at_sites import shape_at

State = Literal["pending", "working", "idle", "refused", "ending"]
"""
pending: submitted to dask, and not yet started.
working: its worker has a batch.
idle: its queue has nothing to hand out.
refused: its worker may run none of the items that wait. It stays, so the next lands elsewhere.
ending: told to end, which dask has yet to see.
"""


class ConnectedJob:
    """A job that has joined, and has not been lost or let go.

    Attributes:
        shared: Whether it is a dask worker, which also runs other people's tasks.
        room: How many shifts of each shape dask can place on it. Empty while it is unreachable.
        workers: Those that have had a shift, by index.
        batches: Those that its workers have.
        functions: The large ones that it has been sent, by id.
        draining: Whether it is to take no more work.
        too_short: The workers that have just refused work for lack of walltime.
        requeued: The names of the work whose calls have found its time too short.
        used: Whether it has had a batch since the last look at the pool's size.
        tasks_waiting: How many dask tasks wait for one of its threads.
    """

    def __init__(
        self, job_id: str, facts: JobJoined, capacity: Capacity | None, now: float
    ) -> None:
        self.id = job_id
        self.facts = facts
        self.host = facts.host
        self.shared = facts.shape is None
        self.capacity = capacity
        self.joined = now
        self.limit = TimeLimit(None, math.inf, confirmed=True)
        self.reachable = False
        self.room: dict[Resources, int] = {}
        self.workers: dict[int, Worker] = {}
        self.batches: dict[int, RunningBatch] = {}
        self.functions: set[int] = set()
        self.draining = False
        self.too_short: set[Worker] = set()
        self.requeued: set[str] = set()
        self.used = False
        self.tasks_waiting = 0


@dataclass(eq=False, slots=True)
class Worker:
    """Room for one call at a time.

    Attributes:
        batch: The one that it runs, which may outlast the shift that fetched it.
        next_batch: One that it has at hand.
    """

    job: ConnectedJob
    index: int
    shift: Shift | None = None
    batch: RunningBatch | None = None
    next_batch: RunningBatch | None = None
    used: bool = False

    def is_fresh(self, now: float) -> bool:
        """Whether it has as much walltime left as any worker will ever have."""
        job = self.job
        return not self.used and now - job.joined < max(3, (job.limit.walltime or 0) / 20)


@dataclass(eq=False, slots=True)
class RunningBatch:
    """A batch that a worker has taken.

    Attributes:
        span: Its items, less those that were handed back.
        size: How many were sent.
        functions: Held here so that the job keeps them.
        on_fresh_worker: Whether it had the whole of a job's walltime.
        unsent_bytes: The size of its items, if they are large and have yet to reach the job.
        settled: How many of its items, from the start, have their outcome.
        overdue: Whether it has passed its budget.
        at_last_item: Whether only its last item can still be running.
    """

    id: int
    work: Work
    shape: Resources
    span: Span
    size: int
    functions: list[PackedFunction]
    worker: Worker
    began: float
    on_fresh_worker: bool
    unsent_bytes: int = 0
    settled: int = 0
    overdue: bool = False
    at_last_item: bool = False
    aborted: bool = False

    @property
    def job(self) -> ConnectedJob:
        return self.worker.job

    @property
    def asked(self) -> Resources:
        """Its shape at its job's site."""
        facts = self.job.facts
        return facts.shape or shape_at(self.shape, facts.site)

    @property
    def rest(self) -> Span:
        return self.span.part(self.settled)

    @property
    def running(self) -> Sequence[int]:
        """The indices of the items that may be running. Any thread may ask."""
        at_last_item = self.at_last_item  # First: the span is cut before this is set.
        rest = self.span.indices[self.settled :]
        return rest[-1:] if at_last_item else rest


class Queue:
    """The work of one name that waits for workers of one shape, and the shifts that serve it.

    Attributes:
        works: Those that have items to hand out, in the order of their turns.
        shifts: By state, the longest in that state first.
        promised: How many shifts of other queues are ending to make way for it.
        stuck: How many of its shifts were withdrawn because they did not start.
        served: Whether it has had a batch since it was last without shifts.
        submitted_at: When it last got a shift. Of equal queues, the earliest gets the next.
    """

    def __init__(self, name: str, shape: Resources) -> None:
        self.name = name
        self.shape = shape
        self.works: dict[Work, None] = {}
        self.shifts: dict[State, dict[Shift, None]] = {
            state: {} for state in ("pending", "working", "idle", "refused", "ending")
        }
        self.promised = 0
        self.stuck = 0
        self.served = False
        self.refused_at = self.submitted_at = -math.inf

    @property
    def coming(self) -> int:
        """How many shifts will ask for a batch without first finishing one."""
        return len(self.shifts["pending"]) + len(self.shifts["idle"]) + self.promised

    @property
    def share(self) -> int:
        """How many of the pool's workers it has."""
        return self.coming + len(self.shifts["working"])

    def shortfall(self, most: int) -> int:
        """How many more shifts it could use, counted up to ``most``."""
        if not self.works:
            return 0
        # Refused and stuck shifts do no work, so one more is wanted for each.
        short = len(self.shifts["refused"]) + self.stuck - self.coming
        for work in self.works:
            short += work.waiting(self.shape)
            if short >= most:
                return most
        return max(0, short)


@dataclass(eq=False, slots=True)
class Shift:
    """One dask task.

    Attributes:
        began: When it started, or until then when it was submitted.
        since: When it entered its state.
        successor: The queue that it is ending for.
    """

    id: int
    queue: Queue
    began: float
    since: float
    state: State = "pending"
    worker: Worker | None = None
    successor: Queue | None = None
