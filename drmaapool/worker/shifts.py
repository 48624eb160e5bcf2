"""The job's side of shifts: which worker each one has, and the batches that come for it.

A batch belongs to its worker and not to the dask task, so it runs on when dask loses the task.
"""

from __future__ import annotations

import asyncio
import traceback
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

from drmaapool.protocol.messages import (
    Abort,
    Batch,
    EndShift,
    Forget,
    Frame,
    Function,
    Received,
    ShiftStarted,
)
from drmaapool.worker.job_values import JobValue
from drmaapool.worker.shipped import ShippedFiles
from drmaapool.worker.supervisor import Supervisor

if TYPE_CHECKING:
    from drmaapool.protocol.channel import Channel


class Shifts:
    """The workers that one dask worker has for one pool, and the functions they have been sent.

    Attributes:
        workers: By the index under which the driver knows them.
        broken: Set if a fault of ours has left a batch's fate unknown. The channel must then end
            for good, so that the driver runs the batch elsewhere.
    """

    channel: Channel

    def __init__(self, shipped: ShippedFiles, workers: Sequence[Supervisor] = ()) -> None:
        self._shipped = shipped
        self.workers = list(workers)
        self.broken = asyncio.Event()
        self._functions: dict[int, list[Frame]] = {}
        self._values: dict[int, JobValue] = {}
        self._running: dict[int, tuple[int, asyncio.Event]] = {}
        self._batches: set[asyncio.Future[None]] = set()

    def __len__(self) -> int:
        return len(self._running)

    def free_worker(self, suits: Callable[[int], bool] = lambda index: True) -> int | None:
        """A worker that has no shift; if there is a choice, one that has no batch either."""
        taken = {index for index, _ in self._running.values()}
        free = [index for index in range(len(self.workers)) if index not in taken and suits(index)]
        return min(free, key=lambda index: self.workers[index].busy, default=None)

    async def run(self, shift: int, worker: int | None) -> None:
        """Be a shift's dask task: offer the worker to the driver, until that ends the shift."""
        if worker is None or shift in self._running:
            return
        own = self._running[shift] = worker, asyncio.Event()
        self.channel.post(ShiftStarted(shift, worker))
        try:
            await own[1].wait()
        finally:
            if self._running.get(shift) is own:
                del self._running[shift]

    def end_all(self) -> None:
        while self._running:
            self._running.popitem()[1][1].set()

    def end_where(self, condition: Callable[[Supervisor], bool]) -> None:
        """End the shifts whose worker meets the condition."""
        for shift, (index, _) in list(self._running.items()):
            if condition(self.workers[index]):
                self._running.pop(shift)[1].set()

    def receive(self, message: object, frames: list[Frame], release: Any = None) -> None:
        if isinstance(message, Batch):
            if message.confirm:
                self.channel.post(Received(message.id))
            for key in message.shared:
                if key in self._functions:
                    self._values[key] = JobValue(self._functions.pop(key))
            self._start(self._run_batch(message, frames))
        elif isinstance(message, Function):
            self._functions[message.id] = frames
        elif isinstance(message, Forget):
            self._functions.pop(message.function, None)
            if self._values.pop(message.function, None):
                for worker in self.workers:
                    self._start(worker.drop_value(message.function, self._functions))
        elif isinstance(message, Abort):
            self.workers[message.worker].abort(message.batch)
        elif isinstance(message, EndShift) and message.shift in self._running:
            self._running.pop(message.shift)[1].set()

    async def close(self) -> None:
        """End every shift and runner."""
        self.end_all()
        closing = [asyncio.ensure_future(worker.close()) for worker in self.workers]
        await asyncio.sleep(0)  # So that each sees whether it is busy.
        for task in self._batches:
            task.cancel()
        await asyncio.gather(*closing)
        await self._shipped.close()

    def _start(self, duty: Awaitable[None]) -> None:
        task = asyncio.ensure_future(duty)
        self._batches.add(task)
        task.add_done_callback(self._batches.discard)

    async def _run_batch(self, batch: Batch, items: list[Frame]) -> None:
        try:
            worker = self.workers[batch.worker]
            await worker.run(
                batch, items, self._functions, self._values, self.channel, self._shipped
            )
        except Exception:
            traceback.print_exc()
            self.broken.set()
