"""The private folder through which a driver hands scripts, variables and keys to its jobs."""

from __future__ import annotations

import contextlib
import glob
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from drmaapool.errors import ConfigError
from drmaapool.jobs import requests
from drmaapool.system.files import write_atomically
from drmaapool.system.ownership import exposure
from drmaapool.system.polling import back_off

NAME_PATTERN = r"\d{8}-\d{6}-[0-9a-f]{6}"
"""Matches what `new_name` returns."""

RECORDS = "records"
_UNREACHABLE = ".unreachable"
_IN_HOME = "~/.drmaapool"
# For how many seconds a failing write is retried: by default, and with `patient`.
_BRIEFLY, _PATIENTLY = 0.3, 60.0
_MAKE_PRIVATE = (
    "Set `shared_dir` to a folder that only you can change, as must be those above it. "
    "`chmod go-w` makes one so, and `chmod +t` does for one that is shared."
)

logger = logging.getLogger("drmaapool")


class FolderError(ConfigError):
    """The private folder cannot be written just now."""


class FolderExposed(FolderError):
    """Another user could replace what is in the private folder."""


@dataclass(frozen=True)
class JobRecord:
    """What a job's script wrote down: where it started and, later, its exit status.

    Attributes:
        host: Empty if that line was lost, to a full disk or with the folder.
        unreachable: Whether the job could not connect to the driver.
    """

    host: str
    status: int | None
    unreachable: bool = False


def mark_unreachable(folder: str, job_id: str) -> None:
    """In a job: tell the driver through its private folder that no connection could be made."""
    with contextlib.suppress(OSError):
        write_atomically(os.path.join(folder, RECORDS, job_id + _UNREACHABLE), "")


def new_name() -> str:
    """A name for a pool's folders. Names sort by the time at which they were made."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def find_private(shared_dir: str, pattern: str) -> list[str]:
    """The files that match ``pattern`` in the user's private folders, the oldest folder first.

    One that another user could have replaced is left out, with a warning.
    """
    places = [shared_dir]
    with contextlib.suppress(OSError):
        if exposure(shared_dir, trust_own_group=False):
            places.append(_in_home())
    found = []
    for place in dict.fromkeys(places):
        for path in glob.glob(os.path.join(glob.escape(place), pattern)):
            with contextlib.suppress(OSError):
                if os.lstat(os.path.dirname(path)).st_uid != os.geteuid():
                    continue
                if why := exposure(path):
                    logger.warning("%s is ignored, since %s.", path, why)
                else:
                    found.append(path)
    return sorted(found, key=lambda path: Path(path).parent.name)


def _in_home() -> str:
    return os.path.abspath(os.path.expanduser(_IN_HOME))


def _make_folders(path: str) -> None:
    """As `os.makedirs`, which would leave the mode of all but the last to the umask."""
    for folder in (*reversed(Path(path).parents), Path(path)):
        if not folder.is_dir():
            folder.mkdir(0o700, exist_ok=True)


def _safe_place(shared_dir: str) -> str:
    """``shared_dir``, or the home folder if another user could replace what is put there."""
    _make_folders(shared_dir)
    why, home = exposure(shared_dir, trust_own_group=False), _in_home()
    if why is None:
        return shared_dir
    with contextlib.suppress(OSError):
        _make_folders(home)
        if exposure(home) is None:
            if home != shared_dir:
                logger.warning(
                    "Job scripts and keys go in %s, which the nodes must see. In %s another user "
                    "could replace them, since %s. %s",
                    *(home, shared_dir, why, _MAKE_PRIVATE),
                )
            return home
    raise FolderExposed(
        f"Another user could replace the job scripts in {shared_dir}, since {why}. {_MAKE_PRIVATE}"
    )


class Folder:
    """A folder that only its owner can read or replace, on a file system that the nodes share.

    It remembers its files, and can write them again. Any thread may call it.

    Attributes:
        on_failure: Is told the folder and the cause of each write that fails.
    """

    def __init__(self, shared_dir: str, name: str) -> None:
        self.on_failure: Callable[[str, str], None] = lambda folder, cause: None
        self._files: dict[str, tuple[str | bytes, int]] = {}
        self._lock = threading.Lock()
        self._closed = False
        try:
            self.path = os.path.join(_safe_place(shared_dir), name)
            os.mkdir(self.path, 0o700)
        except OSError as error:
            raise ConfigError(
                f"Cannot make a folder in {shared_dir}: {error.strerror}. "
                "Set `shared_dir` to a folder that you can write and that the nodes share."
            ) from None
        self.repair()

    def join(self, *names: str) -> str:
        return os.path.join(self.path, *names)

    def write(
        self, name: str, content: str | bytes, *, executable: bool = False, patient: bool = False
    ) -> str:
        """Write a file whole, so that no job sees a part of it, and return its path.

        Raises `FolderError` if that keeps failing for a moment; if ``patient``, for a minute.
        """
        path, mode = self.join(name), 0o700 if executable else 0o600

        def write() -> None:
            if not os.path.isdir(self.path):
                self._restore()
            write_atomically(path, content, mode)
            self._files[name] = content, mode

        self._attempt(write, _PATIENTLY if patient else _BRIEFLY)
        return path

    def take_requests(self) -> list[requests.Request]:
        """Acknowledge and return those that wait, the oldest first."""
        return list(requests.take(self.path))

    def repair(self) -> bool:
        """Write again whatever was removed, and return whether any was. Raises `FolderError`."""
        return bool(self._attempt(self._restore, _BRIEFLY))

    def close(self) -> None:
        """Write no more, so that the folder stays away once it is removed."""
        self._closed = True
        if self._lock.acquire(timeout=10):
            self._lock.release()

    def _attempt(self, action: Callable[[], bool | None], seconds: float) -> bool | None:
        pause = 0.0
        while True:
            try:
                with self._lock:
                    return None if self._closed else action()
            except OSError as error:
                cause = error.strerror or str(error)
            self.on_failure(self.path, cause)
            if seconds <= 0:
                raise FolderError(
                    f"Cannot write in {self.path}: {cause}.\n"
                    "Make room there, or set `shared_dir` to another folder that the nodes share."
                )
            pause = back_off(pause, first=0.05, longest=1)
            time.sleep(pause)
            seconds -= pause

    def _restore(self) -> bool:
        _make_folders(self.path)
        if why := exposure(self.path):
            raise FolderExposed(
                f"Another user could replace the job scripts in {self.path}, since {why}.\n"
                + _MAKE_PRIVATE
            )
        present = set(os.listdir(self.path))
        if RECORDS not in present:
            os.mkdir(self.join(RECORDS), 0o700)
        missing = [name for name in self._files if name not in present]
        for name in missing:
            write_atomically(self.join(name), *self._files[name])
        return bool(missing)

    def records(self, ids: list[str]) -> dict[str, JobRecord]:
        """The records of those among ``ids`` that have started."""
        try:
            listed = set(os.listdir(self.join(RECORDS)))
        except OSError:
            return {}
        records = {}
        for job_id in listed.intersection(ids):
            path = self.join(RECORDS, job_id)
            with contextlib.suppress(OSError), open(path, errors="replace") as file:
                if lines := file.read().split("\n")[:-1]:
                    status = int(lines.pop()) if lines[-1].isdecimal() else None
                    host = lines[0] if lines else ""
                    records[job_id] = JobRecord(host, status, job_id + _UNREACHABLE in listed)
        return records
