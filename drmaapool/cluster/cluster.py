"""`Cluster`: a dask cluster object whose workers are batch jobs."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from distributed import Adaptive as DaskAdaptive
from distributed.core import Status as DaskStatus
from distributed.utils import NoOpAwaitable

from drmaapool.cluster.amounts import BOUNDS, Amounts, job_of
from drmaapool.cluster.base import BaseCluster
from drmaapool.cluster.dask_options import check_worker_options, split_scheduler_options
from drmaapool.cluster.scaling import Scaler
from drmaapool.cluster.size import MOST_FOR_UNTIMED_TASKS, Adaptive, TargetSize
from drmaapool.cluster.status import status_of_jobs, status_of_options
from drmaapool.config.options import Options, load_options
from drmaapool.errors import ConfigError
from drmaapool.jobs.manager import JobManager
from drmaapool.limits import check_kept
from drmaapool.sources.ship import read_shipment
from drmaapool.status import Status
from drmaapool.units import parse_count, parse_count_or_zero, parse_timeout

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from drmaapool.config.options import ClusterOptions

_UNSUBMITTED = "unsubmitted-"


def _over_ssh(
    n_workers: int = 0,
    *others: object,
    asynchronous: bool = False,
    loop: Any = None,
    scheduler_options: Mapping[str, Any] | None = None,
    worker_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> object | None:
    """The cluster that these arguments ask for, if it is on a login node."""
    for_scheduler, given = split_scheduler_options(scheduler_options, options)
    if others or asynchronous or loop or not (loaded := load_options(given, for_pool=False)).ssh:
        return None
    from drmaapool.cluster.over_ssh import ClusterOverSsh

    size = check_kept(parse_count_or_zero(n_workers, "n_workers"))
    for_workers = check_worker_options(worker_options)
    return ClusterOverSsh(size, loaded, for_scheduler, for_workers, _shipped(loaded))


def _shipped(options: Options) -> tuple[bytes, ...]:
    return shipment.frames if (shipment := read_shipment(options.ship)) else ()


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
        loaded = load_options(given, for_pool=False)
        if loaded.ssh:
            raise ConfigError(
                "With `ssh`, a Cluster takes neither `asynchronous` nor `loop`, and has no "
                "subclasses. Make a plain one; `drmaapool.connect` can still give an asynchronous "
                "Client for it."
            )
        self._set_up(
            loaded,
            n_workers,
            scheduler_options,
            worker_options,
            _shipped(loaded),
            asynchronous,
            loop,
        )

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        # A subclass may take other arguments, and reaches the check in `__init__`.
        return (cls is Cluster and _over_ssh(*arguments, **keywords)) or super().__new__(cls)

    __new__.__wrapped__ = __init__  # type: ignore[attr-defined]  # For `help` and `signature`.

    def _set_up(
        self,
        options: Options,
        n_workers: int,
        scheduler_options: Mapping[str, Any],
        worker_options: Mapping[str, Any],
        shipped: tuple[bytes, ...],
        asynchronous: bool = False,
        loop: Any = None,
    ) -> None:
        self._options = options
        self._amounts = Amounts(self._options, worker_options.get("nthreads"))
        self._first_size = check_kept(parse_count_or_zero(n_workers, "n_workers")) or None
        self._size = TargetSize(self._amounts, self._amounts.jobs_for(self._first_size or 0))
        self._adapt_settings: dict[str, Any] = {}
        super().__init__(
            lambda: JobManager(self._options, "cluster", worker_options, shipped),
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
        if workers or self.status not in (DaskStatus.closing, DaskStatus.closed):
            with self._new_size() as size:
                # One of dask's own Adaptive classes works by calling this method, on the loop.
                if isinstance(self._adapter, Adaptive) or not self.asynchronous:
                    self._stop_adapting()
                self._first_size, size.jobs = workers, self._amounts.jobs_for(workers)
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
        for_dask = {}
        if "Adaptive" in bounds:
            for_dask = {name: bounds.pop(name) for name in list(bounds) if name not in BOUNDS}
        fewest, most = self._amounts.between({"minimum": minimum, "maximum": maximum, **bounds})
        settings = dict(self._adapt_settings)
        settings |= {k: parse_timeout(v, k) for k, v in timing.items() if v is not None}
        if wait_count is not None:
            settings["wait_count"] = parse_count(wait_count, "wait_count")
        if most is None:
            most = max(fewest or 0, settings.get("maximum", self._default_maximum()))
        if fewest is None:
            fewest = int(min(most, settings.get("minimum", 0)))
        settings |= {"minimum": fewest, "maximum": most}
        if for_dask:
            return self._adapt_with_dask(settings, for_dask)
        adaptive = Adaptive(fewest, most)
        with self._new_size() as size:
            self._stop_adapting()
            self._adapter = size.adaptive = adaptive
            self._first_size, self._adapt_settings = fewest, settings
            size.target_duration = settings.get("target_duration")
            size.idle_timeout = self._options.idle_timeout
            if "wait_count" in settings:
                size.idle_timeout = settings["wait_count"] * settings.get("interval", 1.0)
            fewest_jobs, most_jobs = size.bounds()
            size.jobs = min(most_jobs, max(fewest_jobs, size.jobs))
        return adaptive

    def scale_down(self, workers: Iterable[str]) -> Any:
        """Let go of the jobs that these workers, given by name or address, belong to."""
        names = self._worker_names(workers)
        # One of dask's own Adaptive classes may name workers that are not from our jobs.
        if not isinstance(self._adapter, DaskAdaptive):
            known = {job.id for job in self.jobs()}
            for name in names:
                if job_of(name, known) not in known and not name.startswith(_UNSUBMITTED):
                    raise ConfigError(
                        f"The cluster has no worker or job {name!r}. `cluster.workers` names them."
                    )
        with self._new_size() as size:
            active = self._active_jobs().keys() - size.unwanted
            jobs = {job_of(name, active) for name in names} & active
            size.jobs = max(0, size.jobs - len(jobs))
            size.unwanted |= jobs
        return NoOpAwaitable() if self.asynchronous else None

    def status_report(self) -> Status:
        """The workers and jobs as they are now, and why anything waits. dask owns ``status``.

        It asks the batch system nothing, and works from any thread and after the cluster closed.
        """
        if not self._has_manager:
            backend = getattr(self._options.backend, "name", self._options.backend)
            status = status_of_options(self._options, str(backend or ""))
            closed = self.status == DaskStatus.closed
            return dataclasses.replace(status, state="closed" if closed else "new")
        status, adaptive = status_of_jobs(self._manager), self._adapter
        if adaptive is not None and adaptive.periodic_callback:
            fewest, most = adaptive.minimum, adaptive.maximum
        else:
            fewest = most = self._amounts.workers_in(self._manager.overview().want)
        if status.state == "open" and self.status == DaskStatus.closing:
            status = dataclasses.replace(status, state="closing")
        if status.state == "open" and self._scaler and (reason := self._scaler.waits.reason):
            status = dataclasses.replace(status, waiting=(reason, *status.waiting))
        return dataclasses.replace(status, min_workers=fewest, max_workers=most)

    @property
    def workers(self) -> dict[str, str | None]:
        """The job of each worker that is wanted, by name; ``None`` until it is submitted."""
        if self.status == DaskStatus.closed:
            return {}
        size = self._size
        jobs = [pair for pair in self._active_jobs().items() if pair[0] not in size.unwanted]
        workers: dict[str, str | None] = dict(self._names(dict(jobs[: size.jobs])))
        missing = self._amounts.workers_in(size.jobs) - len(workers) if size.jobs > len(jobs) else 0
        return workers | {f"{_UNSUBMITTED}{index}": None for index in range(missing)}

    @property
    def requested(self) -> set[str]:
        """The names of the workers whose jobs are queued or running."""
        return set(self._names(self._active_jobs()))

    def _names(self, jobs: Mapping[str, int]) -> dict[str, str]:
        if not jobs:
            return {}
        spec = self._manager.template.spec(self._manager.shape)
        specs = {size: dataclasses.replace(spec, workers=size) for size in set(jobs.values())}
        return {name: job for job, size in jobs.items() for name in specs[size].worker_names(job)}

    def _active_jobs(self) -> dict[str, int]:
        """The workers of each job that counts toward the size; connected jobs first."""
        return self._manager.active_jobs() if self._has_manager else {}

    def _default_maximum(self) -> int:
        if not self._has_manager:
            return MOST_FOR_UNTIMED_TASKS
        capacity = self._manager.backend.capacity()
        fitting = capacity and max(1, capacity[0] // self._amounts.cores)
        return self._manager.template.room or fitting or MOST_FOR_UNTIMED_TASKS

    def _adapt_with_dask(self, settings: dict[str, Any], arguments: dict[str, Any]) -> DaskAdaptive:
        with self._new_size():
            self._stop_adapting()
        adaptive: DaskAdaptive = super().adapt(**settings, **arguments)
        self._adapt_settings = settings
        return adaptive

    def _stop_adapting(self) -> None:
        if self._adapter is not None:
            self._adapter.stop()
        self._adapter = self._size.adaptive = None

    @contextlib.contextmanager
    def _new_size(self) -> Iterator[TargetSize]:
        """Yield the size to be changed, then apply it. This clears an earlier error of the jobs."""
        self._require_open()
        size = self._size
        if not self._has_manager:
            yield size
            return
        manager = self._manager
        with size.lock:
            yield size
            manager.start_over(manager.shape)
            for job in manager.jobs() if size.unwanted else ():
                if job.id in size.unwanted and (job.state == "pending" or job.reason == "starting"):
                    manager.release(job.id, "no longer needed")
            size.apply(manager, self._amounts.workers_in(size.jobs), {})
        if self._scaler is not None and self.loop is not None:
            self.loop.add_callback(self._scaler.wake)

    def _set_manager(self, manager: JobManager) -> None:
        super()._set_manager(manager)
        self._amounts.template = manager.template
        workers = manager.template.room if self._first_size is None else self._first_size
        self._size.jobs = self._amounts.jobs_for(workers or 0)
        self._size.apply(manager, workers or 0, {})  # The jobs queue while the scheduler starts.

    def _ready_workers(self) -> int:
        registered = min(len(self.scheduler.running), len(self.scheduler_info["workers"]))
        connected = super()._ready_workers()
        # Workers that the user started count too.
        names = [str(each.name) for each in list(self.scheduler.running)]
        others = sum(self._manager.job_of_worker(name) is None for name in names)
        return min(registered, connected + others)

    async def _start_up(self) -> None:
        await super()._start_up()
        self._scaler = Scaler(self._size, self._manager, self._connections)
        self._on_close = self._stop_scaling

    def _stop_scaling(self) -> None:
        for running in filter(None, (self._adapter, self._scaler)):
            running.stop()
