"""What a pool knows of one of its sites: its jobs, its shifts, and what it will not run."""

from __future__ import annotations

import dataclasses
import sys
from collections import Counter
from typing import Any

from drmaapool.errors import ConfigError, Error
from drmaapool.jobs.events import JobJoined
from drmaapool.jobs.scaling import Reason
from drmaapool.jobs.template import shape_of
from drmaapool.needs import Resources
from drmaapool.sites.base import DaskSite
from drmaapool.sites.capacity import Capacity
from drmaapool.sites.several.opening import SiteThread
from drmaapool.sites.shape_at_sites import ShapeAtSites
from drmaapool.sites.shapes import Shapes
from drmaapool.units import format_size

# So many of a site's reasons for being left out are kept.
_REASONS_KEPT = 10


class Member:
    """Only the dispatcher's thread changes it. Ids and shapes are the site's own.

    Attributes:
        shapes: Those that its options have led to. Any thread may use it.
        early: What it has said before both it and the pool were ready; then ``None``.
        jobs: The connected ones; ``None`` for one that cannot be reached just now.
        shifts: The shape of each shift that it has been given.
        leaving: The jobs that it last said should go.
        refusals: The shapes of which it can get no job, each with why and since when.
        problems: Why it is left out of the present work.
        left_out: Why it has been so far, each reason by what it was left out of.
        excluded: The hosts that it has been told to leave out.
    """

    def __init__(self, thread: SiteThread) -> None:
        self.thread, self.name, self.options = thread, thread.name, thread.options
        self._usual = shape_of(self.options.needs)
        self.shapes = Shapes(self._usual)
        self.early: list[tuple[Any, ...]] | None = []
        self.jobs: dict[str, JobJoined | None] = {}
        self.shifts: dict[int, Resources] = {}
        self.leaving: dict[str, Reason] = {}
        self.refusals: dict[Resources, tuple[Error, float]] = {}
        self.problems: tuple[str, ...] = ()
        self.left_out: dict[Resources | None, str] = {}
        self.excluded: set[str] = set()
        self._completed: dict[Resources, Resources] = {}
        self._room: dict[Resources, dict[str, int]] = {}
        self._total_room: Counter[Resources] = Counter()
        self._placed: Counter[Resources] = Counter()

    def qualified(self, name: str) -> str:
        """A job's id or a host's name, as the pool knows it."""
        return f"{self.name}:{name}"

    # Shapes.

    def own_shape(self, shape: Resources) -> Resources | None:
        """What the site is asked for, for a shape of the pool's. ``None`` if it is not open."""
        assert isinstance(shape, ShapeAtSites)
        site, asked = self.thread.open, shape.shapes.get(self.name)
        if site is None or asked is None:
            return None
        if (own := self._completed.get(asked)) is None:
            own = self._completed[asked] = self._complete(site, asked)
        return own

    def unrounded(self, own: Resources) -> Resources | None:
        """The site's `DaskSite.unrounded`."""
        asked = next((k for k, value in self._completed.copy().items() if value == own), own)
        smaller, site = self.shapes.unrounded(asked), self.thread.site
        return self._complete(site, smaller) if smaller and site else None

    def obstacle(self, shape: Resources) -> Error | None:
        """Why the site will not run a shape of the pool's."""
        assert isinstance(shape, ShapeAtSites)
        site, own = self.thread.open, self.own_shape(shape)
        if site is None or own is None:
            return self.thread.error or shape.unfit.get(self.name)
        return self.refusals[own][0] if own in self.refusals else self._misfit(site, own)

    def note_left_out(self, shape: Resources | None, reason: str) -> bool:
        """Keep a reason. Return whether it is the first for this shape, or for the whole site."""
        first = shape not in self.left_out and reason not in self.left_out.values()
        if first and (shape is None or len(self.left_out) < _REASONS_KEPT):
            self.left_out[shape] = reason
            return True
        return False

    def most_workers(self, own: Resources | None = None) -> int:
        """The site's own ceiling; with a shape, for workers of that."""
        site, most = self.thread.site, self.options.processes
        if site is None or site.capacity is None:
            return most or sys.maxsize
        # No queue holds back the jobs of one machine.
        fitting = Capacity(*site.capacity).fitting(own) if own else sys.maxsize
        return int(min(most or site.usual_size, fitting))

    def _complete(self, site: DaskSite, asked: Resources) -> Resources:
        """Add what a login node's own configuration sets, which is known only once it is open."""
        added = {
            name: value
            for name, value in vars(site.shape).items()
            if getattr(self._usual, name) is None and getattr(asked, name) is None
        }
        return dataclasses.replace(asked, **added)

    def _misfit(self, site: DaskSite, own: Resources) -> ConfigError | None:
        try:
            site.check_shape(own)
            self._check_machine(site, own)
        except ConfigError as error:
            return error
        return None

    def _check_machine(self, site: DaskSite, own: Resources) -> None:
        if site.capacity is None:
            return
        if not Capacity(*site.capacity).fitting(own):
            cpus, memory = site.capacity
            raise ConfigError(
                f"{own} is more than its machine has ({cpus} CPUs, {format_size(memory)})."
            )
        if (own.gpus or 0) > (site.shape.gpus or 0):
            raise ConfigError(
                f"{own} needs GPUs. If its machine has them, give the site gpus={own.gpus}."
            )

    # Jobs and shifts.

    def set_job(self, job_id: str, job: JobJoined | None) -> None:
        """The job can take work; with ``None``, it cannot just now."""
        self.jobs[job_id] = job
        for own in self._room:
            self._count_room(own, job_id)

    def remove_job(self, job_id: str) -> None:
        self.set_job(job_id, None)
        del self.jobs[job_id]

    def add_shift(self, shift: int, own: Resources) -> None:
        self.shifts[shift] = own
        self._placed[own] += 1

    def remove_shift(self, shift: int) -> None:
        if (own := self.shifts.pop(shift, None)) is not None:
            self._placed[own] -= 1

    def free(self, shape: Resources, without: int | None = None) -> int:
        """How many more shifts of a shape of the pool's it can start, if one that it has ended."""
        if (own := self.own_shape(shape)) is None or own in self.refusals:
            return 0
        if own not in self._room:
            self._room[own] = {}
            for job_id in self.jobs:
                self._count_room(own, job_id)
        ending = None if without is None else self.shifts.get(without)
        room = self._total_room[own] - self._placed[own] + (ending == own)
        return max(0, min(room, self.most_workers() - len(self.shifts) + (ending is not None)))

    def room(self, job: JobJoined, own: Resources) -> int:
        """How many shifts the job can run. A dask worker has room even for what it must not run."""
        site = self.thread.site
        room = site.room(job, own) if site else 0
        return 0 if room and site and self._misfit(site, own) else room

    def _count_room(self, own: Resources, job_id: str) -> None:
        self._total_room[own] -= self._room[own].pop(job_id, 0)
        if (job := self.jobs[job_id]) and (room := self.room(job, own)):
            self._room[own][job_id] = room
            self._total_room[own] += room
