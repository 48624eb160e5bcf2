"""The size that the user has asked of a plain cluster: a fixed one, or one that adapts."""

from __future__ import annotations

import itertools
import math
import threading
from dataclasses import dataclass, field

from distributed import Scheduler

from drmaapool.cluster.amounts import Amounts
from drmaapool.jobs.manager import JobManager
from drmaapool.jobs.scaling import Goal, JobLoad, Need, Reason

MOST_FOR_UNTIMED_TASKS = 32
"""The most workers asked for because of tasks that have never been timed."""

_NO_CEILING = 10**9


@dataclass(eq=False)
class Adaptive:
    """What `Cluster.adapt` returns.

    Attributes:
        minimum: The fewest workers.
        maximum: The most workers.
        periodic_callback: Whether it is adapting, under the name that dask's widget reads.
    """

    minimum: int
    maximum: float
    periodic_callback: bool = True

    def stop(self) -> None:
        """Stop adapting, and stay at the present size."""
        self.periodic_callback = False

    def __repr__(self) -> str:
        state = "" if self.periodic_callback else ", stopped"
        return f"<adapting from {self.minimum} to {self.maximum} workers{state}>"


@dataclass
class TargetSize:
    """What the user has asked for. It is read and changed under its lock.

    Attributes:
        jobs: The size to keep; while adapting, the size just now.
        target_duration: While adapting, the seconds in which the waiting tasks should be done.
        idle_timeout: While adapting, the seconds for which a job that is not needed is kept.
        unwanted: Jobs that the user has named to go.
    """

    amounts: Amounts
    jobs: int = 0
    adaptive: Adaptive | None = None
    target_duration: float | None = None
    idle_timeout: float = 0.0
    unwanted: set[str] = field(default_factory=set)
    lock: threading.RLock = field(default_factory=threading.RLock)

    def bounds(self) -> tuple[int, int]:
        """The fewest and the most jobs."""
        if not (self.adaptive and self.adaptive.periodic_callback):
            return self.jobs, self.jobs
        fewest = self.amounts.jobs_for(self.adaptive.minimum)
        most = min(self.amounts.jobs_within(self.adaptive.maximum), _NO_CEILING)
        return fewest, max(fewest, int(most))

    def workers_for_tasks(self, scheduler: Scheduler) -> int:
        """How many workers the scheduler's tasks could use."""
        estimate: int = scheduler.adaptive_target(target_duration=self.target_duration)
        if scheduler.workers:
            return estimate
        # With no workers, dask's estimate is in threads, and it assumes half a second for a task
        # that it has never timed. Correcting that later would cost a second wait in the queue.
        waiting = itertools.chain(scheduler.queued, scheduler.unrunnable)
        threads = self.amounts.threads
        sample = itertools.islice(waiting, MOST_FOR_UNTIMED_TASKS * threads)
        untimed = sum(task.prefix.duration_average < 0 for task in sample)
        return math.ceil(max(estimate, untimed) / threads)

    def apply(
        self, manager: JobManager, workers: int, loads: dict[str, JobLoad]
    ) -> dict[str, Reason]:
        """Tell the scaling policy. While adapting, the tasks could use so many ``workers``."""
        adapting = self.adaptive and self.adaptive.periodic_callback
        fewest, most = self.bounds()
        timeout = self.idle_timeout if adapting else 0.0
        need = Need(workers, self.amounts.workers_in(fewest), self.amounts.workers_in(most))
        leaving = manager.scale(Goal({manager.shape: need}, most, timeout, timeout), loads)
        if adapting:
            overview = manager.overview()
            self.jobs = max(overview.want, min(overview.keep, len(manager.active_jobs())))
        return leaving
