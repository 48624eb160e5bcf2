"""The dask cluster under a pool that submits jobs."""

from __future__ import annotations

import logging

from drmaapool.cluster.base import BaseCluster
from drmaapool.cluster.remote import RemoteCluster, SchedulerAccess
from drmaapool.display import StatusSource
from drmaapool.jobs.manager import JobManager
from drmaapool.limits import check_kept
from drmaapool.sites.base import SiteOwner
from drmaapool.sites.events import Listener
from drmaapool.ssh.mirror import SiteMirror
from drmaapool.status import Status
from drmaapool.units import parse_count, parse_count_or_zero


class SiteCluster(BaseCluster):
    """The scheduler and the relay of a site that submits jobs."""

    def __init__(self, manager: JobManager, listener: Listener) -> None:
        super().__init__(
            lambda: manager, listener=listener, scheduler_options={}, log_level=logging.CRITICAL
        )

    @property
    def workers(self) -> dict[str, str]:
        """The name of each dask worker that runs or is queued, which is its job's id."""
        return {job_id: job_id for job_id in self._manager.active_jobs()}


class _SizedByPool:
    """The pool's work decides the cluster's size, between a floor and a ceiling."""

    _engine: SiteOwner

    def status_report(self) -> Status:
        """The pool's own status."""
        return self._engine.status()

    def _status_source(self) -> StatusSource:
        return self._engine.status_source("Pool")

    def scale(self, n: int) -> None:
        """Keep at least ``n`` workers, with or without work."""
        self.adapt(minimum=n, maximum=max(parse_count_or_zero(n, "n"), self._engine.ceiling))

    def adapt(self, minimum: int = 0, maximum: int | None = None) -> None:
        """Keep at least ``minimum`` workers, and make ``maximum`` the pool's ceiling."""
        floor = check_kept(parse_count_or_zero(minimum, "minimum"))
        ceiling = self._engine.ceiling if maximum is None else parse_count(maximum, "maximum")
        self._engine.set_bounds(floor, max(floor, ceiling))


class PoolCluster(_SizedByPool, SiteCluster):  # type: ignore[misc]
    """A pool's ``cluster``."""

    def __init__(self, manager: JobManager, listener: Listener, engine: SiteOwner) -> None:
        self._engine = engine
        super().__init__(manager, listener)


class RemotePoolCluster(_SizedByPool, RemoteCluster):  # type: ignore[misc]
    """The ``cluster`` of a pool with `ssh`."""

    def __init__(self, mirror: SiteMirror, access: SchedulerAccess, engine: SiteOwner) -> None:
        self._engine = engine
        super().__init__(mirror, access)

    @property
    def workers(self) -> dict[str, str]:
        """The name of each dask worker that runs or is queued, which is its job's id."""
        return {} if self._mirror.link.ended else dict(self._at_site("workers"))
