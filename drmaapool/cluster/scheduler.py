"""Starting dask's scheduler, closed to everyone but the cluster's own processes."""

from __future__ import annotations

import asyncio
import errno
import logging
import socket
import threading
from collections.abc import Mapping
from typing import Any

import dask
from distributed import Scheduler
from distributed.comm import unparse_host_port

from drmaapool.cluster.fleet import Fleet
from drmaapool.cluster.hub import Hub
from drmaapool.cluster.network import LOOPBACK, free_ports
from drmaapool.cluster.tls import security_arguments
from drmaapool.worker.messages import HANDLER
from drmaapool.worker.security import Security
from drmaapool.worker.spec import CONTACT_FILE, Contact

_CONFIG = {
    # HTTP has no keys, and any user of this host can reach loopback: no proxy, no API, no logs.
    "distributed.scheduler.http.routes": ["distributed.http.health", "distributed.http.statics"],
    # The hub notices dead jobs, and is not fooled when the driver itself was stopped.
    "distributed.scheduler.worker-ttl": None,
    # dask's defaults keep an idle driver at several percent of a core.
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "2s",
    "distributed.admin.system-monitor.gil.enabled": False,
}


def restore_dask_defaults() -> None:
    """Undo what leaving a `dask.config.set` block does if distributed was first imported in it."""
    if dask.config.get("distributed.admin.log-length", None) is None:
        for defaults in dask.config.defaults:
            dask.config.update(dask.config.config, defaults, priority="old")


async def start_scheduler(
    fleet: Fleet, hub: Hub, options: Mapping[str, Any]
) -> tuple[Scheduler, Contact]:
    """Start a scheduler on all the fleet's addresses, and tell the jobs where it is."""
    arguments = await asyncio.to_thread(security_arguments, fleet.options.security, fleet.folder)
    security = Security(**arguments)
    protocol = "tls" if security.require_encryption else "tcp"
    hosts = fleet.hosts
    settings = {"dashboard_address": f"{LOOPBACK}:0", **options, "dashboard": False}
    for port in free_ports(hosts.addresses, fleet.options.port):
        addresses = [f"{protocol}://{unparse_host_port(host, port)}" for host in hosts.addresses]
        with dask.config.set(_CONFIG):
            scheduler = Scheduler(
                host=addresses,  # type: ignore[arg-type]
                port=port,
                protocol=protocol,
                security=security,
                **settings,
            )
        scheduler.handlers[HANDLER] = hub.serve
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
    await asyncio.to_thread(fleet.folder.write, CONTACT_FILE, contact.text())
    return scheduler, contact


class _Hush(logging.Filter):
    """Keeps dask's routine chatter off the user's terminal while any cluster is open."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self._levels: list[int] = []

    def filter(self, record: logging.LogRecord) -> bool:
        is_dasks = record.name.partition(".")[0] == "distributed"
        return not is_dasks or record.levelno >= min(self._levels, default=0)

    def add(self, level: int) -> None:
        with self._lock:
            self._levels = [*self._levels, level]
            dask_logger = logging.getLogger("distributed")
            if dask_logger.getEffectiveLevel() > logging.DEBUG:
                # Where the user has set logging up, dask has no handler of its own.
                for handler in (*dask_logger.handlers, *logging.root.handlers):
                    handler.addFilter(self)

    def remove(self, level: int) -> None:
        with self._lock:
            levels = list(self._levels)
            levels.remove(level)
            self._levels = levels


hush = _Hush()
