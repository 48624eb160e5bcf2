"""``pool.map`` on any batch system, through DRMAA and dask."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from drmaapool.errors import (
    ConfigError,
    Error,
    ItemCrashed,
    ItemTimeout,
    SubmitError,
    WorkerStartError,
)

if TYPE_CHECKING:
    from drmaapool.backends import job_info
    from drmaapool.backends.base import Backend
    from drmaapool.backends.values import JobInfo
    from drmaapool.cluster.cluster import Cluster
    from drmaapool.cluster.connection import connect
    from drmaapool.needs import Resources, resources
    from drmaapool.pool.checkpoint import Checkpoint
    from drmaapool.pool.executor import Executor
    from drmaapool.pool.pool import Pool
    from drmaapool.worker.launch import launch

__version__ = "0.1.0"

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
    "Resources",
    "SubmitError",
    "WorkerStartError",
    "connect",
    "job_info",
    "launch",
    "resources",
]

# Imported on first use, so that `import drmaapool` is quick and a job can do without dask.
_HOMES = {
    "Backend": "backends.base",
    "Checkpoint": "pool.checkpoint",
    "Cluster": "cluster.cluster",
    "Executor": "pool.executor",
    "JobInfo": "backends.values",
    "Pool": "pool.pool",
    "Resources": "needs",
    "connect": "cluster.connection",
    "job_info": "backends",
    "launch": "worker.launch",
    "resources": "needs",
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
