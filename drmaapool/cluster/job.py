"""One job: the ledger's entry for it, and what users see of that."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from drmaapool.backends.values import State
from drmaapool.needs import Resources

FINAL_STATES = ("done", "failed", "cancelled")

Phase = Literal["queued", "connected", "lost", "released", "ended"]
"""
queued -> connected -> lost (its connection broke) -> ended
   |          `------> released (we let it go) -----> ended
   `-> ended (it never connected)
"""

Ending = Literal["walltime", "memory", "cancel", "node", "signal", "silence"]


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


@dataclass
class Entry:
    """What the ledger knows of a job. Times are on the monotonic clock.

    Attributes:
        submission: Which submission it was part of.
        limit: Its walltime in seconds, as far as is known.
        limit_known: Whether the batch system has confirmed ``limit``.
        memory: One worker's memory limit, as the job found it.
        expiring: It is connected but about to go, so another is wanted in its place.
        seen_running: When it was last seen to run. An answer asked for earlier is out of date.
        absences: How many status queries in a row have not listed it.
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
    seen_running: float = float("-inf")
    absences: int = 0

    def begin(self, started: float, now: float) -> None:
        """Note that it runs, though its workers have yet to connect."""
        self.state, self.reason, self.started, self.seen_running = (
            "running",
            "starting",
            started,
            now,
        )

    @property
    def active(self) -> bool:
        """Whether it counts toward the number of jobs wanted."""
        return self.phase == "queued" or (self.phase == "connected" and not self.expiring)

    @property
    def margin(self) -> float:
        """The end of its walltime that is not counted on, since its start is not known exactly."""
        return min(30.0, 2 + 0.02 * (self.limit or 0))

    def time_left(self, now: float) -> float:
        """How long it can still be counted on."""
        if self.limit is None or self.started is None:
            return float("inf")
        return self.started + self.limit - self.margin - now
