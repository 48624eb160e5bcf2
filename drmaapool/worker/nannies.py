"""A plain cluster's job: a dask process for each worker."""

from __future__ import annotations

import asyncio
import os
from typing import TYPE_CHECKING, Any

from drmaapool.backends.values import JobInfo
from drmaapool.worker.environment import worker_cpus, worker_variables
from drmaapool.worker.messages import Frame
from drmaapool.worker.spec import JobSpec

if TYPE_CHECKING:
    from drmaapool.worker.channel import Channel


class Nannies:
    """The dask workers of one job."""

    def __init__(self, spec_path: str, spec: JobSpec, job: JobInfo) -> None:
        self._spec = spec
        self._job = job
        self._nannies: list[Any] = []

    async def start(self, channel: Channel, address: str, **arguments: Any) -> None:
        from distributed import Nanny

        spec, job = self._spec, self._job
        memory = spec.memory or (job.memory and job.memory // spec.workers)
        for index, name in enumerate(spec.worker_names(job.job_id)):
            nanny = Nanny(
                address,
                name=name,
                nthreads=worker_cpus(spec, job),
                memory_limit=memory or "auto",
                env=worker_variables(spec, job, index, os.environ, threads=1),
                **arguments,
            )
            self._nannies.append(nanny)
        await asyncio.gather(*self._nannies)

    async def finished(self) -> None:
        await asyncio.gather(*(nanny.finished() for nanny in self._nannies))

    async def stop(self) -> None:
        await asyncio.gather(*(nanny.close(timeout=2) for nanny in self._nannies))

    def receive(self, message: object, frames: list[Frame]) -> None:
        """Only a pool's jobs are sent work over the channel."""
