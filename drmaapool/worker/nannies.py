"""A plain cluster's job: a dask process for each worker."""

from __future__ import annotations

import asyncio
import functools
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from drmaapool.backends.values import JobInfo
from drmaapool.jobs.spec import THREAD_VARIABLES, JobSpec
from drmaapool.protocol.messages import Frame, Ready
from drmaapool.sources.ship.unpack import unpack_stored
from drmaapool.worker.environment import worker_cpus, worker_variables
from drmaapool.worker.memory import address_space_limit

if TYPE_CHECKING:
    from drmaapool.protocol.channel import Channel

_OWN_MEMORY = 128 * 1024**2
_PRE_SPAWN = "distributed.nanny.pre-spawn-environ"


def worker_memory(spec: JobSpec, job: JobInfo) -> int | None:
    """One worker's memory: what was asked, else its share of what the site granted."""
    granted = job.memory or address_space_limit()
    if spec.memory or not granted:
        return spec.memory
    return (granted - min(_OWN_MEMORY, granted // 4)) // spec.workers


def _configure(config: Mapping[str, Any], prefix: str = "") -> None:
    """Set each value by itself. A nanny would let a nested mapping replace a whole section."""
    import dask

    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            _configure(value, f"{prefix}{key}.")
        else:
            dask.config.set({f"{prefix}{key}": value})


class Nannies:
    """The dask workers of one job. While the job lasts, it has them all."""

    def __init__(self, spec: JobSpec, job: JobInfo) -> None:
        self._spec = spec
        self._job = job
        self._makers: list[Callable[[], Any]] = []
        self._nannies: list[Any] = []
        self._stopping = False
        self._starting: asyncio.Future[None] | None = None
        self._started = asyncio.Event()

    async def serve(self, channel: Channel, address: str, **arguments: Any) -> None:
        """Start the workers, unless they run. They do not depend on the channel's connection."""
        self._starting = self._starting or asyncio.ensure_future(self._start(address, arguments))
        await asyncio.shield(self._starting)
        channel.post(Ready())
        await asyncio.Event().wait()

    async def _start(self, address: str, arguments: dict[str, Any]) -> None:
        from distributed import Nanny
        from distributed.utils import import_term

        spec, job = self._spec, self._job
        (await asyncio.to_thread(unpack_stored, spec.folder)).enter()
        self._prepare_environment()
        arguments["nthreads"] = worker_cpus(spec, job)
        arguments["memory_limit"] = worker_memory(spec, job) or "auto"
        if "interface" in spec.worker_options:
            del arguments["host"]
        arguments |= spec.worker_options
        _configure(arguments.pop("config", None) or {})
        if "worker_class" in arguments:
            arguments["worker_class"] = import_term(arguments["worker_class"])
        if "local_directory" in spec.worker_options:
            folder = os.path.expandvars(arguments["local_directory"])
            arguments["local_directory"] = os.path.expanduser(folder)
        for index, name in enumerate(spec.worker_names(job.job_id)):
            env = worker_variables(spec, job, index, os.environ, threads=1)
            self._makers.append(functools.partial(Nanny, address, name=name, env=env, **arguments))
        self._nannies = [make() for make in self._makers]
        try:
            await asyncio.gather(*self._nannies)
        except RuntimeError as error:
            # The driver quotes the end of the log, where dask only says "Nanny failed to start".
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            raise RuntimeError(f"dask's worker failed to start: {cause!r}") from error
        self._started.set()

    async def failed(self) -> None:
        await self._started.wait()
        await asyncio.gather(*map(self._keep, range(len(self._nannies))))

    async def stop(self) -> None:
        self._stopping = True
        await asyncio.gather(*(nanny.close(timeout=2) for nanny in self._nannies))

    def receive(self, message: object, frames: list[Frame], release: Any) -> None:
        """Only a pool's jobs are sent work over the channel."""

    async def _keep(self, index: int) -> None:
        """Start a worker again that a client has retired: the job's place is paid for."""
        while True:
            await self._nannies[index].finished()
            # If it was the driver that retired it, a message to stop is on its way.
            await asyncio.sleep(1)
            if self._stopping:
                return
            self._nannies[index] = self._makers[index]()
            await self._nannies[index]

    def _prepare_environment(self) -> None:
        """Set what libraries read as they load, which is before a nanny's ``env`` applies."""
        import dask

        # dask's threads are the parallelism, unless `env` or `prologue` says otherwise.
        for name in THREAD_VARIABLES:
            os.environ.setdefault(name, "1")
        if address_space_limit():
            # glibc would reserve 64 MB of that space for each thread.
            os.environ.setdefault("MALLOC_ARENA_MAX", "1")
        defaults = dask.config.get(_PRE_SPAWN)
        dask.config.set({_PRE_SPAWN: {k: v for k, v in defaults.items() if k not in os.environ}})
