"""The state of files and folders, as digests that differ once anything in them has changed."""

from __future__ import annotations

import contextlib
import os
import stat
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from drmaapool.checkpoint.content import digest

SMALL = 1 << 20
"""A file or folder of up to so many bytes is also compared by its content."""

# One map spends at most so many seconds on reading such content.
_READ_SECONDS = 10.0
_REMEMBERED = 1024
# Nanoseconds in which two edits may get the same time: if times are whole seconds, and if not.
_COARSE_TICK, _FINE_TICK = 2_050_000_000, 50_000_000
# A file's time that is further ahead, in nanoseconds, comes from a wrong clock.
_MOST_AHEAD = 10_000_000_000
# Every item may name the same folder. One with so many files is listed for a tenth of the time.
_LARGE_FOLDER, _RELIST_FACTOR = 200, 10


class FileState(NamedTuple):
    """A file, or a folder with all that is below it, at one moment.

    Attributes:
        status: A digest of the names, inodes, sizes and times.
        modified: The latest modification time, in nanoseconds.
        changed: The latest time of a change of status, which no program can set back.
        members: How many files a folder has; 0 for a file.
        small_files: The name and path of each file, if together they are `SMALL`.
    """

    status: bytes
    modified: int
    changed: int
    members: int
    small_files: Sequence[tuple[str, str]] | None


class FileStates:
    """Looks at paths, of which relative ones are in ``folder``. Any thread may call it."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._large: dict[str, tuple[float, FileState]] = {}
        self._contents: dict[bytes, bytes] = {}
        self._read_seconds = 0.0

    def absolute(self, path: str) -> str:
        return os.path.join(self._folder, os.path.expanduser(path))

    def state(self, path: str) -> FileState | None:
        """``None`` if it is missing, is neither a file nor a folder, or cannot be listed."""
        path, began = self.absolute(path), time.monotonic()
        until, state = self._large.get(path, (0.0, None))
        if state and began < until:
            return state
        try:
            status = _fresh_status(path)
            if stat.S_ISREG(status.st_mode):
                return _state_of([("", path, status)], 0)
            if not stat.S_ISDIR(status.st_mode):
                return None
            files = sorted(_files_below(path, status))
        except (OSError, ValueError):
            return None
        state = _state_of(files, len(files))
        if len(files) >= _LARGE_FOLDER:
            if len(self._large) >= _REMEMBERED:
                self._large.clear()
            self._large[path] = began + _RELIST_FACTOR * (time.monotonic() - began), state
        return state

    def content(self, state: FileState) -> bytes:
        """A digest of the content if that is cheap to read, and otherwise the status.

        It returns only when a further edit would change the status.
        """
        if known := self._contents.get(state.status):
            return known
        _wait_for_next_tick(state.changed)
        content, began = state.status, time.monotonic()
        if state.small_files is not None and self._read_seconds < _READ_SECONDS:
            with contextlib.suppress(OSError):
                content = digest(b"".join(_named_content(*each) for each in state.small_files))
            self._read_seconds += time.monotonic() - began
        if len(self._contents) >= _REMEMBERED:
            self._contents.clear()
        self._contents[state.status] = content
        return content


def _fresh_status(path: str) -> os.stat_result:
    """NFS may answer `os.stat` from a cache for a minute, but asks its server on an open."""
    status = os.stat(path)
    if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
        with contextlib.suppress(PermissionError):
            fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                return os.fstat(fd)
            finally:
                os.close(fd)
    return status


def _files_below(top: str, status: os.stat_result) -> Iterator[tuple[str, str, os.stat_result]]:
    """Each file's name within the folder, path and status. Symbolic links are followed."""
    waiting, seen = [("", top)], {(status.st_dev, status.st_ino)}
    while waiting:
        prefix, folder = waiting.pop()
        for name in sorted(os.listdir(folder)):
            path = os.path.join(folder, name)
            try:
                status = _fresh_status(path)
            except OSError:
                if os.path.islink(path) or not os.path.lexists(path):
                    continue  # A link to nothing, or a file that has just gone.
                raise
            if stat.S_ISREG(status.st_mode):
                yield prefix + name, path, status
            elif stat.S_ISDIR(status.st_mode) and (status.st_dev, status.st_ino) not in seen:
                seen.add((status.st_dev, status.st_ino))
                waiting.append((f"{prefix}{name}/", path))


def _state_of(files: Sequence[tuple[str, str, os.stat_result]], members: int) -> FileState:
    facts = b"".join(
        b"%b\0%d %d %d %d\0"
        % (os.fsencode(name), each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns)
        for name, _, each in files
    )
    is_small = sum(each.st_size for *_, each in files) <= SMALL
    return FileState(
        digest(facts),
        max((each.st_mtime_ns for *_, each in files), default=0),
        max((each.st_ctime_ns for *_, each in files), default=0),
        members,
        [(name, path) for name, path, _ in files] if is_small else None,
    )


def _wait_for_next_tick(changed: int) -> None:
    tick = _FINE_TICK if changed % 1_000_000_000 else _COARSE_TICK
    left = changed + tick - time.time_ns()
    if 0 < left < _MOST_AHEAD:
        time.sleep(min(left, tick) / 1e9)


def _named_content(name: str, path: str) -> bytes:
    with open(path, "rb") as file:
        return os.fsencode(name) + b"\0" + digest(file.read(SMALL + 1))
