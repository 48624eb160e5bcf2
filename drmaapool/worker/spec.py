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

PYTHON_VERSION = ".".join(map(str, sys.version_info[:2]))
"""As ``start.py`` compares it."""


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
    launcher_cpus: int = 0
    launcher_gpus: int = 0
    """What the function that launches the ranks has to itself."""
    driver_gpus: int = 0
    """How many of this node's GPUs, from the first, belong to an allocation's driver."""
    layout: dict[str, int] = field(default_factory=dict)
    """How many ranks go on each node, where the driver decides that."""
    by_host: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Inside an allocation, the fields that differ from node to node."""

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
