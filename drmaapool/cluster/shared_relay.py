"""The relay of one pool in a scheduler that is not the pool's own.

The pool's driver and dask's workers each call the scheduler, and need not reach each other. The
relay removes itself when the pool closes, or when its driver has gone.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
from typing import Any

from distributed import Scheduler, SchedulerPlugin
from distributed.comm import Comm

from drmaapool.cluster.relay import Relay
from drmaapool.jobs.events import JobJoined, JobLost, JobUnreachable
from drmaapool.protocol.calling import answer, ping_interval, silence_limit
from drmaapool.protocol.channel import Channel
from drmaapool.protocol.messages import Dismiss, DriverSilent, ForJob, Frame, Leaving, Ready
from drmaapool.system.internals import forget_handlers

# The seconds for which the driver and its dask client may both be disconnected.
_DRIVER_AWAY = 5
# The seconds between reminders that the driver is silent, for the calls that have ended since.
_REPEAT_SECONDS = 2
# The seconds for which a closed relay still refuses workers. A shift may be on its way to one, and
# dask logs a traceback for a call that has no handler.
_LATE_CALLS = 5


class SharedRelay(SchedulerPlugin):
    """Tells the driver of each dask worker as a job, whose id is the worker's address.

    Args:
        name: The plugin's, and the scheduler operation that workers call. The driver calls
            `driver_operation`.
        client_id: The driver's dask client.
    """

    def __init__(self, name: str, client_id: str) -> None:
        self.name = name
        self.driver_operation = f"{name}_driver"
        self._client_id = client_id

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        # Other people's tasks may hold a worker's GIL, so dask is left to notice a silent one.
        self._relay = Relay(self, 2 * (scheduler.worker_ttl or math.inf))
        self._driver = Channel(self._receive_from_driver)
        self._connections = 0
        self._for_driver: asyncio.Queue[tuple[ForJob, list[Frame], Any]] = asyncio.Queue()
        loops = self._forward(), self._watch_driver(), self._report_silence()
        self._tasks = [asyncio.ensure_future(loop) for loop in loops]
        self._closing: asyncio.Future[None] | None = None
        scheduler.handlers[self.name] = self._relay.serve
        scheduler.handlers[self.driver_operation] = self._serve_driver
        for address in scheduler.workers:
            self.add_worker(scheduler, address)

    async def before_close(self) -> None:
        await self._close_soon()

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        if state := scheduler.workers.get(worker):
            resources = dict(state.resources)
            memory = state.memory_limit or None
            self._report(worker, JobJoined(state.host, state.nthreads, None, memory, resources))

    def remove_worker(self, scheduler: Scheduler, worker: str, **details: Any) -> None:
        self._relay.drop(worker)
        # dask logs the removal before it tells plugins, with whether the worker was retired.
        events = [event for _, event in scheduler.get_events(worker) if isinstance(event, dict)]
        retired = any(event.get("expected") for event in events[-3:])
        self._report(worker, JobLost("cancel" if retired else None, "left dask's cluster"))

    # What the relay calls.

    async def admit(self, job_id: str, **facts: Any) -> bool:
        return job_id in self._scheduler.workers and self._closing is None

    async def connection_broke(self, job_id: str) -> None:
        self._report(job_id, JobUnreachable())

    def job_fell_silent(self, job_id: str, seconds: float) -> None:
        self._report_runners_lost(job_id, JobLost("silence", f"was silent for {seconds:.0f} s"))

    def receive(self, job_id: str, message: Any, frames: list[Frame], release: Any) -> None:
        if type(message) is Ready:
            self.add_worker(self._scheduler, job_id)
        elif type(message) is Leaving:
            self._report_runners_lost(job_id, JobLost(None, message.signal))
        else:
            self._for_driver.put_nowait((ForJob(job_id, message), frames, release))

    def _report_runners_lost(self, job_id: str, event: JobLost) -> None:
        """If dask still has the worker, it joins again, so that a shift can start new runners."""
        self._relay.drop(job_id)
        self._report(job_id, event)
        self.add_worker(self._scheduler, job_id)

    def _report(self, job_id: str, event: object) -> None:
        self._for_driver.put_nowait((ForJob(job_id, event), [], None))

    async def _forward(self) -> None:
        while True:
            message, frames, release = await self._for_driver.get()
            await self._driver.send(message, frames)
            del frames
            if release:
                release()

    async def _serve_driver(self, comm: Comm, received: int, again: bool) -> None:
        self._connections += 1
        try:
            await answer(comm, self._driver, received, silence_limit())
        finally:
            self._connections -= 1

    def _receive_from_driver(self, message: object, frames: list[Frame], release: Any) -> None:
        if isinstance(message, ForJob):
            self._relay.send(message.job, message.message, frames)
        elif isinstance(message, Dismiss):
            self._close_soon()

    async def _watch_driver(self) -> None:
        away = 0
        while away < _DRIVER_AWAY:
            await asyncio.sleep(1)
            # A driver that is only stopped keeps its client's connection.
            present = self._connections or self._client_id in self._scheduler.clients
            away = 0 if present else away + 1
        self._close_soon()

    async def _report_silence(self) -> None:
        """Tell the workers whenever the driver has missed two of its pings."""
        while True:
            received = self._driver.received
            await asyncio.sleep(2 * ping_interval(silence_limit()))
            while self._driver.received == received:
                for address in self._scheduler.workers:
                    self._relay.send(address, DriverSilent())
                await asyncio.sleep(_REPEAT_SECONDS)

    def _close_soon(self) -> asyncio.Future[None]:
        self._closing = self._closing or asyncio.ensure_future(self._close())
        return self._closing

    async def _close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._relay.close()
        del self._scheduler.handlers[self.driver_operation]
        asyncio.get_running_loop().call_later(_LATE_CALLS, self._stop_refusing)
        with contextlib.suppress(ValueError):
            self._scheduler.remove_plugin(self.name)
        self._driver.post(Dismiss())
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._driver.flush(), 3)

    def _stop_refusing(self) -> None:
        del self._scheduler.handlers[self.name]
        forget_handlers()
