"""Inspecting processes, and ending one together with all that it started.

Runners stay in the job's process group, because that is all that some batch systems kill. So a
call's children are found by descent, and by a tag that outlasts the death of their parents.

psutil is imported inside the functions: runners and the helper start sooner without it.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import signal
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING

from drmaapool.system.polling import wait_until

if TYPE_CHECKING:
    from psutil import Process

END_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
"""What a batch system or a user may send to end a job."""

_SESSION_GRACE = 3.0
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_RLIMIT_LOCKS = 10


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def adopt_orphans() -> None:
    """Become the parent of descendants whose own parent dies. Linux only."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def collect_orphans(own: Mapping[int, Callable[[], object]]) -> None:
    """Reap the children that have ended. Those in ``own`` have a function that does so."""
    if sys.platform != "linux":
        return
    with contextlib.suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if ended.si_pid in own:
                own[ended.si_pid]()
            else:
                os.waitpid(ended.si_pid, 0)


def tag(pid: int) -> int:
    """Mark a process, and all that it starts from now on, for `kill_tagged`. Linux only.

    The tag is a random value of the limit on file locks, which Linux hands down and does not
    enforce. A daemon leaves its parent, its session and often its environment, but keeps that.
    """
    value = 2**60 + int.from_bytes(os.urandom(7), "big")
    if sys.platform == "linux":
        with contextlib.suppress(OSError, ValueError):
            resource.prlimit(pid, _RLIMIT_LOCKS, (value, resource.getrlimit(_RLIMIT_LOCKS)[1]))
    return value


def kill_tagged(value: int) -> None:
    """Kill every process that has this tag."""
    if sys.platform != "linux":
        return
    seen: set[int] = set()
    found = True
    while found:  # One may have forked between the listing and its death.
        found = False
        for pid in {int(name) for name in os.listdir("/proc") if name.isdigit()} - seen:
            try:
                if resource.prlimit(pid, _RLIMIT_LOCKS)[0] == value:
                    seen.add(pid)
                    found = True
                    os.kill(pid, signal.SIGKILL)
            except OSError:
                pass  # It has gone, or is another user's.


def die_with_parent() -> None:
    """Get SIGKILL when the parent dies. Linux only."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def tune_allocator() -> None:
    """Make glibc suit a process that passes messages on within a limit on its address space.

    It then reserves no 64 MB for each thread, and reuses the memory of one message for the next.
    """
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_ARENA_MAX, 1)
            mallopt(_M_MMAP_THRESHOLD, 9 * 1024**2)
            mallopt(_M_TRIM_THRESHOLD, 32 * 1024**2)


def signal_name(number: int) -> str:
    """A signal as ``SIGKILL``, or as ``signal 40`` if it has no name."""
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def describe_exit(returncode: int) -> str:
    """Put a ``Popen.returncode`` into words."""
    if returncode >= 0:
        return f"exited with status {returncode}"
    return f"was killed by {signal_name(-returncode)}"


def pid_namespace() -> str:
    """Tells a container from its host, whose name it may share but not its process ids."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return os.readlink("/proc/self/ns/pid")
    return ""


def is_alive(pid: int) -> bool:
    """True if the process exists and is not a zombie."""
    import psutil

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:  # It has gone, or /proc hides other users' processes.
        try:
            os.kill(pid, 0)
        except OSError as error:
            return isinstance(error, PermissionError)
        return True


def start_time(pid: int) -> float | None:
    """Seconds from boot to a process's start, or ``None`` if the process cannot be seen.

    This tells it from a later process with the same id. On Linux, setting the clock leaves it be.
    """
    import psutil

    try:
        boot = psutil.boot_time()  # First, since this refreshes the value that psutil caches.
        return round(psutil.Process(pid).create_time() - boot, 2)
    except psutil.Error:
        return None


def command_line(pid: int) -> str:
    """A process's arguments, joined; empty if it has gone. Raises `psutil.AccessDenied`."""
    import psutil

    try:
        return " ".join(psutil.Process(pid).cmdline())
    except psutil.NoSuchProcess:
        return ""


def is_ancestor(pid: int) -> bool:
    """True if this process is ``pid`` or descends from it."""
    import psutil

    current = os.getpid()
    with contextlib.suppress(psutil.Error):
        while current > 1:
            if current == pid:
                return True
            current = psutil.Process(current).ppid()
    return False


def wait_for_exit(pid: int) -> None:
    """Wait for the end of a process that is not our child."""
    import psutil

    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        wait_until(lambda: not _living([process]), longest=0.5)


def session_leaders(script: str, variable: str) -> dict[str, int]:
    """This user's session leaders that run ``script``, by their value of a variable."""
    import psutil

    found = {}
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError, KeyError):
            if os.getsid(pid) == pid and script in (process := psutil.Process(pid)).cmdline():
                found[process.environ()[variable]] = pid
    return found


def kill_tree(pid: int) -> None:
    """Kill a process and its descendants, stopping them first so that none forks away."""
    import psutil

    found: set[Process] = set()
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        new = {root}
        while new:
            found |= new
            _send(new, signal.SIGSTOP)
            new = set(root.children(recursive=True)) - found
    _send(found, signal.SIGKILL)


def kill_children(spare: Collection[int] = ()) -> None:
    """Kill this process's children, adopted ones too, and collect those that have ended."""
    import psutil

    for child in psutil.Process().children():
        if child.pid not in spare:
            kill_tree(child.pid)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(child.pid, os.WNOHANG)


def end_session(session: int) -> None:
    """Send SIGTERM, and after a grace period SIGKILL, to a session and its descendants."""
    members = _session_members(session, set())
    _send(members, signal.SIGTERM, signal.SIGCONT)  # A stopped process would not see SIGTERM.
    wait_until(lambda: not _living(members), _SESSION_GRACE, longest=0.02)

    def kill_survivors() -> bool:
        nonlocal members
        members = members and _session_members(session, members)
        _send(members, signal.SIGKILL)
        return not members

    # Repeated, since a process may fork while it is being killed. One that outlasts the timeout is
    # stuck in the kernel, or is not ours to kill.
    wait_until(kill_survivors, _SESSION_GRACE, longest=0.02)


def _session_members(session: int, known: set[Process]) -> set[Process]:
    """The live processes that are in the session or in ``known``, and their descendants."""
    import psutil

    roots = _living(known)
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
    return _living(members)


def _living(processes: Iterable[Process]) -> set[Process]:
    # is_running notices an id that was reused, and is_alive a zombie.
    return {process for process in processes if process.is_running() and is_alive(process.pid)}


def _send(processes: Iterable[Process], *signals: int) -> None:
    import psutil

    for process in processes:
        with contextlib.suppress(psutil.Error):
            for number in signals:
                process.send_signal(number)
