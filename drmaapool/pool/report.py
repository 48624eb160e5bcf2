"""What a pool has done, and what it used of what it asked for."""

from __future__ import annotations

import importlib
import reprlib
import time
from collections import Counter, deque
from dataclasses import dataclass, replace
from typing import Any

from drmaapool.cluster.job import Job
from drmaapool.needs import Resources
from drmaapool.pool.seats import Flight, Post
from drmaapool.units import Size, format_size
from drmaapool.worker.messages import Usage
from drmaapool.worker.packing import describe

_KEPT = 10_000
_SHOWN = 10


@dataclass(frozen=True)
class ItemFailure:
    """An item that ended in an error. ``job`` and ``host`` are ``None`` if it never ran."""

    index: int
    item: Any
    job: str | None
    host: str | None
    error: BaseException


@dataclass(frozen=True)
class Escalation:
    """An item that ran out of ``memory`` and was run again with ``new_memory``."""

    index: int
    memory: Size
    new_memory: Size


@dataclass(frozen=True)
class ResourceUse:
    """What the workers of one shape of job used.

    Attributes:
        asked: What each of them asked for.
        peak_memory: The most bytes that one held.
        busy_seconds: The time that they spent in calls, together.
        cpu_seconds: The CPU time of those calls.
    """

    asked: Resources
    peak_memory: int = 0
    busy_seconds: float = 0.0
    cpu_seconds: float = 0.0

    @property
    def cpus(self) -> float:
        """How many CPUs a busy worker used on average."""
        return self.cpu_seconds / self.busy_seconds if self.busy_seconds else 0.0


@dataclass(frozen=True)
class Stretch:
    """A time in which one worker of a job ran one function, in seconds since the epoch."""

    job: str
    worker: int
    function: str
    start: float
    end: float
    items: int


@dataclass(frozen=True, repr=False)
class Report:
    """A pool's work so far. Lists of items hold at most 10,000 entries; the counts are whole.

    Attributes:
        done: How many items returned a result.
        failed: How many ended in an error.
        retried: How many times an item was run again after a failure or a lost job.
        failures: The items that ended in an error.
        escalations: The items that were given more memory.
        jobs: Every job, and how it ended.
        usage: Memory and CPU use, for each shape of job.
        timeline: When each worker was busy.
    """

    done: int
    failed: int
    retried: int
    failures: tuple[ItemFailure, ...]
    escalations: tuple[Escalation, ...]
    jobs: tuple[Job, ...]
    usage: tuple[ResourceUse, ...]
    timeline: tuple[Stretch, ...]

    def __repr__(self) -> str:
        lines = [f"Items: {self.done:,} done, {self.failed:,} failed, {self.retried:,} retried"]
        for failure in self.failures[:_SHOWN]:
            where = f" on {failure.host}" if failure.host else ""
            error = describe(failure.error).splitlines()[0]
            lines.append(f"  item {failure.index} ({reprlib.repr(failure.item)}){where}: {error}")
        if self.failed > _SHOWN:
            lines.append(f"  and {self.failed - _SHOWN:,} more")
        steps = Counter((step.memory, step.new_memory) for step in self.escalations)
        for (had, got), count in steps.items():
            lines.append(f"  {count} ran out of {format_size(had)} and got {format_size(got)}")
        lines.append(f"Jobs: {len(self.jobs)}")
        for (state, reason), count in Counter((j.state, j.reason) for j in self.jobs).items():
            lines.append(f"  {count} {state}" + (f": {reason}" if reason else ""))
        for use in self.usage:
            memory = format_size(use.asked.memory) if use.asked.memory else "the site's default"
            lines.append(
                f"A worker used up to {use.peak_memory / 1024**2:,.0f}MB of {memory}, "
                f"and {use.cpus:.2f} of {use.asked.cpus or 1} CPUs while busy"
            )
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return str(importlib.import_module("drmaapool.notebook").html(self))


class Recorder:
    """Gathers a report. The engine's thread writes, and any thread reads."""

    def __init__(self) -> None:
        self.done = 0
        self.retried = 0
        self._failed = 0
        self._failures: list[ItemFailure] = []
        self._escalations: list[Escalation] = []
        self._usage: dict[Resources, ResourceUse] = {}
        self._past: deque[Stretch] = deque(maxlen=_KEPT)
        self._latest: dict[tuple[str, int], Stretch] = {}

    def failed(self, index: int, item: Any, post: Post | None, error: BaseException) -> None:
        self._failed += 1
        if len(self._failures) < _KEPT:
            job, host = (post.id, post.host) if post else (None, None)
            self._failures.append(ItemFailure(index, item, job, host, error))

    def escalated(self, index: int, memory: Size, new_memory: Size) -> None:
        if len(self._escalations) < _KEPT:
            self._escalations.append(Escalation(index, memory, new_memory))

    def used(self, flight: Flight, usage: Usage) -> None:
        use = self._usage.get(flight.shape) or ResourceUse(flight.shape)
        self._usage[flight.shape] = ResourceUse(
            flight.shape,
            max(use.peak_memory, usage.peak_memory),
            use.busy_seconds + usage.seconds,
            use.cpu_seconds + usage.cpu_seconds,
        )
        end, label = time.time(), flight.work.tally.label
        worker = flight.seat.post.id, flight.seat.index
        last = self._latest.get(worker)
        if last and last.function == label and end - usage.seconds - last.end < 0.25:
            self._latest[worker] = replace(last, end=end, items=last.items + flight.settled)
            return
        if last:
            self._past.append(last)
        self._latest[worker] = Stretch(*worker, label, end - usage.seconds, end, flight.settled)

    def report(self, jobs: list[Job]) -> Report:
        stretches = [*self._past.copy(), *self._latest.copy().values()]
        return Report(
            done=self.done,
            failed=self._failed,
            retried=self.retried,
            failures=tuple(self._failures),
            escalations=tuple(self._escalations),
            jobs=tuple(jobs),
            usage=tuple(self._usage.copy().values()),
            timeline=tuple(sorted(stretches, key=lambda stretch: stretch.start)),
        )
