"""One writer at a time, without file locks, which NFS and Lustre may not honour.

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
import threading
import time
from pathlib import Path
from zlib import crc32

from drmaapool.errors import ConfigError

logger = logging.getLogger("drmaapool")

BEAT = 2.0
"""Seconds between a writer's touches."""
LAPSE = 40.0
"""Seconds without a touch after which a writer on another host counts as dead."""

_ATTEMPTS = 5
_NAME = re.compile(r"v1,(?P<host>[^,]*),(?P<machine>\w+),(?P<pid>\d{1,9}),(?P<start>\d*),\w+")


class Claim:
    """The right to append to a checkpoint. Raises `ConfigError` if a live writer has it."""

    def __init__(self, checkpoint: str) -> None:
        self._checkpoint = checkpoint
        self._folder = Path(checkpoint + ".claim")
        self._pid = os.getpid()
        name = f"v1,{_host()},{_machine()},{self._pid},{_start_of(self._pid) or ''}"
        self._file = self._folder / f"{name},{os.urandom(6).hex()}"
        self._released = threading.Event()
        try:
            self._acquire()
        except BaseException:
            self.release()
            raise
        threading.Thread(target=self._beat, name="drmaapool-checkpoint", daemon=True).start()

    def renew(self) -> bool:
        """Show that this writer lives. False if it was taken for dead and has lost the claim."""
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

    def _beat(self) -> None:
        while not self._released.wait(BEAT):
            with contextlib.suppress(OSError):
                self.renew()

    def _acquire(self) -> None:
        for attempt in range(1, _ATTEMPTS + 1):
            self._announce()
            rival = self._live_rival()
            if rival is None and self.renew():
                return
            # The other may be starting too, and stepping back as we are.
            self._file.unlink(missing_ok=True)
            if attempt == _ATTEMPTS or (rival and self._outlasts_a_pause(rival)):
                break
        who = f"process {rival['pid']} on {rival['host']}" if rival else "another process"
        if rival and (rival["machine"], int(rival["pid"])) == (_machine(), self._pid):
            who = "another map of this process (an unfinished `imap` stops at its `close()`)"
        raise ConfigError(
            f"The checkpoint {self._checkpoint} is being written by {who}. "
            "Let that end, or stop it, or give this map a checkpoint of its own."
        )

    def _announce(self) -> None:
        while True:
            with contextlib.suppress(FileExistsError):
                self._folder.mkdir()
            try:
                return self._file.touch()
            except FileNotFoundError:  # A writer that was leaving took the folder with it.
                if self._folder.is_symlink():
                    raise

    def _outlasts_a_pause(self, rival: re.Match[str]) -> bool:
        time.sleep(random.SystemRandom().uniform(0.02, 0.2))
        return _touched_at(self._folder / rival[0]) is not None

    def _live_rival(self) -> re.Match[str] | None:
        for name in os.listdir(self._folder):
            rival = _NAME.fullmatch(name)
            if rival and name != self._file.name:
                if self._is_alive(rival):
                    return rival
                (self._folder / name).unlink(missing_ok=True)
        return None

    def _is_alive(self, rival: re.Match[str]) -> bool:
        if rival["machine"] == _machine():
            pid = int(rival["pid"])
            if not _exists(pid):
                return False
            if rival["start"] and (start := _start_of(pid)) is not None:
                return start == rival["start"]
        return self._is_touched(rival)

    def _is_touched(self, rival: re.Match[str]) -> bool:
        """Watch a claim until it is touched or lapses.

        Its age only shortens the watch: on Lustre it is by the clock of the writer's host.
        """
        path = self._folder / rival[0]
        first, now = _touched_at(path), _touched_at(self._file)
        if first is None:
            return False
        watch = min(max(LAPSE - ((now or first) - first), 4 * BEAT), LAPSE)
        logger.warning(
            "Waiting up to %.0f s to see whether process %s on %s still writes the checkpoint %s.",
            *(watch, rival["pid"], rival["host"], self._checkpoint),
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
    """Stands for the set of processes that our process ids name: a container has its own."""
    facts = socket.gethostname()
    with contextlib.suppress(OSError):
        facts += Path("/proc/sys/kernel/random/boot_id").read_text()
        facts += os.readlink("/proc/self/ns/pid")
    return f"{crc32(facts.encode()):08x}"


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return error.errno != errno.ESRCH
    return True


def _start_of(pid: int) -> str | None:
    """When a process began, in ticks since boot, which setting the clock does not change.

    It is empty for one that has died and not been reaped, and ``None`` where it cannot be read.
    """
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return "" if fields[0] in (b"Z", b"X") else fields[19].decode()
    except (OSError, IndexError):
        return None
