"""Telling the user why a computation waits, and ending the wait when it is hopeless."""

from __future__ import annotations

import asyncio
import copy
import pickle
import sys
import time
from collections.abc import Callable
from typing import Any

import distributed
from distributed.scheduler import TaskState

from drmaapool.errors import Error
from drmaapool.jobs.logs import Log
from drmaapool.jobs.manager import JobManager
from drmaapool.system.polling import wait_until_async

QUIET_SECONDS = 15.0
"""How long a wait may last before it is explained."""

MORE_WORKERS = "drmaapool-more-workers"
"""A resource that no worker has. A pool's tasks need it only to make an adaptive cluster grow."""

if sys.version_info >= (3, 11):
    WaitTimeout = TimeoutError
else:

    class WaitTimeout(asyncio.TimeoutError, TimeoutError):
        """Both dask's TimeoutError and Python's, which later Pythons made the same."""


class Scheduler(distributed.Scheduler):
    """A `Cluster`'s scheduler. It counts the `scatter` calls under way, which dask does not.

    Attributes:
        manager: The cluster's job manager, once the cluster has started.
    """

    manager: JobManager | None = None
    scatters = 0

    async def scatter(self, *args: Any, **message: Any) -> Any:
        """As dask's, but if no worker comes, the error says why."""
        self.scatters += 1
        try:
            if self.manager and isinstance(timeout := message.get("timeout"), int | float):
                await self._wait_for_first_worker(self.manager, timeout)
            return await super().scatter(*args, **message)
        finally:
            self.scatters -= 1

    async def _wait_for_first_worker(self, manager: JobManager, timeout: float) -> None:
        await wait_until_async(lambda: self.workers or manager.overview().error, timeout, 0.05)
        if self.workers:
            return
        overview = manager.overview()
        if overview.error:
            raise copy.copy(overview.error)
        why = manager.summary() if overview.want else "none is asked for"
        raise WaitTimeout(
            f"`scatter` found no worker in {timeout:g} s; {why}. "
            "Call the cluster's `scale` and `wait_for_workers` first."
        )


class WaitLog:
    """Logs the reason for one wait after `QUIET_SECONDS`, and again when the reason changes."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._due = time.monotonic() + QUIET_SECONDS
        self._logged = ""

    def update(self, get_reason: Callable[[], str]) -> None:
        if time.monotonic() > self._due:
            self._due = time.monotonic() + QUIET_SECONDS
            if (reason := get_reason()) not in ("", self._logged):
                self._logged = reason
                self._log.warning(reason)


class WaitReporter:
    """Watches for tasks that no worker can take. It runs on the scheduler's loop.

    Attributes:
        reason: Why tasks waited at the last check; empty if none did.
    """

    def __init__(self, manager: JobManager, scheduler: Scheduler) -> None:
        self.reason = ""
        self._manager = manager
        self._scheduler = scheduler
        self._log = WaitLog(manager.logs)
        self._failed: set[TaskState] = set()
        self._failed_at = 0.0

    def check(self, now: float) -> None:
        """Log why tasks wait if they have for long, and fail them if no worker can come."""
        scheduler = self._scheduler
        if not (scheduler.unrunnable or (scheduler.queued and not scheduler.workers)):
            self.reason, self._log, self._failed = "", WaitLog(self._manager.logs), set()
            return
        overview = self._manager.overview()
        self.reason = self._why(overview.want)
        if overview.error and not scheduler.workers:
            self._fail(overview.error, now)
        else:
            self._log.update(lambda: self.reason)

    def _why(self, jobs_wanted: int) -> str:
        scheduler = self._scheduler
        if scheduler.running:
            task = next(iter(scheduler.unrunnable))
            needs = task.resource_restrictions or task.worker_restrictions or task.host_restrictions
            if not needs or MORE_WORKERS in needs:
                return ""
            return f"Tasks wait for a worker with {needs}, and there is none."
        if jobs_wanted or scheduler.workers:
            return f"Tasks wait for workers; {self._manager.summary()}."
        return "Tasks wait, and no workers are asked for. Call the cluster's `scale` or `adapt`."

    def _fail(self, error: Error, now: float) -> None:
        """Raise the error in every client that waits.

        The scheduler keeps the tasks, so futures that are still held finish if workers do come.
        """
        scheduler = self._scheduler
        if now - self._failed_at > 5:
            # A client may have dropped a future and asked for the same task again.
            self._failed, self._failed_at = set(), now
        wanted = {task for client in scheduler.clients.values() for task in client.wants_what}
        message = {"op": "task-erred", "exception": pickle.dumps(error), "traceback": None}
        for task in wanted - self._failed:
            if task.state in ("waiting", "queued", "no-worker"):
                scheduler.report({**message, "key": task.key}, ts=task)
        self._failed = wanted
