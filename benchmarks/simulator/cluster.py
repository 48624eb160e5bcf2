"""A made-up batch system, dask scheduler and workers, as a site for the real dispatcher."""

from __future__ import annotations

import heapq
import itertools
import logging
import math
import random
from collections import defaultdict
from dataclasses import dataclass

from benchmarks.simulator.maps import SLOW_FACTOR, Items
from drmaapool import Resources
from drmaapool.jobs.folder import JobRecord
from drmaapool.jobs.ledger import Ledger
from drmaapool.jobs.scaling import Goal, ScalingPolicy
from drmaapool.protocol import messages
from drmaapool.sites.events import ShiftOver

_LATENCY = 0.01
_FAILURE = messages.Failure(None, "ValueError", "")


@dataclass(frozen=True)
class Conditions:
    """What the cluster is like. Times are seconds, and those "between" are means for one job.

    Attributes:
        no_start: How many of the hosts start no job.
        no_items: How many fail every item.
        repaired: When both kinds become healthy.
        flaky: How likely it is that all of a batch fails, on any host.
    """

    workers: int
    workers_per_job: int = 1
    hosts: int = 8
    queue_wait: float = 30.0
    walltime: float | None = None
    between_preemptions: float = math.inf
    between_resets: float = math.inf
    no_start: int = 0
    no_items: int = 0
    idle_timeout: float = 60.0
    repaired: float = math.inf
    flaky: float = 0.0

    @property
    def most_jobs(self) -> int:
        return math.ceil(self.workers / self.workers_per_job)


class Clock:
    """Calls functions in the order of their times."""

    def __init__(self) -> None:
        self.now = 1.0
        self._events: list[tuple] = []
        self._order = itertools.count()

    def after(self, seconds: float, function, *arguments) -> None:
        if seconds < math.inf:
            heapq.heappush(
                self._events, (self.now + seconds, next(self._order), function, arguments)
            )

    def step(self, until: float) -> None:
        """Go on to the next event, or to ``until`` if that comes first."""
        if self._events and self._events[0][0] <= until:
            self.now, _, function, arguments = heapq.heappop(self._events)
            function(*arguments)
        else:
            self.now = max(self.now, until)


class Job:
    """Attributes: ``free``, its workers without a shift; ``unsent``, ``None`` while connected."""

    def __init__(self, job_id: str, shape: Resources, host: int, workers: int) -> None:
        self.id, self.shape, self.host = job_id, shape, host
        self.free = list(range(workers))
        self.shifts: dict[int, int] = {}
        self.unsent: list[tuple] | None = None
        self.alive = True
        self.busy_until: dict[int, tuple[float, float]] = {}


class SimulatedCluster:
    """A site. Set ``tell`` to what takes a job's id, an event and its frames."""

    shared = False
    shape = Resources()
    capacity = placement = None

    def __init__(self, conditions: Conditions, clock: Clock, chance: random.Random) -> None:
        self.conditions = conditions
        self.ledger = Ledger(str, can_exclude=True)
        self.hosts = self.ledger.hosts
        self.log = logging.getLogger("simulator")
        self.jobs: dict[str, Job] = {}
        self.preempted = 0
        self.ever_excluded: set[str] = set()
        self.on_scale = self.on_submit = lambda *_: None
        self._clock, self._chance = clock, chance
        self._policy = ScalingPolicy(self.ledger, self._jobs_for)
        self._ids = map(str, itertools.count(1))
        self._step_at = math.inf
        self._with_room: defaultdict[Resources, dict[Job, None]] = defaultdict(dict)
        self._pending: set[int] = set()

    # What the dispatcher calls.

    def room(self, job, shape):
        return job.workers if job.shape == shape else 0

    def scale(self, needs, ceiling, loads):
        self.on_scale()
        patience = self.conditions.idle_timeout
        goal = Goal(needs, self._jobs_for(None, ceiling), patience, min(30, patience))
        leaving = self._policy.update(goal, loads, self._clock.now)
        self._step_soon()
        return leaving

    def dismiss(self, job_id, reason):
        self.ledger.release(job_id, reason, self._clock.now)
        self._kill(self.jobs.get(job_id))
        self._step_soon()

    def errors(self):
        return {shape: d.error for shape, d in self.ledger.demands.items() if d.error}

    def start_over(self, shape):
        self._policy.start_over(shape)

    def submit_shifts(self, ids, label, shape, urgent):
        self._pending.update(ids)
        self._clock.after(_LATENCY, self._place, ids, shape)

    def withdraw_shift(self, shift_id):
        self._pending.discard(shift_id)

    def send(self, job_id, message, frames=(), functions=()):
        if (job := self.jobs.get(job_id)) is None:
            return
        if isinstance(message, messages.Batch):
            end, overdue = job.busy_until.get(message.worker, (0, 0))
            if end <= self._clock.now:
                self._run(job, message, frames[0])
            elif overdue < end:
                wait = max(0, overdue - self._clock.now)
                self._clock.after(wait, self._say, job, messages.Returned(message.id))
            else:
                self._clock.after(end - self._clock.now + 1e-6, self.send, job_id, message, frames)
        elif isinstance(message, messages.EndShift) and message.shift in job.shifts:
            job.free.append(job.shifts.pop(message.shift))
            self._with_room[job.shape][job] = None
            self._clock.after(_LATENCY, self.tell, "", ShiftOver(message.shift), [])

    # dask.

    def _place(self, ids, shape):
        with_room = self._with_room[shape]
        for shift in [shift for shift in ids if shift in self._pending]:
            # One that finds no room stays pending, as if dask had put it behind a running one.
            if job := next(iter(with_room), None):
                self._pending.remove(shift)
                job.shifts[shift] = worker = job.free.pop()
                if not job.free:
                    del with_room[job]
                self._say(job, messages.ShiftStarted(shift, worker))

    # Workers.

    def _say(self, job, message, *frames):
        if job.alive and job.unsent is None:
            self.tell(job.id, message, list(frames))
        elif job.alive:
            job.unsent.append((message, *frames))

    def _run(self, job, batch, items):
        """Work out how the batch will go, and when."""
        work, indices, after = items.work, items.indices, self._clock.after
        each, bad, failures = work.plan.seconds, work.bad_among(items.indices), {}
        conditions = self.conditions
        broken = job.host < conditions.no_items and self._clock.now < conditions.repaired
        if broken or (conditions.flaky and self._chance.random() < conditions.flaky):
            each, bad, failures = 0.001, [], dict.fromkeys(range(batch.size), _FAILURE)
        done, seconds, fate = 0, 0.0, None
        for at, kind in [*bad, (batch.size, None)]:
            # Items start until the budget has passed.
            ordinary = int(min(at - done, max(0, (batch.budget - seconds) // each + 1)))
            if batch.budget == math.inf:
                ordinary = at - done
            done, seconds = done + ordinary, seconds + ordinary * each
            if done < at or kind is None or seconds > batch.budget:
                break
            if kind == "raises":
                failures[at] = _FAILURE
            fate = kind if kind not in ("slow", "raises") else None
            done += 1
            seconds += (
                math.inf if kind == "endless" else each * (SLOW_FACTOR if kind == "slow" else 1)
            )
            if fate:
                break
        job.busy_until[batch.worker] = self._clock.now + seconds, self._clock.now + batch.budget
        sent = 0
        if seconds > batch.budget:
            sent = done - 1
            after(batch.budget, self._say, job, messages.Overdue(batch.id, done, batch.budget / 2))
            after(batch.budget, self._say_results, job, batch, items, 0, sent, failures, None)
        if fate == "crashes":
            after(seconds, self._say, job, messages.Died(batch.id, done - 1, -11, False))
        elif fate == "kills its job":
            after(seconds, self._end, job, None)
        else:
            usage = messages.Usage(seconds, seconds, 0)
            after(seconds, self._say_results, job, batch, items, sent, done, failures, usage)
        assert 0 < done <= len(indices)

    def _say_results(self, job, batch, items, start, stop, failures, usage):
        own = {at: failure for at, failure in failures.items() if start <= at < stop}
        frames = [Items(items.work, items.indices[start:stop])] if stop > start else []
        self._say(job, messages.Results(batch.id, [(stop - start, 0, 0)], own, usage), *frames)

    # The batch system, and what the job manager does with the ledger.

    def _jobs_for(self, shape, workers):
        return math.ceil(workers / self.conditions.workers_per_job)

    def _step_soon(self, seconds=0.0):
        if self._clock.now + seconds < self._step_at:
            self._step_at = self._clock.now + seconds
            self._clock.after(seconds, self._step, self._step_at)

    def _step(self, planned):
        if planned != self._step_at:
            return
        ledger, now, self._step_at = self.ledger, self._clock.now, math.inf
        for job_id in ledger.advance(now):
            self._kill(self.jobs.get(job_id))
        if due := ledger.next_submission(now):
            shape, count, avoided = due
            ids = list(itertools.islice(self._ids, count))
            ledger.submitted(shape, ids, self.conditions.workers_per_job, None, now)
            self.on_submit(shape)
            allowed = [host for host in range(self.conditions.hosts) if f"n{host}" not in avoided]
            for job_id in ids if allowed else ():
                wait = self._chance.expovariate(1 / self.conditions.queue_wait)
                self._clock.after(wait, self._start, job_id, shape, self._chance.choice(allowed))
        self._announce()
        self._step_soon(max(0.0, ledger.next_submission_time() - now))

    def _announce(self):
        self.ever_excluded.update(self.ledger.excluded)
        events, self.ledger.events, self.ledger.notes = self.ledger.events, [], []
        for job_id, event in events:
            self.tell(job_id, event, [])

    def _start(self, job_id, shape, host):
        ledger, now, conditions = self.ledger, self._clock.now, self.conditions
        if host >= conditions.hosts - conditions.no_start and now < conditions.repaired:
            ledger.read({job_id: JobRecord(f"n{host}", 127)}, now)
            self._step_soon()
        elif ledger.started(job_id, f"n{host}", 0, None, now):
            job = self.jobs[job_id] = Job(job_id, shape, host, conditions.workers_per_job)
            self._connect(job)
            ledger.learn_limit(ledger.jobs[job_id].submission, conditions.walltime)
            self._announce()
            self._clock.after(conditions.walltime or math.inf, self._end, job, "signal")
            self._clock.after(self._draw(conditions.between_preemptions), self._preempt, job)

    def _draw(self, mean):
        return self._chance.expovariate(1 / mean) if mean < math.inf else math.inf

    def _connect(self, job):
        if job.alive:
            unsent, job.unsent = job.unsent or [], None
            for said in unsent:
                self._say(job, *said)
            self._with_room[job.shape][job] = None
            self.ledger.connected(job.id, self._clock.now)
            self._announce()
            self._clock.after(self._draw(self.conditions.between_resets), self._reset, job)

    def _reset(self, job):
        if job.alive:
            job.unsent, job.shifts = [], {}
            job.free = list(range(self.conditions.workers_per_job))
            self._with_room[job.shape].pop(job, None)
            self.ledger.disconnected(job.id, self._clock.now)
            self._announce()
            self._clock.after(self._chance.uniform(0.1, 20), self._connect, job)

    def _preempt(self, job):
        self.preempted += job.alive
        self._end(job, "signal")

    def _end(self, job, ended_by):
        if job.alive:
            self._kill(job)
            self.ledger.lost(job.id, ended_by, "ended", self._clock.now)
            self.ledger.observe([job.id], {}, self._clock.now, self._clock.now)
            self._announce()
            self._step_soon()

    def _kill(self, job):
        if job is not None and job.alive:
            job.alive = False
            del self.jobs[job.id]
            self._with_room[job.shape].pop(job, None)
