"""A job's main process: it learns its job, calls the driver, and starts the workers."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import logging
import os
import shutil
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Awaitable
from typing import TYPE_CHECKING

import drmaapool
from drmaapool.backends.values import JobInfo
from drmaapool.jobs.folder import mark_unreachable
from drmaapool.jobs.spec import JobSpec, read_backend
from drmaapool.protocol.messages import HANDLER, Leaving
from drmaapool.system import processes
from drmaapool.worker.environment import fitted_to_node
from drmaapool.worker.in_container import adapt_to_container
from drmaapool.worker.memory import address_space_limit
from drmaapool.worker.nannies import Nannies
from drmaapool.worker.pool_job import PoolJob

if TYPE_CHECKING:
    from drmaapool.protocol.channel import Channel


_DASK_CONFIG = {
    "distributed.worker.http.routes": ["distributed.http.health"],
    "distributed.worker.daemon": False,
}
_POOL_CONFIG = {
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.worker.profile.enabled": False,
}


class CannotStart(Exception):
    """The job has no work to do, for a reason that needs no traceback."""


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # The log's disk may be full.
        print(f"drmaapool: {text}", flush=True)


def read_job(spec: JobSpec) -> JobInfo:
    if spec.version != drmaapool.__version__:
        raise CannotStart(
            f"This job has drmaapool {drmaapool.__version__} and the driver has {spec.version}. "
            "Install the same version for both."
        )
    backend = read_backend(spec.folder)
    job = backend.job_info(os.environ)
    if job is None:
        raise CannotStart(
            f"This does not look like a {backend.name} job. Does `prologue` unset its variables?"
        )
    return job


def import_dask(spec: JobSpec) -> None:
    # dask loads NumPy if it can. This process has no use for it, and NumPy's threads alone can
    # fill a job's address space.
    hidden = "numpy" not in sys.modules
    if hidden:
        sys.modules["numpy"] = None  # type: ignore[assignment]
    importlib.import_module("distributed")
    if hidden:
        del sys.modules["numpy"]
    import dask

    dask.config.set(_DASK_CONFIG)
    if spec.role == "pool":
        dask.config.set(_POOL_CONFIG)
        logging.getLogger("distributed").setLevel(logging.WARNING)


class Agent:
    """Keeps the job's channel, and ends the job when the driver or the batch system says so."""

    def __init__(
        self, spec: JobSpec, job: JobInfo, workers: PoolJob | Nannies, began: float
    ) -> None:
        self._spec = spec
        self._job = job
        self._host = job.host or socket.gethostname()
        self._began = began
        self._workers = workers
        scratch = self._job.scratch
        usable = scratch and os.path.isdir(scratch) and os.access(scratch, os.W_OK)
        self._scratch = tempfile.mkdtemp(prefix="drmaapool-", dir=scratch if usable else None)

    def run(self, loop: asyncio.AbstractEventLoop) -> int:
        """Serve, and return the job's exit status."""
        try:
            import_dask(self._spec)
            return loop.run_until_complete(self.serve())
        finally:
            processes.kill_children()
            shutil.rmtree(self._scratch, ignore_errors=True)

    async def serve(self) -> int:
        from distributed.comm import get_address_host

        from drmaapool.protocol.calling import Caller
        from drmaapool.protocol.dial import DriverUnreachable, dial, read_contact
        from drmaapool.protocol.security import Security

        spec = self._spec
        contact = None
        try:
            contact = await read_contact(spec.folder)
            security = Security(**contact.security)
            arguments = security.get_connection_args("worker")
            address, comm = await dial(contact, self._host, **arguments)
        except DriverUnreachable as error:
            if contact:
                mark_unreachable(spec.folder, self._job.job_id)
            raise CannotStart(str(error)) from None
        limit = address_space_limit() or self._job.memory
        greeting = {
            "op": HANDLER,
            "job_id": self._job.job_id,
            "folder": spec.folder,
            "host": self._host,
            "age": time.monotonic() - self._began,
            "memory": limit and limit // spec.workers,
            "workers": spec.workers,
        }
        caller = Caller(address, arguments, greeting, self._workers.receive)
        host = get_address_host(comm.local_address)

        async def while_connected() -> None:
            _say(f"job {self._job.job_id} on {self._host} joined {address}")
            await self._workers.serve(
                caller.channel,
                address,
                security=security,
                host=host,
                dashboard_address="127.0.0.1:0",
                local_directory=self._scratch,
                death_timeout=600,
            )

        duties = (
            self._wait_for_signal(caller.channel),
            self._stay_connected(caller.serve(comm, while_connected, self._stop)),
            self._wait_for_failure(),
        )
        tasks = [asyncio.ensure_future(duty) for duty in duties]
        status: int = await next(asyncio.as_completed(tasks))
        return status

    async def _stop(self) -> None:
        with contextlib.suppress(Exception):
            await asyncio.wait_for(self._workers.stop(), 5)

    async def _stay_connected(self, serving: Awaitable[None]) -> int:
        from drmaapool.protocol.calling import Refused

        try:
            await serving
        except Refused as refusal:
            raise CannotStart(str(refusal)) from None
        except OSError as error:
            _say(f"the connection to the driver is gone, so this job ends ({error})")
            return 1
        return 0

    async def _wait_for_failure(self) -> int:
        await self._workers.failed()
        _say("a worker has failed, so this job ends")
        return 1

    async def _wait_for_signal(self, channel: Channel) -> int:
        received: asyncio.Queue[signal.Signals] = asyncio.Queue()
        for number in processes.END_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, received.put_nowait, number)
        number = await received.get()
        _say(f"this job was told to end ({number.name})")
        channel.post(Leaving(number.name))
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(channel.flush(), 1)
        return 128 + number


def main(spec_path: str, age: str) -> None:
    """Run the job, which began ``age`` seconds ago, and exit."""
    status = 1
    processes.tune_allocator()
    try:
        began, spec = time.monotonic() - float(age), JobSpec.read(spec_path)
        began -= adapt_to_container(spec)
        job = read_job(spec)
        spec = fitted_to_node(spec, job)
        loop = asyncio.new_event_loop()
        workers: PoolJob | Nannies
        if spec.role == "pool":
            workers = PoolJob(spec, job, began)
            loop.call_soon(workers.collect_orphans)
        else:
            workers = Nannies(spec, job)
        status = Agent(spec, job, workers, began).run(loop)
    except CannotStart as error:
        print(error, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    # dask's threads and exit hooks would hold the job, and its place in the queue, for seconds.
    os._exit(status)
