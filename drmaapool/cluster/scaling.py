"""Running the scaling policy for a plain cluster, and retiring the jobs that it lets go."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Coroutine
from typing import Any, cast

from drmaapool.cluster import retiring
from drmaapool.cluster.amounts import job_of
from drmaapool.cluster.job_connections import JobConnections
from drmaapool.cluster.retiring import JobWorkers
from drmaapool.cluster.size import TargetSize
from drmaapool.cluster.waiting import Scheduler, WaitReporter
from drmaapool.jobs.manager import JobManager
from drmaapool.jobs.scaling import JobLoad, Reason
from drmaapool.units import format_duration

_TICK = 0.5
_ALIVE = ("queued", "connected")
# Seconds for which running tasks may delay a shrinking that the user asked for.
_SHRINK_TIMEOUT = 10.0


class Scaler:
    """Follows the scaling policy on dask's loop, and hands a job's work over before it goes."""

    def __init__(self, size: TargetSize, manager: JobManager, connections: JobConnections) -> None:
        self._size = size
        self._manager = manager
        self._connections = connections
        self._scheduler = scheduler = cast(Scheduler, connections.scheduler)
        scheduler.manager = manager
        self.waits = WaitReporter(manager, scheduler)
        self._wake = asyncio.Event()
        self._retiring: dict[str, asyncio.Future[None]] = {}
        self._tasks: set[asyncio.Future[None]] = set()
        self._stopped = False
        self._start_task(self._run())

    def wake(self) -> None:
        """Act on a new size now. Call it on the loop."""
        self._wake.set()

    def stop(self) -> None:
        self._stopped = True
        for task in self._tasks:
            task.cancel()

    def _start_task(self, work: Coroutine[Any, Any, None]) -> asyncio.Future[None]:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Future[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            self._manager.logs.warning(f"Retiring a job failed: {task.exception()!r}")

    async def _run(self) -> None:
        while not self._stopped:
            self._wake.clear()
            try:
                with self._size.lock:
                    self._step(time.monotonic())
                self.waits.check(time.monotonic())
            except Exception as error:
                self._manager.logs.warning(f"Scaling failed, and is tried again: {error!r}")
                await asyncio.sleep(5)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._wake.wait(), _TICK)

    def _step(self, now: float) -> None:
        size, jobs = self._size, self._jobs()
        for key in self._retiring.keys() - jobs.keys():
            self._retiring.pop(key).cancel()
        most_left = max((job.entry.time_left(now) for job in jobs.values()), default=0.0)
        loads = {key: _load(job, most_left, now) for key, job in jobs.items()}
        workers = size.workers_for_tasks(self._scheduler) if size.adaptive else 0
        workers = max(workers, int(self._scheduler.scatters > 0))
        if not workers and not size.jobs:
            self._manager.start_over(self._manager.shape)
        for key in size.unwanted & jobs.keys() - self._retiring.keys():
            self._retire(jobs[key], Reason.OVER_CEILING)
        size.unwanted &= self._manager.active_jobs().keys()
        leaving = size.apply(self._manager, workers, loads)
        to_zero = not (size.adaptive.maximum if size.adaptive else size.jobs)
        for key, job in jobs.items():
            if to_zero:
                self._drop(job, "the cluster was scaled to zero")
            elif leaving.get(key) is Reason.OUT_OF_TIME:
                self._drop(job, Reason.OUT_OF_TIME.value, cut_short=True)
            elif key in leaving and key not in self._retiring:
                self._retire(job, leaving[key])

    def _jobs(self) -> dict[str, JobWorkers]:
        """The connected jobs. The dask workers of those that have ended are removed."""
        manager = self._manager
        jobs = {entry.id: JobWorkers(entry) for entry in manager.connected_jobs()}
        ended: dict[str, JobWorkers] = {}
        for worker in self._scheduler.workers.values():
            name = str(worker.name)
            if job := jobs.get(job_of(name, jobs)):
                job.workers.append(worker)
            elif (entry := manager.job_of_worker(name)) and entry.phase not in _ALIVE:
                ended.setdefault(entry.id, JobWorkers(entry)).workers.append(worker)
        # A node that stopped answering never closes its workers' connections.
        for job in ended.values():
            self._start_task(
                retiring.remove(self._scheduler, job, blame=job.entry.phase != "released")
            )
        return jobs

    def _retire(self, job: JobWorkers, reason: Reason) -> None:
        timeout = _SHRINK_TIMEOUT if reason is Reason.OVER_CEILING else math.inf

        async def retire() -> None:
            await retiring.drain(self._scheduler, job, timeout)
            del self._retiring[job.entry.id]
            self._drop(job, reason.value, cut_short=timeout == math.inf)

        self._manager.hand_over(job.entry.id)
        self._retiring[job.entry.id] = self._start_task(retire())

    def _drop(self, job: JobWorkers, reason: str, *, cut_short: bool = False) -> None:
        entry, log = job.entry, self._manager.logs
        if draining := self._retiring.pop(entry.id, None):
            draining.cancel()
        # Such a task may fit in no job. Counted toward KilledWorker, it does not rerun for ever.
        long = [task.key for task, age in job.running.items() if cut_short and age > entry.life / 2]
        if long:
            log.warning(
                f"Task {long[0]!r} had not finished by the end of job {entry.id}, whose walltime "
                f"is {format_duration(entry.limit or 0)}, and starts again. Raise `walltime`."
            )
        if cut_short and (lost := job.unique_results()):
            log.warning(
                f"Job {entry.id} reached its walltime before another could take over {lost} of its "
                "results. dask computes them again, but data that was scattered is lost."
            )
        self._manager.release(entry.id, reason)
        self._connections.dismiss(entry.id)
        self._start_task(retiring.remove(self._scheduler, job, blame=bool(long)))


def _load(job: JobWorkers, most_left: float, now: float) -> JobLoad:
    """``most_left`` is the most time that any job has left."""
    left = job.entry.time_left(now)
    if left == math.inf:
        return JobLoad(job.busy, nbytes=job.nbytes)
    # It runs on until another job replaces it, or until only the time to move its data is left.
    must_go = left < job.transfer_time and most_left > 2 * job.transfer_time
    return JobLoad(job.busy, 0, left - job.handover_time, must_go, job.nbytes)
