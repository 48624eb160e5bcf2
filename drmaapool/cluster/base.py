"""What a plain cluster and a pool's cluster share: a scheduler, its jobs, a start and an end."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import copy
import time
from collections.abc import Generator, Mapping
from typing import Any

from dask.utils import parse_timedelta
from distributed import Client, Scheduler, Security
from distributed.core import Status, rpc
from distributed.deploy import Cluster as DaskCluster
from distributed.utils import Log, Logs

from drmaapool.cluster.fleet import Fleet
from drmaapool.cluster.hub import Hub, Listener
from drmaapool.cluster.job import Job
from drmaapool.cluster.scheduler import hush, start_scheduler


class BaseCluster(DaskCluster):
    """A dask cluster object over a fleet of jobs."""

    scheduler: Scheduler
    security: Security
    _hub: Hub

    def __init__(
        self,
        fleet: Fleet,
        *,
        listener: Listener | None,
        scheduler_options: Mapping[str, Any],
        log_level: int,
        asynchronous: bool = False,
        loop: Any = None,
    ) -> None:
        self._fleet = fleet
        self._listener = listener
        self._scheduler_options = scheduler_options
        self._log_level = log_level
        self._starting: asyncio.Future[None] | None = None
        self._closing: asyncio.Future[None] | None = None
        super().__init__(asynchronous=asynchronous, loop=loop, quiet=True, name=fleet.name)
        hush.add(log_level)
        if not asynchronous:
            self._loop_runner.start()
            atexit.register(self.close)
            try:
                self.sync(self._ensure_started)
            except BaseException:
                self.close()
                raise

    def jobs(self) -> list[Job]:
        """Every job so far, in the order submitted, with its state and the reason for it."""
        return self._fleet.jobs()

    def job_script(self) -> str:
        """The script that each job runs, headed by how it is submitted."""
        fleet = self._fleet
        first, rest = fleet.blueprint.script(fleet.shape).split("\n", 1)
        plan = fleet.plan()
        how = plan.text.replace("\n", "\n# ")
        return f"{first}\n# Submitted through {plan.route}: {how}\n{rest}"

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
        deadline = time.monotonic() + (parse_timedelta(timeout) if timeout else float("inf"))
        while (ready := self._ready_workers()) < n_workers:
            with self._fleet.reading() as ledger:
                error = ledger.demands[self._fleet.shape].error
            if error is not None:
                raise copy.copy(error)
            if self.status != Status.running:
                raise RuntimeError("The cluster closed while waiting for workers.")
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"Only {ready} of {n_workers} workers had connected after {timeout} s; "
                    f"{self._fleet.summary()}."
                )
            await asyncio.sleep(0.02)

    def _ready_workers(self) -> int:
        with self._fleet.reading() as ledger:
            return sum(e.workers for e in ledger.open.values() if e.phase == "connected")

    async def _get_logs(
        self, cluster: bool = True, scheduler: bool = True, workers: Any = True
    ) -> Logs:
        logs = Logs()
        if cluster:
            logs["Cluster"] = Log(await asyncio.to_thread(self._fleet.journal.read, "driver"))
        if scheduler:
            logs["Scheduler"] = Log("\n".join(line for _, line in self.scheduler.get_logs()[::-1]))
        for job in self.jobs() if workers else ():
            if job.started is not None or job.host is not None:
                logs[job.id] = Log(await asyncio.to_thread(self._fleet.journal.read, job.id))
        return logs

    def get_client(self) -> Client:
        """A dask client for this cluster, with its keys."""
        client: Client = super().get_client()
        return client

    def close(self, timeout: float | None = None) -> Any:
        """End every job and stop the scheduler."""
        if self._fleet.inherited:
            self.status = Status.closed
            return None
        if self.asynchronous:
            return super().close(timeout)
        try:
            super().close(timeout)
        finally:
            self._fleet.close()
        self._loop_runner.stop()
        atexit.unregister(self.close)
        return None

    def __await__(self) -> Generator[Any, None, Any]:
        yield from self._ensure_started().__await__()
        return self

    async def _ensure_started(self) -> None:
        if self._starting is None:
            self._starting = asyncio.ensure_future(self._start())
        try:
            await asyncio.shield(self._starting)
        except Exception:
            await self._close()
            raise

    async def _start(self) -> None:
        self.status = Status.starting
        self._hub = Hub(self._fleet, self._listener)
        self.scheduler, self.security = await start_scheduler(
            self._fleet, self._hub, self._scheduler_options
        )
        arguments = self.security.get_connection_args("client")
        self.scheduler_comm = rpc(self.scheduler.address, connection_args=arguments)
        await super()._start()

    async def _close(self) -> None:
        if self._closing is None:
            self._closing = asyncio.ensure_future(self._shut_down())
        await asyncio.shield(self._closing)

    async def _shut_down(self) -> None:
        if self._starting is not None:
            with contextlib.suppress(Exception):
                await self._starting
        self.status = Status.closing
        try:
            if self._adaptive is not None:
                self._adaptive.stop()
            if hasattr(self, "scheduler"):
                await self._hub.close()
                await self.scheduler.close()
            await super()._close()
        finally:
            self.status = Status.closed
            hush.remove(self._log_level)
        if self.asynchronous:
            await asyncio.to_thread(self._fleet.close)
