"""A cluster's size in workers, jobs, cores or memory."""

from __future__ import annotations

import bisect
import math
from collections.abc import Container, Mapping
from fractions import Fraction
from typing import Any

from drmaapool.config.options import Options
from drmaapool.errors import ConfigError, suggest
from drmaapool.jobs.template import JobTemplate, shape_of
from drmaapool.limits import check_kept
from drmaapool.units import parse_count, parse_count_or_zero, parse_size

_UNITS = ("", "_jobs", "_cores", "_memory")
BOUNDS = [side + unit for side in ("minimum", "maximum") for unit in _UNITS]


def job_of(name: object, jobs: Container[str]) -> str:
    """The id of the job that a worker of this name belongs to, if it is one of ``jobs``."""
    return str(name) if str(name) in jobs else str(name).rpartition("-")[0]


class Amounts:
    """Converts between a cluster's units.

    Attributes:
        template: Used once the cluster has one, since inside an allocation jobs differ in size.
        cores: The cores of one worker.
        threads: The threads of one worker: one a core, unless ``worker_options`` says otherwise.
    """

    def __init__(self, options: Options, threads: object = None) -> None:
        self.template: JobTemplate | None = None
        self.cores = options.cpus or 1
        self.threads = parse_count(threads, "nthreads") if threads else self.cores
        self._options = options
        self._shape = shape_of(options.needs)

    def jobs_for(self, workers: int) -> int:
        """The fewest jobs that hold so many workers."""
        if self.template:
            return self.template.jobs_for(self._shape, workers)
        return math.ceil(workers / self._options.fewest_per_job)

    def jobs_within(self, workers: float) -> float:
        """The most jobs that hold no more than so many workers; but one, if any is allowed."""
        if workers in (0, math.inf):
            return workers
        jobs = self.jobs_for(int(workers))
        return max(1, jobs - (self.workers_in(jobs) > workers))

    def workers_in(self, jobs: int) -> int:
        if self.template and (room := self.template.room):
            return bisect.bisect_right(range(room + 1), jobs, key=self.jobs_for) - 1
        if self.template:
            return jobs * self.template.workers_per_job(self._shape)
        return jobs * self._options.fewest_per_job

    def at_least(self, **given: object) -> int | None:
        """The fewest workers that give all of the amounts; ``None`` if none is given."""
        needs = [self._workers(name, value) for name, value in given.items() if value is not None]
        return check_kept(math.ceil(max(needs))) if needs else None

    def between(self, bounds: Mapping[str, Any]) -> tuple[int | None, float | None]:
        """Read the bounds of `Cluster.adapt` as workers. One that is not given is ``None``."""
        for name in bounds:
            if name == "worker_key":
                raise ConfigError("Leave `worker_key` out: a job's workers always go together.")
            if name not in BOUNDS:
                known = [*BOUNDS, "target_duration", "interval", "wait_count"]
                raise ConfigError(f"adapt has no `{name}`. {suggest(name, known, 'keywords')}")
        upper = {name: value for name, value in bounds.items() if name.startswith("maximum")}
        fewest = self.at_least(**{k: v for k, v in bounds.items() if k not in upper})
        most = min((self._at_most(k, v) for k, v in upper.items() if v is not None), default=None)
        if fewest is not None and most is not None and fewest > most:
            raise ConfigError(f"A minimum of {fewest} workers is more than the maximum of {most}.")
        return fewest, most

    def _at_most(self, name: str, value: object) -> float:
        if value == math.inf:
            return math.inf
        workers = self._workers(name, value)
        return math.floor(workers) or math.ceil(workers)

    def _workers(self, name: str, value: object) -> Fraction:
        if name.endswith("memory"):
            if self._options.memory is None:
                raise ConfigError(
                    f"{name}={value!r} needs to know what one worker has. "
                    "Give the Cluster `memory`."
                )
            return Fraction(0 if value == 0 else parse_size(value, name), self._options.memory)
        count = parse_count_or_zero(value, name)
        if name.endswith("jobs"):
            return Fraction(self.workers_in(count))
        return Fraction(count, self.cores if name.endswith("cores") else 1)
