"""What a plain cluster and a pool's cluster share: a scheduler, its jobs, a start and an end.

dask's cluster class is extended through private names. Only this module uses them.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import copy
import importlib
import os
import time
from collections.abc import Callable, Generator, Mapping
from typing import Any

from dask.utils import parse_timedelta
from distributed import Client, Scheduler, SchedulerPlugin, Security
from distributed.core import Status, rpc
from distributed.deploy import Cluster as DaskCluster
from distributed.utils import Log, Logs

from drmaapool.cluster import connection
from drmaapool.cluster.amounts import job_of
from drmaapool.cluster.dashboard import Dashboard
from drmaapool.cluster.fleet import Fleet
from drmaapool.cluster.hub import Hub, Listener
from drmaapool.cluster.job import Job
from drmaapool.cluster.scheduler import hush, restore_dask_defaults, start_scheduler
from drmaapool.cluster.waiting import QUIET_SECONDS, WaitTimeout
from drmaapool.worker.spec import Contact


class _OnClose(SchedulerPlugin):
    """Hears of a scheduler that closes by itself: on a client's word, or its idle timeout."""

    name = "drmaapool"

    def __init__(self, callback: Callable[[], object]) -> None:
        self._callback = callback

    async def before_close(self) -> None:
        self._callback()


class BaseCluster(DaskCluster):
    """A dask cluster object over a fleet of jobs."""

    scheduler: Scheduler
    security: Security
    _fleet: Fleet
    _hub: Hub
    _contact: Contact
    _dashboard: Dashboard | None = None

    def __init__(
        self,
        open_fleet: Callable[[], Fleet],
        *,
        listener: Listener | None,
        scheduler_options: Mapping[str, Any],
        log_level: int,
        asynchronous: bool = False,
        loop: Any = None,
    ) -> None:
        self._open = open_fleet
        self._connection_files: set[str] = set()
        self._listener = listener
        self._scheduler_options = scheduler_options
        self._log_level = log_level
        self._starting: asyncio.Future[None] | None = None
        self._closing: asyncio.Future[None] | None = None
        restore_dask_defaults()
        if not asynchronous:
            self._adopt(open_fleet())
        name = self._fleet.name if self._has_fleet else None
        super().__init__(asynchronous=asynchronous, loop=loop, quiet=True, name=name)
        hush.add(log_level)
        if not asynchronous:
            self._loop_runner.start()
            atexit.register(self.close)
            try:
                self.sync(self._ensure_started, asynchronous=False)
            except BaseException:
                self.close()
                raise

    def _adopt(self, fleet: Fleet) -> None:
        self._fleet = fleet

    @property
    def _has_fleet(self) -> bool:
        """An asynchronous cluster has none until it is awaited."""
        return hasattr(self, "_fleet")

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

    def _require_running(self) -> None:
        if self.status in (Status.closing, Status.closed):
            raise RuntimeError("The cluster is closed. Make a new one.")
        if self.status != Status.running:
            raise RuntimeError("The cluster has not started. Await it first.")

    def jobs(self) -> list[Job]:
        """Every job so far, in the order submitted, with its state and the reason for it."""
        return self._fleet.jobs() if self._has_fleet else []

    def job_script(self) -> str:
        """The script that each job runs, headed by how it is submitted."""
        self._require_running()
        return self._fleet.job_script()

    def wait_for_workers(self, n_workers: int, timeout: float | None = None) -> Any:
        """Wait until so many workers have connected.

        Raises:
            SubmitError: The batch system refuses the jobs, or says that they can never run.
            WorkerStartError: The jobs keep ending before they connect.
            TimeoutError: ``timeout`` has passed. The message gives the queue's reason.
        """
        return super().wait_for_workers(n_workers, timeout)

    async def _wait_for_workers(self, n_workers: int = 0, timeout: Any = None) -> None:
        await self
        began = time.monotonic()
        seconds = parse_timedelta(timeout) if timeout else float("inf")
        quiet, said = QUIET_SECONDS, ""
        while (ready := self._ready_workers()) < n_workers:
            with self._fleet.reading() as ledger:
                demand = ledger.demands[self._fleet.shape]
            if demand.error is not None:
                raise copy.copy(demand.error)
            if self.status != Status.running:
                raise RuntimeError("The cluster closed while waiting for workers.")
            waited = time.monotonic() - began
            if waited > seconds:
                raise WaitTimeout(
                    f"Only {ready} of {n_workers} workers had connected after {seconds:g} s; "
                    f"{self._why_not(n_workers, demand.keep)}"
                )
            if waited > quiet:
                quiet, why = waited + QUIET_SECONDS, self._why_not(n_workers, demand.keep)
                if why != said:
                    self._fleet.journal.warning(f"Waiting for {n_workers} workers; {why}")
                said = why
            await asyncio.sleep(min(0.2, 0.02 + waited / 200))

    def _why_not(self, n_workers: int, jobs_asked: int) -> str:
        text = self._fleet.summary()
        reasons = [job.reason for job in self.jobs() if job.state == "pending" and job.reason]
        if reasons and not text.endswith(")"):
            text += f" ({reasons[0]})"
        asked = jobs_asked * self._fleet.blueprint.workers_per_job(self._fleet.shape)
        if asked < n_workers:
            return f"{text}. Only {asked} are asked for: call `scale({n_workers})`."
        return f"{text}."

    def _ready_workers(self) -> int:
        with self._fleet.reading() as ledger:
            return sum(e.workers for e in ledger.open.values() if e.phase == "connected")

    def get_logs(self, cluster: bool = True, scheduler: bool = True, workers: Any = True) -> Any:
        """The driver's log, the scheduler's, and that of each job that has started, by its id.

        Args:
            cluster: Whether to include the driver's log.
            scheduler: Whether to include the scheduler's.
            workers: Whether to include the jobs', or a list of the jobs or workers to include.
        """
        if self.status == Status.closed and not self.asynchronous:
            return self._read_logs(cluster, self._scheduler_log(scheduler), self._logged(workers))
        return super().get_logs(cluster, scheduler, workers)

    async def _get_logs(
        self, cluster: bool = True, scheduler: bool = True, workers: Any = True
    ) -> Logs:
        await self
        chosen = cluster, self._scheduler_log(scheduler), self._logged(workers)
        return await asyncio.to_thread(self._read_logs, *chosen)

    def _scheduler_log(self, wanted: bool) -> str | None:
        return "\n".join(line for _, line in self.scheduler.get_logs()[::-1]) if wanted else None

    def _logged(self, workers: Any) -> list[str]:
        """The jobs that have a log, of those that ``workers`` selects."""
        jobs = [job.id for job in self.jobs() if job.started or job.host] if workers else []
        if workers is True or not jobs:
            return jobs
        known = self.scheduler.workers
        asked = [workers] if isinstance(workers, str) else workers
        names = {str(known[each].name) if each in known else each for each in asked}
        names |= {job_of(name, jobs) for name in names}
        return [job for job in jobs if job in names]

    def _read_logs(self, cluster: bool, scheduler: str | None, jobs: list[str]) -> Logs:
        read = self._fleet.journal.read
        texts = {"Cluster": read("driver") if cluster else None, "Scheduler": scheduler}
        texts |= {job: read(job) for job in jobs}
        return Logs({name: Log(text) for name, text in texts.items() if text is not None})

    def get_client(self) -> Client:
        """A dask client for this cluster, with its keys."""
        with contextlib.suppress(ValueError):
            current: Client = Client.current()
            if current.cluster is self and current.status not in ("closing", "closed"):
                return current
        return Client(self, asynchronous=self.asynchronous)

    def _ipython_display_(self, **kwargs: Any) -> None:
        importlib.import_module("drmaapool.notebook").display(self)

    def _repr_html_(self, cluster_status: Any = None) -> str:
        return str(importlib.import_module("drmaapool.notebook").html(self))

    def close(self, timeout: float | None = None) -> Any:
        """End every job and stop the scheduler."""
        if self._has_fleet and self._fleet.inherited:
            self.status = Status.closed
            return None
        if self.asynchronous:
            return super().close(timeout)
        try:
            super().close(timeout)
        finally:
            if self._has_fleet:
                self._fleet.close()
        self._loop_runner.stop()
        atexit.unregister(self.close)
        return None

    def __await__(self) -> Generator[Any, None, Any]:
        yield from self._ensure_started().__await__()
        return self

    async def _ensure_started(self) -> None:
        if self._starting is None:
            if self._closing is not None:
                raise RuntimeError("The cluster is closed. Make a new one.")
            self._starting = asyncio.ensure_future(self._start())
        try:
            await asyncio.shield(self._starting)
        except Exception:
            await self._close()
            raise

    async def _start(self) -> None:
        self.status = Status.starting
        if not self._has_fleet:
            self._adopt(await asyncio.to_thread(self._open))
        self._hub = Hub(self._fleet, self._listener)
        self.scheduler, self._contact = await start_scheduler(
            self._fleet, self._hub, self._scheduler_options
        )
        self.scheduler.add_plugin(_OnClose(self._begin_closing))
        self.security = self.scheduler.security
        self._dashboard = Dashboard(self.scheduler, self._scheduler_options)
        arguments = self.security.get_connection_args("client")
        self.scheduler_comm = rpc(self.scheduler.address, connection_args=arguments)
        await super()._start()
        self._start_scaling()

    async def _close(self) -> None:
        await asyncio.shield(self._begin_closing())

    def _begin_closing(self) -> asyncio.Future[None]:
        if self._closing is None:
            self._closing = asyncio.ensure_future(self._shut_down())
        return self._closing

    @property
    def _adapter(self) -> Any:
        """What `adapt` last returned, kept where dask's widget and `close` look for it."""
        return self._adaptive

    @_adapter.setter
    def _adapter(self, adapter: Any) -> None:
        self._adaptive = adapter

    def _start_scaling(self) -> None:
        """Called on the loop, once the scheduler runs."""

    def _stop_scaling(self) -> None:
        if self._adaptive is not None:
            self._adaptive.stop()

    async def _shut_down(self) -> None:
        if self._starting is not None:
            with contextlib.suppress(Exception):
                await self._starting
        self.status = Status.closing
        try:
            self._stop_scaling()
            if hasattr(self, "scheduler"):
                await self._hub.close()
                await self.scheduler.close()
            await super()._close()
        finally:
            self.status = Status.closing
            try:
                await asyncio.to_thread(self._clear_away)
            except RuntimeError:
                self._clear_away()  # At the interpreter's exit no thread can be started.
            self.status = Status.closed
            hush.remove(self._log_level)

    def _clear_away(self) -> None:
        for path in self._connection_files:
            connection.remove_file(path, self._contact)
        if self._has_fleet:
            self._fleet.close()
