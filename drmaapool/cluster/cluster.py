"""`Cluster`: a dask cluster object whose workers are batch jobs."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from distributed import Adaptive as DaskAdaptive
from distributed.core import Status
from distributed.utils import NoOpAwaitable

from drmaapool.cluster.adapting import FIRST_GUESS, Adaptive
from drmaapool.cluster.amounts import BOUNDS, Amounts, job_of
from drmaapool.cluster.base import BaseCluster
from drmaapool.cluster.dask_options import check_worker_options, split_scheduler_options
from drmaapool.cluster.fleet import Fleet
from drmaapool.cluster.scaling import Goal, Scaler
from drmaapool.errors import ConfigError
from drmaapool.options import load_options
from drmaapool.parsers import parse_count, parse_count_or_zero
from drmaapool.units import parse_timeout

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from drmaapool.options import ClusterOptions

_UNSUBMITTED = "unsubmitted-"


class Cluster(BaseCluster):
    """A dask cluster whose workers are batch jobs.

    Args:
        n_workers: How many workers to start with. Inside an allocation, 0 is all that fit.
        asynchronous: Whether to run on the caller's event loop. Await the cluster to start it.
        loop: The Tornado loop to run on.
        scheduler_options: Arguments for dask's ``Scheduler``.
        worker_options: Arguments for dask's ``Nanny`` and ``Worker``.
        options: The options that `Pool` takes too.
    """

    _scaler: Scaler | None = None

    def __init__(
        self,
        n_workers: int = 0,
        *,
        asynchronous: bool = False,
        loop: Any = None,
        scheduler_options: Mapping[str, Any] | None = None,
        worker_options: Mapping[str, Any] | None = None,
        **options: Unpack[ClusterOptions],
    ) -> None:
        scheduler_options, given = split_scheduler_options(scheduler_options, options)
        worker_options = check_worker_options(worker_options)
        self._options = load_options(given, for_pool=False)
        self._amounts = Amounts(self._options, worker_options.get("nthreads"))
        self._first_size = parse_count_or_zero(n_workers, "n_workers") or None
        self._goal = Goal(self._amounts.jobs_for(self._first_size or 0))
        self._adapt_settings: dict[str, Any] = {}
        super().__init__(
            lambda: Fleet(self._options, "cluster", worker_options),
            listener=None,
            scheduler_options=scheduler_options,
            log_level=logging.ERROR,
            asynchronous=asynchronous,
            loop=loop,
        )

    def scale(
        self,
        n: int | None = None,
        jobs: int | None = None,
        cores: int | None = None,
        memory: str | None = None,
    ) -> Any:
        """Keep so many workers, jobs, cores or bytes of memory, rounded up to whole jobs.

        This ends `adapt`. It acts at once, whether or not the result is awaited.
        """
        workers = self._amounts.at_least(n=n, jobs=jobs, cores=cores, memory=memory)
        if workers is None:
            raise ConfigError("scale needs a number of workers, or `jobs`, `cores` or `memory`.")
        if workers or self.status not in (Status.closing, Status.closed):
            with self._new_goal() as goal:
                # One of dask's own Adaptive classes works by calling this method, on the loop.
                if isinstance(self._adapter, Adaptive) or not self.asynchronous:
                    self._stop_adapting()
                self._first_size, goal.jobs = workers, self._amounts.jobs_for(workers)
        return NoOpAwaitable() if self.asynchronous else None

    def adapt(  # type: ignore[override]
        self,
        minimum: int | None = None,
        maximum: float | None = None,
        *,
        target_duration: float | str | timedelta | None = None,
        interval: float | str | timedelta | None = None,
        wait_count: int | None = None,
        **bounds: Any,
    ) -> Adaptive | DaskAdaptive:
        """Follow the work, between two numbers of workers. What is not given stays as it was.

        Args:
            minimum: The fewest workers; at first 0.
            maximum: The most workers; at first 32, or as many as fit on ``local``.
            target_duration: Ask for enough workers to do the waiting tasks in this time.
            interval: See ``wait_count``; at first a second.
            wait_count: Keep jobs through a lull of so many intervals, not of ``idle_timeout``.
            bounds: ``minimum_jobs``, ``minimum_cores``, ``minimum_memory``, and the same for
                ``maximum``. Or ``Adaptive``, a subclass of dask's, and its arguments.
        """
        timing = {"target_duration": target_duration, "interval": interval}
        foreign = {}
        if "Adaptive" in bounds:
            foreign = {name: bounds.pop(name) for name in list(bounds) if name not in BOUNDS}
        fewest, most = self._amounts.between(minimum, maximum, bounds)
        settings = dict(self._adapt_settings)
        settings |= {k: parse_timeout(v, k) for k, v in timing.items() if v is not None}
        if wait_count is not None:
            settings["wait_count"] = parse_count(wait_count, "wait_count")
        if most is None:
            most = max(fewest or 0, settings.get("maximum", self._usual_maximum()))
        if fewest is None:
            fewest = int(min(most, settings.get("minimum", 0)))
        settings |= {"minimum": fewest, "maximum": most}
        if foreign:
            return self._adapt_with(settings, foreign)
        patience = self._options.idle_timeout
        if "wait_count" in settings:
            patience = settings["wait_count"] * settings.get("interval", 1.0)
        adaptive = Adaptive(self._amounts, fewest, most, settings.get("target_duration"), patience)
        with self._new_goal() as goal:
            self._stop_adapting()
            self._adapter = goal.adaptive = adaptive
            self._first_size = fewest
            self._adapt_settings = settings
            fewest_jobs, most_jobs = adaptive._bounds()
            goal.jobs = int(min(most_jobs, max(fewest_jobs, goal.jobs)))
        return adaptive

    def scale_down(self, workers: Iterable[str]) -> Any:
        """Let go of the jobs that these workers, given by name or address, belong to."""
        names = [
            self._name_of(each) for each in ([workers] if isinstance(workers, str) else workers)
        ]
        # One of dask's own Adaptive classes may name workers that are not from our jobs.
        if not isinstance(self._adapter, DaskAdaptive):
            known = {job.id for job in self.jobs()}
            for name in names:
                if job_of(name, known) not in known and not name.startswith(_UNSUBMITTED):
                    raise ConfigError(
                        f"The cluster has no worker or job {name!r}. `cluster.workers` names them."
                    )
        with self._new_goal() as goal:
            active = self._active_jobs().keys() - goal.unwanted
            jobs = {job_of(name, active) for name in names} & active
            goal.jobs = max(0, goal.jobs - len(jobs))
            goal.unwanted |= jobs
        return NoOpAwaitable() if self.asynchronous else None

    def _name_of(self, worker: str) -> str:
        state = self.scheduler.workers.get(worker) if hasattr(self, "scheduler") else None
        return str(state.name if state else worker)

    @property
    def workers(self) -> dict[str, str | None]:
        """The job of each worker that is wanted, by name; ``None`` until it is submitted."""
        if self.status == Status.closed:
            return {}
        goal = self._goal
        jobs = [pair for pair in self._active_jobs().items() if pair[0] not in goal.unwanted]
        workers: dict[str, str | None] = dict(self._names(dict(jobs[: goal.jobs])))
        missing = self._amounts.workers_in(goal.jobs) - len(workers) if goal.jobs > len(jobs) else 0
        return workers | {f"{_UNSUBMITTED}{index}": None for index in range(missing)}

    @property
    def requested(self) -> set[str]:
        """The names of the workers whose jobs are queued or running."""
        return set(self._names(self._active_jobs()))

    def _names(self, jobs: Mapping[str, int]) -> dict[str, str]:
        if not jobs:
            return {}
        spec = self._fleet.blueprint.spec(self._fleet.shape)
        specs = {size: dataclasses.replace(spec, workers=size) for size in set(jobs.values())}
        return {name: job for job, size in jobs.items() for name in specs[size].worker_names(job)}

    def _active_jobs(self) -> dict[str, int]:
        """The jobs that count toward the cluster's size, and their own; those that run first."""
        if not self._has_fleet:
            return {}
        with self._fleet.reading() as ledger:
            entries = sorted(ledger.active(self._fleet.shape), key=lambda e: e.phase != "connected")
        return {entry.id: entry.workers for entry in entries}

    def _usual_maximum(self) -> int:
        if not self._has_fleet:
            return FIRST_GUESS
        capacity = self._fleet.backend.capacity()
        fitting = capacity and max(1, capacity[0] // self._amounts.cores)
        return self._fleet.blueprint.room or fitting or FIRST_GUESS

    def _adapt_with(self, settings: dict[str, Any], arguments: dict[str, Any]) -> DaskAdaptive:
        with self._new_goal():
            self._stop_adapting()
        adaptive: DaskAdaptive = super().adapt(**settings, **arguments)
        self._adapt_settings = settings
        return adaptive

    def _stop_adapting(self) -> None:
        if self._adapter is not None:
            self._adapter.stop()
        self._adapter = self._goal.adaptive = None

    @contextlib.contextmanager
    def _new_goal(self) -> Iterator[Goal]:
        """The goal, to change. Jobs that were given up on are tried again."""
        if self.status in (Status.closing, Status.closed):
            raise RuntimeError("The cluster is closed. Make a new one.")
        goal = self._goal
        if not self._has_fleet:
            yield goal
            return
        shape = self._fleet.shape
        with self._fleet.changing() as ledger:
            yield goal
            if ledger.demands[shape].error:
                ledger.forgive(shape)
            for entry in ledger.active(shape):
                if entry.id in goal.unwanted and entry.phase == "queued":
                    ledger.release(entry.id, "no longer needed", time.monotonic())
            ledger.want(shape, goal.jobs, goal.jobs)
        if self._scaler is not None and self.loop is not None:
            self.loop.add_callback(self._scaler.wake)

    def _adopt(self, fleet: Fleet) -> None:
        super()._adopt(fleet)
        self._amounts.blueprint = fleet.blueprint
        size = fleet.blueprint.room if self._first_size is None else self._first_size
        jobs = self._goal.jobs = self._amounts.jobs_for(size or 0)
        # The jobs queue while the scheduler starts.
        with fleet.changing() as ledger:
            ledger.want(fleet.shape, jobs, jobs)

    def _ready_workers(self) -> int:
        registered = min(len(self.scheduler.running), len(self.scheduler_info["workers"]))
        connected = super()._ready_workers()
        # Workers that the user started count too.
        with self._fleet.reading() as ledger:
            jobs = ledger.jobs
            others = sum(job_of(each.name, jobs) not in jobs for each in self.scheduler.running)
        return min(registered, connected + others)

    def _start_scaling(self) -> None:
        self._scaler = Scaler(self._goal, self._fleet, self._hub, self.scheduler)

    def _stop_scaling(self) -> None:
        super()._stop_scaling()
        if self._scaler is not None:
            self._scaler.stop()
