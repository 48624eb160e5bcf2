"""What a pool tells its site: how many workers its items could use, and how its jobs are used."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable

from drmaapool.dispatch.work import Work
from drmaapool.dispatch.workers import ConnectedJob
from drmaapool.jobs.scaling import JobLoad, Need, Reason
from drmaapool.needs import Resources
from drmaapool.sites.base import BaseSite
from drmaapool.sites.capacity import Capacity
from drmaapool.units import format_size

# Seconds between two updates: after a change, while there is work, and while there is none.
_SOON, _BUSY, _IDLE = 0.05, 0.25, 1.0
# The pause grows to this fraction of the time since the last change, or of a shorter walltime.
_STEADY_PART = 0.005
# The longest pause, in seconds.
_STEADY = 30.0
# An update looks at every job, so it comes less often by this much for each.
_SECONDS_PER_JOB = 0.0005
# A higher ceiling than this is taken to mean that there is none.
_HIGHEST_CEILING = 100_000


class DemandReporter:
    """Reports to the site from time to time, and never for a single batch.

    Attributes:
        floor: How many workers of the pool's own shape are kept without work.
        ceiling: The most workers at once.
        changed: Whether the work has changed, so that the next update should come soon.
        shapes: Those for which items waited at the last update.
        job_changed: Whether it should because a job may have to go.
    """

    def __init__(self, site: BaseSite, machine: Capacity | None, ceiling: int) -> None:
        self.floor = 0
        self.ceiling = ceiling
        self.changed = self.job_changed = False
        self.shapes: set[Resources] = set()
        self._site = site
        self._machine = machine
        self._updated = -math.inf
        self._pause = _IDLE
        self._steady_since = -math.inf
        self._oversized: set[Resources] = set()

    def possible(self, present: int) -> int:
        """How many workers there is any use in reading input ahead for."""
        if self._site.shared or self.ceiling > _HIGHEST_CEILING:
            return min(self.ceiling, 2 * present + 1)
        return self.ceiling

    def next_update(self, jobs: int) -> float:
        pause = _SOON if self.changed else self._pause / (4 if self.job_changed else 1)
        return self._updated + pause + jobs * _SECONDS_PER_JOB

    def update(
        self, works: Iterable[Work], jobs: Collection[ConnectedJob], now: float
    ) -> dict[str, Reason]:
        """Return the jobs that should take no more work, and go when they have none."""
        waiting: Counter[Resources] = Counter({self._site.shape: 0})
        possible = self.possible(sum(job.facts.workers for job in jobs))
        for work in works:
            counts = {shape: work.waiting(shape) for shape in work.backlogs}
            if work.counts.total is None:  # The input may be endless.
                counts = {shape: min(count, possible) for shape, count in counts.items()}
            waiting.update(counts)
        self.shapes = set(+waiting)
        loads = {job.id: _load(job, waiting, now) for job in jobs}
        busy = any(waiting.values()) or any(load.busy for load in loads.values())
        needs = {
            shape: Need(count, self.floor if shape == self._site.shape else 0, self._most(shape))
            for shape, count in waiting.items()
        }
        self._steady_since = now if self.changed else self._steady_since
        steady = min([now - self._steady_since, *(job.limit.walltime or math.inf for job in jobs)])
        self._pause = min(_STEADY, max(_BUSY, _STEADY_PART * steady)) if busy else _IDLE
        # An update that asks for nothing does not hold up the first that does.
        self._updated = now if busy or loads else now - _SOON
        self.changed = self.job_changed = False
        return self._site.scale(needs, self.ceiling, loads)

    def _most(self, shape: Resources) -> int:
        machine = self._machine
        fitting = machine.fitting(shape) if machine else math.inf
        if machine and not fitting and shape not in self._oversized:
            self._oversized.add(shape)
            self._site.log.warning(
                f"{shape} is more than this machine has ({machine.cpus} CPUs, "
                f"{format_size(int(machine.memory))}). Such calls run one at a time."
            )
        if machine and self.ceiling > _HIGHEST_CEILING:
            fitting = min(fitting, machine.cpus)  # No queue holds back the jobs of this machine.
        return int(min(self.ceiling, max(1, fitting)))


def _load(job: ConnectedJob, waiting: Counter[Resources], now: float) -> JobLoad:
    batches, used, job.used = job.batches.values(), job.used, False
    useful_for = math.inf
    if job.limit.walltime and any(waiting[shape] for shape in job.room):
        if job.too_short:
            useful_for = -math.inf
        elif batch := next(iter(batches), None):
            need = batch.span.history.duration or batch.work.sizer.longest
            useful_for = max(job.limit.deadline - need, batch.began + need) - now
    spent = not batches and (bool(job.too_short) or not used)
    return JobLoad(bool(batches) or used, len(batches), useful_for, spent)
