"""What a pool or a cluster is doing at one moment."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from drmaapool.errors import SubmitError, WorkerStartError
from drmaapool.jobs.job import Job
from drmaapool.needs import Resources
from drmaapool.units import rough_time

# How many busy workers a printed status lists for each map.
_SHOWN = 5


@dataclass(frozen=True)
class MapStatus:
    """The counts of one map, or of an unbroken run of single calls.

    Attributes:
        id: Tells it from the pool's other maps.
        function: The function's name; for single calls, that of the first.
        active: Whether it is under way.
        started: When it started, in seconds since the epoch.
        total: How many items it has; ``None`` while that is not known.
        done: How many have ended, including those that failed, were restored or were skipped.
        failed: How many ended in an error.
        restored: How many results came from a checkpoint.
        queued: How many have been read from the input, and wait for a worker.
        rate: How many items end in a second, of late; ``None`` before the first has run, and once
            the map is over. Restored items and the wait for the first worker do not count.
        refusal: The error, if items of it were given up because no worker could be had.
        skipped: How many did not run, because what they were given had failed.
    """

    id: int
    function: str
    active: bool
    started: float
    total: int | None
    done: int
    failed: int
    restored: int
    queued: int
    rate: float | None = None
    refusal: str = ""
    skipped: int = 0

    @property
    def seconds_left(self) -> float | None:
        """The time to the end at the present `rate`; ``None`` without a rate or a `total`."""
        return (self.total - self.done) / self.rate if self.rate and self.total else None


@dataclass(frozen=True)
class RunningItems:
    """What one worker is running.

    A worker does not report each item of a batch of quick items, so only the batch is known.

    Attributes:
        map: The ``id`` of the map.
        indices: The positions in the input of the items that may be running. A worker runs one at
            a time. Single calls are numbered in the order that the pool got them.
        job: The job's id; with the option ``cluster``, the dask worker's.
        host: The job's node.
        seconds: The time since the batch was sent. No item of it has run for longer.
    """

    map: int
    indices: Sequence[int]
    job: str
    host: str
    seconds: float

    @property
    def index(self) -> int | None:
        """The position of the running item, or ``None`` if it may be one of several."""
        return self.indices[0] if len(self.indices) == 1 else None


@dataclass(frozen=True)
class SiteStatus:
    """One of a pool's ``sites``.

    Attributes:
        name: What its jobs' ids and its hosts' names begin with.
        state: ``opening``, ``open``, ``closed``, or ``down`` if it is left out for good.
        backend: Its batch system and its login node; empty until it has opened.
        workers: How many are connected.
        summary: One line on its jobs.
        left_out: Why it has been left out so far, wholly or for some shape of job.
    """

    name: str
    state: Literal["opening", "open", "down", "closed"]
    backend: str = ""
    workers: int = 0
    summary: str = ""
    left_out: tuple[str, ...] = ()


@dataclass(frozen=True, repr=False)
class Status:
    """A pool, executor or cluster at one moment. Print it for a short account.

    Work goes on while it is put together, so two of its counts may differ by a batch.

    Attributes:
        state: ``open``, ``closing`` or ``closed``. An asynchronous cluster is ``new`` until it is
            awaited.
        backend: The backend's name; with the option ``cluster``, the scheduler's address; with
            ``sites``, their names.
        shared: Whether the option ``cluster`` was given, so that there are no jobs.
        resources: The options ``cpus``, ``memory``, ``gpus`` and ``queue``.
        walltime: That option, in seconds.
        item_timeout: That option, in seconds.
        workers: How many are connected; with the option ``cluster``, dask's threads.
        min_workers: How many are kept without work.
        max_workers: The ceiling, which may be `math.inf`.
        jobs: Every job so far, in the order submitted.
        summary: One line on the jobs, as the progress bar shows it.
        waiting: Why items, tasks or jobs wait, in sentences.
        problems: Those of the sentences that tell of an obstacle to new jobs.
        errors: An error, raised or not, for each job that failed before it connected, and one
            while the batch system does not answer.
        maps: The maps under way and at least the last ten that ended, the oldest first. A
            `Cluster` has none.
        running: What each busy worker is running, the longest first.
        done: How many items of all maps returned a result.
        failed: How many ended in an error.
        retried: How many times an item was run again.
        sites: Each site, if the option ``sites`` was given.
    """

    state: Literal["new", "open", "closing", "closed"]
    backend: str
    shared: bool
    resources: Resources
    walltime: float | None
    item_timeout: float | None
    workers: int = 0
    min_workers: int = 0
    max_workers: float = 0
    jobs: tuple[Job, ...] = ()
    summary: str = ""
    waiting: tuple[str, ...] = ()
    problems: tuple[str, ...] = ()
    errors: tuple[SubmitError | WorkerStartError, ...] = ()
    maps: tuple[MapStatus, ...] = ()
    running: tuple[RunningItems, ...] = ()
    done: int = 0
    failed: int = 0
    retried: int = 0
    sites: tuple[SiteStatus, ...] = ()

    @property
    def size(self) -> float:
        """The ceiling; with the option ``cluster``, no more than the workers that there are."""
        return min(self.max_workers, max(1, self.workers)) if self.shared else self.max_workers

    def __repr__(self) -> str:
        head = self.state + (f" on {self.backend}" if self.backend else "")
        lines = ["; ".join(filter(None, [head, f"workers: {self.workers:,}", self.summary]))]
        for each in self.maps:
            if each.active:
                lines.append(describe_map(each))
                own = [items for items in self.running if items.map == each.id]
                lines += map(_describe_running, own[:_SHOWN])
                if len(own) > _SHOWN:
                    lines.append(f"  and {len(own) - _SHOWN:,} more workers")
        return "\n".join([*lines, *self.waiting])


def describe_map(each: MapStatus) -> str:
    """A map's counts and pace as one line."""
    counts = describe_counts(each.function, each.done, each.total, each.failed)
    return ", ".join([counts, *describe_pace(each.rate, each.seconds_left)])


def describe_counts(function: str, done: int, total: int | None, failed: int) -> str:
    """A map's counts as one line."""
    of_total = "" if total is None else f" of {total:,}"
    return f"{function}: {done:,}{of_total} items" + (f", {failed:,} failed" if failed else "")


def describe_pace(rate: float | None, seconds_left: float | None) -> list[str]:
    """Those of the two that are known, as in ``["0.6 items/s", "3 min left"]``."""
    if not rate:
        return []
    unit, seconds = ("s", 1) if rate >= 0.1 else ("min", 60) if rate >= 1 / 60 else ("h", 3600)
    count = rate * seconds
    left = [] if seconds_left is None else [f"{rough_time(seconds_left)} left"]
    return [f"{count:{',.0f' if count >= 10 else '.2g'}} items/{unit}", *left]


def _describe_running(items: RunningItems) -> str:
    which = f"item {items.index}"
    if items.index is None:
        which = f"a batch of {len(items.indices):,} from item {items.indices[0]}"
    return f"  {which}, in job {items.job} on {items.host}, for {items.seconds:.0f} s"
