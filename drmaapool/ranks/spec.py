"""The files and messages that pass between the processes of one launch."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from drmaapool.jobs.spec import read_backend

if TYPE_CHECKING:
    from drmaapool.backends.base import Backend

RESOURCES_VARIABLE = "DRMAAPOOL_JOB_RANKS"

SPEC_FILE = "spec.json"
INPUT_FILE = "input"

# A supervisor sends frames that start with one of these bytes, followed by output or the status.
STATUS, STDOUT, STDERR = 0, 1, 2
# The coordinator sends single bytes.
GO, STOP = b"g", b"s"


@dataclass(frozen=True)
class RankResources:
    """The ranks that a worker was given. Amounts are one rank's.

    Attributes:
        folder: The pool's private folder.
        layout: How many ranks go on each node, if that is decided already.
        gpu_ids: The ranks' GPUs on the worker's own node; ``None`` if none are to be assigned.
        threads: The thread variables that were set for the worker, and not by the user.
        interface: The pool's `interface`.
        ports: The pool's `port`, as arguments of `range`.
    """

    folder: str
    ranks: int
    nodes: int | None
    cpus: int
    gpus: int
    launcher_cpus: int
    layout: dict[str, int]
    gpu_ids: list[str] | None
    threads: dict[str, str]
    interface: str | None
    ports: list[int] | None

    def text(self) -> str:
        return json.dumps(asdict(self))

    def backend(self) -> Backend:
        return read_backend(self.folder)


@dataclass(frozen=True)
class LaunchSpec:
    """Everything that the coordinator and the supervisors need to know about one launch.

    Attributes:
        python_version: The caller's Python version, which ``start.py`` checks.
        path: The import path that ``start.py`` sets.
        host: The node of the function that launches.
        layout: How many ranks go on each node, in the order of the ranks.
        launchers: For each node, the words that start a command there.
        mpiexec: The command that starts all the ranks, or empty if ``launchers`` do.
        variables: Environment variables to set for the program, on top of its node's.
        unset: Environment variables to remove.
        addresses: Where the coordinator listens, with ``port``.
        security: The pool's TLS settings, as in `Contact`.
        token: A secret that tells this launch's supervisors from any others.
    """

    python_version: str
    path: list[str]
    resources: RankResources
    args: list[str]
    cwd: str
    host: str
    layout: dict[str, int]
    launchers: dict[str, list[str]]
    mpiexec: list[str]
    variables: dict[str, str]
    unset: list[str]
    addresses: list[str]
    port: int
    security: dict[str, Any]
    token: str

    @classmethod
    def read(cls, path: str) -> LaunchSpec:
        with open(path, encoding="utf-8") as file:
            fields = json.load(file)
        return cls(**fields | {"resources": RankResources(**fields["resources"])})

    def text(self) -> str:
        return json.dumps(asdict(self))

    def placements(self) -> list[tuple[str, int]]:
        """Each rank's node, and its index among the ranks there."""
        return [(host, index) for host, count in self.layout.items() for index in range(count)]
