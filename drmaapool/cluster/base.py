"""What a plain cluster and a pool's cluster share: a scheduler, its jobs, a start and an end."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import copy
import os
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any

from dask.utils import parse_timedelta
from distributed import Client, Scheduler, SchedulerPlugin, Security
from distributed.core import Status, rpc
from distributed.deploy import Cluster as DaskCluster
from distributed.utils import Log, Logs

from drmaapool.cluster import connection
from drmaapool.cluster.amounts import job_of
from drmaapool.cluster.dashboard import Dashboard
from drmaapool.cluster.job_connections import JobConnections, Listener
from drmaapool.cluster.scheduler import dask_log_filter, restore_dask_defaults, start_scheduler
from drmaapool.cluster.waiting import WaitLog, WaitTimeout
from drmaapool.display import HasPanel, StatusSource
from drmaapool.jobs.job import Job
from drmaapool.jobs.logs import read_log
from drmaapool.jobs.manager import JobManager
from drmaapool.jobs.spec import Contact
from drmaapool.system.internals import (
    DaskClusterInternals,
    forget_handlers,
    keep_worker_subscription,
)
from drmaapool.system.polling import wait_until_async


class _OnClose(SchedulerPlugin):
    """Calls back when the scheduler closes, as at a client's request or its idle timeout."""

    name = "drmaapool"

    def __init__(self, callback: Callable[[], object]) -> None:
        self._callback = callback

    async def before_close(self) -> None:
        self._callback()


def client_of(cluster: DaskCluster) -> Client:
    """The current client if it is this cluster's, and else a new one."""
    with contextlib.suppress(ValueError):
        current: Client = Client.current()
        if current.cluster is cluster and current.status not in ("closing", "closed"):
            return current
    return Client(cluster, asynchronous=cluster.asynchronous)


class BaseCluster(HasPanel, DaskClusterInternals, DaskCluster):
    """A dask cluster object over a job manager."""

    scheduler: Scheduler
    security: Security
    _manager: JobManager
    _connections: JobConnections
    _on_close: Callable[[], object] | None = None
    _contact: Contact
    _dashboard: Dashboard | None = None

    def __init__(
        self,
        open_manager: Callable[[], JobManager],
        *,
        listener: Listener | None,
        scheduler_options: Mapping[str, Any],
        log_level: int,
        asynchronous: bool = False,
        loop: Any = None,
    ) -> None:
        self._open = open_manager
        self._connection_files: set[str] = set()
        self._listener = listener
        self._scheduler_options = scheduler_options
        self._log_level = log_level
        self._owns_loop = loop is None and not asynchronous
        self._starting: asyncio.Future[None] | None = None
        self._closing: asyncio.Future[None] | None = None
        restore_dask_defaults()
        if not asynchronous:
            self._set_manager(open_manager())
        name = self._manager.name if self._has_manager else None
        super().__init__(asynchronous=asynchronous, loop=loop, quiet=True, name=name)
        dask_log_filter.add(log_level)
        if not asynchronous:
            self._start_loop()
            atexit.register(self.close)
            try:
                self.sync(self._ensure_started, asynchronous=False)
            except BaseException:
                self.close()
                raise

    def _set_manager(self, manager: JobManager) -> None:
        self._manager = manager

    @property
    def _has_manager(self) -> bool:
        """An asynchronous cluster has none until it is awaited."""
        return hasattr(self, "_manager")

    @property
    def dashboard_link(self) -> str:
        """Where dask's dashboard is, on this host's loopback. It loads at the first visit."""
        return self._dashboard.link() if self._dashboard else ""

    def write_connection_file(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `drmaapool.connect`, which only you can read. `close` removes it."""
        self._require_running()
        path = os.path.abspath(os.path.expanduser(path))
        connection.write_file(path, self._contact)
        self._connection_files.add(path)
        if self._dashboard:
            self._dashboard.link()  # The other process's client will show it.

    def _require_open(self) -> None:
        if self.status in (Status.closing, Status.closed):
            raise RuntimeError("The cluster is closed. Make a new one.")

    def _require_running(self) -> None:
        self._require_open()
        if self.status != Status.running:
            raise RuntimeError("The cluster has not started. Await it first.")

    def jobs(self) -> list[Job]:
        """Every job so far, in the order submitted, with its state and the reason for it."""
        return self._manager.jobs() if self._has_manager else []

    def job_script(self) -> str:
        """The script that each job runs, headed by how it is submitted."""
        self._require_running()
        return self._manager.job_script()

    def wait_for_workers(self, n_workers: int, timeout: float | None = None) -> Any:
        """Wait until so many workers have connected.

        Raises:
            SubmitError: The batch system refuses the jobs, or says that they can never run.
            WorkerStartError: The jobs keep ending before they connect.
            TimeoutError: ``timeout`` has passed. The message gives the queue's reason.
        """
        if not isinstance(n_workers, int) or n_workers < 1:
            raise ValueError(f"`n_workers` must be a positive integer. Instead got {n_workers}.")
        return self.sync(self._until_connected, n_workers, timeout)

    async def _until_connected(self, n_workers: int, timeout: Any) -> None:
        await self
        log = WaitLog(self._manager.logs)

        def connected() -> bool:
            if self._ready_workers() >= n_workers:
                return True
            if error := self._manager.overview().error:
                raise copy.copy(error)
            if self.status != Status.running:
                raise RuntimeError("The cluster closed while waiting for workers.")
            log.update(lambda: f"Waiting for {n_workers} workers; {self._why_waiting(n_workers)}")
            return False

        seconds = parse_timedelta(timeout) if timeout else float("inf")
        if not await wait_until_async(connected, seconds):
            raise WaitTimeout(
                f"Only {self._ready_workers()} of {n_workers} workers had connected after "
                f"{seconds:g} s; {self._why_waiting(n_workers)}"
            )

    def _why_waiting(self, n_workers: int) -> str:
        manager = self._manager
        text = manager.summary()
        reasons = [job.reason for job in self.jobs() if job.state == "pending" and job.reason]
        if reasons and not text.endswith(")"):
            text += f" ({reasons[0]})"
        asked = manager.overview().keep * manager.template.workers_per_job(manager.shape)
        if asked < n_workers:
            return f"{text}. Only {asked} are asked for: call `scale({n_workers})`."
        return f"{text}."

    def _ready_workers(self) -> int:
        return self._manager.overview().workers

    def get_logs(self, cluster: bool = True, scheduler: bool = True, workers: Any = True) -> Any:
        """The driver's log, the scheduler's, and that of each job that has started, by its id.

        Args:
            cluster: Whether to include the driver's log.
            scheduler: Whether to include the scheduler's.
            workers: Whether to include the jobs', or a list of the jobs or workers to include.
        """
        if self.status == Status.closed and not self.asynchronous:
            return self._read_logs(cluster, scheduler, workers, self.scheduler.get_logs())
        return self.sync(self._gather_logs, cluster, scheduler, workers)

    async def _gather_logs(self, cluster: bool, scheduler: bool, workers: Any) -> Logs:
        await self
        records = self.scheduler.get_logs()
        return await asyncio.to_thread(self._read_logs, cluster, scheduler, workers, records)

    def _read_logs(self, cluster: bool, scheduler: bool, workers: Any, records: Any) -> Logs:
        """``records`` are the scheduler's, which only its loop may read while it runs."""
        jobs = [job.id for job in self.jobs() if job.started or job.host] if workers else []
        if jobs and workers is not True:
            chosen = {job_of(name, jobs) for name in self._worker_names(workers)}
            jobs = [job for job in jobs if job in chosen]
        path = self._manager.logs.job_log
        texts = {"Cluster": read_log(path("driver"))} if cluster else {}
        if scheduler:
            texts["Scheduler"] = "\n".join(line for _, line in reversed(records))
        texts |= {job: read_log(path(job)) for job in jobs}
        return Logs({name: Log(text) for name, text in texts.items()})

    def _worker_names(self, workers: Iterable[str]) -> list[str]:
        """The names of one or more workers, which may be given by address."""
        known: Mapping[str, Any] = self.scheduler.workers if hasattr(self, "scheduler") else {}
        given = [workers] if isinstance(workers, str) else workers
        return [str(state.name if (state := known.get(each)) else each) for each in given]

    def get_client(self) -> Client:
        """A dask client for this cluster, with its keys."""
        return client_of(self)

    def _status_source(self) -> StatusSource:
        return StatusSource.of_cluster(self)

    def close(self, timeout: float | None = None) -> Any:
        """End every job and stop the scheduler."""
        if self._has_manager and self._manager.inherited:
            self.status = Status.closed
            return None
        if self.asynchronous:
            return super().close(timeout)
        try:
            super().close(timeout)
        finally:
            if self._has_manager:
                self._manager.close()
        self._stop_loop()
        atexit.unregister(self.close)
        return None

    def __await__(self) -> Generator[Any, None, Any]:
        yield from self._ensure_started().__await__()
        return self

    async def _ensure_started(self) -> None:
        if self._starting is None:
            if self._closing is not None:
                raise RuntimeError("The cluster is closed. Make a new one.")
            self._starting = asyncio.ensure_future(self._start_up())
        try:
            await asyncio.shield(self._starting)
        except Exception:
            await self._ensure_closed()
            raise

    async def _start_up(self) -> None:
        dask_log_filter.claim(self._log_level, whole_thread=self._owns_loop)
        self.status = Status.starting
        if not self._has_manager:
            self._set_manager(await asyncio.to_thread(self._open))
        self._connections = JobConnections(self._manager, self._listener)
        self.scheduler, self._contact = await start_scheduler(
            self._manager,
            self._connections,
            self._scheduler_options,
            for_pool=self._listener is not None,
        )
        self.scheduler.add_plugin(_OnClose(self._begin_closing))
        self.security = self.scheduler.security
        self._dashboard = Dashboard(self.scheduler, self._scheduler_options)
        arguments = self.security.get_connection_args("client")
        self.scheduler_comm = rpc(self.scheduler.address, connection_args=arguments)
        await self._start_dask_part()
        keep_worker_subscription(self.scheduler)

    async def _ensure_closed(self) -> None:
        await asyncio.shield(self._begin_closing())

    def _begin_closing(self) -> asyncio.Future[None]:
        if self._closing is None:
            self._closing = asyncio.ensure_future(self._shut_down())
        return self._closing

    async def _shut_down(self) -> None:
        dask_log_filter.claim(self._log_level, whole_thread=self._owns_loop)
        if self._starting is not None:
            with contextlib.suppress(Exception):
                await self._starting
        self.status = Status.closing
        try:
            if self._on_close is not None:
                self._on_close()
            if hasattr(self, "scheduler"):
                await self._connections.dismiss_all()
                await self.scheduler.close()
            await self._close_dask_part()
        finally:
            self.status = Status.closing
            try:
                await asyncio.to_thread(self._clean_up)
            except RuntimeError:
                self._clean_up()  # At the interpreter's exit no thread can be started.
            self.status = Status.closed
            dask_log_filter.remove(self._log_level)
            forget_handlers()

    def _clean_up(self) -> None:
        for path in self._connection_files:
            connection.remove_file(path, self._contact)
        if self._has_manager:
            self._manager.close()
