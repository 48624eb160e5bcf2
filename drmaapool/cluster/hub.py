"""The driver's end of each job's channel. Everything here runs on the scheduler's loop."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Sequence
from typing import Any, Protocol

import dask
from dask.utils import parse_timedelta
from distributed.comm import Comm

from drmaapool.cluster.fleet import Fleet
from drmaapool.cluster.job import Ending
from drmaapool.worker.channel import Channel
from drmaapool.worker.messages import PING_SECONDS, Dismiss, Frame, Leaving, Ping, Ready, Welcome

_DASK_WORKER_TTL = "5 minutes"
_SILENCE_SECONDS = 60.0


class Listener(Protocol):
    """Whoever gives the jobs work."""

    def job_joined(self, job_id: str) -> None: ...

    def job_said(self, job_id: str, message: Any, frames: list[Frame]) -> None: ...

    def job_left(self, job_id: str) -> None: ...


def _silence_limit() -> float:
    """A job's main process runs no user code, so it needs less slack than dask's default."""
    ttl = dask.config.get("distributed.scheduler.worker-ttl")
    if ttl == _DASK_WORKER_TTL:
        return _SILENCE_SECONDS
    return float(parse_timedelta(ttl)) if ttl else float("inf")


class Hub:
    """Admits jobs, tells the ledger when they come and go, and passes their messages on."""

    def __init__(self, fleet: Fleet, listener: Listener | None) -> None:
        self._fleet = fleet
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self._channels: dict[str, Channel] = {}
        self._endings: dict[str, tuple[Ending | None, str]] = {}
        self._silence_limit = _silence_limit()

    def send(self, job_id: str, message: object, frames: Sequence[Frame] = ()) -> None:
        """Send to a job, from any thread. What is sent to one that has gone is dropped."""
        channel = self._channels.get(job_id)
        if channel is not None and not self._loop.is_closed():
            asyncio.run_coroutine_threadsafe(channel.send(message, frames), self._loop)

    def dismiss(self, job_id: str, reason: str) -> None:
        """Let a job go, from any thread."""
        with self._fleet.changing() as ledger:
            ledger.release(job_id, reason, time.monotonic())
        self.send(job_id, Dismiss())

    def hang_up(self, job_id: str, how: str) -> None:
        """Treat a job as lost, from any thread."""
        if channel := self._channels.get(job_id):
            self._endings.setdefault(job_id, (None, how))
            self._loop.call_soon_threadsafe(channel.comm.abort)

    async def close(self) -> None:
        """Dismiss every job, and give each a moment to exit by itself."""
        self._fleet.dismiss_all()
        for job_id in self._channels:
            self.send(job_id, Dismiss())
        deadline = time.monotonic() + 3
        while self._channels and time.monotonic() < deadline:
            await asyncio.sleep(0.005)
        for channel in self._channels.values():
            channel.comm.abort()

    async def serve(
        self, comm: Comm, folder: str, job_id: str, host: str, age: float, memory: int | None
    ) -> None:
        """The scheduler's handler for a job's call. It returns when the job has gone."""
        channel = Channel(comm)
        if folder != self._fleet.folder.path or not await self._admit(job_id, host, age, memory):
            await channel.send(Welcome(f"The driver is not waiting for a job {job_id}."))
            await comm.close()
            return
        self._channels[job_id] = channel
        watch = asyncio.ensure_future(self._watch(job_id, channel))
        try:
            with contextlib.suppress(OSError):
                await channel.send(Welcome())
                while True:
                    self._take(job_id, *await channel.receive())
        finally:
            watch.cancel()
            comm.abort()
            del self._channels[job_id]
            ended_by, how = self._endings.pop(job_id, (None, "ended without a word"))
            self._fleet.poll_soon()
            with self._fleet.changing() as ledger:
                ledger.disconnected(job_id, ended_by, how, time.monotonic())
            if self._listener:
                self._listener.job_left(job_id)

    async def _admit(self, job_id: str, host: str, age: float, memory: int | None) -> bool:
        began = time.monotonic()
        while job_id not in self._channels:
            submitting = self._fleet.submitting
            with self._fleet.changing() as ledger:
                if job_id in ledger.jobs or not submitting:
                    return ledger.started(job_id, host, age, memory, began)
            await asyncio.sleep(0.05)
        return False

    def _take(self, job_id: str, message: object, frames: list[Frame]) -> None:
        if isinstance(message, Leaving):
            self._endings[job_id] = "signal", f"was told to end ({message.signal})"
        elif isinstance(message, Ready):
            with self._fleet.changing() as ledger:
                wanted = ledger.connected(job_id, time.monotonic())
            if not wanted:
                self.send(job_id, Dismiss())
            elif self._listener:
                self._listener.job_joined(job_id)
        elif self._listener and not isinstance(message, Ping):
            self._listener.job_said(job_id, message, frames)

    async def _watch(self, job_id: str, channel: Channel) -> None:
        # Counting our own turns, not the clock: a driver that was stopped must not blame its jobs.
        heard, silent = channel.heard, 0.0
        while silent < self._silence_limit:
            await asyncio.sleep(PING_SECONDS)
            silent = silent + PING_SECONDS if channel.heard == heard else 0.0
            heard = channel.heard
        self._endings[job_id] = "silence", f"was silent for {silent:.0f} s"
        channel.comm.abort()
