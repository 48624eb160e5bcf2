"""A pool's runners on a dask worker that is not the pool's own.

The pool's first shift there calls the relay. The runners start as shifts need them, and end when
the pool closes, the relay is lost or the dask worker stops.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
from typing import Any, NamedTuple

from distributed import Worker, get_worker
from distributed.comm import connect
from distributed.core import Status

from drmaapool.jobs.spec import THREAD_VARIABLES
from drmaapool.protocol.calling import Caller, Refused
from drmaapool.protocol.messages import DriverSilent, Frame, Leaving, Ready, TasksWaiting
from drmaapool.worker import pipe
from drmaapool.worker.memory import MemoryGauge
from drmaapool.worker.runner_process import RunnerProcess
from drmaapool.worker.shifts import Shifts
from drmaapool.worker.shipped import ShippedFiles
from drmaapool.worker.supervisor import Supervisor

_LOOK_SECONDS = 0.1

_guests: dict[tuple[str, str], _Guest] = {}
"""By the pool's relay and the dask worker's address: one process may hold several of each."""


class RunnerNeeds(NamedTuple):
    """What a shift's calls declare, as far as it sets one runner apart from another."""

    cpus: int | None
    memory: int | None


async def run_shift(relay: str, shift: int, cpus: int | None, memory: int | None) -> None:
    """A shift's dask task."""
    worker = get_worker()
    guest = _guests.get((relay, worker.address)) or _Guest(relay, worker)
    await guest.run_shift(shift, RunnerNeeds(cpus, memory))


class _Guest:
    """One pool's runners and channel on one dask worker of the user's cluster."""

    def __init__(self, relay: str, worker: Worker) -> None:
        self._key = relay, worker.address
        _guests[self._key] = self
        self._worker = worker
        self._needs: list[RunnerNeeds] = []
        self._shifts = Shifts(ShippedFiles(worker.local_directory, temporary=True))
        greeting = {"op": relay, "job_id": worker.address}
        self._caller = Caller(
            worker.scheduler.address, worker.connection_args, greeting, self._receive
        )
        self._shifts.channel = self._caller.channel
        self._connected: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._closing = False
        self._life = asyncio.ensure_future(self._live())

    async def run_shift(self, shift: int, needs: RunnerNeeds) -> None:
        await asyncio.wait([self._connected, self._life], return_when=asyncio.FIRST_COMPLETED)
        if self._closing:
            await asyncio.shield(self._life)
            await asyncio.sleep(0.5)  # The pool may submit another at once.
            return
        index = self._shifts.free_worker(lambda index: self._needs[index] == needs)
        if index is None:
            index = len(self._needs)
            self._shifts.workers.append(_new_worker(needs))
            self._needs.append(needs)
        await self._shifts.run(shift, index)

    def _receive(self, message: object, frames: list[Frame], release: Any) -> None:
        if type(message) is DriverSilent:
            self._shifts.end_where(_waits_for_driver)
        else:
            self._shifts.receive(message, frames, release)

    async def _live(self) -> None:
        tasks = [asyncio.ensure_future(duty) for duty in (self._call(), self._watch())]
        try:
            await next(asyncio.as_completed(tasks))
        finally:
            await self._close()
            for task in tasks:
                task.cancel()
            del _guests[self._key]

    async def _call(self) -> None:
        worker = self._worker
        comm = await connect(worker.scheduler.address, **worker.connection_args)
        with contextlib.suppress(Refused, OSError):
            await self._caller.serve(comm, self._while_connected, self._close)

    async def _while_connected(self) -> None:
        self._caller.channel.post(Ready())
        if not self._connected.done():
            self._connected.set_result(None)
        await asyncio.Event().wait()

    async def _watch(self) -> None:
        """Tell the driver of tasks that wait here, for as long as the dask worker runs."""
        worker, channel, told = self._worker, self._caller.channel, 0
        while worker.status not in (Status.closing, Status.closed, Status.failed):
            if self._shifts.broken.is_set():
                channel.post(Leaving("had a runner fail"))
                await channel.flush()
                return
            state: Any = worker.state
            waiting = len(state.ready) + len(state.constrained) if len(self._shifts) else 0
            if waiting or told:
                channel.post(TasksWaiting(told := waiting))
            await asyncio.sleep(_LOOK_SECONDS)

    async def _close(self) -> None:
        self._closing = True
        await self._shifts.close()


def _waits_for_driver(worker: Supervisor) -> bool:
    """True if it has no batch, or has results that it cannot send yet."""
    return not worker.busy or worker.runner.marks[pipe.PHASE] == pipe.SENDING


def _new_worker(needs: RunnerNeeds) -> Supervisor:
    environ = dict(os.environ)
    for name in THREAD_VARIABLES:
        environ[name] = str(needs.cpus or environ.get(name, 1))
    gauge = functools.partial(MemoryGauge, resident_limit=needs.memory, virtual_limit=None)
    start = functools.partial(RunnerProcess, environ, gauge, own_session=True)
    return Supervisor(start)
