"""The checkpoint file: a header, then records that are only ever appended.

Nothing is overwritten or cut off. A reader steps over a damaged record by searching for the
marker that starts the next, so a torn write or a stray writer costs only its own record.
docs/checkpoints.md gives the layout.
"""

from __future__ import annotations

import contextlib
import os
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from zlib import crc32

from drmaapool.errors import ConfigError

VERSION = 1
_MAGIC = b"\x89drmaapool checkpoint\r\n\x1a\n"
_HEADER = struct.Struct(f"<{len(_MAGIC)}sI8s")  # magic, version, marker
_RECORD = struct.Struct("<8scQQ")  # marker, kind, size of the head, size of the body
_CHECKSUM = struct.Struct("<I")
_SEARCH_STEP = 1 << 20


class Record(NamedTuple):
    """A record's kind and head. Its body stays in the file, at ``body_offset``."""

    kind: bytes
    head: bytes
    body_offset: int


class RecordFile:
    """An open checkpoint file. Use it from one thread at a time."""

    def __init__(self, path: str) -> None:
        self._fd = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
        try:
            self._marker = _marker_in(self.read(0, _HEADER.size), path)
        except BaseException:
            os.close(self._fd)
            raise

    def records(self) -> Iterator[Record]:
        """Every whole record, in order."""
        offset, size = _HEADER.size, os.fstat(self._fd).st_size
        while self._marker and offset < size:
            if found := self._record_at(offset, size):
                record, offset = found
                yield record
            else:
                offset = self._find(self._marker, offset + 1, size)

    def append(self, kind: bytes, head: bytes, body: Sequence[bytes] = ()) -> int:
        """Write a record, and return the offset of its body."""
        marker = self._marker or self._start()
        body_size = sum(map(len, body))
        front = _RECORD.pack(marker, kind, len(head), body_size) + head
        # It ends the record, so that finding it shows that the body was written too.
        checksum = _CHECKSUM.pack(crc32(front))
        self._write(b"".join((front, *body, checksum)))
        return os.lseek(self._fd, 0, os.SEEK_CUR) - len(checksum) - body_size

    def read(self, offset: int, size: int) -> bytes:
        """``size`` bytes, or as many as the file has."""
        data = os.pread(self._fd, size, offset)
        while len(data) < size:  # One call reads 2 GB at most.
            more = os.pread(self._fd, size - len(data), offset + len(data))
            if not more:
                break
            data += more
        return data

    def sync(self) -> None:
        """Wait until what was written would outlast this machine."""
        os.fsync(self._fd)

    def close(self) -> None:
        """Close the file. `sync` is what reports a failed write."""
        with contextlib.suppress(OSError):
            os.close(self._fd)

    def _start(self) -> bytes:
        # A marker of its own keeps a result that holds another checkpoint from passing for records.
        marker = os.urandom(8)
        os.ftruncate(self._fd, 0)  # There may be part of a header.
        self._write(_HEADER.pack(_MAGIC, VERSION, marker))
        self._marker = marker
        return marker

    def _write(self, data: bytes) -> None:
        left = memoryview(data)
        while left:
            left = left[os.write(self._fd, left) :]

    def _record_at(self, offset: int, size: int) -> tuple[Record, int] | None:
        front = self.read(offset, _RECORD.size)
        if len(front) < _RECORD.size:
            return None
        marker, kind, head_size, body_size = _RECORD.unpack(front)
        body_offset = offset + _RECORD.size + head_size
        end = body_offset + body_size + _CHECKSUM.size
        if marker != self._marker or end > size:
            return None
        head = self.read(offset + _RECORD.size, head_size)
        if self.read(end - _CHECKSUM.size, _CHECKSUM.size) != _CHECKSUM.pack(crc32(front + head)):
            return None
        return Record(kind, head, body_offset), end

    def _find(self, marker: bytes, start: int, size: int) -> int:
        for offset in range(start, size, _SEARCH_STEP):
            found = self.read(offset, _SEARCH_STEP + len(marker)).find(marker)
            if found >= 0:
                return offset + found
        return size


def check_is_ours(path: str) -> None:
    """Refuse a path that holds anything but a checkpoint that this version can read."""
    if not os.path.exists(path):
        return
    if not os.path.isfile(path):
        raise ConfigError(f"The checkpoint {path} is not a regular file. Give a file's path.")
    with open(path, "rb") as file:
        _marker_in(file.read(_HEADER.size), path)


def _marker_in(header: bytes, path: str) -> bytes | None:
    """The file's marker, or ``None`` if the file has yet to be started."""
    if not _MAGIC.startswith(header[: len(_MAGIC)]):
        raise ConfigError(
            f"{path} exists and is not a drmaapool checkpoint. It was left as it is. "
            "Give the checkpoint another path."
        )
    version = int.from_bytes(header[len(_MAGIC) : len(_MAGIC) + 4], "little")
    if version > VERSION:
        raise ConfigError(
            f"The checkpoint {path} has format {version}, and this drmaapool reads up to "
            f"{VERSION}. Upgrade drmaapool, or give the checkpoint another path."
        )
    return header[-8:] if len(header) == _HEADER.size else None
