"""Run one of our modules in a child process, and exchange messages with it."""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

_LENGTH = struct.Struct("!Q")
_PACKAGE_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
# The path is set before any import, so that a file in the working directory can shadow nothing.
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[1:]; from {module} import main; main()"


class Channel:
    """Pickled messages over a private socket. Any thread may send; one receives."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._socket.setblocking(True)  # The user may have set a default timeout.
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        """Send a message. The death of the other end shows in `receive`, not here."""
        body = pickle.dumps(message)
        flags = getattr(socket, "MSG_NOSIGNAL", 0)
        with self._sending, contextlib.suppress(OSError):
            self._socket.sendall(_LENGTH.pack(len(body)) + body, flags)

    def receive(self, timeout: float | None = None) -> Any:
        """The next message. Raises `EOFError` or `TimeoutError`."""
        if timeout is not None and not _readable(self._socket.fileno(), timeout):
            raise TimeoutError
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return pickle.loads(self._read(length))

    def hang_up(self) -> None:
        """Let `receive` end after what has arrived, though a fork may hold the other end open."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        with self._sending:
            self._socket.close()

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            try:
                part = self._socket.recv(size - len(data))
            except OSError:
                raise EOFError from None
            if not part:
                raise EOFError
            data += part
        return data


class Child:
    """A Python process, in a session of its own, that runs ``main()`` of ``module``."""

    def __init__(self, module: str, environ: Mapping[str, str]) -> None:
        # Not a file in the pool's folder: NFS cannot remove a folder while one is open.
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours)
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

    def reap(self, patience: float = 0) -> str:
        """Wait for the process, kill it if that takes too long, and say how it ended."""
        try:
            self.process.wait(patience)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self._stderr.seek(max(0, self._stderr.seek(0, os.SEEK_END) - 1000))
        said = self._stderr.read().decode(errors="replace").strip()
        self._release()
        ending = describe_exit(self.process.returncode)
        return f"{ending}: {said}" if said else ending

    def _release(self) -> None:
        self._stderr.close()
        self.channel.close()


def describe_exit(returncode: int) -> str:
    """Put a ``Popen.returncode`` into words."""
    if returncode >= 0:
        return f"exited with status {returncode}"
    try:
        return f"was killed by {signal.Signals(-returncode).name}"
    except ValueError:
        return f"was killed by signal {-returncode}"


def connect_to_parent(on_signal: Callable[[int], None] = lambda _: None) -> Channel:
    """In the child: take the channel, and outlive the signals that end a job or a login."""
    # A handler, since an ignored signal would stay ignored in every process that we start.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda received, _: on_signal(received))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    channel = Channel(socket.socket(fileno=os.dup(0)))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    return channel


def when_parent_ends(pid: int, action: Callable[[], object]) -> None:
    """In the child: call ``action``, in a thread, once the parent ``pid`` has gone."""

    def watch() -> None:
        with contextlib.suppress(AttributeError, OSError):  # Linux 5.3 and later need no polling.
            handle = os.pidfd_open(pid)
            if os.getppid() == pid:
                _readable(handle, None)
        while os.getppid() == pid:
            time.sleep(0.5)
        action()

    threading.Thread(target=watch, daemon=True).start()


def _readable(descriptor: int, timeout: float | None) -> bool:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(None if timeout is None else timeout * 1000))


def _import_path() -> list[str]:
    path = []
    for entry in sys.path:
        with contextlib.suppress(FileNotFoundError):  # The working directory was deleted.
            path.append(os.path.abspath(entry))
    return path if _PACKAGE_ROOT in path else [*path, _PACKAGE_ROOT]
