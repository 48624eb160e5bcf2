"""Finds the user's pools by their private folders, with their drivers' states and their jobs."""

from __future__ import annotations

import contextlib
import functools
import glob
import json
import math
import os
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import psutil

from drmaapool.backends import Backend, JobRequest, JobStatus, Output, choose_backend
from drmaapool.backends.shell import run_command
from drmaapool.errors import ConfigError
from drmaapool.jobs.folder import find_private
from drmaapool.jobs.job import FINAL_STATES
from drmaapool.jobs.origin import ORIGIN_FILE
from drmaapool.pool.steering import HEARTBEAT_SECONDS, PROGRESS_FILE
from drmaapool.submit import record
from drmaapool.submit.values import HELPER_MODULE
from drmaapool.system import processes

DriverState = Literal["alive", "closing", "dead", "unknown"]
"""``closing``: the driver has gone, and its helper still cancels the jobs."""

# Seconds by which two readings of one start time may differ.
_START_TOLERANCE = 2.0
_SCRIPTS_TO_GUESS = 1000
_SILENCE_SECONDS = 10 * HEARTBEAT_SECONDS


@dataclass(frozen=True)
class FoundPool:
    """A pool or a cluster that has not been cleaned up after."""

    folder: str
    record: record.PoolRecord
    driver_state: DriverState

    @property
    def name(self) -> str:
        return os.path.basename(self.folder)

    @functools.cached_property
    def origin(self) -> dict[str, Any]:
        """Its role, script, logs and run. Empty for a pool of the first release."""
        return self._read(ORIGIN_FILE)

    @functools.cached_property
    def progress(self) -> dict[str, Any]:
        """What the driver last wrote. The first release wrote only the counts of ``maps``."""
        return self._read(PROGRESS_FILE)

    @property
    def steerable(self) -> bool:
        return self.origin.get("role") == "pool"

    def is_site_of(self, pool: FoundPool) -> bool:
        """Whether this is the folder of one of that pool's ``sites``."""
        return self.origin.get("pool") == pool.name

    @property
    def is_live(self) -> bool:
        """Whether its driver lives. A pool on another host does, unless it has stopped writing."""
        if self.driver_state != "unknown":
            return self.driver_state == "alive"
        return bool(time.time() - self.progress.get("updated", math.inf) < _SILENCE_SECONDS)

    def _read(self, name: str) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            with open(os.path.join(self.folder, name)) as file:
                fields: dict[str, Any] = json.load(file)
            if fields["format"] == 1:
                return fields
        return {}

    def scripts(self) -> list[str]:
        """The scripts that its jobs may run."""
        found = glob.glob(os.path.join(glob.escape(self.folder), "job-*.sh"))
        # A helper that could not cancel has removed them, but they were numbered from 1.
        numbers = range(1, _SCRIPTS_TO_GUESS + 1)
        return found or [os.path.join(self.folder, f"job-{number}.sh") for number in numbers]


def find_pools(shared_dir: str) -> list[FoundPool]:
    """This user's pools, the oldest first."""
    try:
        os.listdir(shared_dir)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise ConfigError(f"Cannot read shared_dir={shared_dir!r}: {error.strerror}.") from None
    pools = []
    for folder in map(os.path.dirname, find_private(shared_dir, f"*/{record.FILE_NAME}")):
        with contextlib.suppress(OSError, KeyError):
            if found := record.read(folder):
                pools.append(FoundPool(folder, found, _driver_state(found)))
    return pools


def without_sites(pools: Sequence[FoundPool]) -> list[FoundPool]:
    """Leave out the folders of the other pools' ``sites``."""
    return [each for each in pools if not any(map(each.is_site_of, pools))]


def _driver_state(found: record.PoolRecord) -> DriverState:
    driver = found["driver"]
    if (driver["host"], driver["pid_namespace"]) != (
        socket.gethostname(),
        processes.pid_namespace(),
    ):
        return "unknown"
    running = processes.is_alive(driver["pid"])
    try:
        started = processes.start_time(driver["pid"]) if running else None
        recorded = driver["started"] - psutil.boot_time()
        if started is not None and abs(started - recorded) < _START_TOLERANCE:
            return "alive"
        # Setting the clock shifts the recorded time, but a live driver still has its helper.
        if HELPER_MODULE in processes.command_line(found["helper_pid"]):
            return "closing" if started is None else "alive"
    except psutil.AccessDenied:
        return "unknown"
    return "dead"


class PoolJobs:
    """Lists and cancels jobs. Raises `Unavailable`, or `ConfigError` for an unknown backend."""

    def __init__(self) -> None:
        self._backend = functools.cache(lambda name: choose_backend(name, os.environ))
        self._answers: dict[tuple[str, ...], Output] = {}

    def jobs(self, pool: FoundPool) -> dict[str, JobStatus]:
        """The pool's jobs that have not ended."""
        recorded = pool.record["jobs"]
        if "processes" in pool.record["route"]:
            if pool.driver_state == "unknown":
                return dict.fromkeys(recorded, JobStatus("unknown"))
            return dict.fromkeys(_sessions(pool), JobStatus("running"))
        live = self._live(pool, recorded)
        if pool.driver_state == "alive" or not (live or pool.record["unanswered"]):
            return live
        # Batch systems reuse ids, so a dead driver's jobs are identified by their script.
        backend: Backend = self._backend(pool.record["backend"])
        requests = (JobRequest("", script) for script in pool.scripts())
        own = sorted({job for request in requests for job in backend.find(request, self.ask)})
        return self._live(pool, own)

    def cancel(self, pool: FoundPool, ids: Sequence[str]) -> None:
        if "processes" in pool.record["route"]:
            for session in _sessions(pool).values():
                processes.end_session(session)
        elif ids:
            self._backend(pool.record["backend"]).cancel(ids, run_command)

    def _live(self, pool: FoundPool, ids: Sequence[str]) -> dict[str, JobStatus]:
        statuses = self._backend(pool.record["backend"]).status(ids, self.ask) if ids else {}
        return {job: status for job, status in statuses.items() if status.state not in FINAL_STATES}

    def ask(self, argv: Sequence[str]) -> Output:
        """Run a command once, and reuse its output for every pool and script."""
        question = tuple(argv)
        if question not in self._answers:
            self._answers[question] = run_command(question)
        return self._answers[question]


def _sessions(pool: FoundPool) -> dict[str, int]:
    """The leader of each spawned job, unless another process now has its pid."""
    return {
        job: pid
        for job, (pid, started) in pool.record["route"]["processes"].items()
        if started is not None and processes.start_time(pid) == started and processes.is_alive(pid)
    }
