"""Run one of our modules in a child process, and exchange messages with it."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping

from drmaapool.system.files import read_tail, unnamed_file
from drmaapool.system.framing import MessageSocket, wait_readable
from drmaapool.system.polling import wait_until
from drmaapool.system.processes import END_SIGNALS, describe_exit

_PACKAGE_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
# The path is set before any import, so that a file in the working directory can shadow nothing.
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[1:]; from {module} import main; main()"


class PythonSubprocess:
    """A Python process, in a session of its own, that runs ``main()`` of ``module``."""

    def __init__(self, module: str, environ: Mapping[str, str]) -> None:
        # Not a file in the pool's folder: NFS cannot remove a folder while one is open.
        self._stderr = unnamed_file()
        ours, theirs = socket.socketpair()
        self.channel = MessageSocket(ours)
        with theirs:
            theirs.setblocking(True)
            try:
                self.process = subprocess.Popen(
                    [sys.executable, "-c", _BOOTSTRAP.format(module=module), *_import_path()],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=self._stderr,
                    env=environ,
                    start_new_session=True,
                )
            except BaseException:
                self._release()
                raise

    def reap(self, timeout: float = 0) -> str:
        """Wait for the process, kill it after ``timeout``, and describe how it ended."""
        try:
            self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        output = read_tail(self._stderr, 1000).strip()
        self._release()
        ending = describe_exit(self.process.returncode)
        return f"{ending}: {output}" if output else ending

    def _release(self) -> None:
        self._stderr.close()
        self.channel.close()


def connect_to_parent(on_signal: Callable[[int], None] = lambda _: None) -> MessageSocket:
    """In the child: connect to the parent, and survive the signals that end a job or a login."""
    # A handler, since an ignored signal would stay ignored in every process that we start.
    for number in END_SIGNALS:
        signal.signal(number, lambda received, _: on_signal(received))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    channel = MessageSocket(socket.socket(fileno=os.dup(0)))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    return channel


def when_parent_ends(pid: int, action: Callable[[], object]) -> None:
    """In the child: call ``action``, in a thread, once the parent ``pid`` has gone."""

    def watch() -> None:
        if sys.platform == "linux":
            with contextlib.suppress(AttributeError, OSError):  # From 5.3 on it needs no polling.
                handle = os.pidfd_open(pid)
                if os.getppid() == pid:
                    wait_readable(handle, None)
        wait_until(lambda: os.getppid() != pid, longest=0.5)
        action()

    threading.Thread(target=watch, daemon=True).start()


def _import_path() -> list[str]:
    path = []
    for entry in sys.path:
        with contextlib.suppress(FileNotFoundError):  # The working directory was deleted.
            path.append(os.path.abspath(entry))
    return path if _PACKAGE_ROOT in path else [*path, _PACKAGE_ROOT]
