"""Run a script without what macOS lacks. It is no Mac, only the nearest to one.

psutil keeps Linux's calls, since it has a build for macOS. Each use of /proc or /sys by other code
fails.
"""

import fcntl
import mmap
import os
import re
import resource
import runpy
import select
import selectors
import signal
import socket
import sys
import time
import types

import psutil

_ONLY_ON_LINUX = {
    os: r"memfd_create|MFD_.*|pidfd_open|P_PIDFD|sched_[gs]et.*|eventfd.*|timerfd.*|pipe2|splice"
    r"|fdatasync|posix_fa.*|copy_file_range|.*xattr|[gs]etres[ug]id|getrandom|unshare|setns|waitid"
    r"|O_(PATH|TMPFILE|DIRECT|NOATIME)",
    select: r"epoll|EPOLL.*|POLLRDHUP",
    socket: r"SO_PEERCRED|SO_PASSCRED|SOCK_(CLOEXEC|NONBLOCK)|MSG_(NOSIGNAL|MORE|CMSG_CLOEXEC)"
    r"|TCP_(KEEPIDLE|USER_TIMEOUT|CORK|QUICKACK)|AF_NETLINK",
    resource: r"prlimit|RUSAGE_THREAD|RLIMIT_(NICE|RTPRIO|RTTIME|SIGPENDING|MSGQUEUE)",
    signal: r"pidfd_send_signal|sigtimedwait|sigwaitinfo|SIG(RTMIN|RTMAX|PWR|POLL|CLD)",
    time: r"CLOCK_(BOOTTIME|TAI)|pthread_getcpuclockid",
    fcntl: r"F_([GS]ETPIPE_SZ|.*SEAL.*)",
    mmap: r"MAP_POPULATE|MADV_(HUGEPAGE|DONTDUMP|DONTFORK|REMOVE)",
    psutil.Process: r"memory_maps|rlimit|cpu_affinity|cpu_num|io_counters|ionice",
}


def _caller():
    """The package that has asked, directly or through the standard library."""
    frame = sys._getframe(1)
    while frame:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if frame.f_globals is not globals() and package not in sys.stdlib_module_names:
            return package
        frame = frame.f_back
    return None


def _refuse(event, arguments):
    if event in ("open", "os.listdir", "os.scandir", "os.readlink"):
        refused = re.match(r"/(proc|sys|dev/shm)\b", str(arguments[0]))
    else:
        refused = event == "ctypes.dlsym" and arguments[1] in ("prctl", "mallopt", "malloc_trim")
    if refused and _caller() != "psutil":
        raise FileNotFoundError(2, "No such file or directory", arguments[0])


class _Sys(types.ModuleType):
    def __new__(cls, *arguments):
        return types.ModuleType(*arguments)  # Python makes each module with `type(sys)`.

    def __reduce__(self):
        return __import__, ("sys",)

    @property
    def platform(self):
        asker = sys._getframe(1).f_globals.get("__name__", "")
        return "darwin" if asker.startswith("drmaapool") else "linux"


def main():
    for owner, pattern in _ONLY_ON_LINUX.items():
        for name in list(filter(re.compile(pattern).fullmatch, vars(owner))):
            delattr(owner, name)
    selectors.DefaultSelector = selectors.PollSelector
    sys.__class__ = _Sys
    readlink = os.readlink
    os.readlink = lambda path, **rest: _refuse("os.readlink", [path]) or readlink(path, **rest)
    sys.addaudithook(_refuse)
    del sys.argv[0]
    sys.path[0] = os.getcwd()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
