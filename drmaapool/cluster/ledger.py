"""The ledger of jobs: a state machine, with no I/O, that decides what to submit and cancel."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from drmaapool.backends.values import JobStatus, State
from drmaapool.cluster.folder import Record
from drmaapool.cluster.job import FINAL_STATES, Ending, Entry
from drmaapool.errors import Error, SubmitError, WorkerStartError
from drmaapool.needs import Resources
from drmaapool.units import format_duration

ROUNDS = 3
"""How many submissions in a row may fail before that is an error."""

_GAP = 0.5
_TRIAL_SECONDS = 5.0
_START_SECONDS = 900.0
_VERDICT_SECONDS = 3.0
_FIRST_CONTACT_SECONDS = 60.0


@dataclass
class Demand:
    """How many jobs of one shape are wanted, and how submitting them has gone.

    Attributes:
        want: Jobs are submitted up to this number.
        keep: Queued jobs are cancelled down to this number.
        proven: Whether a job of this shape has ever connected.
        rounds: How many submissions in a row have failed.
        failed: Their jobs.
        trial: The host that all of those ran on, and when we began to try without it.
        portion: The most jobs to submit at once while the user's job limit is near.
        obstacle: Why nothing can be submitted just now.
    """

    want: int = 0
    keep: int = 0
    proven: bool = False
    rounds: int = 0
    last_failed_submission: int = 0
    failed: list[Entry] = field(default_factory=list)
    trial: tuple[str, float] | None = None
    problem: Error | None = None
    error: Error | None = None
    not_before: float = 0.0
    stalls: int = 0
    portion: int | None = None
    obstacle: str = ""


class Ledger:
    """Every job of one cluster. The caller holds a lock and passes in the time.

    Attributes:
        jobs: Every job by id, in the order submitted.
        open: Those that have not ended.
        notes: Things to log, with their level, for the caller to take.
        troubled: Whether something has failed, so that the logs are worth keeping.
    """

    def __init__(self, quote_log: Callable[[str], str], can_exclude: bool) -> None:
        self.jobs: dict[str, Entry] = {}
        self.open: dict[str, Entry] = {}
        self.demands: defaultdict[Resources, Demand] = defaultdict(Demand)
        self.excluded: set[str] = set()
        self.notes: list[tuple[int, str]] = []
        self.troubled = False
        self.submissions = 0
        self._quote_log = quote_log
        self._can_exclude = can_exclude
        self._array_limit: int | None = None
        self._to_cancel: list[str] = []
        self._good_hosts: set[str] = set()
        self._failed_starts: Counter[str] = Counter()
        self._unreachable_since: float | None = None

    # What is wanted.

    def want(self, shape: Resources, jobs: int, keep: int) -> None:
        demand = self.demands[shape]
        demand.want, demand.keep = jobs, max(jobs, keep)

    def forgive(self, shape: Resources) -> None:
        """Start afresh after an error that the user has been told of."""
        old = self.demands[shape]
        self.demands[shape] = Demand(old.want, old.keep, old.proven)
        self._unreachable_since = None

    def exclude(self, host: str, why: str) -> None:
        if host not in self.excluded:
            self.excluded.add(host)
            self._trouble(f"Leaving out {host}: {why}.")

    def release(self, job_id: str, reason: str, now: float) -> None:
        """Let a job go."""
        entry = self.open.get(job_id)
        if entry is None or entry.phase not in ("queued", "connected"):
            return
        self.notes.append((logging.INFO, f"Letting job {job_id} go: {reason}."))
        if entry.phase == "connected":
            entry.phase, entry.state, entry.reason, entry.ended = "released", "done", reason, now
        else:
            self._end(entry, "cancelled", reason, now)

    def active(self, shape: Resources) -> list[Entry]:
        return [entry for entry in self.open.values() if entry.shape == shape and entry.active]

    # What to do.

    def next_submission(self, now: float) -> tuple[Resources, int, tuple[str, ...]] | None:
        """The shape, number of jobs and excluded hosts of a submission that is due."""
        for shape, demand in self.demands.items():
            if demand.want and demand.error is None and now >= demand.not_before:
                missing = demand.want - len(self.active(shape))
                if missing > 0:
                    count = min(missing, demand.portion or missing, self._array_limit or missing)
                    hosts = self.excluded | ({demand.trial[0]} if demand.trial else set())
                    return shape, count, tuple(sorted(hosts)) if self._can_exclude else ()
        return None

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
        demand = self.demands[shape]
        split = len(ids) in (demand.portion, self._array_limit)
        demand.not_before = now if split else now + _GAP
        demand.stalls, demand.obstacle = 0, ""
        demand.portion = demand.portion and demand.portion * 2
        listed = ids[0] if len(ids) == 1 else f"{len(ids)} jobs, {ids[0]} to {ids[-1]}"
        self.notes.append((logging.INFO, f"Submitted {listed}."))

    def refused(self, shape: Resources, error: Error, now: float) -> None:
        demand = self.demands[shape]
        if demand.trial:
            demand.trial, demand.rounds = None, ROUNDS + 1
        else:
            self._failed_round(demand, now, conclusive=not demand.proven)
            demand.problem = error
        demand.obstacle = str(error).splitlines()[0]

    def too_large(self, shape: Resources, count: int, words: str, now: float) -> None:
        if count == 1:
            self.refused(shape, SubmitError(words), now)
        else:
            self._array_limit = count // 2

    def queue_full(self, shape: Resources, count: int, words: str, now: float) -> None:
        demand = self.demands[shape]
        demand.portion = max(1, count // 2)
        if count == 1:
            self._stall(demand, f"your job limit is reached ({words})", now)

    def unreachable(self, shape: Resources, words: str, now: float) -> None:
        demand = self.demands[shape]
        self._stall(demand, f"the batch system does not answer ({words})", now)
        self._unreachable_since = self._unreachable_since or now
        if not self.jobs and now - self._unreachable_since > _FIRST_CONTACT_SECONDS:
            self.refused(shape, SubmitError(f"The batch system does not answer: {words}"), now)

    # What became of a job.

    def started(self, job_id: str, host: str, age: float, memory: int | None, now: float) -> bool:
        """A job has called. Return whether it is wanted."""
        entry = self.open.get(job_id)
        if entry is None or entry.phase != "queued":
            return False
        entry.state, entry.reason = "running", "starting"
        entry.host, entry.started, entry.memory = host, now - age, memory
        return True

    def connected(self, job_id: str, now: float) -> bool:
        """A job's workers have registered. Return whether it is still wanted."""
        entry = self.open.get(job_id)
        if entry is None or entry.phase != "queued" or entry.host is None:
            return False
        entry.phase, entry.state, entry.reason, entry.connected = "connected", "running", "", now
        self._good_hosts.add(entry.host)
        self._failed_starts.pop(entry.host, None)
        demand = self.demands[entry.shape]
        if demand.trial and demand.trial[0] != entry.host:
            self.exclude(demand.trial[0], "jobs do not start there")
        demand.proven = True
        # A failure among this job's own siblings goes on counting, so that retries back off.
        if entry.submission > demand.last_failed_submission:
            demand.rounds, demand.failed, demand.trial = 0, [], None
            demand.problem = demand.error = None
        self.notes.append((logging.INFO, f"Job {job_id} connected from {entry.host}."))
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
            entry.host = entry.host or record.host
            if record.status is None:
                self._starting(entry, now)
            else:
                self._failed_start(entry, f"exited with status {record.status}", now)

    def observe(self, asked: Iterable[str], statuses: Mapping[str, JobStatus], now: float) -> None:
        """Take in the batch system's answer about the jobs in doubt."""
        for job_id in asked:
            entry, status = self.open.get(job_id), statuses.get(job_id)
            if entry is None:
                continue
            entry.absences = entry.absences + 1 if status is None else 0
            if entry.phase == "lost":
                self._observe_lost(entry, status, now)
            elif entry.phase == "queued":
                self._observe_queued(entry, status, now)

    def _observe_lost(self, entry: Entry, status: JobStatus | None, now: float) -> None:
        if status is not None and status.ended_by and entry.ended_by != "walltime":
            entry.ended_by = status.ended_by
            entry.reason = f"{entry.reason} ({status.reason or status.ended_by})"
        if status is None or status.state in FINAL_STATES:
            self._end(entry, entry.state, entry.reason, now)

    def _observe_queued(self, entry: Entry, status: JobStatus | None, now: float) -> None:
        if status is None:
            # A job may be listed late, and its record may reach this host late.
            if entry.absences >= 2:
                self._failed_start(entry, "left the queue", now)
        elif status.hopeless:
            error = SubmitError(
                f"Job {entry.id} can never run. The batch system says: {status.reason}\n"
                "Check `queue`, `walltime` and the resources against the site's limits."
            )
            self._end(entry, "failed", status.reason, now)
            demand = self.demands[entry.shape]
            if entry.submission > demand.last_failed_submission:
                demand.last_failed_submission = entry.submission
                self.refused(entry.shape, error, now)
        elif status.state in FINAL_STATES:
            how = "was cancelled" if status.state == "cancelled" else "ended"
            self._failed_start(entry, f"{how} ({status.reason})" if status.reason else how, now)
        elif status.state == "running":
            self._starting(entry, now)
        elif entry.host is None or status.state == "pending":
            entry.state, entry.reason, entry.started = status.state, status.reason, None

    def _starting(self, entry: Entry, now: float) -> None:
        entry.state, entry.reason, entry.started = "running", "starting", entry.started or now

    def _failed_start(self, entry: Entry, how: str, now: float) -> None:
        reason = f"{how} on {entry.host}" if entry.host else how
        self._end(entry, "failed", reason, now)
        self.troubled = True
        self.notes.append((logging.INFO, f"Job {entry.id} {reason} before its worker connected."))
        demand = self.demands[entry.shape]
        demand.failed.append(entry)
        if entry.submission > demand.last_failed_submission:
            demand.last_failed_submission = entry.submission
            self._failed_round(demand, now, conclusive=False)
            demand.problem = None
        if entry.host:
            self._failed_starts[entry.host] += 1
            elsewhere = self._good_hosts - self.excluded - {entry.host}
            if self._failed_starts[entry.host] >= 2 and elsewhere and self._can_exclude:
                self.exclude(entry.host, "jobs do not start there")

    def _failed_round(self, demand: Demand, now: float, *, conclusive: bool) -> None:
        demand.rounds = ROUNDS + 1 if conclusive else demand.rounds + 1
        demand.not_before = now + min(120.0, _GAP * 2 ** min(demand.rounds - 1, 10))
        if demand.rounds == ROUNDS and any(e.phase == "connected" for e in self.open.values()):
            self._trouble("New jobs keep failing. Work goes on in those that run; see driver.log.")

    def _judge(self, shape: Resources, demand: Demand, now: float) -> None:
        """Turn repeated failure into an error, once no job is left that could do the work."""
        if demand.rounds < ROUNDS or demand.error is not None:
            return
        alive = [entry for entry in self.open.values() if entry.shape == shape]
        if demand.trial and now > demand.trial[1] + _TRIAL_SECONDS:
            for entry in alive:
                if entry.state != "running" and entry.submission > demand.last_failed_submission:
                    self.release(entry.id, "no other host is free", now)
                    demand.rounds = ROUNDS + 1
        if any(entry.phase in ("queued", "connected") for entry in alive):
            return
        hosts = {entry.host for entry in demand.failed}
        host = hosts.pop() if len(hosts) == 1 and not demand.problem else None
        # One broken node, being always free, can catch every job. Try once without it.
        if host and demand.rounds == ROUNDS and self._can_exclude:
            if demand.trial is None:
                demand.trial, demand.not_before = (host, now), now
            if now <= demand.trial[1] + _TRIAL_SECONDS:
                return
        demand.error = demand.problem or self._start_error(demand.failed)
        self.troubled |= bool(demand.failed)
        self.notes.append((logging.INFO, f"{type(demand.error).__name__}: {demand.error}"))

    def _start_error(self, failed: list[Entry]) -> WorkerStartError:
        last = next((entry for entry in reversed(failed) if entry.host), failed[-1])
        return WorkerStartError(
            f"{len(failed)} jobs in a row ended before their worker connected.\n"
            f"Job {last.id} {last.reason}. {self._quote_log(last.id)}\n"
            "Check `prologue`, `python` and `memory`, or run `drmaapool doctor`."
        )

    def _stall(self, demand: Demand, obstacle: str, now: float) -> None:
        if not demand.stalls:
            self.notes.append((logging.WARNING, f"Waiting to submit: {obstacle}."))
        demand.not_before = now + min(60.0, 1.5 ** min(demand.stalls, 20))
        demand.stalls += 1
        demand.obstacle = obstacle

    def _end(self, entry: Entry, state: State, reason: str, now: float) -> None:
        entry.phase, entry.state, entry.reason = "ended", state, reason
        entry.ended = entry.ended or now
        del self.open[entry.id]
        # Even one that seems gone: it may be requeued, or be missing from just one answer.
        self._to_cancel.append(entry.id)

    def _trouble(self, text: str) -> None:
        self.troubled = True
        self.notes.append((logging.WARNING, text))
