"""The files in which the driver tells a job what to do and where to call."""

from __future__ import annotations

import json
import os
import pickle
import sys
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from drmaapool.backends.allocation import STEP_VARIABLE, step_host
from drmaapool.backends.base import Backend

START_FILE = "start.py"
BACKEND_FILE = "backend.pickle"
CONTACT_FILE = "contact.json"

RUN_VARIABLE = "DRMAAPOOL_JOB_RUN"
"""How ``drmaapool run`` tells its script's pools the run's name and the ids of its jobs."""

CONTAINER_VARIABLE = "DRMAAPOOL_JOB_CONTAINER_START"
"""Set in a job's container: the monotonic time at which the job began to start it."""

PYTHON_VERSION = ".".join(map(str, sys.version_info[:2]))
"""As ``start.py`` compares it."""

OVERHEAD = 256 * 1024**2
"""The memory that a job asks for beyond its workers', for its main process."""

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


def import_path() -> list[str]:
    """This process's import path, in a form that holds in any working directory."""
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def read_backend(folder: str) -> Backend:
    """The backend that the driver left in its private folder."""
    with open(os.path.join(folder, BACKEND_FILE), "rb") as file:
        backend: Backend = pickle.load(file)
    return backend


@dataclass(frozen=True)
class JobSpec:
    """What the jobs of one shape do. Amounts are one worker's."""

    folder: str
    version: str
    python_version: str
    path: list[str]
    role: Literal["pool", "cluster"]
    workers: int
    cpus: int | None
    memory: int | None
    gpus: int | None
    ranks: int | None
    nodes: int | None
    odd_variables: dict[str, str]
    """The driver's variables whose names a shell cannot export."""
    worker_options: dict[str, Any] = field(default_factory=dict)
    """Arguments for dask's workers."""
    resource: str = ""
    """The dask resource that a pool's jobs of this shape have, one for each worker."""
    launcher_cpus: int = 0
    launcher_gpus: int = 0
    """What the function that launches the ranks has to itself."""
    driver_gpus: int = 0
    """How many of this node's GPUs, from the first, belong to an allocation's driver."""
    layout: dict[str, int] = field(default_factory=dict)
    """How many ranks go on each node, where the driver decides that."""
    by_host: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Inside an allocation, the fields that differ from node to node."""
    whole_node: bool = False
    """Whether the job has as many workers as its node holds, whatever ``workers`` says."""
    interface: str | None = None
    ports: list[int] | None = None
    """The options `interface` and `port`, for `launch`; the latter as arguments of `range`."""
    path_first: list[str] = field(default_factory=list)
    path_last: list[str] = field(default_factory=list)
    """In a container, the two ends of the import path. The image's own comes after ``path``."""

    @classmethod
    def read(cls, path: str) -> JobSpec:
        with open(path, encoding="utf-8") as file:
            fields = json.load(file)
        host = step_host(os.environ.get(STEP_VARIABLE, ""))
        return cls(**fields | fields["by_host"].get(host, {}))

    def text(self) -> str:
        return json.dumps(asdict(self))

    def worker_names(self, job_id: str) -> list[str]:
        """The names under which a job's dask workers register."""
        if self.role == "pool" or self.workers == 1:
            return [job_id]
        return [f"{job_id}-{index}" for index in range(self.workers)]


@dataclass(frozen=True)
class Contact:
    """Where the scheduler listens. Jobs may start before it is written."""

    addresses: list[str]
    hostname: str
    security: dict[str, Any]
    """Arguments for dask's ``Security``: paths of keys, never keys."""

    @classmethod
    def read(cls, folder: str) -> Contact | None:
        # Listing the folder makes NFS drop its note that the file does not exist.
        if CONTACT_FILE not in os.listdir(folder):
            return None
        with open(os.path.join(folder, CONTACT_FILE), encoding="utf-8") as file:
            fields = json.load(file)
        return cls(fields["addresses"], fields["hostname"], fields["security"])

    def text(self) -> str:
        # `connect` reads it too, perhaps from another version.
        return json.dumps({"format": 1, **asdict(self)})
