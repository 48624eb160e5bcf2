"""The site of ``backend="inline"``, which has no jobs and no scheduler."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping

from drmaapool.backends.registry import INLINE
from drmaapool.cluster.status import status_of_options
from drmaapool.config.options import Options
from drmaapool.errors import Error
from drmaapool.jobs.events import JobJoined
from drmaapool.jobs.folder import new_name
from drmaapool.jobs.hosts import HostPolicy
from drmaapool.jobs.logs import Log, LogFolder
from drmaapool.jobs.scaling import JobLoad, Need, Reason
from drmaapool.jobs.template import shape_of
from drmaapool.needs import Resources
from drmaapool.sites.base import DaskSite
from drmaapool.status import Status


class InlineSite(DaskSite):
    """Its one worker is the driver itself, so the dispatcher has nothing to ask of it."""

    shared = False
    shares_files, workdir = True, os.curdir
    capacity = None
    usual_size = threads = 1

    def __init__(self, options: Options) -> None:
        super().__init__()
        self.name = new_name()
        self._options, self.needs = options, options.needs
        self.shape = shape_of(options.needs)
        self.hosts = HostPolicy()
        self.log = LogFolder(options, self.name) if options.log_dir else Log()

    def scale(
        self, needs: Mapping[Resources, Need], ceiling: int, loads: Mapping[str, JobLoad]
    ) -> dict[str, Reason]:
        return {}

    def room(self, job: JobJoined, shape: Resources) -> int:
        return 0

    def dismiss(self, job_id: str, reason: str) -> None:
        return

    def start_over(self, shape: Resources) -> None:
        return

    def errors(self) -> dict[Resources, Error]:
        return {}

    def status(self, *, brief: bool = False) -> Status:
        status = status_of_options(self._options, INLINE)
        return dataclasses.replace(status, workers=1, summary=self.summary())

    def describe(self) -> str:
        return INLINE

    def summary(self) -> str:
        return "calls run in this process, one at a time"

    def close(self) -> None:
        self.log.close()
