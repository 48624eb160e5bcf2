"""A pool's job: one dask worker, whose tasks hand batches to the job's runners."""

from __future__ import annotations

import asyncio
import os
import traceback
from typing import TYPE_CHECKING, Any, ClassVar

from drmaapool.backends.values import JobInfo
from drmaapool.worker import processes
from drmaapool.worker.environment import worker_cpus, worker_variables
from drmaapool.worker.messages import Abort, Batch, Blob, Forget, Frame, Returned
from drmaapool.worker.slot import Slot
from drmaapool.worker.spec import JobSpec

if TYPE_CHECKING:
    from drmaapool.worker.channel import Channel


async def run_batch(packed: bytes) -> None:
    """The dask task. It returns nothing: results go to the driver as they finish."""
    await Crew.current.run(Batch.unpack(packed))


class Crew:
    """The runners of one job, and the functions and inputs that they have been sent."""

    current: ClassVar[Crew]

    def __init__(self, spec_path: str, spec: JobSpec, job: JobInfo) -> None:
        Crew.current = self
        processes.adopt_orphans()
        self._name = job.job_id
        self._blobs: dict[int, list[Frame]] = {}
        self._aborted: set[int] = set()
        self._news = asyncio.Event()
        self._slots: list[Slot] = []
        for index in range(spec.workers):
            variables = worker_variables(spec, job, index, os.environ, worker_cpus(spec, job))
            self._slots.append(Slot(spec_path, spec, {**os.environ, **variables}, self._sweep))

    async def start(self, channel: Channel, address: str, **arguments: Any) -> None:
        from distributed import Worker

        self._channel = channel
        self._worker = await Worker(
            address,
            name=self._name,
            # Each runner has one batch running and one at hand.
            nthreads=2 * len(self._slots),
            memory_limit=0,
            **arguments,
        )

    async def finished(self) -> None:
        await self._worker.finished()

    async def stop(self) -> None:
        """Let idle runners exit as programs do, flushing their files."""
        await asyncio.gather(*(slot.retire() for slot in self._slots))

    def receive(self, message: object, frames: list[Frame]) -> None:
        if isinstance(message, Blob):
            self._blobs[message.id] = frames
        elif isinstance(message, Forget):
            self._blobs.pop(message.blob, None)
        elif isinstance(message, Abort):
            self._aborted.add(message.batch)
            for slot in self._slots:
                slot.abort(message.batch)
        self._news.set()

    async def run(self, batch: Batch) -> None:
        try:
            await self._run(batch)
        except Exception:
            # The batch's fate is unknown. Hanging up makes the driver run it elsewhere.
            traceback.print_exc()
            self._channel.comm.abort()
        self._aborted.discard(batch.id)

    async def _run(self, batch: Batch) -> None:
        # The task comes through the scheduler and its blobs through the channel, in any order.
        needed = [*batch.code, batch.items] if isinstance(batch.items, int) else batch.code
        while not all(blob in self._blobs for blob in needed):
            self._news.clear()
            await self._news.wait()
        items: list[Frame]
        items = self._blobs.pop(batch.items) if isinstance(batch.items, int) else [*batch.items]
        slot = self._slots[batch.slot]
        if await slot.take_turn() and batch.id not in self._aborted:
            await slot.run(batch, items, self._blobs, self._channel)
        else:
            await self._channel.send(Returned(batch.id))

    def _sweep(self) -> None:
        """Kill what a dead runner left behind."""
        processes.kill_children(spare={slot.child.process.pid for slot in self._slots})
