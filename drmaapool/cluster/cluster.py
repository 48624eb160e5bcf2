"""`Cluster`: a dask cluster object whose workers are batch jobs."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from drmaapool.cluster.base import BaseCluster
from drmaapool.cluster.fleet import Fleet
from drmaapool.options import load_options

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from drmaapool.options import ClusterOptions


class Cluster(BaseCluster):
    """A dask cluster whose workers are batch jobs."""

    def __init__(
        self,
        n_workers: int = 0,
        *,
        scheduler_options: Mapping[str, Any] | None = None,
        **options: Unpack[ClusterOptions],
    ) -> None:
        fleet = Fleet(load_options(options, for_pool=False), "cluster")
        self._fleet = fleet
        self.scale(n_workers)
        super().__init__(
            fleet, listener=None, scheduler_options=scheduler_options or {}, log_level=logging.ERROR
        )

    def scale(self, n: int) -> None:
        """Ask for ``n`` workers."""
        jobs = math.ceil(n / self._fleet.options.workers_per_job)
        with self._fleet.changing() as ledger:
            ledger.want(self._fleet.shape, jobs, jobs)
