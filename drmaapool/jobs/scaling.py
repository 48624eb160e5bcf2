"""How many jobs to have, and which to let go: a state machine with no I/O.

A pool and a cluster each say what they need and how their jobs are used. The rules are the same:

- Ask for as many jobs as the work can use, up to the ceiling, which shapes share evenly.
- Keep jobs through a lull, since a new one has to wait in the queue again.
- Ask for a job's replacement about one queue wait before the job stops being useful.
"""

from __future__ import annotations

import math
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from enum import Enum
from typing import NamedTuple

from drmaapool.errors import WorkerStartError
from drmaapool.jobs.job import Entry
from drmaapool.jobs.ledger import Ledger
from drmaapool.jobs.starts import ROUNDS
from drmaapool.needs import Resources
from drmaapool.units import format_duration


class Need(NamedTuple):
    """The workers needed of one shape: those at work, and one for each waiting item."""

    waiting: int
    fewest: int
    most: int


class Goal(NamedTuple):
    """What a pool or cluster needs just now.

    Attributes:
        most_jobs: The ceiling on all shapes together.
        patience: For how many seconds of a lull running jobs are kept.
        queue_patience: The same for queued ones.
        most_workers: The ceiling in workers, for shapes whose jobs differ in size.
    """

    needs: Mapping[Resources, Need]
    most_jobs: int
    patience: float
    queue_patience: float
    most_workers: int = sys.maxsize


class JobLoad(NamedTuple):
    """How a connected job is used.

    Attributes:
        busy: Whether it has worked since the last update.
        workers: How many of its workers have items.
        useful_for: The seconds until its walltime keeps it from taking the work that waits.
        spent: Whether, once its replacement is asked for, it should go without waiting for that.
        nbytes: How much data must move if it goes.
    """

    busy: bool
    workers: int = 0
    useful_for: float = math.inf
    spent: bool = False
    nbytes: int = 0


class Reason(Enum):
    """Why a job should take no more work, and go."""

    IDLE = "it was idle"
    OVER_CEILING = "no longer needed"
    OTHER_SHAPE = "it made way for a job of another size"
    BAD_HOST = "its host is left out"
    REPLACED = "its walltime is nearly over"
    OUT_OF_TIME = "its walltime is over"


def share_out(asked: Mapping[Resources, int], budget: int) -> dict[Resources, int]:
    """Give each shape what it asks for, or else an equal share. The first get any remainder."""
    given = dict.fromkeys(asked, 0)
    while budget and (short := [shape for shape in asked if given[shape] < asked[shape]]):
        each = max(1, budget // len(short))
        for shape in short:
            more = min(each, budget, asked[shape] - given[shape])
            given[shape] += more
            budget -= more
    return given


class _Peak:
    """The highest of the recent values of a number."""

    def __init__(self) -> None:
        self._values: deque[tuple[int, float]] = deque()

    def add(self, value: int, now: float) -> None:
        while self._values and self._values[-1][0] <= value:
            self._values.pop()
        self._values.append((value, now))

    def forget_before(self, time: float) -> None:
        while self._values[0][1] < time:
            self._values.popleft()

    def within(self, seconds: float, now: float) -> int:
        return next(value for value, when in self._values if now - when <= seconds)


_Jobs = defaultdict[Resources, list[tuple[Entry, JobLoad]]]


class ScalingPolicy:
    """Tells the ledger how many jobs are wanted, and the caller which connected ones should go.

    Args:
        jobs_for: How many jobs of a shape hold so many workers.
        fixed_room: Whether jobs share the nodes of an allocation. One job may need several, so
            all spare jobs make way for it.
    """

    def __init__(
        self, ledger: Ledger, jobs_for: Callable[[Resources, int], int], *, fixed_room: bool = False
    ) -> None:
        self._ledger = ledger
        self._jobs_for = jobs_for
        self._fixed_room = fixed_room
        self._peaks: defaultdict[Resources, _Peak] = defaultdict(_Peak)
        self._too_short: set[int] = set()

    def update(self, goal: Goal, loads: Mapping[str, JobLoad], now: float) -> dict[str, Reason]:
        """Return the jobs among ``loads`` that should go. A later update may keep them again."""
        ledger = self._ledger
        leaving, staying, expiring = self._sort(loads, now)
        active = Counter({shape: ledger.count_active(shape) for shape in ledger.demands})
        # Shapes that have jobs come first, so that a full pool does not swap them back and forth.
        shapes = dict.fromkeys([*+active, *goal.needs, *active])
        workers = share_out({s: _workers(s, goal, staying) for s in shapes}, goal.most_workers)
        asked = {shape: self._jobs_for(shape, count) for shape, count in workers.items()}
        given = share_out(asked, goal.most_jobs)
        room = goal.most_jobs - active.total()
        short = sum(max(0, given[shape] - active[shape]) for shape in given)
        crowded = short > (0 if self._fixed_room else room)
        spare = 0 if self._fixed_room and short else goal.most_jobs - sum(given.values())
        allowed = _add_spare(given, staying, spare) if crowded or room < 0 else None
        for shape, jobs in given.items():
            own, peak = staying[shape], self._peaks[shape]
            peak.add(max(jobs, sum(load.busy for _, load in own)), now)
            peak.forget_before(now - goal.patience)
            most = goal.most_jobs if allowed is None else allowed[shape]
            want = min(jobs, active[shape] + max(0, room))
            room -= max(0, want - active[shape])
            ledger.want(shape, want, min(most, peak.within(goal.queue_patience, now)))
            keep = peak.within(goal.patience, now)
            if len(own) > min(keep, most):
                leaving |= _surplus(own, keep, most, for_other_shape=short > 0)
            old = sorted(expiring[shape], key=lambda pair: pair[0].time_left(now))
            for rank, (entry, load) in enumerate(old):
                if load.spent or rank < len(own) + len(old) - jobs:
                    leaving[entry.id] = Reason.REPLACED
        return leaving

    def start_over(self, shape: Resources) -> None:
        """Forget that jobs of this shape have failed, and want none until the next update."""
        self._peaks.pop(shape, None)
        self._ledger.want(shape, 0, 0)
        self._ledger.forgive(shape)

    def _sort(
        self, loads: Mapping[str, JobLoad], now: float
    ) -> tuple[dict[str, Reason], _Jobs, _Jobs]:
        """The jobs that must go, those that stay, and those that are being replaced."""
        ledger = self._ledger
        leaving: dict[str, Reason] = {}
        staying: _Jobs = defaultdict(list)
        expiring: _Jobs = defaultdict(list)
        for job_id, load in loads.items():
            entry = ledger.open.get(job_id)
            if entry is None or entry.phase != "connected":
                continue
            if entry.time_left(now) <= 0:
                leaving[job_id] = Reason.OUT_OF_TIME
                self._judge_walltime(entry)
            elif ledger.excluded and ledger.should_leave_host(entry):
                leaving[job_id] = Reason.BAD_HOST
            if job_id in leaving or load.useful_for < _lead_time(entry):
                ledger.expire(job_id)
            if job_id not in leaving:
                (expiring if entry.expiring else staying)[entry.shape].append((entry, load))
        return leaving, staying, expiring

    def _judge_walltime(self, entry: Entry) -> None:
        """Stop replacing jobs whose time is up as soon as they connect."""
        self._too_short = self._too_short | {entry.submission} if entry.life < 1 else set()
        if len(self._too_short) >= ROUNDS:
            self._too_short = set()
            self._ledger.demands[entry.shape].error = WorkerStartError(
                f"Jobs keep reaching their walltime of {format_duration(entry.limit or 0)} "
                f"as their workers connect; the last was {entry.id}. Raise `walltime`.",
                cause="walltime",
                job=entry.id,
                host=entry.host,
            )


def _workers(shape: Resources, goal: Goal, staying: _Jobs) -> int:
    waiting, fewest, most = goal.needs.get(shape, Need(0, 0, 0))
    return min(most, max(fewest, waiting + sum(load.workers for _, load in staying[shape])))


def _lead_time(entry: Entry) -> float:
    """How long before it is needed a job's replacement is asked for."""
    queue_time = (entry.connected or 0.0) - entry.submitted
    return min((entry.limit or 0) / 4, max(5.0, 1.5 * queue_time))


def _add_spare(given: Mapping[Resources, int], jobs: _Jobs, spare: int) -> Counter[Resources]:
    """Add the places that nobody asks for to each shape's share, for busy jobs before idle ones."""
    allowed = Counter(given)
    busy = {shape: sum(load.busy for _, load in own) for shape, own in jobs.items()}
    for present in (busy, {shape: len(own) for shape, own in jobs.items()}):
        extra = share_out({shape: n - allowed[shape] for shape, n in present.items()}, spare)
        allowed.update(extra)
        spare -= sum(extra.values())
    return allowed


def _surplus(
    jobs: list[tuple[Entry, JobLoad]], keep: int, most: int, *, for_other_shape: bool
) -> dict[str, Reason]:
    """Jobs beyond ``most`` go, and those beyond ``keep`` if idle. The cheapest go first."""
    jobs.sort(key=lambda pair: (pair[1].busy, pair[1].nbytes, pair[0].workers, pair[0].submitted))
    leaving = {}
    for rank, (entry, load) in enumerate(jobs):
        if rank < len(jobs) - most:
            leaving[entry.id] = Reason.OTHER_SHAPE if for_other_shape else Reason.OVER_CEILING
        elif rank < len(jobs) - keep and not load.busy:
            leaving[entry.id] = Reason.IDLE
    return leaving
