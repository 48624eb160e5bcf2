"""The checkpoint file: a header, then records. docs/checkpoints.md gives the layout.

A record with one flipped bit is repaired as it is read. The reader steps over worse damage by
searching for the marker that starts the next record.
"""

from __future__ import annotations

import os
import struct
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from zlib import crc32

from drmaapool.errors import ConfigError

# A later version must differ from this one in two bits or more, or it may be taken for damage.
VERSION = 1
_MAGIC = b"\x89drmaapool checkpoint\r\n\x1a\n"
_HEADER = struct.Struct(f"<{len(_MAGIC)}sI8s")  # magic, version, marker
_RECORD = struct.Struct("<8scQQ")  # marker, kind, size of the head, size of the body
_CHECKSUM = struct.Struct("<I")
_MARKER_SIZE = 8
_READ_STEP = 1 << 20
# A flipped bit is looked for in heads up to this size. The search takes about a second for each MB.
_REPAIR_LIMIT = 8 << 20
_CRC_POLYNOMIAL = 0xEDB88320

HEADER_SIZE = _HEADER.size

UNREADABLE = b""
"""The kind that stands for a stretch of the file in which no record can be read."""

Piece = bytes | memoryview


class Record(NamedTuple):
    """A record's kind and head. Its body stays in the file, from ``body_offset``."""

    kind: bytes
    head: bytes
    body_offset: int
    end: int
    damaged: bool = False


def new_header() -> bytes:
    """The first bytes of a new file."""
    # Random, so that a result which holds another checkpoint is not mistaken for records.
    return _HEADER.pack(_MAGIC, VERSION, os.urandom(_MARKER_SIZE))


def encode(header: bytes, kind: bytes, head: bytes, body: Sequence[Piece] = ()) -> list[Piece]:
    """A record for the file with this header, in pieces, so that a large body is not copied."""
    front = _RECORD.pack(header[-_MARKER_SIZE:], kind, len(head), sum(map(len, body))) + head
    # The checksum is last, so that finding it shows that the body was written too.
    return [front, *body, _CHECKSUM.pack(crc32(front))]


def read_in_steps(fd: int, start: int, end: int) -> Iterator[bytes]:
    """A part of a file, or as much of it as there is, a megabyte at a time."""
    while start < end and (data := os.pread(fd, min(_READ_STEP, end - start), start)):
        yield data
        start += len(data)


class RecordReader:
    """Reads what a file held when it was opened. Raises `ConfigError` if it is no checkpoint.

    Attributes:
        header: The header, repaired if need be. It is empty if the file has yet to be started.
        damaged: Whether damage has been found so far.
        whole_size: The size without an unfinished last record, once `records` has reached that.
    """

    def __init__(self, path: str, flags: int, mode: int = 0) -> None:
        self.path = path
        self.fd = os.open(path, flags, mode)
        self.close = weakref.finalize(self, os.close, self.fd)
        self.close.atexit = False
        try:
            self.size = os.fstat(self.fd).st_size
            stored = self.read(0, HEADER_SIZE)
            self.header = self._checked_header(stored)
        except BaseException:
            self.close()
            raise
        self.damaged = not stored.startswith(self.header)
        self.whole_size = self.size if self.header else 0
        self._marker = self.header[-_MARKER_SIZE:]

    def records(self, offset: int = HEADER_SIZE) -> Iterator[Record]:
        """Every record from ``offset`` on, in order."""
        while self.header and offset < self.size:
            record = self._record_at(offset, self._marker)
            if record is None:
                end = self._find_marker(offset + 1)
                record = self._repaired(offset, end)
                if record is None and end == self.size and self._is_unfinished(offset):
                    self.whole_size = offset
                    return
                record = (record or Record(UNREADABLE, b"", end, end))._replace(damaged=True)
                self.damaged = True
            yield record
            offset = record.end

    def read(self, offset: int, size: int) -> bytes:
        """``size`` bytes, or as many as the file has."""
        data = os.pread(self.fd, size, offset)
        while len(data) < size:  # One call reads 2 GB at most.
            more = os.pread(self.fd, size - len(data), offset + len(data))
            if not more:
                break
            data += more
        return data

    def _checked_header(self, stored: bytes) -> bytes:
        version = int.from_bytes(stored[len(_MAGIC) : len(_MAGIC) + 4], "little")
        # The header has no checksum, but a first record that fits its own vouches for the file.
        marker = self.read(HEADER_SIZE, _MARKER_SIZE)
        if (version ^ VERSION).bit_count() <= 1 and self._record_at(HEADER_SIZE, marker):
            return _HEADER.pack(_MAGIC, VERSION, marker)
        if not _MAGIC.startswith(stored[: len(_MAGIC)]):
            raise ConfigError(
                f"{self.path} exists and is not a drmaapool checkpoint. It was left as it is. "
                "Give the checkpoint another path."
            )
        if version > VERSION:
            raise ConfigError(
                f"The checkpoint {self.path} has format {version}, and this drmaapool reads up to "
                f"{VERSION}. Upgrade drmaapool, or give the checkpoint another path."
            )
        return stored if len(stored) == HEADER_SIZE else b""

    def _record_at(self, offset: int, marker: bytes) -> Record | None:
        front = self.read(offset, _RECORD.size)
        if len(front) < _RECORD.size or not front.startswith(marker):
            return None
        return self._verified(offset, *_RECORD.unpack(front))

    def _verified(
        self, offset: int, marker: bytes, kind: bytes, head_size: int, body_size: int
    ) -> Record | None:
        """The record at ``offset``, if with these fields it fits its checksum."""
        head_offset = offset + _RECORD.size
        body_offset = head_offset + head_size
        end = body_offset + body_size + _CHECKSUM.size
        if min(head_size, body_size) < 0 or end > self.size:
            return None
        # In steps, since the size may be what is damaged.
        checksum, step = crc32(_RECORD.pack(marker, kind, head_size, body_size)), b""
        for step in read_in_steps(self.fd, head_offset, body_offset):
            if marker in step:
                return None
            checksum = crc32(step, checksum)
        if self.read(end - _CHECKSUM.size, _CHECKSUM.size) != _CHECKSUM.pack(checksum):
            return None
        head = step if len(step) == head_size else self.read(head_offset, head_size)
        return Record(kind, head, body_offset, end)

    def _repaired(self, offset: int, end: int) -> Record | None:
        """The record that fills this stretch, if only its marker, one size or one bit is wrong."""
        front, both = self.read(offset, _RECORD.size), end - offset - _RECORD.size - _CHECKSUM.size
        if both < 0 or len(front) < _RECORD.size:
            return None
        _, kind, head_size, body_size = _RECORD.unpack(front)
        for size in {head_size, both - body_size}:
            if record := self._verified(offset, self._marker, kind, size, both - size):
                return record
        if head_size + body_size != both or head_size > _REPAIR_LIMIT:
            return None
        checksum = int.from_bytes(self.read(end - _CHECKSUM.size, _CHECKSUM.size), "little")
        sound = _without_flipped_bit(self.read(offset, _RECORD.size + head_size), checksum)
        if sound is None:
            return None
        kind = _RECORD.unpack_from(sound)[1]
        return Record(kind, sound[_RECORD.size :], offset + len(sound), end)

    def _is_unfinished(self, offset: int) -> bool:
        """Whether a record starts here, and the file ends before it does."""
        front = self.read(offset, min(_RECORD.size, self.size - offset))
        if not self._marker.startswith(front[:_MARKER_SIZE]):
            return False
        sizes = _RECORD.unpack(front.ljust(_RECORD.size, b"\0"))[2:]
        return bool(offset + _RECORD.size + sum(sizes) + _CHECKSUM.size > self.size)

    def _find_marker(self, start: int) -> int:
        for offset in range(start, self.size, _READ_STEP):
            found = self.read(offset, _READ_STEP + _MARKER_SIZE).find(self._marker)
            if found >= 0:
                return min(offset + found, self.size)
        return self.size


def _without_flipped_bit(data: bytes, checksum: int) -> bytes | None:
    """``data`` as it was, if one bit of it or of its CRC-32 is all that has changed.

    A flipped bit changes the CRC by a value that depends only on its distance from the end, and
    each step of the CRC's shift register gives the value for the bit before.
    """
    difference, change = crc32(data) ^ checksum, 1
    if difference.bit_count() == 1:
        return data
    for bit in reversed(range(8 * len(data))):
        change = change >> 1 ^ _CRC_POLYNOMIAL if change & 1 else change >> 1
        if change == difference:
            return (int.from_bytes(data, "little") ^ 1 << bit).to_bytes(len(data), "little")
    return None
