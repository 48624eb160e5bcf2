"""A site on a dask cluster of the user's, which the pool shares with other work."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from distributed import Client
from distributed.comm import connect

import drmaapool
from drmaapool.cluster.connection import find_keys
from drmaapool.cluster.shared_relay import SharedRelay
from drmaapool.cluster.status import status_of_options
from drmaapool.cluster.waiting import MORE_WORKERS
from drmaapool.config.options import Options
from drmaapool.errors import ConfigError, Error
from drmaapool.jobs.events import JobJoined, JobLost, JobUnreachable
from drmaapool.jobs.folder import new_name
from drmaapool.jobs.hosts import HostPolicy
from drmaapool.jobs.logs import Log, LogFolder
from drmaapool.jobs.scaling import JobLoad, Need, Reason
from drmaapool.jobs.spec import PYTHON_VERSION
from drmaapool.jobs.template import shape_of
from drmaapool.needs import SET_UP, Resources
from drmaapool.protocol.budget import ByteBudget
from drmaapool.protocol.calling import Caller, Refused
from drmaapool.protocol.messages import HANDLER, Dismiss, ForJob, Frame
from drmaapool.sites.base import DaskSite, SiteOwner
from drmaapool.sites.events import SiteClosed
from drmaapool.sites.shift_tasks import CLOSED, ShiftTasks
from drmaapool.status import Status
from drmaapool.system.internals import is_adaptive, revive_offload_thread

_NO_CEILING = 10**9

# The names that a cluster may have for each need, in upper or lower case.
_RESOURCE_NAMES = {
    "gpus": ("gpu", "gpus"),
    "cpus": ("cpu", "cpus", "cores"),
    "memory": ("memory", "mem"),
    "disk": ("disk",),
}

# Text, and not a function: the scheduler may have neither drmaapool nor this Python's bytecode.
_VERSIONS = """(
    "%d.%d" % __import__("sys").version_info[:2],
    __import__("importlib.util").util.find_spec("drmaapool")
    and __import__("drmaapool").__version__,
)"""


class SharedCluster(DaskSite):
    """Submits no job, and leaves the cluster as it found it.

    Attributes:
        cluster: The cluster object, or else the client, that the pool runs on.
    """

    shared = shares_files = True
    capacity = None
    usual_size = _NO_CEILING

    def __init__(self, options: Options) -> None:
        super().__init__()
        self.name = new_name()
        self._options, self.needs = options, options.needs
        self.shape = shape_of(options.needs)
        self.check_shape(self.shape)
        self.hosts = HostPolicy()
        self._workers: dict[str, JobJoined] = {}
        self._names: dict[str, str] = {}
        self._unfit: dict[Resources, str] = {}
        self._label = ""
        self._one_of_several = False
        self._placeholders: list[Any] = []
        self._serving: concurrent.futures.Future[None] | None = None
        revive_offload_thread()
        self._client = _own_client(options)
        try:
            self._address = _address_of(self._client)
            _check_scheduler(self._client)
            self.log = LogFolder(options, self.name) if options.log_dir else Log()
        except BaseException:
            self._client.close()
            raise
        given = options.cluster
        self.cluster = self._client if isinstance(given, str) else getattr(given, "cluster", given)
        self.cluster = given if self.cluster is None else self.cluster

    def start(self, owner: SiteOwner | None = None) -> None:
        """Put a relay in the scheduler, and call it."""
        client, self._one_of_several = self._client, owner is None
        relay = SharedRelay(f"{HANDLER}_{secrets.token_hex(8)}", client.id)

        def arguments(shift: int, shape: Resources) -> str:
            # One string: any Python can unpickle it, and dask does not search it for task keys.
            return f"{relay.name} {shift} {shape.cpus or 0} {int(shape.memory or 0)}"

        tasks = ShiftTasks(client, _portable_shift(), arguments, self.listener)
        client.register_plugin(relay)
        self.threads = sum(client.nthreads().values())
        serving = self._serve(relay.driver_operation)
        self._serving = asyncio.run_coroutine_threadsafe(serving, tasks.loop)
        self._tasks = tasks

    def dask_cluster(self) -> Any:
        return self.cluster

    def status(self, *, brief: bool = False) -> Status:
        status = status_of_options(self._options, self._address)
        return dataclasses.replace(status, workers=self.threads, summary=self.summary())

    def check_shape(self, shape: Resources) -> None:
        for name in ("queue", "ranks", *SET_UP):
            if getattr(shape, name):
                raise ConfigError(
                    f"`{name}` needs jobs of the pool's own, and with `cluster` it submits none. "
                    "Leave out one of the two."
                )

    def room(self, job: JobJoined, shape: Resources) -> int:
        needs = self._dask_resources(shape).items()
        return int(
            min([job.workers, *(job.resources.get(name, 0) // need for name, need in needs)])
        )

    def submit_shifts(self, ids: list[int], label: str, shape: Resources, urgent: bool) -> None:
        self._label = label
        super().submit_shifts(ids, label, shape, urgent)

    def scale(
        self, needs: Mapping[Resources, Need], ceiling: int, loads: Mapping[str, JobLoad]
    ) -> dict[str, Reason]:
        workers = list(self._workers.values())
        threads = self.threads = sum(job.workers for job in workers) or self.threads
        unfit = {
            shape: f"no dask worker has the resources {self._dask_resources(shape)}"
            for shape, need in needs.items()
            if need.waiting and workers and not any(self.room(job, shape) for job in workers)
        }
        for shape in unfit.keys() - self._unfit.keys():
            what = "Some items cannot run at this site" if self._one_of_several else "Items wait"
            self.log.warning(
                f"{what}: {unfit[shape]}. Start workers that declare them, as with "
                "`dask worker --resources`."
            )
        self._unfit = unfit
        waiting, count = sum(need.waiting for need in needs.values()), 0
        if workers and is_adaptive(self.cluster):
            count = max(0, min(waiting, threads, ceiling - threads))
        elif waiting and ceiling and not workers and self._one_of_several:
            # Only a single site gets a shift before it has workers. A cluster may adapt unseen.
            count = 1
        self._actions.append(lambda tasks: self._keep_placeholders(tasks, count))
        return {}

    def dismiss(self, job_id: str, reason: str) -> None:
        """Never called, since `scale` lets no worker go."""

    def errors(self) -> dict[Resources, Error]:
        return {}

    def start_over(self, shape: Resources) -> None:
        """Never called, since there are no `errors`."""

    def describe(self) -> str:
        return self._address

    def summary(self) -> str:
        workers, why = list(self._workers.values()), next(iter(self._unfit.values()), "")
        text = f"dask workers: {len(workers)}, with {sum(job.workers for job in workers)} threads"
        return f"{text} ({why})" if why else text

    def quote_log(self, job_id: str) -> str:
        return "What it printed is in the output of that dask worker."

    def locate_log(self, job_id: str) -> str:
        return f"the output of the dask worker {job_id} and of the others"

    def close(self) -> None:
        try:
            if self._serving is not None and not self._serving.done():
                self._actions.append(lambda _: self._caller.channel.post(Dismiss()))
                self.flush()
                concurrent.futures.wait([self._serving], 10)
                self._serving.cancel()
            (self._tasks or self._client).close()
        finally:
            self.log.close()

    def _dask_resources(self, shape: Resources) -> dict[str, float]:
        """GPUs are always asked for. The other needs are only if some worker declares them."""
        names = {"gpus": "GPU", **self._names}
        return {name: float(need) for kind, name in names.items() if (need := getattr(shape, kind))}

    def _keep_placeholders(self, tasks: ShiftTasks, count: int) -> None:
        """Keep so many tasks that never run, which an adaptive cluster counts as waiting work.

        Real shifts would not do, since dask gives those to the workers that it has at once.
        """
        if tasks.client.status != "running":
            return
        # A restart of the cluster cancels them.
        held = self._placeholders = [each for each in self._placeholders if not each.done()][:count]
        if keys := [tasks.key(self._label, secrets.randbits(62)) for _ in range(count - len(held))]:
            held += tasks.client.map(abs, range(len(keys)), key=keys, resources={MORE_WORKERS: 1})

    async def _serve(self, operation: str) -> None:
        arguments, why = self._client.security.get_connection_args("client"), CLOSED
        greeting = {"op": operation}
        self._caller = Caller(self._address, arguments, greeting, self._receive, ByteBudget())
        try:
            with contextlib.suppress(Refused):
                await self._caller.serve(await connect(self._address, **arguments))
        except Exception as error:
            why = f"The connection to dask's scheduler at {self._address} is gone: {error}"
        self.listener("", SiteClosed(Error(why)), [], None)

    def _pass_on(self, job_id: str | None, message: object, frames: Sequence[Frame]) -> None:
        self._caller.channel.post(ForJob(job_id or "", message), frames)

    def _receive(self, wrapped: ForJob, frames: list[Frame], release: Any) -> None:
        job_id, event = wrapped
        if isinstance(event, JobJoined):
            self._learn_resource_names(event)
            self._workers[job_id] = event
        elif isinstance(event, JobLost | JobUnreachable):
            self._workers.pop(job_id, None)
        self.listener(job_id, event, frames, release)

    def _learn_resource_names(self, job: JobJoined) -> None:
        found = {
            kind: name
            for name in job.resources
            for kind, names in _RESOURCE_NAMES.items()
            if name.lower() in names and kind not in self._names
        }
        if found:
            self._names = self._names | found
            # Shifts now ask for this resource, so the earlier workers' room must be counted again.
            for job_id, known in self._workers.items():
                self.listener(job_id, known, [], None)


def _address_of(client: Client) -> str:
    return str(client.scheduler.address)  # type: ignore[union-attr]


def _own_client(options: Options) -> Client:
    """A new client, so that the pool neither closes the user's nor needs it to stay open."""
    given = options.cluster
    if getattr(given, "asynchronous", False):
        raise ConfigError(
            "A pool would block the event loop that this asynchronous `cluster` runs on. "
            "Open it in a thread, and give it the scheduler's address."
        )
    if str(getattr(given, "status", "")).endswith(("closing", "closed")):
        raise ConfigError(f"cluster={given!r} is closed.")
    if isinstance(given, str):
        address = given
        security = find_keys(given) if isinstance(options.security, bool) else options.security
    elif isinstance(given, Client):
        address, security = _address_of(given), given.security
    else:
        address, security = given.scheduler_address, getattr(given, "security", None)
    try:
        return Client(address, security=security, set_as_default=False, name="drmaapool")
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise ConfigError(
            f"Cannot connect to dask's scheduler at {address}: {error}. Check `cluster`, and for "
            "a tls:// address, `security`."
        ) from None


def _check_scheduler(client: Client) -> None:
    python, version = client.run_on_scheduler(eval, _VERSIONS, {})
    where = f"dask's scheduler at {_address_of(client)}"
    if version != drmaapool.__version__:
        has = f"has drmaapool {version}" if version else "does not have drmaapool"
        raise ConfigError(
            f"{where} {has}. Install drmaapool {drmaapool.__version__} for it and its workers."
        )
    if python != PYTHON_VERSION:
        raise ConfigError(
            f"{where} runs Python {python}, and this process runs Python {PYTHON_VERSION}. "
            "Functions cannot pass between the two: use the same for both."
        )


def _portable_shift() -> Callable[[str], Any]:
    """A shift's task that travels by value, so that a worker without drmaapool can say so."""
    wanted = drmaapool.__version__

    async def shift(arguments: str) -> None:
        import importlib.util

        from distributed import get_worker

        found = importlib.util.find_spec("drmaapool") and importlib.import_module("drmaapool")
        if (version := found and found.__version__) != wanted:
            has = f"has drmaapool {version}" if version else "does not have drmaapool"
            raise ImportError(
                f"dask's worker at {get_worker().address} {has}. "
                f"Install drmaapool {wanted} for every worker."
            )
        from drmaapool.worker.guest import run_shift

        relay, number, cpus, memory = arguments.split()
        await run_shift(relay, int(number), int(cpus) or None, int(memory) or None)

    return shift
