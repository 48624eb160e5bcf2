"""What a pool has done, and what it used of what it asked for."""

from __future__ import annotations

import reprlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, InitVar, dataclass, field
from typing import Any, Literal

from drmaapool.display import html
from drmaapool.jobs.job import Job
from drmaapool.needs import Resources
from drmaapool.protocol.packing import describe
from drmaapool.status import SiteStatus
from drmaapool.units import Size, format_size
from drmaapool.worker.in_driver import FailedCall

_SHOWN = 10
_NO_CALL = FailedCall()

MEASURABLE_SECONDS = 0.1
"""With less time in calls than this, their use of CPUs says nothing and is not shown."""


@dataclass(frozen=True)
class ItemFailure:
    """An item that ended in an error. ``job`` and ``host`` are ``None`` if it never ran.

    Attributes:
        output: The end of what the item printed, logged and warned.
    """

    index: int
    item: Any
    job: str | None
    host: str | None
    error: BaseException
    output: str = ""
    _: KW_ONLY
    _call: InitVar[FailedCall] = _NO_CALL

    def __post_init__(self, _call: FailedCall) -> None:
        vars(self)["_call"] = _call  # Not a field, which `asdict` would give.

    def rerun(self, function: Callable[..., Any] | None = None, *, initialize: bool = True) -> Any:
        """Call the function on a copy of this item, in this thread, and return its result.

        So ``breakpoint()`` works in it, and an exception has its real frames for a debugger.

        Args:
            function: Call this one instead, such as a fixed version. A failure that was pickled
                needs it.
            initialize: Whether to run the pool's initializer first, unless it has run here.

        Raises:
            ConfigError: The failure does not hold its item, or its function.
        """
        return vars(self).get("_call", _NO_CALL).run(function, initialize=initialize)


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


@dataclass(frozen=True)
class SlowItem:
    """An item whose call took ``seconds``. One that is not plain data is given as its ``repr``."""

    index: int
    item: Any
    seconds: float
    job: str
    host: str


@dataclass(frozen=True)
class ErrorGroup:
    """A map's failures whose errors have one type and were raised on one line.

    Attributes:
        type: The name of the errors' class.
        place: The file, line and function; empty for errors without a traceback, such as crashes.
        count: How many items failed so.
        failures: Those of them that the report holds.
    """

    type: str
    place: str
    count: int
    failures: tuple[ItemFailure, ...] = ()


@dataclass(frozen=True)
class MapReport:
    """What became of one map, or of the single calls of one function.

    Attributes:
        number: Its place among the run's maps, from 1.
        function: The function's name.
        state: ``running``; ``finished`` if every item ended, well or not; ``stopped`` if the map
            ended before that; or ``killed`` if its driver died.
        reason: The error that ended it, if one did.
        maps: 1, or 0 for single calls. After 1,000 entries, a function's maps are added up in one.
        started: When it started, in seconds since the epoch.
        ended: When it ended; ``None`` if it has not, and for single calls.
        total: How many items it has; ``None`` if that is not known.
        done: How many ran and returned a result.
        failed: How many ended in an error.
        restored: How many results came from a checkpoint.
        errors: Its failures in groups, the largest first.
        slowest: Its ten slowest items, of those that took 10 ms or more.
        running: The ten items that had run longest without ending, when the report was taken or
            the map was cancelled or terminated. Those in a batch of quick items are left out.
        skipped: How many did not run, because what they were given had failed.
    """

    number: int
    function: str
    state: Literal["running", "finished", "stopped", "killed"] = "running"
    reason: str = ""
    maps: int = 1
    started: float = 0.0
    ended: float | None = None
    total: int | None = None
    done: int = 0
    failed: int = 0
    restored: int = 0
    errors: tuple[ErrorGroup, ...] = ()
    slowest: tuple[SlowItem, ...] = ()
    running: tuple[SlowItem, ...] = ()
    skipped: int = 0


@dataclass(frozen=True)
class Run:
    """One pool's life, from its start to its end. Times are in seconds since the epoch.

    Attributes:
        name: The pool's name, which ``drmaapool report`` and `load_report` take.
        path: The folder of its record.
        state: ``running``, ``ended``, or ``killed`` if its driver died without closing it.
        command: The driver's script and arguments.
        folder: The driver's working directory.
        logs: The pool's log folder, which may have been removed; empty if it had none.
        host: The driver's host.
        backend: The backend's name; with the option ``cluster``, the scheduler's address; with
            ``sites``, their names.
        aliases: Under ``drmaapool run``, that run's name and the ids of its jobs so far.
        started: When the pool was made.
        updated: When these counts were taken; for a run that has ended, its end.
        done: How many items returned a result.
        failed: How many ended in an error.
        retried: How many times an item was run again.
        stopped: How many maps ended before all their items had.
    """

    name: str
    path: str
    state: Literal["running", "ended", "killed"] = "running"
    command: str = ""
    folder: str = ""
    logs: str = ""
    host: str = ""
    backend: str = ""
    aliases: tuple[str, ...] = ()
    started: float = 0.0
    updated: float = 0.0
    done: int = 0
    failed: int = 0
    retried: int = 0
    stopped: int = 0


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
        maps: Each map, with its counts, its failures in groups, and its slowest items.
        job_usage: Memory and CPU use, by the id of each job that has finished a batch.
        run: The run's name, its driver, and where its record is.
        sites: With the option ``sites``, each one and why it was left out, if it was.
    """

    done: int
    failed: int
    retried: int
    failures: tuple[ItemFailure, ...]
    escalations: tuple[Escalation, ...]
    jobs: tuple[Job, ...]
    usage: tuple[ResourceUse, ...]
    timeline: tuple[Stretch, ...]
    maps: tuple[MapReport, ...] = ()
    job_usage: Mapping[str, ResourceUse] = field(default_factory=dict, hash=False)
    run: Run | None = None
    sites: tuple[SiteStatus, ...] = ()

    def __repr__(self) -> str:
        lines = [f"Items: {self.done:,} done, {self.failed:,} failed, {self.retried:,} retried"]
        for failure in self.failures[:_SHOWN]:
            where = f" on {failure.host}" if failure.host else ""
            error = describe(failure.error).splitlines()[0]
            lines.append(f"  item {failure.index} ({reprlib.repr(failure.item)}){where}: {error}")
        if self.failed > _SHOWN:
            see = f"; see `drmaapool report {self.run.name}`" if self.run else ""
            lines.append(f"  and {self.failed - _SHOWN:,} more{see}")
        return "\n".join([*lines, *describe_jobs(self)])

    def _repr_html_(self) -> str:
        return html(self)


def describe_sites(report: Report) -> list[str]:
    """Lines on how much each site worked, and on why any was left out."""
    lines = []
    for site in report.sites:
        uses = (use for job, use in report.job_usage.items() if job.startswith(f"{site.name}:"))
        busy = sum(use.busy_seconds for use in uses)
        where = f" ({site.backend})" if site.backend not in ("", site.name) else ""
        lines.append(f"Site {site.name}{where}: {busy:,.1f} s in calls")
        lines += [f"  left out: {reason}".replace("\n", "\n    ") for reason in site.left_out]
    return lines


def describe_jobs(report: Report) -> list[str]:
    """Lines on the items that got more memory, on how the jobs ended, and on what they used."""
    lines = []
    steps = Counter((step.memory, step.new_memory) for step in report.escalations)
    for (had, got), count in steps.items():
        lines.append(f"  {count} ran out of {format_size(had)} and got {format_size(got)}")
    lines += describe_sites(report)
    lines.append(f"Jobs: {len(report.jobs)}")
    endings = Counter(
        (job.site and f" at {job.site}", job.state, job.reason) for job in report.jobs
    )
    for (site, state, reason), count in endings.items():
        lines.append(f"  {count} {state}{site}" + (f": {reason}" if reason else ""))
    for use in report.usage:
        memory = format_size(use.asked.memory) if use.asked.memory else "the site's default"
        lines.append(f"A worker used up to {use.peak_memory / 1024**2:,.0f}MB of {memory}")
        if use.busy_seconds >= MEASURABLE_SECONDS:
            lines[-1] += f", and {use.cpus:.2f} of {use.asked.cpus or 1} CPUs while busy"
    return lines
