"""Find and end the processes of a spawned job.

psutil is imported late: it would delay the first submission, which does not need it.
"""

from __future__ import annotations

import contextlib
import os
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from psutil import Process

_GRACE = 3.0


def start_time(pid: int) -> float | None:
    """What tells a process from a later one with its number; ``None`` if there is none."""
    import psutil

    try:
        # From the boot, since setting the clock moves both.
        return round(psutil.Process(pid).create_time() - psutil.boot_time(), 2)
    except psutil.Error:
        return None


def wait_for(pid: int) -> None:
    """Wait for the end of a process that is not our child."""
    import psutil

    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        while _is_alive(process):
            time.sleep(0.5)


def leaders_running(script: str, variable: str) -> dict[str, int]:
    """Our session leaders that run ``script``, by their value of an environment variable."""
    import psutil

    found = {}
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError, KeyError):
            if os.getsid(pid) == pid and script in (process := psutil.Process(pid)).cmdline():
                found[process.environ()[variable]] = pid
    return found


def end_session(session: int) -> None:
    """Send SIGTERM, and after a grace SIGKILL, to a session's members and their descendants."""
    import psutil

    members = _members(session, set())
    for process in members:
        with contextlib.suppress(psutil.Error):
            process.terminate()
            process.resume()  # A stopped process would not see the signal.
    deadline = time.monotonic() + _GRACE
    while any(map(_is_alive, members)) and time.monotonic() < deadline:
        time.sleep(0.02)
    # Again and again, since a process may fork while it is being killed.
    while members and (members := _members(session, members)):
        for process in members:
            with contextlib.suppress(psutil.Error):
                process.kill()
        if time.monotonic() > deadline + _GRACE:
            return  # Stuck in the kernel, or not ours to kill.
        time.sleep(0.02)


def _members(session: int, known: set[Process]) -> set[Process]:
    import psutil

    roots = set(filter(_is_alive, known))
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(pid) == session:
                roots.add(psutil.Process(pid))
    members: set[Process] = set()
    for root in sorted(roots, key=lambda process: process.pid):
        if root not in members:
            members.add(root)
            with contextlib.suppress(psutil.Error):
                members.update(root.children(recursive=True))
    return set(filter(_is_alive, members))


def _is_alive(process: Process) -> bool:
    import psutil

    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
