"""One worker of a pool: it keeps a runner, and watches over each batch in it."""

from __future__ import annotations

import asyncio
import contextlib
import math
import signal
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from drmaapool.protocol.messages import (
    AddValue,
    Batch,
    Died,
    DropValues,
    Frame,
    Overdue,
    Results,
    Returned,
    RunBatch,
    UseModules,
    UseShipped,
)
from drmaapool.protocol.packing import SMALL_MESSAGE, join_results, size_of
from drmaapool.system.processes import signal_name
from drmaapool.worker import pipe
from drmaapool.worker.job_values import JobValue
from drmaapool.worker.runner_process import RunnerProcess

if TYPE_CHECKING:
    from drmaapool.protocol.channel import Channel
    from drmaapool.worker.shipped import ShippedFiles

_IN_A_CALL = pipe.CALLING, pipe.CALLING_MANY
_JOB_SIGNALS = {signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2}


class Supervisor:
    """Runs batches in a runner, one after another, and replaces the runner when it must.

    One more batch may wait at hand. It is handed back if the running one grows overdue.

    Args:
        start: Starts a runner.
    """

    def __init__(self, start: Callable[[], RunnerProcess]) -> None:
        self._start = start
        self.runner = start()
        self.busy = False
        self._changed = asyncio.Event()
        self._running: int | None = None
        self._aborted: deque[int] = deque(maxlen=2)
        self._overdue = self._killed = self._timed_out = False
        self._held: list[tuple[Results, list[Frame]]] = []
        self._held_bytes = 0
        self._timer: asyncio.TimerHandle | None = None
        # The values of `put` that the runner holds: the bytes that it maps of each, by id.
        self._values: dict[int, int] = {}
        self._mapped_bytes = 0
        self._dropped: list[int] = []

    def abort(self, batch: int) -> None:
        """Stop a batch. A call that is about to return may do so, which saves the runner."""

        def kill() -> None:
            if batch == self._running:
                self._killed = True
                self.runner.kill()

        self._aborted.append(batch)
        if batch == self._running:
            self.runner.marks[pipe.STOP] = 1
            asyncio.get_running_loop().call_later(0.1, kill)

    async def close(self) -> None:
        """Let an idle runner exit as programs do, flushing its files. Kill a busy one."""
        await self.runner.close(grace=0 if self.busy else 2)

    async def drop_value(self, key: int, functions: Mapping[int, object]) -> None:
        """Have the runner free a value of ``put``: now, or when its batch has ended."""
        if key in self._values:
            self._dropped.append(key)
            if not self.busy:
                self.busy = True
                await self._become_idle(functions)

    async def run(
        self,
        batch: Batch,
        items: list[Frame],
        functions: Mapping[int, Sequence[Frame]],
        values: Mapping[int, JobValue],
        channel: Channel,
        shipped: ShippedFiles,
    ) -> None:
        """Run a batch and tell the driver how it went."""
        shared = {key: values[key] for key in batch.shared}
        needed = {key: functions[key] for key in batch.code if key not in shared}
        modules = needed.pop(batch.modules) if batch.modules else ()
        unpacking = shipped.unpack(needed.pop(batch.shipped)) if batch.shipped else None
        while self.busy:
            if self._overdue:
                channel.post(Returned(batch.id))
                return
            self._changed.clear()
            await self._changed.wait()
        self.busy = True
        try:
            # First, since the runner's share of the address space depends on this process's size.
            for value in shared.values():
                await asyncio.shield(value.ready)
            while not (limit := self.runner.room(batch.size, batch.max_items)) or (
                batch.modules != self.runner.modules and not await self._offer(batch, modules)
            ):
                await self._replace(grace=2)
            if unpacking and not self.runner.has_shipped:
                self.runner.has_shipped = True
                message = UseShipped(tuple(await asyncio.shield(unpacking)))
                with contextlib.suppress(OSError):  # If it has died, the batch will find that.
                    await self.runner.send(message, [])
            for key in shared.keys() - self._values.keys() if shared else ():
                await self._add_value(key, shared[key])
            if batch.id in self._aborted:
                channel.post(Returned(batch.id))
                return
            runner = self.runner
            new = {key: frames for key, frames in needed.items() if key not in runner.functions}
            forget = [key for key in runner.functions if key not in functions and key not in needed]
            runner.functions = runner.functions.difference(forget).union(new)
            run = RunBatch(
                batch, limit, [(key, len(frames)) for key, frames in new.items()], forget
            )
            items[:0] = [frame for frames in new.values() for frame in frames]
            await self._supervise(run, items, channel)
        finally:
            await self._become_idle(functions)

    async def _become_idle(self, functions: Mapping[int, object]) -> None:
        runner = self.runner
        try:
            while self._dropped:
                dropped, self._dropped = self._dropped, []
                self._mapped_bytes -= sum(self._values.pop(key, 0) for key in dropped)
                forget = [key for key in runner.functions if key not in functions]
                runner.functions.difference_update(forget)
                with contextlib.suppress(OSError):
                    await runner.send(DropValues(dropped, forget), [])
        finally:
            self.busy = False
            self._changed.set()

    async def _add_value(self, key: int, value: JobValue) -> None:
        runner, descriptor = self.runner, value.descriptor
        self._values[key] = 0 if descriptor is None else value.size
        self._mapped_bytes += self._values[key]
        try:
            await runner.send(AddValue(key, descriptor is not None), value.frames)
            if descriptor is not None:
                await runner.receive()
                runner.send_descriptor(descriptor)
        except (EOFError, OSError):
            runner.kill()  # The batch will find that it has died.

    async def _offer(self, batch: Batch, modules: Sequence[Frame]) -> bool:
        """Give the runner a batch's modules. Return false if it has imported another version."""
        runner, taken = self.runner, True
        runner.modules = batch.modules
        with contextlib.suppress(EOFError, OSError):  # If it has died, the batch will find that.
            await runner.send(UseModules(), modules)
            taken, _ = await runner.receive()
        return taken

    async def _supervise(self, run: RunBatch, frames: list[Frame], channel: Channel) -> None:
        runner, batch = self.runner, run.batch
        marks = runner.marks
        marks[pipe.POSITION], marks[pipe.STOP], marks[pipe.PHASE] = -1, 0, pipe.WAITING
        self._running, self._killed, self._timed_out = batch.id, False, False
        now = asyncio.get_running_loop().time()
        self._watch(batch, channel, now, -1, now)
        runner.output.begin(batch, channel.post)
        try:
            try:
                await runner.send(run, frames)
                frames.clear()
                done = await self._pass_on_results(channel)
            finally:
                self._running, self._overdue = None, False
                if self._timer is not None:
                    self._timer.cancel()
        except (EOFError, OSError):
            self._send_held(channel)
            channel.post(await self._explain_death(batch))
        else:
            runner.output.end()
            runner.count_items(done, self._mapped_bytes)
            if self._killed or self._timed_out:
                await self._replace(grace=0)

    async def _pass_on_results(self, channel: Channel) -> int:
        """Return how many items the batch has finished. Small messages are sent on together."""
        runner, done = self.runner, 0
        while True:
            message, sizes = await runner.receive()
            if isinstance(message, Returned):
                channel.post(message)
                return 0
            if isinstance(message, Overdue):
                channel.post(message)
                continue
            runner.output.add_to(message.failures)
            done += sum(part[0] for part in message.parts)
            if self._held_bytes + sum(sizes) >= SMALL_MESSAGE:
                self._send_held(channel)
                await channel.wait_for_room()
            if sum(sizes) >= SMALL_MESSAGE:
                await channel.stream(message, sizes, runner.read)
            else:
                frames: list[Frame] = [await runner.read(size) for size in sizes]
                self._held.append((message, frames))
                self._held_bytes += size_of(frames)
                if message.usage is not None or self._overdue:
                    self._send_held(channel)
            if message.usage is not None:
                return done

    def _send_held(self, channel: Channel) -> None:
        if self._held:
            channel.post(*join_results(self._held))
            self._held, self._held_bytes = [], 0

    def _watch(
        self, batch: Batch, channel: Channel, began: float, position: int, since: float
    ) -> None:
        """Enforce the batch's budget and its items' time limit, now and at intervals."""
        runner, loop = self.runner, asyncio.get_running_loop()
        now, marks = loop.time(), runner.marks
        if marks[pipe.POSITION] != position or marks[pipe.PHASE] not in _IN_A_CALL:
            position, since = marks[pipe.POSITION], now
        self._timed_out = now - since >= (batch.timeout or math.inf)
        # A child of a dead runner may hold its socket open.
        if self._timed_out or (now - began > 0.01 and runner.has_exited()):
            runner.kill()
            return
        if marks[pipe.STOP] and not self._overdue:
            self._overdue = True
            self._changed.set()
            self._send_held(channel)
            keep, exact = max(1, marks[pipe.POSITION] + 1), marks[pipe.PHASE] != pipe.CALLING_MANY
            channel.post(Overdue(batch.id, keep, now - since, exact))
            runner.request_results()
        pause = 0.5 if batch.timeout is None else min(0.5, max(0.005, batch.timeout / 10))
        if not self._overdue and now - began >= batch.budget:
            # The runner sets its position and then reads the flag. The pause lets a position that
            # it has just set become visible here, so that no item is both run and handed back.
            marks[pipe.STOP], pause = 1, 0.001
        elif not self._overdue:
            pause = min(pause, batch.budget / 2)
        self._timer = loop.call_later(pause, self._watch, batch, channel, began, position, since)

    async def _explain_death(self, batch: Batch) -> Died | Returned:
        runner = self.runner
        status = await self._replace(grace=2)
        phase = runner.marks[pipe.PHASE]
        if self._killed or (phase == pipe.WAITING and runner.items_run):
            return Returned(batch.id)
        if -status in _JOB_SIGNALS and not self._timed_out:
            # If the whole job is being ended, this process is next, and the item is not to blame.
            await asyncio.sleep(0.5)
        position = runner.marks[pipe.POSITION] if phase == pipe.CALLING else None
        name = signal_name(-status) if status < 0 else ""
        return Died(batch.id, position, status, self._timed_out, runner.output.tail(), name)

    async def _replace(self, grace: float) -> int:
        status = await self.runner.close(grace)
        self.runner = self._start()
        self._values, self._mapped_bytes, self._dropped = {}, 0, []
        return status
