"""A site in the driver: a scheduler of the pool's own, and the jobs that it submits."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from drmaapool.cluster.status import status_of_jobs
from drmaapool.config.options import Options
from drmaapool.errors import Error
from drmaapool.jobs.events import JobJoined
from drmaapool.jobs.job import Job
from drmaapool.jobs.manager import JobManager
from drmaapool.jobs.scaling import Goal, JobLoad, Need, Reason
from drmaapool.jobs.template import dask_resource
from drmaapool.needs import Resources
from drmaapool.protocol.messages import Frame
from drmaapool.sites.base import DaskSite, SiteOwner
from drmaapool.sites.events import SiteClosed
from drmaapool.status import Status

if TYPE_CHECKING:
    from drmaapool.cluster.base import BaseCluster

DEFAULT_SIZE = 32
# A queued job that is no longer needed is cancelled after this many seconds.
_QUEUED_IDLE_TIMEOUT = 30.0


class OwnJobs(DaskSite):
    """Jobs are submitted from the start. They can connect once `start` has been called."""

    shared = False
    shares_files = True
    _cluster: BaseCluster | None = None

    def __init__(self, options: Options) -> None:
        super().__init__()
        self.manager = manager = JobManager(options, "pool")
        self.shape, self.hosts, self.log = manager.shape, manager.hosts, manager.logs
        self.name, self.folder, self.needs = manager.name, manager.folder, options.needs
        self.fills_node = manager.template.fills_node(self.shape)
        manager.template.unrounded = lambda shape: self.unrounded(shape)
        self.workdir = os.getcwd()
        self.capacity = manager.backend.capacity()
        self.usual_size = manager.template.room or (self.capacity or [DEFAULT_SIZE])[0]
        manager.listeners.append(lambda job_id, event: self.listener(job_id, event, [], None))

    def start(self, owner: SiteOwner | None = None) -> None:
        """Import dask and start the scheduler."""
        from distributed import Client

        from drmaapool.sites.pool_cluster import PoolCluster, SiteCluster
        from drmaapool.sites.shift_tasks import CLOSED, ShiftTasks
        from drmaapool.worker.pool_job import run_shift

        if owner is None:
            cluster = SiteCluster(self.manager, self.listener)
        else:
            cluster = PoolCluster(self.manager, self.listener, owner)
        self._cluster, self._connections = cluster, cluster._connections
        cluster._on_close = lambda: self.listener("", SiteClosed(Error(CLOSED)), [], None)
        client = Client(cluster, set_as_default=False, name="drmaapool", timeout=600)
        self._tasks = ShiftTasks(client, run_shift, lambda shift, _: shift, self.listener)

    def dask_cluster(self) -> BaseCluster | None:
        return self._cluster

    def status(self, *, brief: bool = False) -> Status:
        return status_of_jobs(self.manager, brief=brief)

    def room(self, job: JobJoined, shape: Resources) -> int:
        return job.workers if job.shape == shape else 0

    def scale(
        self, needs: Mapping[Resources, Need], ceiling: int, loads: Mapping[str, JobLoad]
    ) -> dict[str, Reason]:
        most, timeout = self.manager.template.most_jobs(ceiling), self.manager.options.idle_timeout
        goal = Goal(needs, most, timeout, min(_QUEUED_IDLE_TIMEOUT, timeout), ceiling)
        return self.manager.scale(goal, loads)

    def dismiss(self, job_id: str, reason: str) -> None:
        self.manager.release(job_id, reason)
        self._actions.append(lambda _: self._connections.dismiss(job_id))

    def errors(self) -> dict[Resources, Error]:
        return self.manager.errors()

    def start_over(self, shape: Resources) -> None:
        self.manager.start_over(shape)

    def describe(self) -> str:
        return self.manager.backend.name

    def summary(self) -> str:
        return self.manager.summary()

    def jobs(self) -> list[Job]:
        return self.manager.jobs()

    def keep_logs(self) -> None:
        self.manager.keep_logs()

    def quote_log(self, job_id: str) -> str:
        return self.manager.logs.quote(job_id)

    def locate_log(self, job_id: str) -> str:
        return f"{self.manager.logs.job_log(job_id)} and the other jobs' logs"

    def close(self) -> None:
        try:
            if self._tasks is not None:
                self._tasks.close()
            if self._cluster is not None:
                self._cluster.close()
        finally:
            self.manager.close()

    def _dask_resources(self, shape: Resources) -> dict[str, float]:
        return {dask_resource(shape): 1}

    def _pass_on(self, job_id: str | None, message: object, frames: Sequence[Frame]) -> None:
        self._connections.relay.send(job_id, message, frames)
