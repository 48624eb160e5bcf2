"""Telling the user why a computation waits, and ending the wait when it is hopeless."""

from __future__ import annotations

import asyncio
import copy
import functools
import pickle
import sys
import time
from typing import Any

from distributed import Scheduler
from distributed.scheduler import TaskState

from drmaapool.cluster.fleet import Fleet
from drmaapool.errors import Error

QUIET_SECONDS = 15.0
"""How long a wait may last before it is explained."""

if sys.version_info >= (3, 11):
    WaitTimeout = TimeoutError
else:

    class WaitTimeout(asyncio.TimeoutError, TimeoutError):
        """Both dask's TimeoutError and Python's, which later Pythons made the same."""


class Scatters:
    """Sees the `scatter` calls that wait for a first worker, which dask does not count as work."""

    def __init__(self, fleet: Fleet, scheduler: Scheduler) -> None:
        self.waiting = 0
        self._fleet = fleet
        self._scheduler = scheduler
        scatter = scheduler.handlers["scatter"]

        # dask reads a handler's signature to decide what to pass.
        @functools.wraps(scatter)
        async def once_there_is_a_worker(*args: Any, **message: Any) -> Any:
            self.waiting += 1
            try:
                await self._first_worker(message.get("timeout"))
                return await scatter(*args, **message)
            finally:
                self.waiting -= 1

        scheduler.handlers["scatter"] = once_there_is_a_worker

    async def _first_worker(self, timeout: object) -> None:
        began = time.monotonic()
        while isinstance(timeout, int | float) and not self._scheduler.workers:
            with self._fleet.reading() as ledger:
                demand = ledger.demands[self._fleet.shape]
            if demand.error:
                raise copy.copy(demand.error)
            if time.monotonic() - began > timeout:
                why = self._fleet.summary() if demand.want else "none is asked for"
                raise WaitTimeout(
                    f"`scatter` found no worker in {timeout:g} s; {why}. "
                    "Call the cluster's `scale` and `wait_for_workers` first."
                )
            await asyncio.sleep(0.05)


class Herald:
    """Watches for tasks that no worker can take. It runs on the scheduler's loop."""

    def __init__(self, fleet: Fleet, scheduler: Scheduler) -> None:
        self._fleet = fleet
        self._scheduler = scheduler
        self._quiet_until: float | None = None
        self._said = ""
        self._failed: set[TaskState] = set()
        self._failed_at = 0.0

    def tell(self, now: float) -> None:
        scheduler = self._scheduler
        if not (scheduler.unrunnable or (scheduler.queued and not scheduler.workers)):
            self._quiet_until, self._said, self._failed = None, "", set()
            return
        with self._fleet.reading() as ledger:
            demand = ledger.demands[self._fleet.shape]
        if demand.error and not scheduler.workers:
            self._fail(demand.error, now)
        elif self._quiet_until is None:
            self._quiet_until = now + QUIET_SECONDS
        elif now > self._quiet_until:
            self._quiet_until = now + QUIET_SECONDS
            why = self._why(demand.want)
            if why and why != self._said:
                self._said = why
                self._fleet.journal.warning(why)

    def _why(self, jobs_wanted: int) -> str:
        scheduler = self._scheduler
        if scheduler.running:
            task = next(iter(scheduler.unrunnable))
            needs = task.resource_restrictions or task.worker_restrictions or task.host_restrictions
            return f"Tasks wait for a worker with {needs}, and there is none." if needs else ""
        if jobs_wanted or scheduler.workers:
            return f"Tasks wait for workers; {self._fleet.summary()}."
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
        news = {"op": "task-erred", "exception": pickle.dumps(error), "traceback": None}
        for task in wanted - self._failed:
            if task.state in ("waiting", "queued", "no-worker"):
                scheduler.report({**news, "key": task.key}, ts=task)
        self._failed = wanted
