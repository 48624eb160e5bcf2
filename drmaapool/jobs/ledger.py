"""The ledger of jobs: a state machine, with no I/O, that decides what to submit and cancel."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping

from drmaapool.backends.values import JobStatus, QueueFull, State, Unavailable
from drmaapool.errors import SubmitError
from drmaapool.jobs.demand import Demand
from drmaapool.jobs.events import JobEvent, JobJoined, JobLost, JobUnreachable, TimeLimit
from drmaapool.jobs.folder import FolderError, JobRecord
from drmaapool.jobs.hosts import HostPolicy
from drmaapool.jobs.job import FINAL_STATES, Ending, Entry, Phase
from drmaapool.jobs.starts import ROUNDS
from drmaapool.needs import Resources
from drmaapool.units import format_duration

_START_SECONDS = 900.0
_VERDICT_SECONDS = 3.0
LISTING_SECONDS = 60.0
"""How long after its submission a job may first appear in the status command's answer."""
NO_WORD = "ended without a word"
_ENDINGS = {
    "cancel": "was cancelled",
    "walltime": "reached its walltime",
    "memory": "ran out of memory",
    "node": "lost its node",
}


def _with_cause(how: str, status: JobStatus) -> str:
    """Add the batch system's own words, if they say more."""
    return how if status.reason.lower().replace("_", " ") in how else f"{how} ({status.reason})"


class Ledger:
    """Every job of one cluster. The caller holds a lock and passes in the time.

    Args:
        quote_log: Gives a sentence that quotes a job's log, or ``None`` until that has been read.
        reduce: Makes the jobs of a refused shape smaller, and says whether it could.

    Attributes:
        jobs: Every job by id, in the order submitted.
        open: Those that have not ended.
        excluded: The nodes to stay off, each with how many submissions came before that.
        notes: Things to log, with their level, for the caller to take.
        events: What has become of connected jobs, by id, for the caller to take.
        troubled: Whether something has failed, so that the logs are worth keeping.
    """

    def __init__(
        self,
        quote_log: Callable[[str], str | None],
        can_exclude: bool,
        reduce: Callable[[Resources], bool] = lambda shape: False,
    ) -> None:
        self.jobs: dict[str, Entry] = {}
        self.open: dict[str, Entry] = {}
        self.demands: defaultdict[Resources, Demand] = defaultdict(Demand)
        self.excluded: dict[str, int] = {}
        self.notes: list[tuple[int, str]] = []
        self.events: list[tuple[str, JobEvent]] = []
        self.hosts = HostPolicy()
        self.troubled = False
        self.submissions = 0
        self._quote_log = quote_log
        self._can_exclude = can_exclude
        self._reduce = reduce
        # The open jobs again, so that no single change has to look at them all.
        self._queued: defaultdict[Resources, dict[str, Entry]] = defaultdict(dict)
        self._connected: defaultdict[Resources, dict[str, Entry]] = defaultdict(dict)
        self._expiring: Counter[Resources] = Counter()
        self._in_doubt: dict[str, Entry] = {}
        self._ending: dict[str, Entry] = {}
        self._unconfirmed: defaultdict[int, dict[str, Entry]] = defaultdict(dict)
        self._to_cancel: list[str] = []
        self._newest_listed = 0
        self._warned_of: set[type[Exception]] = set()

    # What is wanted.

    def want(self, shape: Resources, jobs: int, keep: int) -> None:
        demand = self.demands[shape]
        demand.want, demand.keep = jobs, max(jobs, keep)

    def forgive(self, shape: Resources) -> None:
        """Start afresh after an error that the user has been told of."""
        self.demands[shape].forgive()

    def expire(self, job_id: str) -> None:
        """A connected job is about to go, so another is wanted in its place."""
        entry = self.open.get(job_id)
        if entry is not None and entry.phase == "connected" and not entry.expiring:
            entry.expiring = True
            self._expiring[entry.shape] += 1

    def release(self, job_id: str, reason: str, now: float) -> None:
        """Let a job go."""
        entry = self.open.get(job_id)
        if entry is None or entry.phase not in ("queued", "connected"):
            return
        self.notes.append((logging.INFO, f"Letting job {job_id} go: {reason}."))
        if entry.phase == "connected":
            self._leave(entry, "released", now)
            entry.state, entry.reason = "done", reason
        else:
            self._end(entry, "cancelled", reason, now)

    # What there is.

    def active(self, shape: Resources) -> list[Entry]:
        """The jobs that count toward the number wanted, the connected ones first."""
        return [entry for entry in self._alive(shape) if entry.active]

    def count_active(self, shape: Resources) -> int:
        return len(self._queued[shape]) + len(self._connected[shape]) - self._expiring[shape]

    def count_connected(self) -> int:
        return sum(map(len, self._connected.values()))

    def queued(self) -> list[Entry]:
        return [entry for entries in self._queued.values() for entry in entries.values()]

    def in_doubt(self) -> list[str]:
        """The jobs to ask about. One whose connection stands is alive."""
        return list(self._in_doubt)

    def limits_to_learn(self) -> dict[int, Entry]:
        """A connected job of each submission whose walltime the batch system has not confirmed."""
        return {n: next(iter(jobs.values())) for n, jobs in self._unconfirmed.items() if jobs}

    def should_leave_host(self, entry: Entry) -> bool:
        """True if the job is on a bad host, and its replacement may land on another."""
        before = self.excluded.get(entry.host or "")
        return before is not None and (self._can_exclude or entry.submission <= before)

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
        self.hosts.readmit(now)
        self.note_exclusions(now)
        for entry in list(self._ending.values()):
            if now - (entry.ended or now) > _VERDICT_SECONDS:
                self._end(entry, entry.state, entry.reason, now)
        for entry in self.queued():
            if now - (entry.started or now) > _START_SECONDS:
                how = f"had not connected {format_duration(_START_SECONDS)} after it started"
                self._failed_start(entry, how, now)
        for shape, demand in self.demands.items():
            if (surplus := self.count_active(shape) - demand.keep) > 0:
                newest = reversed(self._queued[shape].values())
                for entry in sorted(newest, key=lambda entry: entry.started is not None)[:surplus]:
                    self.release(entry.id, "no longer needed", now)
            if demand.error is None:
                self._fail_if_hopeless(shape, demand, now)
        cancel, self._to_cancel = self._to_cancel, []
        return cancel

    def note_exclusions(self, now: float) -> None:
        """Act on the hosts that the host policy has excluded or readmitted since the last call."""
        if self.hosts.excluded.keys() == self.excluded.keys():
            return
        for host, exclusion in self.hosts.excluded.items():
            if host not in self.excluded:
                self.excluded[host] = self.submissions
                term = format_duration(exclusion.seconds)
                self._trouble(f"Leaving out {host}: {exclusion.why}. It is tried again in {term}.")
        for host in [host for host in self.excluded if host not in self.hosts.excluded]:
            before = self.excluded.pop(host)
            self.notes.append((logging.INFO, f"Trying {host} again."))
            # With no job at work, it may be the only host that the waiting ones could have had.
            for entry in self.queued() if self._can_exclude else ():
                if entry.submission > before and not (entry.started or self._working(entry.shape)):
                    self.release(entry.id, f"it could not run on {host}", now)

    # How a submission went.

    def submitted(
        self, shape: Resources, ids: list[str], workers: int, limit: float | None, now: float
    ) -> None:
        self.submissions += 1
        for job_id in ids:
            entry = Entry(job_id, shape, workers, self.submissions, now, limit)
            self.jobs[job_id] = self.open[job_id] = entry
            self._queued[shape][job_id] = self._in_doubt[job_id] = entry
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
            waiting = kind in (QueueFull, Unavailable) or self.count_active(shape) > 0
            known = kind in self._warned_of or isinstance(answer, FolderError)
            level = logging.WARNING if waiting and not known else logging.INFO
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
        """A job's workers have registered, perhaps anew. Return whether it is still wanted."""
        entry = self.open.get(job_id)
        if entry is None or entry.phase not in ("queued", "connected") or entry.host is None:
            return False
        self._in_doubt.pop(job_id, None)
        self.events.append(
            (job_id, JobJoined(entry.host, entry.workers, entry.shape, entry.memory))
        )
        if entry.phase == "connected":
            self.notes.append((logging.INFO, f"Job {job_id} connected again."))
            entry.unreachable = False
            return True
        entry.phase, entry.state, entry.reason, entry.connected = "connected", "running", "", now
        self._connected[entry.shape][job_id] = self._queued[entry.shape].pop(job_id)
        if not entry.limit_known:
            self._unconfirmed[entry.submission][job_id] = entry
        self._tell_limit(entry)
        self.notes.append((logging.INFO, f"Job {job_id} connected from {entry.host}."))
        demand = self.demands[entry.shape]
        avoided = demand.streak.avoid
        self.hosts.job_started(entry.host, avoided, now)
        self.note_exclusions(now)
        demand.proven = True
        # A failure among this job's own siblings goes on counting, so that retries back off.
        if avoided or entry.submission > demand.counted:
            demand.start_over()
        return True

    def disconnected(self, job_id: str, now: float) -> None:
        """A job's connection broke. It may call again, so the batch system is asked about it."""
        entry = self.open.get(job_id)
        if entry is None or entry.phase != "connected" or entry.unreachable:
            return
        entry.unreachable, self._in_doubt[job_id] = True, entry
        self.events.append((job_id, JobUnreachable()))
        self.notes.append((logging.INFO, f"The connection to job {job_id} broke."))

    def lost(self, job_id: str, ended_by: Ending | None, how: str, now: float) -> None:
        """A connected job has ended, or is given up."""
        entry = self.open.get(job_id)
        if entry is None or entry.phase != "connected":
            return
        self.disconnected(job_id, now)
        self._leave(entry, "lost", now)
        entry.ended_by, self._in_doubt[job_id] = ended_by, entry
        if entry.time_left(now) <= 0:
            entry.state, entry.reason, entry.ended_by = "done", "reached its walltime", "walltime"
            self.notes.append((logging.INFO, f"Job {job_id} reached its walltime."))
        else:
            entry.state, entry.reason = "cancelled" if ended_by == "signal" else "failed", how
            self._trouble(f"Lost job {job_id} on {entry.host}: it {how}.")
        # Without a cause, the event comes when the batch system has had time to name one.
        if entry.ended_by:
            self.events.append((job_id, JobLost(entry.ended_by, entry.reason)))

    def learn_limit(self, submission: int, limit: float | None) -> None:
        for entry in (*self._unconfirmed.pop(submission, {}).values(), *self.queued()):
            if entry.submission == submission:
                entry.limit, entry.limit_known = limit or entry.limit, True
                if entry.phase == "connected":
                    self._tell_limit(entry)

    def read(self, records: Mapping[str, JobRecord], now: float) -> None:
        """Take in what the jobs' scripts wrote down."""
        for job_id, record in records.items():
            entry = self._in_doubt.get(job_id)
            if entry is not None and entry.unreachable and record.status is not None:
                self.lost(job_id, None, NO_WORD, now)
            if entry is None or entry.phase != "queued":
                continue
            entry.record = record
            # Only once: the record outlasts a run that the batch system puts back in the queue.
            if entry.host is None:
                entry.host = record.host or None
                entry.begin(entry.started or now, now)
            if record.status is not None:
                entry.host = record.host or entry.host
                self._failed_start(entry, f"exited with status {record.status}", now)

    def observe(
        self, asked: Iterable[str], statuses: Mapping[str, JobStatus], asked_at: float, now: float
    ) -> None:
        """Take in the batch system's answer about the jobs that were in doubt at ``asked_at``."""
        for job_id in asked:
            entry, status = self._in_doubt.get(job_id), statuses.get(job_id)
            if entry is None:
                continue
            entry.absences = entry.absences + 1 if status is None else 0
            if status is not None:
                self._newest_listed = max(self._newest_listed, entry.submission)
            if entry.unreachable and (status is None or status.state not in ("running", "unknown")):
                self.lost(job_id, None, NO_WORD, now)
            if entry.phase == "lost":
                self._observe_lost(entry, status, now)
            elif entry.phase == "queued":
                self._observe_queued(entry, status, asked_at, now)

    def _observe_lost(self, entry: Entry, status: JobStatus | None, now: float) -> None:
        if status is not None and status.ended_by and entry.ended_by != "walltime":
            entry.ended_by = status.ended_by
            entry.reason = _with_cause(_ENDINGS.get(status.ended_by, entry.reason), status)
        if status is None or status.state in FINAL_STATES:
            self._end(entry, entry.state, entry.reason, now)

    def _observe_queued(
        self, entry: Entry, status: JobStatus | None, asked_at: float, now: float
    ) -> None:
        entry.status = status
        if status is None:
            # The answer may come from a cache, and the job's record may reach this host late.
            too_new = entry.submission > self._newest_listed
            if entry.absences >= 2 and not (too_new and now - entry.submitted < LISTING_SECONDS):
                self._failed_start(entry, "left the queue", now)
        elif status.hopeless:
            self._hopeless(entry, status.reason, now)
        elif status.state in FINAL_STATES:
            how = "was cancelled" if status.state == "cancelled" else "ended"
            self._failed_start(entry, _with_cause(how, status), now)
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
                "Check `queue`, `walltime` and the resources against the site's limits.",
                cause="never_runs",
                job=entry.id,
            )
            demand.refused(error, now)

    def _failed_start(self, entry: Entry, how: str, now: float) -> None:
        host, demand = entry.host, self.demands[entry.shape]
        reason = f"{how} on {host}" if host else how
        self._end(entry, "failed", reason, now)
        self.troubled = True
        self.notes.append((logging.INFO, f"Job {entry.id} {reason} before its worker connected."))
        if host and self._can_exclude:
            known = host in self.excluded
            self.hosts.job_failed_to_start(host, entry.submission, now)
            self.note_exclusions(now)
            if not known and host in self.excluded and demand.streak.hosts <= {host}:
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

    def _fail_if_hopeless(self, shape: Resources, demand: Demand, now: float) -> None:
        """Turn repeated failure into an error, once no job is left that could do the work."""
        if demand.streak.rounds >= ROUNDS:
            self._try_elsewhere(shape, demand, now)
        streak = demand.streak
        streak.giving_up = streak.spent and not self._working(shape)
        # In a busy queue some job always waits, and the error would never come.
        for entry in self._alive(shape) if streak.giving_up else ():
            if entry.state != "running":
                self.release(entry.id, "the jobs before it did not start", now)
        if self._queued[shape] or self._connected[shape]:
            return
        if not demand.want:
            demand.start_over()
            return
        if demand.refusal and not demand.unwritable and self._reduce(shape):
            self.notes.append((logging.INFO, f"Trying {shape} again without rounding it up."))
            demand.start_over()
        elif demand.refusal:
            demand.error = demand.refusal
        elif streak.giving_up and (log := self._quote_log(streak.last.id)) is not None:
            demand.error = streak.error(log)
        if demand.error:
            self.notes.append((logging.INFO, f"{type(demand.error).__name__}: {demand.error}"))

    def _try_elsewhere(self, shape: Resources, demand: Demand, now: float) -> None:
        streak = demand.streak
        if streak.trial_due:
            in_use = {e.host or "" for jobs in self._connected.values() for e in jobs.values()}
            suspects = self.hosts.to_avoid(streak.hosts, in_use)
            if streak.begin_trial(suspects if self._can_exclude else frozenset()):
                demand.counted, demand.not_before = self.submissions, now
        elif streak.avoid and not self._working(shape):
            trying = [entry for entry in self._alive(shape) if entry.submission > demand.counted]
            waiting = trying and all(entry.state != "running" for entry in trying)
            if waiting and now - trying[0].submitted > streak.patience:
                streak.end_trial()

    def _leave(self, entry: Entry, phase: Phase, now: float) -> None:
        entry.phase, entry.ended = phase, now
        self._ending[entry.id] = self._connected[entry.shape].pop(entry.id)
        self._expiring[entry.shape] -= entry.expiring
        self._in_doubt.pop(entry.id, None)
        self._unconfirmed.get(entry.submission, {}).pop(entry.id, None)
        # Failures from while it worked may be hours old, and must not fail the shape.
        if not self._working(entry.shape):
            self.demands[entry.shape].start_over()

    def _tell_limit(self, entry: Entry) -> None:
        limit = TimeLimit(entry.limit, entry.time_left(0.0), entry.limit_known)
        self.events.append((entry.id, limit))

    def _alive(self, shape: Resources) -> list[Entry]:
        return [*self._connected[shape].values(), *self._queued[shape].values()]

    def _working(self, shape: Resources) -> bool:
        return bool(self._connected[shape])

    def _portions(self) -> dict[Resources, int]:
        portions = {shape: d.portion(self.count_active(shape)) for shape, d in self.demands.items()}
        return {shape: count for shape, count in portions.items() if count}

    def _end(self, entry: Entry, state: State, reason: str, now: float) -> None:
        if entry.phase == "lost":
            self.events.append((entry.id, JobLost(entry.ended_by, reason)))
        entry.phase, entry.state, entry.reason = "ended", state, reason
        entry.ended = entry.ended or now
        for jobs in (self.open, self._queued[entry.shape], self._in_doubt, self._ending):
            jobs.pop(entry.id, None)
        # Even one that seems gone: it may be requeued, or be missing from just one answer.
        self._to_cancel.append(entry.id)
        for demand in self.demands.values():
            demand.make_room(now)

    def _trouble(self, text: str) -> None:
        self.troubled = True
        self.notes.append((logging.WARNING, text))
