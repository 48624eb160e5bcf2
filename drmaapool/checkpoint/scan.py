"""What the records of a checkpoint mean: whose results they are, and where each entry lies."""

from __future__ import annotations

import bisect
import json
import os
import struct
from array import array
from collections.abc import Iterator
from typing import Any
from zlib import crc32

from drmaapool.checkpoint.content import DIGEST_SIZE, digest
from drmaapool.checkpoint.fingerprint import Fingerprint
from drmaapool.checkpoint.pickling import Pickles
from drmaapool.checkpoint.records import UNREADABLE, Piece, Record, RecordReader, encode

# The kinds of record that describe a map, and those that hold an entry for each of some items.
FUNCTION, FURTHER, KEY = b"F", b"G", b"K"
RESULTS, FAILURES, ITEMS, STAMPS = b"R", b"E", b"I", b"S"
# The kind that says when the next batch of results was stored.
TIME = b"T"

MAP_KIND = "whether it is map or starmap"
"""The name of that part of a fingerprint."""

_ENTRY = struct.Struct(f"<{DIGEST_SIZE}sQI")  # key, size of the value, checksum of the value
_NANOSECONDS = struct.Struct("<q")


def encode_entries(header: bytes, kind: bytes, tag: bytes, pickles: Pickles) -> list[Piece]:
    """A record of these pickles, or nothing if there are none."""
    entries = b"".join(map(_ENTRY.pack, pickles.keys, pickles.sizes, pickles.checksums))
    return encode(header, kind, tag + entries, pickles.pieces) if entries else []


def encode_time(header: bytes, nanoseconds: int) -> list[Piece]:
    """A record of the time by which all results so far, and the next batch, had arrived."""
    return encode(header, TIME, _NANOSECONDS.pack(nanoseconds))


def entries_of(record: Record) -> Iterator[tuple[bytes, int, int, int]]:
    """The key, offset, size and checksum of each value in a record."""
    offset = record.body_offset
    for key, size, checksum in _ENTRY.iter_unpack(record.head[DIGEST_SIZE:]):
        yield key, offset, size, checksum
        offset += size


def read_value(reader: RecordReader, offset: int, size: int, checksum: int) -> bytes:
    """An entry's value. Raises `ValueError` if it is not what was written."""
    data = reader.read(offset, size)
    if crc32(data) != checksum:
        raise ValueError("it is damaged")
    return data


def read_stamp(reader: RecordReader, offset: int, size: int, checksum: int) -> bytes:
    """A stamp's bytes, or none if it is damaged."""
    try:
        return read_value(reader, offset, size, checksum)
    except ValueError:
        return b""


class Contents:
    """One pass over a checkpoint. The attributes tell of the part that `batches` has read.

    Attributes:
        tag: The digest of the record of the function that the file belongs to.
        function: That function's fingerprint; ``None`` if its record is lost.
        further: Its further parts; ``None`` if they are lost, or only version 0.1 wrote the file.
        key: The fingerprint of the ``key`` function; ``None`` if only version 0.1 wrote the file.
        modified: When the file was last written, in nanoseconds.
        has_untimed: Whether there are results of which no record gives a time.
    """

    def __init__(self, reader: RecordReader) -> None:
        self.tag = b""
        self.function: Fingerprint | None = None
        self.further: Fingerprint | None = None
        self.key: Fingerprint | None = None
        self.modified = os.fstat(reader.fd).st_mtime_ns
        self.has_untimed = False
        self._reader = reader
        self._time_offsets, self._times = array("q"), array("q")
        self._earlier_tags: set[bytes] = set()

    @property
    def is_starmap(self) -> bool:
        return "starmap" in (self.function or {}).get(MAP_KIND, ())

    def stored_at(self, offset: int) -> int:
        """A time, in nanoseconds, by which the result at this offset had been stored."""
        following = bisect.bisect_left(self._time_offsets, offset)
        return self._times[following] if following < len(self._times) else self.modified

    def batches(self) -> Iterator[Record]:
        """The records of results, failures, items and stamps that count, in order."""
        after_gap, next_time = False, None
        for record in self._reader.records():
            if record.damaged and self._was_passed_over(record):
                continue
            if record.kind == UNREADABLE:
                after_gap = True
            elif record.kind == KEY:
                self.key = _parsed(record.head)
            elif record.kind == FURTHER:
                self.further = _parsed(record.head)
            elif record.kind == FUNCTION:
                self._belong_to(digest(record.head), _parsed(record.head))
                after_gap = False
            elif record.kind == TIME and len(record.head) == _NANOSECONDS.size:
                (next_time,) = _NANOSECONDS.unpack(record.head)
                if self.has_untimed:
                    self._note_time(record.end, next_time)
            elif record.kind in (RESULTS, FAILURES, ITEMS, STAMPS):
                if record.kind == RESULTS:
                    self._note_time(record.end, next_time)
                    next_time = None
                tag = record.head[:DIGEST_SIZE]
                if after_gap and tag not in self._earlier_tags:
                    self._belong_to(tag, None)
                after_gap = False
                if tag == self.tag:  # Any other is from a writer that had lost its claim.
                    yield record

    def _note_time(self, offset: int, nanoseconds: int | None) -> None:
        self.has_untimed = nanoseconds is None
        if nanoseconds is not None:
            self._time_offsets.append(offset)
            self._times.append(nanoseconds)

    def _belong_to(self, tag: bytes, function: Fingerprint | None) -> None:
        self.tag, self.function = tag, function
        self._earlier_tags.add(tag)

    def _was_passed_over(self, damaged: Record) -> bool:
        """Whether version 0.1 may have given the file to other code without seeing this record.

        It skipped what was damaged, and needed no consent for a change if no result was left.
        """
        if self.key is not None:
            return False
        tags = {digest(damaged.head)} if damaged.kind == FUNCTION else set()
        if damaged.kind == RESULTS:
            tags.add(damaged.head[:DIGEST_SIZE])
        for record in self._reader.records(damaged.end):
            if record.kind == KEY:
                break
            if record.kind == FUNCTION:
                tags.add(digest(record.head))
            elif record.kind == RESULTS:
                tags.add(record.head[:DIGEST_SIZE])
        return len(tags) > 1


def _parsed(head: bytes) -> Any:
    try:
        return json.loads(head)
    except ValueError:  # Heavy damage can, by chance, look like one flipped bit.
        return None
