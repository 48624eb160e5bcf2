"""Taking a job's workers out of the scheduler without losing what they hold."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass, field

from distributed import Scheduler
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from drmaapool.jobs.job import Entry
from drmaapool.system.polling import wait_until_async

_BYTES_PER_SECOND = 20e6


@dataclass
class JobWorkers:
    """One job and its dask workers."""

    entry: Entry
    workers: list[WorkerState] = field(default_factory=list)

    @property
    def busy(self) -> bool:
        return any(worker.processing for worker in self.workers)

    @property
    def nbytes(self) -> int:
        return sum(worker.nbytes for worker in self.workers)

    @property
    def running(self) -> dict[TaskState, float]:
        """The tasks that have started, and how long each had run at the last heartbeat."""
        pairs = ((task, age) for worker in self.workers for task, age in worker.executing.items())
        return {task: age for task, age in pairs if task.processing_on in self.workers}

    @property
    def transfer_time(self) -> float:
        """A high estimate of the seconds that its data takes to move."""
        return min(self.entry.life / 4, 10 + self.nbytes / _BYTES_PER_SECOND)

    @property
    def handover_time(self) -> float:
        """How many seconds before its walltime ends it must start to hand its work over."""
        tasks, life = self.running.items(), self.entry.life
        longest = max((max(age, task.prefix.duration_average) for task, age in tasks), default=0)
        return min(life / 4, life / 10 + self.transfer_time + longest)

    def unique_results(self) -> int:
        """How many results no worker that stays has a copy of."""
        own = set(self.workers)

        def stays(worker: WorkerState) -> bool:
            return worker not in own and worker.status != Status.closing_gracefully

        held = {task for worker in own for task in worker.has_what}
        return sum(not any(map(stays, task.who_has or ())) for task in held)


async def drain(scheduler: Scheduler, job: JobWorkers, timeout: float) -> None:
    """Return once the job's tasks have ended and its results have copies elsewhere.

    Running tasks are given ``timeout`` seconds, or as long as the job's walltime allows.
    """
    names = [worker.name for worker in job.workers]
    began = time.monotonic()

    async def copy_results() -> None:
        # This also stops the workers from starting tasks. dask undoes that if no worker stays.
        while True:
            if not job.unique_results() or scheduler.running.difference(job.workers):
                await scheduler.retire_workers(names=names, remove=False, close_workers=False)
                if not job.unique_results():
                    return
            await asyncio.sleep(1)

    await copy_results()
    # Only a heartbeat tells which of a worker's tasks have started, and the next may be stale.
    heartbeats = {worker: {worker.last_seen} for worker in job.workers}

    def working(worker: WorkerState) -> bool:
        heartbeats[worker].add(worker.last_seen)
        return bool(worker.processing and (worker.executing or len(heartbeats[worker]) < 3))

    def finished() -> bool:
        out_of_time = job.entry.time_left(time.monotonic()) < job.transfer_time / 2
        return not [worker for worker in job.workers if working(worker)] or out_of_time

    await wait_until_async(finished, began + timeout - time.monotonic(), longest=0.1)
    if job.unique_results():
        await copy_results()


async def remove(scheduler: Scheduler, job: JobWorkers, *, blame: bool) -> None:
    """Forget the workers. With ``blame``, this counts toward their tasks' ``KilledWorker``."""
    stimulus = f"drmaapool-remove-{time.time()}"
    await asyncio.gather(
        *(
            scheduler.remove_worker(worker.address, stimulus_id=stimulus, expected=not blame)
            for worker in job.workers
        )
    )
