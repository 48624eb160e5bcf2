"""Ending a runner together with all that it started.

Runners stay in the job's process group, because that is all that some batch systems kill. So a
call's children are found by descent, and each of our processes adopts its orphans.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Collection

END_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
"""What a batch system or a user may send to end a job."""

_M_ARENA_MAX = -8
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def use_one_arena() -> None:
    """Stop glibc from reserving 64 MB of address space for each thread."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def kill_tree(pid: int) -> None:
    """Kill a process and its descendants, stopping them first so that none forks away."""
    import psutil  # A runner does without it, and starts sooner.

    found: set[psutil.Process] = set()
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        new = {root}
        while new:
            found |= new
            for process in new:
                with contextlib.suppress(psutil.Error):
                    process.suspend()
            new = set(root.children(recursive=True)) - found
    for process in found:
        with contextlib.suppress(psutil.Error):
            process.kill()


def kill_children(spare: Collection[int] = ()) -> None:
    """Kill this process's children, adopted ones too, and collect those that have ended."""
    import psutil

    for child in psutil.Process().children():
        if child.pid not in spare:
            kill_tree(child.pid)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(child.pid, os.WNOHANG)
