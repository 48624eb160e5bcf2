"""The dispatcher: it is told what has happened, and answers each free worker with a batch."""

from __future__ import annotations

import copy
import itertools
from typing import Any

from drmaapool.dispatch.batches import BatchPicker
from drmaapool.dispatch.demand import DemandReporter
from drmaapool.dispatch.retries import Observer, RetryPolicy
from drmaapool.dispatch.shifts import ShiftPlanner
from drmaapool.dispatch.sizing import HELD_BYTES, batch_bytes
from drmaapool.dispatch.work import Work
from drmaapool.dispatch.workers import ConnectedJob, Queue, RunningBatch, Shift, Worker
from drmaapool.errors import Error
from drmaapool.jobs.events import JobJoined, JobLost, JobUnreachable, TimeLimit
from drmaapool.needs import Resources
from drmaapool.protocol.allowance import worker_bytes
from drmaapool.protocol.functions import PackedFunction
from drmaapool.protocol.messages import (
    Abort,
    Batch,
    Died,
    Frame,
    Overdue,
    Printed,
    Received,
    Results,
    Returned,
    ShiftStarted,
    TasksWaiting,
    Walltime,
)
from drmaapool.protocol.packing import SMALL_MESSAGE, size_of
from drmaapool.sites.base import BaseSite
from drmaapool.sites.capacity import Capacity
from drmaapool.sites.events import ScaleAnswered, ShiftOver

# A worker chooses among this many of its queue's maps, so its choice is quick however many wait.
_CHOICES = 8
# At each tick, so many refused shifts try again.
_RETRIED = 256


class Dispatcher:
    """Runs work on a site's workers. After a run of events, call `dispatch`.

    Args:
        initializer: What each runner calls first.
        max_items: How many items a runner runs before it is replaced.

    Attributes:
        works: Those that are not over.
        jobs: The connected ones, by id.
        demand: What the site is asked for.
    """

    def __init__(
        self,
        site: BaseSite,
        observer: Observer,
        ceiling: int,
        *,
        max_memory: int | None = None,
        initializer: PackedFunction | None = None,
        max_items: int | None = None,
    ) -> None:
        self.works: dict[Work, None] = {}
        self.jobs: dict[str, ConnectedJob] = {}
        self._site = site
        self._initializer = initializer
        self._max_items = max_items
        self._machine = Capacity(*site.capacity) if site.capacity else None
        self._machines = {"": self._machine}
        self._retries = RetryPolicy(observer, site.hosts, max_memory)
        self._picker = BatchPicker(site.hosts, self._retries)
        self._planner = ShiftPlanner(site, ceiling)
        self.demand = DemandReporter(site, self._machine, ceiling)
        self._batches: dict[int, RunningBatch] = {}
        self._batch_ids = itertools.count(1)
        self._shapes: set[Resources] = set()
        self._to_retry: dict[Shift, None] = {}
        self._present = 0
        self._unsent_bytes = 0
        self._ticked = -1.0

    @property
    def workers(self) -> int:
        """How many can be at work now."""
        return min(self._planner.ceiling, self._present)

    @property
    def busy(self) -> bool:
        """Whether any batch is running."""
        return bool(self._batches)

    def set_bounds(self, floor: int, ceiling: int) -> None:
        """With a ceiling of 0 no batch starts, and each job goes when it has none."""
        self.demand.floor = floor
        self.demand.ceiling = self._planner.ceiling = ceiling
        self.demand.changed = True
        for work in list(self.works):
            self._line_up(work)  # A stream reads ahead for as many workers as there can be.

    def add(self, work: Work) -> None:
        self.works[work] = None
        for queue in self._planner.queues.values():
            if queue.name == work.name:
                self._to_retry.update(queue.shifts["refused"])
        self.refresh(work)

    def refresh(self, work: Work) -> None:
        """A piece of work has ended, or has new items, cancelled ones or room for more results."""
        if work not in self.works:
            return
        self._abort_unwanted(work)
        self._line_up(work)
        self.demand.changed = True

    def receive(self, job_id: str, event: Any, frames: list[Frame], now: float) -> None:
        """Take in a job's message, or news of a job or a shift."""
        if isinstance(event, Results | Overdue | Returned | Died | Received):
            if batch := self._batches.get(event.batch):
                self._hear_of_batch(batch, event, frames, now)
        elif isinstance(event, Printed):
            if (batch := self._batches.get(event.batch)) and not batch.aborted:
                batch.work.printed(batch.span, job_id, batch.worker.index, event)
        elif isinstance(event, ShiftOver):
            if (queue := self._planner.over(event.shift)) and event.error:
                self._give_up(queue.shape, event.error)
        elif isinstance(event, JobJoined):
            self._join(job_id, event, now)
        elif isinstance(event, ScaleAnswered):
            self.demand.changed = True
        elif job := self.jobs.get(job_id):
            self._hear_of_job(job, event, now)

    def dispatch(self, now: float) -> float:
        """Do what the events so far call for. Return when to call again at the latest."""
        planner = self._planner
        if now >= self._next_tick():
            self._ticked = now
            self._tick(now)
        for queue in list(planner.queues.values()):
            idle = queue.shifts["idle"]
            while queue.works and idle and self._unsent_bytes < HELD_BYTES:
                self._serve(next(reversed(idle)), now)
        planner.plan(now)
        if now >= self.demand.next_update(len(self.jobs)):
            self._update_demand(now)
        return min(self._next_tick(), self.demand.next_update(len(self.jobs)))

    def _next_tick(self) -> float:
        return self._ticked + (
            0.05 if self._to_retry else 5.0 if self._planner.all_working else 0.25
        )

    def _tick(self, now: float) -> None:
        planner = self._planner
        for queue in planner.queues.values():
            if not queue.works:
                self._to_retry.update(queue.shifts["refused"])
        for shift in list(itertools.islice(self._to_retry, _RETRIED)):
            if shift not in shift.queue.shifts["refused"]:
                del self._to_retry[shift]
            elif planner.may_resume() or not shift.queue.works:
                del self._to_retry[shift]
                self._serve(shift, now)
        planner.tick(now)

    def _update_demand(self, now: float) -> None:
        for shape, error in self._site.errors().items():
            # Before anyone is told, so that work added in answer gets a fresh try.
            if not self.demand.floor or any(work.waiting(shape) for work in self.works):
                self._site.start_over(shape)
            self._give_up(shape, error)
        leaving = self.demand.update(self.works, self.jobs.values(), now)
        for job in list(self.jobs.values()):
            if job.id in leaving and not job.batches:
                self._remove(job)
                self._site.dismiss(job.id, leaving[job.id].value)
                self.demand.job_changed = True
            elif job.draining != (job.id in leaving):
                self._count_hosts(job, -1)
                job.draining = not job.draining
                self._count_hosts(job, 1)
                self._to_retry.update((w.shift, None) for w in job.workers.values() if w.shift)

    def _give_up(self, shape: Resources, error: Error) -> None:
        """No worker of this shape can be had."""
        for work in [work for work in self.works if work.backlogs.get(shape)]:
            work.counts.refusal = str(error)
            spans = work.backlogs[shape].drain()
            if work.depends_on(shape):
                work.abandon(copy.copy(error))
            else:
                for span in spans:
                    self._retries.reject(work, span, lambda _: copy.copy(error))
            self.refresh(work)

    # Jobs.

    def _join(self, job_id: str, facts: JobJoined, now: float) -> None:
        self._planner.withdraw_those_without_room()
        if job := self.jobs.get(job_id):
            self._set_reachable(job, False)
        else:
            job = self.jobs[job_id] = ConnectedJob(job_id, facts, self._capacity(facts), now)
        self._set_reachable(job, True)
        for work in list(self.works) if self._present == facts.workers else ():
            self._line_up(work)

    def _capacity(self, facts: JobJoined) -> Capacity | None:
        """That of the machine which the job's calls share with others, if nothing divides it."""
        if facts.shape is None:
            return Capacity(facts.workers, facts.memory, facts.site)
        machine = facts.machine and Capacity(*facts.machine, facts.site)
        return self._machines.setdefault(facts.site, machine or None)

    def _hear_of_job(self, job: ConnectedJob, event: Any, now: float) -> None:
        if isinstance(event, ShiftStarted):
            worker = job.workers.setdefault(event.worker, Worker(job, event.worker))
            shift = self._planner.started(event.shift, worker, now)
            if shift and worker.batch is None:
                self._serve(shift, now)
        elif isinstance(event, TasksWaiting):
            job.tasks_waiting = event.tasks
            for worker in job.workers.values():
                if (
                    worker.shift
                    and worker.shift.state in ("idle", "refused")
                    and job.tasks_waiting > 0
                ):
                    self._planner.make_way(worker.shift, now)
        elif isinstance(event, TimeLimit):
            job.limit = event
            if event.confirmed:
                self._site.send(job.id, Walltime(event.walltime))
        elif isinstance(event, JobUnreachable):
            self._disconnect(job)
        elif isinstance(event, JobLost):
            self._remove(job)
            for batch in reversed(list(job.batches.values())):
                if batch is batch.worker.batch:
                    self._retries.lost(batch, event, now)
                else:
                    batch.work.put_back(batch.shape, batch.span)
                self._end(batch)
            self.demand.job_changed = True

    def _disconnect(self, job: ConnectedJob) -> None:
        self._set_reachable(job, False)
        for worker in job.workers.values():
            if worker.shift is not None:
                self._planner.withdraw(worker.shift)
        for batch in job.batches.values():
            self._count_as_sent(batch)  # Or one job could hold up all the others.

    def _remove(self, job: ConnectedJob) -> None:
        self._disconnect(job)
        del self.jobs[job.id]

    def _set_reachable(self, job: ConnectedJob, reachable: bool) -> None:
        if reachable == job.reachable:
            return
        job.reachable = reachable
        self._present += job.facts.workers if reachable else -job.facts.workers
        if reachable:
            for shape in self._shapes:
                self._add_room(job, shape)
        else:
            self._count_hosts(job, -1)
            self._planner.room.subtract(job.room)
            job.room = {}

    def _add_room(self, job: ConnectedJob, shape: Resources) -> None:
        room = self._site.room(job.facts, shape) if job.reachable else 0
        if room and job.capacity and not job.facts.shape:
            room = int(min(room, max(1, job.capacity.fitting(shape))))
        if room:
            job.room[shape] = room
            self._planner.room[shape] += room
            if not job.draining:
                self._site.hosts.count_jobs(shape, job.host, 1)

    def _count_hosts(self, job: ConnectedJob, change: int) -> None:
        for shape in () if job.draining else job.room:
            self._site.hosts.count_jobs(shape, job.host, change)

    # Batches.

    def _line_up(self, work: Work) -> None:
        """Put a piece of work in the queue of each shape that it has items for, and in no other."""
        if work.over and work in self.works:
            del self.works[work]
            self._abort_unwanted(work)
        elif not work.over:
            workers, possible = self.workers, self.demand.possible(self._present)
            work.collect(workers, possible, starving=len(self._batches) < workers)
        for shape in work.backlogs:
            if not work.waiting(shape):
                if queue := self._planner.queues.get((work.name, shape)):
                    queue.works.pop(work, None)
                continue
            self._planner.queue(work.name, shape).works.setdefault(work)
            self.demand.changed |= shape not in self.demand.shapes
            if shape not in self._shapes:
                self._shapes.add(shape)
                for job in self.jobs.values():
                    self._add_room(job, shape)

    def _abort_unwanted(self, work: Work) -> None:
        for batch in map(self._batches.__getitem__, work.unwanted()):
            if not batch.aborted:
                batch.aborted = True
                self._site.send(batch.job.id, Abort(batch.id, batch.worker.index))

    def _hear_of_batch(
        self, batch: RunningBatch, event: Any, frames: list[Frame], now: float
    ) -> None:
        self._count_as_sent(batch)
        if isinstance(event, Results):
            self._retries.results(batch, event, frames, now)
        elif isinstance(event, Overdue):
            self._retries.overdue(batch, event)
        elif isinstance(event, Returned):
            self._retries.returned(batch, event)
        elif isinstance(event, Died):
            self._retries.died(batch, event, now)
        usage = getattr(event, "usage", None)
        if usage or isinstance(event, Returned | Died):
            counts = batch.work.counts
            # A worker's first batch also loads the function, which later ones will not.
            first = batch.on_fresh_worker or batch.began < counts.pace.first_end
            seconds = usage.seconds if usage and first else now - batch.began
            counts.pace.batch_ended(counts.ran, seconds, now)
            self._end(batch)
            worker, shift = batch.worker, batch.worker.shift
            if shift is None or shift.state != "working":
                return
            if worker.batch is not None:
                self._top_up(shift, worker, now)
            elif not self._planner.make_way(shift, now):
                self._serve(shift, now)
        else:
            self._line_up(batch.work)

    def _count_as_sent(self, batch: RunningBatch) -> None:
        self._unsent_bytes -= batch.unsent_bytes
        batch.unsent_bytes = 0

    def _end(self, batch: RunningBatch) -> None:
        job = batch.job
        del self._batches[batch.id], batch.work.batches[batch.id], job.batches[batch.id]
        worker = batch.worker
        if batch is worker.batch:
            worker.batch = worker.next_batch
        worker.next_batch = None
        if job.capacity and worker.batch is None:
            job.capacity.count(batch.shape, -1)
            if job.capacity.held_for not in (None, batch.shape):
                self._ticked = -1.0  # So that the shift which waits for the room tries at once.
        self._line_up(batch.work)

    def _serve(self, shift: Shift, now: float) -> None:
        """Give a shift's worker its next batch, or leave the shift idle or refused."""
        queue, worker = shift.queue, shift.worker
        assert worker is not None
        self._planner.move(shift, "working", now)
        if self._planner.end_if_surplus(shift, now):
            return
        job, may_send = worker.job, self._unsent_bytes < HELD_BYTES
        job.too_short.discard(worker)
        most = self._picker.most_items(job, queue.shape, now) if queue.works and may_send else 0
        # The map that has the fewest workers goes first, and of equals the one that waited longest.
        choices = list(itertools.islice(queue.works, _CHOICES if most else 0))
        for work in sorted(choices, key=lambda work: len(work.batches)):
            started = self._start(work, queue, worker, most, now)
            del queue.works[work]
            if work.waiting(queue.shape):
                queue.works[work] = None
            if started:
                job.too_short.discard(worker)
                self._top_up(shift, worker, now)
                return
            if self._site.placement:
                self._line_up(work)  # Items that are too long for this site now wait for others.
        refused = may_send and bool(queue.works)
        self._planner.move(shift, "refused" if refused else "idle", now)
        if refused:
            queue.refused_at = now
            # Time does not help a job that is draining or near its end. It goes once it is idle.
            if job.draining or worker in job.too_short:
                self.demand.job_changed |= not job.batches
            else:
                self._to_retry[shift] = None

    def _top_up(self, shift: Shift, worker: Worker, now: float) -> None:
        """Give a worker its next batch early, if it would otherwise mostly wait for the driver."""
        batch, queue = worker.batch, shift.queue
        if batch is None or batch.overdue:
            return
        if not batch.work.sizer.is_brief(batch.size, worker.job.facts.round_trip):
            return
        alone = list(itertools.islice(queue.works, 2)) == [batch.work] and not queue.coming
        if alone and self._unsent_bytes < HELD_BYTES and self._planner.may_go_on(shift, now):
            most = self._site.hosts.most_items(queue.shape, worker.job.host, now)
            job = worker.job
            if most > 1 and not job.draining and not (job.capacity and job.capacity.held_for):
                self._start(batch.work, queue, worker, most, now)

    def _start(self, work: Work, queue: Queue, worker: Worker, most: float, now: float) -> bool:
        shape, job = queue.shape, worker.job
        workers = max(1, min(self._planner.ceiling, self._planner.room[shape]))
        taken = self._picker.take(work, queue, worker, most, workers, now)
        if taken is None:
            return False
        span, functions, shared, frames = taken
        size, settings, modules = len(span), work.settings, work.modules
        shipped = modules.shipped if modules else None
        code = [*functions, *filter(None, (self._initializer, modules, shipped))]
        shared += [value for function in code for value in function.shared]
        code += shared
        batch = RunningBatch(
            next(self._batch_ids),
            work,
            shape,
            span,
            size,
            code,
            worker,
            now,
            worker.is_fresh(now),
        )
        if (sent := size_of(frames)) >= SMALL_MESSAGE:
            batch.unsent_bytes = sent
            self._unsent_bytes += sent
        self._batches[batch.id] = work.batches[batch.id] = job.batches[batch.id] = batch
        if worker.batch is not None:
            worker.next_batch = batch
        else:
            worker.batch = batch
            if job.capacity:
                job.capacity.count(shape, 1)
        worker.used = job.used = queue.served = True
        queue.stuck = 0
        initializer = self._initializer
        message = Batch(
            id=batch.id,
            worker=worker.index,
            size=size,
            functions=[function.id for function in functions],
            initializer=initializer.id if initializer else None,
            modules=modules.id if modules else None,
            shipped=shipped.id if shipped else None,
            style=work.style,
            budget=work.sizer.budget(size, sent),
            most_bytes=2 * batch_bytes(workers),
            timeout=settings.timeout,
            chunksize=settings.chunksize,
            singly=span.history.singly,
            max_items=self._max_items,
            confirm=batch.unsent_bytes > 0,
            series=work.counts.began,
            show_output=settings.show_output,
            output_bytes=worker_bytes(workers),
            driver_streams=settings.driver_streams,
            shared=tuple({value.id for value in shared}) if shared else (),
        )
        self._site.send(job.id, message, frames, code)
        return True
