"""What a job's main process does differently inside a container."""

from __future__ import annotations

import os
import resource
import sys
import time
from importlib.machinery import ModuleSpec, PathFinder

from drmaapool.jobs.container import LAST_PACKAGES, RUNTIME_ADDRESS_SPACE
from drmaapool.jobs.spec import CONTAINER_VARIABLE, OVERHEAD, JobSpec
from drmaapool.worker.memory import address_space_limit


class _DriversDask:
    """Finds dask and its needs among the driver's packages, whatever versions the image has.

    It is not an entry of the import path, which runners take on.
    """

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return None if path else PathFinder.find_spec(name, [LAST_PACKAGES])


def adapt_to_container(spec: JobSpec) -> float:
    """Prepare this process, if it is in a container. Return the seconds that took to start."""
    if not spec.path_last:
        return 0.0
    if spec.role == "pool":
        sys.meta_path.insert(0, _DriversDask)
    if spec.memory and (limit := address_space_limit()):
        # The part that was asked for the runtime is not the workers'.
        own = max(limit - RUNTIME_ADDRESS_SPACE, spec.memory * spec.workers + OVERHEAD)
        resource.setrlimit(resource.RLIMIT_AS, (min(own, limit), limit))
    return time.monotonic() - float(os.environ[CONTAINER_VARIABLE])
