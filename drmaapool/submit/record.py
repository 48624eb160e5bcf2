"""The pool's folder: the record of its jobs, ``jobs.json``, and the folder's removal."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Iterable
from typing import Any, TypedDict

from drmaapool.sources.ship.outputs import save_outputs
from drmaapool.system.files import write_atomically
from drmaapool.system.ownership import exposure, exposure_of_open

FORMAT = 1
FILE_NAME = "jobs.json"
LOG_ROOT = "drmaapool-logs"


class Driver(TypedDict):
    """The process that owns the jobs. ``started`` is in seconds since the epoch."""

    pid: int
    pid_namespace: str
    host: str
    started: float


class PoolRecord(TypedDict):
    """Everything needed to clean up after a pool.

    Attributes:
        jobs: The ids of the jobs that may be alive.
        unanswered: The fields of each `JobRequest` whose jobs may exist under unknown ids.
        discard: The log folders to remove once the jobs are gone.
        route: What the route needs to find its jobs again.
    """

    format: int
    backend: str
    driver: Driver
    helper_pid: int
    jobs: list[str]
    unanswered: list[dict[str, Any]]
    discard: list[str]
    route: dict[str, Any]


def write(folder: str, record: PoolRecord) -> None:
    """Replace the record in one step. Raises `OSError`."""
    write_atomically(os.path.join(folder, FILE_NAME), json.dumps(record))


def read(folder: str) -> PoolRecord | None:
    """The folder's record, or ``None`` if it has none that this version can read and trust."""
    try:
        with open(os.path.join(folder, FILE_NAME)) as file:
            if exposure_of_open(file.fileno(), FILE_NAME):
                return None
            record: PoolRecord = json.load(file)
    except (OSError, ValueError):
        return None
    return record if isinstance(record, dict) and record.get("format") == FORMAT else None


def _save_outputs(folder: str) -> None:
    with contextlib.suppress(OSError):
        if not exposure(folder):
            save_outputs(folder)


def remove_all_but_record(folder: str) -> None:
    """Remove the keys and scripts of a pool whose jobs could not be cancelled yet."""
    _save_outputs(folder)
    with contextlib.suppress(OSError):
        # Another user may have put a link in its place.
        for entry in [] if exposure(folder) else list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                shutil.rmtree(entry.path, ignore_errors=True)
            elif not entry.name.startswith(FILE_NAME):
                with contextlib.suppress(OSError):
                    os.unlink(entry.path)


def remove_logs(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)
    parent = os.path.dirname(path)
    if os.path.basename(parent) == LOG_ROOT:
        with contextlib.suppress(OSError):  # Another pool's logs are in it.
            os.rmdir(parent)


def remove_folders(folder: str, discard: Iterable[str]) -> None:
    """Remove all that a pool has left on disk."""
    _save_outputs(folder)
    for path in discard:
        remove_logs(path)
    # Repeated: a job that ends just now writes its exit status there, which makes rmtree fail.
    for _ in range(3):
        shutil.rmtree(folder, ignore_errors=True)
