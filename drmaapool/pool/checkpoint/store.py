"""A checkpoint, opened for one map."""

from __future__ import annotations

import errno
import json
import logging
import os
import struct
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any
from zlib import crc32

from drmaapool.errors import ConfigError
from drmaapool.pool.checkpoint import pickling
from drmaapool.pool.checkpoint.claim import Claim
from drmaapool.pool.checkpoint.content import DIGEST_SIZE, digest
from drmaapool.pool.checkpoint.fingerprint import Fingerprint, differences, fingerprint
from drmaapool.pool.checkpoint.keys import Keys
from drmaapool.pool.checkpoint.records import RecordFile, check_is_ours

logger = logging.getLogger("drmaapool")

_FUNCTION, _RESULTS = b"F", b"R"
_ENTRY = struct.Struct(f"<{DIGEST_SIZE}sQI")  # key, size of the value, checksum of the value
_SYNC_INTERVAL = 5.0
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


@dataclass(frozen=True)
class Checkpoint:
    """A file that keeps a map's results, so that running it again does only what is missing.

    Attributes:
        path: The file. It is made if need be, and so is its folder.
        key: Takes an item and returns what it is recognised by. The default is the whole item.
        reuse_changed: Whether to use stored results although the function has changed.
    """

    path: str | os.PathLike[str]
    _: KW_ONLY
    key: Callable[[Any], object] | None = None
    reuse_changed: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike) or not os.fspath(self.path):
            raise ConfigError(f"A checkpoint needs a file's path, not {self.path!r}.")
        if self.key is not None and not callable(self.key):
            raise ConfigError(f"key={self.key!r} must be a function that takes an item.")


def open_store(
    checkpoint: Checkpoint | str | os.PathLike[str],
    function: object,
    *,
    star: bool,
    initializer: object = None,
) -> Store:
    """Open a checkpoint for a map of ``function``; ``star`` says that items are unpacked."""
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = Checkpoint(checkpoint)
    parts = fingerprint(function) | {"whether it is map or starmap": ["starmap" if star else "map"]}
    if initializer is not None:
        parts |= {f"{name} (initializer)": part for name, part in fingerprint(initializer).items()}
    try:
        return Store(checkpoint, parts)
    except OSError as error:
        raise ConfigError(
            f"The checkpoint {os.fspath(checkpoint.path)} cannot be opened: {error}. "
            "Give a path that you can write to."
        ) from error


class Store:
    """Stored results by key. `key` is for one thread; the rest may be called from any."""

    def __init__(self, checkpoint: Checkpoint, parts: Fingerprint) -> None:
        self.path = os.path.realpath(os.path.expanduser(checkpoint.path))
        self._keys = Keys(checkpoint.key)
        self._places: dict[bytes, int] = {}
        self._lock = threading.Lock()
        self._warned: set[str] = set()
        self._synced_at = time.monotonic()
        self._description = json.dumps(parts).encode()
        self._tag = digest(self._description)
        self._announced = False

        check_is_ours(self.path)
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        self._claim = self._take_claim()
        try:
            # Only now: NFS shows another host's writes to those who open the file after them.
            self._file = RecordFile(self.path)
        except BaseException:
            if self._claim:
                self._claim.release()
            raise
        self._finalizer = weakref.finalize(self, _let_go, self._file, self._claim)
        try:
            stored = self._read_index()
            changed = differences(json.loads(stored), parts) if self._places else []
            if changed and not checkpoint.reuse_changed:
                raise ConfigError(_refusal(os.fspath(checkpoint.path), changed))
            self._announced = stored == self._description
            with self._lock:
                self._write([], [])
        except BaseException:
            self._finalizer()
            raise

    def key(self, item: object) -> bytes:
        """The key of the input's next item. Equal items get different keys."""
        return self._keys.next(item)

    def __contains__(self, key: bytes) -> bool:
        return key in self._places

    def load(self, key: bytes) -> Any:
        """Read a result from the file. Raises `KeyError` if it is missing or unreadable."""
        offset, size, checksum = _unpack_place(self._places[key])
        try:
            with self._lock:
                if not self._finalizer.alive:
                    raise ValueError("the checkpoint is closed")
                data = self._file.read(offset, size)
            if crc32(data) != checksum:
                raise ValueError("it is damaged")
            return pickling.loads(data)
        except Exception as error:
            self._places.pop(key, None)
            self._warn("load", f"has a result that cannot be read ({error}). Such items run again.")
            raise KeyError(key) from error

    def add(self, keys: Iterable[bytes], values: Iterable[object]) -> None:
        """Keep results. One that cannot be kept gives a warning, and never an error."""
        kept, pickles = [], []
        for key, value in zip(keys, values, strict=True):
            try:
                pickles.append(pickling.dumps(value))
                kept.append(key)
            except Exception as error:
                self._warn("pickle", f"leaves out results that cannot be pickled ({error}).")
        with self._lock:
            if self._finalizer.alive:
                self._write(kept, pickles)

    def close(self) -> None:
        """Make the results durable and let another writer in. It may be called again."""
        with self._lock:
            try:
                if self._finalizer.alive:
                    self._file.sync()
            except OSError as error:
                self._warn_cannot_write(error)
            finally:
                self._finalizer()

    def _take_claim(self) -> Claim | None:
        try:
            return Claim(self.path)
        except OSError as error:
            if error.errno not in _DISK_FULL or not os.path.exists(self.path):
                raise
            self._warn_cannot_write(error)
            return None

    def _read_index(self) -> bytes:
        """Note where each result is, and return the function that the file now belongs to."""
        description, tag = b"{}", b""
        for kind, head, offset in self._file.records():
            if kind == _FUNCTION:
                description, tag = head, digest(head)
            # Results with another tag are from a writer that had lost its claim.
            elif kind == _RESULTS and head[:DIGEST_SIZE] == tag:
                self._note(head, offset)
        return description

    def _note(self, head: bytes, offset: int) -> None:
        for key, size, checksum in _ENTRY.iter_unpack(head[DIGEST_SIZE:]):
            self._places[key] = _pack_place(offset, size, checksum)
            offset += size

    def _write(self, keys: list[bytes], pickles: list[bytes]) -> None:
        if self._claim is None:
            return
        try:
            if not self._claim.renew():
                self._warn("claim", "has passed to another writer. This map goes on without it.")
                return
            if not self._announced:
                self._file.append(_FUNCTION, self._description)
                self._announced = True
            if keys:
                entries = map(_ENTRY.pack, keys, map(len, pickles), map(crc32, pickles))
                head = self._tag + b"".join(entries)
                self._note(head, self._file.append(_RESULTS, head, pickles))
            if time.monotonic() - self._synced_at > _SYNC_INTERVAL:
                self._file.sync()
                self._synced_at = time.monotonic()
        except OSError as error:
            self._announced = False  # NFS reports a failed write late: it may be an earlier one.
            self._warn_cannot_write(error)

    def _warn_cannot_write(self, error: OSError) -> None:
        self._warn(
            "write",
            f"cannot be written ({error.strerror}). The map goes on, and the results that are "
            "in the file stay usable; the others would be computed again by a later run.",
        )

    def _warn(self, trouble: str, text: str) -> None:
        if trouble not in self._warned:
            self._warned.add(trouble)
            try:
                warnings.warn(f"The checkpoint {self.path} {text}", RuntimeWarning, stacklevel=2)
            except RuntimeWarning as warning:  # Not even `-W error` should end a long map for this.
                logger.warning("%s", warning)


def _pack_place(offset: int, size: int, checksum: int) -> int:
    """One int takes a quarter of the memory of a tuple of three."""
    return (offset << 64 | size) << 32 | checksum


def _unpack_place(place: int) -> tuple[int, int, int]:
    return place >> 96, place >> 32 & (1 << 64) - 1, place & (1 << 32) - 1


def _let_go(file: RecordFile, claim: Claim | None) -> None:
    file.close()
    if claim:
        claim.release()


def _refusal(path: str, changed: list[str]) -> str:
    listed = "; ".join(changed[:5]) + ("; and more" if len(changed) > 5 else "")
    return (
        f"The checkpoint {path} holds results of different code or arguments. What changed: "
        f"{listed}.\nTo compute everything anew, delete the file or give another path. If the "
        f"stored results are still right, pass checkpoint=Checkpoint({path!r}, reuse_changed=True)."
    )
