"""The user's pools, as their private folders show them: who lives, and which jobs are theirs."""

from __future__ import annotations

import contextlib
import functools
import glob
import json
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import psutil

from drmaapool.backends import Backend, JobRequest, JobStatus, Output, choose_backend
from drmaapool.backends.shell import run_command
from drmaapool.cluster.job import FINAL_STATES
from drmaapool.errors import ConfigError
from drmaapool.pool.progress import PROGRESS_FILE
from drmaapool.submit import processes, record
from drmaapool.submit.values import HELPER_MODULE

Life = Literal["alive", "closing", "dead", "unknown"]
"""``closing``: the driver has gone, and its helper still cancels the jobs."""

_START_TOLERANCE = 2.0
_SCRIPTS_TO_GUESS = 1000


@dataclass(frozen=True)
class FoundPool:
    """A pool or a cluster that has not been cleaned up after."""

    folder: str
    record: record.Record
    life: Life

    @property
    def name(self) -> str:
        return os.path.basename(self.folder)

    def maps(self) -> list[dict[str, Any]]:
        """The counts of the maps under way, as the driver last wrote them."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            with open(os.path.join(self.folder, PROGRESS_FILE)) as file:
                progress = json.load(file)
            if progress["format"] == 1:
                return list(progress["maps"])
        return []

    def scripts(self) -> list[str]:
        """The scripts that its jobs may run."""
        found = glob.glob(os.path.join(glob.escape(self.folder), "job-*.sh"))
        # A helper that could not cancel has removed them, but they were numbered from 1.
        numbers = range(1, _SCRIPTS_TO_GUESS + 1)
        return found or [os.path.join(self.folder, f"job-{number}.sh") for number in numbers]


def find_pools(shared_dir: str) -> list[FoundPool]:
    """This user's pools, the oldest first."""
    try:
        names = sorted(os.listdir(shared_dir))
    except FileNotFoundError:
        return []
    except OSError as error:
        raise ConfigError(f"Cannot read shared_dir={shared_dir!r}: {error.strerror}.") from None
    pools = []
    for folder in (os.path.join(shared_dir, name) for name in names):
        with contextlib.suppress(OSError, KeyError):
            if os.lstat(folder).st_uid == os.getuid() and (found := record.read(folder)):
                pools.append(FoundPool(folder, found, _life(found)))
    return pools


def _life(found: record.Record) -> Life:
    driver = found["driver"]
    if (driver["host"], driver["pid_namespace"]) != (socket.gethostname(), record.pid_namespace()):
        return "unknown"
    try:
        started = _start_if_running(driver["pid"])
        if started is not None and abs(started - driver["started"]) < _START_TOLERANCE:
            return "alive"
        # Setting the clock moves start times. A live driver has a helper all the same.
        if _is_helper(found["helper_pid"]):
            return "closing" if started is None else "alive"
    except psutil.AccessDenied:
        return "unknown"
    return "dead"


def _start_if_running(pid: int) -> float | None:
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return process.create_time()
    return None


def _is_helper(pid: int) -> bool:
    try:
        return HELPER_MODULE in " ".join(psutil.Process(pid).cmdline())
    except psutil.NoSuchProcess:
        return False


class Queue:
    """The jobs of found pools. Raises `Unavailable`, or `ConfigError` for an unknown backend."""

    def __init__(self) -> None:
        self._backend = functools.cache(lambda name: choose_backend(name, os.environ))
        self._answers: dict[tuple[str, ...], Output] = {}

    def jobs(self, pool: FoundPool) -> dict[str, JobStatus]:
        """The pool's jobs that have not ended."""
        recorded = pool.record["jobs"]
        if "processes" in pool.record["route"]:
            if pool.life == "unknown":
                return dict.fromkeys(recorded, JobStatus("unknown"))
            return dict.fromkeys(_sessions(pool), JobStatus("running"))
        live = self._live(pool, recorded)
        if pool.life == "alive" or not (live or pool.record["unanswered"]):
            return live
        # An id proves nothing, since batch systems use them again. A job's script does.
        backend: Backend = self._backend(pool.record["backend"])
        requests = (JobRequest("", script) for script in pool.scripts())
        own = sorted({job for request in requests for job in backend.find(request, self._ask)})
        return self._live(pool, own)

    def cancel(self, pool: FoundPool, ids: Sequence[str]) -> None:
        if "processes" in pool.record["route"]:
            for session in _sessions(pool).values():
                processes.end_session(session)
        elif ids:
            self._backend(pool.record["backend"]).cancel(ids, run_command)

    def _live(self, pool: FoundPool, ids: Sequence[str]) -> dict[str, JobStatus]:
        statuses = self._backend(pool.record["backend"]).status(ids, self._ask) if ids else {}
        return {job: status for job, status in statuses.items() if status.state not in FINAL_STATES}

    def _ask(self, argv: Sequence[str]) -> Output:
        """Each question is put once, however many pools and scripts there are."""
        question = tuple(argv)
        if question not in self._answers:
            self._answers[question] = run_command(question)
        return self._answers[question]


def _sessions(pool: FoundPool) -> dict[str, int]:
    """The leader of each spawned job, unless its number has passed to another process."""
    return {
        job: pid
        for job, (pid, started) in pool.record["route"]["processes"].items()
        if started is not None and processes.start_time(pid) == started and _start_if_running(pid)
    }
