"""Requests to a running driver, as files in its private folder, which only its owner can enter.

The receiver acknowledges a request by renaming it, and the sender withdraws one by removing it.
Only one of the two can succeed, so a request that went unanswered never acts later.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import time
from collections.abc import Iterator
from typing import Literal, NamedTuple

from drmaapool.system.files import write_atomically
from drmaapool.system.ownership import exposure_of_open
from drmaapool.system.polling import wait_until

FORMAT = 1
POLL_SECONDS = 0.5

RUN_FOLDER_VARIABLE = "DRMAAPOOL_JOB_RUN_FOLDER"
"""In the script of a ``drmaapool run``: that run's private folder."""

_WAITING, _TAKEN = ".request", ".taken"
_STOPPED_FILE = "stopped"

Answer = Literal["acknowledged", "unanswered", "ended"]


class Request(NamedTuple):
    """A ``resize`` or ``stop`` for a running driver. ``workers`` is the new ceiling."""

    action: Literal["resize", "stop"]
    workers: int = 1


def send(folder: str, request: Request, timeout: float) -> Answer:
    """Leave a request, and wait for its receiver. Raises `OSError` if it cannot be written."""
    name = f"{time.time_ns()}-{secrets.token_hex(3)}"
    path = os.path.join(folder, name)
    try:
        write_atomically(path + _WAITING, json.dumps({"format": FORMAT, **request._asdict()}))
    except FileNotFoundError:
        return "ended"
    try:
        wait_until(lambda: name + _WAITING not in _names(folder), timeout)
    finally:
        withdrawn, taken = _remove(path + _WAITING), _remove(path + _TAKEN)
    return "unanswered" if withdrawn else "acknowledged" if taken else "ended"


def take(folder: str) -> Iterator[Request]:
    """Acknowledge and yield the requests that wait, the oldest first. Any other file stays."""
    for name in sorted(name for name in _names(folder) if name.endswith(_WAITING)):
        path = os.path.join(folder, name)
        try:
            with open(path) as file:
                if exposure_of_open(file.fileno(), path):
                    continue
                fields = json.load(file)
            request = Request(fields["action"], fields["workers"])
            known = fields["format"] == FORMAT and request.action in ("resize", "stop")
            if not (known and type(request.workers) is int and request.workers > 0):
                continue
            os.rename(path, path.removesuffix(_WAITING) + _TAKEN)
        except (OSError, ValueError, KeyError, TypeError):
            continue
        yield request


def mark_stopped(run_folder: str) -> None:
    """Tell the pools and the supervisor of a ``drmaapool run`` to stop. Raises `OSError`."""
    write_atomically(os.path.join(run_folder, _STOPPED_FILE), "")


def is_stopped(run_folder: str) -> bool:
    return _STOPPED_FILE in _names(run_folder)


def _names(folder: str) -> list[str]:
    # A listing makes NFS ask the server, whereas it may remember for a minute that a name is free.
    with contextlib.suppress(OSError):
        return os.listdir(folder)
    return []


def _remove(path: str) -> bool:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
        return True
    return False
