"""A dask cluster object whose scheduler is at a site, and is reached through tunnels."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import shutil
import socket
import tempfile
import threading
from pathlib import Path
from typing import Any, NamedTuple

from dask.utils import parse_timedelta
from distributed import Client
from distributed.comm import get_address_host_port
from distributed.core import Status as DaskStatus
from distributed.core import rpc
from distributed.deploy import Cluster as DaskCluster
from distributed.utils import Log, Logs

from drmaapool.cluster import connection
from drmaapool.cluster.amounts import job_of
from drmaapool.cluster.base import BaseCluster, client_of
from drmaapool.cluster.dashboard import link_to
from drmaapool.cluster.waiting import WaitTimeout
from drmaapool.display import HasPanel
from drmaapool.errors import Error
from drmaapool.jobs.addresses import LOOPBACK
from drmaapool.jobs.job import Job
from drmaapool.jobs.logs import read_log
from drmaapool.jobs.spec import Contact
from drmaapool.protocol.security import Security
from drmaapool.ssh.link import NoAnswer
from drmaapool.ssh.mirror import SiteMirror
from drmaapool.ssh.tunnels import Address
from drmaapool.system.files import write_atomically
from drmaapool.system.internals import DaskClusterInternals
from drmaapool.system.polling import wait_until_async

_CLIENT_KEYS = ("tls_ca_file", "tls_client_key", "tls_client_cert")
# For how many seconds a call that should be quick waits for the site.
_PATIENCE = 60.0
# The same, where the last report will do.
_REFRESH = 5.0


class SchedulerAccess(NamedTuple):
    """How to reach a site's scheduler.

    Attributes:
        security: Arguments for a client's ``Security``, with the keys as text.
        dashboard: ``None`` if there is none.
    """

    protocol: str
    address: Address
    security: dict[str, Any]
    dashboard: Address | None
    prefix: str


class SchedulerClosing(NamedTuple):
    """A `Cluster`'s scheduler is closing, at a client's request or by its idle timeout."""


def access_to(cluster: Any, scheduler_options: dict[str, Any]) -> SchedulerAccess:
    """At the site: what the driver needs to reach this cluster."""
    assert isinstance(cluster, BaseCluster)
    given, server = cluster._contact.security, cluster.scheduler.http_server
    security = {name: given[name] for name in given if not name.endswith(("_key", "_cert"))}
    security |= {name: Path(given[name]).read_text() for name in _CLIENT_KEYS if name in given}
    dashboard = None if scheduler_options.get("dashboard") is False else (LOOPBACK, server.port)  # type: ignore[attr-defined]
    address, prefix = cluster.scheduler_address, scheduler_options.get("http_prefix") or "/"
    protocol = address.partition("://")[0]
    return SchedulerAccess(protocol, get_address_host_port(address), security, dashboard, prefix)


class RemoteCluster(HasPanel, DaskClusterInternals, DaskCluster):
    """What a plain cluster and a pool's cluster share when the scheduler is on a login node.

    Args:
        dashboard_port: Where to serve the dashboard on this machine, if that port is free.
    """

    def __init__(
        self, mirror: SiteMirror, access: SchedulerAccess, dashboard_port: int = 0
    ) -> None:
        self._mirror, self._access, self._pid = mirror, access, os.getpid()
        self._connection_files: dict[str, Contact] = {}
        self._key_folder = ""
        self._disconnecting = threading.Lock()
        self._connecting: asyncio.Future[None] | None = None
        self._dashboard_port, self._address = 0, ""
        self.security = Security(**access.security)
        super().__init__(quiet=True, name=mirror.name)  # type: ignore[no-untyped-call]
        if mirror.link.ended is not None:
            self.status = DaskStatus.closed
            return
        self._dashboard_port = self._tunnel_to_dashboard(dashboard_port)
        self._address = f"{access.protocol}://{LOOPBACK}:{mirror.link.tunnel(access.address)}"
        self._start_loop()
        self.sync(self._connect)  # type: ignore[no-untyped-call]

    @property
    def scheduler_address(self) -> str:
        """An address on this machine's loopback that leads to the scheduler."""
        return self._address

    @property
    def dashboard_link(self) -> str:
        """Where dask's dashboard is, on this machine's loopback. It loads at the first visit."""
        if not self._dashboard_port:
            return ""
        self._mirror.link.tell("call_cluster", "dashboard_link", (), {})
        return link_to(LOOPBACK, self._dashboard_port, self._access.prefix)

    def jobs(self) -> list[Job]:
        """Every job so far, in the order submitted, with its state and the reason for it."""
        self._refresh()
        return self._mirror.jobs()

    def job_script(self) -> str:
        """The script that each job runs, headed by how it is submitted."""
        return str(self._at_site("job_script"))

    def wait_for_workers(self, n_workers: int, timeout: float | None = None) -> None:
        """Wait until so many workers have connected, with the errors of `Cluster`'s method."""
        seconds = parse_timedelta(timeout) if timeout else math.inf
        patience = seconds + _REFRESH if seconds < threading.TIMEOUT_MAX else None
        try:
            self._at_site("wait_for_workers", n_workers, timeout, patience=patience)
        except NoAnswer:
            why = self._mirror.link.trouble or "the site does not answer"
            raise WaitTimeout(
                f"No word of {n_workers} workers after {seconds:g} s; {why}."
            ) from None

    def get_logs(self, cluster: bool = True, scheduler: bool = True, workers: Any = True) -> Logs:
        """The driver's log, the scheduler's, and that of each job that has started, by its id.

        Without a connection they are this machine's copies, and the scheduler's is left out.
        """
        logs, path, link = Logs(), self._mirror.log.job_log, self._mirror.link
        if not isinstance(workers, bool):
            workers = [workers] if isinstance(workers, str) else list(workers or ())
        if cluster:
            logs["Cluster"] = Log(read_log(path("driver")))
        if self.status == DaskStatus.running and not (link.ended or link.trouble):
            logs.update(self._at_site("get_logs", False, scheduler, workers))
        elif workers:
            jobs = [job.id for job in self.jobs() if job.started or job.host]
            if workers is not True:
                known = self.scheduler_info["workers"]
                chosen = {job_of(known.get(each, {}).get("name", each), jobs) for each in workers}
                jobs = [job for job in jobs if job in chosen]
            logs.update({job: Log(read_log(path(job))) for job in jobs})
        return logs

    def get_client(self) -> Client:
        """A dask client for this cluster, with its keys."""
        return client_of(self)

    def write_connection_file(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `drmaapool.connect` on this machine. `close` removes it."""
        self._require_open()
        self._key_folder = self._key_folder or tempfile.mkdtemp(prefix="drmaapool-keys-")
        security = dict(self._access.security)
        for name in security.keys() & set(_CLIENT_KEYS):
            write_atomically(key := os.path.join(self._key_folder, name), security[name])
            security[name] = key
        path = os.path.abspath(os.path.expanduser(path))
        contact = Contact([self._address], socket.gethostname(), security)
        connection.write_file(path, contact)
        self._connection_files[path] = contact

    def close(self, timeout: float | None = None) -> Any:
        """End every job and stop the scheduler."""
        if self.asynchronous:  # `Client.shutdown` awaits this on the cluster's loop.
            return asyncio.to_thread(self.close)
        try:
            self.disconnect()
        finally:
            self._close_site()
        return None

    def disconnect(self) -> None:
        """Close what this object has opened on this machine, and leave the site as it is."""
        if os.getpid() != self._pid:
            self.status = DaskStatus.closed
            return
        with self._disconnecting:
            if self.status == DaskStatus.closed:
                return
            DaskCluster.close(self)
            self._stop_loop()
            for path, contact in self._connection_files.items():
                connection.remove_file(path, contact)
            if self._key_folder:
                shutil.rmtree(self._key_folder, ignore_errors=True)

    def _expect_end(self) -> None:
        """Call this before clients lose the scheduler. They then close, and do not dial again."""
        if self.status == DaskStatus.running:
            self.status = DaskStatus.closing

    def _close_site(self) -> None:
        self._mirror.link.close()

    def _at_site(
        self, name: str, *arguments: object, patience: float | None = _PATIENCE, **keywords: object
    ) -> Any:
        """Call a method of the site's own cluster object, or read an attribute of it."""
        self._require_open()
        try:
            ask = self._mirror.link.ask
            return ask("call_cluster", name, arguments, keywords, timeout=patience)
        except Error as error:
            raise self._mirror.localized(error) from None

    def _refresh(self) -> None:
        """Have the site report now, since what dask has seen may be ahead of its last report."""
        if not (self._mirror.link.trouble or self._mirror.link.ended or os.getpid() != self._pid):
            with contextlib.suppress(Error):
                ask = self._mirror.link.ask
                ask("call_cluster", "name", (), {}, timeout=_REFRESH, until_break=True)

    def _require_open(self) -> None:
        if self.status in (DaskStatus.closing, DaskStatus.closed):
            raise RuntimeError("The cluster is closed. Make a new one.")

    def _tunnel_to_dashboard(self, port: int) -> int:
        if self._access.dashboard is None:
            return 0
        with contextlib.suppress(OSError):
            return self._mirror.link.tunnel(self._access.dashboard, port)
        self._mirror.log.warning(f"Port {port} is in use, so the dashboard gets another.")
        return self._mirror.link.tunnel(self._access.dashboard)

    async def _connect(self) -> None:
        arguments = self.security.get_connection_args("client")
        self.scheduler_comm = rpc(self._address, connection_args=arguments)
        if self._mirror.link.trouble:
            self.status = DaskStatus.running
            self._connecting = asyncio.ensure_future(self._connect_after_break())
        else:
            await self._start_dask_part()

    async def _connect_after_break(self) -> None:
        while self._mirror.link.ended is None:
            await wait_until_async(lambda: not self._mirror.link.trouble)
            with contextlib.suppress(OSError):
                return await self._start_dask_part()

    async def _ensure_closed(self) -> None:
        if self._connecting is not None:
            self._connecting.cancel()
        await self._close_dask_part()
