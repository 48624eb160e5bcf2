"""The relay: the part of a scheduler's process that passes batches and results on.

Everything here runs on the scheduler's loop, and none of it looks into a frame.
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from distributed.comm import Comm

from drmaapool.protocol.budget import ByteBudget
from drmaapool.protocol.calling import Ping, answer, refuse
from drmaapool.protocol.channel import Channel
from drmaapool.protocol.messages import Batch, Dismiss, Forget, Frame, Function
from drmaapool.system.polling import wait_until_async


class Owner(Protocol):
    """What the relay calls to admit a job, and to pass on its messages."""

    async def admit(self, job_id: str, **facts: Any) -> bool:
        """A job calls for the first time. Return whether it is wanted."""

    async def connection_broke(self, job_id: str) -> None: ...

    def job_fell_silent(self, job_id: str, seconds: float) -> None: ...

    def receive(
        self, job_id: str, message: Any, frames: list[Frame], release: Callable[[], None] | None
    ) -> None: ...


class _RelayedJob:
    """A job that has called.

    Attributes:
        functions: Those that it has been sent.
        silent: For how many seconds nothing has come from it.
    """

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.functions: set[int] = set()
        self.dismissed = False
        self.connected = False
        self.silent = 0.0
        self.last_received = 0


class Relay:
    """Keeps a channel to each job, and each function until no job needs it.

    Args:
        silence_limit: The seconds after which a silent job is given up.
    """

    def __init__(self, owner: Owner, silence_limit: float) -> None:
        self.silence_limit = silence_limit
        self._owner = owner
        self._jobs: dict[str, _RelayedJob] = {}
        self._functions: dict[int, Sequence[Frame]] = {}
        self._budget = ByteBudget()
        self._watcher = asyncio.ensure_future(self._watch())

    def send(self, job_id: str | None, message: object, frames: Sequence[Frame] = ()) -> None:
        """Take a message from the driver. One for a job that has gone is dropped."""
        if isinstance(message, Function):
            self._functions[message.id] = frames
        elif isinstance(message, Forget):
            self._forget(message)
        elif job := self._jobs.get(job_id or ""):
            for function in message.code if isinstance(message, Batch) else ():
                if function not in job.functions:
                    job.functions.add(function)
                    job.channel.post(Function(function), self._functions[function])
            job.channel.post(message, frames)

    def dismiss(self, job_id: str) -> None:
        """Tell a job to end."""
        if job := self._jobs.get(job_id):
            job.dismissed = True
            job.channel.post(Dismiss())
            if not job.connected:
                self.drop(job_id)

    def drop(self, job_id: str) -> None:
        """Forget a job. If it calls again, it is refused."""
        if job := self._jobs.pop(job_id, None):
            job.channel.close()

    def hang_up(self, job_id: str) -> bool:
        """Make a job call again. Return whether it was connected."""
        job = self._jobs.get(job_id)
        if job is None or job.dismissed or not job.connected:
            return False
        job.connected = False
        job.channel.hang_up()
        return True

    async def close(self) -> None:
        """Dismiss every job, and give each a moment to hear of it."""
        self._watcher.cancel()
        for job_id in list(self._jobs):
            self.dismiss(job_id)
        await wait_until_async(lambda: not self._jobs, 3, 0.005)
        for job_id in list(self._jobs):
            self.drop(job_id)
        self._functions.clear()

    async def serve(
        self, comm: Comm, job_id: str, received: int, again: bool, **facts: Any
    ) -> None:
        """The scheduler's handler for a job's call. It returns when the connection ends."""
        # The job may notice a break before this end does.
        if again and self.hang_up(job_id):
            await self._owner.connection_broke(job_id)
        if not again and job_id not in self._jobs and await self._owner.admit(job_id, **facts):
            receiver = functools.partial(self._receive, job_id)
            job: _RelayedJob | None = self._jobs.setdefault(
                job_id, _RelayedJob(Channel(receiver, self._budget))
            )
        else:
            job = self._jobs.get(job_id) if again else None
        if job is None:
            await refuse(comm, f"The driver is not waiting for a job {job_id}.")
            return
        job.connected, job.silent = True, 0.0
        if await answer(comm, job.channel, received, self.silence_limit):
            job.connected = False
            if job.dismissed:
                self.drop(job_id)
            else:
                await self._owner.connection_broke(job_id)

    def _receive(self, job_id: str, message: object, frames: list[Frame], release: Any) -> None:
        if type(message) is not Ping:
            self._owner.receive(job_id, message, frames, release)

    def _forget(self, message: Forget) -> None:
        del self._functions[message.function]
        for job in self._jobs.values():
            if message.function in job.functions:
                job.functions.remove(message.function)
                job.channel.post(message)

    async def _watch(self) -> None:
        # This counts its own turns, not the clock: a driver that was stopped must not blame jobs.
        pause = min(2.0, self.silence_limit / 4)
        while True:
            await asyncio.sleep(pause)
            for job_id, job in list(self._jobs.items()):
                job.silent = job.silent + pause if job.channel.received == job.last_received else 0
                job.last_received = job.channel.received
                if job.silent >= self.silence_limit:
                    self.drop(job_id)
                    self._owner.job_fell_silent(job_id, job.silent)
