"""What the processes of one launch tell each other."""

from __future__ import annotations

import json
import struct
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from drmaapool.worker.spec import read_backend

if TYPE_CHECKING:
    from drmaapool.backends.base import Backend

TEAM_VARIABLE = "DRMAAPOOL_JOB_RANKS"

PLAN_FILE = "plan.json"
INPUT_FILE = "input"
OUTCOME_FILE = "outcome.json"

HEADER = struct.Struct("!Bi")
"""A kind, and then the size of the output that follows or, for `STATUS`, the exit status."""
STATUS, STDOUT, STDERR = 0, 1, 2
GO, STOP = b"g", b"s"


@dataclass(frozen=True)
class Team:
    """The ranks that a worker was given. Amounts are one rank's.

    Attributes:
        folder: The pool's private folder.
        layout: How many ranks go on each node, if that is decided already.
        gpu_ids: The ranks' GPUs on the worker's own node; ``None`` if none are to be assigned.
        threads: The thread variables that were set for the worker, and not by the user.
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

    def text(self) -> str:
        return json.dumps(asdict(self))

    def backend(self) -> Backend:
        return read_backend(self.folder)


@dataclass(frozen=True)
class Plan:
    """One launch.

    Attributes:
        python_version: With ``path``, what ``start.py`` reads.
        host: The node of the function that launches.
        layout: How many ranks go on each node, in the order of the ranks.
        launchers: For each node, the words that start a command there.
        mpiexec: The command that starts all the ranks, or nothing if we do.
        variables: What to set for the program, beside what its node gives it.
        unset: What to take away.
        address: Where the conductor listens, with ``port``.
        token: What tells an attendant from a stranger.
    """

    python_version: str
    path: list[str]
    team: Team
    args: list[str]
    cwd: str
    host: str
    layout: dict[str, int]
    launchers: dict[str, list[str]]
    mpiexec: list[str]
    variables: dict[str, str]
    unset: list[str]
    address: str
    port: int
    token: str

    @classmethod
    def read(cls, path: str) -> Plan:
        with open(path, encoding="utf-8") as file:
            fields = json.load(file)
        return cls(**fields | {"team": Team(**fields["team"])})

    def text(self) -> str:
        return json.dumps(asdict(self))

    def seats(self) -> list[tuple[str, int]]:
        """Each rank's node, and its place among the ranks there."""
        return [(host, index) for host, count in self.layout.items() for index in range(count)]
