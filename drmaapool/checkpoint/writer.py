"""Gets records into a checkpoint's file, and keeps them there, whatever happens to the file.

The file is safe up to the last sync. What follows is also in a backlog, since NFS may report a
full quota only at the next sync. After an error the backlog is written again at the same offset.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import itertools
import os
import queue
import stat
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence

from drmaapool.checkpoint import access
from drmaapool.checkpoint.backlog import Backlog
from drmaapool.checkpoint.claim import Claim
from drmaapool.checkpoint.notices import Notices, logger
from drmaapool.checkpoint.records import HEADER_SIZE, Piece, RecordReader, read_in_steps
from drmaapool.errors import ConfigError
from drmaapool.system.files import write_all

CHECK_INTERVAL = 1.0
"""Seconds between looks at the file, and between tries to write it while no results come."""

_SYNC_INTERVAL = 5.0
# The file is also synced after this many bytes, so that a larger result need not be copied.
_SYNC_SIZE = 16 << 20
# Failed tries to write take at most one part in this many of the time.
_RETRY_FACTOR = 10
# Records with fewer bytes are joined, and written in one call.
_COPY_LIMIT = 1 << 20
# Among larger records only pieces below this size are joined.
_SMALL_PIECE = 1 << 16
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)

_closing: dict[str, Writer] = {}


def finish_closing(path: str) -> None:
    """Wait for this process's writer of ``path``, if it has been told to `Writer.close_soon`."""
    if writer := _closing.get(path):
        writer.close()


class Writer:
    """Appends to the file that ``reader`` has read to its end. Any thread may call it.

    Args:
        header: The file's header, or the one that it is to get.
        preamble: The records that say whose results follow.
        claim: ``None`` if there was no room for one yet.

    Attributes:
        losses: How many times records that had been written were found to be gone.
    """

    def __init__(
        self, reader: RecordReader, header: bytes, preamble: bytes, claim: Claim | None
    ) -> None:
        self.losses = 0
        self._path = self._first_path = reader.path
        self._header, self._preamble, self._claim = header, preamble, claim
        self._header_on_disk = reader.read(0, HEADER_SIZE) if reader.header else header
        self._identity = os.fstat(reader.fd)
        self._fd = os.dup(reader.fd)
        # The size that the file was last seen to have, and how much of it has been synced.
        self._size, self._safe_size = reader.size, reader.whole_size
        self._backlog = Backlog()
        # Whether the file, after its safe part, may differ from the backlog.
        self._behind = self._size != self._safe_size
        self._incomplete = self._closed = False
        self._synced_at = self._retry_at = time.monotonic()
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._notices = Notices(self._path)
        self._troubles: queue.SimpleQueue[tuple[str, str]] = queue.SimpleQueue()
        self._stop: queue.SimpleQueue[None] = queue.SimpleQueue()
        # This refers to the writer, so it runs only at exit, and after the pools have ended.
        self._at_exit = weakref.finalize(self, self.close)
        threading.Thread(target=self._watch, name="drmaapool-checkpoint-file", daemon=True).start()

    def append(self, pieces: Sequence[Piece]) -> None:
        """Write whole records, now or as soon as that is possible."""
        size = sum(map(len, pieces))
        if size < _COPY_LIMIT:
            pieces = [b"".join(pieces)]
        with self._locked():
            if not self._closed and not self._behind and self._is_disturbed():
                self._check()
            if not self._closed:
                self._append(pieces, size)

    def check(self) -> None:
        """See that the path leads to a file with all that was appended, and mend it if not."""
        if os.getpid() != self._pid:
            return
        with self._locked():
            if not self._closed:
                self._check()

    def close(self) -> None:
        """Make the records durable and let another writer in. A forked child does neither."""
        if os.getpid() != self._pid:
            return
        with self._locked():
            if self._closed:
                return
            try:
                self._check(final=True)
                self._incomplete |= self._behind and self._backlog.size > 0
            finally:
                self._release()
        if self._incomplete:
            logger.warning(
                "The checkpoint %s lacks results that could not be written. A later run computes "
                "them again.",
                self._path,
            )

    def close_soon(self) -> None:
        """Have the writer's own thread close it. This takes no lock, so a finalizer may call it."""
        _closing[self._first_path] = self
        self._stop.put(None)
        if self._closed:
            self._forget()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with self._lock:
            yield
        # A warning runs the user's handlers, whose locks a thread that waits for ours may hold.
        with contextlib.suppress(queue.Empty):
            while not self._troubles.empty():
                self._notices.warn(*self._troubles.get_nowait())

    def _watch(self) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                self._stop.get(timeout=CHECK_INTERVAL)
                break
            if time.monotonic() >= self._retry_at:
                self.check()
        self.close()

    def _is_disturbed(self) -> bool:
        try:
            claimed = self._claim is not None and self._claim.renew()
            return not claimed or os.lseek(self._fd, 0, os.SEEK_END) != self._size
        except OSError:
            return True

    def _append(self, pieces: Sequence[Piece], size: int) -> None:
        had_failed = self._behind
        if not had_failed:
            try:
                self._behind = True  # Until the write is whole: Ctrl-C may interrupt it too.
                _write(self._fd, _joined(pieces))
                self._size += size
                if self._backlog.size + size > _SYNC_SIZE:
                    self._sync()
                    return
                self._behind = False
            except OSError as error:
                self._fall_behind(error)
        self._incomplete |= not self._backlog.add(pieces, size)
        if had_failed and time.monotonic() >= self._retry_at:
            self._check()

    def _check(self, *, final: bool = False) -> None:
        began = time.monotonic()
        try:
            if not self._keep_claim():
                text = "has passed to another writer. This map goes on without it."
                self._troubles.put(("claim", text))
                self._release()
            elif event := self._what_happened():
                self._write_anew(event)
            elif self._behind:
                self._write_backlog()
            elif (size := os.fstat(self._fd).st_size) != self._size:
                self._size = size  # A writer that had lost its claim has added a record.
                self._sync()
            elif self._backlog.size and (final or began - self._synced_at > _SYNC_INTERVAL):
                self._sync()
        except OSError as error:
            self._fall_behind(error)
            self._retry_at = began + _RETRY_FACTOR * (time.monotonic() - began)

    def _keep_claim(self) -> bool:
        """Renew the claim, or take it anew if it was only deleted. False if another writer came."""
        if self._claim:
            if self._claim.renew():
                return True
            self._claim.release()
            self._claim = None
        access.make_folder(os.path.dirname(self._path))
        try:
            self._claim = Claim(self._path)
        except ConfigError:
            return False
        found = _status_of(self._path)
        return not (
            found and os.path.samestat(found, self._identity) and found.st_size > self._size
        )

    def _what_happened(self) -> str | None:
        found = _status_of(self._path)
        if found is None:
            return "deleted"
        if not os.path.samestat(found, self._identity):
            return "replaced"
        if self._intact_size() < (self._safe_size if self._behind else self._size):
            return "cut short or overwritten"
        return None

    def _intact_size(self) -> int:
        """The size of the open file, or 0 if it holds something else now or cannot be reached."""
        try:
            is_ours = os.pread(self._fd, HEADER_SIZE, 0) == self._header_on_disk
            return os.fstat(self._fd).st_size if is_ours else 0
        except OSError as error:
            if error.errno in _GONE:
                return 0
            raise

    def _may_replace(self) -> bool:
        """Whether the path holds nothing, or no more than an earlier state of this file."""
        found = _status_of(self._path)
        if found is None:
            return True
        if not stat.S_ISREG(found.st_mode) or found.st_size > self._size:
            return False
        with contextlib.suppress(OSError), open(self._path, "rb") as file:
            return self._header_on_disk.startswith(file.read(HEADER_SIZE))
        return False

    def _write_anew(self, event: str) -> None:
        """Write what the open file still has, and the backlog, to a new file."""
        kept = min(self._intact_size(), self._safe_size)
        lost = kept < self._safe_size
        parts = itertools.chain(
            [self._header] if self._safe_size else [],
            read_in_steps(self._fd, HEADER_SIZE, kept),
            [self._preamble] if lost else [],
            self._backlog,
        )
        path = f"{self._first_path}.{os.urandom(4).hex()}.recovered"
        fd = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_EXCL, access.FILE_MODE)
        try:
            _write(fd, parts)
            _sync(fd)
            identity = os.fstat(fd)
            if self._may_replace():
                os.replace(path, self._path)
                path = self._path
        except BaseException:
            _close(fd)
            with contextlib.suppress(OSError):
                os.unlink(path)
            raise
        _close(self._fd)
        self._fd, self._identity, self._header_on_disk = fd, identity, self._header
        self._size = identity.st_size
        self._mark_safe()
        self.losses += lost
        text = f"was {event} during the map, and has been written again."
        if path != self._path:
            text = (
                f"was {event} during the map. What is there now was left as it is, and the "
                f"results are kept in {path}. To resume from that file, rename it."
            )
            if self._claim:
                self._claim.release()
            self._path, self._claim = path, None
        if lost:
            text += " Results that it lost, and that an iterator has handed on, would run again."
        self._troubles.put((text, text))

    def _write_backlog(self) -> None:
        flags = fcntl.fcntl(self._fd, fcntl.F_GETFL)
        fcntl.fcntl(self._fd, fcntl.F_SETFL, flags & ~os.O_APPEND)
        try:
            os.lseek(self._fd, self._safe_size, os.SEEK_SET)
            _write(self._fd, self._backlog)
        finally:
            fcntl.fcntl(self._fd, fcntl.F_SETFL, flags)
        self._size = self._safe_size + self._backlog.size
        os.ftruncate(self._fd, self._size)  # An unfinished record may be left beyond.
        self._sync()

    def _sync(self) -> None:
        _sync(self._fd)
        self._mark_safe()

    def _mark_safe(self) -> None:
        self._safe_size, self._synced_at, self._behind = self._size, time.monotonic(), False
        self._backlog.clear()

    def _fall_behind(self, error: OSError) -> None:
        self._behind = True
        if self._claim:  # Without one, growth is the sign of another writer.
            with contextlib.suppress(OSError):
                self._size = max(self._size, os.fstat(self._fd).st_size)
        text = (
            f"cannot be written ({error.strerror or error}). The map goes on, and new results are "
            "written as soon as that works again. If the map ends first, a later run computes "
            "them again."
        )
        self._troubles.put(("write", text))

    def _release(self) -> None:
        if not self._closed:
            _close(self._fd)
            self._backlog.clear()
            if self._claim:
                self._claim.release()
            self._closed = True
            self._at_exit.detach()
            self._stop.put(None)
            self._forget()

    def _forget(self) -> None:
        if _closing.get(self._first_path) is self:
            _closing.pop(self._first_path, None)


def _joined(pieces: Sequence[Piece]) -> Iterator[Piece]:
    for small, run in itertools.groupby(pieces, lambda piece: len(piece) < _SMALL_PIECE):
        group = list(run)
        yield from [b"".join(group)] if small else group


def _write(fd: int, pieces: Iterable[Piece]) -> None:
    for piece in pieces:
        write_all(functools.partial(os.write, fd), piece)


def _sync(fd: int) -> None:
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot sync.
            raise


def _close(fd: int) -> None:
    with contextlib.suppress(OSError):  # A sync is what reports a failed write.
        os.close(fd)


def _status_of(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError as error:
        if error.errno in _GONE:
            return None
        raise
