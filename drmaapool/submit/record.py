"""The pool's folder: the record of its jobs, ``jobs.json``, and the folder's removal."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Iterable
from typing import Any, TypedDict

FORMAT = 1
FILE_NAME = "jobs.json"
LOG_ROOT = "drmaapool-logs"


class Driver(TypedDict):
    """The process that owns the jobs. ``started`` is in seconds since the epoch."""

    pid: int
    pid_namespace: str
    host: str
    started: float


class Record(TypedDict):
    """What it takes to clean up after a pool.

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


def pid_namespace() -> str:
    """What tells a container from its host, whose name it may have but not its process ids."""
    try:
        return os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def write(folder: str, record: Record) -> None:
    """Replace the record in one step. Raises `OSError`."""
    path = os.path.join(folder, FILE_NAME)
    draft = f"{path}.new"
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(json.dumps(record))
    os.replace(draft, path)


def read(folder: str) -> Record | None:
    """The folder's record, or ``None`` if it has none that this version can read."""
    try:
        with open(os.path.join(folder, FILE_NAME)) as file:
            record: Record = json.load(file)
    except (OSError, ValueError):
        return None
    return record if isinstance(record, dict) and record.get("format") == FORMAT else None


def remove_all_but_record(folder: str) -> None:
    """Remove the keys and scripts of a pool whose jobs could not be cancelled yet."""
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                shutil.rmtree(entry.path, ignore_errors=True)
            elif not entry.name.startswith(FILE_NAME):
                with contextlib.suppress(OSError):
                    os.unlink(entry.path)


def remove_folders(folder: str, discard: Iterable[str]) -> None:
    """Remove all that a pool has left on disk."""
    for path in discard:
        shutil.rmtree(path, ignore_errors=True)
        parent = os.path.dirname(path)
        if os.path.basename(parent) == LOG_ROOT:
            with contextlib.suppress(OSError):  # Another pool's logs are in it.
                os.rmdir(parent)
    # A job that ends just now writes its exit status into the folder, and so keeps it there.
    for _ in range(3):
        shutil.rmtree(folder, ignore_errors=True)
