"""The site's end of ``Cluster(ssh=...)``."""

from __future__ import annotations

import asyncio
from typing import Any

from distributed.core import Status as DaskStatus

from drmaapool.cluster.cluster import Cluster
from drmaapool.cluster.remote import SchedulerClosing, access_to
from drmaapool.errors import Error
from drmaapool.ssh.endpoint import Endpoint
from drmaapool.ssh.messages import Setup
from drmaapool.ssh.service import SiteService
from drmaapool.status import Status
from drmaapool.system.polling import wait_until_async


class ClusterService(SiteService):
    """Holds a `Cluster`, whose methods the driver calls."""

    cluster: Cluster

    def __init__(self, end: Endpoint, setup: Setup) -> None:
        super().__init__(end, setup, for_pool=False)
        self.cluster = cluster = object.__new__(Cluster)
        cluster._set_up(self.options, **setup.arguments)
        self.manager = cluster._manager
        self._ending = False
        cluster._on_close = self._scheduler_closes
        try:
            self.greet(access_to(cluster, setup.arguments["scheduler_options"]))
        except BaseException:
            cluster.close()
            raise

    def status(self) -> Status:
        return self.cluster.status_report()

    def stop_adapting(self) -> None:
        if self.cluster._adapter is not None:
            self.cluster._adapter.stop()

    def close(self) -> None:
        self._ending = True
        self.cluster.close()

    async def run(self) -> None:
        await asyncio.gather(super().run(), self._end_with_scheduler())

    def _scheduler_closes(self) -> None:
        self.cluster._stop_scaling()
        if not self._ending:
            self.end.post_soon(SchedulerClosing())

    async def _end_with_scheduler(self) -> Any:
        await wait_until_async(lambda: self.cluster.status != DaskStatus.running, longest=1)
        raise Error("Its scheduler was closed.")
