"""How many jobs the scheduler's work is worth."""

from __future__ import annotations

import itertools
import math
from collections import deque

from distributed import Scheduler

from drmaapool.cluster.amounts import Amounts

FIRST_GUESS = 32
"""The most workers asked for on the strength of tasks that have never been timed."""


class Adaptive:
    """What `Cluster.adapt` returns.

    Attributes:
        minimum: The fewest workers.
        maximum: The most workers.
    """

    def __init__(
        self,
        amounts: Amounts,
        minimum: int,
        maximum: float,
        target_duration: float | None,
        patience: float,
    ) -> None:
        self.minimum = minimum
        self.maximum = maximum
        self._amounts = amounts
        self._target_duration = target_duration
        self._patience = patience
        self._peaks: deque[tuple[int, float]] = deque()
        self._running = True

    def stop(self) -> None:
        """Stop adapting, and stay at the present size."""
        self._running = False

    @property
    def periodic_callback(self) -> bool:
        """Whether it is adapting, under the name that dask's widget reads."""
        return self._running

    def __repr__(self) -> str:
        state = "" if self._running else ", stopped"
        return f"<adapting from {self.minimum} to {self.maximum} workers{state}>"

    def _bounds(self) -> tuple[int, float]:
        """The fewest and the most jobs."""
        fewest = self._amounts.jobs_for(self.minimum)
        return fewest, max(fewest, self._amounts.jobs_within(self.maximum))

    def _decide(
        self, scheduler: Scheduler, present: int, now: float, *, data_waits: bool
    ) -> tuple[int, int]:
        """How many jobs to have now, and how many are worth keeping through a lull."""
        fewest, most = self._bounds()
        workers = max(self._workers(scheduler), int(data_waits))
        want = int(min(most, max(fewest, self._amounts.jobs_for(workers))))
        peaks = self._peaks
        if not peaks:
            peaks.append((int(min(most, present)), now))
        while peaks and peaks[-1][0] <= want:
            peaks.pop()
        peaks.append((want, now))
        while now - peaks[0][1] > self._patience:
            peaks.popleft()
        return want, peaks[0][0]

    def _workers(self, scheduler: Scheduler) -> int:
        estimate: int = scheduler.adaptive_target(target_duration=self._target_duration)
        if scheduler.workers:
            return estimate
        # With no workers dask answers in threads, and takes a task that it has never timed for
        # half a second. Finding out otherwise would cost a second wait in the queue.
        waiting = itertools.chain(scheduler.queued, scheduler.unrunnable)
        threads = self._amounts.threads
        sample = itertools.islice(waiting, FIRST_GUESS * threads)
        untimed = sum(task.prefix.duration_average < 0 for task in sample)
        return math.ceil(max(estimate, untimed) / threads)
