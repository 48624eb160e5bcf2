"""A pool's job: one dask worker, with a thread and a runner for each of the job's workers."""

from __future__ import annotations

import asyncio
import functools
import os
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from drmaapool.backends.values import JobInfo
from drmaapool.jobs.descriptors import DescriptorLimit
from drmaapool.jobs.job import margin_of
from drmaapool.jobs.spec import JobSpec
from drmaapool.protocol.messages import Frame, Ready, Walltime
from drmaapool.system import processes
from drmaapool.worker import pipe
from drmaapool.worker.environment import worker_cpus, worker_variables
from drmaapool.worker.memory import MemoryGauge, share_address_space
from drmaapool.worker.runner_process import RunnerProcess
from drmaapool.worker.shifts import Shifts
from drmaapool.worker.shipped import ShippedFiles
from drmaapool.worker.supervisor import Supervisor

if TYPE_CHECKING:
    from drmaapool.protocol.channel import Channel

_COLLECT_SECONDS = 0.25
_FILES_PER_RUNNER = 5

_jobs: dict[str, PoolJob] = {}
"""By the name of their dask worker."""


async def run_shift(shift: int) -> None:
    """A shift's dask task. It returns nothing: results go to the driver as they finish."""
    from distributed import get_worker

    await _jobs[str(get_worker().name)].run_shift(shift)


class PoolJob:
    """The workers of one job. They outlast its connections, and so its dask worker."""

    def __init__(self, spec: JobSpec, job: JobInfo, began: float) -> None:
        _jobs[job.job_id] = self
        processes.adopt_orphans()
        DescriptorLimit(_FILES_PER_RUNNER).make_room(spec.workers)
        self._spec = spec
        self._job = job
        self._began = began
        self._deadline = pipe.DEADLINE_UNKNOWN
        self._runners: weakref.WeakSet[RunnerProcess] = weakref.WeakSet()
        workers = [self.make_worker(index) for index in range(spec.workers)]
        self._shifts = Shifts(ShippedFiles(spec.folder, temporary=False), workers)
        self.ready = asyncio.Event()
        self._closing: asyncio.Future[Any] | None = None

    def make_worker(self, index: int) -> Supervisor:
        spec, job = self._spec, self._job
        variables = worker_variables(spec, job, index, os.environ, worker_cpus(spec, job))
        return Supervisor(functools.partial(self._start_runner, {**os.environ, **variables}))

    async def serve(self, channel: Channel, address: str, **arguments: Any) -> None:
        """Be registered with dask, until dask or the caller ends that."""
        from distributed import Worker

        self._shifts.channel = channel
        count = self._spec.workers
        worker = Worker(
            address,
            name=self._job.job_id,
            nthreads=count,
            resources={self._spec.resource: count},
            memory_limit=0,
            **arguments,
        )
        try:
            await worker
            channel.post(Ready())
            self.ready.set()
            await worker.finished()
        finally:
            self.ready.clear()
            self._shifts.end_all()
            self._closing = asyncio.ensure_future(worker.close(timeout=2, executor_wait=False))

    async def run_shift(self, shift: int) -> None:
        await self.ready.wait()
        await self._shifts.run(shift, self._shifts.free_worker())

    def collect_orphans(self) -> None:
        """Reap what calls have left in the background, now and at intervals.

        A runner cannot do that: it could not tell orphans from the children that a call waits for.
        """
        runners = [worker.runner for worker in self._shifts.workers]
        processes.collect_orphans({runner.process.pid: runner.has_exited for runner in runners})
        asyncio.get_running_loop().call_later(_COLLECT_SECONDS, self.collect_orphans)

    async def failed(self) -> None:
        await self._shifts.broken.wait()

    async def stop(self) -> None:
        await self._shifts.close()

    def receive(self, message: object, frames: list[Frame], release: Any) -> None:
        if isinstance(message, Walltime):
            self._set_deadline(message.seconds)
        else:
            self._shifts.receive(message, frames)

    def _start_runner(self, environ: Mapping[str, str]) -> RunnerProcess:
        runner = RunnerProcess(environ, self._gauge)
        runner.marks[pipe.DEADLINE] = self._deadline
        self._runners.add(runner)
        return runner

    def _set_deadline(self, walltime: float | None) -> None:
        if walltime is None:
            self._deadline = pipe.NO_DEADLINE
        else:
            self._deadline = int(1e3 * (self._began + walltime - margin_of(walltime)))
        for runner in self._runners:
            runner.marks[pipe.DEADLINE] = self._deadline

    def _gauge(self, pid: int) -> MemoryGauge:
        spec = self._spec
        return MemoryGauge(pid, spec.memory, share_address_space(pid, spec.workers, spec.memory))
