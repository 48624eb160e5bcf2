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
from typing import TYPE_CHECKING

import drmaapool
from drmaapool.backends.values import JobInfo
from drmaapool.worker import processes
from drmaapool.worker.crew import Crew
from drmaapool.worker.memory import address_space_limit
from drmaapool.worker.messages import HANDLER, PING_SECONDS, Dismiss, Leaving, Ping, Ready
from drmaapool.worker.nannies import Nannies
from drmaapool.worker.spec import JobSpec, read_backend

if TYPE_CHECKING:
    from drmaapool.worker.channel import Channel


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


def _read_job(spec: JobSpec) -> JobInfo:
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


def _import_dask(spec: JobSpec) -> None:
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

    def __init__(self, spec_path: str, began: float) -> None:
        self._spec = spec = JobSpec.read(spec_path)
        self._job = _read_job(spec)
        self._host = self._job.host or socket.gethostname()
        self._began = began
        self._workers = (Crew if spec.role == "pool" else Nannies)(spec_path, spec, self._job)
        scratch = self._job.scratch
        usable = scratch and os.path.isdir(scratch) and os.access(scratch, os.W_OK)
        self._scratch = tempfile.mkdtemp(prefix="drmaapool-", dir=scratch if usable else None)

    def run(self) -> int:
        """Serve, and return the job's exit status."""
        try:
            _import_dask(self._spec)
            return asyncio.new_event_loop().run_until_complete(self._serve())
        finally:
            processes.kill_children()
            shutil.rmtree(self._scratch, ignore_errors=True)

    async def _serve(self) -> int:
        from distributed.comm import get_address_host

        from drmaapool.worker.channel import Channel
        from drmaapool.worker.dial import DriverUnreachable, dial, read_contact
        from drmaapool.worker.security import Security

        spec = self._spec
        try:
            contact = await read_contact(spec.folder)
            security = Security(**contact.security)
            arguments = security.get_connection_args("worker")
            address, comm = await dial(contact, self._host, **arguments)
        except DriverUnreachable as error:
            raise CannotStart(str(error)) from None
        limit = address_space_limit() or self._job.memory
        await comm.write(
            {
                "op": HANDLER,
                "reply": False,
                "folder": spec.folder,
                "job_id": self._job.job_id,
                "host": self._host,
                "age": time.monotonic() - self._began,
                "memory": limit and limit // spec.workers,
            }
        )
        channel = Channel(comm)
        try:
            welcome, _ = await channel.receive()
        except OSError:
            raise CannotStart(f"The driver at {address} hung up before it took this job.") from None
        if welcome.refusal:
            raise CannotStart(welcome.refusal)
        print(f"drmaapool: job {self._job.job_id} on {self._host} joined {address}", flush=True)

        async def work() -> int:
            await self._workers.start(
                channel,
                address,
                security=security,
                host=get_address_host(comm.local_address),
                dashboard_address="127.0.0.1:0",
                local_directory=self._scratch,
                death_timeout=600,
            )
            await channel.send(Ready())
            await self._workers.finished()
            return 0

        duties = (self._wait_for_signal(channel), self._listen(channel), _ping(channel), work())
        tasks = [asyncio.ensure_future(duty) for duty in duties]
        status: int = await next(asyncio.as_completed(tasks))
        if tasks[-1].done():
            print("drmaapool: dask's worker has stopped, so this job ends", flush=True)
        if status == 0:
            with contextlib.suppress(Exception):
                await asyncio.wait_for(self._workers.stop(), 5)
        return status

    async def _listen(self, channel: Channel) -> int:
        try:
            while True:
                message, frames = await channel.receive()
                if isinstance(message, Dismiss):
                    return 0
                self._workers.receive(message, frames)
                del frames
        except OSError as error:
            why = error.__cause__ or error
            print(f"drmaapool: the connection to the driver is gone, so this job ends ({why})")
        return 1

    async def _wait_for_signal(self, channel: Channel) -> int:
        received: asyncio.Queue[signal.Signals] = asyncio.Queue()
        for number in processes.END_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, received.put_nowait, number)
        number = await received.get()
        print(f"drmaapool: this job was told to end ({number.name})", flush=True)
        await channel.send(Leaving(number.name))
        return 128 + number


async def _ping(channel: Channel) -> int:
    while True:
        await asyncio.sleep(PING_SECONDS)
        await channel.send(Ping())


def main(spec_path: str, age: str) -> None:
    """Run the job, which began ``age`` seconds ago, and exit."""
    status = 1
    processes.use_one_arena()
    try:
        status = Agent(spec_path, time.monotonic() - float(age)).run()
    except CannotStart as error:
        print(error, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    sys.stderr.flush()
    # dask's threads and exit hooks would hold the job, and its place in the queue, for seconds.
    os._exit(status)
