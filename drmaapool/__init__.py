"""``pool.map`` on any batch system, through DRMAA and dask."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from drmaapool.errors import (
    ConfigError,
    Error,
    ItemCrashed,
    ItemTimeout,
    Requeue,
    RunStopped,
    SubmitError,
    TooManyFailures,
    WorkerStartError,
)
from drmaapool.sources.loaded import LOADED as _LOADED
from drmaapool.sources.tracebacks import keep_script as _keep_script

if TYPE_CHECKING:
    from drmaapool.backends import job_info
    from drmaapool.backends.base import Backend
    from drmaapool.backends.values import JobInfo
    from drmaapool.checkpoint import Checkpoint
    from drmaapool.cluster.cluster import Cluster
    from drmaapool.cluster.connection import connect
    from drmaapool.needs import Resources, resources
    from drmaapool.pool.executor import Executor
    from drmaapool.pool.failed_items import failure_of
    from drmaapool.pool.pool import Pool
    from drmaapool.pool.record.lines import load_report
    from drmaapool.ranks.launch import launch
    from drmaapool.worker.walltime import time_left

__version__ = "0.2.0"

__all__ = [
    "Backend",
    "Checkpoint",
    "Cluster",
    "ConfigError",
    "Error",
    "Executor",
    "ItemCrashed",
    "ItemTimeout",
    "JobInfo",
    "Pool",
    "Requeue",
    "Resources",
    "RunStopped",
    "SubmitError",
    "TooManyFailures",
    "WorkerStartError",
    "connect",
    "failure_of",
    "job_info",
    "launch",
    "load_report",
    "resources",
    "time_left",
]

# This cannot wait for a pool: by then a module's file may have been edited.
_LOADED.watch()
_keep_script()

# Imported on first use, so that `import drmaapool` is quick and a job can do without dask.
_HOMES = {
    "Backend": "backends.base",
    "Checkpoint": "checkpoint",
    "Cluster": "cluster.cluster",
    "Executor": "pool.executor",
    "JobInfo": "backends.values",
    "Pool": "pool.pool",
    "Resources": "needs",
    "connect": "cluster.connection",
    "failure_of": "pool.failed_items",
    "job_info": "backends",
    "launch": "ranks.launch",
    "load_report": "pool.record.lines",
    "resources": "needs",
    "time_left": "worker.walltime",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "notebook":
            return importlib.import_module("drmaapool.notebook")
        if name not in _HOMES:
            raise AttributeError(f"module 'drmaapool' has no attribute {name!r}")
        value = globals()[name] = getattr(
            importlib.import_module(f"drmaapool.{_HOMES[name]}"), name
        )
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
