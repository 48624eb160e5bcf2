"""One job: what users see of it, and the ledger's entry for it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from drmaapool.backends.values import JobStatus, State
from drmaapool.errors import StartCause, WorkerStartError
from drmaapool.jobs.folder import JobRecord
from drmaapool.needs import Resources

FINAL_STATES = ("done", "failed", "cancelled")

Phase = Literal["queued", "connected", "lost", "released", "ended"]
"""
queued -> connected -> lost (it ended by itself) -> ended
   |          `------> released (we let it go) ---> ended
   `-> ended (it never connected)
"""

Ending = Literal["walltime", "memory", "cancel", "node", "signal", "silence", "site"]


def margin_of(walltime: float) -> float:
    """Seconds of a walltime that are left unused, since a job's start is not known exactly."""
    return min(30.0, 2 + 0.02 * walltime)


@dataclass(frozen=True)
class Job:
    """One of a cluster's jobs, at one moment.

    Attributes:
        id: The batch system's id for it.
        state: ``pending``, ``running``, ``done``, ``failed``, ``cancelled`` or ``unknown``.
        reason: Why it waits, or how it ended.
        host: Its node, once it has started.
        workers: How many workers it has room for.
        resources: What each of them asked for.
        submitted: When it was submitted, in seconds since the epoch.
        started: When it started, if it has.
        ended: When it ended, if it has.
        log: The path of its log.
        site: With the option ``sites``, its site's name. That and a colon then begin ``id`` and
            ``host``.
    """

    id: str
    state: State
    reason: str
    host: str | None
    workers: int
    resources: Resources
    submitted: float
    started: float | None
    ended: float | None
    log: str
    site: str = ""

    def __getstate__(self) -> dict[str, object]:
        # Checkpoints recognise a value by its state, and the first release's had no `site`.
        return {name: value for name, value in vars(self).items() if name != "site" or value}


@dataclass
class Entry:
    """What the ledger knows of a job. Times are on the monotonic clock.

    Attributes:
        submission: Which submission it was part of.
        limit: Its walltime in seconds, as far as is known.
        limit_known: Whether the batch system has confirmed ``limit``.
        memory: One worker's memory limit, as the job found it.
        expiring: It is connected but about to go, so another is wanted in its place.
        unreachable: It has connected, but its connection is broken just now.
        seen_running: When it was last seen to run. An answer asked for earlier is out of date.
        absences: How many status queries in a row have not listed it.
        status: The batch system's last answer about it, before it connected.
        record: What its script had written down, before it connected.
    """

    id: str
    shape: Resources
    workers: int
    submission: int
    submitted: float
    limit: float | None
    phase: Phase = "queued"
    state: State = "pending"
    reason: str = ""
    host: str | None = None
    started: float | None = None
    connected: float | None = None
    ended: float | None = None
    ended_by: Ending | None = None
    limit_known: bool = False
    memory: int | None = None
    expiring: bool = False
    unreachable: bool = False
    seen_running: float = float("-inf")
    absences: int = 0
    status: JobStatus | None = None
    record: JobRecord | None = None

    def begin(self, started: float, now: float) -> None:
        """Note that it runs, though its workers have yet to connect."""
        self.state, self.reason = "running", "starting"
        self.started, self.seen_running = started, now

    def start_error(self, message: str) -> WorkerStartError:
        """The error for a job that ended before it connected."""
        record, state = self.record, self.status and self.status.state
        exit_code = record.status if record else None
        cause: StartCause
        if record and record.unreachable:
            cause = "unreachable"
        elif exit_code is not None:
            cause = "exited"
        elif state == "cancelled":
            cause = "cancelled"
        else:
            cause = "vanished" if state in (None, *FINAL_STATES) else "timeout"
        return WorkerStartError(
            message, cause=cause, job=self.id, host=self.host, exit_code=exit_code
        )

    @property
    def active(self) -> bool:
        """Whether it counts toward the number of jobs wanted."""
        return self.phase == "queued" or (self.phase == "connected" and not self.expiring)

    @property
    def margin(self) -> float:
        return margin_of(self.limit or 0)

    @property
    def life(self) -> float:
        """For how long it can work, from when it connected."""
        return self.time_left(self.connected or 0.0)

    def time_left(self, now: float) -> float:
        """The seconds for which it can still work."""
        if self.limit is None or self.started is None:
            return float("inf")
        return self.started + self.limit - self.margin - now
