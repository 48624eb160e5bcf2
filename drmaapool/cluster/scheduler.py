"""Starting dask's scheduler, closed to everyone but the cluster's own processes."""

from __future__ import annotations

import asyncio
import contextvars
import errno
import logging
import socket
import threading
from collections.abc import Mapping
from typing import Any

import dask
from distributed import Scheduler
from distributed.comm import unparse_host_port
from distributed.scheduler import TaskState, WorkerState

from drmaapool.cluster import waiting
from drmaapool.cluster.job_connections import JobConnections
from drmaapool.cluster.tls import security_arguments
from drmaapool.jobs.addresses import LOOPBACK, free_ports
from drmaapool.jobs.manager import JobManager
from drmaapool.jobs.spec import CONTACT_FILE, Contact
from drmaapool.protocol.messages import HANDLER
from drmaapool.protocol.security import Security
from drmaapool.system.internals import revive_offload_thread

_CONFIG = {
    # HTTP has no keys, and any user of this host can reach loopback: no proxy, no API, no logs.
    "distributed.scheduler.http.routes": ["distributed.http.health", "distributed.http.statics"],
    # The relay notices dead jobs, and is not fooled when the driver itself was stopped.
    "distributed.scheduler.worker-ttl": None,
    # dask's defaults keep an idle driver at several percent of a core.
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "2s",
    "distributed.admin.system-monitor.gil.enabled": False,
}


_POOL_CONFIG = {
    # Shifts are placed only where there is room, and leave no data. These look at every worker.
    "distributed.scheduler.work-stealing": False,
    "distributed.scheduler.active-memory-manager.start": False,
}


_HEARTBEATS_A_SECOND = 10


class _PoolScheduler(Scheduler):
    """A scheduler whose tasks are shifts."""

    def valid_workers(self, ts: TaskState) -> set[WorkerState] | None:
        """Narrow a shift's choice to the first idle worker that has its resource and a thread.

        dask would compare every worker, by how long its tasks have taken so far. That takes
        milliseconds with thousands, and puts a shift behind short ones while a worker that runs
        long ones has room. Filling workers in order also lets spare jobs fall idle, and go.
        """
        needs = ts.resource_restrictions
        for ws in self.idle.values() if needs and not ts.worker_restrictions else ():
            if len(ws.processing) < ws.nthreads and needs and needs.keys() <= ws.resources.keys():
                return {ws}
        return super().valid_workers(ts)

    def heartbeat_worker(self, **details: Any) -> dict[str, Any]:
        """Ask for fewer heartbeats than dask's 200 a second. Here they only feed the dashboard."""
        answer = super().heartbeat_worker(**details)
        if "heartbeat-interval" in answer:
            answer["heartbeat-interval"] = max(1.0, len(self.workers) / _HEARTBEATS_A_SECOND)
        return answer


def restore_dask_defaults() -> None:
    """Undo what leaving a `dask.config.set` block does if distributed was first imported in it."""
    if dask.config.get("distributed.admin.log-length", None) is None:
        for defaults in dask.config.defaults:
            dask.config.update(dask.config.config, defaults, priority="old")


async def start_scheduler(
    manager: JobManager, connections: JobConnections, options: Mapping[str, Any], *, for_pool: bool
) -> tuple[Scheduler, Contact]:
    """Start a scheduler on all the manager's addresses, and tell the jobs where it is."""
    revive_offload_thread()
    arguments = await asyncio.to_thread(
        security_arguments, manager.options.security, manager.folder
    )
    security = Security(**arguments)
    protocol = "tls" if security.require_encryption else "tcp"
    hosts = manager.addresses
    settings = {"dashboard_address": f"{LOOPBACK}:0", **options, "dashboard": False}
    for port in free_ports(hosts.addresses, manager.options.port):
        addresses = [f"{protocol}://{unparse_host_port(host, port)}" for host in hosts.addresses]
        with dask.config.set(_CONFIG | (_POOL_CONFIG if for_pool else {})):
            scheduler = (_PoolScheduler if for_pool else waiting.Scheduler)(
                host=addresses,  # type: ignore[arg-type]
                port=port,
                protocol=protocol,
                security=security,
                **settings,
            )
        scheduler.handlers[HANDLER] = connections.relay.serve
        scheduler.add_plugin(connections)
        connections.scheduler = scheduler
        try:
            await scheduler
            break
        except RuntimeError as error:
            if getattr(error.__cause__, "errno", None) != errno.EADDRINUSE:
                raise
    if hosts.name:
        addresses.insert(0, f"{protocol}://{hosts.name}:{port}")
    if scheduler.contact_address:
        addresses.insert(0, f"{protocol}://{scheduler.contact_address.rpartition('://')[2]}")
    contact = Contact(addresses, socket.gethostname(), arguments)
    await asyncio.to_thread(manager.folder.write, CONTACT_FILE, contact.text(), patient=True)
    return scheduler, contact


# A scheduler has these log from any thread in which the garbage collector runs.
_GC_LOGGERS = ("distributed.gc", "distributed.utils_perf")
# What dask raises, and tornado logs, when a TLS handshake fails after the scheduler has closed.
_LATE_HANDSHAKE = "invalid operation on non-started TCPListener"


class _DaskLogFilter(logging.Filter):
    """Keeps the routine chatter of our own schedulers and clients off the user's terminal.

    dask's loggers are shared by every cluster in the process, so a record is known as ours by the
    thread or the task that logs it.
    """

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self._levels: list[int] = []
        self._thread = threading.local()
        self._task_level = contextvars.ContextVar("level", default=0)

    def filter(self, record: logging.LogRecord) -> bool:
        level = max(getattr(self._thread, "level", 0), self._task_level.get())
        if record.name.partition(".")[0] != "distributed":
            return not (level and record.exc_info and str(record.exc_info[1]) == _LATE_HANDSHAKE)
        if record.name in _GC_LOGGERS:
            return record.levelno >= min(self._levels, default=0)
        return record.levelno >= level

    def claim(self, level: int, *, whole_thread: bool) -> None:
        """Hide what this task, and all that it starts, logs below ``level``."""
        self._task_level.set(level)
        if whole_thread:
            self._thread.level = level

    def add(self, level: int) -> None:
        with self._lock:
            self._levels = [*self._levels, level]
            dask_logger = logging.getLogger("distributed")
            if dask_logger.getEffectiveLevel() > logging.DEBUG:
                # Where the user has set logging up, dask has no handler of its own.
                for handler in (*dask_logger.handlers, *logging.root.handlers):
                    handler.addFilter(self)
                logging.getLogger("tornado.application").addFilter(self)

    def remove(self, level: int) -> None:
        with self._lock:
            levels = list(self._levels)
            levels.remove(level)
            self._levels = levels


dask_log_filter = _DaskLogFilter()
