"""A checkpoint, opened for one map."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import time
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from drmaapool.checkpoint import access, entries, pickling, records
from drmaapool.checkpoint.claim import Claim
from drmaapool.checkpoint.content import digest
from drmaapool.checkpoint.fingerprint import Fingerprint, differences, fingerprints
from drmaapool.checkpoint.keys import Keys
from drmaapool.checkpoint.newer import NewerFiles
from drmaapool.checkpoint.notices import Notices, logger
from drmaapool.checkpoint.pickling import Pickles
from drmaapool.checkpoint.scan import (
    FAILURES,
    FUNCTION,
    FURTHER,
    ITEMS,
    KEY,
    MAP_KIND,
    RESULTS,
    STAMPS,
    Contents,
    encode_entries,
    encode_time,
    entries_of,
    read_stamp,
    read_value,
)
from drmaapool.checkpoint.stamps import (
    REUSE_VARIABLE,
    FileChecker,
    ItemFiles,
    PathsOf,
    Stamp,
    sole_writers,
)
from drmaapool.checkpoint.writer import Writer, finish_closing
from drmaapool.config.parsers import parse_switch
from drmaapool.errors import ConfigError
from drmaapool.sources.source import Source

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
# Results that the file has lost are pickled again so many at a time.
_REWRITE_BATCH = 16


@dataclass(frozen=True)
class Checkpoint:
    """A file that keeps a map's results, so that running it again does only what is missing.

    Attributes:
        path: The file. It is made if need be, and so is its folder.
        key: Takes an item and returns what it is recognised by. The default is the whole item.
        reuse_changed: Whether to use stored results although the function or ``key`` has changed.
            ``DRMAAPOOL_REUSE_CHANGED=1`` in the environment does the same.
        inputs: Takes an item and returns the files or folders that it reads: a path, or several.
            The item runs again when one of them has changed.
        outputs: The same for those that it writes. The item runs again when one of them is gone.
    """

    path: str | os.PathLike[str]
    _: KW_ONLY
    key: Callable[[Any], object] | None = None
    reuse_changed: bool = False
    inputs: PathsOf | None = None
    outputs: PathsOf | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike) or not os.fspath(self.path):
            raise ConfigError(f"A checkpoint needs a file's path, not {self.path!r}.")
        if self.key is not None and not callable(self.key):
            raise ConfigError(f"key={self.key!r} must be a function that takes an item.")
        for name, paths in ("inputs", self.inputs), ("outputs", self.outputs):
            if paths is not None and not callable(paths):
                raise ConfigError(
                    f"{name}={paths!r} must be a function from an item to its paths, such as "
                    f"`{name}=lambda item: [...]`."
                )

    def __getstate__(self) -> dict[str, object]:
        # A function may refer to a checkpoint, and the first release's fingerprints lack these.
        unset = {name for name in ("inputs", "outputs") if getattr(self, name) is None}
        return {name: value for name, value in vars(self).items() if name not in unset}

    def results(self, items: Iterable[Any] | None = None) -> Iterator[tuple[Any, Any]]:
        """Yield ``(item, result)`` for what is stored now, loading one result at a time.

        It needs no pool, and works while a driver writes. The order is that of the file. An item
        that the file does not hold comes as an `UnknownItem`. With ``inputs`` or ``outputs``,
        results that a map would compute again are left out.

        Args:
            items: Yield the results of these items only, in this order. They are recognised as a
                map would do it, so this works for items that the file does not hold.
        """
        return self._read(RESULTS, items)

    def failures(self, items: Iterable[Any] | None = None) -> Iterator[entries.StoredFailure]:
        """Yield ``(item, error)`` for each item whose latest run failed. Otherwise as `results`.

        An error's ``__cause__`` holds the job, the host and the traceback there. Each pair
        also has the method ``rerun(function)``.
        """
        return self._read(FAILURES, items)

    def _read(self, kind: bytes, items: Iterable[Any] | None) -> Iterator[Any]:
        from drmaapool.checkpoint.reading import read_outcomes  # A map does without sqlite3.

        notices, workdir = Notices(_real_path(self)), os.getcwd()
        checker = _file_checker(self, notices, workdir)
        newer = None if self.inputs else NewerFiles(notices, workdir)
        return read_outcomes(_real_path(self), kind, items, self.key, checker, newer)


def open_store(
    checkpoint: Checkpoint | str | os.PathLike[str],
    function: object,
    *,
    star: bool,
    initializer: object = None,
    sources: Mapping[str, Source] | None = None,
    shares_files: bool = True,
    workdir: str | None = os.curdir,
) -> Store:
    """Open a checkpoint for a map of ``function``.

    Args:
        star: Whether items are unpacked.
        shares_files: Whether this process sees the workers' files.
        workdir: The workers' working directory; ``None`` if it is not known.
    """
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = Checkpoint(checkpoint)
    if (checkpoint.inputs or checkpoint.outputs) and not shares_files:
        # A file of the same name here may be a copy, which would hide a change there.
        raise ConfigError(
            f"The checkpoint {os.fspath(checkpoint.path)} has `inputs` or `outputs`, but this "
            "pool has workers at another site, whose files the driver cannot check. Run the "
            "script there, as with `drmaapool run`, or leave both out."
        )
    parts, further = fingerprints(function, sources)
    parts[MAP_KIND] = ["starmap" if star else "map"]
    if initializer is not None:
        for whole, its in zip((parts, further), fingerprints(initializer, sources), strict=True):
            whole.update({f"{name} (initializer)": part for name, part in its.items()})
    try:
        return Store(checkpoint, parts, further, workdir)
    except OSError as error:
        raise ConfigError(
            f"The checkpoint {os.fspath(checkpoint.path)} cannot be opened: {error}. "
            "Give a path that you can write to."
        ) from error


class Store:
    """Stored results by key.

    `key` is for one thread, `close_soon` for any, and the rest for one thread at a time.
    """

    def __init__(
        self, checkpoint: Checkpoint, parts: Fingerprint, further: Fingerprint, workdir: str | None
    ) -> None:
        self.path = _real_path(checkpoint)
        self._keys = Keys(checkpoint.key)
        self._count = 0
        self._input_pickler, self._item_pickler = entries.ItemPickler(), entries.ItemPickler()
        # The items that have a key and no outcome yet.
        self._origins: dict[bytes, entries.Origin] = {}
        # An earlier result's offset, size and checksum: an int takes a quarter of a tuple's memory.
        self._places: dict[bytes, int] = {}
        self._retained: list[tuple[bytes, entries.Origin, object]] | None = None
        self._losses = 0
        self._notices = Notices(self.path)
        self._checker = _file_checker(checkpoint, self._notices, workdir)
        self._newer = None if checkpoint.inputs else NewerFiles(self._notices, workdir or os.curdir)
        # With a checker: earlier results' stamps, the files of the items that have no outcome yet,
        # and the stamps of results that may yet be written.
        self._stored_stamps: dict[bytes, bytes] = {}
        self._files: dict[bytes, ItemFiles] = {}
        self._stamps: dict[bytes, Stamp] = {}
        # The items whose failure has come after their result.
        self._failed_since: set[bytes] = set()
        key_parts = {} if checkpoint.key is None else dict(ChainMap(*fingerprints(checkpoint.key)))
        description = json.dumps(parts).encode()
        self._tag = digest(description)

        finish_closing(self.path)
        if os.path.exists(self.path):
            access.check_owner(self.path, os.stat(self.path))
            records.RecordReader(self.path, os.O_RDONLY).close()  # Claim nothing but a checkpoint.
        access.make_folder(os.path.dirname(self.path))
        with contextlib.ExitStack() as undo:
            if claim := self._take_claim():
                undo.callback(claim.release)
            # Opened after the claim: NFS shows another host's writes only to a later open.
            flags = os.O_RDWR | os.O_APPEND | os.O_CREAT
            reader = self._reader = records.RecordReader(self.path, flags, access.FILE_MODE)
            undo.callback(reader.close)
            contents = self._contents = self._read_index()
            stamped = self._stored_stamps if checkpoint.outputs else ()
            self._writers = sole_writers((key, self._stored_stamp(key)) for key in stamped)
            _check_changes(checkpoint, self._changes(contents, parts, further, key_parts))
            access.keep_others_from_writing(reader.fd)
            self._header = reader.header or records.new_header()
            preamble = b"".join(
                records.encode(self._header, KEY, json.dumps(key_parts).encode())
                + records.encode(self._header, FURTHER, json.dumps(further).encode())
                + records.encode(self._header, FUNCTION, description)
            )
            self._writer = Writer(reader, self._header, preamble, claim)
            undo.pop_all()
        weakref.finalize(self, self._writer.close_soon).atexit = False
        stored = contents.function, contents.further, contents.tag, contents.key
        if stored != (parts, further, self._tag, key_parts):
            self._writer.append([b"" if reader.header else self._header, preamble])
        if contents.has_untimed:  # After a further write, the file's own time would not tell.
            self._writer.append(encode_time(self._header, contents.modified))

    def key(self, item: object) -> bytes:
        """The key of the input's next item. Equal items get different keys.

        If the item's files have changed, its stored result is no longer in the store after this.
        """
        identity = self._keys.identity(item)
        key = self._keys.next(identity)
        if self._checker:
            self._check_files(self._checker, key, item)
        if self._newer and self._newer.is_looking and (place := self._places.get(key)):
            outputs = files.outputs if (files := self._files.get(key)) else ()
            self._newer.check(item, self._contents.stored_at(_unpack_place(place)[0]), outputs)
        origin: entries.Origin = self._count, item, identity
        if self._retained is None and key not in self._places:
            origin = self._input_pickler.stored_form(origin)  # A generator may refill its item.
        self._origins[key] = origin
        self._count += 1
        return key

    def skip(self) -> None:
        """Pass over the input's next item, which has no outcome to keep."""
        self._count += 1

    def __contains__(self, key: bytes) -> bool:
        return key in self._places

    def retain(self) -> None:
        """Say that the map keeps all its items and results, unchanged, until it ends.

        Then no item is pickled before its outcome, and results that the file loses are written
        again.
        """
        self._retained = []

    def load(self, key: bytes) -> Any:
        """Read an earlier run's result. Raises `KeyError` if it is missing or unreadable."""
        place = _unpack_place(self._places.pop(key))
        try:
            value = pickling.loads(read_value(self._reader, *place))
        except Exception as error:
            text = f"has a result that cannot be read ({error}). Such items run again."
            self._notices.warn("load", text)
            raise KeyError(key) from error
        origin = self._origins.pop(key)
        if self._files.pop(key, None) and key in self._failed_since:
            self._write_results([key], [origin], [value])  # So that it is the latest outcome.
        if self._retained is not None:
            self._retained.append((key, origin, value))
        elif self._checker:
            self._stamps.pop(key, None)
        return value

    def add(self, keys: Sequence[bytes], values: Sequence[object]) -> None:
        """Keep results. One that cannot be kept gives a warning, and never an error."""
        origins = list(map(self._origins.pop, keys))
        if self._checker:
            self._stamps.update(
                {key: self._checker.after_run(self._files.pop(key)) for key in keys}
            )
        self._write_results(keys, origins, values)
        self._make_up_for_losses()
        if self._retained is not None:
            self._retained.extend(zip(keys, origins, values, strict=True))
        elif self._checker:
            for key in keys:
                del self._stamps[key]

    def add_failure(self, key: bytes, error: BaseException) -> None:
        """Note that an item failed. It runs again in the next run."""
        self._files.pop(key, None)
        pickles = Pickles.of([key], [entries.dump_failure(error)])
        self._write(FAILURES, [key], [self._origins.pop(key)], pickles)

    def close(self) -> None:
        """Make the results durable and let another writer in. It may be called again."""
        try:
            if self._retained:
                self._writer.check()
                self._make_up_for_losses()
        finally:
            self._retained, self._origins, self._places = None, {}, {}
            self._stored_stamps, self._files, self._stamps, self._writers = {}, {}, {}, {}
            self._writer.close()
            self._reader.close()

    def close_soon(self) -> None:
        """Stop storing, without taking a lock. This process may open the file again at once."""
        self._writer.close_soon()

    def _take_claim(self) -> Claim | None:
        try:
            return Claim(self.path)
        except OSError as error:
            if error.errno not in _DISK_FULL or not os.path.exists(self.path):
                raise
            return None  # The stored results are usable, and the writer tries again.

    def _read_index(self) -> Contents:
        reader, places, contents = self._reader, self._places, Contents(self._reader)
        for record in contents.batches():
            if record.kind == RESULTS:
                for key, offset, size, checksum in entries_of(record):
                    places[key] = (offset << 64 | size) << 32 | checksum
                    if self._failed_since:
                        self._failed_since.discard(key)
            elif self._checker and record.kind == FAILURES:
                self._failed_since.update(key for key, *_ in entries_of(record) if key in places)
            elif self._checker and record.kind == STAMPS:
                for key, *place in entries_of(record):
                    self._stored_stamps[key] = read_stamp(reader, *place)
        if reader.size:
            access.check_writers(self.path, reader.fd, from_first_release=contents.key is None)
        if reader.damaged:
            text = "is damaged. What can be repaired is used, and items that were lost run again."
            self._notices.warn("damage", text)
        elif reader.whole_size < reader.size:
            text = "ends in the middle of a record. The items of that record run again."
            self._notices.warn("damage", text)
        return contents

    def _check_files(self, checker: FileChecker, key: bytes, item: object) -> None:
        if not (place := self._places.get(key)):
            self._files[key] = checker.before_run(item)
            self._take_over_outputs(key)
            return
        stored, stored_at = (
            self._stored_stamp(key),
            self._contents.stored_at(_unpack_place(place)[0]),
        )
        self._stored_stamps.pop(key, None)
        self._files[key], fits, stamp = checker.check(item, stored, stored_at)
        if stamp != stored:
            self._writer.append(self._encode_stamps({key: stamp}))
        if fits:
            self._stamps[key] = stamp
        else:
            self._places.pop(key, None)
            self._take_over_outputs(key)

    def _take_over_outputs(self, key: bytes) -> None:
        """This item is to run. Mark the result of any other whose outputs it will overwrite.

        That is the same input with another parameter or command, say, to which the user may return.
        """
        other = self._writers.pop(self._files[key].output_paths, None) if self._writers else None
        if other is not None and other in self._stored_stamps:  # This map has not met it.
            stamp = self._stored_stamp(other)._replace(restarted=True)
            self._stored_stamps[other] = stamp.encode()
            self._writer.append(self._encode_stamps({other: stamp}))

    def _stored_stamp(self, key: bytes) -> Stamp:
        checksum = _unpack_place(self._places.get(key, 0))[2]
        return Stamp.decode(self._stored_stamps.get(key), checksum)

    def _encode_stamps(self, stamps: Mapping[bytes, Stamp]) -> list[records.Piece]:
        pickles = Pickles.of(list(stamps), list(map(Stamp.encode, stamps.values())))
        return encode_entries(self._header, STAMPS, self._tag, pickles)

    def _changes(
        self, stored: Contents, parts: Fingerprint, further: Fingerprint, key_parts: Fingerprint
    ) -> list[str]:
        if not self._places:
            return []
        changed = []
        if stored.function is not None:
            changed += differences(stored.function, parts)
        elif stored.tag != self._tag:
            changed.append("the function or Python; the record that would tell is damaged")
        if stored.further is not None and not changed:
            changed += differences(stored.further, further)
        if stored.key is not None and (names := differences(stored.key, key_parts)):
            changed.append(f"`key=` ({names[0]})" if stored.key and key_parts else "`key=`")
        return changed

    def _write_results(
        self, keys: Sequence[bytes], origins: Sequence[entries.Origin], values: Sequence[object]
    ) -> None:
        pickles = pickling.dump_all(zip(keys, values, strict=True), self._warn_cannot_pickle)
        self._write(RESULTS, keys, origins, pickles)

    def _write(
        self,
        kind: bytes,
        keys: Sequence[bytes],
        origins: Sequence[entries.Origin],
        pickles: Pickles,
    ) -> None:
        # The items go first, so that a reader never finds an outcome without its item.
        items = Pickles.of(list(keys), list(map(self._item_pickler.stored_form, origins)))
        pieces = encode_entries(self._header, ITEMS, self._tag, items)
        if kind == RESULTS:
            pieces += encode_time(self._header, time.time_ns())
        if kind == RESULTS and self._checker:
            pairs = zip(pickles.keys, pickles.checksums, strict=True)
            pieces += self._encode_stamps(
                {key: self._stamps[key]._replace(checksum=checksum) for key, checksum in pairs}
            )
        self._writer.append(pieces + encode_entries(self._header, kind, self._tag, pickles))

    def _make_up_for_losses(self) -> None:
        if self._retained is not None and self._losses != self._writer.losses:
            self._losses = self._writer.losses
            for start in range(0, len(self._retained), _REWRITE_BATCH):
                batch = self._retained[start : start + _REWRITE_BATCH]
                self._write_results(*zip(*batch, strict=True))

    def _warn_cannot_pickle(self, error: Exception) -> None:
        self._notices.warn("pickle", f"leaves out results that cannot be pickled ({error}).")


def _real_path(checkpoint: Checkpoint) -> str:
    return os.path.realpath(os.path.expanduser(checkpoint.path))


def _file_checker(
    checkpoint: Checkpoint, notices: Notices, workdir: str | None
) -> FileChecker | None:
    if checkpoint.inputs is None and checkpoint.outputs is None:
        return None
    return FileChecker(
        checkpoint.inputs, checkpoint.outputs, notices, workdir, trusts_unrecorded=_reuse_is_set()
    )


def _reuse_is_set() -> bool:
    return parse_switch(os.environ.get(REUSE_VARIABLE, "").strip() or False, REUSE_VARIABLE)


def _unpack_place(place: int) -> tuple[int, int, int]:
    return place >> 96, place >> 32 & (1 << 64) - 1, place & (1 << 32) - 1


def _check_changes(checkpoint: Checkpoint, changed: list[str]) -> None:
    """Refuse changes that neither the script nor the environment accepts."""
    accepted = _reuse_is_set()
    if not changed or checkpoint.reuse_changed:
        return
    path = os.fspath(checkpoint.path)
    listed = "; ".join(changed[:5]) + ("; and more" if len(changed) > 5 else "")
    if not accepted:
        raise ConfigError(
            f"The checkpoint {path} holds results of different code or arguments. What changed: "
            f"{listed}.\nTo compute everything anew, delete the file or give another path. If the "
            f"stored results are still right, run once with {REUSE_VARIABLE}=1 in the "
            f"environment, or pass checkpoint=Checkpoint({path!r}, reuse_changed=True)."
        )
    # The variable covers every map of the script, and may have been left set.
    text = "%s is set, so the results in %s are used although this changed: %s."
    logger.warning(text, REUSE_VARIABLE, path, listed)
