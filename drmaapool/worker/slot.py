"""One worker of a pool: it keeps a runner, and watches over each batch in it."""

from __future__ import annotations

import asyncio
import functools
import signal
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from drmaapool.worker import pipe
from drmaapool.worker.child import Child
from drmaapool.worker.memory import Gauge, share_address_space
from drmaapool.worker.messages import Batch, Died, Frame, Overdue, Returned, Run
from drmaapool.worker.spec import JobSpec

if TYPE_CHECKING:
    from drmaapool.worker.channel import Channel

_JOB_SIGNALS = {signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2}


class Slot:
    """Runs batches one after another. One more may wait its turn, unless that grows late."""

    def __init__(
        self, spec_path: str, spec: JobSpec, environ: Mapping[str, str], sweep: Callable[[], None]
    ) -> None:
        self._start = functools.partial(Child, spec_path, environ)
        self._spec = spec
        self._sweep = sweep
        self.child = self._start()
        self._gauge: Gauge | None = None
        self._running: int | None = None
        self._overdue = False
        self._aborted = False
        self._timed_out = False
        self._changed = asyncio.Event()

    def abort(self, batch: int) -> None:
        """Stop a batch. A call that is about to return may do so, which saves the runner."""

        def kill() -> None:
            if batch == self._running:
                self._aborted = True
                self.child.kill()

        if batch == self._running:
            self.child.marks[pipe.STOP] = 1
            asyncio.get_running_loop().call_later(0.1, kill)

    async def retire(self) -> None:
        if self._running is None:
            await self.child.close(grace=2)

    async def take_turn(self) -> bool:
        """Wait until the runner is free. False: a slow call is in the way."""
        while self._running is not None:
            if self._overdue:
                return False
            self._changed.clear()
            await self._changed.wait()
        return True

    async def run(
        self, batch: Batch, items: list[Frame], blobs: Mapping[int, list[Frame]], channel: Channel
    ) -> None:
        """Run a batch and tell the driver how it went. Call it right after `take_turn`."""
        self._running = batch.id
        self._overdue = self._aborted = self._timed_out = False
        needed = {blob: blobs[blob] for blob in batch.code}
        try:
            while not (limit := self._room(batch)):
                await self._replace(grace=2)
            child = self.child
            new = {blob: frames for blob, frames in needed.items() if blob not in child.functions}
            forget = [blob for blob in child.functions if blob not in blobs and blob not in needed]
            child.functions = child.functions.difference(forget).union(new)
            sizes = [(blob, len(frames)) for blob, frames in new.items()]
            run = Run(batch._replace(items=[]), limit, sizes, forget)
            frames = [frame for frames in new.values() for frame in frames] + items
            await self._supervise(run, frames, channel)
        finally:
            self._running = None
            self._changed.set()

    def _room(self, batch: Batch) -> int:
        """How many of the batch's items the present runner may take."""
        child = self.child
        if self._gauge is None:
            spec, pid = self._spec, child.process.pid
            self._gauge = Gauge(
                pid, spec.memory, share_address_space(pid, spec.workers, spec.memory)
            )
        if child.items_run and child.process.poll() is not None:
            return 0
        room = self._gauge.room(batch.size)
        return room if batch.max_items is None else min(room, batch.max_items - child.items_run)

    async def _supervise(self, run: Run, frames: list[Frame], channel: Channel) -> None:
        child, batch = self.child, run.batch
        child.marks[pipe.POSITION], child.marks[pipe.STOP] = pipe.WAITING, 0
        watch = asyncio.ensure_future(self._watch(batch, channel))
        done = 0
        try:
            if self._aborted:
                raise EOFError
            await child.send(run, frames)
            frames.clear()
            while True:
                message, sizes = await child.receive()
                await channel.relay(message, sizes, child.read)
                if isinstance(message, Returned):
                    break
                done += sum(count for count, _ in message.parts)
                if message.usage is not None:
                    break
        except (EOFError, OSError):
            watch.cancel()
            await channel.send(await self._bury(batch))
        else:
            child.items_run += done
            if self._gauge is not None:
                self._gauge.measure(done)
        finally:
            watch.cancel()
        if self.child is child and (self._aborted or self._timed_out):
            await self._replace(grace=0)

    async def _watch(self, batch: Batch, channel: Channel) -> None:
        """Enforce the batch's budget and its items' time limit."""
        child, clock = self.child, asyncio.get_running_loop().time
        began = since = clock()
        position = pipe.WAITING
        pause = 0.5 if batch.timeout is None else min(0.5, max(0.005, batch.timeout / 10))
        while child.process.poll() is None:
            await asyncio.sleep(pause if self._overdue else min(pause, batch.budget / 2))
            now = clock()
            if child.marks[pipe.POSITION] != position:
                position, since = child.marks[pipe.POSITION], now
            elif position >= 0 and batch.timeout is not None and now - since >= batch.timeout:
                self._timed_out = True
                break
            if not self._overdue and now - began >= batch.budget and position != pipe.SENDING:
                await self._hand_back(batch, now - since, channel)
        child.kill()

    async def _hand_back(self, batch: Batch, stuck_for: float, channel: Channel) -> None:
        marks = self.child.marks
        marks[pipe.STOP] = 1
        # The runner sets its position and then reads the flag. This pause lets a position that
        # it has just set become visible here, so that no item is both run and handed back.
        await asyncio.sleep(0.001)
        position = marks[pipe.POSITION]
        if position != pipe.SENDING:
            self._overdue = True
            self._changed.set()
            self.child.request_results()
            seconds = stuck_for if position >= 0 else 0.0
            await channel.send(Overdue(batch.id, max(1, position + 1), seconds))

    async def _bury(self, batch: Batch) -> Died | Returned:
        child = self.child
        status = await self._replace(grace=2)
        position = child.marks[pipe.POSITION]
        if self._aborted or (position == pipe.WAITING and child.items_run):
            return Returned(batch.id)
        if -status in _JOB_SIGNALS and not self._timed_out:
            # If the whole job is being ended, this process is next, and the item is not to blame.
            await asyncio.sleep(0.5)
        return Died(batch.id, position if position >= 0 else None, status, self._timed_out)

    async def _replace(self, grace: float) -> int:
        status = await self.child.close(grace)
        self._sweep()
        self.child, self._gauge = self._start(), None
        return status
