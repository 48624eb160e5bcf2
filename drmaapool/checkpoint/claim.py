"""Allows one writer at a time, without file locks, which NFS and Lustre may not honour.

A writer makes an empty file in a folder beside the checkpoint, and only then looks for others, so
of two that start together at least one sees the other. The file's name says which process it is.
The writer touches the file as long as it lives, which is all that another host can see of it.
"""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import random
import re
import socket
import sys
import threading
import time
from pathlib import Path
from zlib import crc32

from drmaapool.checkpoint import access
from drmaapool.errors import ConfigError
from drmaapool.system import processes

logger = logging.getLogger("drmaapool")

BEAT = 2.0
"""Seconds between a writer's touches."""
LAPSE = 40.0
"""Seconds without a touch after which a writer on another host counts as dead."""

_ATTEMPTS = 5
_NAME = re.compile(r"v1,(?P<host>[^,]*),(?P<machine>\w+),(?P<pid>\d{1,9}),(?P<start>\d*),\w+")


def folder_of(checkpoint: str) -> Path:
    """The folder of a checkpoint's claims. It exists only while there is one."""
    return Path(checkpoint + ".claim")


class Claim:
    """The right to append to a checkpoint. Raises `ConfigError` if a live writer has it."""

    def __init__(self, checkpoint: str) -> None:
        self._checkpoint = checkpoint
        self._folder = folder_of(checkpoint)
        self._pid = os.getpid()
        name = f"v1,{_host()},{_machine()},{self._pid},{_start_of(self._pid)}"
        self._file = self._folder / f"{name},{os.urandom(6).hex()}"
        self._released = threading.Event()
        try:
            self._acquire()
        except BaseException:
            self.release()
            raise
        threading.Thread(target=self._heartbeat, name="drmaapool-checkpoint", daemon=True).start()

    def renew(self) -> bool:
        """Touch the claim's file. False if another writer took this one for dead and removed it."""
        try:
            os.utime(self._file)  # Unlike stat, this is never answered from NFS's cache.
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                return False
            raise
        return True

    def release(self) -> None:
        """Give the claim up. In a forked child this does nothing: the claim is the parent's."""
        if os.getpid() == self._pid:
            self._released.set()
            with contextlib.suppress(OSError):
                self._file.unlink(missing_ok=True)
                self._folder.rmdir()

    def _heartbeat(self) -> None:
        while not self._released.wait(BEAT):
            with contextlib.suppress(OSError):
                self.renew()

    def _acquire(self) -> None:
        for attempt in range(1, _ATTEMPTS + 1):
            self._create_file()
            other = self._other_live_writer()
            if other is None and self.renew():
                return
            # The other writer may be starting too, so withdraw and see whether it does the same.
            self._file.unlink(missing_ok=True)
            if attempt == _ATTEMPTS or (other and self._outlasts_a_pause(other)):
                break
        who = f"process {other['pid']} on {other['host']}" if other else "another process"
        if other and (other["machine"], int(other["pid"])) == (_machine(), self._pid):
            who = "another map of this process (an unfinished `imap` stops at its `close()`)"
        raise ConfigError(
            f"The checkpoint {self._checkpoint} is being written by {who}. "
            "Let that end, or stop it, or give this map a checkpoint of its own."
        )

    def _create_file(self) -> None:
        while True:
            with contextlib.suppress(FileExistsError):
                self._folder.mkdir(access.FOLDER_MODE)
            access.keep_others_from_writing(self._folder)  # An earlier version may have left it.
            try:
                return self._file.touch(access.FILE_MODE)
            except FileNotFoundError:  # A writer that was closing removed the folder.
                if self._folder.is_symlink():
                    raise

    def _outlasts_a_pause(self, other: re.Match[str]) -> bool:
        time.sleep(random.SystemRandom().uniform(0.02, 0.2))
        return _touched_at(self._folder / other[0]) is not None

    def _other_live_writer(self) -> re.Match[str] | None:
        for name in os.listdir(self._folder):
            other = _NAME.fullmatch(name)
            if other and name != self._file.name:
                if self._is_alive(other):
                    return other
                (self._folder / name).unlink(missing_ok=True)
        return None

    def _is_alive(self, other: re.Match[str]) -> bool:
        if other["machine"] == _machine():
            pid = int(other["pid"])
            if not processes.is_alive(pid):
                return False
            if other["start"] and (start := _start_of(pid)):
                return start == other["start"]
        return self._is_touched(other)

    def _is_touched(self, other: re.Match[str]) -> bool:
        """Watch a claim until it is touched or lapses.

        An old timestamp only shortens the watch: on Lustre it comes from the writer's clock.
        """
        path = self._folder / other[0]
        first, now = _touched_at(path), _touched_at(self._file)
        if first is None:
            return False
        watch = min(max(LAPSE - ((now or first) - first), 4 * BEAT), LAPSE)
        logger.warning(
            "Waiting up to %.0f s to see whether process %s on %s still writes the checkpoint %s.",
            *(watch, other["pid"], other["host"], self._checkpoint),
        )
        deadline = time.monotonic() + watch
        while time.monotonic() < deadline:
            time.sleep(BEAT / 4)
            self.renew()
            if (latest := _touched_at(path)) != first:
                return latest is not None
        return False


def _touched_at(path: Path) -> float | None:
    try:
        with path.open("rb") as file:  # Opening makes NFS ask the server.
            return os.fstat(file.fileno()).st_mtime
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return None
        raise


def _host() -> str:
    return re.sub(r"[^\w.-]", "_", socket.gethostname())[:64]


def _machine() -> str:
    """Identifies this host, boot and pid namespace: where our process ids are valid."""
    facts = socket.gethostname()
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            facts += Path("/proc/sys/kernel/random/boot_id").read_text()
            facts += processes.pid_namespace()
    return f"{crc32(facts.encode()):08x}"


def _start_of(pid: int) -> str:
    """When a process began, in clock ticks since boot; empty if that is not known."""
    # Elsewhere, setting the clock changes it, and a live writer would be taken for dead.
    started = processes.start_time(pid) if sys.platform == "linux" else None
    return "" if started is None else str(round(started * os.sysconf("SC_CLK_TCK")))
