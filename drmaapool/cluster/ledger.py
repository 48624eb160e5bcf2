"""The ledger of jobs: a state machine, with no I/O, that decides what to submit and cancel."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping

from drmaapool.backends.values import JobStatus, QueueFull, State, Unavailable
from drmaapool.cluster.demand import Demand
from drmaapool.cluster.folder import Record
from drmaapool.cluster.job import FINAL_STATES, Ending, Entry
from drmaapool.cluster.starts import ROUNDS, StartRecord
from drmaapool.errors import SubmitError
from drmaapool.needs import Resources
from drmaapool.units import format_duration

_START_SECONDS = 900.0
_VERDICT_SECONDS = 3.0


class Ledger:
    """Every job of one cluster. The caller holds a lock and passes in the time.

    Attributes:
        jobs: Every job by id, in the order submitted.
        open: Those that have not ended.
        excluded: The nodes to stay off, each with how many submissions came before that.
        notes: Things to log, with their level, for the caller to take.
        troubled: Whether something has failed, so that the logs are worth keeping.
    """

    def __init__(self, quote_log: Callable[[str], str], can_exclude: bool) -> None:
        self.jobs: dict[str, Entry] = {}
        self.open: dict[str, Entry] = {}
        self.demands: defaultdict[Resources, Demand] = defaultdict(Demand)
        self.excluded: dict[str, int] = {}
        self.notes: list[tuple[int, str]] = []
        self.troubled = False
        self.submissions = 0
        self._quote_log = quote_log
        self._can_exclude = can_exclude
        self._starts = StartRecord()
        self._to_cancel: list[str] = []
        self._warned_of: set[type[Exception]] = set()

    # What is wanted.

    def want(self, shape: Resources, jobs: int, keep: int) -> None:
        demand = self.demands[shape]
        demand.want, demand.keep = jobs, max(jobs, keep)

    def forgive(self, shape: Resources) -> None:
        """Start afresh after an error that the user has been told of."""
        self.demands[shape].forgive()

    def exclude(self, host: str, why: str) -> None:
        if host not in self.excluded:
            self.excluded[host] = self.submissions
            self._trouble(f"Leaving out {host}: {why}.")

    def release(self, job_id: str, reason: str, now: float) -> None:
        """Let a job go."""
        entry = self.open.get(job_id)
        if entry is None or entry.phase not in ("queued", "connected"):
            return
        self.notes.append((logging.INFO, f"Letting job {job_id} go: {reason}."))
        if entry.phase == "connected":
            entry.phase, entry.state, entry.reason, entry.ended = "released", "done", reason, now
            self._left(entry)
        else:
            self._end(entry, "cancelled", reason, now)

    def active(self, shape: Resources) -> list[Entry]:
        return [entry for entry in self.open.values() if entry.shape == shape and entry.active]

    # What to do.

    def next_submission(self, now: float) -> tuple[Resources, int, tuple[str, ...]] | None:
        """The shape, number of jobs and excluded hosts of a submission that is due."""
        for shape, count in self._portions().items():
            demand = self.demands[shape]
            if now >= demand.not_before:
                hosts = sorted({*self.excluded, *demand.streak.avoid})
                return shape, count, tuple(hosts) if self._can_exclude else ()
        return None

    def next_submission_time(self) -> float:
        """When a submission falls due, if nothing changes."""
        times = (self.demands[shape].not_before for shape in self._portions())
        return min(times, default=float("inf"))

    def advance(self, now: float) -> list[str]:
        """Apply all that depends on time. Return the jobs to cancel."""
        for entry in list(self.open.values()):
            waited = now - (entry.ended or entry.started or now)
            if entry.phase in ("lost", "released") and waited > _VERDICT_SECONDS:
                self._end(entry, entry.state, entry.reason, now)
            elif entry.phase == "queued" and waited > _START_SECONDS:
                how = f"had not connected {format_duration(_START_SECONDS)} after it started"
                self._failed_start(entry, how, now)
        for shape, demand in self.demands.items():
            active = self.active(shape)
            queued = [entry for entry in reversed(active) if entry.phase == "queued"]
            queued.sort(key=lambda entry: entry.started is not None)
            for entry in queued[: max(0, len(active) - demand.keep)]:
                self.release(entry.id, "no longer needed", now)
            if demand.error is None:
                self._judge(shape, demand, now)
        cancel, self._to_cancel = self._to_cancel, []
        return cancel

    def in_doubt(self) -> list[str]:
        """The jobs to ask about. A connected one is alive."""
        return [entry.id for entry in self.open.values() if entry.phase in ("queued", "lost")]

    # How a submission went.

    def submitted(
        self, shape: Resources, ids: list[str], workers: int, limit: float | None, now: float
    ) -> None:
        self.submissions += 1
        for job_id in ids:
            entry = Entry(job_id, shape, workers, self.submissions, now, limit)
            self.jobs[job_id] = self.open[job_id] = entry
        self.demands[shape].accepted(len(ids), now)
        self._warned_of.discard(Unavailable)
        listed = ids[0] if len(ids) == 1 else f"{len(ids)} jobs, {ids[0]} to {ids[-1]}"
        self.notes.append((logging.INFO, f"Submitted {listed}."))

    def turned_down(self, shape: Resources, count: int, answer: Exception, now: float) -> None:
        """A submission raised one of our errors, `QueueFull`, `ArrayTooLarge` or `Unavailable`."""
        demand, kind = self.demands[shape], type(answer)
        before = demand.obstacle
        demand.turned_down(count, answer, now, first=not self.jobs)
        if demand.obstacle != before:
            waiting = kind in (QueueFull, Unavailable) or bool(self._alive(shape))
            level = logging.WARNING if waiting and kind not in self._warned_of else logging.INFO
            self._warned_of.add(kind)
            self.notes.append((level, f"Cannot submit: {demand.obstacle.rstrip('.')}."))

    # What became of a job.

    def started(self, job_id: str, host: str, age: float, memory: int | None, now: float) -> bool:
        """A job has called. Return whether it is wanted."""
        entry = self.open.get(job_id)
        if entry is None or entry.phase != "queued":
            return False
        entry.begin(now - age, now)
        entry.host, entry.memory = host, memory
        return True

    def connected(self, job_id: str, now: float) -> bool:
        """A job's workers have registered. Return whether it is still wanted."""
        entry = self.open.get(job_id)
        if entry is None or entry.phase != "queued" or entry.host is None:
            return False
        entry.phase, entry.state, entry.reason, entry.connected = "connected", "running", "", now
        self.notes.append((logging.INFO, f"Job {job_id} connected from {entry.host}."))
        self._starts.success(entry.host, now)
        demand = self.demands[entry.shape]
        avoided = demand.streak.avoid
        if entry.host not in avoided:
            for host in sorted(avoided):
                self.exclude(host, "jobs do not start there")
        demand.proven = True
        # A failure among this job's own siblings goes on counting, so that retries back off.
        if avoided or entry.submission > demand.counted:
            demand.start_over()
        return True

    def disconnected(self, job_id: str, ended_by: Ending | None, how: str, now: float) -> None:
        entry = self.open.get(job_id)
        if entry is None or entry.phase != "connected":
            return
        entry.phase, entry.ended, entry.ended_by = "lost", now, ended_by
        if entry.time_left(now) <= 0:
            entry.state, entry.reason, entry.ended_by = "done", "reached its walltime", "walltime"
            self.notes.append((logging.INFO, f"Job {job_id} reached its walltime."))
        else:
            entry.state, entry.reason = "cancelled" if ended_by == "signal" else "failed", how
            self._trouble(f"Lost job {job_id} on {entry.host}: it {how}.")
        self._left(entry)

    def learn_limit(self, submission: int, limit: float | None) -> None:
        for entry in self.open.values():
            if entry.submission == submission:
                entry.limit, entry.limit_known = limit or entry.limit, True

    def read(self, records: Mapping[str, Record], now: float) -> None:
        """Take in what the jobs' scripts wrote down."""
        for job_id, record in records.items():
            entry = self.open.get(job_id)
            if entry is None or entry.phase != "queued":
                continue
            # Only once: the record outlasts a run that the batch system puts back in the queue.
            if entry.host is None:
                entry.host = record.host
                entry.begin(entry.started or now, now)
            if record.status is not None:
                entry.host = record.host
                self._failed_start(entry, f"exited with status {record.status}", now)

    def observe(
        self, asked: Iterable[str], statuses: Mapping[str, JobStatus], asked_at: float, now: float
    ) -> None:
        """Take in the batch system's answer about the jobs that were in doubt at ``asked_at``."""
        for job_id in asked:
            entry, status = self.open.get(job_id), statuses.get(job_id)
            if entry is None:
                continue
            entry.absences = entry.absences + 1 if status is None else 0
            if entry.phase == "lost":
                self._observe_lost(entry, status, now)
            elif entry.phase == "queued":
                self._observe_queued(entry, status, asked_at, now)

    def _observe_lost(self, entry: Entry, status: JobStatus | None, now: float) -> None:
        if status is not None and status.ended_by and entry.ended_by != "walltime":
            entry.ended_by = status.ended_by
            entry.reason = f"{entry.reason} ({status.reason or status.ended_by})"
        if status is None or status.state in FINAL_STATES:
            self._end(entry, entry.state, entry.reason, now)

    def _observe_queued(
        self, entry: Entry, status: JobStatus | None, asked_at: float, now: float
    ) -> None:
        if status is None:
            # A job may be listed late, and its record may reach this host late.
            if entry.absences >= 2:
                self._failed_start(entry, "left the queue", now)
        elif status.hopeless:
            self._hopeless(entry, status.reason, now)
        elif status.state in FINAL_STATES:
            how = "was cancelled" if status.state == "cancelled" else "ended"
            self._failed_start(entry, f"{how} ({status.reason})" if status.reason else how, now)
        elif status.state == "running":
            entry.begin(entry.started or now, now)
        elif entry.seen_running < asked_at and (status.state == "pending" or not entry.started):
            entry.state, entry.reason, entry.started = status.state, status.reason, None

    # Failures, and when they become an error.

    def _hopeless(self, entry: Entry, reason: str, now: float) -> None:
        self._end(entry, "failed", reason, now)
        self.notes.append((logging.INFO, f"Job {entry.id} can never run: {reason}"))
        demand = self.demands[entry.shape]
        if entry.submission > demand.counted:
            demand.counted = entry.submission
            error = SubmitError(
                f"Job {entry.id} can never run. The batch system says: {reason}\n"
                "Check `queue`, `walltime` and the resources against the site's limits."
            )
            demand.refused(error, now)

    def _failed_start(self, entry: Entry, how: str, now: float) -> None:
        host, demand = entry.host, self.demands[entry.shape]
        reason = f"{how} on {host}" if host else how
        self._end(entry, "failed", reason, now)
        self.troubled = True
        self.notes.append((logging.INFO, f"Job {entry.id} {reason} before its worker connected."))
        if host and self._can_exclude:
            self._starts.failure(host, entry.submission, now)
            if host not in self.excluded and self._starts.broken(host, self.excluded):
                self.exclude(host, "jobs do not start there")
                if demand.streak.hosts <= {host}:
                    demand.start_over()
            if entry.submission <= self.excluded.get(host, 0):
                return  # The cause is known, and the next submission avoids it.
        streak = demand.streak
        streak.failed.append(entry)
        if entry.submission > demand.counted:
            demand.counted = entry.submission
            streak.rounds += 1
            demand.back_off(streak.rounds, now)
            if streak.rounds == ROUNDS and self._working(entry.shape):
                self._trouble("New jobs keep failing. Work goes on in the others; see driver.log.")

    def _judge(self, shape: Resources, demand: Demand, now: float) -> None:
        """Turn repeated failure into an error, once no job is left that could do the work."""
        if demand.streak.rounds >= ROUNDS:
            self._try_elsewhere(shape, demand, now)
        streak = demand.streak
        streak.giving_up = streak.spent and not self._working(shape)
        # In a busy queue some job always waits, and the error would never come.
        for entry in self._alive(shape) if streak.giving_up else ():
            if entry.state != "running":
                self.release(entry.id, "the jobs before it did not start", now)
        if self._alive(shape):
            return
        if not demand.want:
            demand.start_over()
        elif demand.refusal or streak.giving_up:
            demand.error = demand.refusal or streak.error(self._quote_log)
            self.notes.append((logging.INFO, f"{type(demand.error).__name__}: {demand.error}"))

    def _try_elsewhere(self, shape: Resources, demand: Demand, now: float) -> None:
        streak = demand.streak
        if streak.trial_due:
            in_use = {entry.host for entry in self.open.values() if entry.phase == "connected"}
            suspects = frozenset(streak.hosts - in_use - set(self.excluded))
            if streak.begin_trial(suspects if self._can_exclude else frozenset()):
                demand.counted, demand.not_before = self.submissions, now
        elif streak.avoid and not self._working(shape):
            trying = [entry for entry in self._alive(shape) if entry.submission > demand.counted]
            waiting = trying and all(entry.state != "running" for entry in trying)
            if waiting and now - trying[0].submitted > streak.patience:
                streak.end_trial()

    def _left(self, entry: Entry) -> None:
        # Failures from while it worked may be hours old, and must not be the verdict.
        if not self._working(entry.shape):
            self.demands[entry.shape].start_over()

    def _alive(self, shape: Resources) -> list[Entry]:
        entries = self.open.values()
        return [e for e in entries if e.phase in ("queued", "connected") and e.shape == shape]

    def _working(self, shape: Resources) -> bool:
        return any(e.phase == "connected" and e.shape == shape for e in self.open.values())

    def _portions(self) -> dict[Resources, int]:
        active = Counter(entry.shape for entry in self.open.values() if entry.active)
        portions = {shape: demand.portion(active[shape]) for shape, demand in self.demands.items()}
        return {shape: count for shape, count in portions.items() if count}

    def _end(self, entry: Entry, state: State, reason: str, now: float) -> None:
        entry.phase, entry.state, entry.reason = "ended", state, reason
        entry.ended = entry.ended or now
        del self.open[entry.id]
        # Even one that seems gone: it may be requeued, or be missing from just one answer.
        self._to_cancel.append(entry.id)
        for demand in self.demands.values():
            demand.make_room(now)

    def _trouble(self, text: str) -> None:
        self.troubled = True
        self.notes.append((logging.WARNING, text))
