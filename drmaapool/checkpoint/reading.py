"""Reading a checkpoint with no map. Nothing is written or claimed, so a driver may be at work."""

from __future__ import annotations

import contextlib
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from drmaapool.checkpoint import access, entries, pickling
from drmaapool.checkpoint.claim import folder_of
from drmaapool.checkpoint.keys import Keys
from drmaapool.checkpoint.newer import NewerFiles
from drmaapool.checkpoint.notices import Notices
from drmaapool.checkpoint.records import RecordReader
from drmaapool.checkpoint.scan import (
    FAILURES,
    ITEMS,
    RESULTS,
    STAMPS,
    Contents,
    entries_of,
    read_stamp,
    read_value,
)
from drmaapool.checkpoint.stamps import FileChecker, Stamp
from drmaapool.errors import ConfigError

_LOADERS: dict[bytes, Callable[[bytes], Any]] = {
    RESULTS: pickling.loads,
    FAILURES: entries.load_failure,
}
_TABLES = """
    CREATE TABLE outcomes (key PRIMARY KEY, kind, start, size, checksum);
    CREATE TABLE items (key PRIMARY KEY, kind, start, size, checksum) WITHOUT ROWID;
    CREATE TABLE stamps (key PRIMARY KEY, kind, start, size, checksum) WITHOUT ROWID;
"""
_TABLE_OF = {ITEMS: "items", STAMPS: "stamps", RESULTS: "outcomes", FAILURES: "outcomes"}
_IN_FILE_ORDER = """
    SELECT key, o.start, o.size, o.checksum, i.start, i.size, i.checksum
    FROM outcomes o LEFT JOIN items i USING (key) WHERE o.kind = ? ORDER BY o.rowid
"""
_BY_KEY = "SELECT start, size, checksum FROM outcomes WHERE key = ? AND kind = ?"
_STAMP = "SELECT start, size, checksum FROM stamps WHERE key = ?"
_CANNOT_CHECK = (
    "does not hold some items, so their files cannot be checked and their results are left out. "
    "Give the items too, as in `checkpoint.results(files)`."
)


def read_outcomes(
    path: str,
    kind: bytes,
    items: Iterable[Any] | None,
    key: Callable[[Any], object] | None,
    checker: FileChecker | None,
    newer: NewerFiles | None,
) -> Iterator[Any]:
    """Each item whose latest outcome is of this kind, with that outcome.

    Results that ``checker`` finds out of date are left out.
    """
    outcomes = _outcomes(path, kind, items, key, checker, newer)
    try:
        next(outcomes)  # So that the caller gets an error now, and the file as it is now.
    except OSError as error:
        raise ConfigError(f"The checkpoint {path} cannot be read: {error.strerror}.") from error
    return outcomes


def _outcomes(
    path: str,
    kind: bytes,
    items: Iterable[Any] | None,
    key: Callable[[Any], object] | None,
    checker: FileChecker | None,
    newer: NewerFiles | None,
) -> Iterator[Any]:
    access.check_owner(path, os.stat(path))
    notices = Notices(path)
    with (
        contextlib.closing(RecordReader(path, os.O_RDONLY)) as reader,
        # With no name, the database moves to a temporary file when it outgrows a few megabytes.
        contextlib.closing(sqlite3.connect("", check_same_thread=False)) as index,
    ):
        contents = _build_index(reader, index)
        access.check_writers(path, reader.fd, from_first_release=contents.key is None)
        # While a driver writes, the last record may well be unfinished.
        if reader.damaged or (reader.whole_size < reader.size and not folder_of(path).exists()):
            notices.warn("damage", "is damaged or cut short. What cannot be repaired is left out.")
        yield None
        found = (
            _stored_items(reader, index, kind, notices)
            if items is None
            else _given_items(items, Keys(key), index, kind)
        )
        for stored_key, item, place in found:
            outputs: list[str] = []
            if kind == RESULTS and checker:
                if isinstance(item, entries.UnknownItem):
                    notices.warn("unknown", _CANNOT_CHECK)
                    continue
                stamp_place = index.execute(_STAMP, [stored_key]).fetchone()
                stamp = Stamp.decode(stamp_place and read_stamp(reader, *stamp_place), place[2])
                check = checker.check(item, stamp, contents.stored_at(place[0]))
                if not check.fits:
                    continue
                outputs = check.files.outputs
            if kind == RESULTS and newer and newer.is_looking:
                newer.check(item, contents.stored_at(place[0]), outputs)
            try:
                outcome = [_LOADERS[kind](read_value(reader, *place))]
            except Exception as error:
                notices.warn("load", _cannot_load(error))
            else:
                if kind == FAILURES:
                    yield entries.StoredFailure._of((item, outcome.pop()), star=contents.is_starmap)
                else:
                    yield item, outcome.pop()


def _build_index(reader: RecordReader, index: sqlite3.Connection) -> Contents:
    index.executescript(_TABLES)
    contents = Contents(reader)
    for record in contents.batches():
        table = _TABLE_OF[record.kind]
        rows = ((key, record.kind, *place) for key, *place in entries_of(record))
        index.executemany(f"INSERT OR REPLACE INTO {table} VALUES (?, ?, ?, ?, ?)", rows)
    return contents


def _stored_items(
    reader: RecordReader, index: sqlite3.Connection, kind: bytes, notices: Notices
) -> Iterator[tuple[bytes, Any, list[int]]]:
    for key, *places in index.execute(_IN_FILE_ORDER, [kind]):
        item: object = entries.UnknownItem(key.hex())
        if places[3] is not None:
            try:
                item = entries.load_item(key, read_value(reader, *places[3:]))
            except ValueError:
                notices.warn("item", "has a damaged item. Its outcome comes with an UnknownItem.")
        yield key, item, places[:3]


def _given_items(
    items: Iterable[Any], keys: Keys, index: sqlite3.Connection, kind: bytes
) -> Iterator[tuple[bytes, Any, list[int]]]:
    for item in items:
        key = keys.next(keys.identity(item))
        if place := index.execute(_BY_KEY, [key, kind]).fetchone():
            yield key, item, place


def _cannot_load(error: Exception) -> str:
    text = f"has results that cannot be read ({error}). They are left out."
    if isinstance(error, AttributeError | ImportError):
        text += " Import or define their classes here first, under the names that the script used."
    return text
