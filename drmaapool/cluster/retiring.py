"""Taking a job's workers out of the scheduler without losing what they hold."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass, field

from distributed import Scheduler
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from drmaapool.cluster.job import Entry

_BYTES_PER_SECOND = 20e6


@dataclass
class Team:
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
    def life(self) -> float:
        """For how long it can work, from when it connected."""
        return self.entry.time_left(self.entry.connected or 0.0)

    @property
    def moving_time(self) -> float:
        """A cautious figure for how long its data takes to move."""
        return min(self.life / 4, 10 + self.nbytes / _BYTES_PER_SECOND)

    @property
    def notice(self) -> float:
        """How long before its end a replacement should be submitted."""
        queue_time = (self.entry.connected or 0.0) - self.entry.submitted
        tasks = self.running.items()
        longest = max((max(age, task.prefix.duration_average) for task, age in tasks), default=0)
        return min(self.life / 2, self.life / 10 + 1.5 * queue_time + self.moving_time + longest)

    def unique_results(self) -> int:
        """How many results no worker that stays has a copy of."""
        own = set(self.workers)

        def stays(worker: WorkerState) -> bool:
            return worker not in own and worker.status != Status.closing_gracefully

        held = {task for worker in own for task in worker.has_what}
        return sum(not any(map(stays, task.who_has or ())) for task in held)


async def drain(scheduler: Scheduler, team: Team, patience: float) -> None:
    """Return once the team's tasks have ended and its results have copies elsewhere.

    Running tasks are given ``patience`` seconds, or as long as the job's walltime allows.
    """
    names = [worker.name for worker in team.workers]
    began = time.monotonic()

    async def copy_results() -> None:
        # This also stops the workers from starting tasks. Without a taker, dask undoes that.
        while True:
            if not team.unique_results() or scheduler.running.difference(team.workers):
                await scheduler.retire_workers(names=names, remove=False, close_workers=False)
                if not team.unique_results():
                    return
            await asyncio.sleep(1)

    await copy_results()
    # Only a heartbeat tells which of a worker's tasks have started, and the next may be stale.
    heard = {worker: {worker.last_seen} for worker in team.workers}

    def working(worker: WorkerState) -> bool:
        heard[worker].add(worker.last_seen)
        return bool(worker.processing and (worker.executing or len(heard[worker]) < 3))

    while [worker for worker in team.workers if working(worker)]:
        now = time.monotonic()
        if now - began > patience or team.entry.time_left(now) < team.moving_time / 2:
            break
        await asyncio.sleep(0.1)
    if team.unique_results():
        await copy_results()


async def remove(scheduler: Scheduler, team: Team, *, blame: bool) -> None:
    """Forget the workers. With ``blame``, this counts toward their tasks' ``KilledWorker``."""
    stimulus = f"drmaapool-remove-{time.time()}"
    await asyncio.gather(
        *(
            scheduler.remove_worker(worker.address, stimulus_id=stimulus, expected=not blame)
            for worker in team.workers
        )
    )
