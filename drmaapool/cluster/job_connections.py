"""The connections of our own jobs: what the relay hears, as news for the job manager."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

from distributed import Scheduler, SchedulerPlugin

from drmaapool.cluster.relay import Relay
from drmaapool.jobs.events import JobEvent, JobLost
from drmaapool.jobs.manager import JobManager
from drmaapool.protocol.calling import silence_limit
from drmaapool.protocol.messages import Frame, Leaving, Ready

Listener = Callable[[str, Any, list[Frame], Callable[[], None] | None], None]
"""Takes a job's id and message, the frames, and what to call once those are dealt with."""


class JobConnections(SchedulerPlugin):
    """Owns the relay of a pool or cluster that submits jobs. It runs on the scheduler's loop.

    A pool's job has one dask worker, named after it, which stands and falls with its channel.
    Whichever of the two connections breaks, the job makes both anew.

    Args:
        listener: The pool that gives the jobs work; ``None`` for a plain cluster.
    """

    name = "drmaapool-jobs"
    scheduler: Scheduler

    def __init__(self, manager: JobManager, listener: Listener | None) -> None:
        self.relay = Relay(self, silence_limit())
        self._manager = manager
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self._job_at: dict[str, str] = {}
        self._tasks: set[asyncio.Future[None]] = set()
        manager.listeners.append(self._hear)

    def dismiss(self, job_id: str) -> None:
        """Tell a job that has been released to end."""
        self.relay.dismiss(job_id)
        self._remove_soon(job_id)

    async def dismiss_all(self) -> None:
        self._manager.release_all()
        await self.relay.close()

    # What the relay calls.

    async def admit(self, job_id: str, **facts: Any) -> bool:
        began, age = time.monotonic(), facts["age"]
        while facts["folder"] == self._manager.folder.path:
            waited = time.monotonic() - began
            wanted = self._manager.job_called(
                job_id, facts["host"], age + waited, facts["memory"], facts["workers"]
            )
            if wanted is not None:
                return wanted
            await asyncio.sleep(0.05)
        return False

    async def connection_broke(self, job_id: str) -> None:
        self._manager.job_disconnected(job_id)
        await self._remove_dask_worker(job_id)

    def job_fell_silent(self, job_id: str, seconds: float) -> None:
        self._manager.job_lost(job_id, "silence", f"was silent for {seconds:.0f} s")

    def receive(self, job_id: str, message: Any, frames: list[Frame], release: Any) -> None:
        if type(message) is Ready:
            if not self._manager.job_ready(job_id):
                self.dismiss(job_id)
        elif type(message) is Leaving:
            self._manager.job_lost(job_id, "signal", f"was told to end ({message.signal})")
        elif self._listener:
            self._listener(job_id, message, frames, release)

    # What the scheduler calls.

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        if self._listener:
            self._job_at[worker] = str(scheduler.workers[worker].name)

    def remove_worker(self, scheduler: Scheduler, worker: str, **details: Any) -> None:
        if (job_id := self._job_at.pop(worker, None)) and self.relay.hang_up(job_id):
            self._manager.job_disconnected(job_id)

    def _hear(self, job_id: str, event: JobEvent) -> None:
        if isinstance(event, JobLost):
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._forget, job_id)

    def _forget(self, job_id: str) -> None:
        self.relay.drop(job_id)
        self._remove_soon(job_id)

    def _remove_soon(self, job_id: str) -> None:
        task = asyncio.ensure_future(self._remove_dask_worker(job_id))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _remove_dask_worker(self, job_id: str) -> None:
        """Keep dask from placing shifts on a job that cannot run them."""
        address = self.scheduler.aliases.get(job_id)
        if address and self._job_at.pop(address, None):
            stimulus = f"drmaapool-remove-{time.time()}"
            await self.scheduler.remove_worker(
                address, stimulus_id=stimulus, expected=True, close=False
            )
